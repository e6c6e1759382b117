"""Users are told when their faults break the premise of the guarantee, and what to set."""

import asyncio
import json
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from banditfleet import run, simulate, verify
from banditfleet.scenario.faults import Fault
from banditfleet.scenario.loading import load
from banditfleet.testing import PremiseWarning
from banditfleet_agent.agent import Agent
from banditfleet_agent.comparison.peers import seat_peers
from banditfleet_agent.comparison.state import new_state
from banditfleet_core.protocol.topics import OPERATOR_USER
from banditfleet_machines.noise import Noise
from tests.support.commands import banditfleet, small, write

STUCK = {"kind": "stuck-reward", "value": 1}
FLAKY = {"kind": "defective", "rate": 0.5}
LAPSED = "The guarantee for honest machines does not hold, since "
TOO_FEW = f"{LAPSED}2 of 5 machines stay honest and the rules count on 3; set exclusion.honest = 2."
ONE_LIAR = (
    f"{LAPSED}1 of 5 machines falsifies rewards, enough to convict while the rules count on "
    "1 honest; set exclusion.honest = 2."
)


def fleet(*noises, size=5, h=3, **keys):
    machines = [{"id": f"bad-{n}", "noise": noise} for n, noise in enumerate(noises)]
    return small(h=h, machines=[{"id": "node", "count": size - len(noises)}, *machines], **keys)


def set_noise(noise, at=100):
    return [{"at": at, "do": "set-noise", "target": "node-1", "noise": noise}]


def injected(*noises):
    return [Fault(at, "set-noise", "node-1", noise=Noise(**n)) for at, n in enumerate(noises, 1)]


@pytest.mark.parametrize(
    ("scenario", "breach"),
    [
        (fleet(FLAKY, FLAKY), None),
        (fleet(FLAKY, FLAKY, FLAKY), TOO_FEW),
        (fleet(FLAKY, FLAKY, faults=set_noise(FLAKY)), TOO_FEW),
        (fleet(FLAKY, FLAKY, FLAKY | {"rate": 0}), None),
        (fleet(FLAKY, FLAKY, FLAKY | {"after": 1_999}), TOO_FEW),
        (fleet(FLAKY, FLAKY, FLAKY | {"after": 2_000}), None),
        (fleet(FLAKY, FLAKY, FLAKY, FLAKY, h=1), None),
        (fleet(STUCK, STUCK, h=1), None),  # the default is then a majority
        (fleet(STUCK, h=1, exclusion={"honest": 1}), ONE_LIAR),
        (fleet(STUCK, FLAKY, FLAKY, h=2), None),
        (fleet(FLAKY, FLAKY, FLAKY, exclusion={"rules": "paper"}), None),
        (fleet(FLAKY, FLAKY, FLAKY, exclusion={"rules": "none"}), None),
    ],
)
def test_a_scenario(scenario, breach):
    assert load(scenario).breach() == breach


def test_no_key_is_offered_where_none_would_help():
    breach = load(fleet(STUCK, STUCK, FLAKY, h=2)).breach()
    assert breach.endswith("exclusion.honest covers that, so keep more machines honest.")


def test_a_panel_is_swayed_by_fewer_liars():
    def breach(size):
        return load(fleet(*[STUCK] * 5, size=size, exclusion={"honest": 10})).breach()

    assert breach(64) is None
    assert breach(80).endswith("set exclusion.honest = 15.")  # 15 of 80 are 6 of 32


@pytest.mark.parametrize(
    ("noise", "breach"),
    [
        ({"kind": "offset", "by": 0.1}, ONE_LIAR),
        ({"kind": "frozen"}, ONE_LIAR),
        ({"kind": "dead-arm", "arm": 0}, None),
    ],
)
def test_which_failing_sensors_falsify(noise, breach):
    assert load(fleet(h=1)).breach(injected(noise)) == breach


@pytest.mark.parametrize(
    ("arms", "exclusion", "words"),
    [
        ([0.1, 0.5, 0.9], {}, None),
        ([0.1, 0.5, 0.9], {"same_arms": True}, "differ by 0.8; set exclusion.same_arms = false."),
        ([0.7, 0.5, 0.1], {"same_arms": True}, "differ by 0.2; set exclusion.tolerance = 0.2."),
        ([0.7, 0.5, 0.1], {"same_arms": True, "tolerance": 0.2}, None),
        ([0.1, 0.5, 0.7], {}, "best arms differ by 0.2; set exclusion.tolerance = 0.2."),
        ([0.1, 0.5, 0.7], {"tolerance": 0.2}, None),
    ],
)
def test_honest_machines_with_their_own_arms(arms, exclusion, words):
    machines = [{"id": "node", "count": 3}, {"id": "other", "arms": arms}]
    breach = load(small(machines=machines, exclusion=exclusion)).breach()
    assert breach.endswith(words) if words else breach is None


@pytest.mark.parametrize(
    ("size", "honest"), [(5, 1), (6, 3), (64, 20), (65, 1), (65, 3), (200, 90)]
)
def test_it_breaks_when_the_liars_make_up_the_agents_own_quorum(size, honest):
    def plan(liars):
        return load(fleet(*[STUCK] * liars, size=size, exclusion={"honest": honest}))

    agent = Agent(plan(0).agent)
    state = new_state(plan(0).agent, agent.evidence, agent.roster)
    seat_peers(state)
    needed = int(state.quorum[0]["trailing"])
    assert plan(needed - 1).breach() is None
    assert "enough to convict" in plan(needed).breach()


def test_a_cure_counts_only_if_it_comes_before_the_machine_turns():
    plan = load(fleet(h=1))
    assert plan.breach(injected(STUCK, {})) == ONE_LIAR
    assert plan.breach(injected(STUCK | {"after": 100}, {})) is None


@settings(max_examples=60)
@given(st.lists(st.sampled_from([STUCK, FLAKY]), max_size=6), st.integers(1, 7))
def test_the_fix_that_is_named_restores_the_premise(noises, honest):
    def breach(honest):
        return load(fleet(*noises, size=7, exclusion={"honest": honest})).breach()

    if fix := re.search(r"set exclusion.honest = (\d)", breach(honest) or ""):
        assert breach(int(fix[1])) is None
    elif breach(honest):
        assert all(map(breach, range(1, 8)))


def test_a_run_says_so_at_its_start_at_its_end_and_in_its_report(tmp_path):
    scenario = write(tmp_path, fleet(FLAKY, FLAKY, faults=set_noise(FLAKY), rounds=200))
    done = banditfleet("run", scenario, "--out", "run", cwd=tmp_path)
    assert done.returncode == 0
    assert f"Round 0  premise  {TOO_FEW}" in done.stdout + done.stderr
    assert TOO_FEW in done.stdout.splitlines()
    assert verify(tmp_path / "run")
    banditfleet("report", "run", cwd=tmp_path)
    page = (tmp_path / "run" / "report.html").read_text("utf-8").replace("\xa0", " ")
    assert page.count(TOO_FEW) == 2  # in the answer, and among the events


def test_a_sound_run_says_nothing():
    assert "premise" not in [event.kind for event in run(small(rounds=100)).events]


def test_a_sweep_names_the_settings_that_break_it(tmp_path):
    scenario = fleet(FLAKY, FLAKY, FLAKY, rounds=100)
    assert simulate(scenario, vary={"h": [2, 3]}, universal=True).warnings == [f"h = 3: {TOO_FEW}"]
    done = banditfleet("simulate", write(tmp_path, scenario), "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["finished"]
    assert done.stderr.strip() == TOO_FEW


async def test_a_test_is_warned_by_the_injection_that_breaks_it(start_fleet):
    with warnings.catch_warnings(action="error", category=PremiseWarning):
        running = await start_fleet(fleet(h=1, rounds=400))
        await running.inject("node-2", **FLAKY)
    await running.advance(to=100)
    with pytest.warns(PremiseWarning, match=re.escape(ONE_LIAR)):
        await running.inject("node-1", **STUCK)
    await running.advance(to=200)
    await running.kill("agent", for_s=0)
    result = await running.finish()  # which verifies the record
    [event] = [event for event in result.events if event.kind == "premise"]
    assert (event.text, 100 < event.round <= 200) == (ONE_LIAR, True)
    assert ONE_LIAR in result.answer


async def test_a_test_is_warned_of_its_scenario(start_fleet):
    with pytest.warns(PremiseWarning, match=re.escape(TOO_FEW)):
        await start_fleet(fleet(FLAKY, FLAKY, FLAKY))


async def test_the_inject_command_says_so_before_an_honest_machine_is_excluded(start_fleet):
    running = await start_fleet(fleet(h=1, rounds=100_000, round_s=0.001, batch=16))
    url = running.endpoint(OPERATOR_USER).url
    playing = asyncio.ensure_future(running.wait_for_exclusion("node-1"))

    async def inject(id, noise):
        command = "inject", id, "--noise", noise, "--broker", url, "--fleet", running.name
        done = await asyncio.to_thread(banditfleet, *command, cwd=running.folder)
        return done.returncode, done.stderr.strip()

    assert await inject("node-2", '{kind="defective", rate=0.01}') == (0, "")
    assert await inject("node-3", '{kind="stuck-reward", value=1}') == (0, ONE_LIAR)
    assert (await playing).detail["rule"] == "trailing"  # which is what it warned of
