"""A fleet's run in words, and its live board."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from banditfleet.display.terminal import STYLES, Countdown, duration, meter
from banditfleet.display.text import MOST_NAMED, amount, counted, named, shortened
from banditfleet.tasks.fleet.expectations import expectations as expectations
from banditfleet.tasks.fleet.expectations import unexplained
from banditfleet.tasks.fleet.hosting import FleetProgress
from banditfleet.tasks.fleet.scenario import premise
from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.summary import Summary, favoured_arms
from banditfleet.tasks.fleet.timeline import timelines
from banditfleet_agent.comparison.unjudged import REASONS
from banditfleet_agent.events import (
    AllExcluded,
    Convicted,
    Event,
    Readmitted,
    SecondChance,
    Status,
    Switched,
    Undecided,
)
from banditfleet_agent.exclusion import Standings
from banditfleet_core.protocol.status import Unjudged

UNIT = "Round"
STATUSES = "excluded", "suspect", "unreachable", "failing", "active", "removed"  # the worst first
_MOST_ROWS = 30
_HEADINGS = ("machine", "status", "pulls", "command", "mean")
_WIDEST = (16, 11, 13, 8, 16)
_RIGHT_ALIGNED = (2, 3)
_GAUGE_HEADING = "towards a verdict"
_NARROWEST_GAUGE = 20  # with its label
_LABEL_WIDTH = 9
_WORRYING = 0.5
_NOT_JUDGED = "not judged"


def answer(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> list[str]:
    why = [event.text for event in events if isinstance(event, AllExcluded)]
    why += filter(None, [premise.recorded_breach(events)])
    return [
        _outcome(plan, summary),
        *why,
        *_open_questions(plan, summary, events),
        *_unjudged(plan, summary),
        *_earnings(plan, summary),
        *_switches(plan, events),
        *_second_chances(plan, events),
        *_changes(plan),
    ]


def summary_table(
    plan: FleetPlan, summary: Summary, most: int = _MOST_ROWS
) -> tuple[list[list[str]], str]:
    """The headings and a row for each of at most `most` machines, and a note on the others."""
    ids = list(summary.machines) if len(summary.machines) <= most else by_concern(summary)
    rows = [["machine", "status", "excluded at", "rule", "pulls", mean_name(plan), "failed reads"]]
    for id in ids[:most]:
        machine = summary.machines[id]
        excluded_at = "" if machine.excluded_at is None else f"{machine.excluded_at:,}"
        mean = mean_text(plan, machine.reward / machine.pulls) if machine.pulls else ""
        pulls, failed = f"{machine.pulls:,}", f"{machine.failed:,}" if machine.failed else ""
        rule = machine.rule or (
            _NOT_JUDGED if machine.unjudged and not _only_publishes(plan) else ""
        )
        rows.append([id, machine.status, excluded_at, rule, pulls, mean, failed])
    if not failed_reads(summary):
        rows = [row[:-1] for row in rows]
    others = [summary.machines[id].status for id in ids[most:]]
    return rows, f"and {len(others):,} more: {census(others)}" if others else ""


def mean_name(plan: FleetPlan) -> str:
    return "mean reading" if plan.agent.scale else "mean reward"


def mean_text(plan: FleetPlan, reward: float, decimals: int = 3) -> str:
    """A mean reward, as a reading if the scenario gives their range."""
    return plan.agent.scale.level(reward) if plan.agent.scale else f"{reward:.{decimals}f}"


def failed_reads(summary: Summary) -> int:
    return sum(machine.failed for machine in summary.machines.values())


def by_concern(summary: Summary) -> list[str]:
    """The machines by status, and then by how early they were excluded or how little they earn."""

    def concern(id: str) -> tuple[int, int, bool, float]:
        machine = summary.machines[id]
        mean = machine.reward / max(machine.pulls + machine.failed, 1)
        return STATUSES.index(machine.status), machine.excluded_at or 0, not machine.unjudged, mean

    return sorted(summary.machines, key=concern)


def census(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[each]:,} {each}" for each in reversed(STATUSES) if counts[each])


def _outcome(plan: FleetPlan, summary: Summary) -> str:
    if summary.outcome == "all-excluded":
        return f"The agent excluded every machine by round {summary.rounds:,}."
    if summary.finished and not summary.pulls:
        return "The run failed: not one pull gave a reward. The agent's log and events say why."
    if summary.outcome == "completed" and _only_publishes(plan):
        return f"The machines made {counted(summary.pulls, 'reading')}. The agent judged none."
    if summary.outcome == "completed":
        return f"The agent excluded {named(summary.excluded)}."
    state, end = "is unfinished", f" of {plan.agent.rounds:,}"
    if plan.is_endless:
        state, end = "stands", ""
    return (
        f"The run {'failed' if summary.outcome == 'failed' else state} "
        f"at round {summary.rounds:,}{end}, "
        f"with {named(summary.excluded)} excluded."
    )


def _only_publishes(plan: FleetPlan) -> bool:
    exclusion = plan.agent.exclusion
    return plan.agent.telemetry and exclusion.rules == "none" and not exclusion.extra_rules


def _unjudged(plan: FleetPlan, summary: Summary) -> Iterable[str]:
    if summary.pulls and not _only_publishes(plan):
        machines = summary.machines.items()
        yield from _why_unjudged({id: m.unjudged for id, m in machines if m.unjudged}, "could not")


def _why_unjudged(unjudged: Mapping[str, Unjudged], cannot: str) -> Iterable[str]:
    """A sentence for each reason."""
    for why, reason in REASONS.items():
        if ids := [id for id in unjudged if unjudged[id] == why]:
            yield f"The agent {cannot} judge {named(ids)}, since {reason}."


def _open_questions(plan: FleetPlan, summary: Summary, events: Sequence[Event]) -> Iterable[str]:
    def having(status: Status) -> list[str]:
        return [id for id, machine in summary.machines.items() if machine.status == status]

    if suspects := having("suspect"):
        yield f"The agent suspects {named(suspects)}, but must keep h = {plan.agent.h} in play."
    for event in events:
        if isinstance(event, Undecided):
            involved = (summary.machines[id] for id in event.machines)
            if not any(machine.rule for machine in involved):  # or else a verdict settled it
                yield plan.dated(f"Undecided since round {event.round:,}: ") + event.text
    lost = unexplained(plan, summary, events)
    if lost:
        yield (
            f"At the end {named(list(lost))} did not answer, and no fault explains it. "
            f"The silence began after round {min(lost.values()):,}."
        )
    away = [id for id in having("unreachable") if id not in lost]
    by_machine = timelines(events, summary.rounds)
    failing = [id for id in away if (why := by_machine[id].condition.absence) and why.cause]
    if silent := [id for id in away if id not in failing]:
        yield f"At the end {named(silent)} did not answer."
    if failing:
        yield f"At the end {named(failing)} sat out, after too many failed reads."


def _earnings(plan: FleetPlan, summary: Summary) -> Iterable[str]:
    if summary.pulls and not (_only_publishes(plan) and len(plan.arm_names) == 1):
        regret = "" if summary.regret is None else f", for a regret of {amount(summary.regret)}"
        if regret and summary.outcome == "all-excluded":
            regret += f" over the {plan.agent.rounds:,} that were planned"
        tied = favoured_arms(plan, summary)
        if len(tied) > 1:
            arms = f"arms {named(tied)}" if len(tied) <= MOST_NAMED else counted(len(tied), "arm")
            yield f"It is a tie between {arms}."
        mean = mean_text(plan, summary.reward / summary.pulls)
        earned = f"read {mean} on average" if plan.agent.scale else f"earned {mean} a pull"
        favoured = f"favoured arm {summary.best_arm} and " if len(tied) < 2 else ""
        yield (f"The fleet {favoured}{earned} in {counted(summary.rounds, 'round')}{regret}.")
    if summary.missed:
        failed = failed_reads(summary)
        part = "all" if failed == summary.missed else f"{failed:,} of them"
        cause = f", {part} through failed reads" if failed else ""
        who, what = ("The fleet", "reading") if _only_publishes(plan) else ("It", "pull")
        yield f"{who} missed {counted(summary.missed, what)}{cause}."


def _switches(plan: FleetPlan, events: Sequence[Event]) -> Iterable[str]:
    if switches := [event for event in events if isinstance(event, Switched)]:
        who, last = named(list(dict.fromkeys(e.machine or "" for e in switches))), switches[-1]
        yield plan.dated(
            f"Trials made {who} switch arms, last to arm {plan.arm_names[last.new]} "
            f"at round {last.round:,}."
        )


def _second_chances(plan: FleetPlan, events: Sequence[Event]) -> Iterable[str]:
    if back := [event.machine or "" for event in events if isinstance(event, Readmitted)]:
        yield f"The agent readmitted {named(list(dict.fromkeys(back)))}."
    if given := [event.machine or "" for event in events if isinstance(event, SecondChance)]:
        to = named(list(dict.fromkeys(given)))
        if plan.is_endless:  # the events may be only each machine's latest
            yield f"The agent gave second chances to {to}."
        else:
            yield f"The agent gave {counted(len(given), 'second chance')}, to {to}."


def _changes(plan: FleetPlan) -> Iterable[str]:
    if plan.changes:
        last = f"after round {plan.changes[-1].round:,}"
        often = last if len(plan.changes) == 1 else f"{len(plan.changes):,} times, last {last}"
        yield f"The scenario was changed {often}."


def closing_table(plan: FleetPlan, summary: Summary) -> list[RenderableType]:
    if not summary.rounds:
        return []
    (headings, *rows), others = summary_table(plan, summary)
    columns = [
        Column(heading, justify="left" if place in (0, 1, 3) else "right", no_wrap=place > 0)
        for place, heading in enumerate(headings)
    ]
    columns[0].overflow = "fold"
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for id, status, *figures in rows:
        table.add_row(Text(id), Text(status, STYLES[status]), *figures)
    return [table, Text(others, "dim"), ""] if others else [table, ""]


def opening_notes(plan: FleetPlan) -> list[str]:
    notes = list(plan.trace.notes) if plan.trace else []
    if first := plan.time_of(1):
        last = plan.time_of(plan.agent.rounds)
        notes.append(f"The rounds replay the trace from {first} to {last}.")
    scale, exclusion = plan.agent.scale, plan.agent.exclusion
    if scale and exclusion.rules == "calibrated" and exclusion.tolerance:
        allowed = scale.difference(exclusion.tolerance)
        notes.append(f"Sound machines may differ by {allowed} (exclusion.tolerance).")
    return notes


class FleetBoard:
    """The live table of machines. It lays out its own lines, since Rich's tables are slow."""

    _progress: FleetProgress

    def __init__(self, plan: FleetPlan) -> None:
        self._plan, self._countdown = plan, Countdown()
        self._left_s: float | None = None
        self._rules: dict[str, str] = {}
        self._chances = 0

    def on_event(self, event: Event) -> None:
        self._chances += isinstance(event, SecondChance)
        if isinstance(event, Convicted) and event.machine:
            self._rules[event.machine] = event.rule

    def advance(self, progress: FleetProgress, now: float) -> None:
        self._progress = progress
        if progress.rounds:
            self._left_s = self._countdown.seconds_left(now, progress.round, progress.rounds)

    def draw(self, width: int, height: int) -> list[Text]:
        return draw_board(self._plan, self._progress, self._rules, self._left_s, width, height)

    def line(self) -> str:
        progress = self._progress
        left = "" if self._left_s is None else f", {duration(self._left_s)} left"
        given = f"; {counted(self._chances, 'second chance')}" if self._chances else ""
        fleet = census(progress.statuses)
        end = f" of {progress.rounds:,}" if progress.rounds else ""
        unjudged = "".join(f". {each[:-1]}" for each in _unjudged_now(self._plan, progress))
        return f"Round {progress.round:,}{end}{left}: {fleet}{given}{unjudged}"


def _unjudged_now(plan: FleetPlan, progress: FleetProgress) -> list[str]:
    if not progress.standings or _only_publishes(plan):
        return []
    unjudged = {
        plan.machine_ids[machine]: why
        for machine, why in sorted(progress.standings.unjudged.items())
        if progress.statuses[machine] == "active"
    }
    return list(_why_unjudged(unjudged, "cannot"))


def open_board(plan: FleetPlan) -> FleetBoard:
    return FleetBoard(plan)


def draw_board(
    plan: FleetPlan,
    progress: FleetProgress,
    rules: Mapping[str, str],
    left_s: float | None,
    width: int,
    height: int,
) -> list[Text]:
    """`rules` names the rule behind a machine's verdict, where that is known."""
    lines = [_heading(progress, left_s, width), Text()]
    if not progress.round or (standings := progress.standings) is None:
        return [*lines, Text(f"Waiting for {counted(len(plan.machines), 'machine')}.", "dim")]
    doubts = _unjudged_now(plan, progress)
    lines[1:1] = (Text(shortened(sentence, width), "yellow") for sentence in doubts)
    shown = list(range(len(plan.machines)))
    if len(shown) > (room := max(height - 4 - len(doubts), 2)):
        shown = _most_suspicious(progress.statuses, standings, room - 1)
        lines.insert(1, Text(f"{census(progress.statuses)}. The most suspicious:"))
    if standings.nearness is None:
        return lines + _rows(plan, progress, standings, shown, width)
    rows = _rows(plan, progress, standings, shown, width - _NARROWEST_GAUGE)
    room = width - rows[0].cell_len
    rows[0].append(_GAUGE_HEADING[:room], "dim")
    for row, machine in zip(rows[1:], shown, strict=True):
        status, rule = progress.statuses[machine], rules.get(plan.machine_ids[machine])
        if machine in standings.unjudged and status == "active":
            row.append(_NOT_JUDGED, "yellow")
        else:
            row.append_text(_gauge(standings.nearness[machine], status, rule, room))
    return lines + rows


def _heading(progress: FleetProgress, left_s: float | None, width: int) -> Text:
    round, rounds = progress.round, progress.rounds
    if rounds is None:
        return Text.assemble((f"Round {round:,}", "bold"), ("  until it is stopped", "dim"))
    left = "" if left_s is None else f"{duration(left_s)} left"
    before = f"Round {round:>{len(f'{rounds:,}')},} of {rounds:,}"
    return meter(before, round / rounds, f"{100 * round // rounds:3}%  {left:<12}", width)


def _gauge(nearness: float, status: str, rule: str | None, width: int) -> Text:
    """A bar that shows how near a machine is to a verdict. Only a verdict fills it."""
    cells = max(width - _LABEL_WIDTH - 2, 0)
    if status in ("excluded", "suspect"):
        label = shortened(rule or "convicted", _LABEL_WIDTH)
        return Text.assemble((f"{'━' * cells}┫ {label}", STYLES[status]))
    nearness = min(nearness, 0.99)
    full, half = divmod(int(2 * cells * nearness), 2)
    style = "yellow" if nearness >= _WORRYING else "blue"
    return Text.assemble(
        ("━" * full + "╸" * half, style),
        ("·" * (cells - full - half) + "│ ", "dim"),
        (f"{nearness:3.0%}", style if full or half else "dim"),
    )


def _most_suspicious(statuses: Sequence[str], standings: Standings, room: int) -> list[int]:
    """The machines in play that are nearest to a verdict. Excluded ones get what room is left."""
    nearness = standings.nearness or [0.0] * len(statuses)

    def suspicion(machine: int) -> tuple[bool, int, float, float]:
        rank = STATUSES.index(statuses[machine])
        return rank == 0, rank, -nearness[machine], standings.means[machine]

    return sorted(range(len(statuses)), key=suspicion)[:room]


def _rows(
    plan: FleetPlan, progress: FleetProgress, standings: Standings, shown: list[int], width: int
) -> list[Text]:
    """The table. Columns that do not fit are dropped from the right."""
    table = [_HEADINGS, *(_cells(plan, progress, standings, machine) for machine in shown)]
    widths = [
        min(max(map(cell_len, column)), widest)
        for column, widest in zip(zip(*table, strict=True), _WIDEST, strict=True)
    ]
    # The status and the pulls get their full width at once, so that the gauge never moves.
    most_pulls = progress.rounds or progress.round
    widths[1], widths[2] = _WIDEST[1], max(len(f"{most_pulls:,}"), len("pulls"))
    while len(widths) > 2 and sum(widths) + 2 * len(widths) > width:
        widths.pop()
    styles = [STYLES[progress.statuses[machine]] for machine in shown]
    lines = [_row(row, widths, style) for row, style in zip(table, ["", *styles], strict=True)]
    lines[0].stylize("dim")
    return lines


def _cells(
    plan: FleetPlan, progress: FleetProgress, standings: Standings, machine: int
) -> tuple[str, ...]:
    who = plan.machine_ids[machine], progress.statuses[machine], f"{progress.pulls[machine]:,}"
    if not progress.pulls[machine]:
        return *who, "", ""
    command = plan.agent.arms[standings.commands[machine]]
    return *who, command, mean_text(plan, standings.means[machine], 2)


def _row(cells: Sequence[str], widths: Sequence[int], status_style: str) -> Text:
    line = Text()
    for column, (cell, width) in enumerate(zip(cells, widths, strict=False)):
        text = Text(shortened(cell, width), status_style if column == 1 else "")
        text.align("right" if column in _RIGHT_ALIGNED else "left", width)
        line.append_text(text).append("  ")
    return line
