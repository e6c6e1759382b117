"""A real fleet's months in half a minute: it sleeps, lags, breaks, is mended, and grows."""

import csv
from contextlib import ExitStack, contextmanager
from datetime import datetime

import pytest

from banditfleet import load, verify
from tests.support.brokers import Broker
from tests.support.commands import banditfleet, started, write
from tests.support.devices import pi, status_when

ROUND_S = 0.25
SENSOR = """
import os, time
def read(arm):
    time.sleep({read_s})
    return 0.05 if os.path.exists("broken") else 0.9
"""
DEVICES = {
    "north": {},
    "south": {},
    "west": {},
    "porch": {},
    "sleeper": {"sleep_s": 4 * ROUND_S},
    "slow": {"sensor": SENSOR.format(read_s=1.5 * ROUND_S)},
}


def greenhouse(ids):
    return {
        "h": 5,
        "arms": 1,
        "round_s": ROUND_S,
        "exclusion": {"check_every": 8, "honest": 3},
        "machines": [{"id": id, "device": True} for id in ids],
    }


@pytest.mark.mosquitto
def test_a_fleet_with_no_end_is_looked_after_and_keeps_its_pace(tmp_path):
    def plug_in(id, **options):
        (tmp_path / id).mkdir()
        options = {"sensor": SENSOR.format(read_s=0)} | options
        return stack.enter_context(pi(broker, id, tmp_path / id, **options))

    def when(after=0, **due):
        """The first status past that round in which these machines have these statuses."""

        def holds(status):
            found = {machine.id: machine.status for machine in status.machines}
            return status.agent == "running" and status.round > after and found | due == found

        return status_when(broker, holds)

    @contextmanager
    def agent(ids):
        arguments = "agent", write(tmp_path, greenhouse(ids)), "--broker", broker.url, "--out=run"
        with started(*arguments, cwd=tmp_path) as process:
            yield
            process.terminate()
            assert "To resume" in process.communicate()[0]
            assert process.returncode == 0
        status_when(broker, lambda status: status.agent == "stopped")

    with Broker("mosquitto", [*DEVICES, "new"]) as broker, ExitStack() as stack:
        devices = {id: plug_in(id, **options) for id, options in DEVICES.items()}
        with agent(DEVICES):
            when(after=8, sleeper="sleeping", porch="active", slow="active")
            (tmp_path / "porch/broken").touch()
            new = plug_in("new")
            excluded = when(porch="excluded")
            assert (excluded.counts["excluded"], excluded.recent_reward) == (1, 0.9)
            devices["porch"].wait_for("Excluded from the fleet")
            (tmp_path / "porch/broken").unlink()
            readmit = banditfleet("readmit", "porch", "--broker", broker.url, cwd=tmp_path)
            assert readmit.returncode == 0
            before = when(porch="active")
            devices["porch"].wait_for("Readmitted")
            new.wait_for("Not in the fleet")
            when(after=before.round + 1, porch="active")
        with agent(["new", *DEVICES]):
            again = when(new="active", porch="active")
            when(after=again.round + 24, new="active", porch="active", sleeper="sleeping")
    assert "new" not in [machine.id for machine in before.machines]

    assert (verification := verify(tmp_path / "run")), verification
    result = load(tmp_path / "run")
    told = [(e.kind, e.machine) for e in result.events if e.kind != "slow"]
    assert told == [
        ("excluded", "porch"),
        ("readmitted", "porch"),
        ("changed", None),
        ("resumed", None),
    ]
    assert ("slow", "slow") in [(event.kind, event.machine) for event in result.events]
    summary = result.summary
    pulls = {id: machine.pulls for id, machine in summary.machines.items()}
    assert summary.rounds / 10 < pulls["sleeper"] <= summary.rounds / 4
    assert summary.rounds / 5 < pulls["slow"] <= summary.rounds / 2 + 2
    assert pulls["new"] > 10

    # The agent's own clock dates each round, so a test that is slow to look changes nothing.
    banditfleet("export", "run", "--out=pulls.csv", cwd=tmp_path)
    with (tmp_path / "pulls.csv").open() as file:
        times = {int(r["round"]): datetime.fromisoformat(r["time"]) for r in csv.DictReader(file)}
    [stop] = summary.resumed_at
    stretches = [r for r in times if r <= stop], [r for r in times if r > stop]
    rounds = sum(each[-1] - each[0] for each in stretches)
    seconds = sum((times[each[-1]] - times[each[0]]).total_seconds() for each in stretches)
    assert rounds > 40
    assert 0.95 <= rounds * ROUND_S / seconds < 1.02
