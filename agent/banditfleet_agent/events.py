"""The things that happen in a run, one class for each, and what they say of a machine's status.

To add an event, subclass `Event` and give it a `kind`. Its own fields become its `detail`, which is
stored as JSON. The record, the terminal and the report then take it with no other change.
"""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import TypeAdapter, ValidationError

Status = Literal["active", "excluded", "suspect", "unreachable"]

EVENT_TYPES: dict[str, type["Event"]] = {}  # by kind


@dataclass(frozen=True)
class Event:
    """Something that happened at the end of `round`. `text` says what, in a user's words."""

    kind: ClassVar[str]  # its name in the record and on the screen
    accumulates: ClassVar[bool] = False
    """Whether a resumed run needs every such event. If not, each machine's latest is enough."""

    round: int
    machine: str | None
    text: str
    time: str | None = field(default=None, kw_only=True)  # in a trace that is replayed in order

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            EVENT_TYPES[cls.kind] = cls

    @property
    def detail(self) -> dict[str, Any]:
        """The fields of its own class as plain data, and the trace's time if it has one."""
        return self._to_detail() | ({"time": self.time} if self.time else {})

    @property
    def names_its_machine(self) -> bool:
        """Whether `text` begins with the machine's id, where most have "it"."""
        return self.text.startswith(f"{self.machine} has read ")

    def _to_detail(self) -> dict[str, Any]:
        """An optional field is left out while it is None."""
        own = fields(self)[len(fields(Event)) :]
        values = ((each, getattr(self, each.name)) for each in own)
        return {
            each.name: value
            for each, value in values
            if not (value is None and each.default is None)
        }

    @classmethod
    def _from_detail(cls, detail: dict[str, Any]) -> dict[str, Any]:
        return detail


def read_event(round: int, kind: str, machine: str | None, text: str, detail: Any) -> Event:
    """The event that was stored as these values. Raises `ValueError` if they are no event."""
    if kind not in EVENT_TYPES:
        raise ValueError(f"its kind {kind!r:.40} is unknown")
    if not isinstance(detail, dict):
        raise ValueError("its detail is no JSON object")
    values = EVENT_TYPES[kind]._from_detail(detail) | {
        "round": round,
        "machine": machine,
        "text": text,
    }
    try:
        return _validator(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None


@cache
def _validator(kind: str) -> TypeAdapter[Event]:
    return TypeAdapter(EVENT_TYPES[kind])


# What the rules decide


@dataclass(frozen=True)
class Convicted(Event):
    """A rule found the machine faulty. `evidence` holds the figures that decided it."""

    rule: str
    evidence: dict[str, Any] = field(default_factory=dict)


class Excluded(Convicted):
    kind = "excluded"


class Suspected(Convicted):
    """The machine stays in play, since the fleet would otherwise have fewer than h machines."""

    kind = "suspect"


class AllExcluded(Event):
    kind = "all-excluded"


@dataclass(frozen=True)
class Readmitted(Event):
    """The machine's verdict is lifted. With no `cause`, an operator or the scenario asked."""

    kind = "readmitted"
    cause: Literal["readmit_after"] | None = None


@dataclass(frozen=True)
class SecondChance(Event):
    """The machine's policy forgets its rewards for `command`, or for all commands if it is None."""

    kind = "second-chance"
    command: int | None


@dataclass(frozen=True)
class Switched(Event):
    """Two arms swap places in the machine's record: after a trial, or to undo a false win."""

    kind = "switched"
    old: int  # the arm that it leaves
    new: int


@dataclass(frozen=True)
class Undecided(Event):
    """Two machines disagree, and too few others answer to tell which is wrong."""

    kind = "undecided"
    machines: list[str]


# Machines that come and go


@dataclass(frozen=True)
class Unreachable(Event):
    """The machine is no longer selected. With no `cause`, it has stopped answering."""

    kind = "unreachable"
    cause: Literal["failed reads"] | None = None


class Back(Event):
    kind = "back"


class Short(Event):
    """Fewer than h machines answer."""

    kind = "short"


class Flooding(Event):
    """The machine is set aside for sending more than the rate limit allows."""

    kind = "flooding"


class Dawdling(Event):
    """The device is set aside for taking far longer than `read_s` over each reading."""

    kind = "dawdling"


class Slow(Event):
    """The machine holds the others up, and stays in play."""

    kind = "slow"


# What is done to a run


@dataclass(frozen=True)
class FaultApplied(Event):
    """`do` is the fault's verb. `machine` is its target, which may be the broker or the agent."""

    kind, accumulates = "fault", True
    do: str
    link: dict[str, Any] | None = None  # for set-link: the keys that differ from a sound link's


@dataclass(frozen=True)
class Injected(Event):
    """The machine's noise was changed while it ran. `noise` leaves out keys at their defaults."""

    kind, accumulates = "injected", True
    noise: dict[str, Any]

    @property
    def is_honest(self) -> bool:
        return "kind" not in self.noise  # since "honest" is the default

    def _to_detail(self) -> dict[str, Any]:
        return self.noise

    @classmethod
    def _from_detail(cls, detail: dict[str, Any]) -> dict[str, Any]:
        return {"noise": detail}


class Drifted(Event):
    """The arms' means change. It follows from the scenario, so only the report makes one."""

    kind = "drift"


class PremiseBroken(Event):
    """The fleet's noise breaks what the guarantee for honest machines assumes."""

    kind = "premise"


@dataclass(frozen=True)
class ScenarioChanged(Event):
    """The run was resumed with other devices or other keys."""

    kind, accumulates = "changed", True
    added: list[str]
    removed: list[str]
    keys: dict[str, list[Any]]  # the old value and the new


class RunResumed(Event):
    kind, accumulates = "resumed", True


class Condition(NamedTuple):
    """What one machine's events so far say of it."""

    verdict: Convicted | None = None  # the one that stands
    absence: Unreachable | None = None  # why it is away

    def after(self, event: Event) -> Self:
        match event:
            case Convicted():
                return self._replace(verdict=event)
            case Readmitted():
                return self._replace(verdict=None)
            case Unreachable():
                return self._replace(absence=event)
            case Back():
                return self._replace(absence=None)
        return self

    @property
    def status(self) -> Status:
        if self.verdict:
            return "excluded" if isinstance(self.verdict, Excluded) else "suspect"
        return "unreachable" if self.absence else "active"
