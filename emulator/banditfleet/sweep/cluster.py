"""The same chunks on a Dask cluster. Dask plays a lost worker's chunks again on another."""

import pickle
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from banditfleet.scenario import Plan
from banditfleet.sweep.workers import Played, play
from banditfleet_core.errors import BanditfleetError, InputError, RunError

_ANSWER_S = 10
_NO_WORKERS_S = 60
_LOST = (OSError, CancelledError)


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._executor = client.get_executor(pure=False)
        self._sent: tuple[Plan, object] | None = None
        self._threads = 0
        self._asked_at = -float("inf")
        self._staffed_at = time.monotonic()

    def capacity(self) -> int:
        now = time.monotonic()
        if now - self._asked_at > 1:
            self._threads = sum(self._client.nthreads(callback_timeout=_ANSWER_S).values())
            self._asked_at = now
        if self._threads:
            self._staffed_at = now
        elif now - self._staffed_at > _NO_WORKERS_S:
            raise RunError(
                f"The scheduler has had no worker for {_NO_WORKERS_S} s. "
                f"Start one with: dask worker {self._address}"
            )
        return 2 * max(self._threads, 1)  # one at work and one waiting

    def submit(self, plan: Plan, seeds: Sequence[int]) -> Future[Played]:
        if self._sent is None or self._sent[0] is not plan:
            # A task and not scattered data, which would be lost with the worker that holds it.
            sent = self._client.submit(_receive, pickle.dumps(plan), version("banditfleet"))
            self._sent = plan, sent
        future: Future[Played] = self._executor.submit(play, self._sent[1], seeds)
        return future


def _receive(pickled: bytes, sent_by: str) -> object:
    if (ours := version("banditfleet")) != sent_by:
        raise RunError(f"A worker has banditfleet {ours}. Install {sent_by} on every worker.")
    return pickle.loads(pickled)


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    if not re.fullmatch(r"((tcp|tls)://)?[^/\s]+:\d{1,5}", address):
        raise InputError(f"--scheduler {address}: write the address as tcp://HOST:8786")
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'banditfleet[dask]'") from None
    client_class: Any = Client  # Dask's own annotations are incomplete
    try:
        client = client_class(address, timeout=_ANSWER_S, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address}: {error}") from None
    except (OSError, RuntimeError):
        raise RunError(
            f"No Dask scheduler answers at {address}. Check the address, or run: dask scheduler"
        ) from None
    try:
        yield Cluster(client, address)
    except BanditfleetError:
        raise
    except Exception as error:
        cause = "the connection was lost" if isinstance(error, _LOST) else f"{error!r:.300}"
        raise RunError(
            f"The cluster at {address} failed: {cause}.\n"
            "Check that it is up, and that its scheduler and workers have banditfleet. "
            "With --out, the same command goes on from the finished runs."
        ) from error
    finally:
        with suppress(TimeoutError):
            client.close(timeout=_ANSWER_S)
