"""The file beside a lasting secret that says which machines' passwords no longer hold.

Its first line is the SHA-256 of the rest, which is JSON. So no damage can pass for a shorter list.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable, Set
from functools import lru_cache
from pathlib import Path
from secrets import token_hex

from pydantic import BaseModel, ValidationError

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.files import flush, replacing

SUFFIX = ".revoked"


class Revocations(BaseModel, frozen=True, extra="forbid"):
    """By username."""

    renewed: dict[str, str] = {}
    """What is added to the secret for each one's password. It is random, so none ever recurs."""
    removed: frozenset[str] = frozenset()
    """These were taken out of a run, and may not log in at all."""

    def renewing(self, user: str) -> "Revocations":
        """A removed device may log in with its new password, like any that is newly enrolled."""
        renewed = self.renewed | {user: token_hex(16)}
        return Revocations(renewed=renewed, removed=self.removed - {user})

    def moving(self, *, removed: Set[str], present: Set[str]) -> "Revocations":
        return Revocations(renewed=self.renewed, removed=(self.removed | removed) - present)


def file_for(secret_file: Path) -> Path:
    """Links are followed, so that every name of one secret leads to one file."""
    return Path(os.path.realpath(f"{os.path.realpath(secret_file)}{SUFFIX}"))


def read(path: Path) -> Revocations | None:
    """None if there is no such file."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}, which says which devices are locked out: {error.strerror}. "
            "Let this account read it."
        ) from None
    if (revocations := _parse(content)) is None:
        raise InputError(
            f"{path} is damaged, so it is not known which devices are locked out. Put a backup "
            "back. Or stop the broker, delete the file, and run `banditfleet enroll ID --renew` "
            "for each device that was renewed or removed."
        )
    return revocations


def update(path: Path, change: Callable[[Revocations], Revocations]) -> None:
    """Apply a change under a lock, so that none is lost. It writes only if it must."""
    if change(before := read(path) or Revocations()) == before:
        return
    try:
        with Path(f"{path}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            body = f"{change(read(path) or Revocations()).model_dump_json(indent=2)}\n".encode()
            with replacing(path) as draft:
                draft.write_bytes(b"%s\n%s" % (_checksum(body), body))
                draft.chmod(0o644)  # it holds no secret, and whoever has the secret must read it
            flush(path.parent)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}, so no device was locked out or let in. "
            "Keep the secret in a folder that this account can write to."
        ) from None


@lru_cache(1)  # a broker reads the file at each login
def _parse(content: bytes) -> Revocations | None:
    checksum, _, body = content.partition(b"\n")
    try:
        return Revocations.model_validate_json(body) if checksum == _checksum(body) else None
    except ValidationError:
        return None


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
