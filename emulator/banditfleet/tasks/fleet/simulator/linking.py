"""Connects users' code to the compiled kernel. Files are compiled, and classes are called back."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from banditfleet.tasks.fleet.scenario.plan import FleetPlan
from banditfleet.tasks.fleet.simulator.tables import Records, Tables
from banditfleet_agent.evidence import Evidence
from banditfleet_core.arrays import Floats
from banditfleet_core.errors import RunError
from banditfleet_core.protocol.messages import MessageError
from banditfleet_core.registry import UserSteps
from banditfleet_core.usercode.policies import Turn
from banditfleet_machines.custom import UserObjects
from banditfleet_machines.emulated import BanditSettings
from banditfleet_machines.noise import timeline
from banditfleet_machines.noise_types import Pull


def link_files(plan: FleetPlan, tables: Tables) -> None:
    """Compile each file that the machines run, and write its settings into the tables."""
    from banditfleet_agent.jit.linking import link  # it loads Numba's compiler

    bandits = [machine.bandit for machine in plan.machines.values() if machine.bandit]
    world, machines = tables.world, tables.machines
    arms, rounds = len(plan.agent.arms), plan.agent.rounds
    # Plain Python hands a file sequences, and not NumPy arrays. So compiled code sees memoryviews,
    # which have no arithmetic and no methods either.
    memory: Any = np.zeros(arms).data
    counts: Any = np.zeros(arms, np.int64).data.toreadonly()
    sums = memory.toreadonly()
    turn = Turn(counts, sums, 0, 0, 0, memory)
    pull = Pull(0, 0, 0, counts, sums, 0, 0, np.zeros(arms), 0, 0.0)
    for machine, bandit in enumerate(bandits):
        if (own := bandit.custom_policy) and own.is_file and own.loaded.monotone:
            link(own.loaded.steps, index=(0.0, 0, 0.0))
        elif own and own.is_file:
            steps, policy = own.loaded.steps, _with_settings(machines, machine, own.loaded.params)
            link(steps, choose=(policy, turn), update=(policy, turn, 0, 0.0))
            row = machines[machine]
            row["chooser"], row["updates"] = steps.number, "update" in steps.checked
            row["memory"] = own.loaded.memory
    for stretch, bandit in dict(zip(machines["stretch"].tolist(), bandits, strict=True)).items():
        for place, (first, model) in enumerate(timeline(bandit.noises), stretch):
            if model.is_file:
                params = model.resolve(first, arms, rounds)[0]
                noise = _with_settings(world.stretches, place, params)
                link(
                    UserSteps.by_number[params.model],
                    forced_command=(noise,),
                    pulled_arm=(noise, pull),
                    reported=(noise, pull, 0.0),
                )


def _with_settings(table: Records, row: int, params: SimpleNamespace) -> Any:
    """Write the numbers in `params` into the row's field `settings`.

    Returns the row as a user's step sees it: as a record whose fields are those numbers.
    """
    numbers = {
        key: value
        for key, value in vars(params).items()
        if isinstance(value, int | float | np.number | np.bool_)
    }
    fields: Any = table.dtype.fields
    layout = {
        "names": list(numbers),
        "formats": [np.dtype(type(value)) for value in numbers.values()],
        "offsets": [fields["settings"][1] + 8 * place for place in range(len(numbers))],
        "itemsize": table.itemsize,
    }
    record = table.view(np.dtype(layout))[row]  # type: ignore[call-overload]
    for key, value in numbers.items():
        record[key] = value
    return record


class StateLostError(Exception):
    """A machine has restarted, and the state of its classes could not be handed back."""


class Callbacks:
    """The instances of users' classes for one machine in one run.

    The machine's row holds the addresses of functions that call them. So keep this object alive
    until the run ends.
    """

    def __init__(
        self,
        bandit: BanditSettings,
        create: Callable[[], UserObjects],
        row: Any,
        evidence: Evidence,
        machine: int,
    ) -> None:
        self._create, self._row = create, row
        self._record = evidence.record_counts[machine].tolist, evidence.record_sums[machine].tolist
        self._noises = list(enumerate(timeline(bandit.noises), int(row["stretch"])))
        self._boot()

    def restart(self, memory: Floats) -> None:
        """Go on with only the state that the agent would hand back.

        The machine's row of `RunState.memory` counts towards the state's size. A state that is
        lost stops a run only if the machine is asked to pull again, so plain Python must decide.
        """
        try:
            saved = self._objects.save(memory[: self._row["memory"]].tolist())
            self._boot()
            self._objects.restore(saved)
        except (RunError, MessageError) as error:
            raise StateLostError from error

    def _boot(self) -> None:
        self._objects = objects = self._create()
        counts, sums = self._record
        attacks = {at: objects.attacks[noise] for at, (_, noise) in self._noises if noise.is_class}
        ask_policy, ask_attack = objects.command, objects.pull

        def command(round: int, number: int) -> int:
            return ask_policy(counts(), sums(), round, number)

        def pull(stretch: int, command: int, round: int, number: int) -> int:
            return ask_attack(attacks[stretch], command, counts(), sums(), round, number)

        self._kept: dict[str, tuple[Callable[..., int], object]] = {
            "class_command": (command, objects.policy),
            "class_pull": (pull, attacks),
            "class_update": (objects.update, objects.learners),
        }
        for field, (function, needed) in self._kept.items():
            self._row[field] = id(function) if needed else 0
