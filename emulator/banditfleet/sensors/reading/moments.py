"""A log's time as a `datetime`. It needs no pandas, so an emulated machine can use it."""

from datetime import UTC, datetime, timedelta, tzinfo


def moment(ns: int, zone: tzinfo | None) -> datetime:
    """The time as a file in this zone would give it."""
    plain = datetime(1970, 1, 1) + timedelta(microseconds=int(ns) // 1000)
    return plain.replace(tzinfo=UTC).astimezone(zone) if zone else plain
