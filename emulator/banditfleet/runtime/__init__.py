"""Plays a scenario over MQTT, with real processes or containers.

From the top down:

    launch        one run of a plan: what to start, and at which round each fault is due
    supervisor    starts the broker, the agent and the machines, and applies faults to them
    faults        what each fault verb does
    watchdog      decides when a user's program has failed, and `flaws` says why
    children/     how a child is started, signalled and heard: as a process, in a container, or on
                  a Dask worker, from where `remote` finds the way to the broker

What runs in the children:

    brokers, agent and status_service, machines, programs

Between a program and the broker:

    relay         a proxy that can fail as a network does, and keeps each connection's `traffic`
    relayed       applies faults to a relay, and reports how its program fares

`clients` has the rights and the variables of telemetry's readers, and `readiness` follows them.
`logs` reads the end of a child's log, and `capacity` refuses a fleet that is too large for here.

Containers:

    services      which containers a scenario needs, for both `run --compose` and `compose`
    compose       writes them as a Compose project
    entrypoints   what runs in such a project's containers

`operating` has the commands for a fleet that is running.
"""

PRELOADED = (
    "banditfleet.runtime.agent",
    "banditfleet.runtime.brokers",
    "banditfleet.runtime.machines",
    "banditfleet.runtime.programs",
    "banditfleet.tasks.fleet.hosting",
)
"""The modules that a run's fork server imports, so that no child has to."""
