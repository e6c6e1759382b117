"""Users' code that would give one seed several results is refused, and sound code is not."""

import sys

import pytest

import banditfleet
from banditfleet import InputError, RunError
from banditfleet.scenario.loading import check_own_code, load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.simulator.simulation import simulate_with_curves
from tests.support.commands import write

HEAD = "import functools, itertools, random, time\nimport numpy as np\n"

ROLES = {
    "policy class": (
        "class Mine:\n    def __init__(self):\n        {create}\n"
        "    def command(self, history):\n        round = history.round\n        {step}",
        {"policy": {"name": "mine:Mine"}},
    ),
    "attack class": (
        "class Mine:\n    def __init__(self):\n        {create}\n"
        "    def pull(self, command, history):\n        round = history.round\n        {step}",
        {"attack": "mine:Mine"},
    ),
    "policy file": (
        "def choose(policy, turn):\n    round = turn.round\n    {step}",
        {"policy": {"name": "mine.py"}},
    ),
    "attack file": (
        "def pulled_arm(noise, pull):\n    round = pull.round\n    {step}",
        {"attack": "mine.py"},
    ),
    "rule": (
        "def holds(state, machine):\n    round = state.evidence.counts[machine, 0]\n    {step}",
        {"exclusion": {"extra_rules": ["mine.py"]}},
    ),
}


def scenario(folder, role, step, *, create="pass", top="", rounds=5_000):
    source, keys = ROLES[role][0].format(create=create, step=step), dict(ROLES[role][1])
    (folder / "mine.py").write_text(f"{HEAD}{top}\n{source}\n")
    machines = [{"id": "good", "count": 2}]
    if attack := keys.pop("attack", None):
        noise = {"kind": "corrupted", "attack": attack, "after": rounds // 2, "budget": 1}
        machines.append({"id": "bad", "noise": noise})
    fleet = {"rounds": rounds, "h": 2, "seed": 1, "arms": [0.9, 0.5, 0.1], "machines": machines}
    return write(folder, fleet | keys)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("top", "step", "complaint"),
    [
        ("", "return np.random.default_rng().integers(3)", "a generator with no seed"),
        ("", "return random.Random().randrange(3) if round > 1_000 else 0", "with no seed"),
        ("", "return hash(str(time.time_ns())) % 3", "two results for one seed"),
        ("", "return random.randrange(3) if round < 0 else 0", r"global generator \(mine.py, line"),
        (
            "def f(): return [np.random.rand() for _ in 'a']",
            "return f() if round < 0 else 0",
            "line 3",
        ),
        ("", "return int(random.random() < 1e-9)", "draws from Python's random module"),
        ("", "from numpy.random import rand; return int(rand() < 0)", "draws from numpy.random"),
        (
            "ARMS = np.random.randint(2, size=99)",
            "return ARMS[round % 99]",
            "mine.ARMS another value",
        ),
        ("RNG = random.Random(1)", "return RNG.randrange(3)", "changes mine.RNG"),
        ("n = 0", "global n; n += 1; return int(n > 1_000)", "changes mine.n, which a restart"),
        (
            "def f(seen=[]): seen += [1]; return len(seen)",
            "return f() % 3",
            "a default argument of mine.f",
        ),
    ],
)
def test_a_draw_or_a_global_that_escapes_the_seed_is_refused(tmp_path, role, top, step, complaint):
    with pytest.raises(InputError, match=complaint):
        check_own_code(load(scenario(tmp_path, role, step, top=top)))


@pytest.mark.parametrize("role", ["policy class", "attack class"])
@pytest.mark.parametrize(
    ("create", "step", "complaint"),
    [
        ("self.rng = np.random.default_rng()", "return 0", "different each time it is created"),
        ("self.arm = random.randrange(3)", "return self.arm", "draws from a global generator"),
        ("self.arm = hash(str(time.time_ns())) % 3", "return self.arm", "different each time"),
        (
            "Mine.seen = []",
            "self.seen.append(1); return len(self.seen) % 3",
            "changes mine.Mine.seen",
        ),
        (
            "pass",
            "return random.Random().randrange(3) if history.pulls > 999 else 0",
            "with no seed",
        ),
        (
            "pass",
            "import random as r; return r.randrange(3) if history.pulls > 999 else 0",
            "imports random",
        ),
        ("self.arms = (n % 3 for n in range(9999))", "return next(self.arms)", "machine restarts"),
    ],
)
def test_an_object_that_a_restart_would_change_is_refused(tmp_path, role, create, step, complaint):
    with pytest.raises(InputError, match=complaint):
        check_own_code(load(scenario(tmp_path, role, step, create=create)))


@pytest.mark.parametrize(
    ("top", "create", "step"),
    [
        ("", "pass", "return history.random.randrange(3)"),
        ("", "self.rng = np.random.default_rng(1)", "return self.rng.integers(3)"),
        ("", "pass", "return np.random.default_rng(history.random.getrandbits(32)).integers(3)"),
        ("np.random.seed(0); ORDER = np.random.permutation(3)", "pass", "return ORDER[round % 3]"),
        ("arm = functools.cache(lambda n: n % 3)", "pass", "return arm(round)"),
        ("START = time.time()", "self.start = time.time()", "return round % 3"),
        ("CACHE = {}", "pass", "return CACHE.setdefault(round % 9, round % 3)"),
        ("LOG = []", "pass", "LOG.append(round); return round % 3"),
        ("def demo(): return random.random()", "pass", "return history.random.randrange(3)"),
        ("def f(r): return r or random.Random()", "pass", "return f(history.random).randrange(3)"),
        ("", "pass", "self.seconds = time.perf_counter(); return round % 3"),
    ],
)
def test_a_sound_class_is_played(tmp_path, top, create, step):
    path = scenario(tmp_path, "policy class", step, create=create, top=top, rounds=400)
    check_own_code(load(path))
    assert banditfleet.simulate(path).runs[0].pulls == 800


def test_a_changed_global_that_made_no_difference_gets_a_warning(tmp_path, caplog):
    path = scenario(tmp_path, "policy class", "LOG.append(1); return 0", top="LOG = []")
    check_own_code(load(path))
    [warning] = caplog.messages
    assert warning.startswith("mine:Mine changes mine.LOG, which a restart would lose.")


class Counting:
    calls = 0

    def command(self, history):
        Counting.calls += 1
        return 0


class Inheriting(Counting):
    pass


@pytest.mark.parametrize("name", ["Counting", "Inheriting"])
def test_an_installed_class_that_counts_in_its_class_is_refused(tmp_path, name):
    path = scenario(tmp_path, "policy class", "return 0")
    with pytest.raises(InputError, match=r"changes .*Counting\.calls"):
        check_own_code(load(path, overrides={"policy.name": f"{__name__}:{name}"}))


NOTEBOOK = """
calls, shown = [], []
class Counting:
    def command(self, history):
        calls.append(1)
        return 0
class Sound:
    def command(self, history):
        meanwhile()
        return 0
"""


def test_only_the_globals_that_a_notebooks_class_names_are_watched(tmp_path, monkeypatch):
    notebook = type(sys)("__main__")
    exec(NOTEBOOK, vars(notebook))
    notebook.meanwhile = lambda: notebook.shown.append(1)  # as a progress callback would
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    path = scenario(tmp_path, "policy class", "return 0")
    check_own_code(load(path, overrides={"policy.name": "__main__:Sound"}))
    with pytest.raises(InputError, match=r"changes __main__\.calls"):
        check_own_code(load(path, overrides={"policy.name": "__main__:Counting"}))


@pytest.mark.parametrize("role", ["policy class", "policy file"])
def test_run_and_simulate_both_refuse_and_leave_no_folder_in_the_way(tmp_path, role):
    path = scenario(tmp_path, role, "return np.random.default_rng().integers(3)")
    for play in banditfleet.run, banditfleet.simulate:
        with pytest.raises(InputError, match="a generator with no seed"):
            play(path, out=tmp_path / "out")
        assert not list(tmp_path.glob("out/*.*"))


def test_a_late_draw_by_a_library_is_refused_once_the_run_shows_it(tmp_path):
    step = "return int(stats.randint.rvs(0, 3)) if history.pulls > 1_000 else 0"
    path = scenario(tmp_path, "policy class", step, top="from scipy import stats", rounds=2_000)
    check_own_code(load(path))
    with pytest.raises(InputError, match=r"a library that it calls, draws from numpy\.random"):
        banditfleet.simulate(path)


def test_a_late_draw_that_changes_no_result_is_allowed(tmp_path):
    step = "history.pulls > 1_000 and stats.randint.rvs(0, 3); return 0"
    path = scenario(tmp_path, "policy class", step, top="from scipy import stats", rounds=2_000)
    assert banditfleet.simulate(path).runs[0].regret == pytest.approx(0, abs=1e-6)


def test_an_error_that_only_the_dry_run_meets_stops_nothing(tmp_path):
    step = "assert round == history.pulls + 1; return 0"  # a dry run skips rounds
    path = scenario(tmp_path, "policy class", step, rounds=1_000)
    assert banditfleet.simulate(path).runs[0].pulls == 2_000


LARGE_FOR_A_WHILE = "self.kept = history.random.randbytes(30_000 * (100 < round < 200)); return 0"


def with_outage(folder, down, up, at):
    path = scenario(folder, "policy class", LARGE_FOR_A_WHILE, rounds=400)
    faults = [{"at": at, "do": verb, "target": "good-1"} for verb in (down, up)]
    return load(path, overrides={"faults": faults})


def test_a_state_may_be_too_large_while_nothing_needs_it(tmp_path):
    plan = with_outage(tmp_path, "kill", "restart", at=300)
    assert banditfleet.simulate(plan).runs == [inprocess.play(plan)]


@pytest.mark.parametrize("play", [banditfleet.simulate, inprocess.play])
def test_a_restart_stops_a_machine_whose_state_is_too_large(tmp_path, play):
    with pytest.raises(RunError, match="has outgrown the 24,000"):
        play(with_outage(tmp_path, "kill", "restart", at=150))


def ending(plan, *, plain):
    try:
        return simulate_with_curves(plan, [1], None, plain=plain)
    except RunError as error:
        return str(error)


@pytest.mark.parametrize(
    ("faults", "stops"),
    [
        ({"partition": 100, "heal": 200}, False),
        ({"freeze": 100, "thaw": 200}, False),
        ({"kill": 100, "restart": 200}, True),
        ({"kill": 385, "restart": 399}, False),  # it is paused to the end
    ],
)
def test_both_ways_of_simulating_need_a_state_only_to_pull_after_a_restart(tmp_path, faults, stops):
    path = scenario(tmp_path, "policy class", "self.kept = object(); return 0", rounds=400)
    faults = [{"at": at, "do": verb, "target": "good-1"} for verb, at in faults.items()]
    plan = load(path, overrides={"faults": faults})
    compiled = ending(plan, plain=False)
    assert compiled == ending(plan, plain=True)
    assert ("cannot be saved" in compiled) == stops
