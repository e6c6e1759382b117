"""A run with no end outlasts its broker, and dates no reading wrongly across an outage."""

import csv
import signal
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime

import pytest

from banditfleet import load, verify
from tests.support.brokers import Broker, free_port
from tests.support.commands import banditfleet, recorded_round, started, wait_until, write
from tests.support.devices import pi

IDS = "north", "south", "west"
ROUND_S = 0.25
OUTAGE_S = 6.0
# A reward tells when it was read. While there is a file called `hold`, no read returns.
CLOCK = """
import os, time
def read(arm):
    reward = (time.time() - {epoch}) / 1_000
    while os.path.exists("../hold"):
        open("held", "w").close()
        time.sleep(0.01)
    return reward
"""


def greenhouse(**changes):
    machines = [{"id": id, "device": True} for id in IDS]
    keys = {"h": 3, "arms": 1, "seed": 1, "round_s": ROUND_S, "exclusion": {"rules": "none"}}
    return keys | {"machines": machines} | changes


class Site:
    """A broker and three devices."""

    def __init__(self, folder, stack):
        self.folder, self.epoch = folder, time.time()
        self.broker = stack.enter_context(Broker(port=free_port()))
        self.devices = {}
        for id in IDS:
            (folder / id).mkdir()
            sensor = CLOCK.format(epoch=self.epoch)
            self.devices[id] = stack.enter_context(pi(self.broker, id, folder / id, sensor))
        for device in self.devices.values():
            device.wait_for("Connected")

    @contextmanager
    def agent(self, command="agent", **changes):
        path = write(self.folder, greenhouse(**changes))
        arguments = command, path, "--broker", self.broker.url, "--out=run"
        with started(*arguments, cwd=self.folder) as process:
            self.process = process
            self.play(4)
            yield process

    def play(self, rounds):
        until = recorded_round(self.folder / "run") + rounds
        self.wait_for(lambda: recorded_round(self.folder / "run") >= until)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()

    def wait_out(self, seconds):
        until = time.monotonic() + seconds
        self.wait_for(lambda: time.monotonic() > until)

    def stop(self):
        self.process.terminate()
        said = "".join(self.process.communicate())
        assert self.process.returncode == 0, said
        return " ".join(said.split())

    def pulls(self):
        return min(each.pulls for each in load(self.folder / "run").summary.machines.values())

    def check_times(self):
        """Each reading has its true time or none, and those before and after have theirs."""
        assert verify(self.folder / "run")
        banditfleet("export", "run", "--out=pulls.csv", cwd=self.folder)
        with (self.folder / "pulls.csv").open() as file:
            rows = list(csv.DictReader(file))
        read_at = [self.epoch + 1_000 * float(row["reward"]) for row in rows if row["time"]]
        stated = [datetime.fromisoformat(row["time"]).timestamp() for row in rows if row["time"]]
        assert stated == pytest.approx(read_at, rel=0, abs=OUTAGE_S - 1)
        assert stated[-1] - stated[0] > OUTAGE_S
        assert len(stated) > len(rows) / 2


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


@pytest.mark.parametrize("command", ["run", "agent"])
def test_being_stopped_is_the_normal_end_though_a_device_is_unreachable(site, command):
    with site.agent(command, deadline_s=1, read_s=0.1):
        site.devices["west"].power_off()
        site.wait_for(lambda: load(site.folder / "run").summary.machines["west"].status != "active")
        site.stop()
    assert (load(site.folder / "run").passed, load(site.folder / "run").unmet) == (True, [])


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_it_waits_for_its_broker_and_no_reading_gets_a_wrong_time(site, outage):
    with site.agent(start_timeout_s=5):
        before = site.pulls()
        if outage == "killed":
            site.broker.kill()
        else:
            site.broker.signal(signal.SIGSTOP)
        site.wait_out(OUTAGE_S + 1)
        site.wait_for(lambda: "The run waits" in (site.folder / "run/logs/agent.log").read_text())
        if outage == "killed":
            site.broker.start()
        else:
            site.broker.signal(signal.SIGCONT)
        site.wait_for(lambda: site.pulls() > before + 8)
        said = site.stop()
    assert (said.count("The run waits"), said.count("is back")) == (1, 1)
    site.check_times()


def test_readings_that_a_killed_agent_had_asked_for_get_no_wrong_time(site):
    with site.agent(round_s=1.0) as process:
        (site.folder / "hold").touch()
        site.wait_for(lambda: all((site.folder / id / "held").exists() for id in IDS))
        process.kill()
    (site.folder / "hold").unlink()
    resume_at = time.monotonic() + OUTAGE_S
    wait_until(lambda: time.monotonic() > resume_at)
    with site.agent(round_s=1.0):
        site.stop()
    site.check_times()


@pytest.mark.parametrize("command", [["run"], ["agent"], ["machine", "--id=good"]])
def test_a_wrong_address_or_password_at_the_start_still_fails(tmp_path, monkeypatch, command):
    machines = [{"id": "porch", "device": True}, {"id": "good"}]
    write(tmp_path, greenhouse(h=1, arms=[0.5], machines=machines))
    arguments = *command, "fleet.toml", "--broker"
    nobody = f"mqtt://127.0.0.1:{free_port()}"
    done = banditfleet(*arguments, nobody, "--set=start_timeout_s=1", cwd=tmp_path)
    assert (done.returncode, "cannot be reached" in done.stderr) == (1, True)
    monkeypatch.setenv("BANDITFLEET_PASSWORD", "wrong")
    with Broker() as broker:
        done = banditfleet(*arguments, broker.url, "--set=start_timeout_s=3600", cwd=tmp_path)
    assert (done.returncode, "refused the password" in done.stderr) == (1, True)


def test_an_emulated_machine_waits_for_the_broker_too(tmp_path):
    machines = [{"id": "porch", "device": True}, {"id": "good"}]
    write(tmp_path, greenhouse(h=1, arms=[0.5], machines=machines, start_timeout_s=2))
    with Broker(port=free_port()) as broker:
        arguments = "machine", "fleet.toml", "--id=good", "--broker", broker.url
        with started(*arguments, cwd=tmp_path) as machine:
            assert any("Connected" in line for line in machine.stderr)
            broker.kill()
            assert any("Trying again" in line for line in machine.stderr)
            back_at = time.monotonic() + 3
            wait_until(lambda: time.monotonic() > back_at)
            broker.start()
            assert any("Connected" in line for line in machine.stderr)
