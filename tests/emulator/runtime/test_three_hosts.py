"""Fleets on a Dask cluster with TLS, whose hosts have their own addresses and files."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from banditfleet import load, simulate
from banditfleet_broker.certificates import issue
from banditfleet_core.mqtt.credentials import new_secret, password
from tests.support.brokers import mosquitto
from tests.support.clusters import ADDRESSES, NODES, ROOT, ThreeHosts
from tests.support.commands import (
    banditfleet,
    recorded_round,
    small,
    started,
    summary_of,
    wait_until,
    write,
)
from tests.support.telemetry import greenhouse, received_in, rounds_of

pytestmark = [pytest.mark.netns, pytest.mark.xdist_group("three-hosts")]

SCHEDULER = "--scheduler=tls://head:8786"
LISTEN = "--listen=0.0.0.0:8883"

HELD_RUN = """
import banditfleet
from banditfleet.updates import Notice

def watch(update):
    if isinstance(update, Notice):
        print(update.text, flush=True)
    elif getattr(update, "kind", "") == "fault" and update.machine == "good-1":
        print("Held.", flush=True)
        input()

where = {"scheduler": "tls://head:8786", "listen": "0.0.0.0:8883"}
banditfleet.run("fleet.toml", out="out", watch=watch, **where)
"""

CAPTURE = """
import socket
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as lan:
    lan.bind(("lan", 0))
    with open("capture", "wb", buffering=0) as file:
        print(flush=True)
        while True:
            file.write(lan.recv(100_000))
"""


@pytest.fixture(scope="module")
def _hosts(tmp_path_factory):
    with ThreeHosts(tmp_path_factory.mktemp("head"), tmp_path_factory.getbasetemp()) as hosts:
        hosts.start()
        yield hosts


@pytest.fixture
def hosts(_hosts):
    _hosts.wait_for_workers()
    yield _hosts
    wait_until(lambda: not any(map(_hosts.fleet_processes, NODES)), timeout_s=30)


def simulated(folder):
    return simulate(folder / "fleet.toml", runs=1).runs[0]


def placements(folder):
    """The node of each start of a machine, in order."""
    log = (folder / "out/logs/machines.log").read_text()
    nodes = {address: name for name, address in ADDRESSES.items()}
    return [
        (id, nodes[at]) for id, at in re.findall(r"machine\.(\S+) is .* on tls://([\d.]+)", log)
    ]


@contextmanager
def on_head(hosts, folder, program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*hosts.prefix("head"), sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=folder, env=hosts.environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def holds_at(*rounds):
    """Faults that change nothing. `HELD_RUN` waits for a line at each, and plays no round."""
    return [{"at": at, "do": "set-link", "target": "good-1", "link": {}} for at in rounds]


def wait_for_line(words, run):
    return next(line for line in run.stdout if words in line)


def go_on(run):
    print(file=run.stdin, flush=True)


def test_a_trace_and_own_files_give_the_simulators_summary(hosts, tmp_path):
    for name in "links.csv", "thompson.py", "own_classes.py":
        shutil.copy(ROOT / "examples" / name, tmp_path)
    machines = [
        {"id": "garage", "noise": {"kind": "corrupted", "attack": "own_classes:NightShift"}},
        {"id": "basement", "policy": {"name": "thompson.py"}},
    ]
    write(tmp_path, {"rounds": 600, "h": 4, "seed": 1, "trace": "links.csv", "machines": machines})
    hosts.on("node1", f"test ! -e {tmp_path}")
    options = SCHEDULER, LISTEN, "--out=out", "--json"
    done = banditfleet("run", "fleet.toml", *options, **hosts.options(tmp_path))
    assert summary_of(done) == simulated(tmp_path).model_dump(mode="json")
    assert not any(map(hosts.fleet_processes, NODES))
    assert sorted(node for _, node in placements(tmp_path)) == ["node1"] * 3 + ["node2"] * 3
    log = (tmp_path / "out/logs/machines.log").read_text()
    assert f"garage: Connected to mqtts://{ADDRESSES['head']}:8883" in log
    assert re.search(r"garage: Run \w+ has ended", log)


@pytest.mark.mosquitto
def test_scheduled_faults_give_the_simulators_summary(hosts, tmp_path):
    faults = [
        {"at": 100, "do": "kill", "target": "good-1"},
        {"at": 100, "do": "freeze", "target": "good-2"},
        {"at": 100, "do": "partition", "target": "good-3"},
        {"at": 300, "do": "restart", "target": "good-1"},
        {"at": 300, "do": "thaw", "target": "good-2"},
        {"at": 300, "do": "heal", "target": "good-3"},
        {"at": 400, "do": "kill", "target": "broker", "for_s": 0.1},
        {"at": 500, "do": "set-link", "target": "good-4", "link": {"loss": 0.1, "duplicate": 0.2}},
        {"at": 600, "do": "disconnect", "target": "good-5"},
        {"at": 700, "do": "kill", "target": "agent", "for_s": 0.1},
    ]
    scenario = small(rounds=1_000, h=4, deadline_s=3, faults=faults)
    scenario["machines"][0]["count"] = 6
    write(tmp_path, scenario)
    options = SCHEDULER, LISTEN, "--broker=mosquitto", "--processes=2", "--json"
    summary = summary_of(banditfleet("run", "fleet.toml", *options, **hosts.options(tmp_path)))
    assert summary == simulated(tmp_path).model_dump(mode="json")
    assert summary["missed"] > 0


def test_a_host_is_cut_off_and_comes_back_and_then_a_worker_is_killed(hosts, tmp_path):
    write(tmp_path, small(deadline_s=3, faults=holds_at(100, 300, 500)))
    with on_head(hosts, tmp_path, HELD_RUN) as run:
        wait_for_line("Held", run)
        assert all(map(hosts.fleet_processes, NODES))
        hosts.on("head", "ip link set node1 nomaster")
        go_on(run)
        assert ADDRESSES["node1"] in wait_for_line("is lost", run)
        wait_until(lambda: not hosts.fleet_processes("node1"), timeout_s=30)

        wait_for_line("Held", run)
        hosts.on("head", "ip link set node1 master lan; ip neighbour flush dev lan")
        hosts.on("node1", "ip neighbour flush dev eth0")
        hosts.kill_worker("node2")
        go_on(run)
        assert ADDRESSES["node2"] in wait_for_line("is lost", run)

        wait_for_line("Held", run)
        wait_until(lambda: not hosts.fleet_processes("node2"), timeout_s=30)
        go_on(run)
        assert run.wait(120) == 0
    assert load(tmp_path / "out").summary == simulated(tmp_path)
    assert set(dict(placements(tmp_path)).values()) == {"node1"}


def test_kill_9_leaves_no_process_and_no_worker_has_had_a_strangers_password(hosts, tmp_path):
    secret = new_secret()
    (tmp_path / "secret").write_text(secret)
    (tmp_path / "secret").chmod(0o600)
    scenario = greenhouse(rounds=10**6, round_s=0.05, clients=[])
    write(tmp_path, scenario | {"faults": [{"at": 1, "do": "freeze", "target": "bench-1"}]})
    options = hosts.options(tmp_path)
    options["env"] = options["env"] | {"BANDITFLEET_SECRET_FILE": str(tmp_path / "secret")}
    with started("run", "fleet.toml", SCHEDULER, LISTEN, "--out=out", **options) as run:
        wait_until(lambda: recorded_round(tmp_path / "out") > 1)
        where = wait_until(lambda: len(found := dict(placements(tmp_path))) == 3 and found)
        secrets = {id: password(secret, f"machine.{id}") for id in where}
        secrets |= {"agent": password(secret, "agent"), "all": secret}
        for node in NODES:
            known = found_in_memory([hosts.worker(node), *hosts.fleet_processes(node)], secrets)
            assert known == {id for id in where if where[id] == node}
        run.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(hosts.fleet_processes, NODES)), timeout_s=30)


def found_in_memory(processes, texts):
    found = set()
    for process in processes:
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        with Path(f"/proc/{process.pid}/mem").open("rb", buffering=0) as memory:
            for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", maps):
                with suppress(OSError):
                    memory.seek(int(start, 16))
                    data = memory.read(int(end, 16) - int(start, 16))
                    found |= {name for name, text in texts.items() if text.encode() in data}
    return found


@pytest.mark.parametrize("in_the_clear", [False, True])
def test_telemetry_arrives_and_only_no_tls_shows_a_login_on_the_wire(hosts, tmp_path, in_the_clear):
    write(tmp_path, greenhouse(rounds=20))
    options = SCHEDULER, LISTEN, "--out=out", *["--no-tls"] * in_the_clear
    with on_head(hosts, tmp_path, CAPTURE) as capture:
        capture.stdout.readline()
        done = banditfleet("run", "fleet.toml", *options, **hosts.options(tmp_path))
    assert done.returncode == 0, done.stderr
    assert rounds_of(received_in(tmp_path / "out"), "bench-2") == list(range(1, 21))
    assert (b"machine.bench-2" in (tmp_path / "capture").read_bytes()) == in_the_clear


@pytest.mark.mosquitto
def test_the_users_own_broker_with_an_authority_that_only_the_head_has(hosts, tmp_path):
    issue(["head"], tmp_path)
    settings = "listener 8884\nallow_anonymous true\ncertfile broker.crt\nkeyfile broker.key"
    write(tmp_path, small(rounds=300))
    options = hosts.options(tmp_path)
    options["env"] = options["env"] | {"BANDITFLEET_CA_FILE": "ca.crt"}
    with mosquitto(tmp_path, settings, hosts.prefix("head")):
        arguments = "fleet.toml", SCHEDULER, "--broker=mqtts://head:8884", "--json"
        done = banditfleet("run", *arguments, **options)
    assert json.loads(done.stdout) == simulated(tmp_path).model_dump(mode="json"), done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--scheduler=tcp://node1:8786", LISTEN], "add --no-tls"),
        ([SCHEDULER], "Add --listen 0.0.0.0:8883"),
    ],
)
def test_a_run_that_cannot_work_safely_is_refused(hosts, tmp_path, options, words):
    done = banditfleet("run", *options, **hosts.options(tmp_path))
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_worker_that_cannot_reach_the_broker_says_so(hosts, tmp_path):
    hosts.on("head", "ip address replace 198.51.100.1/32 dev lo")
    done = banditfleet("run", SCHEDULER, "--listen=198.51.100.1:8883", **hosts.options(tmp_path))
    assert "cannot reach the broker at 198.51.100.1:8883" in done.stderr
