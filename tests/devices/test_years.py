"""Real devices over MQTT, in the troubles that a fleet meets when it runs for long."""

import json
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from banditfleet import load as load_result
from banditfleet import verify
from banditfleet.display.report import write_report
from banditfleet.runtime.launch import Launch
from banditfleet.scenario.loading import load
from tests.support.brokers import Broker
from tests.support.commands import banditfleet, started, write
from tests.support.devices import board, pi, scenario, status_when

RELEASED = Path(__file__).with_name("release-0.3.0")  # its MicroPython file, as it was
IDS = "porch", "roof", "shed", "door", "attic"

# What it reads changes while there is a file called `changed` in its folder.
SENSOR = """
import random
def has(name):
    try:
        open(name).close()
    except OSError:
        return False
    return True
def read(arm):
    level = ({after} if has("changed") else {before})[arm]
    return level + {noise} * random.random()
"""


def sensor(before, after=None, noise=0.02):
    return SENSOR.format(before=before, after=after or before, noise=noise)


def start(stack, broker, folder, id, source, **options):
    """The attic is a board that was set up for the last release. The others use `serve`."""
    (folder := folder / id).mkdir(exist_ok=True)
    if id == "attic":
        return stack.enter_context(board(broker, id, folder, source, file_in=RELEASED, **options))
    return stack.enter_context(pi(broker, id, folder, source, **options))


@pytest.mark.device
async def test_an_aged_fleet_leaves_a_dying_arm(tmp_path):
    plan = load(scenario(IDS, h=3, rounds=34_000, arms=["south", "east", "north"]))
    with ExitStack() as stack:
        broker = stack.enter_context(Broker())
        for id in IDS:
            start(stack, broker, tmp_path, id, sensor([0.9, 0.6, 0.3], [0.1, 0.6, 0.3]))
        async with Launch(plan, broker=broker.url, out=tmp_path / "run") as launch:
            await launch.advance(30_000)
            for id in IDS:
                (tmp_path / id / "changed").touch()
            await launch.advance(33_000)
    result = load_result(tmp_path / "run")
    assert {event.machine for event in result.events if event.kind == "switched"} == {*IDS}
    assert (result.summary.best_arm, result.summary.excluded) == ("east", [])
    assert (result.columns["arm"][result.columns["round"] > 32_500] == 1).mean() > 0.8
    assert (verification := verify(tmp_path / "run")), verification


@pytest.mark.device
@pytest.mark.mosquitto
async def test_five_sleepers_lose_the_one_that_is_stuck(tmp_path):
    plan = load(scenario(IDS, h=3, rounds=10**5, arms=1, round_s=0.06))
    with ExitStack() as stack:
        broker = stack.enter_context(Broker("mosquitto", IDS))
        for id in IDS:
            source = sensor([0.0], noise=0) if id == "porch" else sensor([0.8])
            start(stack, broker, tmp_path, id, source, sleep_s=0.09)
        async with Launch(plan, broker=broker.url, out=tmp_path / "run") as launch:
            for rounds in range(64, 2_000, 64):
                await launch.advance(rounds)
                if load_result(tmp_path / "run").summary.excluded:
                    break
    assert load_result(tmp_path / "run").summary.excluded == ["porch"]
    assert (verification := verify(tmp_path / "run")), verification


@contextmanager
def thermometers(folder, sources, listed=IDS[:4], **keys):
    """A fleet with no end, in °C. Yields its broker, its devices and the command `status`."""
    keys = {"h": 3, "arms": 1, "round_s": 0.02, "unit": "°C", "reward_range": [0, 40]} | keys
    fleet = scenario(listed, exclusion={"check_every": 16}, **keys)
    del fleet["rounds"]
    with ExitStack() as stack:
        broker = stack.enter_context(Broker())
        devices = {
            id: start(stack, broker, folder, id, source, reward_range=(0, 40))
            for id, source in sources.items()
        }
        arguments = "run", write(folder, fleet), "--broker", broker.url, "--out=run"
        stack.enter_context(started(*arguments, cwd=folder))

        def status(*options):
            return banditfleet("status", "--broker", broker.url, *options, cwd=folder)

        yield broker, devices, status


def row(status, id):
    return next(each for each in status.machines if each.id == id)


def all_is_well(status):
    return status.all_is_well


def test_a_verdict_the_status_and_the_report_speak_of_degrees_and_times(tmp_path):
    sources = dict.fromkeys(IDS[:4], sensor([21.0])) | {"porch": sensor([21.0], [27.1])}
    with thermometers(tmp_path, sources) as (broker, devices, status):
        well = status_when(broker, lambda found: found.all_is_well and found.round > 64)
        assert (well.recent_reading, well.unit) == (pytest.approx(21, abs=0.05), "°C")
        passed = status("--check")
        assert passed.returncode == 0
        assert "with a recent reading of 21.01 °C." in passed.stdout
        (tmp_path / "porch/changed").touch()
        reason = row(status_when(broker, lambda s: s.counts["excluded"]), "porch").reason
        said = r"porch has read [56]\.\d °C above all 3 others since \d+ \w+ \d\d:\d\d \S+"
        assert re.fullmatch(said, reason)
        devices["porch"].wait_for(f"Excluded from the fleet: {reason}")
        failed = status("--check")
        assert (failed.returncode, status().returncode) == (1, 0)
        assert failed.stdout.endswith("The check failed: 1 excluded.\n")
    page = write_report(tmp_path / "run").read_text()
    for text in f"<p>{reason}.</p>", "mean reading, °C", "21.01 °C", "<time>":
        assert text in page


def test_the_status_shows_a_dispute_that_the_dead_block(tmp_path):
    sources = dict.fromkeys(IDS[:4], sensor([21.0])) | {"porch": sensor([40.0], noise=0)}
    listed = *IDS[:4], "dead-1", "dead-2", "dead-3"
    with thermometers(tmp_path, sources, listed, start_timeout_s=8) as (broker, _, status):
        found = status_when(broker, lambda s: "has read" in (row(s, "porch").reason or ""))
        assert row(found, "porch").reason == (
            "porch has read 19 °C above 3 of the 6 others from the start; it cannot be judged, "
            "since too few peers answer for a verdict (it has 3 of the 4 peers needed)"
        )
        assert found.recent_reading == pytest.approx(21, abs=0.05)
        checked = status("--check", "--json")
        assert (checked.returncode, json.loads(checked.stdout)["unjudged"]) == (1, 4)


def test_a_device_whose_every_read_fails_is_failing_until_one_succeeds(tmp_path):
    sources = dict.fromkeys(IDS[:4], sensor([21.0])) | {"porch": sensor([], [21.0])}
    with thermometers(tmp_path, sources) as (broker, _, status):
        first = row(status_when(broker, lambda s: s.counts["failing"]), "porch")
        assert first.reason.startswith(
            "its last 5 reads have all failed: read(0) raised IndexError"
        )

        def has_sat_out_and_come_back(found):
            assert (row(found, "porch").status, row(found, "porch").since) == (
                "failing",
                first.since,
            )
            return "back" in [event.kind for event in load_result(tmp_path / "run").events]

        status_when(broker, has_sat_out_and_come_back)
        assert status("--check").stdout.splitlines()[-1].startswith("The check failed: 1 failing")
        (tmp_path / "porch/changed").touch()
        status_when(broker, all_is_well)


def test_a_device_whose_every_reading_is_clamped_is_not_called_judged(tmp_path):
    sources = dict.fromkeys(IDS[:4], sensor([85.0], [21.0]))
    with thermometers(tmp_path, sources) as (broker, _, _):
        found = status_when(broker, lambda s: all(m.unjudged == "out-of-range" for m in s.machines))
        assert (found.unjudged, found.recent_reading) == (4, None)
        for id in sources:
            (tmp_path / id / "changed").touch()
        status_when(broker, all_is_well)


def test_two_devices_with_one_id_show_in_the_status(tmp_path):
    (tmp_path / "thief").mkdir()
    with thermometers(tmp_path, dict.fromkeys(IDS[:4], sensor([21.0]))) as (broker, _, status):
        status_when(broker, all_is_well)
        with pi(broker, "porch", tmp_path / "thief", sensor([21.0]), reward_range=(0, 40)):
            porch = row(status_when(broker, lambda found: found.unjudged), "porch")
            assert (porch.unjudged, porch.reason) == (
                "duplicate-id",
                "two devices answer to one id",
            )
            assert status("--check").returncode == 1
