"""The one place that tells the tasks apart on the agent's side."""

from banditfleet.covert.summary import CovertSummary
from banditfleet.hosting.covert_task import CovertTask
from banditfleet.hosting.fleet_task import FleetTask
from banditfleet.record.folder import Record
from banditfleet.scenario import FleetPlan
from banditfleet.summary import Summary

AnySummary = Summary | CovertSummary


def open_task(record: Record) -> FleetTask | CovertTask:
    if isinstance(record.plan, FleetPlan):
        return FleetTask(record.plan, record.database)
    return CovertTask(record.plan, record.database)


def recorded_summary(record: Record) -> AnySummary:
    """A finished run's summary as it was stored, or else that of the rounds so far."""
    if (stored := record.database.get("summary")) is None:
        return open_task(record).summary("interrupted")
    kind = Summary if isinstance(record.plan, FleetPlan) else CovertSummary
    return kind.model_validate(stored)
