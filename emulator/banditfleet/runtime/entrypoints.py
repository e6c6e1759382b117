"""What runs inside a Compose project's containers, and where they keep their files.

The set-up container is the one step that needs root, and runs at each `docker compose up`. It makes
the credentials, in volumes, so a project holds none and needs no step before `up`.
"""

import asyncio
import fcntl
import logging
import os
import re
import signal
import time
import unicodedata
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from banditfleet.record.database import Database
from banditfleet.record.folder import DATABASE_FILE, new_folder
from banditfleet.runtime.brokers import device_file
from banditfleet.scenario.loading import DEFAULT_SCENARIO, load
from banditfleet.scenario.plans import SCENARIO_FILE, Plan
from banditfleet_broker.access import BrokerSettings
from banditfleet_broker.listeners import tls_listener
from banditfleet_broker.serving import serve
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.credentials import lasting_secret, password, read_secret
from banditfleet_core.mqtt.device_file import device_file_name
from banditfleet_core.mqtt.endpoint import Endpoint, endpoint
from banditfleet_core.mqtt.link import Link
from banditfleet_core.names import suggest
from banditfleet_core.protocol.messages import Announcement, Decoder, MessageError
from banditfleet_core.protocol.topics import (
    AGENT_USER,
    DEFAULT_FLEET,
    OPERATOR_USER,
    agent_topic,
    machine_user,
)

UID = 10001  # the Dockerfile's user
PORT = 1883
TLS_PORT = 8883
BROKER_URL = f"mqtt://broker:{PORT}"
SCENARIO_FOLDER = "scenario"

PRIVATE = Path("/private")
"""A service's own volume. The set-up container has them all, as /private/SERVICE."""

RUNS = Path("/runs")
CERTIFICATES = Path("/certificates")
DEVICES = Path("/devices")
PROJECT_FILE = Path("/project-file")
"""Any file of the project, which shows the set-up container who owns it."""


def scenario_file() -> Path:
    """The scenario that was built into this image. banditfleet's own checkout has none."""
    path = Path("/project", SCENARIO_FOLDER, SCENARIO_FILE)
    return path if path.exists() else DEFAULT_SCENARIO


def machine_services(plan: Plan) -> dict[str, str]:
    """Each emulated machine's id, by the name of its service, which must be a plain host name."""
    services: dict[str, str] = {}
    for id in plan.emulated_ids:
        plain = unicodedata.normalize("NFKD", id).encode("ascii", "ignore").decode().lower()
        stem = "-".join(["machine", *re.findall(r"[a-z0-9]+", plain)])[:40].rstrip("-")
        names = (stem if copy == 1 else f"{stem}-{copy}" for copy in count(1))
        services[next(name for name in names if name not in services)] = id
    return services


def set_up(published_host: str | None) -> None:
    plan = load(scenario_file())
    machines = machine_services(plan)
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
        (CERTIFICATES / "ca.crt").write_text(_certify(published_host))
        _give_to_owner(CERTIFICATES)
    _choose_run_folder(PRIVATE / "agent/run", is_endless=plan.is_endless)
    _give_to_services()


def enroll(id: str, url: str) -> Path:
    """Write a device's file for the project's owner. It runs as root, as the set-up does."""
    plan = load(scenario_file())
    secret = lasting_secret(PRIVATE / "broker/secret")
    device = device_file(id, plan.fleet or DEFAULT_FLEET, url, secret)
    if device.id not in plan.devices:
        raise InputError(f'The scenario has no device "{id}"; {suggest(id, sorted(plan.devices))}')
    path, ignored = DEVICES / device_file_name(device.id), DEVICES / ".gitignore"
    device.model_copy(update={"ca": _certify(device.host)}).write(path)
    ignored.write_text("*\n")  # the project can still be committed
    for each in DEVICES, path, ignored:
        _give_to_owner(each)
    _give_to_services()
    return path.relative_to("/")


def _certify(host: str) -> str:
    """Return the authority's certificate."""
    from banditfleet_broker.certificates import CA_FILE, issue  # no machine's container loads it

    issue([host], PRIVATE / "broker")
    return (PRIVATE / "broker" / CA_FILE).read_text()


def _give_to_services() -> None:
    for path in PRIVATE.rglob("*"):
        os.chown(path, UID, UID)
        path.chmod(0o700 if path.is_dir() else 0o600)


def _choose_run_folder(pointer: Path, *, is_endless: bool) -> None:
    """Compose repeats the set-up to start any one container, so a run in progress is kept.

    So is one with no end, however it was stopped.
    """
    if pointer.exists() and (folder := Path(pointer.read_text())).is_dir():
        if _is_locked(folder) or _is_locked(PRIVATE / "broker/secret"):  # by agent, or broker
            return
        if is_endless and _is_unfinished(folder / DATABASE_FILE):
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


def _is_unfinished(path: Path) -> bool:
    if not path.exists():
        return False
    with closing(Database(path, writable=False)) as database:
        return database.get("summary") is None


def _hand_over(path: Path, text: str) -> None:
    """In one step, because `docker compose restart` starts the file's reader at the same time."""
    draft = path.with_suffix(".part")
    draft.write_text(text)
    os.chown(draft, UID, UID)
    draft.replace(path)


def _give_to_owner(path: Path) -> None:
    """Docker makes a missing folder as root."""
    if path.stat().st_uid == 0:
        owner = PROJECT_FILE.stat()
        os.chown(path, owner.st_uid, owner.st_gid)


def _is_locked(path: Path) -> bool:
    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(handle)
    return False


def run_folder() -> Path:
    """The folder that the set-up chose, made ready for the user's group to resume the run in."""
    # Relative to /, where the container starts, so it is printed as the user sees it.
    folder = Path((PRIVATE / "run").read_text().removeprefix("/"))
    os.umask(0o002)
    with suppress(OSError):  # SQLite would make it writable by its owner alone
        (folder / DATABASE_FILE).touch()
    return folder


def run_broker(*, tls: bool) -> None:
    with (PRIVATE / "secret").open() as lock, suppress(asyncio.CancelledError):
        fcntl.flock(lock, fcntl.LOCK_SH)  # tells the set-up container that a run is on
        asyncio.run(_serve_one_run(tls=tls))


async def _serve_one_run(*, tls: bool) -> None:
    plan = load(scenario_file())
    settings = BrokerSettings(
        kind="mosquitto",
        host="0.0.0.0",
        port=PORT,
        secret=read_secret(PRIVATE / "secret"),
        machines=plan.machine_ids,
        tls=tls_listener("0.0.0.0", TLS_PORT, PRIVATE) if tls else None,
    )
    operator = endpoint(f"mqtt://127.0.0.1:{PORT}", OPERATOR_USER, settings.secret)
    serving = asyncio.create_task(serve(settings, lambda _: print("Mosquitto is ready.")))
    watching = asyncio.create_task(wait_for_the_end(operator, plan.timing.start_timeout_s))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    done, _ = await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    print("The run has ended.")


async def wait_for_the_end(operator: Endpoint, timeout_s: float) -> None:
    """Return when the agent announces the end, and raise if it falls silent instead."""
    decode: Decoder[Announcement] = Decoder.of(Announcement)
    heard_at = time.monotonic()
    log = logging.getLogger(__name__)
    async with Link(operator, [agent_topic(None)], log=log, retry_refusals=True) as link:
        while (left_s := heard_at + timeout_s - time.monotonic()) > 0:
            for _, payload in await link.receive(left_s):
                heard_at = time.monotonic()
                with suppress(MessageError):
                    if decode(payload).ended:
                        return
    raise RunError(
        f"No word from the agent for {timeout_s:g} s, so the broker stops. "
        "If it only needs longer, raise start_timeout_s in the scenario."
    )
