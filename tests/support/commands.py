"""The `banditfleet` command as a real process, and waiting on conditions."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import tomli_w

from banditfleet.record.folder import read
from banditfleet_core.errors import InputError

COMMAND = [sys.executable, "-m", "banditfleet"]


def small(**changes):
    """A scenario that runs in a second or two, and in which `evil` is excluded."""
    evil = {"id": "evil", "noise": {"kind": "corrupted", "attack": "worst-arm"}}
    machines = [{"id": "good", "count": 3}, evil]
    return {
        "rounds": 2_000,
        "h": 2,
        "seed": 7,
        "arms": [0.9, 0.5, 0.1],
        "machines": machines,
    } | changes


def eventful(**changes):
    """`dazzled` gives up on the best arm and gets a second chance.

    From round 600 on, five in six of `dying`'s reads of that arm fail, so it sits out and returns.
    """
    poison = {"kind": "corrupted", "attack": "poison", "commands": 20}
    machines = [{"id": "good", "count": 3}, {"id": "dazzled", "noise": poison}, {"id": "dying"}]
    faults = [
        {"at": at + later, "do": "set-noise", "target": "dying", "noise": noise}
        for at in range(600, 900, 6)
        for later, noise in [(0, {"kind": "dead-arm", "arm": 0}), (5, {"kind": "honest"})]
    ]
    arms, exclusion = [0.95, 0.25, 0.0], {"check_every": 16}
    scenario = small(rounds=960, h=4, arms=arms, exclusion=exclusion)
    return scenario | {"machines": machines, "faults": faults} | changes


def write(folder, scenario, name="fleet.toml"):
    (folder / name).write_text(tomli_w.dumps(scenario), encoding="utf-8")
    return folder / name


def banditfleet(*arguments, cwd, timeout=200, prefix=(), **options):
    """Run a command to its end. Whatever happens, it must not print a traceback."""
    done = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def room_for(size, **variables):
    """The options of a process that can write no file past `size` bytes, as on a full disk."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        # Python would leave a module's bytecode cut short, and every later import would fail.
        "env": os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables,
    }


def summary_of(done):
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@contextmanager
def started(*arguments, cwd, prefix=(), **options):
    """A command in the background, killed on leaving if it is still there."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*prefix, *COMMAND, *map(str, arguments)], cwd=cwd, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_s=120):
    """The condition's first true value.

    A costly one is tried less often, or it would take the CPU from what it waits for.
    """
    give_up_at = time.monotonic() + timeout_s
    while True:
        tried_at = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < give_up_at, f"still not so after {timeout_s} s"
        time.sleep(min(0.01 + 3 * (now - tried_at), 0.5))


def recorded_round(folder):
    """The last round in a run folder's database, or 0 if there is none yet."""
    with suppress(InputError), read(folder) as record:
        return record.database.query("SELECT max(last) FROM batches")[0][0] or 0
    return 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
