from types import SimpleNamespace

from banditfleet.sensors.watching import intake
from banditfleet.sensors.watching.payloads import Payloads


def new_intake(said):
    return intake.Intake(Payloads(["s/+"], [], {}), [], {}, said.__setitem__)


def test_a_name_is_tidied_and_one_that_cannot_be_used_is_left_out_with_a_notice():
    said = {}
    topics = "s/ Ku\u0308che", "s/a\x1b[2J", f"s/{'x' * 101}"
    assert new_intake(said).readings((topic, b"1") for topic in topics) == [("Küche", 1)]
    assert [*said] == ["a bad name"]


def test_readings_past_the_rate_are_dropped_until_the_next_minute(monkeypatch):
    said, now_s = {}, 600
    monkeypatch.setattr(intake, "MAX_READINGS_A_MINUTE", 4)
    monkeypatch.setattr(intake, "time", SimpleNamespace(monotonic=lambda: now_s))
    taking, two = new_intake(said), [("s/a", b"1"), ("s/b", b"2")]
    assert [len(taking.readings(two)) for _ in range(3)] == [2, 2, 0]
    assert [*said] == ["too many readings"]
    now_s += 60
    assert len(taking.readings(two)) == 2
