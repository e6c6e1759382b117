"""Other people's brokers: each connects, or its error names its own cause."""

import asyncio
import logging
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from banditfleet.runtime.relay import Relay
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.endpoint import endpoint
from banditfleet_core.mqtt.impairment import Impairment, Wire
from banditfleet_core.mqtt.link import Link, connected
from tests.support.brokers import by_the_manual, free_port, mosquitto
from tests.support.clients import packet
from tests.support.devices import EXAMPLES, Device, bare_paho, board, micropython

pytestmark = pytest.mark.mosquitto

SCHEMES = ("mqtt", "mqtts", "ws", "wss")
SECURE = ("mqtts", "wss")
TLS = "certfile broker.crt\nkeyfile broker.key"


async def echoes(url):
    """Whether a message comes back on the first connection, made with a will as a machine's is."""
    options = {"log": logging.getLogger("test"), "will": lambda: ("will", b""), "timeout_s": 60}
    async with Link(endpoint(url, "agent"), ["topic"], **options) as link, asyncio.timeout(60):
        while ("topic", b"x" * 70_000) not in await link.receive(0.1):
            link.post("topic", b"x" * 70_000)
        return link.connections == 1


async def complaint(url):
    with pytest.raises(RunError) as error:
        async with connected(endpoint(url, "agent"), ["topic"], 60):
            pass
    return str(error.value)


@pytest.fixture(autouse=True)
def _hasty_and_as_strict_as_python_3_13(monkeypatch):
    def strict(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    monkeypatch.setattr("banditfleet_core.mqtt.link.MAX_REFUSALS", 2)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    by_the_manual(folder)
    ports = {scheme: free_port() for scheme in SCHEMES}
    listeners = [
        f"listener {port} 127.0.0.1\nsocket_domain ipv4\n"
        f"protocol {'websockets' if 'ws' in scheme else 'mqtt'}\n"
        + (TLS if scheme in SECURE else "")
        for scheme, port in ports.items()
    ]
    with mosquitto(folder, "\n".join(["allow_anonymous true", *listeners])):
        yield SimpleNamespace(ports=ports, ca_file=str(folder / "ca.crt"))


@pytest.mark.parametrize("spoken", SCHEMES)
@pytest.mark.parametrize("typed", SCHEMES)
async def test_each_scheme_connects_or_is_told_the_right_one(site, monkeypatch, typed, spoken):
    monkeypatch.setenv("BANDITFLEET_CA_FILE", site.ca_file)
    url = f"{typed}://localhost:{site.ports[spoken]}"
    right = spoken
    if spoken in SECURE and typed not in SECURE:
        right = f"{typed}s"  # what lies under TLS shows only once that is trusted
    if typed == spoken:
        assert await echoes(url)
    else:
        assert (await complaint(url)).endswith(f"so use {right}://.")


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_programs_relay_reaches_a_broker_of_each_scheme(site, monkeypatch, scheme):
    monkeypatch.setenv("BANDITFLEET_CA_FILE", site.ca_file)
    broker = endpoint(f"{scheme}://localhost:{site.ports[scheme]}", "agent")
    async with Relay(broker, Wire(Impairment(duplicate=1))) as relay:
        assert await echoes(relay.url)


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_a_burst_of_small_messages_arrives_whole(site, monkeypatch, scheme):
    monkeypatch.setenv("BANDITFLEET_CA_FILE", site.ca_file)
    sent, heard = [("topic", b"%d" % number) for number in range(200)], []
    way_in = endpoint(f"{scheme}://localhost:{site.ports[scheme]}", "agent")
    async with connected(way_in, ["topic"], 60) as link, asyncio.timeout(60):
        link.post_all(sent)
        while len(heard) < len(sent):
            heard += await link.receive(60)
    assert sorted(heard) == sorted(sent)


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_messages_that_are_larger_than_the_socket_arrive_whole(site, monkeypatch, scheme):
    def with_small_buffer(*arguments, connect=socket.create_connection, **options):
        sock = connect(*arguments, **options)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16_384)
        return sock

    monkeypatch.setattr(socket, "create_connection", with_small_buffer)
    monkeypatch.setenv("BANDITFLEET_CA_FILE", site.ca_file)
    sent, heard = [("topic", bytes([number]) * 100_000) for number in range(4)], []
    urls = {each: f"{each}://localhost:{port}" for each, port in site.ports.items()}
    async with (
        # Mosquitto 2.0 takes many seconds to send this much over a WebSocket.
        connected(endpoint(urls["mqtt"], "agent"), ["topic"], 60) as listener,
        connected(endpoint(urls[scheme], "agent"), [], 60) as link,
        asyncio.timeout(60),
    ):
        link.post_all(sent)
        while len(heard) < len(sent):
            heard += await listener.receive(60)
    assert heard == sent


async def test_a_websocket_link_can_be_cut_and_healed(site):
    async with connected(endpoint(f"ws://127.0.0.1:{site.ports['ws']}", "a"), ["t"], 60) as link:
        link.cut()
        link.heal()
        async with asyncio.timeout(60):
            while link.connections < 2:
                await link.receive(1)


@pytest.fixture
def broker(tmp_path, request):
    port = free_port()
    with mosquitto(tmp_path, f"allow_anonymous true\nlistener {port} 127.0.0.1\n{request.param}"):
        yield SimpleNamespace(port=port, url=f"mqtt://127.0.0.1:{port}", secret="0" * 64)


def configured(settings):
    return pytest.mark.parametrize("broker", [settings], indirect=True)


@configured("max_qos 0")
async def test_a_broker_without_qos_1(broker):
    assert await echoes(broker.url)


@pytest.mark.device
@configured("max_keepalive 60\nmax_qos 0\nclientid_prefixes lab-")
def test_the_examples_connect_to_a_strict_broker(broker, tmp_path):
    with board(broker, "a", tmp_path) as device:
        device.wait_for("client_id")
    with (
        board(broker, "b", tmp_path, client_id="lab-b") as device,
        bare_paho(broker, "c", tmp_path, "--client-id=lab-c") as paho,
    ):
        device.wait_for("Connected")
        paho.wait_for("Success")


@configured("clientid_prefixes lab-")
async def test_a_broker_that_admits_only_some_client_ids(broker, monkeypatch):
    assert "BANDITFLEET_CLIENT_ID" in await complaint(broker.url)
    monkeypatch.setenv("BANDITFLEET_CLIENT_ID", "lab-*")
    assert await asyncio.gather(echoes(broker.url), echoes(broker.url)) == [True, True]


@configured("")
async def test_a_user_name_that_ends_in_a_line_break(broker, monkeypatch):
    monkeypatch.setenv("BANDITFLEET_USERNAME", "me\n")
    assert await echoes(broker.url)


@asynccontextmanager
async def refusing(code, logins):
    async def answer(reader, writer):
        logins.append(await reader.read(1024))
        writer.write(packet(0x20, bytes([0, code])))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize(
    ("code", "cause"),
    [(1, "does not accept MQTT 3.1.1"), (2, "client id pump or the keepalive of 9 s")],
)
async def test_a_refusal_is_not_blamed_on_the_password_or_on_tls(monkeypatch, code, cause):
    monkeypatch.setenv("BANDITFLEET_CLIENT_ID", "pump")
    monkeypatch.setenv("BANDITFLEET_KEEPALIVE_S", "9")
    async with refusing(code, logins := []) as url:
        said = await complaint(url)
    assert cause in said
    assert "password" not in said
    assert logins[0].endswith(b"\0\x09\0\x04pump")


async def test_localhost_may_be_the_ipv6_one(tmp_path, monkeypatch):
    def resolve(host, *rest, real=socket.getaddrinfo, **options):
        """Not every hosts file lists both."""
        hosts = ("127.0.0.1", "::1") if host == "localhost" else (host,)
        return [found for each in hosts for found in real(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    port = free_port()
    with mosquitto(tmp_path, f"allow_anonymous true\nlistener {port} ::1"):
        assert await echoes(f"mqtt://localhost:{port}")


async def test_an_authority_with_no_key_usage_is_named_as_the_cause(tmp_path, monkeypatch):
    by_the_manual(tmp_path)
    lax = ["openssl", "req", "-new", "-x509", "-key", "ca.key", "-subj", "/CN=My authority"]
    subprocess.run([*lax, "-out", "ca.crt"], cwd=tmp_path, check=True)
    monkeypatch.setenv("BANDITFLEET_CA_FILE", str(tmp_path / "ca.crt"))
    port = free_port()
    with mosquitto(tmp_path, f"allow_anonymous true\nlistener {port} 127.0.0.1\n{TLS}"):
        said = await complaint(f"mqtts://localhost:{port}")
    assert "key usage" in said
    assert "recipe" in said
    assert "host name" not in said


@pytest.mark.device
@pytest.mark.parametrize("kind", ["paho", "board"])
def test_the_examples_take_tls_from_the_environment(site, tmp_path, kind):
    told = {
        "ID": "a",
        "BROKER": f"mqtts://localhost:{site.ports['mqtts']}",
        "CA_FILE": site.ca_file,
    }
    environment = {f"BANDITFLEET_{name}": value for name, value in told.items()}
    command, more = [sys.executable, "-u", EXAMPLES / "paho_machine.py"], {}
    if kind == "board":
        command, more = micropython("import banditfleet_device; banditfleet_device.serve(float)")
    with Device(command, tmp_path / "log", **environment, **more) as device:
        device.wait_for("Connected" if kind == "board" else "Success")
