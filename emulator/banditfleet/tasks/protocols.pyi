"""For mypy alone: holds each task's parts to the protocols that shared code calls them by."""

from banditfleet.display.report import Report
from banditfleet.display.view import Display
from banditfleet.record.folder import Hosting
from banditfleet.record.verify import Invariants
from banditfleet.result import Wording
from banditfleet.scenario.plans import Planning
from banditfleet.simulation.grid import TaskSweep
from banditfleet.tasks.covert import display as covert_display
from banditfleet.tasks.covert import hosting as covert_hosting
from banditfleet.tasks.covert import invariants as covert_invariants
from banditfleet.tasks.covert import planning as covert_planning
from banditfleet.tasks.covert import report as covert_report
from banditfleet.tasks.covert import sweep as covert_sweep
from banditfleet.tasks.fleet import hosting, sweep
from banditfleet.tasks.fleet.scenario import planning
from banditfleet.tasks.fleet.verify import invariants
from banditfleet.tasks.fleet.views import display, report

_planning: list[Planning] = [planning, covert_planning]
_hosting: list[Hosting] = [hosting, covert_hosting]
_invariants: list[Invariants] = [invariants, covert_invariants]
_wording: list[Wording] = [display, covert_display]
_display: list[Display] = [display, covert_display]
_report: list[Report] = [report, covert_report]
_sweep: list[TaskSweep] = [sweep, covert_sweep]
