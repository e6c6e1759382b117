"""The back end for processes on this computer, and the fork server that it starts them with.

The fork server imports the children's code once, so that a child starts in milliseconds and shares
that memory. It never imports the user's script, which therefore needs no `__main__` guard. When its
control socket closes, for whatever reason, it ends every child and then itself.

`multiprocessing` would run such a script again, and loky's workers outlive `kill -9` of the parent.

Each request on the control socket is one number, and so is its answer:

    0, with a socket attached   fork a child with this channel   the child's process id
    -1, with a socket attached  fork a server on this socket     that server's process id
    -2                          renew the lease                  1
    a child's process id        reap this child                  its exit code
"""

import asyncio
import gc
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from banditfleet.runtime.children import Channel, Child, DirectChild, Job, collect_rarely, run_child

LEASE_S = 10.0

# A process with threads cannot safely fork, and without this NumPy starts some.
_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1"}
_LOADED_BY_ASYNCIO = ("concurrent.futures.thread", "encodings.idna")  # at the first connection
_GRACE_S = 3.0  # between SIGTERM and SIGKILL
_NUMBER = struct.Struct("q")
_FORK, _FORK_SERVER, _RENEW_LEASE = 0, -1, -2


class Processes:
    """A `Backend`. Its fork server imports the modules in `preload`, and starts when needed."""

    def __init__(self, preload: Sequence[str], trunk: "Processes | None" = None) -> None:
        self._preload, self._trunk = preload, trunk
        self._control: socket.socket | None = None
        self._wait_for_server: Callable[[], object] = lambda: None
        self._one_request = asyncio.Lock()
        self._channels: list[Channel] = []

    async def start(self, job: Job, *, frozen: bool = False) -> Child:
        """A child that is `frozen` does nothing of its job until it gets SIGCONT."""
        ours, theirs = socket.socketpair()
        # Our copy stays open until the answer: macOS breaks a socket that is closed in transit.
        with theirs:
            self._channels.append(channel := await Channel.open(ours))
            pid = await self._ask(_FORK, theirs.fileno())
        if frozen and pid:
            _signal_groups([pid], signal.SIGSTOP)
        return _Process(channel, job, pid, partial(self._ask, pid))

    async def aclose(self) -> None:
        for channel in self._channels:
            channel.close()
        control, self._control = self._control, None
        if control:
            with control, suppress(OSError):
                control.shutdown(socket.SHUT_WR)
                control.setblocking(False)
                while await asyncio.get_running_loop().sock_recv(control, _NUMBER.size):
                    pass  # the server closes its end once its children are gone
            await asyncio.to_thread(self._wait_for_server)

    async def renew_lease(self) -> bool:
        """From now on, the server ends every child once it has had no request for `LEASE_S`.

        So they end even if this process hangs. False if that has happened already.
        """
        return bool(await self._ask(_RENEW_LEASE))

    def branch(self) -> "Processes":
        """Another back end, whose server is a fork and starts at once. Close it first."""
        return Processes(self._preload, self)

    def fork_server_now(self) -> None:
        """Fork the server from this process, which saves importing everything twice.

        That is safe only in a process with no threads and none of the user's code. One that has
        loaded NumPy may have either, so there this does nothing, and the server starts later in a
        new interpreter.
        """
        if "numpy" in sys.modules:
            return
        os.environ.update(_NO_THREADS)
        _import(self._preload)
        control, theirs = socket.socketpair()
        # Python would swallow a KeyboardInterrupt that came in one of the hooks of a fork.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
            self._control, self._wait_for_server = control, partial(os.waitpid, pid, 0)
            return
        try:
            os.setsid()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            control.close()
            for stream in 0, 1:
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            _serve(theirs)
        finally:
            os._exit(0)

    def _spawn_server(self) -> socket.socket:
        """Start the server in a new interpreter, which is safe from any process."""
        control, theirs = socket.socketpair()
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        with theirs:
            self._wait_for_server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for this process, which then stops in order
                env={**os.environ, "PYTHONPATH": path, **_NO_THREADS},
            ).wait
        return control

    async def _start_server(self) -> socket.socket:
        if not self._trunk:
            return self._spawn_server()
        self._control, theirs = socket.socketpair()
        # If the trunk's answer were left unread, its next request would get that one.
        asking = asyncio.create_task(self._trunk._ask(_FORK_SERVER, theirs.fileno()))
        asking.add_done_callback(lambda _: theirs.close())
        await asyncio.shield(asking)
        return self._control

    async def _ask(self, request: int, *files: int) -> int:
        """The server's answer, or 0 if it has died. A child that it did not fork is then gone."""
        with suppress(ConnectionError):
            async with self._one_request:
                self._control = control = self._control or await self._start_server()
                control.setblocking(False)
                socket.send_fds(control, [_NUMBER.pack(request)], files)
                if answer := await asyncio.get_running_loop().sock_recv(control, _NUMBER.size):
                    return int(*_NUMBER.unpack(answer))
        return 0


class _Process(DirectChild):
    def __init__(
        self, channel: Channel, job: Job, pid: int, reap: Callable[[], Awaitable[int]]
    ) -> None:
        super().__init__(channel, job)
        self.pid, self._reap = pid, reap

    async def signal(self, number: signal.Signals) -> None:
        if self.pid and not self.gone:
            _signal_groups([self.pid], number)

    async def exit_code(self) -> int:
        return await self._reap()


def _import(modules: Iterable[str]) -> None:
    collect_rarely()
    for module in *modules, *_LOADED_BY_ASYNCIO:
        import_module(module)
    gc.freeze()  # or else each child's collector would touch, and so copy, every shared page


def _serve(control: socket.socket) -> None:
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))
    # A child is reaped only on request or at the end. Until then no other process can get its id,
    # so a signal never reaches a stranger.
    children: list[int] = []
    branches: list[int] = []  # each ends by itself, when its own control socket closes
    try:
        while True:
            request, files, _, _ = socket.recv_fds(control, _NUMBER.size, 1)
            if not request:
                break
            if request == _NUMBER.pack(_FORK_SERVER):
                branches = [pid for pid in branches if not os.waitpid(pid, os.WNOHANG)[0]]
                branches.append(answer := _fork(control, files[0], _serve))
            elif request == _NUMBER.pack(_RENEW_LEASE):
                control.settimeout(LEASE_S)
                answer = 1
            elif files:
                children.append(answer := _fork(control, files[0], run_child))
            else:
                children.remove(pid := int(*_NUMBER.unpack(request)))
                _signal_groups([pid], signal.SIGKILL)  # whatever it left in its group
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            control.send(_NUMBER.pack(answer))
    except (ConnectionError, TimeoutError):
        pass  # the parent exited without waiting for its answer, or its lease has run out
    finally:
        _end(children)


def _fork(control: socket.socket, file: int, main: Callable[[socket.socket], None]) -> int:
    """Each child leads a process group, so that a signal also reaches what the child has started.

    Both sides set the group, since either may run first.
    """
    if pid := os.fork():
        os.close(file)
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        control.close()
        os.set_inheritable(file, False)
        main(socket.socket(fileno=file))
        os._exit(0)
    finally:
        os._exit(1)


def _end(children: list[int]) -> None:
    _signal_groups(children, signal.SIGTERM)
    _signal_groups(children, signal.SIGCONT)  # a frozen child cannot act on SIGTERM
    give_up_at = time.monotonic() + _GRACE_S
    while children and time.monotonic() < give_up_at:
        if os.waitpid(children[-1], os.WNOHANG)[0]:
            _signal_groups([children.pop()], signal.SIGKILL)  # whatever it left in its group
        else:
            time.sleep(0.005)
    _signal_groups(children, signal.SIGKILL)
    for pid in children:
        os.waitpid(pid, 0)


def _signal_groups(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)


if __name__ == "__main__":
    _import(sys.argv[2:])
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # there is nothing to tidy up, and the parent is waiting
