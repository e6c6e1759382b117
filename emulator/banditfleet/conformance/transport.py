"""The checks of a program's MQTT: how it frames, names and acknowledges its packets."""

import time
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import to_json

from banditfleet.conformance.bench import SLOW_LINK, Bench
from banditfleet.conformance.probe import (
    FlawError,
    SilenceError,
    is_online,
    is_reply_to,
    silence_means,
)
from banditfleet.runtime.flaws import Line, is_subscribed, why_cut_off
from banditfleet.runtime.traffic import Traffic
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.impairment import Direction, Impairment
from banditfleet_core.protocol.messages import Decoder, MessageError, Presence, Refusal
from banditfleet_core.protocol.topics import machine_topic, machine_user
from banditfleet_core.service_log import printable

ENDURANCE = 66_000  # messages
ODD_FLEET, ODD_ID = "Süd hof/1", "#2 (a+b)*!'~ Gewächshaus, hinten über der Tür"  # a long topic

_SPLIT_EXCHANGES = 6
_JOINED_HELLOS = 6
_AT_ONCE = 64  # messages
_LONGEST_ENDURANCE_S = 20.0


async def split_packets(bench: Bench) -> str:
    probe = bench.probe
    fix = "Collect the bytes in a buffer, and take out a packet only once all of it has come."
    timeout_s = probe.timing.deadline_s
    with bench.over(Impairment(split=1)), silence_means("with packets split", fix, Line.SEGMENTS):
        for _ in range(_SPLIT_EXCHANGES):
            await probe.exchange([probe.hello], is_online, timeout_s, copies=1)
        await probe.ask(probe.first_request(), copies=1)
    with bench.over(SLOW_LINK), silence_means("as a packet trickles in", fix, Line.SEGMENTS):
        await probe.exchange([probe.hello], is_online, timeout_s, copies=1)
    return "it reads packets that come in pieces"


async def joined_packets(bench: Bench) -> str:
    probe, request = bench.probe, bench.probe.first_request()
    fix = "After each read, handle every whole packet in the buffer, and keep the rest."
    with bench.over(Impairment(join=1)), silence_means("with packets joined", fix, Line.SEGMENTS):
        messages = [*[probe.hello] * _JOINED_HELLOS, request]
        timeout_s = probe.timing.deadline_s + probe.timing.read_s
        await probe.exchange(messages, is_reply_to(request), timeout_s, copies=1)
    return "it reads packets that come together"


async def acks(bench: Bench) -> str:
    """Of messages that get an answer, and of those that get none."""
    probe, request = bench.probe, bench.probe.first_request()
    older = request | {"number": request["number"] - 1}
    await probe.reports_after(probe.hello, request, request, older, b"{}", qos=1)
    waiting = bench.connection.unacknowledged
    if not await probe.wait_for(lambda: not waiting, probe.timing.deadline_s):
        raise FlawError(
            f"it left {len(waiting):,} messages at QoS 1 unacknowledged",
            "Answer each with a PUBACK that has its id, even if you ignore it. A broker stops "
            "sending once some are open.",
            Line.QOS,
        )
    return "it acknowledges what comes at QoS 1, if it subscribes at that"


async def retained(bench: Bench) -> str:
    """It boots the program itself."""
    probe, stale = bench.probe, "an-old-run"
    await bench.retain(probe.hello | {"run": stale})
    fix = "Handle a PUBLISH that comes in one piece with the SUBACK. Drop it if it is retained."
    with (
        bench.over(Impairment(join=1)),
        silence_means("after a retained hello", fix, Line.RETAINED),
    ):
        await bench.boot_and_join()
    if any(is_online(report) and report.get("run") == stale for report in probe.heard):
        fix = "Drop each message that has the retain flag."
        raise FlawError("it joins the run of a retained hello", fix, Line.RETAINED)
    return "it ignores a retained message"


async def names(bench: Bench) -> str:
    """It boots the program itself, on a bench with `ODD_FLEET` and `ODD_ID`."""
    probe, setup = bench.probe, bench.setup
    own_user, own_topic = machine_user(setup.id), machine_topic(setup.fleet, setup.id, "request")

    def keeps_a_name() -> bool:
        """The protocol lets it have an id or a fleet built in."""
        fleet = own_topic.split("/")[1]
        return any(
            (each.connect and each.connect.username == own_user)
            or any(topic.split("/")[1:2] == [fleet] for topic in each.subscriptions)
            for each in bench.relay.connections
        )

    await bench.boot()
    when = f'as "{ODD_ID}" in the fleet "{ODD_FLEET}"'
    fix = "Percent-encode the id and the fleet in topics, and use BANDITFLEET_USERNAME as it is."
    with silence_means(when, fix, Line.NAMES):
        await probe.wait_for(lambda: bench.relay.connections, probe.boot_s)
        await probe.wait_for(
            lambda: keeps_a_name() or is_subscribed(bench.relay, probe.requests),
            probe.timing.deadline_s,
        )
        if keeps_a_name():
            return "it has its id or its fleet built in, so no other name was tried"
        if flaw := why_cut_off(bench.relay, probe.requests):
            raise FlawError(f"{when}, {flaw.finding}", fix, Line.NAMES)
        await probe.join()
    return "it takes an id and a fleet with any characters"


async def endurance(bench: Bench) -> str:
    """More messages on one connection than 16 bits can count. They take no readings.

    For speed, the broker is cut out, and this acknowledges the program's packets in its place.
    """
    probe, connection, write = bench.probe, bench.connection, bench.connection.to_program.write
    await probe.ask(request := probe.first_request())
    pair = b"".join(packets.publish(probe.requests, to_json(m)) for m in (probe.hello, request))
    before, owed = connection.publishes, 0  # `owed` is the count at which it has caught up

    def acknowledge(traffic: Traffic, direction: Direction, first: int, body: bytes) -> None:
        if traffic is not connection:
            return
        if first == packets.PINGREQ:
            write(packets.frame(packets.PINGRESP, b""))
        elif first & packets.TYPE == packets.PUBLISH:
            if id := packets.parse_publish(first, body)[1]:
                write(packets.frame(packets.PUBACK, id))
            if connection.publishes == owed:
                send_more()

    def send_more() -> None:
        nonlocal owed
        if connection.publishes - before < ENDURANCE and connection.is_open:
            owed = connection.publishes + _AT_ONCE
            write(pair * (_AT_ONCE // 2))

    bench.relay.blackhole()
    bench.relay.on_packet = acknowledge
    heard_at, stop_at = time.monotonic(), time.monotonic() + _LONGEST_ENDURANCE_S
    done, fix = 0, "Wrap the packet id from 65,535 to 1, and free what each message takes."
    while done < ENDURANCE and time.monotonic() < stop_at:
        when = f"after {done:,} messages"
        with silence_means(when, fix, Line.MQTT):
            await probe.listen(0.1)
            if connection.publishes - before > done:
                done, heard_at = connection.publishes - before, time.monotonic()
            elif time.monotonic() > heard_at + probe.timing.deadline_s:
                raise SilenceError("it stopped answering")
            else:
                send_more()  # it may have had no room for them all
        if connection.has_bad_header:
            raise FlawError(f"{when}, it used the packet id 0", fix, Line.MQTT)
    if done < ENDURANCE:
        return f"it answers {done:,} messages. It is too slow to try {ENDURANCE:,}"
    return f"it answers {ENDURANCE:,} messages on one connection"


async def login(benches: Sequence[Bench]) -> str:
    """Of all the packets that the other checks have seen."""
    client_ids: dict[str, Bench] = {}
    for bench in benches:
        for connection in bench.relay.connections:
            if not (connect := connection.connect):
                continue
            if not connect.is_clean:
                fix = "Set the flag, or a broker queues stale requests for it."
                raise FlawError("it does not ask for a clean session", fix, Line.LOGIN)
            if connect.client_id and client_ids.setdefault(connect.client_id, bench) is not bench:
                raise FlawError(
                    f'two copies of it had the client id "{printable(connect.client_id, 40)}"',
                    "Draw it at random, or two devices keep throwing each other off the broker.",
                    Line.LOGIN,
                )
            if connect.retains_will or connection.has_retained:
                fix = "Clear the retain flag, of its will too."
                raise FlawError("it sends retained messages", fix, Line.RETAINED)
            if connection.highest_qos > 1:
                fix = "Many hosted brokers hang up on that."
                raise FlawError("it publishes at QoS 2", fix, Line.QOS)
            if connection.has_bad_header:
                fix = "A SUBSCRIBE begins with 0x82, and no packet id is 0. Mosquitto insists."
                raise FlawError("it sends a packet with a wrong header", fix, Line.MQTT)
            with suppress(MessageError):
                if Decoder.of(Presence, Refusal)(connect.will or b"").online:
                    raise FlawError("its will says that it is online", "Add the field.", Line.WILL)
    return "its logins and its packets' flags are right"
