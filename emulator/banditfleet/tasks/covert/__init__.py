"""Covert best-arm identification. See docs/covert.md."""

PARTS = {
    "planning": "planning",
    "hosting": "hosting",
    "invariants": "invariants",
    "display": "display",
    "report": "report",
    "sweep": "sweep",
}
