"""The one place that tells the tasks apart on the agent's side."""

from banditfleet.hosting.fleet_task import FleetTask
from banditfleet.record.folder import Record
from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary

AnySummary = Summary


def open_task(record: Record) -> FleetTask:
    assert isinstance(record.plan, FleetPlan)
    return FleetTask(record.plan, record.database)


def recorded_summary(record: Record) -> AnySummary:
    """A finished run's summary as it was stored, or else that of the rounds so far."""
    if (stored := record.database.get("summary")) is None:
        return open_task(record).summary("interrupted")
    return Summary.model_validate(stored)
