"""`banditfleet.simulate`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from banditfleet.files import expanded
from banditfleet.scenario import CovertPlan, Plan, Source, load
from banditfleet.sweep.cores import Cores
from banditfleet.sweep.folder import Recorder, claim, recorded_seed
from banditfleet.sweep.grid import check_vary, lay_out
from banditfleet.sweep.result import Sweep
from banditfleet.sweep.workers import Workers, play_all
from banditfleet_core.errors import InputError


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
) -> Sweep:
    """Play a scenario with no network, on the seeds `seed`, `seed + 1` and so on.

    Each run's summary is the one that `run` gives for its seed. `vary` maps dotted keys to lists
    of values, and every combination gets `runs` runs. With `out`, the runs are kept in that folder
    and the same call resumes. `scheduler` is a Dask scheduler's address. `universal` also plays
    every other placement of the faulty machines, and `warden` has a warden watch a covert task.
    `progress` is called with the sweep at the start, and whenever it has grown.
    """
    folder = None if out is None else expanded(out)
    values = check_vary(vary or {})
    base = _base(scenario, seed, overrides or {}, values)
    if folder and not base.seed_given and (begun_with := recorded_seed(folder)) is not None:
        base = base.with_seed(begun_with)
    if warden and not isinstance(base, CovertPlan):
        raise InputError('--warden is for a scenario with task = "covert"')
    grid, plans = lay_out(base, runs, values, universal=universal)
    sweep = Sweep(grid, folder)
    with ExitStack() as stack:
        if scheduler is None:
            workers: Workers = stack.enter_context(Cores())
        else:
            from banditfleet.sweep.cluster import connect

            workers = stack.enter_context(connect(scheduler))
        recorder = stack.enter_context(claim(folder, sweep, base)) if folder else None
        _play(sweep, plans, workers, recorder, progress)
        if warden:
            _watch(sweep, plans, recorder)
    return sweep


def _base(
    scenario: Source, seed: int | None, overrides: Mapping[str, Any], vary: dict[str, list[Any]]
) -> Plan:
    try:
        return load(scenario, seed=seed, overrides=overrides)
    except InputError:
        # A scenario may lack a key that is varied. If something else is wrong, this raises too.
        first = {key: values[0] for key, values in vary.items()}
        return load(scenario, seed=seed, overrides={**overrides, **first})


def _play(
    sweep: Sweep,
    plans: list[Plan],
    workers: Workers,
    recorder: Recorder | None,
    progress: Callable[[Sweep], None],
) -> None:
    def finished(variant: int, seeds: list[int], summaries: list[str]) -> None:
        if recorder:
            recorder.add_runs(variant, summaries)
        sweep.summaries[variant].update(zip(seeds, summaries, strict=True))
        progress(sweep)

    missing = [
        [seed for seed in range(plan.seed, plan.seed + sweep.grid.runs) if seed not in done]
        for plan, done in zip(plans, sweep.summaries, strict=True)
    ]
    progress(sweep)
    play_all(workers, plans, missing, finished)


def _watch(sweep: Sweep, plans: list[Plan], recorder: Recorder | None) -> None:
    """The warden watches every mode, unless the modes are cells of their own."""
    from banditfleet.covert import watch, watch_modes

    for variant, plan in enumerate(plans):
        if isinstance(plan, CovertPlan) and variant not in sweep.wardens:
            watches = {plan.mode: watch(plan)} if "mode" in sweep.grid.vary else watch_modes(plan)
            warden: dict[str, Any] = {m: w.model_dump(mode="json") for m, w in watches.items()}
            if recorder:
                recorder.add_warden(variant, warden)
            sweep.wardens[variant] = warden
