"""Scenario files, checked and resolved into plans. See docs/scenarios.md."""
