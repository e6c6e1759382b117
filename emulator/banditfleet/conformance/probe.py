"""A stand-in for the agent, which talks to one device and keeps all that it hears.

It reads reports leniently, and notes a violation of the schema separately, so that a device with
one flaw fails only one check.
"""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import from_json, to_json

from banditfleet.runtime.flaws import Flaw, Line
from banditfleet_agent.rules.wasteful import ROUNDING_SLACK
from banditfleet_agent.settings import Timing
from banditfleet_core.errors import RunError
from banditfleet_core.mqtt.link import Link
from banditfleet_core.policies import POLICY_NUMBERS, index
from banditfleet_core.protocol import MAX_ROUNDS
from banditfleet_core.protocol.messages import (
    Announcement,
    Decoder,
    Hello,
    MessageError,
    Policy,
    Presence,
    Reply,
)
from banditfleet_core.protocol.topics import agent_topic, machine_topic

Fields = dict[str, Any]

CT_UCB = Policy(name="ct-ucb", exploration=9)
USUAL_BATCH = 64  # a scenario's default

_MOST_HEARD = 10_000
_COPIES = 8  # of a message that gets no answer
_HELLO_EVERY_S = 0.2  # a program that is still starting misses the first ones
_POLL_S = 0.02
_decode: Decoder[Presence | Reply] = Decoder.of(Presence, Reply)
_decode_announcement: Decoder[Announcement] = Decoder.of(Announcement)


class FlawError(Exception):
    def __init__(self, finding: str, fix: str, line: Line) -> None:
        self.flaw = Flaw(finding, fix, line)


class SilenceError(Exception):
    """The device did not answer in time, or has exited."""


class BlockedError(Exception):
    """This check cannot be made, because of a flaw that the one with this name reports."""


@contextmanager
def silence_means(when: str, fix: str, line: Line) -> Iterator[None]:
    """Within the block, a silent device has this flaw."""
    try:
        yield
    except SilenceError as silence:
        raise FlawError(f"{when}, {silence}", fix, line) from None


def topics(fleet: str, id: str) -> list[str]:
    """Those that a probe's link subscribes to."""
    return [agent_topic(fleet), machine_topic(fleet, id, "report")]


def is_online(report: Fields) -> bool:
    return report.get("type") == "presence" and report.get("online") is not False


def is_reply_to(request: Fields) -> Callable[[Fields], bool]:
    """Tells whether a report is a reply that echoes this request's run, session and number."""
    echo = {key: request[key] for key in ("run", "session", "number")} | {"type": "reply"}
    return lambda report: all(report.get(key) == value for key, value in echo.items())


class Probe:
    """The device has `boot_s` to answer its first hello."""

    def __init__(
        self, link: Link, fleet: str, id: str, arms: int, timing: Timing, boot_s: float
    ) -> None:
        self.id, self.fleet, self.arms, self.timing = id, fleet, arms, timing
        self.boot_s = boot_s
        self.requests = machine_topic(fleet, id, "request")
        self.exited: str | None = None  # if the device is a program that has exited, how it did
        self.session: Any = None
        self.max_batch: int | None = None
        self.number = 1  # the next request's is higher
        self.heard: list[Fields] = []
        self.invalid: str | None = None  # what was wrong with the first invalid message
        self.pull_times_s: list[float] = []
        self.link = link
        self.begin_run()

    def begin_run(self, policy: Policy = CT_UCB, **fields: object) -> None:
        """Make the hello of a new run, with these fields in place of the usual."""
        hello = Hello(
            run=f"check-{secrets.token_hex(4)}",
            arms=self.arms,
            rounds=MAX_ROUNDS,
            policy=policy,
            seed="0",
            deadline_s=self.timing.deadline_s,
            read_s=self.timing.read_s,
        )
        self.policy = policy
        self.hello: Fields = hello.model_dump(exclude_none=True) | fields
        self._memo: Fields = {}

    def note_exit(self, how: str) -> None:
        self.exited = how
        self.link.wake()

    def request(self, counts: Sequence[int], sums: Sequence[float], pulls: int = 1) -> Fields:
        """The next request. It skips a number, so that a check can send an older one.

        `counts` and `sums` may be for the last arms alone. The others then look poor.
        """
        number, others = self.number + 1, self.arms - len(counts)
        self.number = number + pulls
        return {
            "v": 1,
            "type": "request",
            "run": self.hello["run"],
            "session": self.session,
            "number": number,
            "rounds": list(range(number, number + pulls)),
            "counts": [900] * others + list(counts),
            "sums": [90.0] * others + list(sums),
            **self._memo,
        }

    def first_request(self) -> Fields:
        """The next request, for one pull by a machine with nothing on record."""
        return self.request([0] * self.arms, [0.0] * self.arms)

    def send(self, *messages: Fields | bytes, qos: int = 0) -> None:
        payloads = [each if isinstance(each, bytes) else to_json(each) for each in messages]
        self.link.post_all([(self.requests, each) for each in payloads], watched=bool(qos))

    async def greet(self, timeout_s: float | None = None) -> Fields:
        """The presence with which the device joins the run, or refuses to."""

        def is_answer(report: Fields) -> bool:
            joined = is_online(report) and report.get("run") == self.hello["run"]
            return joined or bool(report.get("type") == "presence" and report.get("error"))

        timeout_s = timeout_s or self.timing.deadline_s
        copies = max(_COPIES, round(timeout_s / _HELLO_EVERY_S))
        return await self.exchange([self.hello], is_answer, timeout_s, copies)

    async def join(self, timeout_s: float | None = None) -> None:
        """Have it join the run. A refusal may be a late answer to an earlier hello."""
        give_up_at = time.monotonic() + (timeout_s or self.timing.deadline_s)
        while (presence := await self.greet(timeout_s)).get("run") != self.hello["run"]:
            if time.monotonic() > give_up_at:
                raise SilenceError(f"it refuses to join: {presence['error']}")
            await self.listen(_HELLO_EVERY_S)
        self.session = presence.get("session")

    async def ask(
        self,
        request: Fields,
        *,
        timed: bool = False,
        copies: int = _COPIES,
        qos: int = 0,
        queued: int = 0,
        as_bytes: bytes | None = None,
    ) -> Fields:
        """The reply to this request, which is sent `as_bytes` if those are given.

        The device may first have to make `queued` pulls for earlier requests.
        """
        pulls, began = len(request["rounds"]), time.monotonic()
        timeout_s = self.timing.deadline_s + self.timing.read_s * (queued + pulls)
        sent = [as_bytes or request]
        reply = await self.exchange(sent, is_reply_to(request), timeout_s, copies, qos)
        if timed:
            self.pull_times_s.append((time.monotonic() - began) / pulls)
        self._check_fit(reply, pulls)
        self._memo = {"memo": reply["memo"]} if reply.get("memo") else {}
        return reply

    async def reports_after(self, *messages: Fields | bytes, qos: int = 0) -> list[Fields]:
        """Send these, and then a good request, whose reply shows that they have been handled."""
        start = len(self.heard)
        self.send(*messages, qos=qos)
        queued = sum(isinstance(each, dict) and "rounds" in each for each in messages)
        await self.ask(self.first_request(), queued=queued)
        return self.heard[start:]

    async def exchange(
        self,
        messages: Sequence[Fields | bytes],
        is_answer: Callable[[Fields], bool],
        timeout_s: float,
        copies: int = _COPIES,
        qos: int = 0,
    ) -> Fields:
        """Send the messages together, until an answer comes or all `copies` have been sent."""
        for _ in range(copies):
            self.send(*messages, qos=qos)
            if answer := await self.listen(timeout_s / copies, is_answer):
                return answer
        kind = last["type"] if isinstance(last := messages[-1], dict) else "request"
        raise SilenceError(f"it gave no answer to the {kind} in {timeout_s:.0f} s")

    async def listen(self, seconds: float, until: Callable[[Fields], bool] | None = None) -> Fields:
        """The first new report that `until` accepts, or else an empty one."""
        stop_at = time.monotonic() + seconds
        while (left_s := stop_at - time.monotonic()) > 0:
            if self.exited:
                raise SilenceError(self.exited)
            start = len(self.heard)
            for topic, payload in await self.link.receive(left_s):
                if topic == agent_topic(self.fleet):
                    self._refuse_running_fleet(payload)
                else:
                    self._note(payload)
            if until and (report := next(filter(until, self.heard[start:]), None)):
                return report
        return {}

    async def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        """Listen until the condition holds. False if it does not in that time."""
        stop_at = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > stop_at:
                return False
            await self.listen(_POLL_S)
        return True

    def pulls(self, reply: Fields) -> list[tuple[int, float | None]]:
        """A reply's commands and rewards."""
        with suppress(KeyError, TypeError, ValueError):
            pulls = list(zip(reply["commands"], reply["rewards"], strict=True))
            if pulls and all(arm in range(self.arms) and 0 <= (r or 0) <= 1 for arm, r in pulls):
                return [(int(arm), reward) for arm, reward in pulls]
        raise BlockedError("schema")

    def wrong_command(self, request: Fields, reply: Fields) -> str | None:
        """The reply's first command that the run's policy cannot have picked, in words."""
        counts, sums = list(request["counts"]), list(request["sums"])
        policy, exploration = POLICY_NUMBERS[self.policy.name], self.policy.exploration
        indices = [index(policy, exploration, s, t) for s, t in zip(sums, counts, strict=True)]
        for place, (arm, reward) in enumerate(self.pulls(reply)):
            records = list(zip(counts[: arm + 1], sums, strict=False))
            tied = records.index(records[arm]) if place == 0 or not counts[arm] else arm
            best = indices.index(max(indices))
            if (right := best if indices[arm] + ROUNDING_SLACK < indices[best] else tied) != arm:
                return f"it commanded arm {arm} and not {right}" + f" in pull {place + 1}" * bool(
                    place
                )
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
                indices[arm] = index(policy, exploration, sums[arm], counts[arm])
        return None

    def _refuse_running_fleet(self, payload: bytes) -> None:
        with suppress(MessageError):
            if not _decode_announcement(payload).ended:
                raise RunError(
                    f'An agent is running the fleet "{self.fleet}", and a check would take the '
                    "device out of its run. Wait for its end, or start the device with another "
                    "fleet name and give that to --fleet."
                )

    def _note(self, payload: bytes) -> None:
        try:
            _decode(payload)
        except MessageError as error:
            self.invalid = self.invalid or str(error)
        with suppress(ValueError):
            if isinstance(report := from_json(payload), dict):
                self.heard.append(report)
        if len(self.heard) > _MOST_HEARD:
            raise RunError(f'"{self.id}" sent {_MOST_HEARD:,} messages. Send only answers.')

    def _check_fit(self, reply: Fields, pulls: int) -> None:
        """Check that the reply fits its request, which the schema alone cannot do."""
        if self.invalid:
            return
        if (len(reply["commands"]), len(reply["rewards"])) != (pulls, pulls):
            self.invalid = f"a reply needs one command and one reward for each of {pulls} rounds"
        elif (arm := max(reply["commands"])) >= self.arms:
            self.invalid = f"commands: there is no arm {arm}; they count from 0 to {self.arms - 1}"
