"""Plays random schedules of faults, and shrinks the first that fails. See docs/chaos.md."""
