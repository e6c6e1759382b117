import sys
from fractions import Fraction

import pytest

from banditfleet_core.errors import InputError, RunError
from banditfleet_machines.custom import History, load_class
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
        custom_policy="mine:Mine",
        policy_options=options or {},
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
