"""The compiled path gives the summary of the state machines, to the last bit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet import socketless
from banditfleet.scenario import load
from banditfleet.simulator import fleet, is_compilable, simulate_seeds
from banditfleet_agent.rules import RULE_SETS
from banditfleet_core.indices import POLICIES
from tests.support.numerics import NOISES

shares = st.sampled_from([0.0, 0.1, 0.5, 0.9, 1.0]) | st.floats(0, 1)


def assert_same(plan):
    assert is_compilable(plan)
    (summary,) = simulate_seeds(plan, [plan.seed])
    assert summary.model_dump() == socketless.play(plan).model_dump()
    return summary


@st.composite
def noises(draw, arms, rounds):
    weights = draw(st.lists(st.integers(1, 9), min_size=arms, max_size=arms))
    by_pmf = {"kind": "defective", "pmf": [weight / sum(weights) for weight in weights]}
    noise = dict(draw(st.sampled_from([*NOISES.values(), by_pmf, {"kind": "honest"}])))
    ranges = {"rate": shares, "value": shares, "beta": shares, "arm": st.integers(0, arms - 1)}
    noise |= {key: draw(values) for key, values in ranges.items() if key in noise}
    if draw(st.booleans()):
        noise["after"] = draw(st.integers(0, rounds - 1))
    if "attack" in noise and draw(st.booleans()):
        noise["budget"] = draw(st.integers(0, 100))
    return noise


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
            "check_every": draw(st.sampled_from([7, 16, 64, 100])),
            "tolerance": draw(st.sampled_from([0.0, 0.0, 0.05])),
            "allow_drift": draw(st.booleans()),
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
    if draw(st.integers(0, 3)):
        drift = [{"at": at, "arms": draw(means)} for at in draw(turning_points)]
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


def three_and_one(noise, **keys):
    machines = [{"id": "good", "count": 3}, {"id": "bad", "noise": noise}]
    scenario = {"rounds": 2_500, "h": 3, "seed": 1, "arms": [0.5, 0.9, 0.1], "machines": machines}
    return load(scenario | keys)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("noise", NOISES)
def test_every_noise_model_under_every_policy(noise, policy):
    assert_same(three_and_one(NOISES[noise] | {"after": 1_000}, policy={"name": policy}))


@pytest.mark.parametrize("rules", RULE_SETS)
def test_every_rule_set_in_slices_that_ignore_the_checks(rules, monkeypatch):
    monkeypatch.setattr(fleet, "_SLICE_CELLS", 12 * 37)
    summary = assert_same(three_and_one(NOISES["worst-arm"], exclusion={"rules": rules}))
    assert ("bad" in summary.excluded) == (rules != "none")


def test_algorithm_2_round_by_round():
    """With one arm line 15 cannot hold, so the paper's rules keep judging to the end."""
    stuck = {"kind": "stuck-reward", "value": 0.0, "after": 500}
    summary = assert_same(three_and_one(stuck, arms=[0.9], exclusion={"rules": "paper"}))
    assert (summary.excluded, summary.machines["bad"].rule) == (["bad"], "line-12")


def test_a_sample_of_witnesses_by_day_and_night():
    machines = [{"id": "good", "count": 69}, {"id": "bad", "noise": NOISES["worst-arm"]}]
    drift = [{"at": 100, "arms": [0, 0, 0]}, {"at": 700, "arms": [0.5, 0.9, 0.1]}]
    plan = three_and_one({}, machines=machines, h=50, rounds=1_300, drift=drift)
    assert assert_same(plan).excluded == ["bad"]


def test_a_suspect_stays():
    summary = assert_same(three_and_one(NOISES["worst-arm"], h=4))
    assert (summary.machines["bad"].status, summary.machines["bad"].pulls) == ("suspect", 2_500)


def test_a_broker_or_agent_that_comes_back_changes_nothing():
    faults = [
        {"at": at, "do": "kill", "target": target, "for_s": 1}
        for at, target in [(100, "broker"), (200, "agent")]
    ]
    assert assert_same(three_and_one(NOISES["shift"], faults=faults)).resumed_at == [200]


def test_a_testbed_trace(traces):
    plan = load({"rounds": 10_000, "h": 8, "seed": 1, "trace": str(traces / "tutornet.csv")})
    assert assert_same(plan).excluded
