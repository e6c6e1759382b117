"""Locking a device out, by `enroll --renew` or by taking it out of a run."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from banditfleet.record.folder import claim
from banditfleet.scenario.loading import load
from banditfleet_core.errors import InputError
from banditfleet_core.mqtt import credentials, revocations
from banditfleet_core.mqtt.endpoint import account_secret, endpoint
from banditfleet_core.protocol.topics import machine_topic
from tests.support import devices
from tests.support.brokers import free_port, running_mosquitto
from tests.support.clients import client, log_in, next_payload, packet, wait_for_hang_up
from tests.support.commands import (
    banditfleet,
    recorded_round,
    small,
    started,
    summary_of,
    wait_until,
    write,
)
from tests.support.containers import compose_command


class Gateway:
    """A new account, and the port of its broker."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.secret = str(account_secret()[0])  # as plain text, it derives the first passwords
        self.revoked = Path(f"{account_secret()[1]}.revoked")

    def command(self, *arguments, code=0):
        done = banditfleet(*arguments, cwd=self.folder)
        assert done.returncode == code, done.stderr
        return done

    def enroll(self, id, *options):
        self.command("enroll", id, "--broker", self.url, *options)
        return json.loads((self.folder / f"{id}.json").read_text())["password"]

    def log_in(self, id, password, **options):
        return log_in(self, f"machine.{id}", given=password, **options)

    def admits(self, id, password):
        try:
            self.log_in(id, password).close()
        except PermissionError:
            return False
        return True

    @contextmanager
    def broker(self, **options):
        with started("broker", f"--port={self.port}", cwd=self.folder, **options) as process:
            assert "Listening" in process.stdout.readline()
            yield process

    @contextmanager
    def run(self, ids, *options):
        """A run with no end, from when it has played a round."""
        write(self.folder, greenhouse(*ids))
        played = recorded_round(self.folder / "run")
        with started("run", "fleet.toml", "--out=run", *options, cwd=self.folder) as process:
            wait_until(lambda: recorded_round(self.folder / "run") > played or process.poll(), 600)
            assert process.poll() is None, process.stderr.read()
            yield
            process.terminate()
            process.communicate()


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Gateway(tmp_path)


def greenhouse(*ids):
    scenario = devices.scenario(ids, emulated=1, round_s=0.05, deadline_s=2, start_timeout_s=20)
    return {key: value for key, value in scenario.items() if key != "rounds"}


def resume_with(folder, *ids):
    with claim(folder / "run", load(greenhouse(*ids))):
        pass


def is_up(wire):
    wire.sendall(packet(0xC0))
    return wire.recv(2) == packet(0xD0)


def test_renewing_locks_out_the_old_password_at_once_and_for_good(gateway):
    stolen, shed = gateway.enroll("porch"), gateway.enroll("shed")
    assert stolen == credentials.password(gateway.secret, "machine.porch")
    with gateway.broker() as broker, gateway.log_in("shed", shed) as bystander:
        passwords = [stolen]
        for _ in range(2):
            thief = gateway.log_in("porch", passwords[-1])
            passwords.append(gateway.enroll("porch", "--renew"))
            wait_for_hang_up(thief)
            assert "machine.porch" in broker.stderr.readline()
        assert [gateway.admits("porch", each) for each in passwords] == [False, False, True]
        assert is_up(bystander)
    with gateway.broker():
        assert [gateway.admits("porch", each) for each in passwords] == [False, False, True]
        assert gateway.admits("shed", shed)
    assert (gateway.enroll("porch"), gateway.enroll("shed")) == (passwords[-1], shed)
    assert gateway.command("password", "porch").stdout.strip() == passwords[-1]


def test_an_account_with_no_secret_claims_to_lock_nobody_out(gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    refused = gateway.command("enroll", "porch", "--renew", "--broker", gateway.url, code=2)
    assert "There is no password to renew" in refused.stderr
    assert not (tmp_path / "another").exists()


async def test_a_dropped_connection_leaves_no_will(gateway):
    reports = machine_topic("default", "porch", "report")
    with gateway.broker():
        async with client(gateway, "agent") as agent:
            await agent.subscribe(reports, 1)
            thief = gateway.log_in("porch", gateway.enroll("porch"), will=(reports, "forged"))
            renewed = gateway.enroll("porch", "--renew")
            wait_for_hang_up(thief)
            async with client(gateway, "machine.porch", password=renewed) as porch:
                await porch.publish(reports, "true", 1)
            assert await next_payload(agent) == b"true"


def test_every_way_to_the_secret_gives_the_new_password(gateway, monkeypatch):
    own = gateway.folder / "own secret"
    own.write_text(credentials.new_secret())
    (link := gateway.folder / "link").symlink_to(own)
    with gateway.broker(env=os.environ | {"BANDITFLEET_SECRET_FILE": str(own)}):
        for file in own, link, credentials.secret_file("127.0.0.1", gateway.port):
            with monkeypatch.context() as patch:
                patch.setenv("BANDITFLEET_SECRET_FILE", str(file))
                renewed = gateway.enroll("porch", "--renew")
                assert endpoint(gateway.url, "machine.porch").find_login().password == renewed
            assert gateway.admits("porch", renewed)
            assert endpoint(gateway.url, "machine.porch").find_login().password == renewed
        assert renewed in gateway.command("password", "porch", "--broker", gateway.url).stdout


@pytest.mark.parametrize("broker", ["own", "standalone"])
def test_a_run_starts_its_machines_with_their_new_passwords(gateway, broker):
    for id in "program", "good-1", "porch":
        gateway.enroll(id, "--renew")
    scenario = devices.scenario(["porch"], emulated=2, h=4, rounds=16)
    command = [sys.executable, str(devices.EXAMPLES / "paho_machine.py")]
    scenario["machines"].append({"id": "program", "command": command})
    write(gateway.folder, scenario)
    with devices.enrolled("pi", gateway.folder / "porch.json"):
        if broker == "own":
            done = gateway.command("run", "fleet.toml", "--json", "--listen", gateway.port)
        else:
            with gateway.broker():
                done = gateway.command("run", "fleet.toml", "--json", "--broker", gateway.url)
    assert [each["pulls"] for each in summary_of(done)["machines"].values()] == [16] * 4


def test_renewing_under_a_run_that_listens(gateway, broker_kind):
    """The embedded broker follows at once, and Mosquitto when the run is started again."""
    stolen, options = gateway.enroll("porch"), ("--listen", gateway.port, "--broker", broker_kind)
    with devices.enrolled("pi", gateway.folder / "porch.json") as porch:
        with gateway.run(["porch"], *options):
            thief = gateway.log_in("porch", stolen)
            renewed = gateway.enroll("porch", "--renew")
            is_embedded = broker_kind == "embedded"
            assert gateway.admits("porch", renewed) == is_embedded
            if is_embedded:
                wait_for_hang_up(thief)
                porch.wait_for("refused the password for machine.porch")
        thief.close()
        porch.power_off()
        porch.power_on()
        with gateway.run(["porch"], *options):
            assert [gateway.admits("porch", each) for each in (stolen, renewed)] == [False, True]


@pytest.mark.mosquitto
def test_your_own_mosquitto_drops_the_old_password_when_it_reloads(gateway):
    def write_credentials(*ids):
        write(gateway.folder, greenhouse(*ids))
        gateway.command("credentials", "fleet.toml", "--out=own", "--listen", gateway.port)

    first = {id: gateway.enroll(id) for id in ("porch", "roof", "shed")}
    write_credentials(*first)
    with running_mosquitto("-c", "own/mosquitto.cfg", cwd=gateway.folder) as mosquitto:
        thief, removed, bystander = (gateway.log_in(*each) for each in first.items())
        renewed = gateway.enroll("porch", "--renew")
        write_credentials("porch", "shed")
        mosquitto.send_signal(signal.SIGHUP)
        wait_for_hang_up(thief)
        wait_for_hang_up(removed)
        assert [gateway.admits(*each) for each in first.items()] == [False, False, True]
        assert gateway.admits("porch", renewed)
        with bystander:
            assert is_up(bystander)


def test_a_removed_device_cannot_log_in_to_the_standalone_broker(gateway):
    _, shed, new = (gateway.enroll(id) for id in ("porch", "shed", "new"))
    on_it = "--broker", gateway.url
    with (
        gateway.broker() as broker,
        devices.enrolled("pi", gateway.folder / "porch.json"),
        devices.enrolled("pi", gateway.folder / "shed.json") as device,
    ):
        with gateway.run(["porch", "shed"], *on_it):
            connected = gateway.log_in("shed", shed)
        with gateway.run(["porch"], *on_it):
            wait_for_hang_up(connected)
            assert "machine.shed, which was removed" in broker.stderr.readline()
            device.wait_for("refused the password for machine.shed")
            assert "was removed" in gateway.command("enroll", "shed", *on_it).stdout
            assert not gateway.admits("shed", shed)
            assert gateway.admits("new", new)
            with devices.enrolled("pi", gateway.folder / "new.json") as stranger:
                stranger.wait_for("Not in the fleet")
        joins = device.output.count("Joined")
        with gateway.run(["porch", "shed"], *on_it):
            device.wait_for("Joined", joins + 1)


def test_a_removed_device_cannot_log_in_to_the_broker_of_a_run(gateway, broker_kind):
    gateway.enroll("porch")
    shed, options = gateway.enroll("shed"), ("--listen", gateway.port, "--broker", broker_kind)
    resume_with(gateway.folder, "porch", "shed")
    with devices.enrolled("pi", gateway.folder / "porch.json"):
        with gateway.run(["porch"], *options):
            assert not gateway.admits("shed", shed)
        with (
            devices.enrolled("pi", gateway.folder / "shed.json"),
            gateway.run(["porch", "shed"], *options),
        ):
            assert gateway.admits("shed", shed)


@pytest.mark.compose
@pytest.mark.timeout(900)
@pytest.mark.xdist_group("compose")
def test_a_broker_in_a_container_starts_with_the_revocations(gateway):
    compose_command()
    stolen, shed = gateway.enroll("porch"), gateway.enroll("shed")
    renewed = gateway.enroll("porch", "--renew")
    resume_with(gateway.folder, "porch", "shed")
    with (
        devices.enrolled("pi", gateway.folder / "porch.json"),
        gateway.run(["porch"], "--compose", "--listen", gateway.port),
    ):
        assert [gateway.admits("porch", each) for each in (stolen, renewed)] == [False, True]
        assert not gateway.admits("shed", shed)


def test_what_lets_a_removed_device_in_again(gateway):
    def remove_it():
        resume_with(gateway.folder, "porch", "shed")
        resume_with(gateway.folder, "porch")
        assert not gateway.admits("shed", shed)

    shed = gateway.enroll("shed")
    with gateway.broker():
        remove_it()
        with claim(gateway.folder / "test", load(small(machines=[{"id": "shed"}, {"id": "b"}]))):
            assert not gateway.admits("shed", shed)  # an emulated namesake does not
        resume_with(gateway.folder / "another fleet", "shed")
        resume_with(gateway.folder, "porch")
        assert gateway.admits("shed", shed)
        remove_it()
        assert gateway.admits("shed", gateway.enroll("shed", "--renew"))
        assert not gateway.admits("shed", shed)


def test_no_damage_passes_for_fewer_revocations(gateway):
    gateway.enroll("porch", "--renew")
    whole = gateway.revoked.read_bytes()
    cut = (whole[:size] for size in range(len(whole)))
    flipped = (whole[:i] + bytes([byte ^ 1]) + whole[i + 1 :] for i, byte in enumerate(whole))
    for damaged in *cut, *flipped:
        gateway.revoked.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            revocations.read(gateway.revoked)


@pytest.mark.parametrize("fault", ["damaged", "unreadable"])
def test_without_its_revocations_no_broker_admits_a_machine(gateway, fault):
    stolen, shed = gateway.enroll("porch"), gateway.enroll("shed")
    renewed = gateway.enroll("porch", "--renew")
    write(gateway.folder, greenhouse("porch"))
    (spoilt := gateway.folder / "spoilt").write_text("")
    os.link(gateway.revoked, backup := gateway.folder / "backup")
    if fault == "unreadable":  # even for root
        spoilt.unlink()
        spoilt.symlink_to(gateway.folder)
    with gateway.broker() as broker, gateway.log_in("shed", shed) as connected:
        spoilt.replace(gateway.revoked)
        assert "No machine can log in" in broker.stderr.readline()
        assert not gateway.admits("porch", stolen)
        assert not gateway.admits("shed", shed)
        assert is_up(connected)
        gateway.command("password", "--user=viewer", "--broker", gateway.url)
        for command in (
            ["broker", "--port=0"],
            ["run", "fleet.toml"],
            ["enroll", "porch", "--renew"],
            ["password", "porch"],
            ["credentials", "fleet.toml", "--out=own"],
        ):
            assert "which devices are locked out" in gateway.command(*command, code=2).stderr
        backup.replace(gateway.revoked)
        assert "can log in again" in broker.stderr.readline()
        assert [gateway.admits("porch", each) for each in (stolen, renewed)] == [False, True]


def test_a_broker_whose_revocations_are_deleted_keeps_them_and_says_so(gateway):
    stolen = gateway.enroll("porch")
    gateway.enroll("porch", "--renew")
    with gateway.broker() as broker:
        gateway.revoked.unlink()
        assert f"{gateway.revoked} is gone" in broker.stderr.readline()
        assert not gateway.admits("porch", stolen)


def test_renewals_at_the_same_time_are_all_kept(gateway):
    secret, ids = account_secret()[0], [str(number) for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda id: credentials.renew(secret, id), ids))
    assert len(revocations.read(gateway.revoked).renewed) == len(ids)


def test_a_renewal_that_fails_changes_no_password(gateway):
    before = gateway.enroll("porch")
    gateway.command("enroll", "porch", "--renew", "--out=no/such/folder.json", code=2)
    Path(f"{gateway.revoked}.lock").mkdir()
    failed = gateway.command("enroll", "porch", "--renew", code=1)
    assert "no device was locked out" in failed.stderr
    assert json.loads((gateway.folder / "porch.json").read_text())["password"] == before
    assert gateway.enroll("porch") == before
