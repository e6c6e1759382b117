"""Where a broker is and how to log in, from its URL, a device file and the environment."""

import os
import ssl
from dataclasses import dataclass, field, replace
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from pydantic import BaseModel, Field, field_validator

from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded, replacing
from banditfleet_core.mqtt import credentials
from banditfleet_core.protocol.topics import machine_user

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_SYNONYMS = {"tcp": "mqtt", "ssl": "mqtts"}
WEBSOCKET_PATH = "/mqtt"
KEEPALIVE_S = 15
ANY_CLIENT_ID = "bf*"
_MAX_DEVICE_FILE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Login:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Tls:
    """Certificates are always verified: against `ca_file` and `ca`, or else the system's own."""

    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    ca: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Endpoint:
    """Where one broker is, and how one user logs in to it."""

    host: str
    port: int
    login: Login | None = None
    tls: Tls | None = None
    websocket_path: str | None = None
    client_id: str = ANY_CLIENT_ID
    """Each connection replaces a `*` with random digits."""
    keepalive_s: int = KEEPALIVE_S
    local_user: str | None = None
    """With no `login`: who to log in as, if this account turns out to run the broker."""

    @property
    def scheme(self) -> str:
        return ("ws" if self.websocket_path else "mqtt") + ("s" if self.tls else "")

    @property
    def url(self) -> str:
        return f"{self.scheme}://{host_and_port(self.host, self.port)}{self.websocket_path or ''}"

    def resolved(self) -> "Endpoint":
        """The address and login to use right now.

        Call it before each attempt to connect, since a broker of this account's shares its secret
        only once it has started. Its password goes to its own address and to no other.
        """
        if self.local_user and (broker := credentials.local_broker(self.host, self.port)):
            login = _derived(broker.secret, self.local_user)
            return Endpoint(broker.address, broker.port, login, keepalive_s=self.keepalive_s)
        return replace(self, local_user=None)

    def find_login(self) -> Login | None:
        """The username and password to use right now, or None for an anonymous login."""
        return self.resolved().login


class DeviceFile(BaseModel, frozen=True):
    """The file that `banditfleet enroll` writes: all that one device needs to reach its broker.

    Its keys are the arguments of the MicroPython file's `serve`.
    """

    id: str
    fleet: str
    host: str
    port: int
    password: str = Field(repr=False)
    ca: str | None = None
    """The authority's certificate, as PEM."""
    no_tls: bool = False

    @field_validator("ca")
    @classmethod
    def _is_certificate(cls, ca: str | None) -> str | None:
        if ca is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca)
        return ca

    @property
    def url(self) -> str:
        return f"{'mqtt' if self.no_tls else 'mqtts'}://{host_and_port(self.host, self.port)}"

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls.model_validate_json(file.read(_MAX_DEVICE_FILE_BYTES))
        except (ValueError, TypeError, ssl.SSLError):  # pydantic's message would quote the password
            raise InputError(
                f"{path} is not a device file. Write one with `banditfleet enroll ID`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read the device file {path}: {error.strerror}.") from None

    def write(self, path: Path) -> None:
        """Only its owner can read it. It replaces an earlier device file, and no other file."""
        try:
            if path.exists():
                self.read(path)
            with replacing(path) as draft:
                draft.touch(mode=0o600)
                text = self.model_dump_json(indent=2, exclude_defaults=True)
                draft.write_text(f"{text}\n", encoding="utf-8")
        except InputError:
            raise InputError(f"{path} exists, and is no device file. Give a new --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def device_file_name(id: str) -> str:
    return f"{quote(id, safe='')}.json"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def endpoint(
    url: str, username: str, secret: str | None = None, *, device: DeviceFile | None = None
) -> Endpoint:
    """How `username` reaches the broker at `url`.

    The login comes from the first of these that is there: the `secret` of a broker that the caller
    started, a device file, the environment, and a broker that this account is running.
    """
    address = split_url(url)
    if secret is not None:
        return Endpoint(address.host, address.port, _derived(secret, username))
    device = device or device_from_environment()
    tls = _tls(address, device)
    login = (
        _login_from_device_file(device, username) if device else _login_from_environment(username)
    )
    if (
        login
        and login.password
        and not (tls or is_loopback(address.host) or _allows_no_tls(device))
    ):
        raise InputError(
            f"{url} is not encrypted, so the password would cross the network in the clear. "
            "Write mqtts:// or wss://, or on a network that you trust set BANDITFLEET_NO_TLS=1."
        )
    return Endpoint(
        address.host,
        address.port,
        login,
        tls,
        address.websocket_path,
        _name("CLIENT_ID") or ANY_CLIENT_ID,
        _keepalive_s(),
        local_user=None if login else username,
    )


def device_from_environment() -> DeviceFile | None:
    return DeviceFile.read(path) if (path := _path("DEVICE_FILE")) else None


def refuse_one_client_id() -> None:
    """Raise if the user has fixed the client id. For commands that make several connections."""
    if "*" not in (client_id := _name("CLIENT_ID") or ANY_CLIENT_ID):
        raise InputError(
            "BANDITFLEET_CLIENT_ID: this command makes several connections, and under one id they "
            f"would evict each other. Add a * for random digits, as in {client_id}*"
        )


def account_secret() -> tuple[credentials.StoredSecret, Path]:
    """The secret that outlives a broker, so that devices keep their passwords, and its file."""
    path = account_secret_file()
    return credentials.lasting_secret(path), path


def account_secret_file() -> Path:
    return _path("SECRET_FILE") or credentials.state_folder() / "secret"


def local_secret(url: str) -> str:
    """The secret of the broker that this account is running at this URL."""
    address = split_url(url)
    if broker := credentials.local_broker(address.host, address.port):
        return broker.secret
    raise InputError(f"This account has started no broker at {url}. Start it, or check the port.")


def _derived(secret: str, username: str) -> Login:
    return Login(username, credentials.password(secret, username))


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    websocket_path: str | None


def split_url(url: str) -> Address:
    if "@" in url:  # the URL is not repeated, since it holds a password
        raise InputError(
            "a broker's URL must not hold credentials, which other users could see; "
            "set BANDITFLEET_USERNAME and BANDITFLEET_PASSWORD_FILE instead"
        )
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
    except ValueError:
        pass
    else:
        scheme = _SYNONYMS.get(parts.scheme, parts.scheme)
        path = (parts.path or WEBSOCKET_PATH) if scheme in ("ws", "wss") else None
        extras = (not path and parts.path.strip("/")) or parts.query or parts.fragment
        is_plain = " " not in host + parts.path and (host + parts.path).isprintable()
        if scheme in DEFAULT_PORTS and host and port != 0 and is_plain and not extras:
            return Address(scheme, host, port or DEFAULT_PORTS[scheme], path)
    raise InputError(
        f"{url!r} is not a broker's URL; write mqtt://HOST:PORT, mqtts://HOST:PORT for TLS, or "
        "ws[s]://HOST:PORT/PATH for WebSockets, with a port from 1 to 65535"
    )


def _login_from_device_file(device: DeviceFile, username: str) -> Login:
    if username != machine_user(device.id):
        raise InputError(
            f"The device file has the password of {machine_user(device.id)}, and this needs that "
            f"of {username}. Name another file, or unset BANDITFLEET_DEVICE_FILE."
        )
    return Login(username, device.password)


def _login_from_environment(username: str) -> Login | None:
    given = [name for name in ("PASSWORD", "PASSWORD_FILE", "SECRET_FILE") if _variable(name)]
    if len(given) > 1:
        raise InputError(
            f"BANDITFLEET_{given[0]} and BANDITFLEET_{given[1]} are both set; unset one"
        )
    username = _name("USERNAME") or username
    if path := _path("SECRET_FILE"):
        return _derived(credentials.read_secret(path), username)
    if path := _path("PASSWORD_FILE"):
        return Login(username, credentials.read_credential(path))
    if given or _variable("USERNAME"):
        return Login(username, _variable("PASSWORD"))
    return None


def _allows_no_tls(device: DeviceFile | None) -> bool:
    """Whether the user has allowed a password in the clear."""
    return _variable("NO_TLS") == "1" or bool(device and device.no_tls)


def _keepalive_s() -> int:
    text = _variable("KEEPALIVE_S") or str(KEEPALIVE_S)
    if not (text.isdecimal() and len(text) <= 5 and 2 <= int(text) <= 65_535):
        raise InputError(f"BANDITFLEET_KEEPALIVE_S is {text!r:.40}. Give seconds, from 2 to 65535.")
    return int(text)


def _tls(address: Address, device: DeviceFile | None) -> Tls | None:
    tls = Tls(_path("CA_FILE"), _path("CERT_FILE"), _path("KEY_FILE"))
    if address.scheme in ("mqtts", "wss"):
        if tls != Tls():
            tls_context(tls)  # so that a bad file is bad input, and not a failed connection
        return replace(tls, ca=device.ca) if device else tls
    if tls != Tls() and not is_loopback(address.host):
        raise InputError(
            f"certificates are set in the environment, but {address.scheme}:// is not encrypted; "
            f"write {address.scheme}s://, or unset BANDITFLEET_CA_FILE, _CERT_FILE and _KEY_FILE"
        )
    return None


def tls_context(tls: Tls) -> ssl.SSLContext:
    if tls.key_file and not tls.cert_file:
        raise InputError("BANDITFLEET_KEY_FILE needs its certificate; set BANDITFLEET_CERT_FILE")
    try:
        context = ssl.create_default_context(cafile=tls.ca_file, cadata=tls.ca)
    except OSError:
        raise InputError(
            f"BANDITFLEET_CA_FILE: {tls.ca_file} is not a readable certificate in PEM format"
        ) from None
    try:
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise InputError(
            f"BANDITFLEET_CERT_FILE and BANDITFLEET_KEY_FILE: {tls.cert_file} and "
            f"{tls.key_file or 'the key inside it'} must be a certificate and its own key, "
            "in PEM format and with no passphrase"
        ) from None
    return context


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _variable(name: str) -> str:
    """BANDITFLEET_`name`, without the final line break that a Kubernetes secret often has."""
    return os.environ.get(f"BANDITFLEET_{name}", "").rstrip("\r\n")


def _name(name: str) -> str:
    """A variable that holds a name. A broker would silently hang up on a control character."""
    if not (text := _variable(name)).isprintable():
        raise InputError(f"BANDITFLEET_{name}: {text!r:.80} has a character that cannot be printed")
    return text


def _path(name: str) -> Path | None:
    if not (text := _variable(name)):
        return None
    path = expanded(text).absolute()
    if not path.exists():
        raise InputError(f"BANDITFLEET_{name}: there is no file {path}")
    return path
