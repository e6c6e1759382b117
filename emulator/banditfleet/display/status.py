"""A fleet's status in a terminal. Its text came over the network, so all of it is escaped."""

from collections.abc import Iterator
from datetime import datetime

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from banditfleet.display.terminal import STYLES, duration
from banditfleet.display.text import counted
from banditfleet_core.errors import escaped
from banditfleet_core.protocol.status import WELL, MachineStatus, Status

_AGENT = {
    "running": "is running",
    "ended": "has ended its run",
    "stopped": "was stopped, and its run can be resumed",
    "gone": "is gone: it crashed, hangs or cannot reach the broker",
}


def status_lines(status: Status) -> Iterator[str | Text]:
    yield f'The agent of the fleet "{status.fleet}" {_AGENT[status.agent]}.'
    if status.time is None:
        return
    counts = ", ".join(f"{count:,} {name}" for name, count in status.counts.items() if count)
    yield f"Round {status.round or 0:,}, at {_local(status.time)}: {counts}."
    if status.unjudged:
        yield Text(f"{counted(status.unjudged, 'machine')} cannot be judged.", STYLES["undecided"])
    if (reading := status.recent_reading) is not None:
        digits = f"{reading:,.0f}" if abs(reading) >= 1_000 else f"{reading:.4g}"
        amount = f"{digits} {status.unit or ''}".rstrip()
        yield f"The best arm is {status.best_arm}, with a recent reading of {amount}."
    elif status.best_arm is not None:
        reward = status.recent_reward or 0
        yield f"The best arm is {status.best_arm}, with a recent reward of {reward:.3g}."
    yield ""
    rows = [["Machine", "Status", "Since", "Last heard", "Why"]]
    rows += (list(map(escaped, _cells(machine, status.time))) for machine in status.machines)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, (*cells, why) in enumerate(rows):
        id, word, *times = map(set_cell_size, cells, widths)
        parts = [Text(id), Text(word, STYLES.get(cells[1], "")), *map(Text, times), Text(why)]
        line = Text("  ", style="" if number else "bold").join(parts)
        line.rstrip()
        yield line
    if status.unlisted:
        yield f"The message had no room for {counted(status.unlisted, 'more machine')}."


def check_line(status: Status) -> str:
    """What `status --check` has found."""
    if status.all_is_well:
        return "The check passed: every machine is active and judged."
    if status.agent != "running":
        return "The check failed: the agent is not running."
    if status.unjudged is None:
        return "The check failed: this agent does not say whether it can judge. Upgrade it."
    found = [
        f"{count:,} {name}" for name, count in status.counts.items() if count and name not in WELL
    ]
    found += [f"{status.unjudged:,} not judged"] if status.unjudged else []
    return f"The check failed: {', '.join(found)}."


def _cells(machine: MachineStatus, now: datetime) -> list[str]:
    heard, why = "never", machine.reason or ""
    if machine.last_heard:
        heard = f"{duration((now - machine.last_heard).total_seconds())} before"
    if machine.probation and machine.status in WELL and not machine.unjudged:
        why = f"readmitted, and a peer after {counted(machine.probation, 'more check')}"
    return [machine.id, machine.status, _local(machine.since), heard, why]


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
