"""Comparing two machines on the same command at the same time. See docs/rules.md."""
