"""Each mistake gets one message that names the file, the key or line, and the fix."""

import contextlib
import copy
import re

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet.scenario.documents import MAX_SCENARIO_CHARS
from banditfleet.scenario.loading import load
from banditfleet_core.errors import InputError

FLEET = """rounds = 1000
h = 2
arms = [0.9, 0.1]
[[machines]]
id = "good"
count = 2
[[machines]]
id = "flaky"
noise = { kind = "defective", rate = 0.3 }
"""
COVERT = 'task = "covert"\narms = [1, 0]\nwarden = [0.3, 1]\neta = 0.1\ndelta = 0.01\n'
DEVICE = '[[machines]]\nid = "pi"\ndevice = true\n'
NOISE = 'kind = "defective", rate = 0.3'


def fault(do, target="flaky", at=5, more=""):
    return f'[[faults]]\nat = {at}\ndo = "{do}"\ntarget = "{target}"\n{more}\n'


def message(tmp_path, text):
    path = tmp_path / "s.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}: ") as caught:
        load(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("rounds", "round", 'round: unknown key; did you mean "rounds"?'),
        ("rounds", "ROUNDS", 'did you mean "rounds"?'),
        ("rounds = 1000", "", "rounds: is missing"),
        ("1000", "0", "rounds: must be at least 1, not 0"),
        ("1000", "1e12", "must be at most 1,000,000,000"),
        ("1000", "10.5", "must be a whole number"),
        ("1000", "true", "must be a whole number, not true"),
        ("1000", '"1000"', "with no quotes"),
        ("1000", "1,000", "write numbers like 20_000"),
        ("h = 2", "h = 4", "h: is 4, above the number of machines, 3"),
        ("h = 2", "h = ", "line 2"),
        ("h = 2", "h = 2\nlambda = 1", "belongs under [policy]"),
        ("h = 2", "h = 2\nallow_drift = true", '"drift"? As spelled, it belongs under [exclusion]'),
        ("h = 2", "h = 2\nwarden = [1]", 'add task = "covert"'),
        ("h = 2", 'h = 2\ntask = "covret"', 'did you mean "covert"?'),
        ("h = 2", 'h = 2\ntrace = "t.csv"', "remove either arms or trace"),
        ("h = 2", 'h = 2\nomit = ["good"]', "there is no trace"),
        ("h = 2", "h = 2\nbatch = 9000", "batch: must be at most 8,192"),
        ("0.1]", "1.1]", "arms.1: must be at most 1, not 1.1"),
        ("0.1]", "nan]", "arms.1: must be a finite number, not nan"),
        ("[0.9, 0.1]", "[]", "arms: needs at least 1"),
        ("[0.9, 0.1]", "2", "only if every machine is a device"),
        ("[0.9, 0.1]", '["0.9", "0.1"]', "with no quotes"),
        ("arms = [0.9, 0.1]", "", "arms: is missing"),
        ('"flaky"', '"good-2"', 'the id "good-2" is used twice'),
        ('"flaky"', '"good"', 'the id "good" is used twice'),
        ('"flaky"', "flaky", "put text in quotes"),
        ('"flaky"', "“flaky”", "curly quotes"),
        ('"flaky"', '"a\\u001b"', "control character"),
        ('"flaky"', f'"{"x" * 101}"', "longer than 100 characters"),
        ("count = 2", "count = 50_000", "at most 50,000"),
        ("count = 2", "seed = 2", "machines.good.seed: belongs at the top of the file"),
        ("count = 2", "rate = 2", "belongs inside a machine's noise"),
        ("count = 2", "link = { loss = 1 }", "machines.good.link.loss: must be below 1"),
        ("count = 2", "link = { delay_ms = [9, 1] }", "swap the two"),
        ("rate = 0.3", "rate = 30", "machines.flaky.noise.rate: must be at most 1"),
        ("rate = 0.3", "pmf = [1.0]", "give one for each of 2 arms"),
        ("defective", "defectiv", 'noise.kind: "defectiv" is unknown; did you mean "defective"?'),
        (NOISE, 'kind = "corrupted", attack = "worst"', 'did you mean "worst-arm"?'),
        (NOISE, 'kind = "stuck-command", arm = 2', "there is no arm 2"),
        (NOISE, 'kind = "dead-arm", arm = 2', "there is no arm 2"),
        (NOISE, 'kind = "offset"', 'kind = "offset" needs by, such as by = 0.15'),
        (NOISE, 'kind = "offset", by = -15', "noise.by: must be at least -1"),
        (NOISE, 'kind = "frozen", over = 9', 'kind = "frozen" takes no over'),
        ("h = 2", "h = 2\nreward_sd = -0.1", "reward_sd: must be at least 0"),
        ("count = 2", "arms = [0.5]", "machines.good.arms: lists 1 means; give one for each of"),
        ("count = 2", "device = true\narms = [0, 1]", "good.arms: cannot be emulated on a real"),
        (
            'arms = [0.9, 0.1]\n[[machines]]\nid = "good"',
            '[[machines]]\nid = "good"\narms = [0.9, 0.1]',
            'arms: is missing, and "flaky" has none of its own as "good" has',
        ),
    ],
)
def test_a_changed_line(tmp_path, old, new, expected):
    assert expected in message(tmp_path, FLEET.replace(old, new))


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ('[policy]\nname = "klucb"', 'did you mean "kl-ucb"?'),
        ("[policy]\noptions = { a = 1 }", 'only with your own "module:Class"'),
        ("[exclusion]\ndelta = 0", "exclusion.delta: must be at least"),
        ("[faults]\nat = 1", "write [[faults]], in double brackets"),
        ("device = true", "machines.flaky.noise: cannot be emulated on a real device"),
        (fault("kil"), 'faults.0.do: "kil" is unknown; did you mean "kill"?'),
        (fault("kill", "flakey"), 'no machine "flakey"; did you mean "flaky"?'),
        (fault("kill", at=1000), "lower it below rounds = 1,000"),
        (fault("restart"), 'nothing to restart; kill "flaky" first'),
        (fault("kill") + fault("thaw", at=6), 'faults.1.do: "flaky" is still down from the kill'),
        (fault("kill", more="for_s = 1"), "only for the broker and the agent"),
        (fault("kill", "broker"), "faults.0.for_s: is missing"),
        (fault("heal", "agent"), 'takes "kill" or "freeze"'),
        (fault("set-noise"), "faults.0.noise: is missing"),
        (fault("kill", more="noise = {}"), 'only with do = "set-noise"'),
        (DEVICE + fault("kill", "pi"), '"pi" is a real device'),
        (DEVICE.replace("pi", "agent") + fault("kill", "agent"), "rename the machine"),
        (DEVICE + "[expect]\nmax_regret = 1", "has no regret"),
        ('[expect]\nexcluded = ["flakey"]', "expect.excluded: there is no machine"),
        ("[expect]\ncaught_within = { bad = 1 }", "expect.caught_within: there is no machine"),
        ("[[drift]]\nat = 5\narms = [0.5]", "drift.0.arms: lists 1 means"),
        ("[[drift]]\nat = 5\narms = [0, 1]\n" * 2, "drift.1.at: must be later"),
        ("arms = [0, 1]\n[[drift]]\nat = 5\narms = [1, 0]", "flaky.arms: [[drift]] sets every"),
        ("x = " + "[" * 5000, "nested more than 16 deep"),
        ("a." * 50_000 + "a = 1", "nested more than 16 deep"),
        ("x = " + "[" * 20 + "]" * 20, "nested more than 16 deep"),
        ("#" * MAX_SCENARIO_CHARS, "at most 4,000,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_an_added_line(tmp_path, added, expected):
    assert expected in message(tmp_path, FLEET + added)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[1, 0]", "[1]", "arms: needs at least two"),
        ("[1, 0]", "[1, 0, 2]", "same length"),
        ("[1, 0]", "[nan, 0]", "arms.0: must be a finite number"),
        ("0.3", "-10.5", "warden: the mean of arm 0"),
        ("eta = 0.1", "eta = 0", "eta: must be"),
        ("0.01", "0.25", "delta: must be below 0.25"),
        ("0.01", "0", "delta: must be above 0"),
        ("[0.3, 1]", '[0, 1]\nmode = "paper"', 'use mode = "budgeted"'),
        ("eta", "h = 1\neta", 'h: does not apply when task = "covert"'),
    ],
)
def test_a_covert_scenario(tmp_path, old, new, expected):
    assert expected in message(tmp_path, COVERT.replace(old, new))


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        ("reward_sd = 0.1", "reward_sd: applies only to emulated machines with arms"),
        ('[[machines]]\nid = "a"\narms = [0.5]', "a trace brings each machine's arms"),
    ],
)
def test_a_trace_sets_the_rewards_itself(tmp_path, added, expected):
    (tmp_path / "t.csv").write_text("machine,arm,reward\na,0,0.5")
    assert expected in message(tmp_path, f'rounds = 9\nh = 1\ntrace = "t.csv"\n{added}')


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "fleet.toml").write_text(FLEET, encoding="utf-16")
    for name, expected in [
        ("fleet.toml", "not UTF-8"),
        ("flet.toml", 'no such file; did you mean "fleet.toml"'),
        ("absent/fleet.toml", "no such file"),
        ("", "Is a directory"),
    ]:
        with pytest.raises(InputError, match=expected):
            load(tmp_path / name)


FULL = {
    **load().written,
    "drift": [{"at": 5, "arms": [0.5] * 5}],
    "faults": [{"at": 5, "do": "set-noise", "target": "good", "noise": {}}],
    "expect": {"excluded": ["evil"], "caught_within": {"evil": 5}},
}
KEYS = [
    *FULL,
    *("task", "trace", "omit", "fleet", "batch", "arms.0", "policy.name", "policy.options"),
    *("machines.good", "machines.good.count", "machines.good.id", "machines.good-1.link"),
    *("machines.evil.noise.after", "machines.evil.noise.pmf", "machines.evil.link.delay_ms"),
    *("reward_sd", "machines.good.arms"),
    *("faults.0", "faults.0.target", "drift.0.arms", "expect.caught_within", "expect.excluded"),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_value_anywhere_loads_or_is_refused(overrides):
    before = copy.deepcopy(FULL)
    with contextlib.suppress(InputError):
        tomli_w.dumps(load(FULL, overrides=overrides).resolved)  # a plan can always be saved
    assert before == FULL
