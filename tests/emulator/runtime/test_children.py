"""The back end for processes, and the supervisor on top of it. Neither needs a plan."""

import asyncio
import os
import signal
from contextlib import aclosing

import psutil
import pytest

from banditfleet.runtime.children import Done, Job
from banditfleet.runtime.children.processes import Processes
from banditfleet.runtime.supervisor import Died, RunOverError, Supervisor
from banditfleet.scenario.faults import VERBS, Fault
from banditfleet_core.errors import RunError
from tests.support.commands import is_alive, wait_until
from tests.support.jobs import calculate, confirm_faults, first_heard, report_faults


@pytest.fixture
async def processes():
    async with aclosing(Processes(["tests.support.jobs"])) as processes:
        yield processes


async def test_a_child_answers_and_then_reports_what_its_job_returned(processes):
    child = await processes.start(Job("calculator", calculate))
    child.send((pow, 2, 10))
    child.send((os.getpid,))
    child.send(())
    assert [await child.receive() for _ in range(4)] == [1024, child.pid, Done("done"), None]
    assert child.gone


async def test_a_crash_is_an_error_that_names_the_log(processes, tmp_path):
    child = await processes.start(Job("calculator", calculate, tmp_path / "job.log"))
    child.send((divmod, 1, 0))
    error = (await child.receive()).result
    assert isinstance(error, RunError)
    assert str(tmp_path / "job.log") in str(error)
    assert "ZeroDivisionError" in (tmp_path / "job.log").read_text()


async def test_a_child_can_start_frozen_and_gets_its_backlog_before_all_else(processes, tmp_path):
    job = Job("late", first_heard, tmp_path / "job.log", backlog=(1, 2))
    child = await processes.start(job, frozen=True)
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
    assert not job.log.exists()
    await child.signal(signal.SIGCONT)
    assert await child.receive() == Done([1, 2])


class Unreadable:
    def __reduce__(self):
        return divmod, (1, 0)


async def test_a_message_that_a_child_cannot_handle_ends_it_with_the_reason(processes, tmp_path):
    child = await processes.start(Job("calculator", calculate, tmp_path / "job.log"))
    child.send(Unreadable())
    async with asyncio.timeout(60):
        assert "crashed with ZeroDivisionError" in str((await child.receive()).result)
        assert await child.receive() is None


async def test_the_exit_code_tells_how_a_child_ended(processes):
    exits, killed = [await processes.start(Job("calculator", calculate)) for _ in range(2)]
    exits.send((os._exit, 7))
    await killed.signal(signal.SIGKILL)
    assert (await exits.receive(), await killed.receive()) == (None, None)
    assert (await exits.exit_code(), await killed.exit_code()) == (7, -signal.SIGKILL)


async def test_closing_ends_even_a_frozen_child():
    async with aclosing(Processes(["tests.support.jobs"])) as processes:
        child = await processes.start(Job("calculator", calculate))
        process = psutil.Process(child.pid)
        await child.signal(signal.SIGSTOP)
    assert not is_alive(process)


async def test_only_an_exit_that_no_fault_caused_is_a_death(processes, tmp_path):
    heard = asyncio.Queue()
    async with aclosing(Supervisor(tmp_path, heard.put_nowait, 60)) as supervisor:
        await supervisor.start(processes, "machines", confirm_faults, ["a"])
        await supervisor.apply(Fault(0, "kill", "a"))
        assert supervisor.hosts["a"].gone
        await supervisor.apply(Fault(0, "restart", "a"))
        await supervisor.apply(Fault(0, "disconnect", "a"))
        assert heard.empty()
        assert not supervisor.has_died("a")

        await supervisor.hosts["a"].signal(signal.SIGKILL)
        log = tmp_path / "machines.log"
        assert await heard.get() == Died(f"The process of a has died; its log is {log}.", None)
        assert supervisor.has_died("a")


async def test_a_verb_that_boots_replaces_a_running_child_and_restores_its_link(
    processes, tmp_path, monkeypatch
):
    monkeypatch.setitem(VERBS, "reboot", VERBS["restart"])
    heard = []
    async with aclosing(Supervisor(tmp_path, heard.append, 60)) as supervisor:
        before = await supervisor.start(processes, "machines", report_faults, ["a"])
        await supervisor.apply(Fault(0, "set-link", "a"))
        await supervisor.apply(Fault(0, "reboot", "a"))
        assert before.gone
        assert heard == [(before.pid, "set-link"), (supervisor.hosts["a"].pid, "set-link")]


async def test_a_fault_on_a_machine_that_hangs_is_not_waited_for_for_ever(processes, tmp_path):
    async with aclosing(Supervisor(tmp_path, print, patience_s=0.2)) as supervisor:
        await supervisor.start(processes, "machines", confirm_faults, ["evil"])
        await supervisor.hosts["evil"].signal(signal.SIGSTOP)
        with pytest.raises(RunOverError):
            await supervisor.apply(Fault(0, "partition", "evil"))
    assert "evil has hung for 0.2 s" in supervisor.problem
