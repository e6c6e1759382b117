"""`banditfleet broker` and `banditfleet password`."""

import re
import signal
from pathlib import Path
from types import SimpleNamespace

from banditfleet_core.mqtt.credentials import password
from banditfleet_core.mqtt.endpoint import account_secret
from tests.support.brokers import Broker
from tests.support.clients import client
from tests.support.commands import banditfleet, small, started, summary_of, write


def announcement(broker):
    """The port and the credentials file that it prints."""
    port = re.search(r":(\d+)$", broker.stdout.readline())[1]
    return int(port), Path(broker.stdout.readline().partition(": ")[2].strip())


def test_commands_on_this_account_log_in_with_no_option_and_keep_no_secret(tmp_path):
    write(tmp_path, small(rounds=200))
    with started("broker", "--port=0", cwd=tmp_path) as broker:
        port, credentials = announcement(broker)
        secret = credentials.read_text().strip()
        url = f"--broker=mqtt://localhost:{port}"
        done = banditfleet("run", "fleet.toml", url, "--json", "--out=out", cwd=tmp_path)
        assert summary_of(done)["outcome"] == "completed"

        second = banditfleet("broker", f"--port={port}", cwd=tmp_path)
        assert second.returncode == 1
        assert f"port {port} on 127.0.0.1 is taken" in second.stderr

        broker.send_signal(signal.SIGTERM)
        said = "".join(broker.communicate(timeout=60)) + done.stdout + done.stderr
    assert broker.returncode == 0
    assert not credentials.exists()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for private in secret, *(password(secret, user) for user in ("agent", "machine.evil")):
        assert private.encode() not in written + said.encode()


async def test_a_password_given_beforehand_holds_on_a_broker_started_later(tmp_path):
    told = banditfleet("password", "gre\u0301ve 1", cwd=tmp_path)
    assert "machine.gr%C3%A9ve%201" in told.stderr
    with started("broker", "--port=0", "--host=127.0.0.1", cwd=tmp_path) as broker:
        way_in = SimpleNamespace(port=announcement(broker)[0], secret=account_secret()[0])
        async with client(way_in, "machine.gr%C3%A9ve%201", password=told.stdout.strip()):
            broker.send_signal(signal.SIGINT)
            assert broker.wait(60) == 130
        assert broker.stderr.read().strip() == ""


def test_the_password_on_a_broker_with_a_secret_of_its_own(tmp_path):
    with Broker() as broker:
        told = banditfleet("password", "a", "--broker", broker.url, cwd=tmp_path)
    assert told.stdout.strip() == password(broker.secret, "machine.a")
    too_late = banditfleet("password", "a", "--broker", broker.url, cwd=tmp_path)
    assert too_late.returncode == 2
    assert "has started no broker" in too_late.stderr
