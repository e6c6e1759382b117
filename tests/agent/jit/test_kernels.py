"""A kernel knows whether it is cached, and the agent compiles only what a run gains from."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import NamedTuple

import numba
import numpy as np
import pytest

import banditfleet
from banditfleet.record.folder import read
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.resuming import ResumedAgent
from banditfleet.tasks.fleet.simulator.simulation import kernels, simulate_seeds
from banditfleet_agent.agent import Agent
from banditfleet_agent.exclusion import calibrated
from banditfleet_agent.jit.kernels import LOAD_S, Kernel
from tests.support.commands import small

STEP = 1


class Inner(NamedTuple):
    total: np.ndarray


class Outer(NamedTuple):
    step: float
    inner: Inner


def add(outer):
    outer.inner.total[0] += outer.step * STEP
    return outer.inner.total[0]


def sample(step=0.0, start=0.0):
    return Outer(step, Inner(np.array([start])))


def in_a_new_process():
    return Kernel(add, compile_s=1.0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_it_is_at_hand_until_its_source_changes_or_its_cache_goes(cache, monkeypatch):
    first, announced = in_a_new_process(), []
    assert not first.is_at_hand()
    assert first.loaded_for(sample()) is None
    for kernel in first, in_a_new_process():
        fast = kernel.compiled_for(sample(), announce=lambda: announced.append(1))
        assert [fast(sample(step, 10.0)) for step in (1.0, 2.0)] == [11.0, 12.0]
    assert announced == [1]
    with monkeypatch.context() as edited:
        edited.setitem(globals(), "STEP", 2)
        assert not in_a_new_process().is_at_hand()
    assert in_a_new_process().is_at_hand()
    for file in cache.rglob("*.nb?"):
        file.unlink()
    assert not in_a_new_process().is_at_hand()


@pytest.mark.usefixtures("cache")
def test_threads_that_ask_together_compile_once():
    kernel, announced, together = in_a_new_process(), [], Barrier(4)

    def ask(step):
        together.wait()
        return kernel.compiled_for(sample(), announce=lambda: announced.append(1))(sample(step))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, [1.0, 2.0, 3.0, 4.0])) == [1.0, 2.0, 3.0, 4.0]
    assert announced == [1]


def test_losses_add_up_over_processes_and_a_damaged_note_is_no_error(cache):
    for seconds in LOAD_S / 2, LOAD_S + 1, LOAD_S + 2:
        in_a_new_process().add_loss(seconds)
    assert in_a_new_process().lost_s() == pytest.approx(3)
    (note,) = cache.iterdir()
    for damage in b"", b"\xff", b"[]", note.read_bytes()[:-3]:
        note.write_bytes(damage)
        assert (in_a_new_process().lost_s(), in_a_new_process().is_at_hand()) == (0, False)


def test_with_nowhere_to_write_a_process_still_counts_its_own_losses(cache):
    cache.touch()
    kernel = in_a_new_process()
    kernel.add_loss(LOAD_S + 1)
    assert kernel.lost_s() == pytest.approx(1)


class WouldCompileError(Exception):
    pass


@pytest.fixture
def first_use(cache, monkeypatch):
    """The checks are in no cache, and the test ends where the agent would wait for them."""

    def announce():
        raise WouldCompileError

    checks = Kernel(calibrated.take_step, compile_s=calibrated.CHECKS.compile_s)
    monkeypatch.setattr(calibrated, "CHECKS", checks)
    monkeypatch.setattr(calibrated, "_announce_compiling", announce)


def compiles(**overrides):
    plan = load(overrides=overrides)
    try:
        Agent(plan.agent).rules.prepare(plan.agent.rounds, live=True, binary=plan.may_be_binary)
    except WouldCompileError:
        return True
    return False


@pytest.mark.usefixtures("first_use")
def test_a_first_run_compiles_only_if_its_checks_would_take_longer():
    large = {"machines.good.count": 98, "h": 60}
    assert not compiles()
    assert compiles(rounds=2_000_000)
    assert not compiles(rounds=2_000_000, round_s=1)
    assert not compiles(rounds=500_000)
    assert compiles(rounds=500_000, reward_sd=0.1)
    assert not compiles(rounds=200, **large)
    assert compiles(rounds=20_000, **large)
    assert compiles(rounds=20_000, round_s=0.01, **large)


def fleet_of(machines, arms):
    return {"machines.good.count": machines - 2, "h": machines, "arms": [0.9] + [0.5] * (arms - 1)}


@pytest.mark.usefixtures("first_use")
def test_an_endless_paced_run_goes_by_its_worst_check():
    assert compiles(rounds=10**9, round_s=1, **fleet_of(100, 16))
    assert not compiles(rounds=10**9, round_s=5, **fleet_of(100, 16))


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(("rounds", "round_s"), [(10**9, 5), (10**9, 3_600), (64, 0)])
def test_a_check_that_could_outlast_the_keepalive_is_always_compiled(rounds, round_s):
    assert compiles(rounds=rounds, round_s=round_s, **fleet_of(300, 16))


@pytest.mark.usefixtures("first_use")
def test_without_numba_a_run_warns_of_such_a_check(monkeypatch, caplog):
    monkeypatch.setattr(calibrated, "can_compile", lambda: False)
    assert not compiles()
    assert not caplog.text
    assert not compiles(**fleet_of(300, 16))
    assert "the connection to the broker. Install numba" in caplog.text


@pytest.mark.usefixtures("first_use")
def test_a_resumed_run_counts_only_the_rounds_that_are_left(tmp_path, monkeypatch):
    banditfleet.run(small(rounds=640), out=tmp_path / "run")
    monkeypatch.setattr(calibrated, "plain_check_s", lambda settings, binary: 0.5)
    with read(tmp_path / "run") as record:
        ResumedAgent(load(small(rounds=1_280)), record.database)
        with pytest.raises(WouldCompileError):
            ResumedAgent(load(small(rounds=1_920)), record.database)


def test_fleets_of_every_size_and_kind_share_one_compilation():
    def signatures(**overrides):
        plan = load(overrides={"rounds": 70, "machines.evil.noise": None} | overrides)
        simulate_seeds(plan, [1])
        Agent(plan.agent).rules.standings(0)
        return [list(kernel._dispatcher.signatures) for kernel in kernels(plan)]

    usual = signatures()
    assert signatures(**{"machines.good.count": 300, "h": 200}) == usual
    assert signatures(arms=[0.5], reward_sd=0.1, **{"exclusion.allow_drift": True}) == usual
