"""Regenerates docs/internals/results.md, and the end of docs/guides/drift.md.

Each module's `section(folder, quick)` gives one part of the results page.
"""
