"""A run with no end, and one that resumes with another scenario."""

import csv
import math
from collections import Counter

import numpy as np
import pytest

import banditfleet
from banditfleet.display.report import write_report
from banditfleet.record import folder as folders
from banditfleet.record.database import Database
from banditfleet.record.export import export
from banditfleet.record.tables import START
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet import resuming
from banditfleet.tasks.fleet.hosting import FleetRun
from banditfleet.tasks.fleet.views import report
from banditfleet_agent.comparison.state import panel_quorum
from banditfleet_agent.coordinator import RunUntil, hello
from banditfleet_agent.events import SecondChance
from banditfleet_core.errors import InputError
from banditfleet_core.protocol import MAX_ROUNDS
from tests.support.commands import eventful, small
from tests.support.records import forge, recorded

STUCK = {"kind": "stuck-reward", "value": 0.0}


@pytest.fixture(autouse=True, params=[700])
def frequent_snapshots(monkeypatch, request):
    monkeypatch.setattr(resuming, "WORK_BETWEEN_SNAPSHOTS", request.param)
    monkeypatch.setattr(resuming, "_BYTES_FOR_A_PULL", 10**9)


def greenhouse(*devices, **keys):
    """It has a pace, since that spares the test the compiled check."""
    machines = [{"id": id, "device": True} for id in devices] + [{"id": "good", "count": 2}]
    fleet = {"h": 2, "seed": 5, "arms": [0.9, 0.4], "round_s": 0.001, "batch": 16}
    return fleet | {"machines": machines, "exclusion": {"check_every": 16}} | keys


def sound(folder):
    assert (verification := banditfleet.verify(folder)), verification
    return banditfleet.load(folder)


def test_a_fleet_with_a_device_needs_no_rounds(tmp_path):
    plan = load(greenhouse("porch"))
    assert hello(plan.agent, "run", "porch").rounds == MAX_ROUNDS < 2**30
    assert plan.agent.policy.exploration == pytest.approx(6.25 * math.log(1e9))
    result = sound(recorded(tmp_path / "run", greenhouse("porch"), until=100))
    assert result.plan.is_endless
    assert result.passed  # being stopped is its normal end
    assert result.answer[0] == "The run stands at round 100, with nobody excluded."


@pytest.mark.parametrize(
    ("scenario", "complaint"),
    [
        (greenhouse(), "rounds: is missing; add it"),
        (greenhouse("a", exclusion={"rules": "paper"}), "which Algorithm 2 needs"),
        (greenhouse("a", policy={"alpha": 0.5}), "alpha above 0"),
        (greenhouse("a", expect={"max_missed": 0}), "judged at the end"),
    ],
)
def test_what_needs_an_end_is_refused_without_one(scenario, complaint):
    with pytest.raises(InputError, match=complaint):
        load(scenario)


def test_a_run_with_no_end_resumes_and_closes_without_reading_its_old_events(tmp_path, monkeypatch):
    def log(database, table, after=START):
        for row in whole_log(database, table, after):
            rows_read[table] += 1
            yield row

    folder = recorded(tmp_path / "run", greenhouse("a", "b"), 16)
    with folders.claim(folder, load(greenhouse("a", "b"))) as record:
        record.database.write_events([SecondChance(16, "a", "", None)] * 1_000)
        record.database.commit()
    before = banditfleet.load(recorded(folder, greenhouse("a", "b"), 400))
    rows_read, whole_log = Counter(), Database.log
    monkeypatch.setattr(Database, "log", log)
    monkeypatch.setattr(folders, "_CHECKED_WHOLE_BYTES", 0)  # as for a record that is months old
    recorded(folder, greenhouse("a", "c"), 416)
    assert "The agent gave second chances to a." in before.answer
    assert before.passed
    assert 0 < rows_read["events"] < 100


def test_other_timing_changes_nothing_but_the_record_of_it(tmp_path):
    calm = banditfleet.load(recorded(tmp_path / "calm", eventful()))
    folder = recorded(tmp_path / "run", eventful(), until=101)
    recorded(folder, eventful(deadline_s=3, batch=7), until=407)
    result = sound(recorded(folder, eventful(deadline_s=3, batch=7, read_s=2)))
    assert result.summary == calm.summary
    assert [event for event in result.events if event.kind != "changed"] == calm.events
    last = [event for event in result.events if event.kind == "changed"][-1]
    assert (last.round, last.text) == (407, "The scenario changes: read_s from 1.0 to 2.0.")


@pytest.mark.parametrize("stop", [0, 333, 600])
def test_more_rounds_go_on_from_the_evidence_and_convict_nobody_for_the_new_index(stop, tmp_path):
    folder = recorded(tmp_path / "run", small(rounds=600), until=stop)
    before = banditfleet.load(folder).summary
    with folders.read(folder) as record:
        run = record.database.get("run")
    recorded(folder, small(rounds=10**8, round_s=0.001), until=1_200)
    summary = sound(folder).summary
    assert (summary.rounds, summary.missed, summary.excluded) == (1_200, 0, ["evil"])
    assert before.machines["evil"].excluded_at in (None, summary.machines["evil"].excluded_at)
    with folders.read(folder) as record:
        assert record.database.get("run") != run  # or a device would keep the old last round
    assert load(folder / "scenario.toml").agent.rounds == 10**8


@pytest.mark.parametrize("frequent_snapshots", [700, 10**9], indirect=True)
def test_every_reader_follows_devices_that_come_and_go(tmp_path):
    folder = recorded(tmp_path / "run", greenhouse("a", "b", "c"), 1_003, noises={"b": STUCK})
    first = sound(folder).summary
    assert first.excluded == ["b"]
    recorded(folder, greenhouse("new", "c", "b", "late", h=3), 2_001, noises={"late": STUCK})
    second = sound(folder).summary
    assert second.machines["a"] == first.machines["a"].model_copy(update={"status": "removed"})
    assert second.machines["b"] == first.machines["b"]
    assert second.excluded == ["b", "late"]
    recorded(folder, greenhouse("a", "c", "new", h=3, rounds=2_200))
    result = sound(folder)
    summary = result.summary
    assert (summary.outcome, summary.pulls, summary.missed) == ("completed", 2_006 + 3_591, 0)
    assert {id: each.status for id, each in summary.machines.items()} == dict.fromkeys(
        ["a", "c", "new", "good-1", "good-2"], "active"
    ) | {"b": "removed", "late": "removed"}
    assert summary.machines["b"].rule == first.machines["b"].rule
    assert result.passed

    pulls = {id: machine.pulls for id, machine in summary.machines.items()}
    names, rounds = np.array(result.machines)[result.columns["machine"]], result.columns["round"]
    assert Counter(names.tolist()) == pulls
    assert not np.isin(rounds[names == "a"], range(1_004, 2_002)).any()
    with folders.read(folder) as record:
        export(record, tmp_path / "pulls.csv")
        lanes = {row.machine: row.stretches for row in report.page(record)["timeline"]}
    with (tmp_path / "pulls.csv").open() as file:
        assert Counter(row["machine"] for row in csv.DictReader(file)) == pulls
    assert lanes["a"] == [("active", 0, 1_003), ("active", 2_001, 2_200)]
    assert (lanes["late"][0].after, lanes["late"][-1].last) == (1_003, 2_001)
    assert "new, late added; a removed; h from 2 to 3" in write_report(folder).read_text()


def test_a_new_device_takes_the_place_of_a_suspect(tmp_path):
    folder = recorded(tmp_path / "run", greenhouse("a", h=3), 600, noises={"a": STUCK})
    assert sound(folder).summary.machines["a"].status == "suspect"
    recorded(folder, greenhouse("a", "spare", h=3), 640, noises={"a": STUCK})
    assert sound(folder).summary.machines["a"].excluded_at == 608


def test_no_change_loses_evidence_or_adds_to_the_chance_of_a_wrong_verdict(tmp_path):
    def state():
        with folders.read(folder) as record:
            return FleetRun(record.plan, record.database).coordinator.agent.rules.state

    def left_to_pay(state):
        """For each kind of score, the deposits to come over all pairs, as a share of Θ."""
        pairs = ~np.eye(len(state.peers), dtype=bool)[:, None]
        return (pairs / np.log(state.scores["u"] + np.e)).sum(axis=(0, 2)) / state.bets.threshold

    folder = recorded(tmp_path / "run", greenhouse("a", "b"), 500)
    before = state()
    for devices in "abcde", "ab", "abxyz", "ab", "abuvwx":
        recorded(folder, greenhouse(*devices), 500)
        after = state()
        assert (left_to_pay(after) <= left_to_pay(before)).all()
        shares = [each.scores["w"][:2, :, :2] / each.bets.threshold for each in (before, after)]
        assert shares[0].any()
        np.testing.assert_allclose(*shares, rtol=1e-5, atol=1e-40)
    assert after.bets.threshold == 8 * 7 / 0.01
    sound(recorded(folder, greenhouse(*"abuvwx"), 700))


def test_a_panel_stays_while_devices_are_added_and_is_drawn_again_after_a_removal(tmp_path):
    def play(ids, until):
        scenario = greenhouse(*ids, h=33, exclusion={"check_every": 16, "honest": 50})
        with folders.read(recorded(folder, scenario, until)) as record:
            agent = FleetRun(record.plan, record.database).coordinator.agent
        state = agent.rules.state
        return state, [agent.settings.machines[peer] for peer in state.peers]

    def left_to_pay(state):
        """Over the scores that can convict for a difference on the same command."""
        sides = 2 if state.terms.panel_quorum else 1
        return sides * (1 / np.log(state.scores["u"][:, 0] + np.e)).sum() / state.bets.threshold

    folder, ids = tmp_path / "run", [f"d{number}" for number in range(70)]
    small, _ = play(ids[:62], 16)
    crossed, _ = play(ids[:66], 16)
    assert left_to_pay(crossed) <= left_to_pay(small) / 2 * 1.001
    first, panel = play(ids[:66], 32)
    grown, same_panel = play([*ids[66:], *ids[:66]], 32)
    assert (same_panel, grown.terms.panel_quorum) == (panel, first.terms.panel_quorum)
    shares = first.scores["w"] / first.bets.threshold, grown.scores["w"][4:] / grown.bets.threshold
    assert shares[0].any()
    np.testing.assert_allclose(*shares, rtol=1e-5, atol=1e-40)
    drawn, other_panel = play(ids[1:], 32)
    assert len(set(other_panel)) == 32 > len({*panel} & {*other_panel})
    assert drawn.terms.panel_quorum == panel_quorum(71, 50, 0.01 / (50 * 2 * 3))
    assert not drawn.scores["w"].any()
    shrunk, _ = play(ids[:62], 32)
    left = list(map(left_to_pay, (first, grown, drawn, shrunk)))
    assert left == sorted(left, reverse=True)
    play(ids[:63], 48)
    sound(folder)


def with_machines(scenario, *machines):
    return scenario | {"machines": [*scenario["machines"], *machines]}


PAPER = {"rules": "paper"}


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        (small(), small(rounds=100), "they can only rise"),
        (greenhouse("a"), greenhouse("a", rounds=40), "it has played 40"),
        (greenhouse("a"), greenhouse("a", h=1), "differs in h"),
        (greenhouse("a"), greenhouse("a", "b", arms=[0.1, 0.2]), "differs in arms"),
        (small(exclusion=PAPER), small(exclusion=PAPER, rounds=10**6), "Algorithm 2 fixes"),
        (greenhouse("a"), with_machines(greenhouse("a"), {"id": "x"}), "only devices"),
        (
            greenhouse("a"),
            with_machines(
                greenhouse("b"), {"id": "a", "device": True, "policy": {"name": "kl-ucb"}}
            ),
            "must stay as they are",
        ),
        (
            greenhouse("a"),
            greenhouse("a", "b", faults=[{"at": 9, "do": "readmit", "target": "a"}]),
            "only those of an added or removed device",
        ),
    ],
)
def test_any_other_change_is_refused_and_changes_nothing(before, after, complaint, tmp_path):
    folder = recorded(tmp_path / "run", before, until=40)
    files = {path: path.read_bytes() for path in folder.glob("*.*")}
    with pytest.raises(InputError, match=complaint):
        recorded(folder, after, until=50)
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == files


def test_a_crash_before_the_folders_scenario_is_replaced_loses_nothing(tmp_path):
    folder = recorded(tmp_path / "run", greenhouse("a"), 40)
    old = (folder / "scenario.toml").read_text()
    recorded(folder, greenhouse("a", "b"), 40)
    new = (folder / "scenario.toml").read_text()
    (folder / "scenario.toml").write_text(old)
    assert "b" in sound(folder).machines
    recorded(folder, greenhouse("a", "b"), 80)
    assert (folder / "scenario.toml").read_text() == new != old
    assert len(sound(folder).plan.changes) == 1


def test_verify_misses_the_event_of_a_change(tmp_path):
    folder = recorded(tmp_path / "run", greenhouse("a"), 40)
    recorded(folder, greenhouse("a", "b"), 50)
    forge(folder, "UPDATE events SET detail = replace(detail, '\"b\"', '') WHERE kind = 'changed'")
    assert "no event says how" in str(banditfleet.verify(folder))


def test_a_readmission_in_the_batch_that_a_stop_cut_short_is_still_to_come(tmp_path):
    folder = recorded(tmp_path / "run", greenhouse("a", "b"), 600, noises={"b": STUCK})
    with folders.claim(folder, load(greenhouse("a", "b"))) as record:
        run = FleetRun(record.plan, record.database)
        run.coordinator.readmitting.add(1)
        run.coordinator.run_until(RunUntil())
        run.coordinator.step(0.0)
        assert not run.coordinator.agent.verdicts
        record.write_summary(run.summary("interrupted"), final=False)
    assert sound(folder).summary.excluded == ["b"]
    with folders.claim(folder, load(greenhouse("b", "c"))) as record:
        assert record.database.get("readmitting") == ["b"]


def test_a_change_must_leave_a_machine_that_is_not_excluded(tmp_path):
    def devices(*ids):
        return greenhouse(h=1, machines=[{"id": id, "device": True} for id in ids])

    folder = recorded(tmp_path / "run", devices("a", "b", "c"), 1_200, noises={"b": STUCK})
    with pytest.raises(InputError, match="only excluded machines left"):
        recorded(folder, devices("b"))
