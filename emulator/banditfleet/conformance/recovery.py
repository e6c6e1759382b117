"""The checks that a program comes back from a reboot, a broken or dead link, and an outage."""

import math
import time
from collections.abc import Callable
from itertools import pairwise

from banditfleet.conformance.bench import SLOW_LINK, Bench
from banditfleet.conformance.conduct import check_reply_is_kept
from banditfleet.conformance.probe import (
    BlockedError,
    FlawError,
    SilenceError,
    is_reply_to,
    silence_means,
)
from banditfleet.runtime.flaws import Line, is_subscribed, noticed_by, why_cut_off
from banditfleet.runtime.relay import SHORT_KEEPALIVE_S
from banditfleet.runtime.traffic import Traffic
from banditfleet_core.mqtt import packets
from banditfleet_core.mqtt.impairment import Direction, Impairment
from banditfleet_core.protocol import MAX_KEEPALIVE_S, RETRY_S
from banditfleet_core.protocol.messages import Refusal

OUTAGE_S = 11 * RETRY_S  # it outlasts ten tries, even at the slowest pace that is allowed

_REFUSING_S = 5.0  # in each of three ways
_MOST_TRIES_A_SECOND = 25
_STAYS_S = 2.75 * SHORT_KEEPALIVE_S
_RECONNECTING_S, _MOST_RECONNECTS = 14.0, 100


async def reboots(bench: Bench) -> str:
    fix = "Keep nothing that a power cut could leave stale, such as a lock file."
    with silence_means("after a reboot", fix, Line.SESSION):
        await bench.boot_and_join()
    sessions = [session for each in bench.setup.benches for session in each.sessions]
    if twice := [session for session in sessions if sessions.count(session) > 1]:
        raise FlawError(
            f"it has the session {twice[0]} after two boots, so a request could be pulled twice",
            "Draw the session at boot, from a source that differs each time, such as os.urandom. "
            "The clock is none.",
            Line.SESSION,
        )
    return "it has a new session after a reboot"


async def reconnects(bench: Bench) -> str:
    _disconnect(bench)
    await _connects(bench, "after its connection was reset")
    return "it connects again when its connection breaks"


async def resubscribes(bench: Bench) -> str:
    """It goes on from `reconnects`."""
    probe, when = bench.probe, "after its connection was reset"
    await _comes_back(bench, when, ask=False)
    connections, first = _connections(bench), await probe.ask(request := probe.first_request())
    _disconnect(bench)
    await _comes_back(bench, when, ask=False)
    if probe.session != request["session"]:
        fix = "Set the run, the session and the last reply at boot, and not at each connect."
        raise FlawError(f"{when}, it has another session", fix, Line.MEMORY)
    await check_reply_is_kept(probe, request, first, when, Line.MEMORY)
    await _check_not_doubled(bench, connections, "after two reconnects")
    return "it answers over each new connection, and only once"


async def torn_packet(bench: Bench) -> str:
    await _begin_packet(bench)
    _disconnect(bench)
    fix = "Start each connection with an empty buffer and a fresh parser."
    try:
        with bench.over(Impairment(split=1)):
            await _comes_back(bench, "after a connection broke in the middle of a packet")
    except FlawError as error:
        raise FlawError(error.flaw.finding, fix, Line.TORN) from None
    return "it recovers from a connection that breaks in the middle of a packet"


async def late_broker(bench: Bench) -> str:
    """It boots the program itself. A refusal cannot be seen, so other copies tell the time."""
    setup, began = bench.setup, time.monotonic()

    def has_tried() -> bool:
        is_late = time.monotonic() > began + 2 * setup.boot_s + RETRY_S
        return is_late and not any(each.is_booting for each in setup.benches)

    bench.relay.refuse()
    await bench.boot()
    when = "when it booted before its broker"
    with silence_means(when, "Retry the first connection like any other.", Line.RETRY):
        await bench.probe.wait_for(has_tried, math.inf)
    bench.relay.heal()
    await _comes_back(bench, when)
    return "it waits for a broker that starts after it"


async def dead_link(bench: Bench) -> str:
    """At three moments if that is quick, since a timer may run at one and not at another."""
    probe, relay = bench.probe, bench.relay

    async def recovers(when: str) -> None:
        relay.blackhole()
        relay.heal()
        await _comes_back(bench, when)

    await recovers("after its link died")
    if _keepalive_s(bench) != SHORT_KEEPALIVE_S:
        return "it notices a dead link. With BANDITFLEET_KEEPALIVE_S, more would be tried, sooner"
    await _check_stays(bench, "after its link died")
    await _begin_packet(bench)
    await recovers("after its link died in the middle of a packet")
    await _at_next_subscribe(bench, relay.blackhole)
    await recovers("after its link died before the SUBACK")

    def left_open() -> list[Traffic]:
        return [each for each in relay.connections if each.is_open and each.died_at]

    if not await probe.wait_for(lambda: not left_open(), _next_try_s(bench)):
        fix = "Close a connection that you give up. A board has only a few sockets."
        raise FlawError("it leaves its dead connections open", fix, Line.PING_TIMEOUT)
    return "it notices a dead link, and connects again"


async def pings(bench: Bench) -> str:
    """Also while messages come that need no answer, since the broker counts only what it gets."""
    probe = bench.probe
    ignored = packets.publish(probe.requests, Refusal(run="another-run").encode())
    if not 0 < (keepalive_s := _keepalive_s(bench)) <= MAX_KEEPALIVE_S:
        raise BlockedError("dead-link")
    limit_s = max(1.4 * keepalive_s, keepalive_s + 2 * RETRY_S)  # before the broker drops it
    phases = {"while idle": b"", "while it only listened": ignored}
    for when, chatter in phases.items():
        connection = bench.connection
        sent, give_up_at = connection.packets_sent, time.monotonic() + limit_s
        with silence_means(when, "Keep it running while nothing happens.", Line.PING):
            while connection.packets_sent == sent and connection.is_open:
                if time.monotonic() > give_up_at:
                    raise FlawError(
                        f"{when}, it sent nothing for {limit_s:.0f} s, which is over its keepalive",
                        "Time the ping from the last packet that you sent. A broker drops a client "
                        "after 1.5 keepalives.",
                        Line.PING,
                    )
                connection.to_program.write(chatter)  # at QoS 0, since a PUBACK would count
                await probe.listen(0.1)
        await _check_stays(bench, when)
    return "it keeps an idle connection alive"


async def many_reconnects(bench: Bench) -> str:
    """A count of tries that is never reset runs out, and so do sockets or memory that leak."""
    connections, stop_at = _connections(bench), time.monotonic() + _RECONNECTING_S
    await _at_next_subscribe(bench, bench.relay.cut)
    bench.relay.heal()
    await _comes_back(bench, "after its connection broke before the SUBACK")
    count = 2
    while time.monotonic() < stop_at and count < _MOST_RECONNECTS:
        count += 1
        _disconnect(bench)
        await _comes_back(bench, f"after its connection broke {count} times", ask=False)
    await _check_not_doubled(bench, connections, when := f"after {count} reconnects")
    await _check_stays(bench, when)
    return f"it comes back {count} times in a row"


async def silent_broker(bench: Bench) -> str:
    relay, when = bench.relay, "after the broker accepted a connection and never answered"
    relay.stall()
    with silence_means("after the broker hung up", "Keep it running.", Line.RETRY):
        if not await bench.probe.wait_for(lambda: noticed_by(relay), _next_try_s(bench)):
            raise BlockedError("refusals")
    relay.heal()
    await _comes_back(bench, when)
    return "it gives up a login that gets no answer, and tries again"


async def refusals(bench: Bench) -> str:
    relay, connections, began = bench.relay, _connections(bench), time.monotonic()
    ways = {
        "after the broker refused its login as unavailable": lambda: relay.refuse(3),
        "after the broker refused its login as not authorized": lambda: relay.refuse(5),
        "after the broker hung up on it": relay.cut,
    }
    for when, refuse in ways.items():
        refuse()
        with silence_means(when, "Catch the error, and try again.", Line.REFUSED):
            await bench.probe.listen(_REFUSING_S)
        tries = [each.opened_at for each in relay.connections if each.opened_at > began]
        if len(tries) > _MOST_TRIES_A_SECOND * max(time.monotonic() - min(tries, default=0), 1):
            raise FlawError(
                f"{when}, it tried again over {_MOST_TRIES_A_SECOND} times a second",
                "Pause between tries, and have only one retry pending, however many errors come.",
                Line.PAUSE,
            )
        gap_s = max(
            later - earlier for earlier, later in pairwise([began, *tries, time.monotonic()])
        )
        if gap_s > RETRY_S + bench.probe.timing.deadline_s / 4:
            raise FlawError(
                f"{when}, it did not try again for {gap_s:.0f} s",
                "Try again after any refusal or close, and cap the backoff at 2 s.",
                Line.REFUSED,
            )
    relay.heal()
    await _comes_back(bench, when := "after the broker had turned it away")
    await _check_not_doubled(bench, connections, when)
    await _check_stays(bench, when)
    return "it keeps trying while the broker turns it away"


async def broker_restart(bench: Bench) -> str:
    when, connections = f"after the broker was down for {OUTAGE_S:g} s", _connections(bench)
    fix = "When a try to connect fails, try again, for ever."
    with silence_means("while the broker was down", fix, Line.RETRY):
        await bench.restart_broker(OUTAGE_S)
    await _comes_back(bench, when)
    await _check_not_doubled(bench, connections, when)
    return f"it comes back {when}"


def long_wait_s(bench: Bench) -> float | None:
    """How long `dead-link` will take, if that is longer than the other checks."""
    keepalive_s = _keepalive_s(bench)
    return 2 * keepalive_s if OUTAGE_S / 2 < keepalive_s <= MAX_KEEPALIVE_S else None


async def _begin_packet(bench: Bench) -> None:
    """Return with a packet partly delivered. Break the connection before anything is awaited."""
    with bench.over(SLOW_LINK):
        bench.probe.send(bench.probe.hello)
        await bench.probe.listen(0.3)


async def _at_next_subscribe(bench: Bench, fault: Callable[[], None]) -> None:
    """Have the program connect again, and apply the fault before its SUBSCRIBE is passed on."""
    relay = bench.relay
    struck: list[Traffic] = []

    def strike(traffic: Traffic, direction: Direction, first: int, body: bytes) -> None:
        if first & packets.TYPE == packets.SUBSCRIBE and not struck:
            struck.append(traffic)
            fault()

    relay.on_packet = strike
    _disconnect(bench)
    with silence_means("after its connection was reset", "Keep it running.", Line.RETRY):
        if not await bench.probe.wait_for(lambda: struck, _next_try_s(bench) + RETRY_S):
            _raise_if_cut_off(bench, "after its connection was reset")


async def _check_stays(bench: Bench, when: str) -> None:
    """Watch it through two pings. One hang-up may be a busy computer's fault, but not two."""

    async def hangs_up() -> bool:
        connection = bench.connection
        return await bench.probe.wait_for(lambda: not connection.is_open, _STAYS_S)

    fix = (
        "Take a PINGRESP, which has no body, as the answer to the ping. Reset the ping and every "
        "timer for each new connection."
    )
    with silence_means(when, fix, Line.PING_TIMEOUT):
        if await hangs_up():
            await _comes_back(bench, when, ask=False)
            if await hangs_up():
                raise SilenceError("it keeps hanging up on sound connections")


def _disconnect(bench: Bench) -> None:
    bench.relay.cut()
    bench.relay.heal()


def _keepalive_s(bench: Bench) -> int:
    return connect.keepalive_s if (connect := bench.connection.connect) else 0


def _connections(bench: Bench) -> int:
    return sum(each.is_logged_in for each in bench.relay.connections)


def _next_try_s(bench: Bench) -> float:
    """How long to wait for a try that is due within `RETRY_S`, even on a busy computer."""
    return RETRY_S + bench.probe.timing.deadline_s / 2


async def _connects(bench: Bench, when: str) -> None:
    """Wait until the program has logged in again, once it has had time to notice a dead link."""
    probe, relay = bench.probe, bench.relay
    with silence_means(when, "Catch every error of the socket, and connect again.", Line.RETRY):
        noticing_s = max(noticed_by(relay) - time.monotonic(), 0)
        if await probe.wait_for(lambda: _connections(bench), noticing_s + _next_try_s(bench)):
            return
    _raise_if_cut_off(bench, when)


async def _comes_back(bench: Bench, when: str, *, ask: bool = True) -> None:
    """Wait until the program has logged in, subscribed, sent a presence and answered."""
    probe, deadline_s = bench.probe, bench.probe.timing.deadline_s
    await _connects(bench, when)
    fix = "Handle the messages of each new connection, and keep that connection."
    with silence_means(when, fix, Line.SUBSCRIBE):
        if not await probe.wait_for(lambda: is_subscribed(bench.relay, probe.requests), deadline_s):
            _raise_if_cut_off(bench, when)
        if not await probe.wait_for(lambda: bench.connection.publishes, deadline_s):
            fix = "Send one after each connect, or an agent that has given up on it waits longer."
            raise FlawError(f"{when}, it sent no presence", fix, Line.SUBSCRIBE)
        await probe.join()
        if ask:
            await probe.ask(probe.first_request())


def _raise_if_cut_off(bench: Bench, when: str) -> None:
    if flaw := why_cut_off(bench.relay, bench.probe.requests):
        raise FlawError(f"{when}, {flaw.finding}", flaw.fix, flaw.line)


async def _check_not_doubled(bench: Bench, connections: int, when: str) -> None:
    probe = bench.probe
    reports = await probe.reports_after(request := probe.first_request())
    if (count := sum(map(is_reply_to(request), reports))) > 1:
        raise FlawError(
            f"{when}, it answers one request {count} times",
            "Add the message handler once, and close the old connection before you make a new one.",
            Line.ONE_ANSWER,
        )
    if (count := _connections(bench)) > connections:
        raise FlawError(
            f"{when}, it has {count} connections",
            "Have only one retry pending, and close the old connection before you make a new one.",
            Line.RETRY,
        )
