"""Every message of the protocol, as JSON over MQTT 3.1.1. See docs/reference/protocol.md."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Self, TypeVar, final

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from banditfleet_core.policies import POLICIES
from banditfleet_core.protocol import (
    MAX_ARMS,
    MAX_BATCH,
    MAX_MEMO_CHARS,
    MAX_NAME_CHARS,
    MAX_PAYLOAD_BYTES,
    MAX_ROUNDS,
    MAX_SLEEP_S,
)

NO_ARM = -1
"""Ground truth for a reward that came from no arm at all."""

SESSIONS = 2**30
"""A session's number is below this."""

Token = Annotated[str, Field(pattern=r"^[0-9a-z-]{1,32}$")]
Session = Annotated[int, Field(ge=0, lt=SESSIONS)]
Round = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
Count = Annotated[int, Field(ge=0, le=MAX_ROUNDS)]
Arm = Annotated[int, Field(ge=0, lt=MAX_ARMS)]
Reward = Annotated[float, Field(ge=0, le=1)]
Memo = Annotated[str, Field(max_length=MAX_MEMO_CHARS)]
Complaint = Annotated[str, Field(max_length=1_000)]

T = TypeVar("T")
# Describing every bad entry of a long list would take far longer than accepting a good one.
Entries = Annotated[list[T], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Message(Strict):
    """Unknown fields are ignored, so a later release can add some under the same version."""

    v: Literal[1] = Field(1, description="The protocol's version.")

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)


if TYPE_CHECKING:
    PolicyName = str
else:
    PolicyName = Literal[*POLICIES, "custom"]


class Policy(Strict):
    """How a machine picks its commands."""

    name: PolicyName = Field(
        description="`custom` is whatever policy the machine itself was started with."
    )
    exploration: float = Field(
        ge=0, description="For ct-ucb, c₁·n^α·ln n. For kl-ucb, the interval's level ℓ."
    )


class Hello(Message):
    """Agent to machine: join this run. The answer is a presence."""

    type: Literal["hello"] = "hello"
    run: Token = Field(description="The run's id.")
    arms: int = Field(ge=1, le=MAX_ARMS, description="The number of arms.")
    rounds: Round = Field(description="The run's length, n.")
    policy: Policy
    excluded: Complaint | None = Field(None, description="Why, while this device is excluded.")
    seed: Annotated[str, Field(pattern=r"^[0-9a-f]{1,16}$")] = Field(
        description="This machine's own seed, in hexadecimal. A device may ignore it."
    )
    deadline_s: float = Field(10.0, gt=0, description="How long a reply may take.")
    read_s: float = Field(1.0, ge=0, description="Added to a device's deadline for each pull.")
    wait_s: float | None = Field(
        None, gt=0, description="How long a device that has woken should wait for a request."
    )


class Question(Message):
    """A numbered message that makes a machine pull."""

    run: Token
    session: Session = Field(description="The session that this is meant for.")
    number: Round = Field(description="Grows from one request to the next, with gaps.")


class Answer(Message):
    """What a machine pulled for the request with the same run, session and number."""

    run: Token
    session: Session
    number: Round


class Request(Question):
    """Agent to machine: pull once for each of these rounds. The answer is a reply."""

    type: Literal["request"] = "request"
    rounds: Entries[Round] = Field(min_length=1, max_length=MAX_BATCH)
    counts: Entries[Count] = Field(
        max_length=MAX_ARMS, description="T: the pulls on record, by command. It may fall."
    )
    sums: Entries[Annotated[float, Field(ge=0)]] = Field(
        max_length=MAX_ARMS, description="S: the rewards on record, by command."
    )
    pulls: Count | None = Field(
        None,
        description="The pulls, made or failed, accepted from this machine so far. "
        "If left out, the sum of `counts`.",
    )
    memo: Memo | None = Field(None, description="The memo of the last accepted reply.")

    @property
    def first_pull(self) -> int:
        """The number of its first pull among all of the machine's, from 0."""
        return sum(self.counts) if self.pulls is None else self.pulls

    @model_validator(mode="after")
    def _check_record(self) -> Self:
        if len(self.counts) != len(self.sums) or any(map(float.__gt__, self.sums, self.counts)):
            raise ValueError("each count needs one sum, which cannot exceed it")
        return self


class Reply(Answer):
    """Machine to agent: one command and one reward for each requested round."""

    type: Literal["reply"] = "reply"
    commands: Entries[Arm] = Field(max_length=MAX_BATCH)
    rewards: Entries[Reward | None] = Field(
        max_length=MAX_BATCH, description="A null is a failed read."
    )
    clamped: int | None = Field(
        None,
        ge=0,
        le=MAX_BATCH,
        description="How many of the rewards are 0 or 1 because a reading was out of range.",
    )
    pulled: Entries[Annotated[int, Field(ge=NO_ARM, lt=MAX_ARMS)]] | None = Field(
        None,
        max_length=MAX_BATCH,
        description="Emulated machines only: the arms really pulled, -1 for none.",
    )
    memo: Memo | None = Field(None, description="Text to be handed back with the next request.")
    error: Complaint | None = Field(None, description="Why the last failed read failed.")


@final
class Presence(Message):
    """Machine to agent: this is my run and session."""

    type: Literal["presence"] = "presence"
    run: Token | None = Field(None, description="Left out until the first hello.")
    session: Session = Field(description="Random at boot, and one more for each run joined.")
    online: bool = Field(True, description="False in a will, and in the answer to an end.")
    max_batch: int | None = Field(None, ge=1, description="The most rounds in one request.")
    sleep_s: float | None = Field(
        None, gt=0, le=MAX_SLEEP_S, description="It sleeps from now on, for about this long."
    )
    error: Complaint | None = Field(None, description="Why the machine cannot take part.")


class End(Message):
    """Agent to machine: the run is over. The answer is a presence that is not online."""

    type: Literal["end"] = "end"
    run: Token


class Refusal(Message):
    """Agent to a machine that has sent a presence: your id is not in the fleet. No answer."""

    type: Literal["refusal"] = "refusal"
    run: Token


class Announcement(Message):
    """The agent's heartbeat. Machines do not read it."""

    type: Literal["announcement"] = "announcement"
    run: Token
    session: Session = Field(description="Random each time that the agent starts.")
    new: bool = Field(False, description="True until the agent has heard one of its own.")
    ended: bool = False
    injections: Count | None = Field(
        None, description="How many have taken effect. Left out if the rules have no guarantee."
    )
    premise: Complaint | None = Field(None, description="Why the guarantee does not hold.")


class Injection(Message):
    """Operator to emulated machine: take this noise from your next request on."""

    type: Literal["injection"] = "injection"
    token: Token = Field(description="Random. A repeated token is only confirmed again.")
    run: Token
    noise: dict[str, Any] = Field(description="A built-in noise model, as in a scenario.")


class Readmission(Message):
    """Operator to agent: lift this machine's verdict, from the next batch on."""

    type: Literal["readmission"] = "readmission"
    token: Token = Field(description="Random. A repeated token is only confirmed again.")
    run: Token
    machine: str = Field(max_length=MAX_NAME_CHARS, description="Its id.")


class Confirmation(Message):
    """To the operator: the injection or readmission with this token was taken, or refused."""

    type: Literal["confirmation"] = "confirmation"
    token: Token
    error: Complaint | None = None


class MessageError(Exception):
    """The peer sent something that the protocol does not allow."""


M = TypeVar("M", bound=Message)


class Decoder(Generic[M]):
    """Turns payloads into the messages that one topic carries."""

    def __init__(self, union: Any) -> None:
        adapter: TypeAdapter[M] = TypeAdapter(Annotated[union, Field(discriminator="type")])
        self._validate: Callable[[bytes], M] = adapter.validator.validate_json

    @staticmethod
    @functools.cache
    def of(*kinds: type[Message]) -> "Decoder[Any]":
        """The decoder for these kinds. It is cached, since building one takes a millisecond."""
        return Decoder(functools.reduce(operator.or_, kinds))

    def __call__(self, payload: bytes) -> M:
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise MessageError(f"larger than the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        try:
            message = self._validate(payload)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            field = ".".join(map(str, first["loc"][1:]))
            raise MessageError(f"{field or 'message'}: {first['msg']:.120}") from None
        if "v" not in message.model_fields_set:
            raise MessageError("v: the version is missing")
        return message


# The covert task's messages. A step with no pull sends nothing, and no message names its step.

MAX_REWARD = 1e9  # far past any mean that a scenario may have, and its square is still finite


class PullRequest(Question):
    """Covert agent to machine: pull this arm once. Pulls are numbered 1, 2, … with no gaps."""

    type: Literal["pull"] = "pull"
    arm: Arm


class Reading(Answer):
    """Machine to covert agent: the reward of that pull."""

    type: Literal["reading"] = "reading"
    reward: float = Field(
        ge=-MAX_REWARD, le=MAX_REWARD, description="In units of the noise's standard deviation."
    )
