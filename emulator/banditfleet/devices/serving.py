"""A whole sensor in one call, for any board that runs Linux."""

import asyncio
import inspect
import logging
import math
import signal
import threading
from contextlib import closing, suppress

from banditfleet.devices.naming import checked_name
from banditfleet.endpoints import endpoint
from banditfleet.hosting.logs import log_to
from banditfleet_core.errors import InputError
from banditfleet_core.topics import DEFAULT_FLEET, machine_user
from banditfleet_machines.player import BanditPlayer
from banditfleet_machines.reader import Read, Reader
from banditfleet_machines.sensor import SensorBandit
from banditfleet_machines.service import MachineService


def serve(
    read: Read,
    *,
    id: str,
    broker: str,
    fleet: str = DEFAULT_FLEET,
    reward_range: tuple[float, float] = (0, 1),
) -> None:
    """Be the machine `id` in run after run, until Ctrl-C or SIGTERM, and then return.

    `read(arm)`, plain or async, takes one reading of the arm with that number, counted from 0.
    `reward_range` is mapped onto [0, 1]. A read that raises, hangs or leaves that range is a missed
    pull. The password comes from BANDITFLEET_PASSWORD_FILE or BANDITFLEET_PASSWORD.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError("An event loop is running here. Write: await banditfleet.serve_async(...)")

    async def main() -> None:
        serving = asyncio.create_task(
            serve_async(read, id=id, broker=broker, fleet=fleet, reward_range=reward_range)
        )
        if threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        await serving

    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        asyncio.run(main())


async def serve_async(
    read: Read,
    *,
    id: str,
    broker: str,
    fleet: str = DEFAULT_FLEET,
    reward_range: tuple[float, float] = (0, 1),
) -> None:
    """`serve`, until it is cancelled. An async `read` runs on the caller's event loop."""
    id, fleet = checked_name("id", id), checked_name("fleet", fleet)
    _check_read(read)
    reward_range = _as_floats(reward_range)
    way_in = endpoint(broker, machine_user(id))
    if not logging.getLogger("banditfleet").hasHandlers():
        log_to(logging.StreamHandler())
    with closing(Reader(read)) as reader:
        player = BanditPlayer(SensorBandit(id, reader, reward_range))
        service = MachineService(id, player, way_in, fleet, blocking=True)
        service.log.info('Waiting for a run of the fleet "%s" at %s.', fleet, way_in.url)
        try:
            await service.run(forever=True)
        finally:
            service.log.info("Stopped.")


def _check_read(read: Read) -> None:
    try:
        with suppress(ValueError):  # a function written in C may have no signature
            inspect.signature(read).bind(0)
    except TypeError:
        raise InputError(
            f"read: {read!r:.80} cannot be called with an arm. Give a function such as "
            "`def read(arm): ...`, by its name alone."
        ) from None


def _as_floats(reward_range: tuple[float, float]) -> tuple[float, float]:
    """The ends may be of the sensor's own type, such as a `Decimal` or NumPy's `int8`."""
    with suppress(TypeError, ValueError, OverflowError):
        lo, hi = reward_range
        if 0 < float(hi) - float(lo) < math.inf:
            return float(lo), float(hi)
    raise InputError(
        f"reward_range: {reward_range!r:.80} is not (lo, hi) with finite lo < hi. "
        "If a lower reading is better, return it negated."
    )
