"""The fleet task: bandit machines, and an agent that excludes the faulty ones."""

PARTS = {
    "planning": "scenario.planning",
    "hosting": "hosting",
    "invariants": "verify.invariants",
    "display": "views.display",
    "report": "views.report",
    "sweep": "sweep",
}
