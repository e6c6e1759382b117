"""Covert best-arm identification. See docs/guides/covert.md."""

PARTS = {
    "planning": "planning",
    "hosting": "hosting",
    "invariants": "invariants",
    "display": "display",
    "report": "report",
    "sweep": "sweep",
}
