"""Names that reach a device from somewhere other than a scenario."""

from banditfleet.scenario.names import check_name
from banditfleet_core.errors import InputError


def checked_name(argument: str, name: object) -> str:
    """The name as a scenario would spell it."""
    if not isinstance(name, str):
        raise InputError(f"{argument}: {name!r:.80} is not text; put it in quotes")
    try:
        return check_name(name)
    except ValueError as error:
        raise InputError(f"{argument}: {error}") from None
