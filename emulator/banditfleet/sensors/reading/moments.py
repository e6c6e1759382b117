"""A log's times are whole nanoseconds since 1970. This gives them back as the file has them."""

from datetime import UTC, datetime, timedelta, tzinfo

SECOND = 10**9
DAY = 86_400 * SECOND


def moment(ns: int, zone: tzinfo | None) -> datetime:
    plain = datetime(1970, 1, 1) + timedelta(microseconds=int(ns) // 1000)
    return plain.replace(tzinfo=UTC).astimezone(zone) if zone else plain
