"""Starting and stopping either broker, and the secret that it shares meanwhile."""

import asyncio
import socket
import stat
import time

import psutil
import pytest

from banditfleet_broker import mosquitto
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_broker.serving import serve
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.credentials import new_secret, password, secret_file
from banditfleet_core.mqtt.endpoint import endpoint
from tests.support.brokers import Broker, is_open
from tests.support.clients import log_in


def login(port, host="127.0.0.1"):
    return endpoint(f"mqtt://{host}:{port}", "agent").find_login()


async def test_it_serves_on_loopback_until_cancelled_and_leaves_nothing(broker_kind):
    secret, started = new_secret(), asyncio.Future()
    task = asyncio.create_task(
        serve(BrokerSettings(kind=broker_kind, secret=secret), started.set_result)
    )
    port = await started
    path = secret_file("127.0.0.1", port)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert login(port).password == login(port, "localhost").password == password(secret, "agent")
    listeners = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listeners if address.port == port] == ["127.0.0.1"]

    with socket.create_connection(("127.0.0.1", port)):
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert not is_open(port)
    assert not path.exists()


def test_a_killed_broker_leaves_no_process_and_no_secret_that_counts(broker_kind):
    with Broker(broker_kind) as broker:
        children = psutil.Process(broker.process.pid).children(recursive=True)
        assert not any(broker.secret in " ".join(child.cmdline()) for child in children)
        broker.process.kill()  # the parent alone, not its group
        broker.process.communicate()
        while is_open(broker.port):
            time.sleep(0.01)
        assert secret_file("127.0.0.1", broker.port).exists()
        assert login(broker.port) is None

        broker.start()
        assert login(broker.port).password == password(broker.secret, "agent")
        log_in(broker, "agent").close()


async def test_a_taken_port_is_named_and_its_broker_keeps_its_secret(broker):
    with pytest.raises(RunError, match=f"port {broker.port} on 127.0.0.1 is taken"):
        await serve(BrokerSettings(kind=broker.kind, port=broker.port, secret=new_secret()), print)
    assert login(broker.port).password == password(broker.secret, "agent")


async def test_a_port_that_another_program_holds_is_named(broker_kind):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(RunError, match="is taken"):
            await serve(BrokerSettings(kind=broker_kind, port=port, secret=new_secret()), print)
        assert login(port) is None


async def test_a_missing_mosquitto_is_explained(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(RunError, match="apt install mosquitto"):
        await serve(BrokerSettings(kind="mosquitto", secret=new_secret()), print)


async def test_a_host_must_be_an_address():
    with pytest.raises(InputError, match="IP addresses"):
        await serve(BrokerSettings(host="my laptop", secret=new_secret()), print)


def test_a_thousand_machines_log_in(broker_kind):
    machines = [f"m{number}" for number in range(1_000)]
    with Broker(broker_kind, machines) as broker:
        for machine in machines:
            log_in(broker, f"machine.{machine}").close()


async def test_a_mosquitto_that_may_not_read_its_files_is_explained(monkeypatch, tmp_path):
    confined = tmp_path / "mosquitto"
    confined.write_text('#!/bin/sh\necho "Error: Unable to open config file $2." >&2\nexit 3\n')
    confined.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RunError, match=r"AppArmor.*/etc/apparmor\.d/local/mosquitto"):
        await serve(BrokerSettings(kind="mosquitto", secret=new_secret()), print)


@pytest.mark.mosquitto
async def test_mosquittos_port_is_never_free_while_it_starts(monkeypatch):
    async def try_to_take(settings, address, port, ready):
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind((address, port))
        await really_serve(settings, address, port, ready)

    really_serve, listening = mosquitto.serve, asyncio.get_running_loop().create_future()
    monkeypatch.setattr(mosquitto, "serve", try_to_take)
    settings = BrokerSettings(kind="mosquitto", secret=new_secret())
    broker = asyncio.create_task(serve(settings, listening.set_result))
    await asyncio.wait([broker, listening], return_when=asyncio.FIRST_COMPLETED)
    assert not broker.done(), broker.exception()
    broker.cancel()
    await asyncio.wait([broker])
