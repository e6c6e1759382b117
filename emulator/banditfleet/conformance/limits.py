"""The checks that a device copes with the largest and oddest messages that the protocol allows."""

import json
import secrets
import time
from collections.abc import Sequence

from pydantic_core import to_json

from banditfleet.conformance.probe import (
    USUAL_BATCH,
    BlockedError,
    Fields,
    FlawError,
    Probe,
    is_online,
    is_reply_to,
    silence_means,
)
from banditfleet.runtime.flaws import Line
from banditfleet_core.protocol import MAX_BATCH, MAX_ROUNDS
from banditfleet_core.protocol.messages import Policy

# Each pair straddles the end of a type: 8 bits, 16 with and without a sign, and a float's mantissa.
_NUMBERS = 2**8 - 1, 2**8, 2**15 - 1, 2**15, 2**16 - 1, 2**16, 2**24, 2**24 + 1, MAX_ROUNDS - 1
_COUNTS = 2**16 + 1, 10**6, MAX_ROUNDS - MAX_BATCH

_FIRST_BATCH, _BATCH_GROWTH = 4, 4
# A batch that would take longer is tried only without its readings.
_LONGEST_BATCH_S, _LONGEST_USUAL_BATCH_S = 10.0, 120.0
_MANY = 300
_LONGEST_SERIES_S = 5.0
_LONGEST_RUN = 32
_LENGTH_DIGIT = 128  # a packet's length is written in this base

_UNKNOWN_FIELDS = {
    "later": {"v": 2, "type": "end", "run": "x", "number": 1, "counts": [], "in": [[{}], None]},
    "note": '"session": 0, \\ ] }',
}
_VERDICT = 'its readings are 3.1 °C "below" its peers\' \\ 🌡\n'
_LONGEST_VERDICT = 1_000


async def numbers(probe: Probe) -> str:
    fix = "Keep each number and each count in an integer of 32 bits, and print all of its digits."
    for count in _COUNTS:
        for mean in 0.3, 0.9:  # on either side of the other arm's index
            request = probe.request([count, 900], [mean * count // 1, 540.0])
            await _check_command(probe, f"with a count of {count:,}", fix, Line.INTEGERS, request)
    for number in _NUMBERS:
        if number > probe.number - 1:
            probe.number = number - 1
            with silence_means(f"at the number {number:,}", fix, Line.INTEGERS):
                await probe.ask(probe.first_request())
    return f"it takes numbers and counts of up to {MAX_ROUNDS:,}"


async def fractions(probe: Probe) -> str:
    fix = "Read each sum, and the exploration, as a float in JSON's full syntax."
    records: dict[str, tuple[list[int], Sequence[float]]] = {
        "with a fraction": ([1, 1], [0.25, 0.75]),
        "with no decimal point": ([2, 2], [1, 2]),
        "with an exponent": ([1, 1], [9e-7, 0.5]),
        "of 17 digits": ([1, 1], [0.30000000000000004, 0.8]),
        "of 6 digits and 11 decimals": ([10**6, 10**6], [500_000.0, 654_321.09876543214]),
    }
    for name, record in records.items():
        await _check_command(
            probe, f"for a sum {name}", fix, Line.FRACTIONS, probe.request(*record)
        )
    when = "for a hello whose numbers have fractions"
    policy = Policy(name="ct-ucb", exploration=0.7500000000000001)
    seconds = {"deadline_s": probe.timing.deadline_s + 0.5, "wait_s": 130.25}
    probe.begin_run(policy, read_s=probe.timing.read_s + 1e-5, **seconds)
    with silence_means(when, fix, Line.FRACTIONS):
        await probe.join()
    for total in 0.6, 0.33:  # the first is worth exploring, and the second would be at 1
        request = probe.request([300, 3], [180.0, total])
        await _check_command(probe, when, fix, Line.FRACTIONS, request)
    return "it reads fractions and exponents"


async def fields(probe: Probe) -> str:
    whole = "Use a JSON parser, and give it room for the whole message."
    hellos: list[tuple[str, Fields, str, Line]] = [
        (
            "the longest run and seed",
            {"run": secrets.token_hex(_LONGEST_RUN // 2), "seed": "f" * 16},
            "Keep room for 32 characters of run, and their end. Do not parse the seed.",
            Line.RUN,
        ),
        ("null fields", {"wait_s": None, "excluded": None}, "Treat null as absent.", Line.OPTIONAL),
        ("unknown fields", _UNKNOWN_FIELDS, whole, Line.UNKNOWN_FIELDS),
        ("an exclusion", {"excluded": "it is faulty"}, "Answer it like any hello.", Line.EXCLUDED),
        ("a long verdict", {"excluded": (_VERDICT * 30)[:_LONGEST_VERDICT]}, whole, Line.TEXT),
    ]
    for name, changes, fix, line in hellos:
        probe.begin_run(**changes)
        with silence_means(f"for a hello with {name}", fix, line):
            await probe.join()
        with silence_means(f"after a hello with {name}", fix, line):
            await probe.ask(probe.first_request())  # which also readmits it
    record = [900, 900], [180.0, 720.0]
    request = _UNKNOWN_FIELDS | probe.request(*record) | {"pulls": 1_800}
    await _check_command(probe, "with unknown fields", whole, Line.UNKNOWN_FIELDS, request)
    request = {"memo": None, "pulls": None} | probe.request(*record)
    await _check_command(probe, "with null fields", "Treat null as absent.", Line.OPTIONAL, request)
    request = probe.request(*record)
    spaced = json.dumps(dict(reversed(request.items())), indent=1).encode()
    await _check_command(
        probe, "with fields reordered and spaced", whole, Line.TEXT, request, spaced
    )
    return "it takes long, null, unknown and reordered fields"


async def lengths(probe: Probe) -> str:
    """Messages of one size after another, both ways, across a multiple of 128 bytes.

    The ids of the runs are digits, and each begins with the one before.
    """
    fix = "Check the packet's length at 128 and its multiples, and compare runs as whole strings."
    stop_at = time.monotonic() + _LONGEST_SERIES_S
    for size in range(1, _LONGEST_RUN + 1):
        probe.begin_run(run="1".ljust(size, "0"))
        with silence_means(f'in the run "{probe.hello["run"]}"', fix, Line.RUN):
            await probe.join()
            await probe.ask(probe.first_request())
        if time.monotonic() > stop_at:
            return f"it takes runs' ids of up to {size} characters. It is too slow to try more"
    for padding in range(_LENGTH_DIGIT):
        hello = probe.hello | {"": " " * padding}
        with silence_means(f"for a hello of {len(to_json(hello))} bytes", fix, Line.MQTT):
            await probe.exchange([hello], is_online, probe.timing.deadline_s)
    return "it reads and writes messages of every length that was tried"


async def batch(probe: Probe) -> str:
    """Ever larger requests, with the longest numbers, for as long as its readings allow."""
    if probe.invalid:
        raise BlockedError("schema")
    most = min(probe.max_batch or MAX_BATCH, MAX_BATCH)
    fix = (
        "Make room for the whole request and its reply, or give a lower max_batch in each presence."
    )
    counts = [10**8 + arm for arm in range(probe.arms)]
    sums = [count / 3 for count in counts]
    probe.number = MAX_ROUNDS - 3 * MAX_BATCH
    done, size, expected_s = 0, min(_FIRST_BATCH, most), 0.0
    while done < most:
        if expected_s > (_LONGEST_USUAL_BATCH_S if size <= USUAL_BATCH else _LONGEST_BATCH_S):
            break
        when = f"for a batch of {size:,}" + f", though {done:,} worked" * bool(done)
        request, began = probe.request(counts, sums, size), time.monotonic()
        reading_s = 3 * expected_s or probe.timing.read_s * size  # `speed` judges the deadline
        with silence_means(when, fix, Line.MAX_BATCH):
            timeout_s = probe.timing.deadline_s + reading_s
            reply = await probe.exchange([request], is_reply_to(request), timeout_s)
        for key in "commands", "rewards":
            if (count := len(got) if isinstance(got := reply.get(key), list) else 0) != size:
                raise FlawError(f"{when}, it sent {count:,} {key}", fix, Line.MAX_BATCH)
        if wrong := probe.wrong_command(request, reply):
            raise FlawError(f"{when}, {wrong}", fix, Line.MAX_BATCH)
        done, size = size, min(_BATCH_GROWTH * size, most)
        expected_s = (time.monotonic() - began) * size / done
    # A copy gets the same reply whatever it holds, so this tries the size without any reading.
    copy = request | {"rounds": list(range(request["number"], request["number"] + most))}
    with silence_means(f"for a repeated request with {most:,} rounds", fix, Line.MAX_BATCH):
        again = await probe.exchange([copy], is_reply_to(copy), probe.timing.deadline_s)
    if again.get("commands") != reply["commands"]:
        raise FlawError("its largest reply is not the same when it is repeated", fix, Line.REPEAT)
    if done < most:
        return (
            f"it takes in a request for {most:,} rounds. It is too slow to try over {done:,} pulls"
        )
    return f"it answers its largest batch, of {most:,}"


async def many_requests(probe: Probe) -> str:
    """At QoS 1, as the agent's first requests are."""
    fix = "Free what each request takes, and handle a PUBLISH at QoS 1, which has a packet id."
    stop_at = time.monotonic() + _LONGEST_SERIES_S
    for count in range(1, _MANY + 1):
        with silence_means(f"at request {count} of a series at QoS 1", fix, Line.QOS):
            await probe.ask(probe.first_request(), qos=1)
        if time.monotonic() > stop_at:
            break
    return f"it answers {count} requests in a row"


async def _check_command(
    probe: Probe, when: str, fix: str, line: Line, request: Fields, as_bytes: bytes | None = None
) -> None:
    with silence_means(when, fix, line):
        reply = await probe.ask(request, as_bytes=as_bytes)
    if wrong := probe.wrong_command(request, reply):
        raise FlawError(f"{when}, {wrong}", fix, line)
