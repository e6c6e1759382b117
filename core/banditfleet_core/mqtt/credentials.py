"""Passwords, and the files through which commands on one account share a broker's secret.

Every password is derived from one secret and the username, so a broker can check a machine that it
has never heard of, and a machine's password tells nothing about another's. A secret that
is kept in a file may have revocations beside it, which change or withdraw single passwords.
"""

import fcntl
import hmac
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import IO, NamedTuple

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt import revocations
from banditfleet_core.mqtt.revocations import Revocations
from banditfleet_core.protocol.topics import MACHINE_USER_PREFIX, machine_user

MIN_SECRET_CHARS = 16
MAX_CREDENTIAL_BYTES = 1_024

_NO_REVOCATIONS = Revocations()

log = logging.getLogger("banditfleet.broker")


class StoredSecret(str):
    """A secret from a file. It takes its revocations along, so no caller can forget them.

    They are read when first needed, so that a damaged file keeps out only the machines.
    """

    revocations_file: Path

    @cached_property
    def revocations(self) -> Revocations:
        return revocations.read(self.revocations_file) or Revocations()


def _stored(text: str, revocations_file: Path) -> StoredSecret:
    secret = StoredSecret(text)
    secret.revocations_file = revocations_file
    return secret


def revocations_of(secret: str) -> Revocations:
    return secret.revocations if isinstance(secret, StoredSecret) else _NO_REVOCATIONS


def current(secret: str) -> str:
    """The secret with its revocations read again.

    If there is no file, those read before still hold. A broker in a container cannot see the file.
    """
    if not isinstance(secret, StoredSecret):
        return secret
    fresh = _stored(secret, secret.revocations_file)
    fresh.revocations = revocations.read(secret.revocations_file) or secret.revocations
    return fresh


def renew(secret: StoredSecret, id: str) -> str:
    """Give this machine a new password. Returns the secret that derives it."""
    revocations.update(secret.revocations_file, lambda known: known.renewing(machine_user(id)))
    return current(secret)


def new_secret() -> str:
    return secrets.token_hex(32)


def password(secret: str, username: str) -> str:
    """128 bits of HMAC-SHA256, in hexadecimal."""
    if username.startswith(MACHINE_USER_PREFIX):
        secret += revocations_of(secret).renewed.get(username, "")
    return hmac.digest(secret.encode(), username.encode(), "sha256")[:16].hex()


def read_credential(path: Path) -> str:
    """The one line of a password or secret file, ignoring the blank lines that editors add."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CREDENTIAL_BYTES + 1)
        lines = [line for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(content) > MAX_CREDENTIAL_BYTES or len(lines) != 1 or b"\0" in content:
        raise InputError(
            f"{path} must hold one line of UTF-8 text, of at most {MAX_CREDENTIAL_BYTES:,} bytes"
        )
    return lines[0]


def read_secret(path: Path) -> StoredSecret:
    secret = read_credential(path).strip()
    if len(secret) < MIN_SECRET_CHARS:
        raise InputError(
            f"the secret in {path} has fewer than {MIN_SECRET_CHARS} characters, so one password "
            "would let it be guessed; make one with `openssl rand -hex 32`"
        )
    return _stored(secret, revocations.file_for(path))


def lasting_secret(path: Path) -> StoredSecret:
    """The secret in this file, which is made on first use."""
    if not path.exists():
        # Of two processes that race here, the first to link wins and both read its secret.
        with _draft(path, new_secret()) as draft, suppress(FileExistsError):
            path.hardlink_to(draft.name)
    return read_secret(path)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "banditfleet"


def secret_file(address: str, port: int) -> Path:
    return _listener_file(address, port, "secret")


@contextmanager
def shared_secret(address: str, port: int, secret: str) -> Iterator[None]:
    """Let this account's commands log in to the broker at this address while the block lasts."""
    path = secret_file(address, port)
    with _linked_revocations(path, secret), _shared(path, secret):
        yield


@contextmanager
def _linked_revocations(copy: Path, secret: str) -> Iterator[None]:
    """Give a copy of the secret the revocations of the original."""
    link = Path(f"{copy}{revocations.SUFFIX}")
    with ExitStack() as stack:
        with suppress(OSError):  # `_shared` warns of a folder that cannot be written
            link.unlink(missing_ok=True)  # a killed broker's
            if isinstance(secret, StoredSecret):
                link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                link.symlink_to(secret.revocations_file)
                stack.callback(link.unlink, missing_ok=True)
        yield


def shared_loopback_port(address: str, port: int, plain: int) -> AbstractContextManager[None]:
    """Tell this account's commands that the broker at this TLS port also has a `plain` port."""
    return _shared(_listener_file(address, port, "loopback"), str(plain))


class LocalBroker(NamedTuple):
    address: str
    port: int
    secret: str


def local_broker(host: str, port: int) -> LocalBroker | None:
    """The broker that this account is running at this address. For a TLS port, its plain one."""
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        if shared := _read_shared(address, port, "secret"):
            secret, path = shared
            return LocalBroker(address, port, _stored(secret, revocations.file_for(path)))
        if shared := _read_shared(address, port, "loopback"):
            return local_broker("127.0.0.1", int(shared[0]))
    return None


def _listener_file(address: str, port: int, kind: str) -> Path:
    return state_folder() / "brokers" / f"{address}-{port}.{kind}"


@contextmanager
def _shared(path: Path, text: str) -> Iterator[None]:
    """Keep `text` in a locked file while the block lasts.

    Readers trust the file only while it is locked, and the lock ends with this process. So the
    file that `kill -9` leaves behind never sends a password to whoever takes the port next.
    """
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(_draft(path, text))
        except RunError as error:  # a run hands its own processes the secret, so it can go on
            log.warning("Other commands will not find this broker's password: %s", error)
        else:
            fcntl.flock(draft, fcntl.LOCK_EX)
            Path(draft.name).rename(path)
            stack.callback(path.unlink, missing_ok=True)
        yield


def _read_shared(host: str, port: int, kind: str) -> tuple[str, Path] | None:
    """What a broker at this address has shared, and in which file, if it still holds its lock."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    everywhere = "0.0.0.0" if address.version == 4 else "::"
    is_here = address.is_loopback or (kind == "loopback" and _is_own_address(str(address)))
    for listener in (str(address), everywhere) if is_here else (str(address),):
        path = _listener_file(listener, port, kind)
        with suppress(OSError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip(), path
    return None


def _is_own_address(address: str) -> bool:
    """A socket binds only to an address of this computer."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family) as unused:
        unused.bind((address, 0))
        return True
    return False


@contextmanager
def _draft(path: Path, text: str) -> Iterator[IO[bytes]]:
    """A private file with this text, beside `path`. Moving it there shows nobody half a file."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = stack.enter_context(
                tempfile.NamedTemporaryFile(buffering=0, dir=path.parent, delete=False)
            )
            stack.callback(Path(draft.name).unlink, missing_ok=True)
            draft.write(f"{text}\n".encode())
            os.fsync(draft.fileno())
        except OSError as error:
            raise RunError(
                f"cannot keep the broker's secret in {path.parent}: {error.strerror}; "
                "set XDG_STATE_HOME to a folder that you can write to"
            ) from None
        yield draft
