"""Ordinary sensors: reading their logs, and judging which of them are bad."""
