"""One self-contained HTML page about a run or a sweep. See docs/reports.md."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from banditfleet import wording
from banditfleet.files import expanded, replacing
from banditfleet.record.folder import DATABASE_FILE, read
from banditfleet.report.covert import covert_page
from banditfleet.report.fleet import fleet_page
from banditfleet.report.sweep import sweep_page
from banditfleet.scenario import FleetPlan
from banditfleet.scenario.plans import SCENARIO_FILE
from banditfleet.sweep import SWEEP_FILE, read_sweep
from banditfleet_core.errors import InputError, RunError

REPORT_FILE = "report.html"


def write_report(folder: str | Path) -> Path:
    """Write report.html in the folder of a run or a sweep, finished or not. Returns its path."""
    folder = expanded(folder)
    if (folder / SWEEP_FILE).is_file():
        content = sweep_page(read_sweep(folder))
        content["version"] = json.loads((folder / SWEEP_FILE).read_bytes())["version"]
        page = _render("sweep.html", folder, content)
    elif (folder / DATABASE_FILE).is_file():
        with read(folder) as record:
            facts = {"seed": record.plan.seed, "version": record.database.get("version")}
            if isinstance(record.plan, FleetPlan):
                page = _render("fleet.html", folder, facts | fleet_page(record.plan, record))
            else:
                page = _render("covert.html", folder, facts | covert_page(record.plan, record))
    else:
        raise InputError(
            f"{folder} is not the folder of a run or a sweep, since it has no {DATABASE_FILE} or "
            f"{SWEEP_FILE}. Name the one that `run` printed, or that `simulate` had as --out."
        )
    try:
        with replacing(folder / REPORT_FILE) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise RunError(
            f"Cannot write {folder / REPORT_FILE}: {error.strerror}. "
            "Make room or get permission there, or copy the folder elsewhere."
        ) from None
    return folder / REPORT_FILE


def _render(template: str, folder: Path, content: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, counted=wording.counted)
    try:
        scenario = (folder / SCENARIO_FILE).read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {folder / SCENARIO_FILE}: {error.strerror}.") from None
    # A report is made to be sent, so it has the folder's name and not its path.
    name = folder.resolve().name
    return environment.get_template(template).render(content, name=name, scenario=scenario)
