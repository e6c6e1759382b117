"""Judges a run by its record alone, one checker to an invariant. See docs/faults.md."""

from banditfleet.verification.folder import verify
from banditfleet.verification.history import History
from banditfleet.verification.judging import Verification, judge

__all__ = ["History", "Verification", "judge", "verify"]
