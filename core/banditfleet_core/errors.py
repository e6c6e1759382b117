"""The errors that reach a user. Each message names the place, the cause and the fix."""

import re

# Control characters but for tab and newline, and the marks that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """`text` with each control character written as an escape, so that no terminal obeys it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class BanditfleetError(Exception):
    """Something went wrong that the message explains in full, so it needs no traceback."""

    def __str__(self) -> str:
        return escaped(super().__str__())  # the message may quote a user's file


class InputError(BanditfleetError):
    """A scenario, file or option is wrong. Nothing has been started. Exit code 2."""


class RunError(BanditfleetError):
    """The input was fine, but the job could not be done. Exit code 1."""
