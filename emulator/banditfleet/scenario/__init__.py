"""Scenario files, checked and resolved into plans. See docs/reference/scenarios.md."""
