"""`banditfleet compose`: writes a scenario's containers as a Compose project.

A project is laid out like banditfleet's own checkout, whose Compose file is written by this too.
"""

import csv
import glob
import json
import re
import shutil
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from ipaddress import ip_address
from itertools import chain
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import jinja2
import tomli_w

from banditfleet.record.export import HEADER as EXPORT_HEADER
from banditfleet.runtime import services
from banditfleet.runtime.agent import refuse_outages
from banditfleet.runtime.children.containers import CONFINEMENT, INTERNAL_NETWORK, OUTSIDE_NETWORK
from banditfleet.runtime.entrypoints import SCENARIO_FOLDER, TLS_PORT, UID, outside_devices
from banditfleet.scenario.plans import TRACE_FILE, Plan
from banditfleet.scenario.trace import Options, Trace, read_trace
from banditfleet_core.errors import InputError
from banditfleet_core.files import replacing
from banditfleet_core.names import listing, to_cell

_BUILDS = "builds"  # the project's copies of the devices' `build` folders
_TRACE_READING_KEYS = ["omit", "columns", "reward_range"]  # already applied to the trace's copy


@dataclass(frozen=True)
class PublicAddress:
    """Where devices find the published broker. The broker's certificate names this host."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(f"//{text}")
            host, port = parts.hostname or "", parts.port
        except ValueError:
            host, port = "", None
        is_only_that = text.lower() == (f"{host}:{port}" if port else host)
        if is_only_that and re.fullmatch(r"(?!\d+$|0\.0\.0\.0$)[a-z0-9][a-z0-9.-]{0,252}", host):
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
        """The port mapping for Docker. With a loopback host, only loopback is published."""
        try:
            interface = f"{self.host}:" if ip_address(self.host).is_loopback else ""
        except ValueError:
            interface = "127.0.0.1:" if self.host == "localhost" else ""
        return f"{interface}{self.port}:{TLS_PORT}"


def write_project(plan: Plan, folder: Path, publish: PublicAddress | None = None) -> None:
    """Make a project in a new folder, or bring one that was made here before up to date."""
    _check_plan(plan, folder, publish)
    try:
        _check_folder(folder)
        folder.mkdir(parents=True, exist_ok=True)
        services.write_image(plan, folder)
        (folder / "runs").mkdir(exist_ok=True)
        (folder / "docker-compose.yml").write_text(compose_file(plan, publish), encoding="utf-8")
        _save_scenario(plan, folder / SCENARIO_FOLDER)
        _copy_builds(plan, folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from None


def compose_file(plan: Plan, publish: PublicAddress | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(services.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quoted"] = _quoted
    return environment.get_template("docker-compose.yml.j2").render(
        containers=services.describe(plan, Path("runs"), publish.mapping if publish else None),
        machines=services.machine_containers(plan),
        header=services.HEADER,
        uid=UID,
        port=services.PORT,
        confinement=CONFINEMENT,
        internal=INTERNAL_NETWORK,
        outside=OUTSIDE_NETWORK,
        builds=_BUILDS,
        publish=publish,
    )


def _quoted(text: str) -> str:
    """A YAML string in which Compose expands no variable."""
    return json.dumps(text, ensure_ascii=False).replace("$", "$$")


def _check_plan(plan: Plan, folder: Path, publish: PublicAddress | None) -> None:
    if (outside := outside_devices(plan)) and not publish:
        raise InputError(
            f"Real devices ({listing(sorted(outside))}) cannot reach a private network. "
            "Add --publish HOST, with the name by which they reach this computer."
        )
    if on_host := [id for id in plan.clients if not plan.programs[id].is_container]:
        raise InputError(
            f"clients.{on_host[0]}: a project starts only containers. Give it an image or a build, "
            "or play the scenario with `run --compose`."
        )
    refuse_outages(plan)
    services.check_plan(plan)
    for id, program in plan.programs.items():
        if program.build and program.build.resolve().is_relative_to((folder / _BUILDS).resolve()):
            raise InputError(
                f"{program.key(id)}.build: {folder / _BUILDS} is written anew each time, so what "
                "is in it would be lost. Move the program's folder out of it."
            )


def _check_folder(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        ours = folder / "pyproject.toml"
        if not (ours.is_file() and ours.read_bytes().startswith(services.HEADER.encode())):
            raise InputError(f"{folder} holds other files, which could be lost. Give a new --out.")


def _copy_builds(plan: Plan, project: Path) -> None:
    for kind in "machine", "client":
        for earlier in project.glob(f"{_BUILDS}/{kind}-*"):
            shutil.rmtree(earlier)
    for container in services.machine_containers(plan).values():
        if (device := container.companion) and isinstance(device.image, Path):
            _copy_build(device.image.resolve(), project / _BUILDS / device.name, project.resolve())


def _copy_build(source: Path, target: Path, project: Path) -> None:
    """Leave out what its .dockerignore does, since that is where people list their secrets."""
    rules = []
    with suppress(FileNotFoundError):
        rules = (source / ".dockerignore").read_text("utf-8-sig", "surrogateescape").splitlines()
    rules += ["**/.git", "!Dockerfile", "!.dockerignore"]
    if project.is_relative_to(source):  # it must not be copied into itself
        rules.append(f"/{glob.escape(str(project.relative_to(source)))}")
    for path in sorted(source.rglob("*")):
        inner = path.relative_to(source)
        if _is_ignored(inner.parts, rules):
            continue
        (target / inner).parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or path.is_file():
            shutil.copy2(path, target / inner, follow_symlinks=False)
        elif path.is_dir():
            (target / inner).mkdir()


def _is_ignored(path: Sequence[str], rules: list[str]) -> bool:
    """As in Docker, the last rule that matches decides, and one that starts with ! keeps a file."""
    for rule in reversed([rule.strip() for rule in rules if not rule.startswith("#")]):
        pattern = Path(rule.removeprefix("!").strip().lstrip("/").replace("[^", "[!")).parts
        if pattern and _matches(path, pattern):
            return not rule.startswith("!")
    return False


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the pattern matches the path, or a folder that the path is in."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(path[skipped:], pattern[1:]) for skipped in range(len(path)))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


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
    """Write the trace in `export`'s format, without its other columns, comments and machines."""
    header = EXPORT_HEADER
    if course := trace.course:  # the time column's name says whether only changes were logged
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
