"""What the pytest plugin hands a test. See docs/testing.md."""

from banditfleet.testing.fleet import Fleet
from banditfleet.testing.starting import StartFleet

__all__ = ["Fleet", "StartFleet"]
