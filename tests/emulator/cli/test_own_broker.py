"""A user's own Mosquitto, set up as docs/guides/brokers.md says, through the real commands."""

import asyncio
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from banditfleet_broker.certificates import issue
from banditfleet_core.mqtt.credentials import password
from tests.support.brokers import by_the_manual, free_port, mosquitto, running_mosquitto
from tests.support.clients import client, next_payload
from tests.support.commands import banditfleet, small, started, summary_of, write

pytestmark = [pytest.mark.mosquitto, pytest.mark.xdist_group("own-broker")]

SECRET = "the secret of this site"

# In these fleets the access list has a gap: one user, and the topic that it may not write.
GAPS = {"mute-agent": "agent", "mute-machine": "evil/report"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Three ports: plain, TLS, and TLS that wants a client certificate."""
    folder = tmp_path_factory.mktemp("site")
    write(folder, small(rounds=200))
    (folder / "secret").write_text(f"{SECRET}\n")
    login = {"BANDITFLEET_SECRET_FILE": str(folder / "secret")}
    made = banditfleet(
        "credentials", "fleet.toml", "--out=conf.d", cwd=folder, env=os.environ | login
    )
    assert made.returncode == 0
    for name in "passwords", "acl":
        assert (folder / f"conf.d/banditfleet.{name}").stat().st_mode & 0o077 == 0

    acl = folder / "conf.d/banditfleet.acl"
    rules = acl.read_text()
    for tail in GAPS.values():
        open_to = [fleet for fleet in ("default", *GAPS) if GAPS.get(fleet) != tail]
        lines = "".join(f"topic write banditfleet/{fleet}/{tail}\n" for fleet in open_to)
        rules = rules.replace(f"topic write banditfleet/+/{tail}\n", lines)
    acl.write_text(rules)

    issue(["127.0.0.1"], folder / "server")
    (folder / "client").mkdir()
    by_the_manual(folder / "client")
    plain, tls, mutual = ports = [free_port() for _ in range(3)]
    identity = "certfile server/broker.crt\nkeyfile server/broker.key"
    settings = (
        f"include_dir {folder / 'conf.d'}\n"
        f"listener {plain} 127.0.0.1\n"
        f"listener {tls} 127.0.0.1\n{identity}\n"
        f"listener {mutual} 127.0.0.1\n{identity}\ncafile client/ca.crt\nrequire_certificate true\n"
    )
    with mosquitto(folder, settings):
        yield SimpleNamespace(
            folder=folder, ports=dict(zip(("plain", "tls", "mutual"), ports, strict=True))
        )


def environment(**variables):
    variables = {"SECRET_FILE": "secret"} | variables
    return os.environ | {f"BANDITFLEET_{name}": value for name, value in variables.items()}


TRUST = {"CA_FILE": "server/ca.crt"}
CLIENT = {"CERT_FILE": "client/broker.crt", "KEY_FILE": "client/broker.key"}
AGENT = ("agent", "fleet.toml")
MACHINE = ("machine", "fleet.toml", "--id=evil")


def test_a_fleet_plays_over_tls_with_client_certificates(site):
    broker = f"--broker=mqtts://127.0.0.1:{site.ports['mutual']}"
    options = {"cwd": site.folder, "env": environment(**TRUST, **CLIENT)}
    # One machine knows only its own password, as a device would.
    (site.folder / "evil.password").write_text(banditfleet("password", "evil", **options).stdout)
    evils = environment(**TRUST, **CLIENT, SECRET_FILE="", PASSWORD_FILE="evil.password")
    goods = [f"--id=good-{number}" for number in (1, 2, 3)]
    with ExitStack() as stack:
        machines = [
            stack.enter_context(started(*MACHINE, broker, cwd=site.folder, env=evils)),
            stack.enter_context(started("machine", "fleet.toml", *goods, broker, **options)),
        ]
        summary = summary_of(banditfleet(*AGENT, broker, "--json", **options))
        assert (summary["outcome"], summary["pulls"], summary["missed"]) == ("completed", 400, 0)
        assert [machine.wait(60) for machine in machines] == [0, 0]


WRONG_PASSWORD = {"SECRET_FILE": "", "PASSWORD": "hunter2"}
MISTAKES = {
    "agent's password": (AGENT, "mqtt://127.0.0.1:{plain}", WRONG_PASSWORD, "password for agent"),
    "machine's password": (MACHINE, "mqtt://127.0.0.1:{plain}", WRONG_PASSWORD, "for machine.evil"),
    "machines' password under run": (
        ("run", "fleet.toml"),
        "mqtt://127.0.0.1:{plain}",
        {"SECRET_FILE": "", "PASSWORD": password(SECRET, "agent")},
        "for machine.",
    ),
    "no password": (AGENT, "mqtt://127.0.0.1:{plain}", {"SECRET_FILE": ""}, "with no password"),
    "unknown authority": (AGENT, "mqtts://127.0.0.1:{tls}", {}, "cannot be trusted"),
    "wrong host": (MACHINE, "mqtts://localhost:{tls}", TRUST, "Hostname mismatch"),
    "no client certificate": (AGENT, "mqtts://127.0.0.1:{mutual}", TRUST, "client certificate"),
    "TLS not used": (MACHINE, "mqtt://127.0.0.1:{tls}", {}, "use mqtts://"),
    "TLS not offered": (MACHINE, "mqtts://127.0.0.1:{plain}", TRUST, "use mqtt://"),
    "agent's topic denied": (
        (*AGENT, "--set=fleet=mute-agent"),
        "mqtt://127.0.0.1:{plain}",
        {},
        "banditfleet/mute-agent/agent",
    ),
    "machine's topic denied": (
        (*MACHINE, "--set=fleet=mute-machine"),
        "mqtt://127.0.0.1:{plain}",
        {},
        "banditfleet/mute-machine/evil/report",
    ),
}


@pytest.fixture(scope="module")
def attempts(site):
    """All at once, since they mostly wait. None may wait out its hour of `start_timeout_s`."""

    def attempt(command, url, variables, _):
        options = f"--broker={url.format(**site.ports)}", "--set=start_timeout_s=3600"
        return banditfleet(*command, *options, cwd=site.folder, env=environment(**variables))

    with ThreadPoolExecutor(len(MISTAKES)) as pool:
        return {name: pool.submit(attempt, *mistake) for name, mistake in MISTAKES.items()}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_gets_its_own_message(attempts, mistake):
    done = attempts[mistake].result()
    assert done.returncode == 1
    assert MISTAKES[mistake][-1] in done.stderr.rpartition("Error:")[2]
    assert "hunter2" not in done.stdout + done.stderr


async def test_the_fleets_mosquitto_runs_beside_one_that_serves_other_devices(tmp_path):
    write(tmp_path, small(rounds=200))
    theirs, ours = SimpleNamespace(port=free_port()), free_port()
    made = banditfleet("credentials", "fleet.toml", "--out=a b", f"--listen={ours}", cwd=tmp_path)
    start, export, option, _ = (line.partition(":")[2] for line in made.stdout.splitlines()[1:])
    login = dict([shlex.split(export)[1].split("=")])
    with (
        mosquitto(tmp_path, f"listener {theirs.port} 127.0.0.1\nallow_anonymous true"),
        running_mosquitto(*shlex.split(start)[1:], cwd=tmp_path),
    ):
        async with client(theirs, None) as lamp:
            await lamp.subscribe("home/lamp")
            run = "run", "fleet.toml", "--json", *shlex.split(option)
            done = await asyncio.to_thread(banditfleet, *run, cwd=tmp_path, env=os.environ | login)
            await lamp.publish("home/lamp", b"on")
            assert await next_payload(lamp) == b"on"
    assert summary_of(done)["outcome"] == "completed"
