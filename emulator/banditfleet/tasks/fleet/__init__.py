"""The fleet task: bandit machines, and an agent that excludes the faulty ones."""

from typing import TYPE_CHECKING

import lazy_loader

from banditfleet.tasks.protocol import PARTS, Task

if TYPE_CHECKING:  # mypy holds this folder to the protocol
    from banditfleet.tasks import fleet
    from banditfleet.tasks.fleet import display, hosting, invariants, planning, report, sweep

    __all__ = ["display", "hosting", "invariants", "planning", "report", "sweep"]
    _: Task = fleet
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, PARTS)
