"""`serve`: a real sensor as a machine, on any board that runs Linux. See docs/guides/devices.md."""

import asyncio
import inspect
import logging
import math
import os
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

from banditfleet_core.errors import InputError
from banditfleet_core.files import expanded
from banditfleet_core.mqtt.endpoint import DeviceFile, device_from_environment, endpoint
from banditfleet_core.names import checked_name
from banditfleet_core.protocol import MAX_SLEEP_S
from banditfleet_core.protocol.topics import DEFAULT_FLEET, machine_user
from banditfleet_core.service_log import log_to
from banditfleet_machines.device.sensor import (
    Read,
    ReadWorker,
    SensorBandit,
    SensorReader,
    on_main_thread,
)
from banditfleet_machines.service import MachineService, SleepingService


def serve(
    read: Read,
    *,
    id: str | None = None,
    broker: str | None = None,
    fleet: str | None = None,
    device_file: str | os.PathLike[str] | None = None,
    reward_range: tuple[float, float] = (0, 1),
    sleep_s: float | None = None,
) -> None:
    """Take part as the machine `id` in one run after another. Returns at Ctrl-C or SIGTERM.

    `read(arm)`, plain or async, takes one reading of the arm with that number, counted from 0.
    `reward_range` is mapped onto [0, 1], and a reading outside it is clamped and counted. A read
    that raises, hangs or gives no finite number has failed. It is called on the caller's thread.
    With `sleep_s`, the device disconnects for that many seconds after each reply, and says so.

    `device_file`, from `banditfleet enroll`, has the id, the fleet, the broker, its certificate and
    the password. Without one they come from BANDITFLEET_ID, _FLEET, _BROKER, _CA_FILE and _PASSWORD
    or _PASSWORD_FILE, as `run` sets them for a `command`.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise InputError("An event loop is running here. Write: await banditfleet.serve_async(...)")

    main_worker = None if inspect.iscoroutinefunction(read) else ReadWorker(read)
    serving = _serve(read, id, broker, fleet, device_file, reward_range, sleep_s, main_worker)
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        if main_worker:
            _serve_on_two_threads(main_worker, serving)
        else:
            asyncio.run(_until_sigterm(serving))


async def _until_sigterm(serving: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(serving)
    if on_main_thread():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task


def _serve_on_two_threads(main_worker: ReadWorker, serving: Coroutine[Any, Any, None]) -> None:
    """MQTT gets a new thread. `read` stays on this one, since its objects may be tied to it."""

    def connect() -> None:
        with runner:
            loop.run_until_complete(task)

    def stop() -> None:
        with suppress(RuntimeError):  # the loop has closed already
            loop.call_soon_threadsafe(task.cancel)

    def interrupt(*_: object) -> None:
        stop()  # in case a bare `except` in `read` swallows the interrupt
        raise KeyboardInterrupt

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    task = loop.create_task(serving)
    task.add_done_callback(lambda _: main_worker.stop())
    with ThreadPoolExecutor(1, "banditfleet-mqtt") as thread, ExitStack() as cleanup:
        cleanup.callback(stop)
        if on_main_thread():
            numbers = [signal.SIGTERM]
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                numbers.append(signal.SIGINT)
            for number in numbers:
                cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        connected = thread.submit(connect)
        main_worker.run()
        connected.result()


async def serve_async(
    read: Read,
    *,
    id: str | None = None,
    broker: str | None = None,
    fleet: str | None = None,
    device_file: str | os.PathLike[str] | None = None,
    reward_range: tuple[float, float] = (0, 1),
    sleep_s: float | None = None,
) -> None:
    """Like `serve`, until it is cancelled. An async `read` runs on the caller's event loop."""
    await _serve(read, id, broker, fleet, device_file, reward_range, sleep_s, None)


async def _serve(
    read: Read,
    id: str | None,
    broker: str | None,
    fleet: str | None,
    device_file: str | os.PathLike[str] | None,
    reward_range: tuple[float, float],
    sleep_s: float | None,
    main_worker: ReadWorker | None,
) -> None:
    device = DeviceFile.read(expanded(device_file)) if device_file else device_from_environment()
    if device:
        id, broker, fleet = id or device.id, broker or device.url, fleet or device.fleet
    id = checked_name("id", _or_environment("id", id))
    fleet = checked_name("fleet", _or_environment("fleet", fleet, DEFAULT_FLEET))
    broker = _or_environment("broker", broker)
    _check_read(read)
    reward_range = _as_floats(reward_range)
    sleep_s = None if sleep_s is None else _checked_sleep(sleep_s)
    broker_endpoint = endpoint(broker, machine_user(id), device=device)
    if not logging.getLogger("banditfleet").hasHandlers():
        log_to(logging.StreamHandler())
    with closing(SensorReader(read, main_worker)) as reader:
        player = SensorBandit(id, reader, reward_range)
        service = (
            SleepingService(id, player, broker_endpoint, fleet, sleep_s)
            if sleep_s
            else MachineService(id, player, broker_endpoint, fleet, blocking=True)
        )
        service.log.info('Waiting for a run of the fleet "%s" at %s.', fleet, broker_endpoint.url)
        try:
            await service.run(forever=True)
        finally:
            service.log.info("Stopped.")


def _or_environment(name: str, given: str | None, default: str | None = None) -> str:
    variable = f"BANDITFLEET_{name.upper()}"
    if given is None and (given := os.environ.get(variable) or default) is None:
        raise InputError(f"{name} is missing. Give it to serve, or set {variable}.")
    return given


def _check_read(read: Read) -> None:
    try:
        with suppress(ValueError):  # a function written in C may have no signature
            inspect.signature(read).bind(0)
    except TypeError:
        raise InputError(
            f"read: {read!r:.80} cannot be called with an arm. Give a function such as "
            "`def read(arm): ...`, by its name alone."
        ) from None


def _checked_sleep(sleep_s: float) -> float:
    with suppress(TypeError):
        if 0 < sleep_s <= MAX_SLEEP_S:
            return float(sleep_s)
    raise InputError(
        f"sleep_s: {sleep_s!r:.80} is not a number of seconds above 0 and up to {MAX_SLEEP_S:,}, "
        "which is a week. Leave it out to stay awake."
    )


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
