import pytest

from banditfleet import socketless
from banditfleet.expectations import unmet
from banditfleet.scenario import load
from banditfleet_agent.journal import Event
from tests.support.commands import banditfleet, small, summary_of, write

WORST = {"kind": "corrupted", "attack": "worst-arm"}
TURNS = [{"id": "good", "count": 3}, {"id": "evil", "noise": WORST | {"after": 1_000}}]


@pytest.fixture(scope="module")
def summary():
    """With round figures, so that each limit can be tried on both of its sides."""
    played = socketless.play(load(small(machines=TURNS)))
    evil = played.machines["evil"].model_copy(update={"status": "excluded", "excluded_at": 1_300})
    figures = {"regret": 500.0, "missed": 10, "machines": played.machines | {"evil": evil}}
    return played.model_copy(update=figures)


def accounts(summary, events=(), machines=TURNS, faults=(), **expect):
    return unmet(
        load(small(machines=machines, faults=list(faults), expect=expect)), summary, events
    )


def test_each_limit_is_met_when_it_is_reached(summary):
    limits = {"max_regret": 500, "max_missed": 10, "caught_within": {"evil": 300}}
    assert accounts(summary, excluded=["evil"], **limits) == []


@pytest.mark.parametrize(
    ("expect", "account"),
    [
        ({"excluded": []}, "excluded: expected nobody, but got evil."),
        ({"excluded": ["evil", "good-1"]}, "expected evil, good-1, but got evil."),
        ({"max_regret": 499.9}, "max_regret: expected at most 499.9, but the regret was 500.0."),
        ({"max_missed": 9}, "max_missed: expected at most 9, but 10 pulls were missed."),
        ({"max_missed": 0}, "max_missed: expected at most 0, but 10 pulls were missed."),
        ({"caught_within": {"evil": 299}}, "of turning after round 1,000, but it took 300."),
        ({"caught_within": {"good-1": 2_000}}, "but it never was."),
    ],
)
def test_an_unmet_expectation_gets_a_plain_account(summary, expect, account):
    [found] = accounts(summary, **expect)
    assert found.endswith(account)


def test_a_run_with_no_regret_does_not_meet_a_limit_on_it(summary):
    [found] = accounts(summary.model_copy(update={"regret": None}), max_regret=1e9)
    assert "no ground truth" in found


def test_a_machine_turns_by_the_schedule_or_by_hand(summary):
    honest = {"machines": [{"id": "good", "count": 3}, {"id": "evil"}]}
    honest["caught_within"] = {"evil": 100}

    def scheduled(at):
        return [{"at": at, "do": "set-noise", "target": "evil", "noise": WORST}]

    assert accounts(summary, faults=scheduled(1_200), **honest) == []
    assert "while still honest" in accounts(summary, faults=scheduled(1_300), **honest)[0]
    turned = Event(1_200, "injected", "evil", "", WORST)
    assert accounts(summary, [turned], **honest) == []
    stayed_honest = Event(10, "injected", "evil", "", {})
    assert accounts(summary, [stayed_honest, turned], **honest) == []
    turns_later = Event(10, "injected", "evil", "", WORST | {"after": 1_200})
    assert accounts(summary, [turns_later], **honest) == []


def test_the_command_exits_with_1_and_names_each_unmet_expectation(tmp_path):
    scenario = write(tmp_path, small(expect={"excluded": [], "max_regret": 1, "max_missed": 0}))
    done = banditfleet("run", scenario, "--json", cwd=tmp_path)
    assert (done.returncode, summary_of(done)["outcome"]) == (1, "completed")
    said = " ".join(done.stderr.split())
    assert "excluded: expected nobody, but got evil." in said
    assert "max_regret: expected at most 1," in said
    assert "max_missed" not in said
