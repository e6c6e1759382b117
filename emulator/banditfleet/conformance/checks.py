"""The checks of `check-device`, each under its own name, in the order in which they run.

A check returns what it saw, or raises `FlawError` with what is wrong and how to fix it. Those that
take a `ProgramUnderTest` run only with `--command`.
"""

import statistics

from pydantic_core import to_json

from banditfleet.conformance.probe import (
    EXPLORATION,
    Fields,
    FlawError,
    Probe,
    ProgramUnderTest,
    SilenceError,
)
from banditfleet.scenario.faults import Fault
from banditfleet_agent.rules.wasteful import ROUNDING_SLACK
from banditfleet_core.mqtt.link import MAX_BACKOFF_S
from banditfleet_core.policies import POLICY_NUMBERS, index
from banditfleet_core.protocol.messages import SESSIONS
from banditfleet_core.protocol.topics import machine_topic, machine_user

APPEAR_S = 5.0  # a device that has lost its broker is back within 2 s
_MOST_PULLS = 8  # in one request
_USUAL_BATCH = 64
_OUTAGE_S = 1.25 * MAX_BACKOFF_S  # so that at least one of the program's attempts is refused


class UnreadableError(Exception):
    """A reply is too far from the schema to be checked."""


async def appears(probe: Probe) -> str:
    try:
        presence = await probe.greet(probe.boot_s)
    except SilenceError as silence:
        if probe.heard or probe.invalid:
            raise FlawError(
                probe.invalid or "it sends messages, and none is a presence with the hello's run",
                "Answer each hello with a presence that has the hello's run.",
            ) from None
        requests, reports = (machine_topic(probe.fleet, probe.id, c) for c in ("request", "report"))
        raise FlawError(
            str(silence),
            f"Start it on this broker as {machine_user(probe.id)}. It must read {requests} "
            f"and write {reports}, and a broker may deny either in silence.",
        ) from None
    if presence.get("error"):
        raise FlawError(
            f"it refuses to join: {presence['error']}",
            "Give --arms its number of arms, and let it run ct-ucb.",
        )
    probe.session = presence.get("session")
    if isinstance(most := presence.get("max_batch"), int) and most > 0:
        probe.max_batch = most
    return "it joins a run" + (f", in batches of up to {most}" if probe.max_batch else "")


async def session(probe: Probe) -> str:
    await probe.greet(APPEAR_S)
    await probe.listen(0.3)  # in case a second device with this id answers too
    joined = (report for report in probe.heard if report.get("run") == probe.hello.run)
    if any(report.get("session") != probe.session for report in joined):
        raise FlawError(
            "it answers the same hello with different sessions",
            "Change the session only for a new run, and give no two devices one id.",
        )
    return "a repeated hello changes nothing"


async def answers(probe: Probe) -> str:
    try:
        await probe.ask(probe.first_request())
    except SilenceError as silence:
        raise FlawError(
            str(silence),
            "Send a reply with the request's run, session and number. If it is slow, "
            "raise --read-s.",
        ) from None
    return "a request gets its reply"


async def reads(probe: Probe) -> str:
    counts, sums = [0] * probe.arms, [0.0] * probe.arms
    missed, clamped, left = set(), 0, probe.arms + 1
    while left:
        pulls = min(left, probe.max_batch or left, _MOST_PULLS)
        left -= pulls
        reply = await probe.ask(probe.request(counts, sums, pulls))
        clamped += count if isinstance(count := reply.get("clamped"), int) else 0
        for arm, reward in _pulls(probe, reply):
            if reward is None:
                missed.add(arm)
            else:
                counts[arm] += 1
                sums[arm] += reward
    if dead := [arm for arm in sorted(missed) if not counts[arm]]:
        raise FlawError(
            f"every pull of arm {dead[0]} was missed",
            "See the device's log for why the read failed, and check --arms.",
        )
    if clamped >= sum(counts):
        raise FlawError(
            "every reading was outside its range, and was clamped",
            "Set reward_range to the lowest and highest reading. The device's log shows them.",
        )
    finding = f"{sum(counts)} of {probe.arms + 1} pulls gave a reward"
    return finding + (f", {clamped} of them clamped to its range" if clamped else "")


async def policy(probe: Probe) -> str:
    """Send it counts and sums for which the right command is known, whatever its sensor reads."""
    others = probe.arms - 2
    # These are for the last two arms. In the last two records, one of them has the index 0.8 + 0.1,
    # and the other has its mean + 0.3.
    records = {
        "nothing": ([0, 0], [0.0, 0.0]),
        "a better last arm": ([900, 900], [180.0, 720.0]),
        "an arm worth exploring": ([900, 100], [720.0, 63.0]),
        "an arm not worth exploring": ([900, 100], [720.0, 57.0]),
    }
    for name, (last_counts, last_sums) in records.items():
        counts, sums = [900] * others + last_counts, [90.0] * others + last_sums
        pulls = 1 if any(last_counts) else min(2, probe.max_batch or 2)
        for arm, reward in _pulls(probe, await probe.ask(probe.request(counts, sums, pulls))):
            policy = POLICY_NUMBERS["ct-ucb"]
            indices = [index(policy, EXPLORATION, s, t) for s, t in zip(sums, counts, strict=True)]
            if indices[arm] + ROUNDING_SLACK < max(indices):
                raise FlawError(
                    f"with {name} on record, it commanded arm {arm} and not "
                    f"{indices.index(max(indices))}",
                    "Start from the request's counts and sums, update them after each pull, and "
                    "command an untried arm, or else the highest S/T + sqrt(exploration/T).",
                )
            if reward is not None:
                counts[arm] += 1
                sums[arm] += reward
    return "its commands are CT-UCB's"


async def repeats(probe: Probe) -> str:
    fix = "Keep the last reply. Send it again for the same number, and ignore a lower number."
    request = probe.first_request()
    first = await probe.ask(request)
    try:
        again = await probe.ask(request, timed=False)
    except SilenceError:
        raise FlawError("it ignores a repeated request", fix) from None
    # A second pull could give the same reading. With these counts it would command another arm.
    tried = [int(first.get("commands") == [arm]) for arm in range(probe.arms)]
    altered = request | {"counts": tried}
    older = request | {"number": request["number"] - 1}
    replies = [again, *await probe.replies_to(altered, older)]
    if any(reply.get("number") == older["number"] for reply in replies):
        raise FlawError("it pulls for a request older than its last", fix)
    repeated = [reply for reply in replies if reply.get("number") == request["number"]]
    if any(to_json(_body(reply)) != to_json(_body(first)) for reply in repeated):
        raise FlawError("it pulls again for a repeated request", fix)
    return "a repeated request gets the cached reply"


async def old_runs(probe: Probe) -> str:
    session = (probe.session + 1) % SESSIONS if isinstance(probe.session, int) else 0
    strays = {
        "run": probe.first_request() | {"run": "an-old-run"},
        "session": probe.first_request() | {"session": session},
    }
    answered = [reply.get("number") for reply in await probe.replies_to(*strays.values())]
    for key, stray in strays.items():
        if stray["number"] in answered:
            raise FlawError(
                f"it pulls for a request with another {key}",
                "Pull only if both run and session are your own. Otherwise send a presence.",
            )
    return "another run's or session's request causes no pull"


async def garbage(probe: Probe) -> str:
    fix = "Ignore a message that does not parse, lacks a field, or has another type or version."
    flawed = [
        probe.first_request() | {"v": 2},
        probe.first_request() | {"type": "reboot"},
        {key: value for key, value in probe.first_request().items() if key != "rounds"},
    ]
    junk = [b"", b"\xff\xfe\0", b"hello", b"null", b"[1]", b"{}", b'{"v": 1, "type": "hel']
    try:
        replies = await probe.replies_to(*junk, b'{"v": 1, "type": "hello"}', *flawed)
    except SilenceError:
        raise FlawError("it stops answering after garbage", fix) from None
    numbers = [message["number"] for message in flawed]
    if any(reply.get("number") in numbers for reply in replies):
        raise FlawError("it pulls for a message that is not a request of version 1", fix)
    return "it ignores garbage and goes on"


async def reboots(program: ProgramUnderTest, probe: Probe) -> str:
    before = probe.session
    await _boot_and_join(program, probe, relayed=True)
    if probe.session == before:
        raise FlawError(
            f"it has the session {before} after each boot, so a request could be pulled twice",
            "Draw the session at boot, from a source that differs each time, such as os.urandom.",
        )
    return "it has a new session after a reboot"


async def reconnects(program: ProgramUnderTest, probe: Probe) -> str:
    await probe.ask(probe.first_request(), timed=False)  # so that no old presence is on its way
    await program.supervisor.apply(Fault(0, "disconnect", probe.id))
    if not await probe.listen(probe.timing.deadline_s, _is_online):
        raise FlawError(
            f"no presence in {probe.timing.deadline_s:g} s after its connection was broken",
            "Reconnect for ever, at least every 2 s, and send a presence after each connect.",
        )
    return "it connects again when its connection breaks"


async def resubscribes(program: ProgramUnderTest, probe: Probe) -> str:
    try:
        probe.session = (await probe.greet(probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError:
        raise FlawError(
            "it has connected again, and answers nothing",
            "Subscribe after each connect, since a clean session has no subscriptions.",
        ) from None
    return "it answers over the new connection"


async def broker_restart(program: ProgramUnderTest, probe: Probe) -> str:
    await _boot_and_join(program, probe, relayed=False)  # a relay would accept every attempt
    await program.supervisor.apply(Fault(0, "kill", "broker", for_s=_OUTAGE_S))
    try:
        probe.session = (await probe.greet(2 * probe.timing.deadline_s)).get("session")
        await probe.ask(probe.first_request(), timed=False)
    except SilenceError as silence:
        raise FlawError(
            f"{silence} after the broker was down for {_OUTAGE_S:g} s",
            "When an attempt to connect fails, try again, for ever and at least every 2 s.",
        ) from None
    return "it comes back after the broker's restart"


async def schema(probe: Probe) -> str:
    if probe.invalid:
        raise FlawError(
            probe.invalid, "Keep to the protocol's schemas. A failed reading is null, never NaN."
        )
    return f"all {len(probe.heard)} messages were valid"


async def speed(probe: Probe) -> str:
    pull_s, timing = statistics.median(probe.pull_times_s), probe.timing
    finding = f"a pull takes {1000 * pull_s:,.1f} ms, with the round trip"
    batch = min(probe.max_batch or _USUAL_BATCH, _USUAL_BATCH)
    if pull_s * batch > timing.deadline_s + timing.read_s * batch:
        raise FlawError(
            f"{finding}, so a batch of {batch} would miss its deadline",
            f"Set read_s = {1.5 * pull_s:.2g} in the scenario, and give --read-s the same.",
        )
    return finding


def _body(reply: Fields) -> list[object]:
    return [reply.get("commands"), reply.get("rewards")]


def _pulls(probe: Probe, reply: Fields) -> list[tuple[int, float | None]]:
    """A reply's commands and rewards."""
    try:
        pulls = list(zip(reply["commands"], reply["rewards"], strict=True))
        if pulls and all(
            arm in range(probe.arms) and 0 <= (reward or 0) <= 1 for arm, reward in pulls
        ):
            return [(int(arm), reward) for arm, reward in pulls]
    except (KeyError, TypeError, ValueError):
        pass
    raise UnreadableError


async def _boot_and_join(program: ProgramUnderTest, probe: Probe, *, relayed: bool) -> None:
    await program.boot(probe, relayed=relayed)
    probe.begin_run()  # so that no late message of the killed program is taken for an answer
    probe.session = (await probe.greet(probe.boot_s)).get("session")


def _is_online(report: Fields) -> bool:
    return report.get("type") == "presence" and report.get("online") is not False
