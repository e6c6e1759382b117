"""The errors that reach a user. Each message names the place, the cause and the fix."""


class BanditfleetError(Exception):
    """Something went wrong that the message explains in full, so it needs no traceback."""


class InputError(BanditfleetError):
    """A scenario, file or option is wrong. Nothing has been started. Exit code 2."""


class RunError(BanditfleetError):
    """The input was fine, but the job could not be done. Exit code 1."""
