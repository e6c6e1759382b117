import pytest

from banditfleet.scenario.faults import VERBS
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.expectations import expectations
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.tasks.fleet.views.display import answer
from banditfleet_agent.events import FaultApplied, Injected, read_event
from tests.support.commands import banditfleet, small, summary_of, write

WORST = {"kind": "corrupted", "attack": "worst-arm"}
TURNS = [{"id": "good", "count": 3}, {"id": "evil", "noise": WORST | {"after": 1_000}}]


@pytest.fixture(scope="module")
def summary():
    """With round figures, so that each limit can be tried on both of its sides."""
    played = inprocess.play(load(small(machines=TURNS)))
    evil = played.machines["evil"].model_copy(update={"status": "excluded", "excluded_at": 1_300})
    figures = {"regret": 500.0, "missed": 10, "machines": played.machines | {"evil": evil}}
    return played.model_copy(update=figures)


def unmet(summary, events=(), machines=TURNS, faults=(), **expect):
    plan = load(small(machines=machines, faults=list(faults), expect=expect))
    return [str(each) for each in expectations(plan, summary, events) if not each.held]


def test_each_limit_is_met_when_it_is_reached(summary):
    limits = {"max_regret": 500, "max_missed": 10, "caught_within": {"evil": 300}}
    assert unmet(summary, excluded=["evil"], **limits) == []


@pytest.mark.parametrize(
    ("expect", "account"),
    [
        ({"excluded": []}, "excluded: expected nobody, but got evil."),
        ({"excluded": ["evil", "good-1"]}, "expected evil, good-1, but got evil."),
        ({"active": ["good", "evil"]}, "expected evil to end active, but it ended excluded."),
        ({"max_regret": 499.9}, "max_regret: expected at most 499.9, but the regret was 500.0."),
        ({"max_missed": 9}, "max_missed: expected at most 9, but 10 pulls were missed."),
        ({"max_missed": 0}, "max_missed: expected at most 0, but 10 pulls were missed."),
        ({"caught_within": {"evil": 299}}, "of turning after round 1,000, but it took 300."),
        ({"caught_within": {"good-1": 2_000}}, "but it never was."),
    ],
)
def test_an_unmet_expectation_gets_a_plain_account(summary, expect, account):
    [found] = unmet(summary, **expect)
    assert found.endswith(account)


def test_a_run_with_no_regret_does_not_meet_a_limit_on_it(summary):
    [found] = unmet(summary.model_copy(update={"regret": None}), max_regret=1e9)
    assert "no ground truth" in found


def test_a_machine_turns_by_the_schedule_or_by_hand(summary):
    honest = {"machines": [{"id": "good", "count": 3}, {"id": "evil"}]}
    honest["caught_within"] = {"evil": 100}

    def scheduled(at):
        return [{"at": at, "do": "set-noise", "target": "evil", "noise": WORST}]

    assert unmet(summary, faults=scheduled(1_200), **honest) == []
    assert "while still honest" in unmet(summary, faults=scheduled(1_300), **honest)[0]
    turned = Injected(1_200, "evil", "", WORST)
    assert unmet(summary, [turned], **honest) == []
    stayed_honest = Injected(10, "evil", "", {})
    assert unmet(summary, [stayed_honest, turned], **honest) == []
    turns_later = Injected(10, "evil", "", WORST | {"after": 1_200})
    assert unmet(summary, [turns_later], **honest) == []


def story(*steps):
    """What happened to good-1, as pairs of a round and a verb or an event's kind."""
    return [
        FaultApplied(at, "good-1", "", what)
        if what in VERBS
        else read_event(at, what, "good-1", "", {"rule": "trailing"})
        for at, what in steps
    ]


OUTAGE = (100, "kill"), (100, "unreachable"), (300, "restart")


@pytest.mark.parametrize(
    ("steps", "explained"),
    [
        ([(300, "unreachable")], False),
        ([(300, "unreachable"), (400, "back")], True),
        ([(300, "unreachable"), (400, "excluded")], True),
        (OUTAGE[:2], True),
        (OUTAGE, False),
        ([*OUTAGE, (300, "back"), (300, "unreachable")], False),
        ([(1_990, "freeze"), (1_990, "unreachable"), (1_995, "thaw")], True),  # it still sits out
        ([(1_990, "freeze"), (1_995, "thaw"), (1_995, "unreachable")], False),
    ],
)
def test_a_machine_may_end_silent_only_if_a_fault_explains_it(summary, steps, explained):
    events = story(*steps)
    assert (unmet(summary, events) == []) == explained
    assert unmet(summary, events, active=[]) == []
    said = " ".join(answer(load(small(machines=TURNS)), summary, events))
    assert ("good-1 did not answer, and no fault explains it" in said) != explained


@pytest.mark.parametrize(
    ("steps", "since", "took", "but"),
    [
        ([*OUTAGE, (320, "back")], 300, 20, "it took 20"),
        (OUTAGE, 300, 1_700, "it never was"),
        ([*OUTAGE, (350, "freeze"), (900, "thaw"), (910, "back")], 300, 50, "it took 50"),
        ([(500, "unreachable"), (512, "back")], 500, 12, "it took 12"),
    ],
)
def test_back_within_counts_the_silence_that_no_fault_causes(summary, steps, since, took, but):
    events = story(*steps)
    assert unmet(summary, events, active=[], back_within={"good": took}) == []
    [found] = unmet(summary, events, active=[], back_within={"good": took - 1})
    assert found.endswith(
        f"good-1 to be back within {took - 1:,} rounds of round {since}, but {but}."
    )


def test_the_command_exits_with_1_and_names_each_unmet_expectation(tmp_path):
    scenario = write(tmp_path, small(expect={"excluded": [], "max_regret": 1, "max_missed": 0}))
    done = banditfleet("run", scenario, "--json", cwd=tmp_path)
    assert (done.returncode, summary_of(done)["outcome"]) == (1, "completed")
    said = " ".join(done.stderr.split())
    assert "excluded: expected nobody, but got evil." in said
    assert "max_regret: expected at most 1," in said
    assert "Met expectation, max_missed: 0, of at most 0." in said
