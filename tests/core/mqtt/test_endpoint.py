import pickle
import stat

import pytest

from banditfleet_core.errors import InputError
from banditfleet_core.mqtt.credentials import password, shared_loopback_port, shared_secret
from banditfleet_core.mqtt.endpoint import (
    DeviceFile,
    Login,
    account_secret,
    endpoint,
    refuse_one_client_id,
)

SECRET = "0123456789abcdef" * 2
URL = "mqtt://127.0.0.1:1"


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("mqtt://broker.example", "mqtt://broker.example:1883"),
        ("mqtts://broker.example", "mqtts://broker.example:8883"),
        (" MQTT://Broker.Example:1884/ ", "mqtt://broker.example:1884"),
        ("mqtt://[::1]:5", "mqtt://[::1]:5"),
        ("mqtt://localhost:5", "mqtt://localhost:5"),
        ("tcp://broker.example", "mqtt://broker.example:1883"),
        ("ssl://broker.example", "mqtts://broker.example:8883"),
        ("ws://broker.example", "ws://broker.example:80/mqtt"),
        ("wss://broker.example/", "wss://broker.example:443/"),
        ("wss://broker.example:8084/a/b", "wss://broker.example:8084/a/b"),
        ("mqtts://localhost:5", "mqtts://localhost:5"),
    ],
)
def test_urls(typed, url):
    assert endpoint(typed, "agent").url == url


@pytest.mark.parametrize(
    "url",
    [
        *("", "host:1883", "http://host", "mqtt://", "mqtt://host:0", "mqtt://host:99999"),
        *("mqtt://host:x", "mqtt://[::1", "mqtt://host/topic", "mqtt://a..b", "mqtt://a b"),
        *("ws://host/a b", "ws://host/?token=1"),
    ],
)
def test_a_bad_url_is_shown_the_right_form(url):
    with pytest.raises(InputError, match="write mqtt://HOST:PORT"):
        endpoint(url, "agent")


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="BANDITFLEET_PASSWORD_FILE") as refusal:
        endpoint("mqtt://me:hunter2@host", "agent")
    assert "hunter2" not in str(refusal.value)


def test_an_endpoint_pickles_and_never_shows_its_password():
    way_in = pickle.loads(pickle.dumps(endpoint(URL, "agent", SECRET)))
    assert way_in.find_login() == Login("agent", password(SECRET, "agent"))
    assert password(SECRET, "agent") not in repr(way_in)
    assert SECRET.encode() not in pickle.dumps(way_in)


def test_a_broker_that_starts_later_is_found_at_its_own_address_alone():
    hosts = ["127.0.0.1", "localhost", "127.0.0.2", "[::1]", "broker.example"]
    ways_in = [pickle.loads(pickle.dumps(endpoint(f"mqtt://{h}:1", "agent"))) for h in hosts]

    def found():
        return [host for host, way in zip(hosts, ways_in, strict=True) if way.find_login()]

    with shared_secret("127.0.0.1", 1, SECRET):
        assert found() == hosts[:2]
    with shared_secret("0.0.0.0", 1, SECRET):
        assert found() == hosts[:3]
    with shared_secret("127.0.0.1", 2, SECRET):
        assert found() == []


def test_a_login_from_the_environment_yields_only_to_the_callers_own_broker(monkeypatch):
    monkeypatch.setenv("BANDITFLEET_PASSWORD", "typed")
    assert endpoint(URL, "agent").find_login() == Login("agent", "typed")
    monkeypatch.setenv("BANDITFLEET_USERNAME", "me")
    assert endpoint(URL, "agent").find_login() == Login("me", "typed")
    assert endpoint(URL, "agent", SECRET).find_login().username == "agent"


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "{}\n  \n", "\ufeff{}\r\n\r\n"])
def test_files_as_editors_save_them(monkeypatch, tmp_path, form):
    (tmp_path / "password").write_bytes(form.format("pass wörd ").encode())
    (tmp_path / "secret").write_bytes(form.format(SECRET).encode())
    with monkeypatch.context() as patch:
        patch.setenv("BANDITFLEET_PASSWORD_FILE", str(tmp_path / "password"))
        assert endpoint(URL, "agent").find_login().password == "pass wörd "
    monkeypatch.setenv("BANDITFLEET_SECRET_FILE", str(tmp_path / "secret"))
    assert endpoint(URL, "agent").find_login().password == password(SECRET, "agent")


@pytest.mark.parametrize(
    ("variable", "content", "complaint"),
    [
        ("PASSWORD_FILE", None, "BANDITFLEET_PASSWORD_FILE: there is no file"),
        ("PASSWORD_FILE", b"", "one line"),
        ("PASSWORD_FILE", b"me\nsecret\n", "one line"),
        ("PASSWORD_FILE", b"x" * 2_000, "at most 1,024 bytes"),
        ("PASSWORD_FILE", "word".encode("utf-16"), "save it as UTF-8"),
        ("SECRET_FILE", b"short", "fewer than 16 characters"),
        ("CA_FILE", b"hello", "not a readable certificate"),
        ("CERT_FILE", b"hello", "a certificate and its own key"),
        ("KEY_FILE", b"hello", "set BANDITFLEET_CERT_FILE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(monkeypatch, tmp_path, variable, content, complaint):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    monkeypatch.setenv(f"BANDITFLEET_{variable}", str(tmp_path / "file"))
    with pytest.raises(InputError, match=complaint):
        endpoint("mqtts://broker.example", "agent")


def test_settings_that_contradict_each_other(monkeypatch):
    monkeypatch.setenv("BANDITFLEET_CA_FILE", __file__)
    with pytest.raises(InputError, match="not encrypted"):
        endpoint("mqtt://broker.example", "agent")
    monkeypatch.setenv("BANDITFLEET_PASSWORD", "typed")
    monkeypatch.setenv("BANDITFLEET_PASSWORD_FILE", __file__)
    with pytest.raises(InputError, match="both set"):
        endpoint(URL, "agent")


def test_the_accounts_secret_is_made_once_and_kept_private(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    secret, path = account_secret()
    assert account_secret() == (secret, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.stat().st_mode & 0o077 == 0


def test_a_local_brokers_password_goes_to_its_own_address_alone():
    def attempt(url):
        way_in = endpoint(url, "agent").resolved()
        return way_in.url, way_in.find_login() is not None

    assert attempt("mqtt://localhost:1") == ("mqtt://localhost:1", False)
    with shared_secret("127.0.0.1", 1, SECRET):
        assert attempt("mqtt://localhost:1") == ("mqtt://127.0.0.1:1", True)
        with shared_loopback_port("0.0.0.0", 2, 1):
            assert attempt("mqtts://localhost:2") == ("mqtt://127.0.0.1:1", True)
    with shared_secret("::1", 1, SECRET):
        assert attempt("mqtt://localhost:1") == ("mqtt://[::1]:1", True)


@pytest.mark.parametrize("scheme", ["mqtt", "tcp", "ws"])
def test_a_password_leaves_this_computer_in_the_clear_only_if_the_user_says_so(monkeypatch, scheme):
    url = f"{scheme}://broker.example"
    assert endpoint(url, "agent").find_login() is None
    monkeypatch.setenv("BANDITFLEET_PASSWORD", "typed")
    assert endpoint(f"{scheme}://localhost", "agent").find_login().password == "typed"
    for refusal in "", "0":
        monkeypatch.setenv("BANDITFLEET_NO_TLS", refusal)
        with pytest.raises(InputError, match="in the clear"):
            endpoint(url, "agent")
    monkeypatch.setenv("BANDITFLEET_NO_TLS", "1")
    assert endpoint(url, "agent").find_login().password == "typed"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("USERNAME", "a\tb"),
        ("CLIENT_ID", "a\nb"),
        *(("KEEPALIVE_S", value) for value in ("0", "65536", "1.5", "-3", "9" * 5_000)),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(f"BANDITFLEET_{variable}", value)
    with pytest.raises(InputError, match=f"BANDITFLEET_{variable}"):
        endpoint(URL, "agent")


def test_several_connections_cannot_share_a_client_id(monkeypatch):
    monkeypatch.setenv("BANDITFLEET_CLIENT_ID", "lab-*")
    refuse_one_client_id()
    monkeypatch.setenv("BANDITFLEET_CLIENT_ID", "lab")
    with pytest.raises(InputError, match=r"as in lab\*"):
        refuse_one_client_id()


PORCH = DeviceFile(id="porch", fleet="f", host="broker.example", port=1, password="hunter2")


def test_a_device_file_is_private_and_logs_in_its_own_machine_alone(monkeypatch, tmp_path):
    for _ in range(2):
        PORCH.write(tmp_path / "porch.json")
    assert stat.S_IMODE((tmp_path / "porch.json").stat().st_mode) == 0o600
    monkeypatch.setenv("BANDITFLEET_DEVICE_FILE", str(tmp_path / "porch.json"))
    assert endpoint(PORCH.url, "machine.porch").find_login() == Login("machine.porch", "hunter2")
    with pytest.raises(InputError, match="needs that of agent"):
        endpoint(PORCH.url, "agent")
    with pytest.raises(InputError, match="in the clear"):
        endpoint("mqtt://broker.example", "machine.porch")


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        PORCH.model_dump_json()[:-9],
        *(PORCH.model_copy(update={"ca": ca}).model_dump_json() for ca in ("", "x", "é")),
    ],
)
def test_another_file_is_neither_read_nor_quoted_nor_replaced(tmp_path, content):
    (path := tmp_path / "other.json").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match="is not a device file") as refusal:
        DeviceFile.read(path)
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(InputError, match="Give a new --out"):
        PORCH.write(path)
    assert path.read_text(encoding="utf-8") == content
