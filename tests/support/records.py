"""Run folders made by the real state machines and the real journal, with no network."""

import math

from banditfleet.hosting.fleet_task import FleetTask
from banditfleet.record.folder import claim
from banditfleet.scenario import load
from banditfleet_agent.conductor import Order
from banditfleet_machines.machine import Machine
from banditfleet_machines.player import BanditPlayer

AWKWARD_NAMES = ["<script>alert(1)</script>", "$x_1$", "[bold]:smile:", '"><img src=x>', "温度計 é"]


def recorded(folder, scenario, until=math.inf, silent=lambda id, round: False):
    """Play into `folder`. A device is played by a copy of the first emulated machine."""
    with claim(folder, load(scenario)) as record:
        plan = record.plan
        record.database.begin_recording()
        task = FleetTask(plan, record.database)
        conductor, dispatcher = task.conductor, task.conductor.dispatcher
        bandits = [machine.bandit for machine in plan.machines.values()]
        stand_in = next(filter(None, bandits))
        machines = [Machine(BanditPlayer.emulated(bandit or stand_in), 0) for bandit in bandits]
        conductor.obey(Order(until, started=set(plan.machine_ids)))
        now = 0.0
        while not (conductor.finished or conductor.holding):
            dispatcher.tick(now)
            wake_at = min(conductor.step(now), dispatcher.wake_at)
            outbox, dispatcher.outbox = dispatcher.outbox, []
            for number, message in outbox:
                heard = not silent(plan.machine_ids[number], task.round)
                if heard and (response := machines[number].receive(message)):
                    dispatcher.receive(number, response, now)
            now = now + 0.2 if outbox else max(now, wake_at)  # time must pass for a probe to go out
        record.database.write_health({peer.name: peer.health for peer in dispatcher.peers})
        record.write_summary(task.summary("interrupted"), final=conductor.finished)
    return folder
