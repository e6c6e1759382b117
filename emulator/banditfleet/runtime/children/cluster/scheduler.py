"""Connects to a Dask scheduler, for fleets and for sweeps. Dask is an optional extra."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from banditfleet_core.errors import InputError, RunError

ANSWER_S = 10
NO_WORKERS_S = 60

_TLS_VARIABLES = "DASK_DISTRIBUTED__COMM__TLS__CA_FILE, ...__CLIENT__CERT and ...__CLIENT__KEY"


def check_address(address: object) -> None:
    if not isinstance(address, str):
        raise InputError("scheduler: give an address, such as a cluster's scheduler_address.")
    match = re.fullmatch(r"((tcp|tls)://)?(\[[\da-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})", address)
    if not (match and 0 < int(match["port"]) < 65_536):
        raise InputError(
            f"--scheduler {address}: write the address as tls://HOST:8786 or tcp://HOST:8786"
        )


def new_client(address: str, **options: object) -> Any:
    """A `distributed.Client`. Make it, and await an asynchronous one, within `connecting`."""
    check_address(address)
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'banditfleet[dask]'") from None
    client_class: Any = Client  # Dask's own annotations are incomplete
    return client_class(address, timeout=ANSWER_S, set_as_default=False, **options)


@contextmanager
def connecting(address: str) -> Iterator[None]:
    """Turns Dask's errors into ones that name the fix."""
    has_tls = address.startswith("tls://")
    try:
        yield
    except (TypeError, FileNotFoundError, PermissionError) as error:
        if not has_tls:
            raise InputError(f"--scheduler {address}: {error}") from None
        raise InputError(
            f"--scheduler {address} needs the cluster's certificates. "
            f"Name files that you can read in {_TLS_VARIABLES}."
        ) from None
    except ValueError as error:
        raise InputError(f"--scheduler {address}: {error}") from None
    except (OSError, RuntimeError):
        also = f"the certificates in {_TLS_VARIABLES}" if has_tls else "whether it needs tls://"
        raise RunError(
            f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, or check "
            f"the address and {also}."
        ) from None


def no_workers(address: str) -> RunError:
    return RunError(
        f"The scheduler has had no worker for {NO_WORKERS_S} s. "
        f"Start one with: dask worker {address}"
    )


def check_version(worker: str, installed: str | None, wanted: str | None = None) -> None:
    """`installed` is the worker's version of banditfleet. By default ours is `wanted`."""
    wanted = wanted or version("banditfleet")
    if installed != wanted:
        has = f"banditfleet {installed}" if installed else "no banditfleet"
        raise RunError(f"{worker} has {has}. Install {wanted} on every worker.")
