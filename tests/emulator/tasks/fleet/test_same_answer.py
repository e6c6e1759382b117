"""The compiled path gives the summary of the state machines, to the last bit."""

from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.scenario.faults import OUTAGES
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess, simulation
from banditfleet.tasks.fleet.simulator.simulation import (
    is_compiled,
    simulate_seeds,
    simulate_with_curves,
)
from banditfleet_agent.agent import RULE_SETS
from banditfleet_core.policies import POLICIES
from tests.support.numerics import NOISES

shares = st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0]) | st.floats(0, 1)


def assert_same(plan):
    assert is_compiled(plan)
    (summary,) = simulate_seeds(plan, [plan.seed])
    assert summary.model_dump() == inprocess.play(plan).model_dump()
    return summary


@st.composite
def noises(draw, arms, rounds):
    weights = draw(st.lists(st.integers(1, 9), min_size=arms, max_size=arms))
    by_pmf = {"kind": "defective", "pmf": [weight / sum(weights) for weight in weights]}
    noise = dict(draw(st.sampled_from([*NOISES.values(), by_pmf, {"kind": "honest"}])))
    ranges = {"rate": shares, "value": shares, "beta": shares, "arm": st.integers(0, arms - 1)}
    ranges |= {"by": st.floats(-1, 1), "over": st.integers(0, rounds)}
    noise |= {key: draw(values) for key, values in ranges.items() if key in noise}
    if draw(st.booleans()):
        noise["after"] = draw(st.integers(0, rounds - 1))
    if "attack" in noise and draw(st.booleans()):
        noise["budget"] = draw(st.integers(0, 100))
    return noise


@st.composite
def outages(draw, names, rounds):
    faults = []
    for name in draw(st.lists(st.sampled_from(names), unique=True)):
        verbs = cycle(draw(st.sampled_from(list(OUTAGES.items()))))
        ats = sorted(draw(st.lists(st.integers(0, rounds - 1), max_size=6)))
        faults += ({"at": at, "do": next(verbs), "target": name} for at in ats)
    return faults


@st.composite
def scenarios(draw, trace):
    """Everything that the compiled path takes. A scenario with a trace writes it to `trace`."""
    arms, rounds = draw(st.integers(1, 4)), draw(st.sampled_from([900, 333, 1_500, 40, 2]))
    names = [f"m{number}" for number in range(draw(st.sampled_from([4, 3, 6, 2, 1])))]
    turning_points = st.lists(st.integers(1, rounds - 1), max_size=3, unique=True).map(sorted)
    any_noise, means = noises(arms, rounds), st.lists(shares, min_size=arms, max_size=arms)
    scenario = {
        "rounds": rounds,
        "h": draw(st.integers(1, len(names))),
        "seed": draw(st.integers(0, 2**31)),
        "policy": {"name": draw(st.sampled_from([*POLICIES]))},
        "exclusion": {
            "rules": draw(st.sampled_from(["calibrated", *RULE_SETS])),
            "delta": draw(st.sampled_from([0.4, 0.01])),
            "check_every": draw(st.sampled_from([7, 1, 16, 64, 100])),
            "tolerance": draw(st.sampled_from([0.0, 0.0, 0.05])),
            "allow_drift": draw(st.booleans()),
            "same_arms": draw(st.booleans()),
            "honest": draw(st.integers(1, len(names))),
        },
        "machines": [
            {"id": name} | draw(st.fixed_dictionaries({}, optional={"noise": any_noise}))
            for name in names
        ],
        "faults": [
            {"at": at, "do": "set-noise", "target": draw(st.sampled_from(names))}
            | {"noise": draw(any_noise)}
            for at in draw(turning_points)
        ],
    }
    scenario["faults"] += draw(outages(names, rounds))
    if scenario["exclusion"]["rules"] == "calibrated":
        waits = {"readmit_after": st.sampled_from([1, 50, 200])}
        scenario["exclusion"] |= draw(st.fixed_dictionaries({}, optional=waits))
        for at in draw(turning_points):
            scenario["faults"] += ({"at": at, "do": "readmit", "target": name} for name in names)
    if draw(st.integers(0, 3)):
        drift = [{"at": at, "arms": draw(means)} for at in draw(turning_points)]
        for machine in [] if drift else scenario["machines"]:
            machine |= draw(st.fixed_dictionaries({}, optional={"arms": means}))
        scenario |= draw(st.fixed_dictionaries({}, optional={"reward_sd": shares}))
        return scenario | {"arms": draw(means), "drift": drift}
    rows = [
        f"{name},{arm},{reward!r}"
        for name in names
        for arm in range(arms)
        for reward in draw(st.lists(shares, min_size=1, max_size=3))
    ]
    trace.write_text("\n".join(["machine,arm,reward", *rows]))
    return scenario | {"trace": str(trace)}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated") / "trace.csv"


@settings(max_examples=120)
@given(data=st.data())
def test_random_scenarios(trace, data):
    assert_same(load(data.draw(scenarios(trace))))


@settings(max_examples=25)
@given(data=st.data(), pace=st.sampled_from([{}, {"round_s": 30.0}, {"batch": 1}]))
def test_a_sweep_in_plain_python_has_the_same_curves_and_counts(trace, data, pace):
    plan = load(data.draw(scenarios(trace)) | pace)
    compiled, plain = (simulate_with_curves(plan, [1], None, plain=p) for p in (False, True))
    assert plain == compiled


def three_and_one(noise, **keys):
    machines = [{"id": "good", "count": 3}, {"id": "bad", "noise": noise}]
    scenario = {"rounds": 2_500, "h": 3, "seed": 1, "arms": [0.5, 0.9, 0.1], "machines": machines}
    return load(scenario | keys)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("noise", NOISES)
def test_every_noise_model_under_every_policy(noise, policy):
    assert_same(three_and_one(NOISES[noise] | {"after": 1_000}, policy={"name": policy}))


@pytest.mark.parametrize("batch", [1, 13, 64])
def test_failing_sensors_at_any_batch_size(batch):
    # Frozen at arm 0's reading: at the best arm's, only the peers' rare other commands would tell.
    turns = {"offset": 300, "ramp": 300, "frozen": 1, "dead-arm": 300}
    failing = [{"id": name, "noise": NOISES[name] | {"after": at}} for name, at in turns.items()]
    machines = [{"id": "good", "count": 4}, {"id": "own", "arms": [0.5, 0.88, 0.1]}, *failing]
    exclusion = {"tolerance": 0.05, "same_arms": True, "allow_drift": True}
    keys = {"machines": machines, "exclusion": exclusion, "reward_sd": 0.02, "h": 5}
    summary = assert_same(three_and_one({}, batch=batch, **keys))
    assert {"offset", "frozen"} <= set(summary.excluded) <= {each["id"] for each in failing}
    assert [id for id, machine in summary.machines.items() if machine.failed] == ["dead-arm"]


@pytest.mark.parametrize("rules", RULE_SETS)
def test_every_rule_set_in_slices_that_ignore_the_checks(rules, monkeypatch):
    monkeypatch.setattr(simulation, "_SLICE_CELLS", 12 * 37)
    summary = assert_same(three_and_one(NOISES["worst-arm"], exclusion={"rules": rules}))
    assert ("bad" in summary.excluded) == (rules != "none")


def test_algorithm_2_round_by_round():
    """With one arm line 15 cannot hold, so the paper's rules keep judging to the end."""
    stuck = {"kind": "stuck-reward", "value": 0.0, "after": 500}
    summary = assert_same(three_and_one(stuck, arms=[0.9], exclusion={"rules": "paper"}))
    assert (summary.excluded, summary.machines["bad"].rule) == (["bad"], "line-12")


def test_a_panel_by_day_and_night():
    machines = [{"id": "good", "count": 69}, {"id": "bad", "noise": NOISES["worst-arm"]}]
    drift = [{"at": 100, "arms": [0, 0, 0]}, {"at": 700, "arms": [0.5, 0.9, 0.1]}]
    plan = three_and_one({}, machines=machines, h=50, rounds=1_300, drift=drift)
    assert assert_same(plan).excluded == ["bad"]


@settings(max_examples=20)
@given(st.data())
def test_trials_in_any_world_at_any_batch_size(data):
    rounds, names = 2_500, ["a", "b", "c", "d", "e"]
    means = st.lists(st.sampled_from([0.0, 0.2, 0.6, 0.9]), min_size=3, max_size=3)
    noise = data.draw(st.dictionaries(st.sampled_from(names), noises(3, rounds), max_size=3))
    exclusion = {"check_every": data.draw(st.sampled_from([64, 3, 25]))}
    keys = {
        "rounds": rounds,
        "h": data.draw(st.integers(2, 5)),
        "arms": [0.9, 0.3, 0.1],
        "drift": [{"at": at, "arms": data.draw(means)} for at in (500, 1_400)],
        "batch": data.draw(st.sampled_from([64, 1, 5])),
        "policy": {"name": data.draw(st.sampled_from([*POLICIES]))},
        "exclusion": exclusion | data.draw(st.sampled_from([{}, {"readmit_after": 90}])),
        "machines": [{"id": name, "noise": noise.get(name, {})} for name in names],
        "faults": data.draw(outages(names[:2], rounds)),
    }
    assert_same(three_and_one({}, **keys, **data.draw(st.sampled_from([{}, {"reward_sd": 0.02}]))))


def test_a_machine_that_sits_out_for_its_failed_reads():
    dead = {"kind": "dead-arm", "arm": 0, "after": 300}
    summary = assert_same(three_and_one(dead, arms=[0.9], h=2, exclusion={"check_every": 3}))
    assert summary.machines["bad"].status == "unreachable"


def test_a_suspect_stays():
    summary = assert_same(three_and_one(NOISES["worst-arm"], h=4))
    assert (summary.machines["bad"].status, summary.machines["bad"].pulls) == ("suspect", 2_500)


@settings(max_examples=15)
@given(data=st.data())
def test_outages_and_readmissions_of_machines_that_are_soon_convicted(data):
    names, rounds = ["a", "b", "c", "d", "zero", "worst", "dead"], 700
    noise = {
        "zero": {"kind": "stuck-reward", "value": 0.0},
        "worst": NOISES["worst-arm"],
        "dead": {"kind": "dead-arm", "arm": 1},
    }
    faults = data.draw(outages(names, rounds))
    for name in noise:
        ats = data.draw(st.lists(st.integers(1, rounds - 1), max_size=3))
        faults += ({"at": at, "do": "readmit", "target": name} for at in ats)
        faults += (
            {"at": at, "do": "set-noise", "target": name, "noise": {"kind": "honest"}}
            for at in ats[: data.draw(st.integers(0, 1))]
        )
    exclusion = {"check_every": 8, "honest": 4, "allow_drift": data.draw(st.booleans())}
    exclusion |= data.draw(st.sampled_from([{}, {"readmit_after": 40}]))
    machines = [{"id": name, "noise": noise.get(name, {})} for name in names]
    keys = {"machines": machines, "faults": faults, "exclusion": exclusion, "rounds": rounds}
    assert_same(three_and_one({}, h=data.draw(st.integers(3, 7)), **keys))


def test_a_suspect_is_excluded_once_a_readmitted_machine_can_take_its_place():
    stuck = {"kind": "stuck-reward", "value": 0.0}
    machines = [{"id": "good", "count": 4}, {"id": "mended", "noise": stuck}]
    machines += [{"id": "late", "noise": stuck | {"after": 600}}]
    faults = [
        {"at": 1_500, "do": "set-noise", "target": "mended", "noise": {"kind": "honest"}},
        {"at": 1_500, "do": "readmit", "target": "mended"},
    ]
    keys = {"machines": machines, "faults": faults, "exclusion": {"honest": 4}}
    summary = assert_same(three_and_one({}, h=5, rounds=3_000, **keys))
    assert summary.excluded == ["late"]
    assert summary.machines["late"].excluded_at > 1_500


def test_a_panel_with_outages_and_readmissions():
    machines = [
        {"id": "good", "count": 64},
        {"id": "bad", "count": 6, "noise": NOISES["worst-arm"]},
    ]
    faults = [
        {"at": 300, "do": "kill", "target": "bad"},
        {"at": 500, "do": "restart", "target": "bad"},
    ]
    keys = {"machines": machines, "faults": faults, "exclusion": {"readmit_after": 64}}
    summary = assert_same(three_and_one({}, h=50, rounds=1_300, **keys))
    assert summary.missed > 0


def test_a_broker_or_agent_that_comes_back_changes_nothing():
    faults = [
        {"at": at, "do": "kill", "target": target, "for_s": 1}
        for at, target in [(100, "broker"), (200, "agent")]
    ]
    assert assert_same(three_and_one(NOISES["shift"], faults=faults)).resumed_at == [200]


def test_a_testbed_trace(traces):
    plan = load({"rounds": 10_000, "h": 8, "seed": 1, "trace": str(traces / "tutornet.csv")})
    assert assert_same(plan).excluded
