"""The containers that a scenario needs, and their image.

`run --compose` starts these containers itself, and `banditfleet compose` writes them as a project.
The two differ only in how a container learns its job and its password: from the supervisor, or from
the project's scenario and volumes.
"""

import re
import shutil
import socket
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from importlib import metadata, resources
from itertools import count
from pathlib import Path

import tomli_w

from banditfleet.runtime.children.containers import Container, UserContainer
from banditfleet.runtime.clients import as_started, client_variables
from banditfleet.runtime.programs import RELAY_PORT, SHORT_KEEPALIVE, STAND_IN_PASSWORD
from banditfleet.scenario.plans import Plan
from banditfleet_broker.listeners import BrokerSettings
from banditfleet_core.errors import InputError
from banditfleet_core.files import replacing
from banditfleet_core.mqtt.credentials import current
from banditfleet_core.protocol.topics import DEFAULT_FLEET, machine_user

PORT = 1883
BROKER_URL = f"mqtt://broker:{PORT}"

HEADER = "# Written by `banditfleet compose`."
TEMPLATES = Path(__file__).with_name("templates")
PACKAGES = (
    "agent/banditfleet_agent",
    "broker/banditfleet_broker",
    "core/banditfleet_core",
    "emulator/banditfleet",
    "machines/banditfleet_machines",
)

_LOOPBACK = "127.0.0.1"
_MAX_MACHINES = 1_000  # a Linux bridge has 1,023 ports
_LONGEST_NAME = 32  # of the part of a host name that comes from a machine's id


def describe(
    plan: Plan, runs: Path, ports: str | None, hurried: Collection[str] = ()
) -> dict[str, Container]:
    """Every container, under the name that the supervisor gives its job.

    The agent records under `runs`, and the broker is published on `ports`, if any. The programs
    that are `hurried` are told a short keepalive.
    """
    machines = machine_containers(plan, hurried)
    return {
        "broker": Container("broker", ports=(ports,) if ports else ()),
        "agent": Container("agent", folder=runs),
        **{user_of(plan, id): container for id, container in machines.items()},
    }


def user_of(plan: Plan, id: str) -> str:
    return plan.programs[id].user(id) if id in plan.programs else machine_user(id)


def machine_containers(plan: Plan, hurried: Collection[str] = ()) -> dict[str, Container]:
    """By id, for each emulated machine, and each device or client with an `image` or a `build`.

    Such a program shares the network interface of a relay. The relay degrades its link, and holds
    its real password.
    """
    devices = [id for id, program in plan.programs.items() if program.is_container]
    containers: dict[str, Container] = {}
    taken: set[str] = set()
    for id in *plan.emulated_ids, *devices:
        program = plan.programs.get(id)
        kind = "client" if program and program.is_client else "machine"
        taken.add(name := _host_name(kind, id, taken))
        if program:
            environment = {
                "PYTHONUNBUFFERED": "1",  # or a kill would lose the end of its log
                "BANDITFLEET_ID": id,
                "BANDITFLEET_FLEET": plan.fleet or DEFAULT_FLEET,
                "BANDITFLEET_BROKER": f"mqtt://{_LOOPBACK}:{RELAY_PORT}",
                "BANDITFLEET_USERNAME": program.user(id),
                "BANDITFLEET_PASSWORD": STAND_IN_PASSWORD,
                **(client_variables(plan, id) if program.is_client else {}),
                **(SHORT_KEEPALIVE if id in hurried else {}),
            }
            image = program.build or str(program.image)
            device = UserContainer(name, image, *as_started(program, environment))
            relay = name.replace(kind, "clientrelay" if program.is_client else "relay", 1)
            containers[id] = Container(relay, companion=device)
        else:
            containers[id] = Container(name)
    return containers


def _host_name(kind: str, id: str, taken: set[str]) -> str:
    plain = unicodedata.normalize("NFKD", id).encode("ascii", "ignore").decode().lower()
    stem = f"{kind}-{'-'.join(re.findall('[a-z0-9]+', plain))[:_LONGEST_NAME]}".rstrip("-")
    names = (stem if copy == 1 else f"{stem}-{copy}" for copy in count(1))
    return next(name for name in names if name not in taken)


def check_plan(plan: Plan) -> None:
    """Raise `InputError` unless the plan's containers can be built and started."""
    for id, program in plan.programs.items():
        if program.build and not (program.build / "Dockerfile").is_file():
            raise InputError(
                f"{program.key(id)}.build: there is no Dockerfile in {program.build}; "
                "correct build."
            )
    if len(machine_containers(plan)) > _MAX_MACHINES:
        raise InputError(
            f"A Docker network holds about {_MAX_MACHINES:,} containers, one for each machine. "
            "Play a larger fleet without containers: `banditfleet run --processes`."
        )


# The broker of `run --compose`, as the host sees it


def check_broker(settings: BrokerSettings | None) -> None:
    if not settings:
        raise InputError("--compose starts its own broker. Give --broker embedded or mosquitto.")
    if settings.host != _LOOPBACK or settings.tls:
        raise InputError(
            f"With --compose the broker listens on {_LOOPBACK} alone. For devices on other "
            "computers, write a project with `banditfleet compose --publish`."
        )


def with_fixed_port(settings: BrokerSettings) -> BrokerSettings:
    """Docker could choose a free port, but would choose another when the broker is restarted.

    The revocations are fixed too, since the container cannot read their file.
    """
    settings = replace(settings, secret=current(settings.secret))
    if settings.port:
        return settings
    with socket.socket() as probe:
        probe.bind((settings.host, 0))
        return replace(settings, port=probe.getsockname()[1])


# The image


def write_image(plan: Plan, folder: Path) -> None:
    """Write everything that the image is built from, except the scenario."""
    # This file marks a project as ours, so it is written first, and whole or not at all.
    with replacing(folder / "pyproject.toml") as draft:
        draft.write_text(_pyproject(plan), encoding="utf-8")
    shutil.copyfile(TEMPLATES / "Dockerfile", folder / "Dockerfile")
    shutil.copyfile(TEMPLATES / "dockerignore", folder / ".dockerignore")
    for package in PACKAGES:
        _copy_package(folder / package)


def _pyproject(plan: Plan) -> str:
    installed = metadata.distribution("banditfleet")
    needs = [need for need in installed.requires or () if "extra ==" not in need]
    if plan.trace:  # a trace needs pandas, which the image would otherwise leave out
        needs = [need.partition(";")[0] if need.startswith("pandas") else need for need in needs]
    document = {
        "build-system": {"requires": ["hatchling>=1.27"], "build-backend": "hatchling.build"},
        "project": {
            "name": "banditfleet",
            "version": installed.version,
            "dependencies": needs,
            "scripts": {"banditfleet": "banditfleet.cli:main"},
        },
        "tool": {"hatch": {"build": {"packages": list(PACKAGES)}}},
    }
    return f"{HEADER} It builds this folder's copy of banditfleet.\n\n{tomli_w.dumps(document)}"


def _copy_package(target: Path) -> None:
    """The containers run a copy of the installed code, which need not be on any package index."""
    if target.exists():
        shutil.rmtree(target)
    source = Path(str(resources.files(target.name)))
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
