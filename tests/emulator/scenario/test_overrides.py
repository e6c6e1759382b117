import re

import pytest

from banditfleet.scenario.documents import parse_setting, parse_values
from banditfleet.scenario.loading import load
from banditfleet_core.errors import InputError


def changed(*settings, source=None):
    return load(source, overrides=dict(map(parse_setting, settings)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rounds=5_000", ("rounds", 5000)),
        ("exclusion.rules = none", ("exclusion.rules", "none")),
        ("policy.name=mine:Policy", ("policy.name", "mine:Policy")),
        ("delta=.5", ("delta", 0.5)),
        ("seed=null", ("seed", None)),
        ('machines."a=b".noise={rate=0.1}', ('machines."a=b".noise', {"rate": 0.1})),
    ],
)
def test_a_setting(text, expected):
    assert parse_setting(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e3, 2", [1000, 2]),
        ("paper,none", ["paper", "none"]),
        ("[0.9,0.1],[0.5]", [[0.9, 0.1], [0.5]]),
        ('{a="}", b=1},"x,y",null', [{"a": "}", "b": 1}, "x,y", None]),
    ],
)
def test_a_list_of_values(text, expected):
    assert parse_values(f"key={text}") == ("key", expected)


def test_a_machine_is_addressed_by_its_id():
    plan = changed("machines.flaky.noise.rate=0.05", "machines.good.count=4", "arms.1=0.8")
    bandit = plan.machines["flaky"].bandit
    assert (bandit.noises[0][1].rate, bandit.rewards.means[0, 1]) == (0.05, 0.8)
    assert "good-4" in plan.machines


def test_one_member_of_a_group_changes_alone_and_the_group_keeps_its_name():
    plan = changed('expect.excluded=["good"]', "machines.good-2.link.loss=0.1")
    assert plan.machine_ids == load().machine_ids
    assert [id for id, machine in plan.machines.items() if machine.link] == ["good-2"]
    assert plan.expect.excluded == ("good-1", "good-2", "good-3")


def test_an_id_with_a_dot_is_quoted():
    plan = changed("machines.flaky.id=v1.2 é", 'machines."v1.2 é".noise=null')
    assert not plan.machines["v1.2 é"].faulty


def test_null_removes():
    assert "evil" not in changed("machines.evil=null").machines
    assert not changed("seed=null").seed_given
    assert changed("batch=null", "exclusion.check_every=null") == load()


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("rounds", "write KEY=VALUE"),
        ("a..b=1", "write KEY=VALUE"),
        ("rounds=", "a value is missing"),
        ("rounds=100,000", "as overridden: rounds: must be a whole number"),
        ("rounds.x=1", "rounds is one value"),
        ("ronds=null", 'did you mean "rounds"?'),
        ("rules=none", "belongs under [exclusion]"),
        ("exclusions.rules=none", 'did you mean "exclusion"?'),
        ("machines.flakey.noise.rate=0.1", 'no machine "flakey"; did you mean "flaky"?'),
        ("machines.flaky.noise={kind=defective}", "put the whole option in single quotes"),
        ("arms.5=0.1", "has 5 entries, counted from 0"),
    ],
)
def test_a_bad_setting(setting, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        changed(setting)
