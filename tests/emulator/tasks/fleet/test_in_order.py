"""A trace that is replayed through time."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import banditfleet
from banditfleet.display.report import write_report
from banditfleet.display.sweep import show
from banditfleet.record.export import export
from banditfleet.record.folder import read
from banditfleet.runtime.compose import write_project
from banditfleet.scenario.loading import load
from banditfleet.sensors.reading.log import read_log
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_seeds

START, STEPS, TURN = datetime(2024, 3, 11), 1_200, 500
GAP = range(100, 120)


def reading(machine, step):
    return round(20 + 8 * math.sin(step / 40) + 15 * (machine == 4 and step >= TURN), 2)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "site.csv"
    rows = (
        f"{START + timedelta(minutes=step, seconds=7 * m)},m{m},{reading(m, step)}\n"
        for m in range(5)
        for step in range(STEPS)
        if m or step not in GAP
    )
    path.write_text("when,mote,celsius\n" + "".join(rows))
    return {"trace": str(path), "reward_range": [0, 50], "in_order": True, "h": 3, "seed": 1}


@pytest.fixture(scope="module")
def result(keys, tmp_path_factory):
    return banditfleet.run(keys, out=tmp_path_factory.mktemp("run") / "run")


def exported(result, path):
    with read(result.folder) as record:
        export(record, path)
    return path


def test_defaults(keys):
    agent = load(keys, overrides={"h": 1}).agent
    assert (agent.rounds, agent.arms) == (STEPS, ("celsius",))
    exclusion = agent.exclusion
    assert (exclusion.allow_drift, exclusion.tolerance, exclusion.honest) == (True, 0.05, 3)


def test_a_pull_gets_the_reading_of_its_time_or_fails_in_a_gap(result):
    pulls = zip(*(result.columns[key] for key in ("round", "machine", "reward")), strict=True)
    for round, machine, reward in pulls:
        if machine or round - 1 not in GAP:
            assert reward == reading(machine, round - 1) / 50
        elif round - 1 != GAP[0]:  # a reading may be a step late
            assert math.isnan(reward)
    assert result.summary.machines["m0"].failed > 0


def test_events_and_the_report_give_the_files_times(result):
    (event,) = (event for event in result.events if event.kind == "excluded")
    assert (event.machine, event.round > TURN) == ("m4", True)
    assert event.detail["time"] == str(START + timedelta(minutes=event.round - 1))
    assert event.text.startswith("m4 has read 15 above all 4 others since 11 Mar 08:")
    page = write_report(result.folder).read_text()
    assert f"<time>{event.detail['time']}</time>" in page
    assert "time in the trace, from 11 Mar 2024" in page


def test_the_simulator_agrees_and_names_the_machine_without_calling_it_wronged(keys, result):
    sweep = banditfleet.simulate(keys)
    assert sweep.runs == [result.summary]
    assert sweep.cells[0].figures.wronged.value == 0
    at = result.summary.machines["m4"].excluded_at
    assert f"Excluded: m4 at round {at:,}." in "".join(map(str, show(sweep)))


@pytest.mark.parametrize("rounds", [700, 3_000])
@pytest.mark.parametrize("noise", [{"kind": "offset", "by": 0.03}, {"kind": "frozen", "after": 50}])
def test_noise_on_top_is_the_same_compiled(keys, rounds, noise):
    plan = load({**keys, "rounds": rounds, "machines": [{"id": "m0", "noise": noise}]})
    (compiled,) = simulate_seeds(plan, [1])
    assert compiled == inprocess.play(plan)
    assert compiled.machines["m0"].failed > 0
    assert plan.time_of(rounds // 2 + 1) == START + timedelta(minutes=STEPS // 2)


def test_each_arm_has_its_own_course(tmp_path):
    rows = [(n, m, arm, (n // 100 + arm) % 2) for n in range(400) for m in "ab" for arm in (0, 1)]
    pd.DataFrame(rows, columns=["seconds", "machine", "arm", "reward"]).to_csv(tmp_path / "t.csv")
    plan = load({"trace": tmp_path / "t.csv", "in_order": True, "h": 1, "seed": 1})
    rewards = plan.machines["b"].bandit.rewards
    assert [rewards.reward(0, arm, round) for round in (100, 101) for arm in (0, 1)] == [0, 1, 1, 0]
    assert simulate_seeds(plan, [1]) == [inprocess.play(plan)]


def test_an_export_is_a_log_with_the_files_times(result, tmp_path):
    log = read_log(exported(result, tmp_path / "pulls.csv"))
    place = log.machines.index("m2")
    steps = [(log.moment(ns) - START) // timedelta(minutes=1) for ns in log.times[place]]
    assert len(steps) == result.summary.machines["m2"].pulls
    np.testing.assert_allclose(log.values[place], [reading(2, step) / 50 for step in steps])


def test_a_paced_runs_export_has_the_times_of_its_pulls(tmp_path):
    keys = {
        "rounds": 20,
        "h": 3,
        "arms": [0.9],
        "round_s": 0.02,
        "machines": [{"id": "m", "count": 3}],
    }
    before = datetime.now(UTC)
    result = banditfleet.run(keys, out=tmp_path / "run")
    log = read_log(exported(result, tmp_path / "pulls.csv"))
    first, *others, last = map(log.moment, log.times[0])
    assert len(others) == 18
    assert before < first < last < datetime.now(UTC) + timedelta(seconds=0.1)


def test_a_compose_project_replays_the_same_and_can_read_it(keys, tmp_path):
    plan = load(keys)
    write_project(plan, tmp_path / "project")
    copied = load(tmp_path / "project/scenario/scenario.toml")
    assert simulate_seeds(copied, [1]) == simulate_seeds(plan, [1])
    assert copied.time_of(77) == plan.time_of(77)


def test_a_change_holds_until_the_sensor_is_unavailable_in_compose_too(tmp_path):
    states = [(0, 1), (1, 2), (2, 3), (3, 4), (6, "unavailable"), (8, 5)]
    rows = "".join(f"sensor.a,{state},2024-03-11T10:0{at}:00.000Z\n" for at, state in states)
    (tmp_path / "t.csv").write_text("entity_id,state,last_changed\n" + rows)
    plan = load({"trace": tmp_path / "t.csv", "reward_range": [0, 8], "in_order": True, "h": 1})
    write_project(plan, tmp_path / "project")
    for each in plan, load(tmp_path / "project/scenario/scenario.toml"):
        steps = each.trace.course.rewards["sensor.a"][:, 0]
        np.testing.assert_equal(8 * steps, [1, 2, 3, 4, 4, 4, np.nan, np.nan, 5])


def test_the_intel_lab_loses_the_motes_whose_batteries_fade_first(traces):
    keys = {"reward_range": [-40, 125], "in_order": True, "h": 5}
    (summary,) = simulate_seeds(load({"trace": traces / "intel-lab.csv", **keys}), [1])
    order = sorted(summary.excluded, key=lambda id: summary.machines[id].excluded_at)
    assert order[:3] == ["m19", "m06", "m04"]
