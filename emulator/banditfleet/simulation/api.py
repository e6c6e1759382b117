"""`banditfleet.simulate`: lays a sweep out, plays its missing runs, and records them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from banditfleet.scenario.keywords import HeldClasses, load_keywords
from banditfleet.scenario.loading import Source
from banditfleet.scenario.plans import Plan
from banditfleet.simulation.folder import Recorder, recorded_grid, recording
from banditfleet.simulation.grid import Grid, check_vary, curve_rounds, lay_out, sweep_of
from banditfleet.simulation.result import KeptRun, Sweep, settings_text
from banditfleet.simulation.workers import Cores, Workers, connect, play_all
from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.names import listing


def simulate(
    scenario: Source = None,
    *,
    runs: int = 1,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    scheduler: str | None = None,
    universal: bool = False,
    warden: bool = False,
    progress: Callable[[Sweep], None] = lambda sweep: None,
    **keys: Any,
) -> Sweep:
    """Play a scenario with no network, on the seeds `seed`, `seed + 1` and so on.

    Each run's summary is the one that `run` gives for its seed. `vary` maps dotted keys to lists
    of values, and every combination gets `runs` runs. With `out`, the runs are kept in that folder
    and the same call resumes. `scheduler` is a Dask scheduler's address. `universal` also plays
    every other placement of the faulty machines, and `warden` has a warden watch a covert task.
    `progress` is called with the sweep at the start, and whenever it has grown.

    `keys` change the scenario's keys or, without one, are the scenario. `exclusion`, `expect`,
    `telemetry` and `columns` are merged into its tables, and any other value replaces its own.
    `machines=4` is short for four honest machines, and a class may stand for its name, as in
    `policy=Greedy`.
    """
    folder = None if out is None else expanded(out)
    classes = HeldClasses(scenario)
    # It may be read twice, which an iterator does not allow.
    vary = {key: list(v) if isinstance(v, Iterator) else v for key, v in (vary or {}).items()}
    values = check_vary(vary, classes.name)
    load = partial(load_keywords, scenario, keys, seed=seed, name_class=classes.name)
    base = _load_base(load, overrides or {}, values)
    stored = recorded_grid(folder) if folder else None
    if stored and classes.keep_names(stored.held):
        values = check_vary(vary, classes.name)
        base = _load_base(load, overrides or {}, values)
    base.modules.held.update(classes.held)
    if stored and not base.seed_given:
        base = base.with_seed(stored.seed)
    if warden and sweep_of(base.task_name).play_warden is None:
        raise InputError('--warden is for a scenario with task = "covert"')
    grid, plans = lay_out(base, runs, values, classes.fingerprints(), universal=universal)
    if scheduler is not None:
        _check_can_be_sent(plans)
    sweep = Sweep(grid, folder)
    sweep.warnings += _warnings(grid, plans)
    sweep.notes += dict.fromkeys(note for plan in plans if plan.trace for note in plan.trace.notes)
    with ExitStack() as stack:
        if scheduler is None:
            workers: Workers = stack.enter_context(closing(Cores(will_compile=warden)))
        else:
            workers = stack.enter_context(connect(scheduler))
        recorder = None
        if folder:
            check_runs = partial(_check_stored_runs, sweep, plans, workers)
            recorder = stack.enter_context(recording(folder, sweep, base, plans, check_runs))
        _play(sweep, plans, workers, recorder, progress)
        if warden:
            _play_wardens(sweep, plans, recorder)
    return sweep


def _load_base(
    load: Callable[..., Plan], overrides: Mapping[str, Any], vary: dict[str, list[Any]]
) -> Plan:
    try:
        return load(overrides=overrides)
    except InputError:
        # The scenario may lack a key that only --vary gives. Any other mistake raises again here.
        first = {key: values[0] for key, values in vary.items()}
        return load(overrides={**overrides, **first})


def _check_can_be_sent(plans: list[Plan]) -> None:
    for name in (name for plan in plans for name in plan.classes if name.startswith("__main__:")):
        cls = name.partition(":")[2]
        raise InputError(
            f"The class {cls} cannot be sent to a cluster as an object. Put it in a file beside "
            f'the scenario, or install it on each worker, and name it like "mine:{cls}".'
        )


def _warnings(grid: Grid, plans: list[Plan]) -> Iterator[str]:
    for variant, plan in zip(grid.variants, plans, strict=True):
        if variant.placement == 0:
            cell = settings_text(variant.settings)
            for warning in filter(None, [plan.breach(), plan.simulator_warning()]):
                yield f"{cell}: {warning}" if cell else warning


def _check_stored_runs(sweep: Sweep, plans: list[Plan], workers: Workers) -> None:
    """Play some stored runs again, since the user's code may read data that has changed since.

    One run is played for each variant that is about to get more, and for each further set of files.
    """

    def compare(variant: int, seeds: list[int], runs: list[KeptRun]) -> None:
        plan, stored = plans[variant], sweep.kept[variant][seeds[0]]
        if not stored.is_repeated_by(runs[0], curve_rounds(sweep.grid.variants[variant].rounds)):
            raise InputError(
                f"{sweep.folder} holds a run, of seed {seeds[0]}, that now gives another result. "
                f"Something has changed that {listing([*plan.classes, *plan.files])} reads, such "
                "as a data file or an installed package. Put that back, or give another --out."
            )

    to_replay: list[list[int]] = []
    seen: set[tuple[str, ...]] = set()
    for plan, stored in zip(plans, sweep.kept, strict=True):
        code = (*plan.classes, *plan.files)
        is_due = bool(code and stored) and (len(stored) < sweep.grid.runs or code not in seen)
        to_replay.append([min(stored)] if is_due else [])
        if is_due:
            seen.add(code)
    play_all(workers, plans, to_replay, compare)


def _play(
    sweep: Sweep,
    plans: list[Plan],
    workers: Workers,
    recorder: Recorder | None,
    progress: Callable[[Sweep], None],
) -> None:
    def finished(variant: int, seeds: list[int], runs: list[KeptRun]) -> None:
        if recorder:
            recorder.add_runs(variant, runs)
        sweep.kept[variant].update(zip(seeds, runs, strict=True))
        progress(sweep)

    missing = [
        [seed for seed in range(plan.seed, plan.seed + sweep.grid.runs) if seed not in done]
        for plan, done in zip(plans, sweep.kept, strict=True)
    ]
    progress(sweep)
    play_all(workers, plans, missing, finished)


def _play_wardens(sweep: Sweep, plans: list[Plan], recorder: Recorder | None) -> None:
    for variant, plan in enumerate(plans):
        if variant not in sweep.wardens and (play := sweep_of(plan.task_name).play_warden):
            warden = play(sweep.grid, plan)
            if recorder:
                recorder.add_warden(variant, warden)
            sweep.wardens[variant] = warden
