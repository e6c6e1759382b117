"""A fleet of devices that sleep, dawdle or die, on a clock that jumps."""

import math
import random
from dataclasses import dataclass
from typing import Any

from banditfleet.scenario.loading import load
from banditfleet_core.protocol.messages import SESSIONS, Hello, Reply, Request
from banditfleet_machines.device.sensor import SensorBandit
from banditfleet_machines.machine import Machine
from tests.support.chaos import Weather, World, decode_request
from tests.support.devices import ARMS, scenario


@dataclass
class Sensor:
    read_s: float = 0.0
    sleep_s: float | None = None  # it forgets everything, as in a deep sleep
    dies_at: float = math.inf
    read: Any = None  # takes an arm and the time
    ignores: Any = None  # takes a request


class Greenhouse(World):
    def __init__(self, path, sensors, weather=None, seed=0, **changes):
        self.sensors, self.wakes = list(sensors.values()), dict.fromkeys(sensors, 0)
        self.waits = []  # from a wake to its reading
        self._woke_at, self._free_at = {}, dict.fromkeys(range(len(sensors)), 0.0)
        self._replies = {}
        self._noise = random.Random(seed)
        super().__init__(load(scenario(sensors, **changes)), weather or Weather(), seed, path)

    def restart_agent(self):
        self.database.rollback()
        self._start_agent()

    def _boot(self, machine):
        sensor, id = self.sensors[machine], self.plan.machine_ids[machine]
        if self.now >= sensor.dies_at:
            return

        def read(arm, _):
            if sensor.read:
                return sensor.read(arm, self.now)
            return self._noise.gauss(ARMS[arm], 0.01)

        booted = Machine(SensorBandit(id, read, (0, 1)), self._luck.randrange(SESSIONS))
        self.machines[machine], self._woke_at[machine] = booted, self.now
        self.wakes[id] += 1
        self.send(self.at_agent, machine, booted.presence())

    def at_machine(self, machine, payload):
        sensor, booted = self.sensors[machine], self.machines[machine]
        if booted is None or self.now >= sensor.dies_at or self.now < self._free_at[machine]:
            return
        message = decode_request(payload)
        if isinstance(message, Request) and sensor.ignores and sensor.ignores(message):
            return
        if isinstance(message, Hello) and sensor.sleep_s and booted.run is None:
            self.later(message.wait_s, self._sleep, machine, booted)
        response = booted.receive(message)
        if isinstance(response, Reply) and response is not self._replies.get(machine):
            self._replies[machine] = response
            self._free_at[machine] = self.now + sensor.read_s
            self.later(sensor.read_s, self.send, self.at_agent, machine, response)
            if sensor.sleep_s:
                self.waits.append(self.now - self._woke_at[machine])
                self.later(sensor.read_s + self.weather.delay_s, self._sleep, machine, booted)
        elif response:
            self.send(self.at_agent, machine, response)

    def _sleep(self, machine, booted):
        if self.machines[machine] is booted:
            self.machines[machine], sleep_s = None, self.sensors[machine].sleep_s
            goodbye = booted.presence().model_copy(update={"sleep_s": sleep_s})
            self.send(self.at_agent, machine, goodbye)
            self.later(sleep_s, self._boot, machine)
