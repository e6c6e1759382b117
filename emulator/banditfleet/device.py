"""The public names that a device can use. Nothing here loads the rest of the emulator."""

from banditfleet_core.errors import BanditfleetError, InputError, RunError
from banditfleet_machines.custom import History
from banditfleet_machines.device import serve, serve_async

__all__ = ["BanditfleetError", "History", "InputError", "RunError", "serve", "serve_async"]
