"""A device's flaw: what was seen, the likely bug, and the line of the protocol that it breaks.

A run and `check-device` both use `why_cut_off`, which finds the flaw from what a relay has seen.
"""

from enum import Enum
from typing import NamedTuple

from banditfleet.runtime.relay import Relay
from banditfleet.runtime.traffic import Traffic
from banditfleet_core.mqtt.filters import overlap
from banditfleet_core.protocol import LOGIN_S, MAX_KEEPALIVE_S
from banditfleet_core.service_log import printable

_KEEPALIVES_TO_NOTICE = 2.25  # one until the ping, one for its answer, and the timers' rounding
LONGEST_NOTICE_S = _KEEPALIVES_TO_NOTICE * MAX_KEEPALIVE_S


class Line(Enum):
    """A heading of docs/reference/protocol.md, and words under it. A test compares the two."""

    LOGIN = "Connecting", "3.1.1, with a clean session and a random client id"
    NAMES = "Connecting", "write each byte except A-Z a-z 0-9 - . _ ~ as %XX, in capitals"
    MQTT = "Connecting", "MQTT: 3.1.1"
    QOS = "Connecting", "QoS: 0 or 1"
    RETAINED = "Connecting", "Retained messages: Send none, and ignore any"
    KEEPALIVE = "Connecting", "BANDITFLEET_KEEPALIVE_S if it is set, or else from 1 to 120 s"
    RETRY = (
        "Connecting",
        "If the connection fails or breaks, try again at least every 2 s, for ever",
    )
    REFUSED = "Connecting", "That goes for a login that the broker refuses too"
    PAUSE = "Connecting", "Pause for 0.05 s or more between two tries"
    SUBSCRIBE = "Connecting", "After each connect, subscribe again, and then send a presence"
    PING = (
        "Connecting",
        "Send a ping when you have sent nothing, or heard nothing, for one keepalive",
    )
    PING_TIMEOUT = "Connecting", "The connection has broken if a ping has had no answer"
    LOGIN_TIMEOUT = "Connecting", "A try has failed if its login has had no answer for 30 s"
    SEGMENTS = "Connecting", "TCP may split a packet anywhere, or deliver several at once"
    TORN = "Connecting", "A connection may break in the middle of one"
    SCHEMA = "Messages", "Each name links to the message's JSON Schema"
    UNKNOWN_FIELDS = "Messages", "Ignore fields that you do not know"
    OPTIONAL = "Messages", "An optional field may be left out. It may also be null"
    INTEGERS = "Messages", "Integers are below 2³⁰"
    FRACTIONS = "Messages", "Any other number may have a fraction or an exponent"
    TEXT = "Messages", "Fields may come in any order, and a string may hold escapes"
    RUN = "hello", "The run's id: up to 32 of 0-9 a-z -"
    EXCLUDED = "hello", "An excluded machine gets no requests, but should stay connected"
    MAX_BATCH = "presence", "the most rounds that you accept in one request; by default 8,192"
    WILL = "presence", "false in the answer to an end, and in an MQTT will if you set one"
    REWARDS = "reply", "the reward in [0, 1], or null for a failed read"
    SESSION = "What a machine does", "Its session: A random integer below 2³⁰"
    MEMORY = "What a machine does", "It keeps them when its connection breaks"
    JOIN = (
        "What a machine does",
        "To join a run, take the hello's run and policy, add 1 to your session (modulo 2³⁰), "
        "forget your last reply, and send a presence",
    )
    CANNOT_JOIN = "What a machine does", "you cannot run its policy or its arms: Send a presence"
    SAME_RUN = "What a machine does", "its run is yours: Send a presence, and change nothing"
    STRAY = "What a machine does", "its run or session is not yours: Send a presence. Do not pull"
    REPLY = "What a machine does", "its number is higher: Pull, then keep the reply and send it"
    REPEAT = "What a machine does", "Send that reply again, whatever else the request holds"
    OLDER = "What a machine does", "its number is lower: Nothing"
    END = "What a machine does", 'Send a presence with "online": false, and wait for the next run'
    REFUSAL = "What a machine does", "Say so in your log, if you like. Send nothing"
    GARBAGE = "What a machine does", "bad JSON, a missing field, another v or type: Nothing"
    COMMAND = "Pulling", "Command the arm with the highest index, and the first of them on a tie"
    READING = "Pulling", "Take one reading of that arm, and scale it to [0, 1]"
    DEADLINE = "Deadlines", "A device has deadline_s + read_s × (the number of rounds) seconds"
    ONE_ANSWER = "Rate limit", "sends one message for each that it gets"

    def __str__(self) -> str:
        heading, words = self.value
        return f'The protocol, under "{heading}": {words}.'


class Flaw(NamedTuple):
    finding: str  # a clause about "it", the device
    fix: str
    line: Line


def is_subscribed(relay: Relay, topic: str) -> bool:
    """Whether messages on this topic now reach the program."""
    return any(each.is_logged_in and has_subscribed(each, topic) for each in relay.connections)


def noticed_by(relay: Relay) -> float:
    """When a sound program has given up the dead connections that this one still has open."""
    return max(map(_noticed_by, relay.connections), default=0)


def why_cut_off(relay: Relay, topic: str) -> Flaw | None:
    """Why messages on this topic do not reach the program, or None if they do."""
    if is_subscribed(relay, topic):
        return None
    tries = [each for each in relay.connections if each.opened_at >= relay.restored_at]
    if logged_in := [each for each in relay.connections if each.is_logged_in]:
        return _not_subscribed(logged_in[-1], topic, again=relay.logins > 1)
    if tries:
        return _failed_try(tries[-1])
    if dead := [each for each in relay.connections if each.is_open and each.died_at]:
        return _still_waiting(dead[-1])
    if not relay.connections:
        return Flaw(
            "it has not connected",
            "Connect to BANDITFLEET_BROKER, and keep trying if the first try fails.",
            Line.RETRY,
        )
    if relay.connections[-1].code:
        return Flaw(
            "it has not tried again since the broker refused its login",
            "Treat a refusal like any other failure: close the socket, and try again.",
            Line.REFUSED,
        )
    return Flaw(
        "it has not tried to connect since the broker became reachable again",
        "Try again after any error and any close, with no limit on the tries, and cap the backoff.",
        Line.RETRY,
    )


def has_subscribed(connection: Traffic, topic: str) -> bool:
    granted = (each for each, is_granted in connection.subscriptions.items() if is_granted)
    return connection.has_session or any(overlap(each, topic) for each in granted)


def _noticed_by(connection: Traffic) -> float:
    if not (connection.is_open and connection.died_at and connection.connect):
        return 0
    keepalive_s = connection.connect.keepalive_s
    if keepalive_s > MAX_KEEPALIVE_S:
        keepalive_s = 0  # it is not waited for
    if connection.code is None:
        return connection.opened_at + max(LOGIN_S, keepalive_s)
    return connection.died_at + _KEEPALIVES_TO_NOTICE * keepalive_s


def _not_subscribed(connection: Traffic, topic: str, *, again: bool) -> Flaw:
    if connection.subscriptions:
        asked = printable(next(iter(connection.subscriptions)))
        fix = "Build the topic from BANDITFLEET_FLEET and BANDITFLEET_ID, each percent-encoded."
        return Flaw(f"it subscribed to {asked}, and was not granted {topic}", fix, Line.NAMES)
    return Flaw(
        f"it connected{' again' * again}, and did not subscribe",
        "Subscribe after each connect, since a clean session has no subscriptions. If it does, "
        "its parser has missed the CONNACK: start each connection with an empty buffer.",
        Line.SUBSCRIBE,
    )


def _failed_try(connection: Traffic) -> Flaw:
    if not connection.connect:
        fix = "Send a CONNECT with the right length at the start of each connection."
        return Flaw("it connects, and sends no whole login", fix, Line.LOGIN)
    if connection.code:
        return Flaw(
            f"the broker refuses its login, with code {connection.code}",
            "Log in with BANDITFLEET_USERNAME and BANDITFLEET_PASSWORD as they are.",
            Line.LOGIN,
        )
    return Flaw(
        "it connects, and the connection does not last",
        "Reset the parser, the timers and any unanswered ping for each new connection.",
        Line.RETRY,
    )


def _still_waiting(connection: Traffic) -> Flaw:
    """For a connection on which nothing passes any more."""
    if connection.code is None or not connection.connect:
        return Flaw(
            "it still waits for the answer to a login that the broker never got",
            "Give the whole try a timeout, up to the CONNACK.",
            Line.LOGIN_TIMEOUT,
        )
    if not 0 < (keepalive_s := connection.connect.keepalive_s) <= MAX_KEEPALIVE_S:
        return Flaw(
            f"it has not noticed that its connection is dead, since its keepalive is {keepalive_s}",
            "Set a keepalive. Only a ping that gets no answer reveals a dead link.",
            Line.KEEPALIVE,
        )
    if connection.unanswered_pings:
        return Flaw(
            "it pings on a dead connection, and does not mind that no answer comes",
            "If no PINGRESP comes, destroy the socket and connect again.",
            Line.PING_TIMEOUT,
        )
    return Flaw(
        "it has not noticed that its connection is dead, since it sends no ping",
        "Keep the ping's timer running, on every connection.",
        Line.PING,
    )
