"""Regenerates docs/results.md, and the end of docs/drift.md.

Each module's `section(folder, quick)` gives one part of the results page.
"""
