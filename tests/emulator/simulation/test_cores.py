"""Users' classes get every core, and nothing plays on once its sweep is over."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import __main__
from banditfleet import RunError, simulate
from banditfleet.simulation import workers
from tests.support.commands import banditfleet, is_alive, small, started, wait_until, write

CLASSES = """
import os, pathlib, time

def sign():
    pathlib.Path(f"{os.getpid()}.pid").touch()

class Meeting:
    def command(self, history):
        sign()
        give_up_at = time.monotonic() + 60
        while len(list(pathlib.Path().glob("*.pid"))) < 2 and time.monotonic() < give_up_at:
            time.sleep(0.01)
        return 0

class Endless:
    def command(self, history):
        sign()
        time.sleep(250)

class Chatty:
    def command(self, history):
        print("thinking")
        return 0

class Fatal:
    def command(self, history):
        os._exit(7)
"""


@pytest.fixture
def using(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CLASSES)
    return lambda name: write(tmp_path, small(rounds=1, policy={"name": f"own:{name}"}))


def signed(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def test_each_core_gets_a_process_that_ends_with_the_sweep(using, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    assert simulate(using("Meeting"), runs=20).done == 20
    assert len(set(signed(tmp_path)) - {os.getpid()}) == 2
    assert not any(map(psutil.pid_exists, signed(tmp_path)))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process(stop, using, tmp_path):
    with started("simulate", using("Endless"), cwd=tmp_path) as sweep:
        player = psutil.Process(*wait_until(lambda: signed(tmp_path)))
        sweep.send_signal(stop)
        wait_until(lambda: not is_alive(player))


def test_a_script_that_starts_processes_needs_no_main_guard(using, tmp_path):
    script = f"import banditfleet\nprint(banditfleet.simulate({str(using('Chatty'))!r}).done)"
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], timeout=60) == b"1\n"


def test_only_playing_loads_numba():
    script = f"""
import sys
from banditfleet import covert
from banditfleet.scenario.loading import load
from banditfleet.simulation.grid import lay_out
lay_out(load({small()!r}), 1, {{}}, {{}}, universal=False)
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"False\n"


def test_what_a_class_prints_stays_out_of_the_json(using, tmp_path):
    done = banditfleet("simulate", using("Chatty"), "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["finished"]
    assert "thinking" in done.stderr


def test_a_class_that_ends_its_process_is_an_error(using):
    with pytest.raises(RunError, match="died with exit code 7"):
        simulate(using("Fatal"))


def test_a_notebooks_class_is_played_in_the_notebook(monkeypatch):
    last = type("Last", (), {"command": lambda self, history: 2})
    monkeypatch.setattr(__main__, "Last", last, raising=False)
    assert simulate(small(rounds=5, policy={"name": "__main__:Last"})).runs[0].best_arm == "2"


TIE = {"task": "covert", "arms": [1, 1], "warden": [1, 1], "eta": 1, "delta": 1e-9, "mode": "open"}


@pytest.mark.parametrize(
    ("scenario", "key"),
    [(small(machines=[{"id": "m", "count": 50}]), "rounds"), (TIE, "max_pulls")],
)
def test_ctrl_c_in_a_notebook_stops_a_compiled_run(scenario, key, monkeypatch):
    def press_ctrl_c(sweep):
        if sweep.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        simulate(scenario, vary={key: [10**9, 1]}, progress=press_ctrl_c)
    wait_until(lambda: set(threading.enumerate()) <= before, timeout_s=30)
