"""Checks a scenario's `[telemetry]`, and gives the defaults that go with it."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from banditfleet.scenario.errors import ScenarioError
from banditfleet.tasks.fleet.scenario.keys import FleetKeys
from banditfleet_core.mqtt.filters import check_filter, has_wildcard, overlap
from banditfleet_core.names import suggest
from banditfleet_core.protocol.topics import PROTOCOL_FILTERS, ROOT, is_ours
from banditfleet_machines.telemetry import IN_PAYLOAD, IN_TOPIC, PLACEHOLDER, Telemetry

_DIGITS = 4  # by default, the last decimal is at most a thousandth of the range


def with_defaults(keys: FleetKeys, machines: int) -> FleetKeys:
    """Every machine reads in every round, and the agent leaves the judging to the clients.

    It judges too if the scenario says how, or expects it to.
    """
    if not (telemetry := keys.telemetry):
        return keys
    low, high = telemetry.range or keys.reward_range or (0.0, 1.0)
    if not 0 < high - low < math.inf:
        raise ScenarioError("telemetry.range", "must rise, as [-10, 40] does")
    decimals = telemetry.decimals
    if decimals is None:
        decimals = min(max(_DIGITS - 1 - math.floor(math.log10(high - low)), 0), 15)
    exclusion, given = keys.exclusion, keys.exclusion.model_fields_set
    if not (given or keys.expect.excluded or keys.expect.caught_within):
        exclusion = exclusion.model_copy(update={"rules": "none"})
    judges = exclusion.rules != "none" or exclusion.extra_rules
    if not judges and "check_every" not in given:
        exclusion = exclusion.model_copy(update={"check_every": 1})  # machines return at a check
    if judges and not keys.h:
        problem = "is missing, and the agent judges here; add the number that it must keep in play"
        raise ScenarioError("h", problem)
    telemetry = telemetry.model_copy(update={"range": [low, high], "decimals": decimals})
    changed = {"h": keys.h or machines, "exclusion": exclusion, "telemetry": telemetry}
    return keys.model_copy(update=changed)


def plan_telemetry(
    keys: FleetKeys,
    emulated: Sequence[str],
    arms: Sequence[str],
    time_of: Callable[[int], datetime] | None,
) -> Telemetry | None:
    """`keys` come from `with_defaults`."""
    if not (given := keys.telemetry):
        return None
    if not emulated:
        raise ScenarioError("telemetry", "applies only to emulated machines; remove it")
    assert given.range
    low, high = given.range
    telemetry = Telemetry(given.topic, given.payload, low, high, given.decimals or 0, arms, time_of)
    used = _placeholders("topic", given.topic, IN_TOPIC)
    used |= _placeholders("payload", given.payload, IN_PAYLOAD)
    if given.payload.lstrip().startswith('{{"'):
        raise ScenarioError("telemetry.payload", "needs no doubled braces; write each once")
    if "value" not in used:
        raise ScenarioError("telemetry.payload", "has no reading in it; add {value}")
    if "id" not in used and len(emulated) > 1:
        raise ScenarioError("telemetry.topic", "does not tell the machines apart; add {id}")
    _check_topic(telemetry, emulated)
    if telemetry.is_json:
        _check_json(telemetry, emulated)
    return telemetry


def check_outside_protocol(key: str, topic_filter: str) -> None:
    """Whoever could use the protocol's topics would see the ground truth, or pose as a machine."""
    try:
        check_filter(topic_filter)
    except ValueError as error:
        raise ScenarioError(key, str(error)) from None
    if is_ours(topic_filter) or any(overlap(topic_filter, each) for each in PROTOCOL_FILTERS):
        raise ScenarioError(
            key,
            f'"{topic_filter}" reaches under {ROOT}/, which the run keeps for itself; '
            "begin it with a name of your own",
        )


def _placeholders(key: str, template: str, known: Sequence[str]) -> set[str]:
    used = {*PLACEHOLDER.findall(template)}
    for name in sorted(used.difference(known)):
        fix = suggest(f"{{{name}}}", (f"{{{each}}}" for each in known))
        raise ScenarioError(f"telemetry.{key}", f"cannot have {{{name:.100}}} in it; {fix}")
    return used


def _check_topic(telemetry: Telemetry, ids: Sequence[str]) -> None:
    key = "telemetry.topic"
    if has_wildcard(telemetry.topic) or telemetry.topic.startswith("$"):
        raise ScenarioError(key, "a sensor cannot publish to +, # or $; write {id} for its name")
    for topic in telemetry.filter, *(telemetry.topic_of(id, telemetry.arms[0]) for id in ids):
        check_outside_protocol(key, topic)


def _check_json(telemetry: Telemetry, ids: Sequence[str]) -> None:
    """A name may go without quotes only if all such names are numbers."""

    def example(names: Sequence[str]) -> str:
        is_number = (name.isascii() and name.isdigit() and str(int(name)) == name for name in names)
        return "1" if all(is_number) else "name"

    text = replace(telemetry, time_of=None).payload_of(example(ids), example(telemetry.arms), 1, 0)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise ScenarioError(
            "telemetry.payload",
            f"gives {text:.200}, which is not JSON; check its commas and brackets, "
            'and put quotes around "{id}" and "{time}"',
        ) from None
