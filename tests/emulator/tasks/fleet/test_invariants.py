"""Each way of doctoring a history is caught, by the invariant that it breaks."""

from dataclasses import replace

import pytest

from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.verify.invariants import check_run
from banditfleet_agent.events import Convicted, Excluded, ScenarioChanged, Suspected, read_event
from banditfleet_agent.journal import MachineBatch
from tests.support.chaos import Weather, World
from tests.support.commands import eventful, small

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


def with_entries(change):
    """Change the last batch in which several machines played, and none was silent."""

    def doctor(batches):
        at = max(
            n
            for n, (_, entries, *_) in enumerate(batches)
            if len(entries) > 1 and all(entry.rewards for entry in entries)
        )
        batches[at] = batches[at]._replace(entries=change(batches[at].entries))
        return batches

    return with_batches(doctor)


def with_entry(**changes):
    def doctor(entries):
        changed = {field: change(getattr(entries[0], field)) for field, change in changes.items()}
        return [entries[0]._replace(**changed), *entries[1:]]

    return with_entries(doctor)


def with_opening(**changes):
    return with_batches(
        lambda b: [*b[:-1], b[-1]._replace(header=b[-1].header._replace(**changes))]
    )


def with_last(**changes):
    return with_batches(lambda b: [*b[:-1], b[-1]._replace(**changes)])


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
    return [batches[0]._replace(header=batches[0].header._replace(last=64)), *batches[2:]]


def add_third_pull(entries):
    return [*entries, MachineBatch(EVIL, entries[0].rounds[:1])]


def frame_an_honest_machine(history):
    framed = Excluded(640, "good-1", "", "trailing")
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
        (with_entries(repeat_last), "has two entries"),
        (with_entries(add_third_pull), "has 3 pulls, and h is 2"),
        (with_entry(rounds=repeat_last), "has a round twice"),
        (with_entry(rounds=lambda rounds: [1, *rounds[1:]]), "rounds of another batch"),
        (with_entry(rewards=repeat_last), "rewards for"),
        (with_entry(commands=lambda _: None), "has 0 commands"),
        (with_entry(pulled=repeat_last), "pulled arms for"),
        (with_entry(rewards=lambda rewards: [7.0, *rewards[1:]]), "7.0 is impossible"),
        (with_entry(rewards=lambda rewards: [float("nan"), *rewards[1:]]), "nan is impossible"),
        (with_entry(commands=lambda commands: [3, *commands[1:]]), "3 is impossible"),
        (with_entry(machine=lambda _: -1), "-1 is impossible"),
        (with_opening(returned=(9,)), "9 is impossible"),
    ],
    "late replies were awaited": [
        (with_opening(busy=(0,)), "good-1 is left out as busy, with no request open"),
        (with_last(late=(MachineBatch(0, [1], [0], [1.0]),)), "a late entry that was not awaited"),
        (with_last(excused=(EVIL,)), "evil is excused, but was not silent"),
    ],
    "no excluded machine is selected": [
        (with_entry(machine=lambda _: EVIL), "evil was excluded at round"),
    ],
    "selection follows from the seed": [
        (with_entries(lambda entries: entries[1:]), "which has no entry for it"),
        (lambda history: replace(history, plan=history.plan.with_seed(8)), "Round"),
    ],
    "silence is recorded as such": [
        (with_events("unreachable", lambda _: None), "should be recorded as unreachable"),
        (with_events("back", lambda event: replace(event, round=1)), "is recorded as back"),
        (
            with_entries(lambda s: [MachineBatch(*s[0][:2]), *s[1:]]),
            "should be recorded as unreachable",
        ),
        (with_opening(returned=(EVIL,)), "was excluded or never away"),
    ],
    "readmissions are recorded": [
        (with_opening(readmitted=(0,)), "good-1 is readmitted, but had no verdict"),
    ],
    "changes are recorded": [
        (
            lambda history: replace(
                history, events=[*history.events, ScenarioChanged(9, None, "", [], [], {})]
            ),
            "a change that never was",
        ),
    ],
    "verdicts follow from the evidence": [
        (frame_an_honest_machine, "good-1 is recorded as excluded by the rule trailing"),
        (with_events("excluded", lambda _: None), "evil should be recorded as excluded"),
        (with_events("excluded", lambda e: replace(e, round=e.round - 32)), "do not bear out"),
        (with_events("excluded", lambda e: Suspected(**vars(e))), "recorded as suspect"),
        (
            with_events("excluded", lambda e: replace(e, rule="wasteful")),
            "by the rule wasteful",
        ),
        (
            with_events("excluded", lambda e: replace(e, evidence={})),
            "the figures against evil are wrong",
        ),
    ],
    "emulated pulls can be replayed": [
        (with_entry(rewards=swap_two_rewards), "the scenario's machine gives"),
        (with_entry(pulled=lambda pulled: [2] * len(pulled)), "the scenario's machine gives"),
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
    verification = check_run(history)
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
    verification = check_run(doctor(history))
    assert not verification
    assert account in " ".join(verification.violations[invariant])


@pytest.fixture(scope="module")
def eventful_history(tmp_path_factory):
    history = World(load(eventful()), Weather(), 0, tmp_path_factory.mktemp("runs") / "db").play()
    assert (verification := check_run(history)), str(verification)
    return history


def with_event(*fields):
    return lambda history: replace(history, events=[*history.events, read_event(*fields)])


def with_command(command):
    return with_events("second-chance", lambda e: replace(e, command=command))


@pytest.mark.parametrize(
    ("doctor", "account"),
    [
        (with_events("second-chance", lambda _: None), "should be recorded as given a second"),
        (with_event(320, "second-chance", "good-1", "", {"command": None}), "good-1 is recorded"),
        (with_event(960, "second-chance", "good-1", "", {"command": 1}), "good-1 is recorded"),
        (
            with_event(7, "second-chance", None, "", {"command": None}),
            "None is recorded as given a second chance",
        ),
        (with_events("second-chance", lambda e: replace(e, round=e.round + 16)), "not bear out"),
        (
            with_events("second-chance", lambda e: replace(e, command=None)),
            "on every command, which",
        ),
        *((with_command(c), f"on command {c!r}, which") for c in (2, 9, -1, "0", [0, 1], 0.5, {})),
        (with_events("unreachable", lambda _: None), "should be recorded as sitting out"),
        (with_events("unreachable", lambda e: replace(e, cause=None)), "recorded as sitting out"),
        (
            with_event(960, "unreachable", "good-1", "", {"cause": "failed reads"}),
            "is recorded as sitting out",
        ),
    ],
)
def test_a_forged_or_missing_decision_is_caught(eventful_history, doctor, account):
    violations = check_run(doctor(eventful_history)).violations
    assert account in " ".join(violations["verdicts follow from the evidence"])


def test_a_wrong_count_of_failed_reads_is_caught(eventful_history):
    machines = eventful_history.summary.machines
    hidden = machines | {"dying": machines["dying"].model_copy(update={"failed": 0})}
    [violation] = check_run(with_summary(machines=hidden)(eventful_history)).violations[
        "the summary adds up"
    ]
    assert violation.startswith("machines.dying.failed is 0 in the summary")


def test_a_history_that_stops_early_is_sound_so_far(history):
    batches = list(history.batches())[:8]
    events = [event for event in history.events if event.round < 256]
    events += [e for e in history.events if isinstance(e, Convicted) and e.round == 256]
    verification = check_run(
        replace(history, batches=batches.__iter__, events=events, summary=None)
    )
    assert verification, str(verification)
    assert not verification.finished
