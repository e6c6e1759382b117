"""The fleet task: bandit machines, and an agent that excludes the faulty ones."""

from importlib import import_module
from types import ModuleType

_FOLDERS = {
    "planning": ".scenario",
    "invariants": ".verify",
    "display": ".views",
    "report": ".views",
}


def __getattr__(part: str) -> ModuleType:
    if part.startswith("_"):
        raise AttributeError(part)
    return import_module(f"{_FOLDERS.get(part, '')}.{part}", __name__)
