"""The `watch` command."""

import re
from pathlib import Path
from typing import Annotated

import typer

from banditfleet.cli.options import Step, Tolerance, Wrap, require_pandas, stop_on_signals
from banditfleet.cli.output import outlast_output_errors
from banditfleet_core.errors import InputError


def watch(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="mqtt://HOST:PORT, mqtts://, ws:// or wss://.")
    ],
    topics: Annotated[
        list[str],
        typer.Argument(metavar="TOPIC...", help="What the wildcards match is a sensor's name."),
    ],
    value: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="The dotted key of the reading in JSON. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="The log. Default: KEY.csv, or readings.csv."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Watch only the sensors that match. Repeatable."),
    ] = None,
    step: Step = None,
    tolerance: Tolerance = None,
    wrap: Wrap = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each alert as JSON.")] = False,
    publish: Annotated[
        str | None, typer.Option(metavar="TOPIC", help="Keep a retained status on this topic.")
    ] = None,
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            envvar="BANDITFLEET_NOTIFY",
            help="Send each alert through Apprise, as to ntfy://TOPIC. Repeatable.",
        ),
    ] = None,
) -> None:
    """Log the sensors on your broker, and say when one goes bad.

    It needs three or more that measure the same thing, and runs until Ctrl-C. The login comes from
    BANDITFLEET_USERNAME and BANDITFLEET_PASSWORD_FILE.

    Example: banditfleet watch mqtt://home.local 'zigbee2mqtt/+' --value temperature
    """
    require_pandas("watch")
    import asyncio

    from banditfleet.sensors.judging.judgement import parse_options
    from banditfleet.sensors.watching.service import Settings, Watch
    from banditfleet_core.files import expanded
    from banditfleet_core.mqtt.endpoint import endpoint
    from banditfleet_core.mqtt.filters import has_wildcard
    from banditfleet_core.protocol.topics import VIEWER_USER

    broker, keys = endpoint(url, VIEWER_USER), value or []
    for topic in topics:
        _check_topic("TOPIC", topic)
    if publish is not None:
        _check_topic("--publish", publish)
        if has_wildcard(publish):
            raise InputError(f"--publish {publish}: name one topic, with no + or #.")
    if not all(keys):
        raise InputError("--value is empty. Give a key, such as temperature.")
    stem = re.sub(r"\W+", "-", keys[0]).strip("-") if keys else ""
    settings = Settings(
        broker=broker,
        filters=list(dict.fromkeys(topics)),
        keys=keys,
        out=expanded(out or f"{stem or 'readings'}.csv"),
        only=only or [],
        options=parse_options(step, tolerance, wrap),
        publish=publish,
        notify=notify or [],
        as_json=as_json,
    )

    async def until_stopped() -> None:
        watching = Watch(settings)
        stop_on_signals(watching.stop)
        await watching.run()

    outlast_output_errors()
    asyncio.run(until_stopped())


def _check_topic(argument: str, topic: str) -> None:
    from banditfleet_core.mqtt.filters import check_filter

    try:
        check_filter(topic)
    except ValueError as error:
        raise InputError(f"{argument} {topic!r:.100}: {error}.") from None
