"""The run folder, and the database in it. See docs/reference/runs.md."""
