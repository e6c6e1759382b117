"""Every message of the protocol, as JSON over MQTT 3.1.1 at QoS 1. See docs/protocol.md."""

import functools
import operator
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from banditfleet_core.limits import (
    MAX_ARMS,
    MAX_BATCH,
    MAX_MEMO_CHARS,
    MAX_PAYLOAD_BYTES,
    MAX_ROUNDS,
)

NO_ARM = -1
"""Ground truth for a reward that came from no arm at all."""

SESSIONS = 2**30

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


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Message(_Strict):
    """Unknown fields are ignored, so a later release can add some under the same version."""

    v: Literal[1] = Field(1, description="The protocol's version.")

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)


class Policy(_Strict):
    """How a machine picks its commands."""

    name: Literal["ct-ucb", "kl-ucb", "custom"] = Field(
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
    seed: Annotated[str, Field(pattern=r"^[0-9a-f]{1,16}$")] = Field(
        description="This machine's own seed, in hexadecimal. A device may ignore it."
    )
    deadline_s: float = Field(10.0, gt=0, description="How long a reply may take.")
    read_s: float = Field(1.0, ge=0, description="Added to a device's deadline for each pull.")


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
        max_length=MAX_ARMS, description="T: the pulls on record, by command."
    )
    sums: Entries[Annotated[float, Field(ge=0)]] = Field(
        max_length=MAX_ARMS, description="S: the rewards on record, by command."
    )
    memo: Memo | None = Field(None, description="The memo of the last accepted reply.")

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
        max_length=MAX_BATCH, description="A null is a missed pull."
    )
    pulled: Entries[Annotated[int, Field(ge=NO_ARM, lt=MAX_ARMS)]] | None = Field(
        None,
        max_length=MAX_BATCH,
        description="Emulated machines only: the arms really pulled, -1 for none.",
    )
    memo: Memo | None = Field(None, description="Text to be handed back with the next request.")


class Presence(Message):
    """Machine to agent: this is my run and session."""

    type: Literal["presence"] = "presence"
    run: Token | None = Field(None, description="Left out until the first hello.")
    session: Session = Field(description="Random at boot, and one more for each run joined.")
    online: bool = Field(True, description="False in a will, and in the answer to an end.")
    max_batch: int | None = Field(None, ge=1, description="The most rounds in one request.")
    error: Complaint | None = Field(None, description="Why the machine cannot take part.")


class End(Message):
    """Agent to machine: the run is over. The answer is a presence that is not online."""

    type: Literal["end"] = "end"
    run: Token


class Announcement(Message):
    """The agent's heartbeat. Machines do not read it."""

    type: Literal["announcement"] = "announcement"
    run: Token
    session: Session = Field(description="Random each time that the agent starts.")
    new: bool = Field(False, description="True until the agent has heard one of its own.")
    ended: bool = False


class Injection(Message):
    """Operator to emulated machine: take this noise from your next request on."""

    type: Literal["injection"] = "injection"
    token: Token = Field(description="Random. A repeated token is only confirmed again.")
    run: Token
    noise: dict[str, Any] = Field(description="A built-in noise model, as in a scenario.")


class Confirmation(Message):
    """Emulated machine to operator: the injection with this token was taken, or refused."""

    type: Literal["confirmation"] = "confirmation"
    token: Token
    error: Complaint | None = None


class MessageError(Exception):
    """The peer sent something that the protocol does not allow."""


M = TypeVar("M", bound=Message)


class Decoder(Generic[M]):
    """Turns payloads into the messages that one topic carries."""

    def __init__(self, union: Any) -> None:
        self._adapter: TypeAdapter[M] = TypeAdapter(Annotated[union, Field(discriminator="type")])

    @staticmethod
    @functools.cache
    def of(*kinds: type[Message]) -> "Decoder[Any]":
        """One decoder for all who want these kinds, since building it takes a millisecond."""
        return Decoder(functools.reduce(operator.or_, kinds))

    def __call__(self, payload: bytes) -> M:
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise MessageError(f"larger than the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        try:
            message = self._adapter.validate_json(payload)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            field = ".".join(map(str, first["loc"][1:]))
            raise MessageError(f"{field or 'message'}: {first['msg']:.120}") from None
        if "v" not in message.model_fields_set:
            raise MessageError("v: the version is missing")
        return message
