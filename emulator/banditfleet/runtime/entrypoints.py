"""What runs inside the containers of a Compose project, and where they keep their files.

The `setup` container runs first, at each `docker compose up`, and is the only one that needs root.
It makes the credentials and keeps them in volumes. So a project's files hold no secret, and nothing
has to be done before `up`.
"""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from banditfleet.record.database import Database
from banditfleet.record.folder import DATABASE_FILE, new_folder
from banditfleet.runtime.brokers import COMPOSE_ENROLL, device_file, enrolling, write_device_file
from banditfleet.runtime.clients import client_terms, grants, not_ready
from banditfleet.runtime.programs import container_relay, wire_of
from banditfleet.runtime.readiness import Readiness
from banditfleet.runtime.services import BROKER_URL, PORT, machine_containers, user_of
from banditfleet.scenario.loading import DEFAULT_SCENARIO, load
from banditfleet.scenario.plans import SCENARIO_FILE, Plan
from banditfleet.updates import Notice
from banditfleet_broker.access import Access
from banditfleet_broker.listeners import BrokerSettings, tls_listener
from banditfleet_broker.serving import serve
from banditfleet_core.errors import InputError, RunError
from banditfleet_core.mqtt.credentials import lasting_secret, password, read_credential, read_secret
from banditfleet_core.mqtt.endpoint import Endpoint, Login, device_file_name, endpoint
from banditfleet_core.mqtt.link import Link
from banditfleet_core.names import suggest
from banditfleet_core.protocol.messages import Announcement, Decoder, End, MessageError
from banditfleet_core.protocol.topics import (
    AGENT_USER,
    DEFAULT_FLEET,
    OPERATOR_USER,
    agent_topic,
    machine_topic,
)

UID = 10001  # the Dockerfile's user
TLS_PORT = 8883
SCENARIO_FOLDER = "scenario"

PRIVATE = Path("/private")
"""A service's own volume. `setup` mounts them all, as /private/SERVICE."""

RUNS = Path("/runs")
CERTIFICATES = Path("/certificates")
DEVICES = Path("/devices")
PROJECT_FILE = Path("/project-file")
"""Any file of the project. Its owner is the user who should own the runs and device files."""

_READY_PORT, _READY = 1884, b"!"  # a client's relay sends this once the client has subscribed
_END_USER = "end"  # a client's relay logs in as this, to hear of the run's end and nothing else
_END_PASSWORD = "end-password"

_SIGN_OFF_S = 1.0  # for a device to say that it leaves, before its relay stops
_LOOK_EVERY_S = 1.0

log = logging.getLogger(__name__)


def scenario_file() -> Path:
    """The scenario that was built into this image. banditfleet's own checkout has none."""
    path = Path("/project", SCENARIO_FOLDER, SCENARIO_FILE)
    return path if path.exists() else DEFAULT_SCENARIO


def outside_devices(plan: Plan) -> frozenset[str]:
    """The devices that a project does not start, and that must be enrolled."""
    return plan.devices.difference(machine_containers(plan))


def set_up(published_host: str | None) -> None:
    plan = load(scenario_file())
    machines = machine_containers(plan)
    users = {"agent": AGENT_USER} | {each.name: user_of(plan, id) for id, each in machines.items()}
    if {*users, "broker"} != {volume.name for volume in PRIVATE.iterdir()}:
        raise InputError(
            "The scenario's machines are not those of docker-compose.yml. "
            "Write the project again with `banditfleet compose`."
        )
    secret = lasting_secret(PRIVATE / "broker/secret")
    for service, user in users.items():
        _hand_over(PRIVATE / service / "password", password(secret, user))
    for id in plan.clients:
        _hand_over(PRIVATE / machines[id].name / _END_PASSWORD, password(secret, _END_USER))
    if published_host:
        (CERTIFICATES / "ca.crt").write_text(_certify(published_host))
        _give_to_owner(CERTIFICATES)
    _choose_run_folder(PRIVATE / "agent/run", is_endless=plan.is_endless)
    _give_to_services()


def enroll(id: str, url: str, *, renew: bool = False) -> Path:
    """Write a device's file for the project's owner. Like `set_up`, it runs as root."""
    plan = load(scenario_file())
    secret = lasting_secret(PRIVATE / "broker/secret")
    device = device_file(id, plan.fleet or DEFAULT_FLEET, url, secret)
    if device.id not in plan.devices:
        raise InputError(f'The scenario has no device "{id}"; {suggest(id, sorted(plan.devices))}')
    if renew and device.id not in outside_devices(plan):
        raise InputError(f'"{id}" is a container, which needs no device file. Drop --renew.')
    path, ignored = DEVICES / device_file_name(device.id), DEVICES / ".gitignore"
    device = device.model_copy(update={"ca": _certify(device.host)})
    write_device_file(device, path, secret, renew=renew)
    ignored.write_text("*\n")  # so that committing the project leaks no password
    for each in DEVICES, path, ignored:
        _give_to_owner(each)
    _give_to_services()
    return path.relative_to("/")


def _certify(host: str) -> str:
    """Issue the broker's certificate for this host, and return the authority's."""
    from banditfleet_broker.certificates import CA_FILE, issue  # no machine's container loads it

    issue([host], PRIVATE / "broker")
    return (PRIVATE / "broker" / CA_FILE).read_text()


def _give_to_services() -> None:
    for path in PRIVATE.rglob("*"):
        os.chown(path, UID, UID)
        path.chmod(0o700 if path.is_dir() else 0o600)


def _choose_run_folder(pointer: Path, *, is_endless: bool) -> None:
    """Make a new run's folder, and write its path to `pointer`, unless the last run goes on.

    Compose runs `setup` again whenever it starts any container, so a run in progress must be kept.
    A run with no end is kept too, however it was stopped.
    """
    if pointer.exists() and (folder := Path(pointer.read_text())).is_dir():
        # The agent locks its folder, and the broker its secret.
        if _is_locked(folder) or _is_locked(PRIVATE / "broker/secret"):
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
    """Write a service's file atomically: `docker compose restart` starts its reader meanwhile."""
    draft = path.with_suffix(".part")
    draft.write_text(text)
    os.chown(draft, UID, UID)
    draft.replace(path)


def _give_to_owner(path: Path) -> None:
    """Give the project's owner what was made as root, such as a folder that Docker mounted."""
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
    """The folder that `setup` chose. The user's group may write to it, and so resume the run."""
    # Relative to /, where the container starts, so it is printed as the user sees it.
    folder = Path((PRIVATE / "run").read_text().removeprefix("/"))
    os.umask(0o002)
    with suppress(OSError):  # SQLite would make it writable by its owner alone
        (folder / DATABASE_FILE).touch()
    return folder


def directions(published_url: str, plan: Plan) -> list[str]:
    """What the agent's container says about connecting the devices."""
    return enrolling(plan, published_url, COMPOSE_ENROLL, started=machine_containers(plan))


def resume_command(plan: Plan, folder: Path) -> list[str]:
    """`up` begins a new run unless this one has no end, so any other resumes outside."""
    if plan.is_endless:
        return ["docker", "compose", "up"]
    command = ["banditfleet", "run", str(folder / SCENARIO_FILE), f"--out={folder}"]
    has_containers = any(program.is_container for program in plan.programs.values())
    return [*command, "--compose"] if has_containers else command


def run_broker(*, tls: bool) -> None:
    with (PRIVATE / "secret").open() as lock, suppress(asyncio.CancelledError):
        fcntl.flock(lock, fcntl.LOCK_SH)  # tells `setup` that a run is in progress
        asyncio.run(_serve_one_run(tls=tls))


async def _serve_one_run(*, tls: bool) -> None:
    plan = load(scenario_file())
    settings = BrokerSettings(
        kind="mosquitto",
        host="0.0.0.0",
        port=PORT,
        secret=read_secret(PRIVATE / "secret"),
        machines=plan.machine_ids,
        grants={**grants(plan), _END_USER: Access(reads=(agent_topic(None),))},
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


async def run_relay(id: str) -> None:
    """Relay a user's container's connections until the run ends. That container stops with it."""
    plan = load(scenario_file())
    broker, timeout_s = endpoint(BROKER_URL, user_of(plan, id)), plan.timing.start_timeout_s
    async with container_relay(broker, wire_of(plan, id)) as relay:
        if terms := client_terms(plan, id, own_broker=True):
            readiness = Readiness(relay, terms, _log_notice)
            await asyncio.start_server(partial(_say_when_ready, readiness), "0.0.0.0", _READY_PORT)
            login = Login(_END_USER, read_credential(PRIVATE / _END_PASSWORD))
            await wait_for_the_end(replace(broker, login=login), timeout_s)
        else:
            requests = machine_topic(plan.fleet or DEFAULT_FLEET, id, "request")
            await wait_for_end_message(broker, requests, timeout_s)
        await asyncio.sleep(_SIGN_OFF_S)


def _log_notice(message: object) -> None:
    if isinstance(message, Notice):
        log.warning("%s", message.text)


def _say_when_ready(
    readiness: Readiness, _: asyncio.StreamReader, agent: asyncio.StreamWriter
) -> None:
    readiness.when_ready(lambda: agent.write(_READY))


def wait_for_clients() -> None:
    """In the agent's container: return once each client has subscribed."""
    plan = load(scenario_file())
    containers, timeout_s = machine_containers(plan), plan.timing.start_timeout_s
    for id in plan.clients:
        try:
            with socket.create_connection((containers[id].name, _READY_PORT), timeout_s) as relay:
                is_ready = relay.recv(1) == _READY
        except OSError:
            is_ready = False
        if not is_ready:
            raise RunError(f"{not_ready(plan, id)} See `docker compose logs`.")


async def wait_for_end_message(device: Endpoint, requests: str, timeout_s: float) -> None:
    """Return when the agent tells this device that the run has ended.

    A device may rightly hear nothing for a long time, and may not read the agent's announcements.
    So this raises only if the broker is gone for `timeout_s`, as it is once the agent falls silent.
    """
    decode: Decoder[End] = Decoder.of(End)
    connected_at = time.monotonic()
    async with Link(device, [requests], log=log, retry_refusals=True) as link:
        while time.monotonic() < connected_at + timeout_s:
            for _, payload in await link.receive(min(timeout_s, _LOOK_EVERY_S)):
                with suppress(MessageError):
                    decode(payload)
                    return
            if link.up:
                connected_at = time.monotonic()
    raise RunError(f"The broker has been gone for {timeout_s:g} s, so the device is stopped.")
