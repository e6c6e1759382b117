"""What the broker's, the agent's and each machine's container runs."""

import asyncio
import fcntl
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from banditfleet.compose.layout import PORT, PRIVATE, TLS_PORT, scenario_file
from banditfleet.endpoints import endpoint
from banditfleet.record.folder import DATABASE_FILE
from banditfleet.scenario import load
from banditfleet.scenario.plans import SCENARIO_FILE
from banditfleet_broker.credentials import read_secret
from banditfleet_broker.serving import BrokerSettings, serve
from banditfleet_broker.settings import TlsListener
from banditfleet_core.endpoint import Endpoint
from banditfleet_core.errors import BanditfleetError, RunError
from banditfleet_core.link import Link
from banditfleet_core.messages import Announcement, Decoder, MessageError
from banditfleet_core.topics import OPERATOR_USER, agent_topic


def main(service: str, *options: str) -> None:
    if service == "broker":
        with (PRIVATE / "secret").open() as lock, suppress(asyncio.CancelledError):
            fcntl.flock(lock, fcntl.LOCK_SH)  # tells the set-up container that a run is on
            asyncio.run(_serve_one_run(tls="--tls" in options))
        return
    from banditfleet import cli

    if service == "agent":
        # Relative to /, where the container starts, so it is printed as the user sees it.
        folder = Path((PRIVATE / "run").read_text().removeprefix("/"))
        options = (f"--out={folder}", *options)
        # A stopped run prints its command line as the way to resume it. The next `up` begins a
        # new run, so that must be one which works outside the containers, as the folder's group.
        sys.argv[1:] = "run", str(folder / SCENARIO_FILE), f"--out={folder}"
        os.umask(0o002)
        with suppress(OSError):  # SQLite would make it writable by its owner alone
            (folder / DATABASE_FILE).touch()
    cli.main([service, str(scenario_file()), f"--broker=mqtt://broker:{PORT}", *options])


async def _serve_one_run(*, tls: bool) -> None:
    plan = load(scenario_file())
    settings = BrokerSettings(
        kind="mosquitto",
        host="0.0.0.0",
        port=PORT,
        secret=read_secret(PRIVATE / "secret"),
        machines=plan.machine_ids,
        tls=TlsListener(TLS_PORT, PRIVATE / "broker.crt", PRIVATE / "broker.key") if tls else None,
    )
    operator = endpoint(f"mqtt://127.0.0.1:{PORT}", OPERATOR_USER, settings.secret)
    serving = asyncio.create_task(serve(settings, lambda _: print("Mosquitto is ready.")))
    watching = asyncio.create_task(wait_for_the_end(operator, plan.timing.start_timeout_s))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    done, _ = await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    print("The run has ended.")


async def wait_for_the_end(operator: Endpoint, patience_s: float) -> None:
    """Return when the agent announces the end, and raise if it falls silent instead."""
    decode: Decoder[Announcement] = Decoder.of(Announcement)
    heard_at = time.monotonic()
    async with Link(operator, [agent_topic(None)], log=logging.getLogger(__name__)) as link:
        while (left_s := heard_at + patience_s - time.monotonic()) > 0:
            for _, payload in await link.receive(left_s):
                heard_at = time.monotonic()
                with suppress(MessageError):
                    if decode(payload).ended:
                        return
    raise RunError(
        f"No word from the agent for {patience_s:g} s, so the broker stops. "
        "If it only needs longer, raise start_timeout_s in the scenario."
    )


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BanditfleetError as error:
        sys.exit(str(error))
