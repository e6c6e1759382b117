"""Refuses at once a fleet that this computer cannot hold, and says how to run it."""

from pathlib import Path

import psutil

from banditfleet_core.errors import RunError

_PROCESS_BYTES = 7_000_000  # at the least, of a machine's process
_PORT_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range")  # only Linux has it


def check_capacity(machines: int, processes: int) -> None:
    """For so many emulated machines in so many processes, all on this computer."""
    needed, memory = processes * _PROCESS_BYTES, psutil.virtual_memory().total
    if needed > memory:
        raise RunError(
            f"{processes:,} processes need over {needed / 1e9:,.0f} GB, and this computer has "
            f"{memory / 1e9:,.0f} GB. Host the machines in a few, as with --processes 4, or on a "
            "cluster with --scheduler."
        )
    if _PORT_RANGE.exists():
        first, last = map(int, _PORT_RANGE.read_text(encoding="ascii").split())
        if machines > (ports := last - first):  # the agent takes one more
            raise RunError(
                f"{machines:,} machines need a port each, and this computer has {ports:,}. Spread "
                "them over a cluster with --scheduler, or widen net.ipv4.ip_local_port_range."
            )
