import base64
import pickle
import sys
import zlib
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditfleet_core.errors import InputError, RunError
from banditfleet_core.policies import Run
from banditfleet_core.protocol.messages import MessageError
from banditfleet_core.usercode import load_class
from banditfleet_core.userpolicy import UserPolicy
from banditfleet_machines.custom import History
from tests.support.numerics import CUSTOM, Player


@pytest.fixture(autouse=True)
def _restore_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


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
        custom_policy=UserPolicy("mine:Mine", folder, options or {}, Run()),
        folder=folder,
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
    assert Player(noise=noise, folder=tmp_path).play(3).pulled == [0, 0, 2]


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
        policy=CUSTOM, custom_policy=UserPolicy("mine:Mine", folder, {}, Run()), folder=folder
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
        ("1 / 0", r"mine:Mine.update failed: ZeroDivisionError.*line 10"),
    ],
)
def test_an_update_that_cannot_be_kept_is_named(tmp_path, more, complaint):
    with pytest.raises(RunError, match=complaint):
        learner(tmp_path, more).play(1)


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


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("yours:Mine", "", "no module yours; put yours.py in"),
        ("yours.sub:Mine", "", "put yours/sub.py in"),
        ("mine:Mien", "class Mine: pass", "has no class Mien; it defines Mine"),
        ("mine:Mine", "class Mine pass", r"SyntaxError.*mine.py, line 1"),
        ("mine:Mine", "\nimport not_there", r"No module named 'not_there' \(mine.py, line 2\)"),
    ],
)
def test_a_class_that_cannot_be_loaded_is_bad_input(tmp_path, name, source, complaint):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=complaint):
        load_class(name, tmp_path)


def test_files_of_one_name_and_edited_files_stay_apart(tmp_path):
    for number, folder in enumerate([tmp_path / "a", tmp_path / "b", tmp_path / "a"]):
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(f"class Mine: number = {number}")
        assert load_class("mine:Mine", folder).number == number


def test_a_file_may_import_its_neighbours_and_shadows_nothing(tmp_path):
    (tmp_path / "neighbour_of_random.py").write_text("NUMBER = 7")
    source = "import random, neighbour_of_random as n\nclass Mine: made = random.Random, n.NUMBER"
    (tmp_path / "random.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_class("random:Mine", tmp_path).made == (sys.modules["random"].Random, 7)


def test_an_installed_module_is_found(tmp_path):
    assert load_class("fractions:Fraction", tmp_path) is Fraction
