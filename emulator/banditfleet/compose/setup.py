"""The set-up container: the one step that needs root, run at each `docker compose up`.

Credentials are made here, in volumes, so a project holds none and needs no step before `up`.
"""

import fcntl
import os
import shutil
import sys
from pathlib import Path

from banditfleet.compose.certificates import issue
from banditfleet.compose.layout import (
    CERTIFICATES,
    PRIVATE,
    PROJECT_FILE,
    RUNS,
    UID,
    machine_services,
    scenario_file,
)
from banditfleet.record.folder import new_folder
from banditfleet.scenario import load
from banditfleet_broker.credentials import lasting_secret, password
from banditfleet_core.errors import BanditfleetError, InputError
from banditfleet_core.topics import AGENT_USER, machine_user


def set_up(published_host: str | None = None) -> None:
    machines = machine_services(load(scenario_file()))
    users = {"agent": AGENT_USER} | {name: machine_user(id) for name, id in machines.items()}
    if {*users, "broker"} != {volume.name for volume in PRIVATE.iterdir()}:
        raise InputError(
            "The scenario's machines are not those of docker-compose.yml. "
            "Write the project again with `banditfleet compose`."
        )
    secret = lasting_secret(PRIVATE / "broker/secret")
    for service, user in users.items():
        _hand_over(PRIVATE / service / "password", password(secret, user))
    if published_host:
        issue(published_host, PRIVATE / "broker")
        shutil.copyfile(PRIVATE / "broker/ca.crt", CERTIFICATES / "ca.crt")
        _give_to_owner(CERTIFICATES)
    _choose_run_folder(PRIVATE / "agent/run")
    for path in PRIVATE.rglob("*"):
        os.chown(path, UID, UID)
        path.chmod(0o700 if path.is_dir() else 0o600)


def _choose_run_folder(pointer: Path) -> None:
    """Compose repeats the set-up to start any one container, so a run in progress is kept."""
    if pointer.exists() and (folder := Path(pointer.read_text())).is_dir():
        if _is_locked(folder) or _is_locked(PRIVATE / "broker/secret"):  # by agent, or broker
            return
        if not any(folder.iterdir()):
            folder.rmdir()
    _give_to_owner(RUNS)
    folder = new_folder(RUNS)
    # The agent owns the folder, and whatever it puts there belongs to the user's group.
    os.chown(folder, UID, PROJECT_FILE.stat().st_gid)
    folder.chmod(0o2775)
    RUNS.chmod(RUNS.stat().st_mode | 0o001)  # the agent must be able to pass through
    _hand_over(pointer, str(folder))


def _hand_over(path: Path, text: str) -> None:
    """In one step, because `docker compose restart` starts the file's reader at the same time."""
    draft = path.with_suffix(".part")
    draft.write_text(text)
    os.chown(draft, UID, UID)
    draft.replace(path)


def _give_to_owner(folder: Path) -> None:
    """Docker makes a missing folder as root."""
    if folder.stat().st_uid == 0:
        owner = PROJECT_FILE.stat()
        os.chown(folder, owner.st_uid, owner.st_gid)


def _is_locked(path: Path) -> bool:
    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(handle)
    return False


if __name__ == "__main__":
    try:
        set_up(*sys.argv[1:])
    except BanditfleetError as error:
        sys.exit(str(error))
