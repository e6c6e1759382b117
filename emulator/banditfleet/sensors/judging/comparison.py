"""Each reading beside the median of the sound sensors, which changes as faults are found."""

import numpy as np

from banditfleet.sensors.judging.middle import Middle, chunks, middle_of, wrapped
from banditfleet.sensors.judging.scale import Scale
from banditfleet.sensors.reading.quantities import MIN_SENSORS
from banditfleet_core.arrays import Flags, Floats


class Comparison:
    """The *voters* of a step are the sensors that read in it and are in no faulty episode."""

    def __init__(self, values: Floats, middle: Middle, scale: Scale) -> None:
        """`values` is by sensor and step, and `middle` is that of all sensors."""
        self.values, self.scale = values, scale
        self.sensors, self.steps = values.shape
        self.middle = middle  # of the voters
        self.slack = scale.slack_at(middle.median)
        self.faulty: Flags = np.zeros(values.shape, bool)
        self._stale: Flags = np.zeros(self.steps, bool)

    def set_faulty(self, sensor: int, steps: slice, *, faulty: bool | Flags = True) -> None:
        """It takes effect on the median with the next `update`."""
        self._stale[steps] |= self.faulty[sensor, steps] != faulty
        self.faulty[sensor, steps] = faulty

    def update(self) -> list[slice]:
        """Finds the median anew where the voters have changed. Returns those `chunks`."""
        stale = [steps for steps in chunks(self.values) if self._stale[steps].any()]
        for steps in stale:
            middle = middle_of(self.values[:, steps], self.scale.period, self.faulty[:, steps])
            for whole, part in zip(self.middle, middle, strict=True):
                whole[steps] = part
            self.slack[steps] = self.scale.slack_at(middle.median)
        self._stale[:] = False
        return stale

    def offsets(self, sensors: int | slice, steps: slice = slice(None)) -> Floats:
        """The readings less the median, in their own unit."""
        offsets = self.values[sensors, steps] - self.middle.median[steps]
        return wrapped(offsets, self.scale.period)

    def deviations(self, sensors: int | slice, steps: slice = slice(None)) -> Floats:
        """The readings less the median, in slacks. So a wild hour weighs no more than another."""
        offsets = self.offsets(sensors, steps)
        if self.scale.tolerance:  # of two halves that disagree, neither is beyond the tolerance
            gap = self.middle.gap[steps]
            half_gap = np.where(gap > self.slack[steps], gap / 2, 0)
            offsets -= offsets.clip(-half_gap, half_gap)
        offsets /= self.slack[steps]
        return offsets

    def to_judge(self, sensors: int | slice, steps: slice = slice(None)) -> Floats:
        """The deviations, less those that are faulty already or that have too few peers."""
        deviations = self.deviations(sensors, steps)
        unfit = self.faulty[sensors, steps] | (self.middle.voters[steps] < MIN_SENSORS)
        np.copyto(deviations, np.nan, where=unfit)
        return deviations
