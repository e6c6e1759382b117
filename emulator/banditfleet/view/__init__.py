"""What `run` and `agent` show. See docs/reports.md."""

from banditfleet.view.view import View

__all__ = ["View"]
