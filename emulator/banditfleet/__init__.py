"""A sensor-network emulator: bandit machines, an agent that excludes faulty ones, real MQTT.

Each name is imported on first use, so that a sensor or a `--help` loads only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from banditfleet import covert as covert
    from banditfleet.api import run as run
    from banditfleet.api import run_async as run_async
    from banditfleet.devices.serving import serve as serve
    from banditfleet.devices.serving import serve_async as serve_async
    from banditfleet.report import write_report as write_report
    from banditfleet.result import Result as Result
    from banditfleet.result import load as load
    from banditfleet.summary import Summary as Summary
    from banditfleet.sweep import Sweep as Sweep
    from banditfleet.sweep import read_sweep as read_sweep
    from banditfleet.sweep import simulate as simulate
    from banditfleet.testing import Fleet as Fleet
    from banditfleet.testing import StartFleet as StartFleet
    from banditfleet.verification import Verification as Verification
    from banditfleet.verification import verify as verify
    from banditfleet_core.errors import BanditfleetError as BanditfleetError
    from banditfleet_core.errors import InputError as InputError
    from banditfleet_core.errors import RunError as RunError
    from banditfleet_machines.custom import History as History

_HOMES = {
    "BanditfleetError": "banditfleet_core.errors",
    "Fleet": "banditfleet.testing",
    "History": "banditfleet_machines.custom",
    "InputError": "banditfleet_core.errors",
    "Result": "banditfleet.result",
    "RunError": "banditfleet_core.errors",
    "StartFleet": "banditfleet.testing",
    "Summary": "banditfleet.summary",
    "Sweep": "banditfleet.sweep",
    "Verification": "banditfleet.verification",
    "load": "banditfleet.result",
    "read_sweep": "banditfleet.sweep",
    "run": "banditfleet.api",
    "run_async": "banditfleet.api",
    "serve": "banditfleet.devices.serving",
    "serve_async": "banditfleet.devices.serving",
    "simulate": "banditfleet.sweep",
    "verify": "banditfleet.verification",
    "write_report": "banditfleet.report",
}


def __getattr__(name: str) -> Any:
    if name == "covert":
        return import_module("banditfleet.covert")
    if name not in _HOMES:
        raise AttributeError(f"module 'banditfleet' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(["covert", *_HOMES])
