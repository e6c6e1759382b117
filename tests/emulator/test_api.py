import asyncio
import subprocess
import sys

import psutil
import pytest

import banditfleet
from banditfleet.scenario.loading import load
from banditfleet.tasks.fleet.simulator import inprocess
from banditfleet.updates import Progress
from tests.support.commands import is_alive, small, write


def test_a_plain_script_needs_no_main_guard_and_its_files_shadow_nothing(tmp_path):
    for name in "agent", "broker", "machines":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    (tmp_path / "script.py").write_text(
        f"import banditfleet\nprint(banditfleet.run({small()!r}).summary.excluded)"
    )
    script = [sys.executable, "script.py"]
    assert subprocess.check_output(script, cwd=tmp_path, text=True, timeout=120) == "['evil']\n"


async def test_the_plain_form_works_inside_an_event_loop_as_in_a_notebook(tmp_path):
    result = banditfleet.run(small(), seed=3, overrides={"h": 3}, out=tmp_path)
    assert result.summary == inprocess.play(load(small(seed=3, h=3)))
    assert banditfleet.load(tmp_path).summary == result.summary


async def test_a_cancelled_run_leaves_a_summary_and_no_process(tmp_path):
    playing = asyncio.Event()

    def watch(update):
        if isinstance(update, Progress) and update.round:
            playing.set()

    before = set(psutil.Process().children(recursive=True))
    scenario = small(rounds=100_000_000)
    run = asyncio.create_task(banditfleet.run_async(scenario, out=tmp_path, watch=watch))
    await playing.wait()
    family = set(psutil.Process().children(recursive=True)) - before
    run.cancel()
    await asyncio.wait([run])
    assert family
    assert not any(map(is_alive, family))
    assert banditfleet.load(tmp_path).summary.outcome == "interrupted"


def test_an_error_in_watch_stops_the_run_and_reaches_the_caller(tmp_path):
    with pytest.raises(ZeroDivisionError):
        banditfleet.run(small(rounds=100_000_000), out=tmp_path, watch=lambda update: 1 / 0)
    assert (tmp_path / "summary.json").exists()


def test_a_run_fails_at_once_when_every_machine_has_died(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nclass Fatal:\n    command = lambda *_: os._exit(1)"
    )
    scenario = write(tmp_path, small(policy={"name": "mine:Fatal"}, start_timeout_s=3_600))
    with pytest.raises(banditfleet.RunError, match=r"machines\.log\. No machine is left"):
        banditfleet.run(scenario, out=tmp_path / "out")


def test_code_that_no_seed_fixes_is_refused_before_there_is_a_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nclass Unseeded:\n    command = lambda *_: os.urandom(1)[0] % 2"
    )
    scenario = write(tmp_path, small(policy={"name": "mine:Unseeded"}))
    with pytest.raises(banditfleet.InputError, match="two results for one seed"):
        banditfleet.run(scenario, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_class_that_hangs_does_not_hang_its_caller(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import signal\nclass Stuck:\n    command = lambda *_: signal.pause()"
    )
    keys = small(policy={"name": "mine:Stuck"}, start_timeout_s=2, deadline_s=0.2)
    updates = []
    with pytest.raises(banditfleet.RunError, match="No word from"):
        banditfleet.run(write(tmp_path, keys), out=tmp_path / "out", watch=updates.append)
    assert "it was not checked" in updates[0].text


def test_bad_input_is_an_input_error(tmp_path):
    with pytest.raises(banditfleet.InputError, match="rounds"):
        banditfleet.run(small(rounds=0), out=tmp_path)


def test_every_public_name_exists():
    assert all(getattr(banditfleet, name) for name in dir(banditfleet))


def test_a_device_loads_nothing_else_of_the_emulator():
    program = "import banditfleet, sys; banditfleet.serve; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert {name for name in loaded if name.startswith("banditfleet.")} == {"banditfleet.device"}
    assert not loaded & {"banditfleet_agent", "amqtt", "jinja2", "numba", "rich", "scipy", "typer"}
