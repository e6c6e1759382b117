"""Each way of doctoring a history is caught, by the invariant that it breaks."""

from dataclasses import replace

import pytest

from banditfleet.scenario import load
from banditfleet.verification import judge
from banditfleet_agent.journal import Event, Share
from tests.support.chaos import Weather, World
from tests.support.commands import small

EVIL = 3


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """`evil` is excluded, and some machine is unreachable for a while."""
    plan = load(small(rounds=640, exclusion={"check_every": 32}))
    weather, folder = Weather(freeze=0.05, outage_s=12), tmp_path_factory.mktemp("runs")
    histories = (World(plan, weather, seed, folder / f"{seed}.db").play() for seed in range(100))
    return next(
        history
        for history in histories
        if history.summary.excluded == ["evil"] and any(e.kind == "back" for e in history.events)
    )


def with_batches(change):
    def doctor(history):
        batches = list(history.batches())
        return replace(history, batches=change(batches).__iter__)

    return doctor


def with_shares(change):
    """Change the last batch in which nobody was silent."""

    def doctor(batches):
        at = max(n for n, batch in enumerate(batches) if all(s.rewards for s in batch.shares))
        batches[at] = batches[at]._replace(shares=change(batches[at].shares))
        return batches

    return with_batches(doctor)


def with_share(**changes):
    def doctor(shares):
        changed = {field: change(getattr(shares[0], field)) for field, change in changes.items()}
        return [shares[0]._replace(**changed), *shares[1:]]

    return with_shares(doctor)


def with_opening(**changes):
    return with_batches(
        lambda b: [*b[:-1], b[-1]._replace(opening=b[-1].opening._replace(**changes))]
    )


def with_events(kind, change):
    def doctor(history):
        events = [change(event) if event.kind == kind else event for event in history.events]
        return replace(history, events=list(filter(None, events)))

    return doctor


def with_summary(**changes):
    return lambda history: replace(history, summary=history.summary.model_copy(update=changes))


def with_evil(**changes):
    def doctor(history):
        machines = history.summary.machines
        evil = machines["evil"].model_copy(update=changes)
        return with_summary(machines=machines | {"evil": evil})(history)

    return doctor


def merge_two_batches(batches):
    return [batches[0]._replace(opening=batches[0].opening._replace(last=64)), *batches[2:]]


def add_third_pull(shares):
    return [*shares, Share(EVIL, shares[0].rounds[:1])]


def frame_an_honest_machine(history):
    framed = Event(640, "excluded", "good-1", "", {"rule": "trailing"})
    return replace(history, events=[*history.events, framed])


def swap_two_rewards(rewards):
    """No count and no sum changes."""
    return sorted(rewards)


def repeat_last(entries):
    return [*entries, entries[-1]]


DOCTORS = {
    "every round is recorded once": [
        (with_batches(lambda b: b[:3] + b[4:]), "Rounds 97 to 128: no record"),
        (with_batches(lambda b: b[:4] + b[3:]), "Rounds 97 to 128: recorded twice"),
        (with_batches(merge_two_batches), "skips the check at 32"),
        (with_opening(last=10**12), "has only 640"),
        (with_opening(last="x"), "ends at 'x'"),
    ],
    "every pull is counted once": [
        (with_shares(repeat_last), "has two entries"),
        (with_shares(add_third_pull), "has 3 pulls, and h is 2"),
        (with_share(rounds=repeat_last), "has a round twice"),
        (with_share(rounds=lambda rounds: [1, *rounds[1:]]), "rounds of another batch"),
        (with_share(rewards=repeat_last), "rewards for"),
        (with_share(commands=lambda _: None), "has 0 commands"),
        (with_share(pulled=repeat_last), "pulled arms for"),
        (with_share(rewards=lambda rewards: [7.0, *rewards[1:]]), "7.0 is impossible"),
        (with_share(rewards=lambda rewards: [float("nan"), *rewards[1:]]), "nan is impossible"),
        (with_share(commands=lambda commands: [3, *commands[1:]]), "3 is impossible"),
        (with_share(machine=lambda _: -1), "-1 is impossible"),
        (with_opening(returned=(9,)), "9 is impossible"),
    ],
    "no excluded machine is selected": [
        (with_share(machine=lambda _: EVIL), "evil was excluded at round"),
    ],
    "selection follows from the seed": [
        (with_shares(lambda shares: shares[1:]), "which has no entry for it"),
        (lambda history: replace(history, plan=history.plan.with_seed(8)), "Round"),
    ],
    "silence is recorded as such": [
        (with_events("unreachable", lambda _: None), "should be recorded as unreachable"),
        (with_events("back", lambda event: replace(event, round=1)), "is recorded as back"),
        (with_shares(lambda s: [Share(*s[0][:2]), *s[1:]]), "should be recorded as unreachable"),
        (with_opening(returned=(EVIL,)), "was excluded or never away"),
    ],
    "verdicts follow from the evidence": [
        (frame_an_honest_machine, "good-1 is recorded as excluded by the rule trailing"),
        (with_events("excluded", lambda _: None), "evil should be recorded as excluded"),
        (with_events("excluded", lambda e: replace(e, round=e.round - 32)), "do not bear out"),
        (with_events("excluded", lambda e: replace(e, kind="suspect")), "recorded as suspect"),
        (
            with_events("excluded", lambda e: replace(e, detail=e.detail | {"rule": "wasteful"})),
            "by the rule wasteful",
        ),
        (
            with_events("excluded", lambda e: replace(e, detail=e.detail | {"evidence": {}})),
            "the figures against evil are wrong",
        ),
    ],
    "emulated pulls can be replayed": [
        (with_share(rewards=swap_two_rewards), "the scenario's machine gives"),
        (with_share(pulled=lambda pulled: [2] * len(pulled)), "the scenario's machine gives"),
    ],
    "the summary adds up": [
        (with_summary(missed=0), "which is not rounds·h"),
        (with_summary(pulls=1_280, missed=0), "pulls is 1280 in the summary"),
        (with_summary(reward=1.0), "reward is 1.0"),
        (with_summary(regret=0.0), "regret is 0.0"),
        (with_summary(regret=None), "regret is None"),
        (with_summary(best_arm="2"), "best_arm is '2'"),
        (with_summary(seed=8), "seed is 8"),
        (with_summary(resumed_at=[64]), "resumed_at is [64]"),
        (with_summary(outcome="all-excluded"), "outcome is 'all-excluded'"),
        (with_summary(machines={}), "machines.good-1 is None"),
        (with_evil(status="active"), "machines.evil.status"),
        (with_evil(excluded_at=1), "machines.evil.excluded_at"),
        (with_evil(commands=[0, 0, 0]), "machines.evil.commands"),
        (with_batches(lambda batches: batches[:-1]), "outcome is 'completed'"),
    ],
}


def test_a_true_history_is_sound(history):
    verification = judge(history)
    assert verification.findings == {invariant: [] for invariant in DOCTORS}
    assert verification
    assert verification.finished


@pytest.mark.parametrize(
    ("invariant", "doctor", "account"),
    [
        pytest.param(invariant, doctor, account, id=account)
        for invariant, doctors in DOCTORS.items()
        for doctor, account in doctors
    ],
)
def test_a_doctored_history_is_caught(history, invariant, doctor, account):
    verification = judge(doctor(history))
    assert not verification
    assert account in " ".join(verification.violations[invariant])


def test_a_history_that_stops_early_is_sound_so_far(history):
    batches = list(history.batches())[:8]
    events = [event for event in history.events if event.round < 256]
    events += [event for event in history.verdicts if event.round == 256]
    verification = judge(replace(history, batches=batches.__iter__, events=events, summary=None))
    assert verification, str(verification)
    assert not verification.finished
