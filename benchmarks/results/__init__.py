"""Regenerates docs/results.md. Each module's `section(folder, quick)` gives one part of it."""
