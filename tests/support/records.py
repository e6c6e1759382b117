"""Run folders made by the real state machines and the real journal, with no network."""

import math
import sqlite3
from contextlib import closing
from dataclasses import replace

from banditfleet.record.folder import claim
from banditfleet.record.tables import LOGS, MAPS, Seal
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet_agent.coordinator import RunUntil
from banditfleet_machines.emulated import BanditSettings, EmulatedBandit
from banditfleet_machines.machine import Machine
from banditfleet_machines.noise import Noise
from banditfleet_machines.rewards import Bernoulli

AWKWARD_NAMES = ["<script>alert(1)</script>", "$x_1$", "[bold]:smile:", '"><img src=x>', "温度計 é"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def forge(folder, statement, *values):
    """Run SQL on a record and make its checksums fit, as if the agent had written it so."""
    with closing(sqlite3.connect(folder / "run.db")) as database, database:
        result = database.execute(statement, values).fetchall()
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if "seal" in tables and database.total_changes:
            seal = Seal()
            for table in *LOGS, *MAPS:
                for *row, _ in database.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall():
                    new = seal.append(table, row) if table in LOGS else seal.replace(table, (), row)
                    database.execute(f"REPLACE INTO {table} VALUES (?{', ?' * len(row)})", new)
            database.execute("UPDATE seal SET value = ?, checksum = ?", seal.to_row())
    return result


def _two_arms():
    return BanditSettings(Bernoulli([1], [[0.9, 0.4]]))


def recorded(folder, scenario, until=math.inf, silent=lambda id, round: False, noises=()):
    """Play into `folder`. A device is a copy of the first emulated machine, with its `noises`."""
    with claim(folder, load(scenario)) as record:
        plan = record.plan
        record.database.begin_recording()
        task = FleetRun(plan, record.database)
        coordinator, dispatcher = task.coordinator, task.coordinator.dispatcher
        bandits = [machine.bandit for machine in plan.machines.values()]
        stand_in = next(filter(None, bandits), None) or _two_arms()
        for id, noise in dict(noises).items():
            noisy = replace(stand_in, noises=((0, Noise(**noise)),))
            bandits[plan.machine_ids.index(id)] = noisy
        machines = [Machine(EmulatedBandit(bandit or stand_in), 0) for bandit in bandits]
        coordinator.run_until(RunUntil(until, started=set(plan.machine_ids)))
        now = 0.0
        while not (coordinator.finished or coordinator.holding):
            dispatcher.tick(now)
            wake_at = min(coordinator.step(now), dispatcher.wake_at)
            outbox, dispatcher.outbox = dispatcher.outbox, []
            for number, message in outbox:
                heard = not silent(plan.machine_ids[number], task.round)
                if heard and (response := machines[number].receive(message)):
                    dispatcher.receive(number, response, now)
            now = now + 0.2 if outbox else max(now, wake_at)  # time must pass for a probe to go out
        record.database.write_health(
            {contact.name: contact.health for contact in dispatcher.contacts}
        )
        record.write_summary(task.summary("interrupted"), final=coordinator.finished)
    return folder
