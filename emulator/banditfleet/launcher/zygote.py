"""The process that forks all others: `python -m banditfleet.launcher.zygote FD`.

It imports the machine's code once, so that a child starts in milliseconds and shares that memory.
It never imports the user's script, so that needs no `__main__` guard. When the launcher's end of
FD closes, for whatever reason, it ends every child and then itself.
"""

import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress

from banditfleet.launcher import child, jobs

_GRACE_S = 3.0


def main(control: socket.socket) -> None:
    jobs.warm_up()
    gc.freeze()  # or else each child's collector would touch, and so copy, every shared page
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))
    # No child is reaped before the end, so its process id cannot pass to a stranger.
    children: list[int] = []
    try:
        while ends := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=ends[0]) as end:
                children.append(_fork(control, end))
    finally:
        _end(children)


def _fork(control: socket.socket, end: socket.socket) -> int:
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)  # its own group, so that a signal reaches Mosquitto with its parent
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        control.close()
        end.set_inheritable(False)
        child.main(end)
    finally:
        os._exit(0)


def _end(children: list[int]) -> None:
    _signal(children, signal.SIGTERM)
    _signal(children, signal.SIGCONT)
    give_up_at = time.monotonic() + _GRACE_S
    while children and time.monotonic() < give_up_at:
        if os.waitpid(children[-1], os.WNOHANG)[0]:
            _signal([children.pop()], signal.SIGKILL)  # whatever it left in its group
        else:
            time.sleep(0.005)
    _signal(children, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)


def _signal(children: list[int], number: signal.Signals) -> None:
    for pid in children:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # there is nothing to tidy, and the launcher is waiting
