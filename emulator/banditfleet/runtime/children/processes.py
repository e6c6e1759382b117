"""The process that forks all others: `python -m banditfleet.runtime.children.processes FD`.

It imports the machine's code once, so that a child starts in milliseconds and shares that memory.
It never imports the user's code, so a script needs no `__main__` guard. When the launcher's end of
FD closes, for whatever reason, it ends every child and then itself.
"""

import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from importlib import import_module

from banditfleet.runtime import children as processes

_GRACE_S = 3.0
_PRELOADED = (
    "banditfleet.runtime.agent",
    "banditfleet.runtime.brokers",
    "banditfleet.runtime.machines",
    "banditfleet.tasks.fleet.hosting",
    "concurrent.futures.thread",
    "encodings.idna",
)


def fork_off() -> processes.ForkServer | None:
    """Fork the server from this process, so that one round of imports serves both.

    That takes a process with no threads and none of the user's code. Once NumPy is loaded it may
    have either, and then the answer is None.
    """
    if "numpy" in sys.modules:
        return None
    os.environ.update(processes.NO_THREADS)
    _warm_up()
    control, theirs = socket.socketpair()
    # Python would swallow a KeyboardInterrupt that came in one of the hooks of a fork.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        return processes.ForkServer(control, partial(os.waitpid, pid, 0))
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        control.close()
        for stream in 0, 1:
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        os.closerange(3, theirs.fileno())
        os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        main(theirs)
    finally:
        os._exit(0)


def main(control: socket.socket) -> None:
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))
    # No child is reaped before the end, so its process id cannot pass to a stranger.
    children: list[int] = []
    try:
        while ends := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=ends[0]) as end:
                control.send(b"+")  # the launcher may now close its copy
                children.append(_fork(control, end))
    except ConnectionError:
        pass  # the launcher went without waiting for that
    finally:
        _end(children)


def _warm_up() -> None:
    """Do once, before forking, what each child would otherwise do for itself."""
    processes.collect_rarely()
    for module in _PRELOADED:
        import_module(module)
    from banditfleet_core.protocol.messages import Decoder, End, Hello, Refusal, Request

    Decoder.of(Hello, End, Refusal, Request)
    gc.freeze()  # or else each child's collector would touch, and so copy, every shared page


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
        processes.main(end)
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
    _warm_up()
    main(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # there is nothing to tidy, and the launcher is waiting
