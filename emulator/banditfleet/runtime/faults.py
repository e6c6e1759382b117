"""What each fault verb does to a real process or link.

A verb is a row of `VERBS` in `scenario/faults.py`, and its action is here. With those two it works
in scenarios, in pytest and in `chaos`, on emulated machines, programs and containers alike.

A verb whose row says `boots` needs no action: the supervisor kills the target if it is running, and
starts it again. Verbs that act on neither a process nor a link are part of the plan, and never get
here.
"""

import signal
from typing import Protocol

from banditfleet.scenario.faults import Fault
from banditfleet_core.mqtt.impairment import Impairment, Wire

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "thaw": signal.SIGCONT}
"""The action of each verb that acts on a process."""


class Cuttable(Protocol):
    """An emulated machine's own connection to the broker, or a program's relay."""

    def cut(self) -> None: ...
    def heal(self) -> None: ...


def apply_to_link(fault: Fault, wire: Wire, connection: Cuttable) -> None:
    """The action of each verb that acts on a link. It runs in the child that has the connection."""
    match fault.do:
        case "set-link":
            wire.impairment = None if fault.link == Impairment() else fault.link
        case "partition" if fault.direction:
            wire.blocked = fault.direction
        case "partition":
            connection.cut()
        case "heal":
            wire.blocked = None
            connection.heal()
        case "disconnect":
            connection.cut()
            connection.heal()
        case _:
            raise NotImplementedError(f'Add the action of "{fault.do}" to {__name__}.')


def ends_outage(fault: Fault) -> bool:
    """Whether it brings back a machine that an earlier fault took down."""
    return fault.starts_or_ends_outage and not fault.verb.undone_by


def takes_off_network(fault: Fault) -> bool:
    """Whether a container is also disconnected from its network, until the fault is undone."""
    return fault.do == "partition" and not fault.direction


def is_link_setting(fault: Fault) -> bool:
    """Whether it holds until the next fault with its verb, even if its machine is restarted."""
    return fault.verb.acts_on == "link" and not (
        fault.starts_or_ends_outage or fault.verb.returns_at_once
    )
