import base64
import pickle
import zlib
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.errors import RunError
from banditfleet_core.policies import Run
from banditfleet_core.protocol.messages import MessageError
from banditfleet_core.usercode.loading import UserModules
from banditfleet_core.usercode.policies import UserPolicy
from banditfleet_machines.custom import History
from tests.support.numerics import CUSTOM, Player


def modules(folder, name="mine:Mine"):
    found = UserModules(folder)
    found.read(name)
    return found


def policy_player(folder, body, *, options=None, **settings):
    source = f"""import numpy
class Mine:
    def __init__(self, step=1):
        self.step = step
    def command(self, history):
        {body}
"""
    (folder / "mine.py").write_text(source)
    return Player(
        policy=CUSTOM,
        custom_policy=UserPolicy("mine:Mine", modules(folder), options or {}, Run()),
        modules=modules(folder),
        **settings,
    )


def test_a_policy_gets_its_options_and_its_history(tmp_path):
    body = "return numpy.int64(history.pulls * self.step % history.arms)"
    assert policy_player(tmp_path, body, options={"step": 2}).play(4).commands == [0, 2, 1, 0]


def test_a_random_policy_repeats_itself_across_reboots(tmp_path):
    body = "return history.random.randrange(history.arms)"
    whole = policy_player(tmp_path, body).play(40).commands
    player = policy_player(tmp_path, body)
    first = player.play(15).commands
    player.reboot()
    assert first + player.play(25).commands == whole
    assert policy_player(tmp_path, body, seed=2).play(40).commands != whole


def test_an_attack_obeys_after_and_budget(tmp_path):
    (tmp_path / "evil.py").write_text(
        "class Back:\n    def pull(self, command, history):\n        return (command - 1) % 3\n"
    )
    noise = {"kind": "corrupted", "attack": "evil:Back", "after": 1, "budget": 1}
    assert Player(noise=noise, modules=modules(tmp_path, "evil:Back")).play(3).pulled == [0, 0, 2]


LEARNER = """import collections, os, numpy
class Mine:
    def __init__(self):
        self.wins, self.last = numpy.zeros(3), collections.deque(maxlen=3)
    def command(self, history):
        return (int(self.wins.sum()) + sum(self.last)) % 3
    def update(self, command, reward):
        self.wins[command] += reward
        self.last.append(command)
        {more}
"""


def learner(folder, more="pass"):
    (folder / "mine.py").write_text(LEARNER.format(more=more))
    return Player(
        policy=CUSTOM,
        custom_policy=UserPolicy("mine:Mine", modules(folder), {}, Run()),
        modules=modules(folder),
    )


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from(["reboot", "lost", ""])), max_size=6))
def test_what_update_has_learnt_outlasts_reboots_and_lost_replies(tmp_path_factory, steps):
    folder = tmp_path_factory.getbasetemp()
    player, commands = learner(folder), []
    for pulls, mishap in steps:
        if mishap == "reboot":
            player.reboot()
        elif mishap == "lost":
            player.bandit.play(player.request(4))
        commands += player.play(pulls).commands
    assert commands == learner(folder).play(60).commands[: len(commands)]


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("self.f = lambda: 0", "state of mine:Mine cannot be saved: it holds a function"),
        ("self.junk = os.urandom(30_000)", "state of mine:Mine has outgrown the 24,000"),
        (
            "pass\n    def __getstate__(self): return 1",
            "returns no dict, and it has no __setstate__",
        ),
        ("self.masked = numpy.ma.zeros(2)", "it holds a MaskedArray"),
    ],
)
@pytest.mark.parametrize("mishap", ["reboot", "lost reply"])
def test_a_state_that_cannot_be_saved_stops_a_machine_once_it_is_needed(
    tmp_path, more, complaint, mishap
):
    player = learner(tmp_path, more)
    commands = player.play(5).commands + player.play(5).commands
    if mishap == "reboot":
        player.reboot()
    else:
        player.bandit.play(player.request(4))
    with pytest.raises(RunError, match=f"cannot go on from round 10.*{complaint}"):
        player.play(1)
    assert commands == learner(tmp_path).play(10).commands


def test_a_failing_update_is_named(tmp_path):
    with pytest.raises(RunError, match=r"mine:Mine.update failed: ZeroDivisionError.*line 10"):
        learner(tmp_path, "1 / 0").play(1)


KEPT_OTHERWISE = {
    "in slots": """
    __slots__ = "wins", "last"
    def __init__(self):
        self.wins, self.last = numpy.zeros(3), collections.deque(maxlen=3)""",
    "by its own methods": """
    def __getstate__(self):
        return self.wins.tolist(), self.last
    def __setstate__(self, state):
        self.wins, self.last = numpy.array(state[0]), state[1]""",
    "with an attribute deleted": """
    def __init__(self):
        self.wins, self.last, self.new = numpy.zeros(3), collections.deque(maxlen=3), 0
        self.names = numpy.array(["a", "bc"])
    def command(self, history):
        return vars(self).pop("new", (int(self.wins.sum()) + sum(self.last)) % 3)""",
    "in views of one array": """
    def __init__(self):
        table = numpy.zeros((3, 2))
        self.wins, self.flat, self.last = table[::-1, 1], table.ravel(), collections.deque(maxlen=3)
    def command(self, history):
        return (int(self.flat.sum()) + sum(self.last)) % 3""",
}


@pytest.mark.parametrize("how", KEPT_OTHERWISE)
def test_state_outlasts_a_reboot_however_it_is_kept(tmp_path, how):
    whole = learner(tmp_path).play(40).commands
    player = learner(tmp_path, KEPT_OTHERWISE[how])
    first = player.play(15).commands
    player.reboot()
    assert first + player.play(25).commands == whole


WITHOUT_UPDATE = {
    "a counter": ("self.n = 0", "self.n += 1; return self.n // 7 % 3"),
    "a late attribute": ("pass", "self.n = getattr(self, 'n', 0) + 1; return self.n // 7 % 3"),
    "a seeded generator": ("self.rng = numpy.random.default_rng(1)", "return self.rng.integers(3)"),
    "a counter beside a function": (
        "self.n, self.pick = 0, lambda n: n // 7 % 3",
        "self.n += 1; return self.pick(self.n)",
    ),
    "a counter beside a large table": (
        "self.n, self.table = 0, numpy.random.default_rng(1).integers(3, size=200_000)",
        "self.n += 1; return self.table[self.n]",
    ),
}


def without_update(folder, create, command):
    return policy_player(folder, f"{command}\n    def __init__(self):\n        {create}")


@pytest.mark.parametrize("how", WITHOUT_UPDATE)
def test_a_class_without_update_keeps_its_state_too(tmp_path, how):
    whole = without_update(tmp_path, *WITHOUT_UPDATE[how]).play(40).commands
    player = without_update(tmp_path, *WITHOUT_UPDATE[how])
    commands = player.play(15).commands
    player.reboot()
    commands += player.play(10).commands
    player.bandit.play(player.request(4))  # a reply that is lost
    assert commands + player.play(15).commands == whole
    assert len(set(whole)) == 3


def test_an_object_that_never_changes_adds_nothing_to_a_reply(tmp_path):
    assert (
        without_update(tmp_path, "self.pick = lambda: 1", "return self.pick()").play(9).memo is None
    )


def test_a_change_that_cannot_be_saved_gets_one_warning(tmp_path, caplog):
    player = without_update(
        tmp_path, "self.box = __import__('types').SimpleNamespace(n=0)", "self.box.n += 1; return 0"
    )
    player.play(1)
    player.play(1)
    [warning] = caplog.messages
    assert "cannot be saved: it holds a SimpleNamespace" in warning


def test_a_memo_can_name_no_code(tmp_path):
    player = learner(tmp_path)
    state = base64.b64encode(zlib.compress(pickle.dumps([[], {"wins": Fraction(1)}])))
    player.memo = f'{{"state": "{state.decode()}"}}'
    with pytest.raises(MessageError, match="does not hold this machine's state"):
        player.play(1)


def test_history_gives_means():
    assert History(counts=(4, 0), sums=(3.0, 0.0)).means == (0.75, 0.0)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return 1 / 0", r"mine:Mine.command failed: ZeroDivisionError.*\(mine.py, line 6\)"),
        ("raise SystemExit(3)", "mine:Mine.command failed: SystemExit: 3"),
        ("return 3", "returned 3; .* from 0 to 2"),
        ("return -1", "returned -1"),
        ("return 1.0", "returned 1.0"),
        ("pass", "returned None"),
    ],
)
def test_a_failing_class_is_named_with_its_cause(tmp_path, body, complaint):
    with pytest.raises(RunError, match=complaint):
        policy_player(tmp_path, body).play(1)


def test_an_option_that_the_class_lacks_is_named(tmp_path):
    with pytest.raises(RunError, match=r"mine:Mine could not be created: TypeError.*'stride'"):
        policy_player(tmp_path, "pass", options={"stride": 2})
