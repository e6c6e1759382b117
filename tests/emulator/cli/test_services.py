"""`agent`, `machine` and `broker`, each started by hand."""

import json
from contextlib import ExitStack

import pytest

from banditfleet.record.folder import read
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.brokers import Broker, free_port
from tests.support.commands import banditfleet, small, started, summary_of, wait_until, write

IDS = "good-1", "good-2", "good-3", "evil"


def id_options(ids):
    return [word for id in ids for word in ("--id", id)]


def test_the_services_can_start_before_their_broker_and_all_end_by_themselves(tmp_path):
    port = free_port()
    common = write(tmp_path, small()), "--broker", f"mqtt://localhost:{port}"
    common += "--set", "machines.good-1.link.duplicate=1"
    with ExitStack() as stack:
        hosts = [
            stack.enter_context(started("machine", *common, *id_options(ids), cwd=tmp_path))
            for ids in (IDS[:1], IDS[1:])
        ]
        agent = stack.enter_context(started("agent", *common, "--json", "--out=run", cwd=tmp_path))
        assert "cannot be reached" in hosts[0].stderr.readline()
        stack.enter_context(started("broker", "--port", port, cwd=tmp_path))
        output, _ = agent.communicate(timeout=120)
        assert [process.wait(60) for process in (agent, *hosts)] == [0, 0, 0]
    assert json.loads(output) == inprocess.play(load(small())).model_dump()
    with read(tmp_path / "run") as record:
        link = record.database.health()["good-1"]
    assert link.repeats >= 2 * link.requests  # each is answered four times


def test_a_machine_that_never_shows_up_is_named_and_the_others_go_on(tmp_path):
    with Broker("embedded") as broker:
        common = write(tmp_path, small()), "--broker", broker.url
        with started("machine", *common, *id_options(IDS[1:]), cwd=tmp_path) as host:
            for _ in IDS[1:]:
                assert "Connected" in host.stderr.readline()
            done = banditfleet(
                "agent", *common, "--set", "start_timeout_s=2", "--json", cwd=tmp_path
            )
    summary = summary_of(done)
    assert "No word from good-1 in 2 s" in done.stderr
    assert (summary["missed"], summary["machines"]["good-1"]["status"]) == (0, "unreachable")


@pytest.mark.parametrize(
    ("command", "message"),
    [(["agent"], "No word from good-1, good-2"), (["machine", "--id", "evil"], "from the agent")],
)
def test_a_service_that_is_alone_gives_up(command, message, tmp_path):
    scenario = write(tmp_path, small(start_timeout_s=1))
    with Broker("embedded") as broker:
        done = banditfleet(*command, scenario, "--broker", broker.url, cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr


def test_an_unknown_id_gets_the_near_one(tmp_path):
    arguments = write(tmp_path, small()), "--id", "evel", "--broker", "mqtt://127.0.0.1:1"
    done = banditfleet("machine", *arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert '"evil"' in done.stderr


def test_two_fleets_share_a_broker(broker_kind, tmp_path):
    scenario = write(tmp_path, small(rounds=5_000))
    with Broker(broker_kind, machines=IDS) as broker, ExitStack() as stack:
        arguments = "run", scenario, "--broker", broker.url, "--json", "--seed"
        runs = {
            seed: stack.enter_context(started(*arguments, seed, cwd=tmp_path)) for seed in (1, 2)
        }
        for seed, run in runs.items():
            expected = inprocess.play(load(scenario, seed=seed)).model_dump()
            assert json.loads(run.communicate(timeout=120)[0]) == expected


def test_a_second_agent_in_one_fleet_is_turned_away(tmp_path):
    with Broker("embedded") as broker:
        arguments = "agent", write(tmp_path, small(start_timeout_s=200)), "--broker", broker.url
        with started(*arguments, "--out", "first", cwd=tmp_path) as first:
            log = tmp_path / "first/logs/agent.log"
            wait_until(lambda: log.exists() and "Connected" in log.read_text())
            done = banditfleet(*arguments, cwd=tmp_path)
            assert first.poll() is None
    assert done.returncode == 1
    assert 'Another agent is running the fleet "default"' in done.stderr
