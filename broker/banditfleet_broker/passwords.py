"""Which passwords the embedded broker accepts, as the file of revocations changes."""

import hmac
import os
from collections.abc import Iterable

from banditfleet_core.errors import InputError
from banditfleet_core.mqtt.credentials import StoredSecret, current, log, password, revocations_of
from banditfleet_core.protocol.topics import MACHINE_USER_PREFIX, machine_user


class Passwords:
    """`machines` are those of the broker's own scenario, which count as added back."""

    def __init__(self, secret: str, machines: Iterable[str] = ()) -> None:
        self._secret = secret
        self._own = frozenset(map(machine_user, machines))
        self._problem: str | None = None  # why the revocations cannot be read
        self._had_file = False
        self._named: set[str] = set()  # the removed devices that the log has told of
        self._warn_if_deleted()

    def reload(self) -> bool:
        """True if the revocations have changed. While they cannot be read, the last ones hold."""
        before, problem = self._secret, None
        try:
            self._secret = current(before)
        except InputError as error:
            problem = f"No machine can log in. {error}"
        if problem != self._problem:
            log.warning("%s", problem or "Machines can log in again.")
            self._problem = problem
        self._warn_if_deleted()
        return revocations_of(self._secret) != revocations_of(before)

    def _warn_if_deleted(self) -> None:
        if isinstance(self._secret, StoredSecret):
            path = self._secret.revocations_file
            had_file, self._had_file = self._had_file, os.path.lexists(path)
            if had_file and not self._had_file:
                log.warning(
                    "%s is gone. Put it back, or the devices that it locked out can log in once "
                    "the broker is restarted.",
                    path,
                )

    def admits(self, username: str, given: str) -> bool:
        """For a new login. If the revocations cannot be read, any machine might be among them."""
        is_unknown = self._problem and username.startswith(MACHINE_USER_PREFIX)
        return not is_unknown and self.holds(username, given)

    def holds(self, username: str, given: str) -> bool:
        if not hmac.compare_digest(password(self._secret, username).encode(), given.encode()):
            return False
        if username in self._own or username not in revocations_of(self._secret).removed:
            self._named.discard(username)
            return True
        if username not in self._named:
            self._named.add(username)
            log.warning(
                "Refusing %s, which was removed from a run. To let it in, start a run that has it "
                "as a device, or enroll it with --renew.",
                username,
            )
        return False
