"""What a sweep's page shows."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from banditfleet.report import axes
from banditfleet.report.charts import Chart, Curve, histogram
from banditfleet.report.curves import MOST_CURVES, pictures, setting_text
from banditfleet.scenario.plans import SCENARIO_FILE
from banditfleet.sweep import Cell, Estimate, Sweep
from banditfleet.sweep.covert import CovertFigures
from banditfleet.sweep.fleet import FleetFigures
from banditfleet.wording import counted


def sweep_page(sweep: Sweep) -> dict[str, Any]:
    cells = sweep.cells
    watched = [(setting_text(cell.settings), cell.warden) for cell in cells if cell.warden]
    return {
        "sweep": sweep,
        "seed": sweep.grid.seed,
        "answer": list(_answer(sweep, cells)),
        "pictures": pictures(sweep.grid.vary, cells) if sweep.grid.vary else [],
        "spread": _spread(sweep) if not sweep.grid.vary and sweep.done > 1 else None,
        "wardens": [(setting, _roc(watches)) for setting, watches in watched[:MOST_CURVES]],
        "table": sweep.table(),
        "command": _command(sweep),
    }


def _answer(sweep: Sweep, cells: Sequence[Cell]) -> Iterator[str]:
    if not cells:
        yield "No run of this sweep has finished yet."
        return
    figures = [cell.figures for cell in cells]
    what = "Mean regret" if sweep.grid.task == "fleet" else "The mean number of steps"
    costs = [each.regret if isinstance(each, FleetFigures) else each.steps for each in figures]
    runs = sum(cell.runs for cell in cells)
    if len(cells) == 1:
        yield f"{what} is {_with_interval(costs[0])} over {counted(runs, 'run')}."
    else:
        values = [cost.value for cost in costs]
        yield f"{what} ranges from {min(values):,.0f} to {max(values):,.0f}."
        lowest, highest = (cells[values.index(pick(values))].settings for pick in (min, max))
        yield f"It is lowest with {setting_text(lowest)}, and highest with {setting_text(highest)}."
    if sweep.grid.task == "fleet":
        shares = [each.wronged.value for each in figures if isinstance(each, FleetFigures)]
        wronging = round(np.dot(shares, [cell.runs for cell in cells]))
        yield f"Of {counted(runs, 'run')}, {_some(wronging)} convicted an honest machine."
    else:
        wrong = sum(each.wrong for each in figures if isinstance(each, CovertFigures))
        undecided = sum(each.undecided for each in figures if isinstance(each, CovertFigures))
        yield f"Of {counted(runs, 'run')}, {_some(wrong)} named a wrong arm."
        if undecided:
            yield f"{counted(undecided, 'run')} ended undecided."
    if sweep.done < sweep.total:
        yield f"The sweep is unfinished, with {sweep.done:,} of its {sweep.total:,} runs."


def _some(count: int) -> str:
    return f"{count:,}" if count else "none"


def _with_interval(estimate: Estimate) -> str:
    if estimate.high is None:
        return f"{estimate.value:,.0f}"
    return f"{estimate.value:,.0f} ± {estimate.high - estimate.value:,.0f}"


def _spread(sweep: Sweep) -> Chart:
    key = "regret" if sweep.grid.task == "fleet" else "steps"
    values = [row[key] for row in sweep.rows()]
    x = axes.around(key, values)
    counts, edges = np.histogram(values, min(len(values) // 4 + 4, 40), (x.low, x.high))
    curve = histogram("", edges.tolist(), counts.tolist())
    return Chart(x, axes.around("runs", [5, *curve.y]), [curve])


def _roc(watches: dict[str, Any]) -> Chart:
    curves = [Curve("guessing", [0, 1], [0, 1], "quiet dashed")]
    for place, (mode, watch) in enumerate(watches.items()):
        false_alarms, detections = zip(*watch["roc"], strict=True)
        label = f"{mode}: error {watch['error']:.2f}"
        curves.append(Curve(label, false_alarms, detections, f"c{place}"))
    x, y = (axes.around(title, [0, 1], axes.percent) for title in ("false alarms", "detections"))
    return Chart(x, y, curves)


def _command(sweep: Sweep) -> str:
    grid = sweep.grid
    words = ["banditfleet", "simulate", SCENARIO_FILE, "--runs", str(grid.runs)]
    for key, values in grid.vary.items():
        words += ["--vary", f"{key}={','.join(map(_toml, values))}"]
    return shlex.join(words + ["--universal"] * grid.universal + ["--warden"] * bool(sweep.wardens))


def _toml(value: object) -> str:
    """A value on one line, as `--vary` takes it. tomli-w would spread a list over several."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{_toml(key)}={_toml(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
