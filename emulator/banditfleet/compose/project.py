"""Write a Compose project. It is laid out like banditfleet's checkout, and built the same way."""

import json
import re
import shutil
import tomllib
from dataclasses import dataclass
from importlib import metadata, resources
from ipaddress import ip_address
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import jinja2
import tomli_w

from banditfleet.compose import layout
from banditfleet.hosting.agent import refuse_outages
from banditfleet.scenario import FleetPlan, Plan
from banditfleet.scenario.names import listing
from banditfleet_core.errors import InputError

HEADER = "# Written by `banditfleet compose`."
MAX_CONTAINERS = 1_000  # a Linux bridge has 1,023 ports

PACKAGES = (
    "agent/banditfleet_agent",
    "broker/banditfleet_broker",
    "core/banditfleet_core",
    "emulator/banditfleet",
    "machines/banditfleet_machines",
)
_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Address:
    """Where devices find the published broker. The host goes on its certificate."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text}")
            host, port = parts.hostname or "", parts.port
        except ValueError:
            host, port = "", None
        is_whole = text.lower() == (f"{host}:{port}" if port else host)
        if is_whole and re.fullmatch(r"(?!\d+$|0\.0\.0\.0$)[a-z0-9][a-z0-9.-]{0,252}", host):
            return cls(host, port or layout.TLS_PORT)
        raise InputError(
            f"--publish {text!r}: give the name or IPv4 address by which devices reach this "
            "computer, with or without a port, such as lab.example.org or 192.168.1.20:8883"
        )

    @property
    def mapping(self) -> str:
        """A broker that is meant for this computer alone is published on loopback alone."""
        try:
            interface = f"{self.host}:" if ip_address(self.host).is_loopback else ""
        except ValueError:
            interface = "127.0.0.1:" if self.host == "localhost" else ""
        return f"{interface}{self.port}:{layout.TLS_PORT}"


def write_project(plan: Plan, folder: Path, publish: Address | None = None) -> None:
    """Make a project in a new folder, or bring one that was made here before up to date."""
    _check_plan(plan, publish)
    try:
        _check_folder(folder)
        (folder / "runs").mkdir(parents=True, exist_ok=True)
        (folder / "pyproject.toml").write_text(_pyproject())
        (folder / "docker-compose.yml").write_text(compose_file(plan, publish), encoding="utf-8")
        shutil.copyfile(_TEMPLATES / "Dockerfile", folder / "Dockerfile")
        shutil.copyfile(_TEMPLATES / "dockerignore", folder / ".dockerignore")
        for package in PACKAGES:
            _copy_package(folder / package)
        _save_scenario(plan, folder / layout.SCENARIO_FOLDER)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from None


def compose_file(plan: Plan, publish: Address | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    machines = layout.machine_services(plan)
    return environment.get_template("docker-compose.yml.j2").render(
        header=HEADER,
        uid=layout.UID,
        port=layout.PORT,
        machines=machines,
        services=["broker", "agent", *machines],
        host=publish and publish.host,
        published=publish and publish.mapping,
    )


def _quoted(text: str) -> str:
    """A YAML string in which Compose expands no variable."""
    return json.dumps(text, ensure_ascii=False).replace("$", "$$")


def _check_plan(plan: Plan, publish: Address | None) -> None:
    if not isinstance(plan, FleetPlan):
        return
    if plan.agent.devices and not publish:
        raise InputError(
            f"Real devices ({listing(sorted(plan.agent.devices))}) cannot reach a private network. "
            "Add --publish HOST, with the name by which they reach this computer."
        )
    refuse_outages(plan)
    if len(plan.machines) - len(plan.agent.devices) > MAX_CONTAINERS:
        raise InputError(
            f"A Docker network holds about {MAX_CONTAINERS:,} containers, one for each machine. "
            "Play a larger fleet with `banditfleet run --processes`."
        )


def _check_folder(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        ours = folder / "pyproject.toml"
        if not (ours.is_file() and ours.read_bytes().startswith(HEADER.encode())):
            raise InputError(f"{folder} holds other files, which could be lost. Give a new --out.")


def _pyproject() -> str:
    installed = metadata.distribution("banditfleet")
    document = {
        "build-system": {"requires": ["hatchling>=1.27"], "build-backend": "hatchling.build"},
        "project": {
            "name": "banditfleet",
            "version": installed.version,
            "dependencies": [r for r in installed.requires or () if "extra ==" not in r],
            "scripts": {"banditfleet": "banditfleet.cli:main"},
        },
        "tool": {"hatch": {"build": {"packages": list(PACKAGES)}}},
    }
    return f"{HEADER} It builds this folder's copy of banditfleet.\n\n{tomli_w.dumps(document)}"


def _copy_package(target: Path) -> None:
    """The containers run this very code, which need not be on any package index."""
    if target.exists():
        shutil.rmtree(target)
    source = Path(str(resources.files(target.name)))
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))


def _save_scenario(plan: Plan, folder: Path) -> None:
    path = plan.save(folder)
    if not plan.seed_given:  # each run draws its own
        document = tomllib.loads(path.read_text(encoding="utf-8"))
        del document["seed"]
        path.write_text(tomli_w.dumps(document), encoding="utf-8")
