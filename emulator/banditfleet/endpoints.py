"""From a broker's URL and the environment to the way in for one user. See docs/brokers.md."""

import os
import ssl
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from banditfleet.files import expanded
from banditfleet_broker import credentials
from banditfleet_core.endpoint import Endpoint, Login, Tls
from banditfleet_core.errors import InputError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}


def endpoint(url: str, username: str, secret: str | None = None) -> Endpoint:
    """`secret` is that of a broker which the caller started. It overrides the environment."""
    scheme, host, port = _split(url)
    if secret is not None:
        return Endpoint(host, port, _Given(Login(username, credentials.password(secret, username))))
    tls = _tls(scheme, host)
    if login := _login_from_environment(username):
        return Endpoint(host, port, _Given(login), tls)
    if host == "localhost" and not tls:
        host = "127.0.0.1"  # on ::1 the same port may be a stranger's
    return Endpoint(host, port, _Local(host, port, username), tls)


def account_secret() -> tuple[str, Path]:
    """The secret that outlives a broker, so that devices keep their passwords, and its file."""
    if path := _path("SECRET_FILE"):
        return credentials.read_secret(path), path
    path = credentials.state_folder() / "secret"
    return credentials.lasting_secret(path), path


def local_secret(url: str) -> str:
    """The secret of the broker that this account is running at this URL."""
    _, host, port = _split(url)
    if secret := credentials.live_secret("127.0.0.1" if host == "localhost" else host, port):
        return secret
    raise InputError(f"This account has started no broker at {url}. Start it, or check the port.")


@dataclass(frozen=True)
class _Given:
    login: Login

    def __call__(self) -> Login:
        return self.login


@dataclass(frozen=True)
class _Local:
    """The login for a broker that this account runs, whenever there is one."""

    host: str
    port: int
    username: str

    def __call__(self) -> Login | None:
        secret = credentials.live_secret(self.host, self.port)
        return Login(self.username, credentials.password(secret, self.username)) if secret else None


def _split(url: str) -> tuple[str, str, int]:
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
        extras = parts.path.strip("/") or parts.query or parts.fragment or " " in host
        if parts.scheme in DEFAULT_PORTS and host and port != 0 and not extras:
            return parts.scheme, host, port or DEFAULT_PORTS[parts.scheme]
    raise InputError(
        f"{url!r} is not a broker's URL; write mqtt://HOST:PORT, or mqtts://HOST:PORT for TLS, "
        "with a port from 1 to 65535"
    )


def _login_from_environment(username: str) -> Login | None:
    given = [name for name in ("PASSWORD", "PASSWORD_FILE", "SECRET_FILE") if _variable(name)]
    if len(given) > 1:
        raise InputError(
            f"BANDITFLEET_{given[0]} and BANDITFLEET_{given[1]} are both set; unset one"
        )
    username = _variable("USERNAME") or username
    if path := _path("SECRET_FILE"):
        return Login(username, credentials.password(credentials.read_secret(path), username))
    if path := _path("PASSWORD_FILE"):
        return Login(username, credentials.read_credential(path))
    if given or _variable("USERNAME"):
        return Login(username, _variable("PASSWORD"))
    return None


def _tls(scheme: str, host: str) -> Tls | None:
    tls = Tls(_path("CA_FILE"), _path("CERT_FILE"), _path("KEY_FILE"))
    if scheme == "mqtts":
        _check_files(tls)
        return tls
    if tls != Tls() and not _is_loopback(host):
        raise InputError(
            "certificates are set in the environment, but mqtt:// is not encrypted; "
            "write mqtts://, or unset BANDITFLEET_CA_FILE, _CERT_FILE and _KEY_FILE"
        )
    return None


def _check_files(tls: Tls) -> None:
    """Load them once now, so that a bad file is bad input and not a failed connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.key_file and not tls.cert_file:
        raise InputError("BANDITFLEET_KEY_FILE needs its certificate; set BANDITFLEET_CERT_FILE")
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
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


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _variable(name: str) -> str:
    return os.environ.get(f"BANDITFLEET_{name}", "")


def _path(name: str) -> Path | None:
    if not (text := _variable(name)):
        return None
    path = expanded(text).absolute()
    if not path.exists():
        raise InputError(f"BANDITFLEET_{name}: there is no file {path}")
    return path
