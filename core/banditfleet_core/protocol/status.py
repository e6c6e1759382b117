"""The retained status of a fleet, for other programs. See docs/reference/operating.md."""

from typing import Literal

from pydantic import AwareDatetime, Field

from banditfleet_core.protocol.messages import Message, Strict, Token

STATUS_EVERY_S = 10.0
STALE_AFTER_S = 60.0
MAX_STATUS_BYTES = 120_000  # AWS IoT takes 128 kB

AgentState = Literal["running", "ended", "stopped", "gone"]
MachineState = Literal["active", "sleeping", "failing", "unreachable", "suspect", "excluded"]
WELL = "active", "sleeping"
Unjudged = Literal[
    "no-rules",
    "too-early",
    "too-few-machines",
    "peers-silent",
    "peers-frozen",
    "few-peers-met",
    "disputed",
    "frozen",
    "duplicate-id",
    "out-of-range",
    "not-heard",
    "reads-fail",
]
"""Why the rules cannot judge a machine that answers."""


class MachineStatus(Strict):
    """One machine of the fleet."""

    id: str
    status: MachineState
    since: AwareDatetime = Field(description="When it got that status.")
    reason: str | None = Field(description="Why, in words.")
    last_heard: AwareDatetime | None = Field(description="Null if it never was.")
    probation: int = Field(description="After a readmission: the checks until it is a peer.")
    unjudged: Unjudged | None = Field(None, description="Why the rules cannot judge it, if so.")


class Status(Message):
    """Agent to anyone, retained. Once the agent is gone, all after `agent` is null or empty."""

    type: Literal["status"] = "status"
    fleet: str
    run: Token
    agent: AgentState = Field(
        description="`ended`: the run is over. `stopped`: it can be resumed. `gone`: the broker "
        "has lost the agent, and sent this as its will."
    )
    time: AwareDatetime | None = Field(None, description="When this was sent.")
    round: int | None = Field(None, description="The last round played.")
    best_arm: str | None = Field(None, description="Its name. Null until there is a reward.")
    recent_reward: float | None = Field(None, description="That arm's recent mean, from 0 to 1.")
    recent_reading: float | None = Field(None, description="That mean, in the scenario's range.")
    unit: str | None = Field(None, description="Of `recent_reading`, if the scenario names one.")
    counts: dict[str, int] = Field({}, description="By status, over all machines.")
    unjudged: int | None = Field(None, description="How many machines the rules cannot judge.")
    machines: list[MachineStatus] = Field(
        [], description="The convicted first, and the active last."
    )
    unlisted: int = Field(0, description="How many were cut from the end of `machines`, to fit.")

    @property
    def all_is_well(self) -> bool:
        """Whether the agent runs, and every machine is active or asleep, and is judged."""
        in_trouble = sum(count for state, count in self.counts.items() if state not in WELL)
        return self.agent == "running" and not in_trouble and self.unjudged == 0

    def encode(self) -> bytes:
        """With its nulls, so that a reader's template finds every key."""
        return self.__pydantic_serializer__.to_json(self)
