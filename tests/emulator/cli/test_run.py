import json
import os
import re
import signal
import socket

import psutil
import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from tests.support.brokers import free_port
from tests.support.commands import (
    banditfleet,
    is_alive,
    recorded_round,
    room_for,
    small,
    started,
    summary_of,
    wait_until,
    write,
)

ENDLESS = small(rounds=100_000_000)


def test_the_default_scenario_excludes_the_two_faulty_machines(broker_kind, tmp_path):
    done = banditfleet("run", "--broker", broker_kind, "--json", cwd=tmp_path)
    summary = summary_of(done)
    statuses = {id: machine["status"] for id, machine in summary["machines"].items()}
    assert done.returncode == 0
    assert [id for id in statuses if statuses[id] != "active"] == ["flaky", "evil"]
    assert summary == inprocess.play(load()).model_dump()
    assert re.search(r"excluded  flaky: .* has earned 0\.\d+ less than .*others'", done.stderr)
    [folder] = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "summary.json").read_text()) == summary


@pytest.mark.parametrize(
    "options", [["--set", "batch=1"], ["--set", "batch=7"], ["--processes", 2]]
)
def test_batches_and_hosting_change_nothing(options, tmp_path):
    scenario = small(rounds=400)
    summary = summary_of(
        banditfleet("run", write(tmp_path, scenario), "--json", *options, cwd=tmp_path)
    )
    assert summary == inprocess.play(load(scenario)).model_dump()
    assert summary["machines"]["evil"]["status"] == "excluded"


def test_the_papers_rules_exclude_everyone_and_the_run_says_why(tmp_path):
    done = banditfleet("run", "--set", "exclusion.rules=paper", "--json", cwd=tmp_path)
    summary = summary_of(done)
    assert (done.returncode, summary["outcome"], summary["rounds"]) == (1, "all-excluded", 3_640)
    assert "5.69" in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "h=9"], "h"),
        (["--broker", "rabbit"], "embedded, mosquitto or mqtt://"),
        (["--listen", "everywhere"], "ADDRESS:PORT"),
        (["absent.toml"], "absent.toml"),
    ],
)
def test_bad_input_starts_nothing(options, cause, tmp_path):
    done = banditfleet("run", *options, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert not list(tmp_path.iterdir())


def test_an_unreachable_broker_is_named(tmp_path):
    url = f"mqtt://127.0.0.1:{free_port()}"
    done = banditfleet("run", "--broker", url, cwd=tmp_path)
    assert done.returncode == 1
    assert f"{url} cannot be reached" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_taken_port_is_named(broker_kind, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = banditfleet("run", "--broker", broker_kind, "--listen", port, cwd=tmp_path)
    assert done.returncode == 1
    assert f"port {port} on 127.0.0.1 is taken" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_secret_that_cannot_be_written_is_named(tmp_path):
    full_disk = room_for(0, XDG_STATE_HOME=str(tmp_path))
    done = banditfleet("broker", "--port=0", cwd=tmp_path, **full_disk)
    assert done.returncode == 1
    assert "set XDG_STATE_HOME" in done.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_run_needs_no_home_folder_that_it_can_write(tmp_path):
    env = {**os.environ, "HOME": os.devnull, "XDG_STATE_HOME": ""}  # not even root writes there
    done = banditfleet("run", write(tmp_path, small(rounds=64)), cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert "Other commands will not find this broker's password" in done.stderr


def test_a_users_class_that_raises_fails_the_run_with_its_error(tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Brittle:\n"
        "    def command(self, history):\n"
        "        return 0 if history.round < 500 else 1 // 0\n"
    )
    scenario = write(tmp_path, small(policy={"name": "mine:Brittle"}))
    done = banditfleet("run", scenario, "--json", cwd=tmp_path)
    assert (done.returncode, summary_of(done)["outcome"]) == (1, "failed")
    assert "mine:Brittle" in done.stderr
    assert "ZeroDivisionError" in done.stderr


def test_ctrl_c_prints_the_summary_so_far(tmp_path):
    arguments = "run", write(tmp_path, ENDLESS), "--json", "--out", "out"
    with started(*arguments, cwd=tmp_path, process_group=0) as run:
        wait_until(lambda: recorded_round(tmp_path / "out"))
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        output, errors = run.communicate(timeout=60)
    summary = json.loads(output)
    assert (run.returncode, summary["outcome"]) == (130, "interrupted")
    assert summary["rounds"] == recorded_round(tmp_path / "out")
    assert summary["pulls"] == 2 * summary["rounds"]
    assert "Traceback" not in errors
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_stopped_while_it_starts_ends_in_order(number, tmp_path):
    with started("run", write(tmp_path, ENDLESS), "--json", "--out", "out", cwd=tmp_path) as run:
        [fork_server] = wait_until(psutil.Process(run.pid).children)
        family = [fork_server, *wait_until(fork_server.children)]
        run.send_signal(number)
        output, errors = run.communicate(timeout=60)
    assert (run.returncode, json.loads(output)["outcome"]) == (130, "interrupted")
    assert json.loads((tmp_path / "out/summary.json").read_text()) == json.loads(output)
    assert "To resume" in errors
    assert not any(map(is_alive, family))


def test_a_run_that_is_stopped_as_it_forks_leaves_no_process(tmp_path):
    with started("run", write(tmp_path, ENDLESS), cwd=tmp_path) as run:
        [fork_server] = wait_until(psutil.Process(run.pid).children)
        run.send_signal(signal.SIGINT)
        errors = run.communicate(timeout=60)[1]
    assert run.returncode == 130
    assert "Traceback" not in errors
    wait_until(lambda: not is_alive(fork_server))


def test_no_process_outlives_kill_9_not_even_a_frozen_one(broker_kind, tmp_path):
    faults = [{"at": 64, "do": "freeze", "target": "good-1"}]
    scenario = write(tmp_path, ENDLESS | {"faults": faults})
    with started("run", scenario, "--broker", broker_kind, "--out", "out", cwd=tmp_path) as run:
        wait_until(lambda: recorded_round(tmp_path / "out"))
        family = psutil.Process(run.pid).children(recursive=True)
        wait_until(lambda: any(p.status() == psutil.STATUS_STOPPED for p in family))
        run.kill()
    assert len(family) >= 7  # the fork server, the broker, the agent and four machines
    wait_until(lambda: not any(map(is_alive, family)))


def test_machines_and_help_load_no_heavy_package(tmp_path):
    heavy = "numba", "scipy", "matplotlib", "amqtt"
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = banditfleet("--help", cwd=tmp_path, env=environment).stderr
    scenario = write(tmp_path, small(rounds=64))
    imports += banditfleet("run", scenario, "--out", "out", cwd=tmp_path, env=environment).stderr
    imports += (tmp_path / "out/logs/machines.log").read_text()
    assert "banditfleet_machines.service" in imports
    assert not [name for name in heavy if f" {name}\n" in imports]


def test_ctrl_c_while_a_dataclass_is_being_made_exits_with_130(tmp_path):
    """Importing one runs `exec`, and CPython remembers an interrupt there even if it is handled."""
    (tmp_path / "tomli_w.py").write_text('exec("raise KeyboardInterrupt")')
    assert banditfleet("run", cwd=tmp_path).returncode == 130
