"""The checks that a device follows the protocol, on ordinary messages.

A check is a function under the check's own name. It returns what it saw, or raises `FlawError`.
"""

import statistics
from collections.abc import Sequence

from pydantic_core import to_json

from banditfleet.conformance.probe import (
    USUAL_BATCH,
    Fields,
    FlawError,
    Probe,
    SilenceError,
    is_online,
    is_reply_to,
    silence_means,
)
from banditfleet.runtime.flaws import Line
from banditfleet_core.protocol.messages import SESSIONS, End, Policy, Refusal
from banditfleet_core.protocol.topics import machine_topic, machine_user

_MOST_PULLS = 8  # in one request
_REFUSALS = 10  # more than the presences that a device may send unasked meanwhile

# For the last two arms. With an exploration of 9, the first has the index 0.8 + 0.1, and the second
# its mean + 0.3.
_WORTH_EXPLORING = [900, 100], [720.0, 63.0]
_NOT_WORTH_EXPLORING = [900, 100], [720.0, 57.0]


async def appears(probe: Probe) -> str:
    try:
        presence = await probe.greet(probe.boot_s)
    except SilenceError as silence:
        if probe.exited:
            raise FlawError(str(silence), "Keep it running, whatever comes.", Line.RETRY) from None
        if probe.heard or probe.invalid:
            raise FlawError(
                probe.invalid or "it sends messages, and none is a presence with the hello's run",
                "Answer each hello with a presence that has the hello's run.",
                Line.JOIN,
            ) from None
        reports = machine_topic(probe.fleet, probe.id, "report")
        raise FlawError(
            str(silence),
            f"Start it on this broker as {machine_user(probe.id)}. It must read {probe.requests} "
            f"and write {reports}, and a broker may deny either in silence.",
            Line.SUBSCRIBE,
        ) from None
    if presence.get("error"):
        raise FlawError(
            f"it refuses to join: {presence['error']}",
            "Give --arms its number of arms, and let it run ct-ucb.",
            Line.CANNOT_JOIN,
        )
    probe.session = presence.get("session")
    if isinstance(most := presence.get("max_batch"), int) and most > 0:
        probe.max_batch = most
    return "it joins a run" + (f", in batches of up to {most}" if probe.max_batch else "")


async def session(probe: Probe) -> str:
    with silence_means("when the hello is repeated", "Answer every hello.", Line.SAME_RUN):
        await probe.greet()
    await probe.listen(0.3)  # in case a second device with this id answers too
    joined = (report for report in probe.heard if report.get("run") == probe.hello["run"])
    if any(report.get("session") != probe.session for report in joined):
        raise FlawError(
            "it answers the same hello with different sessions",
            "Change the session only for a new run, and give no two devices one id.",
            Line.SAME_RUN,
        )
    return "a repeated hello changes nothing"


async def answers(probe: Probe) -> str:
    fix = "Send a reply with the request's run, session and number. If it is slow, raise --read-s."
    with silence_means("having joined", fix, Line.REPLY):
        await probe.ask(probe.first_request(), timed=True)
    return "a request gets its reply"


async def reads(probe: Probe) -> str:
    counts, sums = [0] * probe.arms, [0.0] * probe.arms
    missed, clamped, left = set(), 0, probe.arms + 1
    while left:
        pulls = min(left, probe.max_batch or left, _MOST_PULLS)
        left -= pulls
        reply = await probe.ask(probe.request(counts, sums, pulls), timed=True)
        clamped += count if isinstance(count := reply.get("clamped"), int) else 0
        for arm, reward in probe.pulls(reply):
            if reward is None:
                missed.add(arm)
            else:
                counts[arm] += 1
                sums[arm] += reward
    if dead := [arm for arm in sorted(missed) if not counts[arm]]:
        raise FlawError(
            f"every pull of arm {dead[0]} was missed",
            "See the device's log for why the read failed, and check --arms.",
            Line.READING,
        )
    if clamped >= sum(counts):
        raise FlawError(
            "every reading was outside its range, and was clamped",
            "Set reward_range to the lowest and highest reading. The device's log shows them.",
            Line.READING,
        )
    finding = f"{sum(counts)} of {probe.arms + 1} pulls gave a reward"
    return finding + (f", {clamped} of them clamped to its range" if clamped else "")


async def policy(probe: Probe) -> str:
    """Send it counts and sums for which the right command is known, whatever its sensor reads."""
    records = {
        "nothing": ([0, 0], [0.0, 0.0]),
        "a better last arm": ([900, 900], [180.0, 720.0]),
        "an arm worth exploring": _WORTH_EXPLORING,
        "an arm not worth exploring": _NOT_WORTH_EXPLORING,
        "two equal arms": ([900, 900], [720.0, 720.0]),
        "a good arm and an untried one": ([1, 0], [1.0, 0.0]),
    }
    for name, (counts, sums) in records.items():
        request = probe.request(counts, sums, 1 if any(counts) else min(2, probe.max_batch or 2))
        if wrong := probe.wrong_command(request, await probe.ask(request, timed=True)):
            raise FlawError(
                f"with {name} on record, {wrong}",
                "Start from the request's counts and sums, update them after each pull, and "
                "command an untried arm, or else the highest S/T + sqrt(exploration/T).",
                Line.COMMAND,
            )
    return "its commands are CT-UCB's"


async def repeats(probe: Probe) -> str:
    first = await probe.ask(request := probe.first_request())
    await check_reply_is_kept(probe, request, first, "straight after its reply", Line.REPEAT)
    older = request | {"number": request["number"] - 1}
    if any(map(is_reply_to(older), await probe.reports_after(older))):
        fix = "Ignore a request whose number is lower than your last reply's."
        raise FlawError("it pulls for a request older than its last", fix, Line.OLDER)

    first = await probe.ask(request := probe.first_request())
    await probe.greet()
    await check_reply_is_kept(probe, request, first, "after a hello", Line.SAME_RUN)

    request = probe.first_request()
    if _has_pulled_twice(request, await probe.reports_after(request, _altered(request, first))):
        raise FlawError(
            "it pulls again for a copy that comes while it is reading",
            "Handle one message at a time: finish a request before you take the next message.",
            Line.REPEAT,
        )
    return "a repeated request gets the cached reply"


async def old_runs(probe: Probe) -> str:
    session = (probe.session + 1) % SESSIONS if isinstance(probe.session, int) else 0
    for key, value in {"run": "an-old-run", "session": session}.items():
        reports = await probe.reports_after(stray := probe.first_request() | {key: value})
        if any(report.get("number") == stray["number"] for report in reports):
            raise FlawError(
                f"it pulls for a request with another {key}",
                "Pull only if both run and session are your own. Otherwise send a presence.",
                Line.STRAY,
            )
        fix = "Answer it with a presence, or the agent waits a whole deadline after each reboot."
        with silence_means(f"for another {key}", fix, Line.STRAY):
            await probe.exchange([stray], is_online, probe.timing.deadline_s)
    return "another run's or session's request gets a presence, and causes no pull"


async def new_runs(probe: Probe) -> str:
    before = probe.session
    probe.begin_run(Policy(name="ct-ucb", exploration=36))
    with silence_means("for a second run", "Join each run that a hello names.", Line.JOIN):
        await probe.join()
    if probe.session == before:
        raise FlawError("it keeps its session in a new run", "Add 1 to it.", Line.JOIN)
    highest, probe.number = probe.number, 1
    request, probe.number = probe.request(*_NOT_WORTH_EXPLORING), highest
    fix = "Forget the last reply and its number when you join a run."
    with silence_means("when the new run's numbers start afresh", fix, Line.JOIN):
        reply = await probe.ask(request)
    if wrong := probe.wrong_command(request, reply):
        fix = "Take the policy from the hello of each new run."
        raise FlawError(f"in a run with another exploration, {wrong}", fix, Line.JOIN)
    return "it starts each new run afresh"


async def policies(probe: Probe) -> str:
    probe.begin_run(Policy(name="kl-ucb", exploration=4))
    fix = "Run the hello's policy, or else send a presence with an error."
    with silence_means("for a run with kl-ucb", fix, Line.CANNOT_JOIN):
        presence = await probe.greet()
        if presence.get("error"):
            return "it refuses kl-ucb, as it may"
        probe.session = presence.get("session")
        # CT-UCB would explore the second arm, and a greedy policy would not in the second record.
        for record in ([900, 10], [810.0, 3.5]), ([900, 10], [450.0, 4.0]):
            request = probe.request(*record)
            if wrong := probe.wrong_command(request, await probe.ask(request)):
                raise FlawError(f"it joined a run with kl-ucb, and {wrong}", fix, Line.CANNOT_JOIN)
    return "it runs kl-ucb too"


async def endings(probe: Probe) -> str:
    def is_offline(report: Fields) -> bool:
        return report.get("type") == "presence" and not is_online(report)

    await probe.ask(probe.first_request())  # so that no answer to a hello is on its way
    fix = "Ignore the end of any run but your own."
    with silence_means("after another run's end", fix, Line.END):
        if any(map(is_offline, await probe.reports_after(End(run="an-old-run").encode()))):
            raise FlawError("it signs off at another run's end", fix, Line.END)
    fix = "Send nothing for a refusal, and go on: the agent would refuse each answer again."
    with silence_means("after a refusal", fix, Line.REFUSAL):
        reports = await probe.reports_after(*[Refusal(run="another-run").encode()] * _REFUSALS)
    if sum(map(is_online, reports)) >= _REFUSALS:
        raise FlawError("it answers a refusal", fix, Line.REFUSAL)
    fix = "Sign off, stay connected, and answer the next hello."
    with silence_means("at its run's end", fix, Line.END):
        end = End(run=probe.hello["run"]).model_dump()
        await probe.exchange([end], is_offline, probe.timing.deadline_s)
    probe.begin_run()
    with silence_means("in the run after that", fix, Line.END):
        await probe.join()
        await probe.ask(probe.first_request())
    return "it signs off at its run's end, and joins the next"


async def garbage(probe: Probe) -> str:
    fix = "Ignore a message that does not parse, lacks a field, or has another type or version."
    flawed = [
        probe.first_request() | {"v": 2},
        probe.first_request() | {"type": "reboot"},
        {key: value for key, value in probe.first_request().items() if key != "rounds"},
    ]
    junk = [b"", b"\xff\xfe\0", b"hello", b"null", b"[1]", b"{}", b'{"v": 1, "type": "hel']
    with silence_means("after garbage", fix, Line.GARBAGE):
        reports = await probe.reports_after(*junk, b'{"v": 1, "type": "hello"}', *flawed)
    numbers = [message["number"] for message in flawed]
    if any(report.get("number") in numbers for report in reports):
        finding = "it pulls for a message that is not a request of version 1"
        raise FlawError(finding, fix, Line.GARBAGE)
    return "it ignores garbage and goes on"


async def schema(probes: Sequence[Probe]) -> str:
    for probe in probes:
        if probe.invalid:
            fix = "Keep to the protocol's schemas. A failed reading is null, never NaN."
            line = Line.REWARDS if "reward" in probe.invalid else Line.SCHEMA
            raise FlawError(probe.invalid, fix, line)
    presences = [each for probe in probes for each in probe.heard if is_online(each)]
    joined = [each for each in presences if each.get("run") and not each.get("error")]
    if len({each.get("max_batch") for each in joined}) > 1:
        fix = "Send it in every presence, since the agent goes by the latest."
        raise FlawError("its presences differ in max_batch", fix, Line.MAX_BATCH)
    return f"all {sum(len(probe.heard) for probe in probes):,} messages were valid"


async def speed(probe: Probe) -> str:
    pull_s, timing = statistics.median(probe.pull_times_s), probe.timing
    finding = f"a pull takes {1000 * pull_s:,.1f} ms, with the round trip"
    batch = min(probe.max_batch or USUAL_BATCH, USUAL_BATCH)
    if pull_s * batch > timing.deadline_s + timing.read_s * batch:
        raise FlawError(
            f"{finding}, so a batch of {batch} would miss its deadline",
            f"Set read_s = {1.5 * pull_s:.2g} in the scenario, and give --read-s the same.",
            Line.DEADLINE,
        )
    return finding


async def check_reply_is_kept(
    probe: Probe, request: Fields, first: Fields, when: str, line: Line
) -> None:
    """Repeat the last request, which got the reply `first`."""
    fix = (
        "Keep the last reply in a buffer of its own until you join another run, and send it again "
        "for the same number."
    )
    with silence_means(f"for a request that is repeated {when}", fix, line):
        again = await probe.ask(_altered(request, first))
    if _has_pulled_twice(request, [first, again]):
        raise FlawError(f"it pulls again for a request that is repeated {when}", fix, line)


def _altered(request: Fields, first: Fields) -> Fields:
    """A second pull could give the same reading. With these counts it would command another arm."""
    arms = range(len(request["counts"]))
    return request | {"counts": [int(first.get("commands") == [arm]) for arm in arms]}


def _has_pulled_twice(request: Fields, reports: list[Fields]) -> bool:
    replies = filter(is_reply_to(request), reports)
    return len({to_json([each.get("commands"), each.get("rewards")]) for each in replies}) > 1
