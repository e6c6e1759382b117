"""Covert best-arm identification. See docs/covert.md."""

from typing import TYPE_CHECKING

import lazy_loader

from banditfleet.tasks.protocol import PARTS, Task

if TYPE_CHECKING:  # mypy holds this folder to the protocol
    from banditfleet.tasks import covert
    from banditfleet.tasks.covert import display, hosting, invariants, planning, report, sweep

    __all__ = ["display", "hosting", "invariants", "planning", "report", "sweep"]
    _: Task = covert
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(__name__, PARTS)
