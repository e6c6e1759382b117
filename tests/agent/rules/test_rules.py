import json
import math
import random

import pytest

from banditfleet_agent.exclusion.calibrated import RULES
from banditfleet_core.protocol.messages import Policy
from tests.support.numerics import CUSTOM
from tests.support.scripted import Script, changing, paying

GOOD, POOR, CROSSED = paying(0.8, 0.3), paying(0.1, 0.1), paying(0.3, 0.8)
HIGH = paying(1.0, 1.0)


def always(command):
    return lambda counts, sums: command


def test_the_rules_come_in_their_order():
    assert list(RULES) == ["trailing", "outvoted", "wasteful", "stubborn"]
    assert all(rule.SUMMARY.endswith(".") for rule in RULES.values())


def test_trailing_needs_no_majority():
    script = Script(POOR, GOOD, POOR, POOR, h=1).play(2_000)
    assert script.verdicts == dict.fromkeys(["m0", "m2", "m3"], ("trailing", "excluded"))


def test_trailing_needs_every_command_beaten():
    assert Script(GOOD, GOOD, CROSSED, same_arms=False).play(3_000).verdicts == {}
    assert list(Script(GOOD, GOOD, POOR, same_arms=False).play(3_000).verdicts) == ["m2"]


@pytest.mark.parametrize("faulty", [CROSSED, HIGH])
@pytest.mark.parametrize("drift", [False, True])
def test_outvoted(faulty, drift):
    script = Script(GOOD, GOOD, faulty, allow_drift=drift, tolerance=0.05).play(3_000)
    assert script.verdicts == {"m2": ("outvoted", "excluded")}


@pytest.mark.parametrize(("offset", "convicted"), [(0.05, []), (0.08, ["m2"])])
def test_a_difference_counts_only_beyond_the_tolerance(offset, convicted):
    fleet = GOOD, GOOD, paying(0.8 + offset - 1e-12, 0.3 + offset - 1e-12)
    assert list(Script(*fleet, tolerance=0.05, allow_drift=True).play(3_000).verdicts) == convicted


def test_a_verdict_says_since_when_on_what_by_how_much_and_against_whom():
    stepped = changing(5_010, GOOD, paying(0.95, 0.3))
    script = Script(GOOD, GOOD, GOOD, stepped, GOOD, h=3, allow_drift=True).play(6_000)
    (verdict,) = script.of_kind("excluded")
    figures = json.loads(json.dumps(verdict.detail["evidence"]))
    assert verdict.text.startswith(
        "since about round 5,010 its command 0 has earned 0.15 more than"
    )
    assert (figures["command"], figures["gap"]) == (0, pytest.approx(0.15, abs=1e-4))
    assert figures["span"] == [pytest.approx(5_010, abs=8), verdict.round]
    assert 3 <= len({"m0", "m1", "m2", "m4"} & set(figures["peers"])) == len(figures["peers"])


def test_a_verdict_says_so_if_the_readings_are_frozen():
    chance = random.Random(1)

    def scattered(round, arm):
        return 0.1 + chance.random() / 100

    frozen, moving = Script(GOOD, GOOD, POOR, scattered).play(2_000).of_kind("excluded")
    if frozen.machine != "m2":
        frozen, moving = moving, frozen
    assert frozen.text.endswith("its last 32 rewards were all 0.1, so it is frozen or stuck")
    assert "frozen" not in moving.text


def test_the_lowest_mean_goes_first_and_the_rest_are_suspects_once():
    fleet = paying(0.01, 0.01), paying(0.0, 0.0), paying(0.02, 0.02), *[paying(1.0, 1.0)] * 4
    script = Script(*fleet, h=6).play(1_000)
    assert [(event.machine, event.kind) for event in script.of_kind("excluded", "suspect")] == [
        ("m0", "suspect"),
        ("m1", "excluded"),
        ("m2", "suspect"),
    ]


def test_a_convicted_machine_is_no_longer_a_peer():
    """Two that went one after the other would outvote the two that are left."""
    fleet = [GOOD] * 3 + [HIGH, changing(2_000, GOOD, HIGH), changing(4_000, GOOD, HIGH)]
    assert list(Script(*fleet, h=3).play(6_000).verdicts) == ["m3", "m4", "m5"]


def test_two_that_disagree_with_nobody_to_settle_it_are_named_once():
    for fleet in (GOOD, CROSSED), (GOOD, CROSSED, None):
        script = Script(*fleet, h=2).play(3_000)
        (event,) = script.of_kind("undecided")
        assert (sorted(event.detail["machines"]), script.verdicts) == (["m0", "m1"], {})
    assert not Script(GOOD, GOOD, CROSSED).play(3_000).of_kind("undecided")
    assert not Script(GOOD, GOOD, None).play(3_000).of_kind("undecided")


def test_wasteful():
    (verdict,) = Script(GOOD, h=1, commands={0: always(1)}).play(64).of_kind("suspect")
    assert verdict.detail["rule"] == "wasteful"
    assert "repeated command 1 while another was untried" in verdict.text
    assert verdict.detail["evidence"]["rival"] is None


@pytest.mark.parametrize(("reward", "convicted"), [(0.5906, False), (0.5894, True)])
def test_wasteful_by_hand(reward, convicted):
    # Command 0 has had an index of at least 0.9 + √(4/100) = 1.1 since the last check.
    # Command 1, when last given, had at most S/16 + √(4/16), and 0.01 of slack.
    agent = Script(GOOD, h=1, policy=Policy(name="ct-ucb", exploration=4)).agent
    evidence = agent.evidence
    evidence.checked_counts[0], evidence.checked_sums[0] = (100, 15), (90, 9)
    evidence.record_counts[0], evidence.record_sums[0] = (100, 17), (90, 16 * reward)
    assert bool(agent.rules.check(64)) == convicted


@pytest.mark.parametrize("same_arms", [True, False])
def test_a_machine_stuck_on_a_poor_command_goes_under_a_users_own_policy(same_arms):
    script = Script(GOOD, GOOD, GOOD, policy=CUSTOM, commands={2: always(1)}, same_arms=same_arms)
    assert script.play(3_000).verdicts == {"m2": ("stubborn", "excluded")}


@pytest.mark.parametrize("seed", range(5))
def test_an_own_policy_that_seldom_explores_is_not_stubborn(seed):
    chance = random.Random(seed)

    def nearly_greedy(counts, sums):
        if chance.random() < 0.004:
            return chance.randrange(2)
        return max(range(2), key=lambda k: sums[k] / max(counts[k], 1))

    commands = dict.fromkeys(range(5), nearly_greedy)
    script = Script(*[CROSSED] * 5, h=3, policy=CUSTOM, commands=commands).play(8_000)
    assert script.of_kind("second-chance")
    assert script.verdicts == {}


@pytest.mark.parametrize("seed", range(3))
def test_one_lucky_peer_does_not_make_the_others_stubborn(seed):
    chance = random.Random(seed)

    def nearly_greedy(counts, sums):
        if chance.random() < 0.01:
            return chance.randrange(4)
        return max(range(4), key=lambda k: sums[k] / max(counts[k], 1))

    fleet, commands = [paying(0.1, 0.3, 0.5, 0.9)] * 5, dict.fromkeys(range(5), nearly_greedy)
    assert Script(*fleet, arms=4, h=1, policy=CUSTOM, commands=commands).play(15_000).verdicts == {}


def test_a_stuck_machine_goes_though_its_peers_waver_between_tied_arms():
    commands = dict.fromkeys(range(3), lambda counts, sums: sum(counts) % 3) | {3: always(2)}
    script = Script(*[paying(0.9, 0.9, 0.1)] * 4, arms=3, h=3, policy=CUSTOM, commands=commands)
    assert script.play(5_000).verdicts == {"m3": ("stubborn", "excluded")}


def test_a_textbook_policy_never_meets_an_untried_command_after_its_first_pulls():
    def ucb1(counts, sums):
        if sum(counts) < 2:
            return sum(counts)
        bonus = 2 * math.log(sum(counts))
        return max(range(2), key=lambda k: sums[k] / counts[k] + math.sqrt(bonus / counts[k]))

    commands = dict.fromkeys(range(3), ucb1)
    script = Script(GOOD, GOOD, CROSSED, policy=CUSTOM, commands=commands, tolerance=0.6).play(
        2_000
    )
    assert 0 in [event.detail["command"] for event in script.of_kind("second-chance")]


def test_a_panel_with_too_few_that_answer_is_named():
    script = Script(*[GOOD] * 70, h=50, honest=36)
    state = script.agent.rules.state
    for machine in state.peers[:16]:
        script.machines[machine] = None
    script.machines[state.draw[-1]] = POOR
    assert (len(script.play(640).of_kind("undecided")), script.verdicts) == (1, {})


def test_the_whole_fleet_outvotes_a_panel_that_is_half_faulty():
    script = Script(*[GOOD] * 70, h=36, honest=36)
    state = script.agent.rules.state
    faulty = [*state.peers[:16].tolist(), *state.draw[-18:].tolist()]
    assert state.terms.panel_quorum > 16
    for machine in faulty:
        script.machines[machine] = HIGH
    assert script.play(2_560).verdicts == {f"m{m}": ("outvoted", "excluded") for m in faulty}
    first, *_, last = script.of_kind("excluded")
    assert "more than 36 of the 69 others'" in first.text
    assert last.detail["evidence"]["others"] == 32


def test_nearness_climbs_to_a_verdict():
    script, seen = Script(GOOD, GOOD, changing(640, GOOD, paying(0.7, 0.2))), []
    while not script.verdicts:
        agent = script.play(script.agent.round + 64).agent
        seen.append(agent.rules.standings(agent.round).nearness)
    faulty = [nearness[2] for nearness in seen]
    assert faulty == sorted(faulty)
    assert (faulty[9], faulty[-1]) == (0, 1)
    assert 0.5 < faulty[-2] < 1
    assert {value for nearness in seen for value in nearness[:2]} == {0}
