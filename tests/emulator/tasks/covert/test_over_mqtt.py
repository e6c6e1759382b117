"""The covert task as real processes around a real broker."""

import signal
import subprocess
import sys
from contextlib import suppress

from banditfleet import load as load_run
from banditfleet.record.folder import read
from banditfleet.scenario.loading import load
from banditfleet.tasks.covert.hosting import read_pulls
from banditfleet.tasks.covert.simulation import simulate_seeds
from banditfleet_core.errors import InputError
from tests.support.brokers import Broker
from tests.support.commands import banditfleet, started, summary_of, wait_until, write
from tests.support.covert import scenario

LONG = scenario("A", mode="paper")  # hundreds of pulls, over some 80,000 steps


def simulated(keys):
    plan = load(keys)
    return simulate_seeds(plan, [plan.seed])[0].model_dump()


def recorded(folder):
    with suppress(InputError), read(folder) as record:
        return list(read_pulls(record.database))
    return []


def test_run_gives_the_simulators_summary_and_records_every_pull(tmp_path, broker_kind):
    path = write(tmp_path, scenario("A"))
    done = banditfleet("run", path, "--broker", broker_kind, "--out", "out", "--json", cwd=tmp_path)
    summary = summary_of(done)
    assert (done.returncode, summary) == (0, simulated(scenario("A")))
    assert "named arm 0 the best" in done.stderr
    assert load_run(tmp_path / "out").summary.model_dump() == summary

    *earlier, last = recorded(tmp_path / "out")
    assert (last.number, last.step, last.spent) == tuple(
        map(summary.get, ["pulls", "steps", "spent"])
    )
    assert last.evidence > last.threshold
    assert all(pull.evidence <= pull.threshold for pull in earlier)
    with read(tmp_path / "out") as record:
        assert record.database.health()["sensor"].requests == summary["pulls"]


def test_an_undecided_run_exits_with_1(tmp_path):
    keys = scenario("A", arms=[1.0, 1.0], max_steps=5_000)
    done = banditfleet("run", write(tmp_path, keys), "--json", cwd=tmp_path)
    assert (done.returncode, summary_of(done)) == (1, simulated(keys))
    assert (summary_of(done)["outcome"], summary_of(done)["steps"]) == ("undecided", 5_000)
    assert "expect up to 1,000,000 pulls and no answer" in " ".join(done.stderr.split())
    assert "The best arms tie, so no limit is enough" in " ".join(done.stderr.split())


def test_a_run_survives_ctrl_c_and_kill_9_of_both_ends(tmp_path):
    path, out = write(tmp_path, LONG), tmp_path / "out"
    paced = write(tmp_path, LONG | {"round_s": 5e-5}, "paced.toml")
    with Broker("embedded", machines=("sensor",)) as broker:
        agent = ["agent", paced, "--broker", broker.url, "--out", out, "--json"]
        machine = ["machine", path, "--id", "sensor", "--broker", broker.url]
        with started(*machine, cwd=tmp_path):
            with started(*agent, cwd=tmp_path) as first:
                wait_until(lambda: len(recorded(out)) > 10)
                first.send_signal(signal.SIGINT)
                assert first.wait(60) == 130
            stopped = load_run(out).summary
            assert (stopped.outcome, stopped.steps) == ("interrupted", recorded(out)[-1].step)
            with started(*agent, cwd=tmp_path):
                wait_until(lambda: len(recorded(out)) > stopped.pulls + 10)
        killed_at = recorded(out)[-1].step
        with started(*machine, cwd=tmp_path) as second:
            done = banditfleet(*agent, cwd=tmp_path)
            assert (done.returncode, second.wait(60)) == (0, 0)
    assert summary_of(done) == simulated(LONG) | {"resumed_at": [stopped.steps, killed_at]}


def test_an_agent_with_no_machine_fails_and_says_so(tmp_path):
    path = write(tmp_path, scenario(start_timeout_s=1))
    with Broker("embedded", machines=("sensor",)) as broker:
        done = banditfleet("agent", path, "--broker", broker.url, "--json", cwd=tmp_path)
    assert (done.returncode, summary_of(done)["outcome"]) == (1, "failed")
    assert "No reading from sensor" in done.stderr


def test_neither_end_loads_numba():
    imports = "import sys, banditfleet.runtime.agent, banditfleet.runtime.machines"
    code = f"{imports}; print({{'numba', 'scipy'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
