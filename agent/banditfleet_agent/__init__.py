"""The agent: it selects machines, compares what they report, and excludes the faulty ones.

Each of these four drives the ones below it. Only the first does I/O.

    service      connects the coordinator and its dispatcher to MQTT
    coordinator  runs one batch of rounds after another, and writes each to the `journal`
    dispatcher   gets each request answered, with resends and deadlines
    agent        decides, from the replies alone, whom to select and whom to exclude

The coordinator leaves waiting for machines to `attendance`, and speed to `pace`. The agent keeps
the `evidence` and the `roster`, and gives them to one of the rule sets in `exclusion`. The covert
task has a coordinator and a strategy of its own, in `covert`.
"""
