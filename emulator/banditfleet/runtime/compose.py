"""Write a Compose project. It is laid out like banditfleet's checkout, and built the same way."""

import csv
import json
import re
import shutil
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata, resources
from ipaddress import ip_address
from itertools import chain
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import jinja2
import tomli_w

from banditfleet.record.export import HEADER as EXPORT_HEADER
from banditfleet.runtime.agent import refuse_outages
from banditfleet.runtime.entrypoints import PORT, SCENARIO_FOLDER, TLS_PORT, UID, machine_services
from banditfleet.scenario.plans import TRACE_FILE, Plan
from banditfleet.scenario.trace import Options, Trace, read_trace
from banditfleet_core.errors import InputError
from banditfleet_core.files import replacing
from banditfleet_core.names import listing, to_cell

HEADER = "# Written by `banditfleet compose`."
MAX_CONTAINERS = 1_000  # a Linux bridge has 1,023 ports

PACKAGES = (
    "agent/banditfleet_agent",
    "broker/banditfleet_broker",
    "core/banditfleet_core",
    "emulator/banditfleet",
    "machines/banditfleet_machines",
)
_TRACE_READING_KEYS = ["omit", "columns", "reward_range"]  # already applied to its copy
_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class PublicAddress:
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
            return cls(host, port or TLS_PORT)
        raise InputError(
            f"--publish {text!r}: give the name or IPv4 address by which devices reach this "
            "computer, with or without a port, such as lab.example.org or 192.168.1.20:8883"
        )

    @property
    def url(self) -> str:
        return f"mqtts://{self.host}:{self.port}"

    @property
    def mapping(self) -> str:
        """A broker that is meant for this computer alone is published on loopback alone."""
        try:
            interface = f"{self.host}:" if ip_address(self.host).is_loopback else ""
        except ValueError:
            interface = "127.0.0.1:" if self.host == "localhost" else ""
        return f"{interface}{self.port}:{TLS_PORT}"


def write_project(plan: Plan, folder: Path, publish: PublicAddress | None = None) -> None:
    """Make a project in a new folder, or bring one that was made here before up to date."""
    _check_plan(plan, publish)
    try:
        _check_folder(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_image(plan, folder)
        (folder / "runs").mkdir(exist_ok=True)
        (folder / "docker-compose.yml").write_text(compose_file(plan, publish), encoding="utf-8")
        _save_scenario(plan, folder / SCENARIO_FOLDER)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from None


def write_image(plan: Plan, folder: Path) -> None:
    """All that the image is built from, but for the scenario."""
    # It marks a project as ours, so it comes first, and whole or not at all.
    with replacing(folder / "pyproject.toml") as draft:
        draft.write_text(_pyproject(plan), encoding="utf-8")
    shutil.copyfile(_TEMPLATES / "Dockerfile", folder / "Dockerfile")
    shutil.copyfile(_TEMPLATES / "dockerignore", folder / ".dockerignore")
    for package in PACKAGES:
        _copy_package(folder / package)


def compose_file(plan: Plan, publish: PublicAddress | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    machines = machine_services(plan)
    return environment.get_template("docker-compose.yml.j2").render(
        header=HEADER,
        uid=UID,
        port=PORT,
        machines=machines,
        services=["broker", "agent", *machines],
        host=publish and publish.host,
        url=publish and publish.url,
        published=publish and publish.mapping,
    )


def _quoted(text: str) -> str:
    """A YAML string in which Compose expands no variable."""
    return json.dumps(text, ensure_ascii=False).replace("$", "$$")


def _check_plan(plan: Plan, publish: PublicAddress | None) -> None:
    if plan.devices and not publish:
        raise InputError(
            f"Real devices ({listing(sorted(plan.devices))}) cannot reach a private network. "
            "Add --publish HOST, with the name by which they reach this computer."
        )
    refuse_outages(plan)
    if len(plan.emulated_ids) > MAX_CONTAINERS:
        raise InputError(
            f"A Docker network holds about {MAX_CONTAINERS:,} containers, one for each machine. "
            "Play a larger fleet with `banditfleet run --processes`."
        )


def _check_folder(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        ours = folder / "pyproject.toml"
        if not (ours.is_file() and ours.read_bytes().startswith(HEADER.encode())):
            raise InputError(f"{folder} holds other files, which could be lost. Give a new --out.")


def _pyproject(plan: Plan) -> str:
    installed = metadata.distribution("banditfleet")
    needs = [need for need in installed.requires or () if "extra ==" not in need]
    if plan.trace:  # the image otherwise leaves out what a small device does without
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
    """The containers run this very code, which need not be on any package index."""
    if target.exists():
        shutil.rmtree(target)
    source = Path(str(resources.files(target.name)))
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))


def _save_scenario(plan: Plan, folder: Path) -> None:
    left_out = [] if plan.seed_given else ["seed"]  # each run draws its own
    copy = folder / TRACE_FILE
    folder.mkdir(exist_ok=True)
    if not plan.trace:
        copy.unlink(missing_ok=True)  # an earlier scenario's
    elif plan.trace.path != copy.resolve():
        _write_rewards(plan.trace, copy)
        options = Options(in_order=plan.trace.options.in_order)
        if read_trace(copy, options).digest != plan.trace.digest:
            raise InputError(
                f"{plan.trace.path} reads differently without its other columns and rows. Save it "
                "with only machine, arm, reward and any time, to the microsecond at most."
            )
        plan = replace(plan, trace=replace(plan.trace, path=copy))
        left_out += _TRACE_READING_KEYS
    path = plan.save(folder)
    document = tomllib.loads(path.read_text(encoding="utf-8"))
    kept = {key: value for key, value in document.items() if key not in left_out}
    path.write_text(tomli_w.dumps(kept), encoding="utf-8")


def _write_rewards(trace: Trace, path: Path) -> None:
    """The trace as an export, without the file's other columns, comments and machines."""
    header = EXPORT_HEADER
    if course := trace.course:  # the heading of the times says whether only changes were logged
        header = f"{header.rstrip()},{'last_changed' if course.log.on_change else 'time'}\n"
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.write(header)
        csv.writer(file, lineterminator="\n").writerows(
            (round, to_cell(machine), to_cell(arm), reward, "", *time)
            for round, (machine, arm, reward, *time) in enumerate(_readings(trace), 1)
        )


def _readings(trace: Trace) -> Iterator[tuple[Any, ...]]:
    """Machine, arm and reward, and the time too if the trace is replayed in order."""
    if trace.course:
        log = trace.course.log
        for place, names in enumerate(trace.course.sensors):
            readings = zip(log.times[place].tolist(), log.values[place].tolist(), strict=True)
            lapses = ((time, "") for time in (log.lapses[place] if log.lapses else ()))
            for time, reward in chain(readings, lapses):
                yield *names, reward, log.moment(time).isoformat()
    else:
        for machine, replay in trace.rewards.items():
            for arm, rewards in zip(trace.arms, replay.rows, strict=True):
                yield from ((machine, arm, reward) for reward in rewards.tolist())
