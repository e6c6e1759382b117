"""Listeners beyond loopback, in a network namespace that nothing else can reach."""

import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack

import pytest

from banditfleet_broker.certificates import issue
from tests.support.brokers import running_mosquitto
from tests.support.commands import banditfleet, small, started, summary_of, write
from tests.support.devices import KINDS, enrolled, scenario

pytestmark = [pytest.mark.netns, pytest.mark.device]

ADDRESS = "192.0.2.1"


@pytest.fixture
def gateway(tmp_path):
    """The options that run a command on a computer with this address and a new account."""
    script = (
        f"PATH=$PATH:/sbin; ip link set lo up; ip address add {ADDRESS}/32 dev lo; echo up; cat"
    )
    command = ["sh", "-c", 'exec unshare --map-root-user --net sh -ec "$0"', script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as holder:
        if holder.stdout.readline() != "up\n":
            pytest.skip("this needs unshare, ip, and the right to make a network namespace")
        yield {
            "prefix": ["nsenter", f"--target={holder.pid}", "-U", "-n", "--preserve-credentials"],
            "cwd": tmp_path,
            "env": os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")},
        }


def device(kind, gateway, **changes):
    file = gateway["cwd"] / f"{kind}.json"
    if changes:
        keys = json.loads((gateway["cwd"] / "porch.json").read_text())
        file.write_text(json.dumps(keys | changes))
    return enrolled(kind, file, gateway["prefix"])


def line_with(words, stream):
    return next(line for line in stream if words in line)


def test_each_kind_of_device_joins_a_run_by_its_printed_directions(gateway, broker_kind):
    write(gateway["cwd"], scenario(KINDS, emulated=1, h=4, rounds=64, fleet="the shed"))
    options = "--listen=0.0.0.0:1883", f"--broker={broker_kind}", "--json"
    with started("run", "fleet.toml", *options, **gateway) as run, ExitStack() as devices:
        assert f"at mqtts://{ADDRESS}:1883." in line_with("Waiting up to", run.stderr)
        commands = [shlex.split(line_with("banditfleet enroll", run.stderr)) for _ in KINDS]
        assert "3 unreachable" in line_with("Round 0", run.stderr)
        for kind, command in zip(KINDS, commands, strict=True):
            assert banditfleet(*command[1:], **gateway).returncode == 0
            devices.enter_context(device(kind, gateway))
        said = run.stderr.read()
        summary = json.loads(run.stdout.read())
    assert (summary["outcome"], summary["pulls"]) == ("completed", 256), said


@pytest.fixture
def broker(gateway):
    assert banditfleet("enroll", "porch", **gateway).returncode == 0  # before any broker has run
    with started("broker", "--host=0.0.0.0", **gateway) as process:
        assert process.stdout.readline() == f"Listening on mqtts://{ADDRESS}:8883\n"
        yield process


@pytest.mark.usefixtures("broker")
def test_no_device_trusts_another_authority_or_name_or_sends_its_password_in_the_clear(gateway):
    issue([ADDRESS], gateway["cwd"] / "stranger")
    stranger = (gateway["cwd"] / "stranger/ca.crt").read_text()
    cases = [
        (
            {"ca": stranger},
            ["cannot be trusted", "CERTIFICATE_VERIFY_FAILED", "not correctly signed"],
        ),
        ({"host": "127.0.0.2"}, ["mismatch", "mismatch", "does not match"]),
    ]
    for changes, complaints in cases:
        with ExitStack() as stack:
            devices = [stack.enter_context(device(kind, gateway, **changes)) for kind in KINDS]
            for each, complaint in zip(devices, complaints, strict=True):
                each.wait_for(complaint)
                assert not re.search("Connected|Success", each.output)
    for kind in "paho", "board":
        with device(kind, gateway, ca=None) as each:
            each.wait_for("in the clear")
            assert each.process.wait(60) != 0


@pytest.mark.usefixtures("broker")
def test_this_account_needs_no_certificate_and_another_gets_nowhere_without_tls(gateway):
    write(gateway["cwd"], small(rounds=64))
    for url in "mqtt://localhost", f"mqtts://{ADDRESS}":
        done = banditfleet("run", "fleet.toml", f"--broker={url}", "--json", **gateway)
        assert summary_of(done)["outcome"] == "completed"
    elsewhere = gateway | {"env": os.environ}
    done = banditfleet("run", "fleet.toml", f"--broker=mqtt://{ADDRESS}:8883", **elsewhere)
    assert "speaks TLS, so use mqtts://" in done.stderr
    done = banditfleet("run", "fleet.toml", f"--broker=mqtt://{ADDRESS}:1883", **elsewhere)
    assert "cannot be reached" in done.stderr


def test_no_tls_is_the_way_out(gateway):
    write(gateway["cwd"], scenario(KINDS, h=3, rounds=64))
    with ExitStack() as devices:
        for kind in KINDS:
            banditfleet("enroll", kind, f"--broker=mqtt://{ADDRESS}", **gateway)
            devices.enter_context(device(kind, gateway))
        options = "--listen=0.0.0.0:1883", "--no-tls", "--json"
        done = banditfleet("run", "fleet.toml", *options, **gateway)
    assert summary_of(done)["pulls"] == 192
    assert not (gateway["cwd"] / "state/banditfleet/tls").exists()


@pytest.mark.mosquitto
def test_the_mosquitto_of_credentials_speaks_tls_under_an_enrolled_name_and_reloads(gateway):
    write(gateway["cwd"], scenario(["board"]))
    banditfleet("enroll", "board", "--broker=mqtts://127.0.0.2:8884", **gateway)
    banditfleet("credentials", "fleet.toml", "--out=own", "--listen=0.0.0.0:8884", **gateway)
    with (
        running_mosquitto(
            "-c", "own/mosquitto.cfg", cwd=gateway["cwd"], prefix=gateway["prefix"]
        ) as mosquitto,
        device("board", gateway) as board,
    ):
        board.wait_for("Connected")
        banditfleet("enroll", "board", "--renew", "--broker=mqtts://127.0.0.2:8884", **gateway)
        banditfleet("credentials", "fleet.toml", "--out=own", "--listen=0.0.0.0:8884", **gateway)
        mosquitto.send_signal(signal.SIGHUP)
        board.wait_for("The broker refused machine.board")
        board.power_off()
        board.power_on()
        board.wait_for("Connected", times=2)
