"""What each fault verb does to a real process or link.

A verb is a row of `VERBS` in `scenario/faults.py`, and its action is here. With those two it works
in scenarios, in pytest and in `chaos`, on emulated machines, programs and containers alike.

A verb whose row says `boots` needs no action: the supervisor kills the target if it is running, and
starts it again. Verbs that act on neither a process nor a link are part of the plan, and never get
here.
"""

import signal
from typing import Protocol

from banditfleet.scenario.faults import UNDOES, Fault
from banditfleet_core.mqtt.impairment import SOUND, Wire

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "thaw": signal.SIGCONT}
"""The action of each verb that acts on a process."""


class Route(Protocol):
    """A machine's way to the broker: an emulated machine's own link, or a program's relay."""

    def cut(self) -> None: ...
    def blackhole(self) -> None: ...
    def refuse(self, code: int | None = None) -> None: ...
    def stall(self) -> None: ...
    def heal(self) -> None: ...


class LinkFaults:
    """The action of each verb that acts on a link. It runs in the child that has the connection.

    A fault on the broker comes to every machine's link. It leaves alone one that is cut already.
    """

    def __init__(self, wire: Wire, route: Route) -> None:
        self._wire, self._route = wire, route
        self._is_cut = False  # by a fault on this machine

    def apply(self, fault: Fault) -> None:
        if fault.on_service and self._is_cut:
            return
        if fault.starts_or_ends_outage:
            self._is_cut = not (fault.do in UNDOES or fault.direction)
            self._wire.blocked = fault.direction
        match fault.do:
            case "set-link":
                self._wire.impairment = None if fault.link == SOUND else fault.link
            case "partition":
                if not fault.direction:
                    self._route.cut()
            case "blackhole":
                self._route.blackhole()
            case "refuse" | "kill":  # a relay's port is closed while the broker's is
                self._route.refuse(fault.code)
            case "stall":
                self._route.stall()
            case "heal" | "restart":
                self._route.heal()
            case "disconnect":
                self._route.cut()
                self._route.heal()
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
    return fault.verb.acts_on == "link" and not (fault.verb.interrupts or fault.do in UNDOES)
