"""A *kernel* is a plain function that is compiled, with all that it calls, once that pays.

To weigh that, a caller needs to know whether it is in Numba's cache. Importing Numba to ask would
cost a short run a tenth of its time. So each kernel has a *note* on disk, which says where it was
cached, or else how much time its absence has cost so far. A note that is lost or wrong can cost
time, and never changes a result.

Times are in seconds of the computer in docs/internals/compiling.md. Mostly their ratios matter.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from types import FunctionType
from typing import Any, Generic, TypeVar, cast

from banditfleet_agent.jit.sources import digest_of
from banditfleet_core.files import expanded, replacing

F = TypeVar("F", bound=Callable[..., Any])

LOAD_S = 0.3  # to import Numba, and load a kernel from its cache
LINK_S = 2.0  # to import Numba's compiler, and compile a user's file. That is never cached.

_lock = Lock()  # a sweep's threads each ask for the same kernels


def can_compile() -> bool:
    """Whether Numba is installed. A 32-bit Raspberry Pi and the containers do without it."""
    return find_spec("numba") is not None


class Kernel(Generic[F]):
    """Its machine code does not check the types of its arguments, unless it `allocates` arrays."""

    def __init__(self, function: F, *, compile_s: float, allocates: bool = False) -> None:
        self._function = cast(FunctionType, function)
        self.compile_s, self._allocates = compile_s, allocates
        self._is_loaded = False
        self._lost_s = 0.0  # for a process that cannot write a note
        self._unspent_s = LOAD_S  # what this process has saved by not loading Numba

    def is_at_hand(self) -> bool:
        """Whether it is loaded or cached, as far as we can tell without Numba."""
        return self._is_loaded or self._is_cached()

    def lost_s(self) -> float:
        """The time that was spent in plain Python for want of it, as told to `add_loss`."""
        noted = self._read_note().get("lost_s")
        return max(self._lost_s, noted if isinstance(noted, float) else 0.0)

    def add_loss(self, seconds: float) -> None:
        seconds, self._unspent_s = seconds - self._unspent_s, max(self._unspent_s - seconds, 0.0)
        if seconds > 0 and not self.is_at_hand():
            self._lost_s = self.lost_s() + seconds
            self._write_note(lost_s=self._lost_s)

    def loaded_for(self, *arguments: object) -> F | None:
        """The machine code for arguments of these types, unless it has yet to be compiled."""
        with _lock:
            from banditfleet_agent.jit import compiling  # it loads Numba

            is_loaded = compiling.load(self._dispatcher, self._signature(arguments))
        return self.compiled_for(*arguments) if is_loaded else None

    def compiled_for(self, *arguments: object, announce: Callable[[], None] = lambda: None) -> F:
        """The machine code for arguments of these types. Before it compiles, it announces that."""
        signature, dispatcher = self._compile(arguments, announce), self._dispatcher
        return cast(F, dispatcher if self._allocates else dispatcher.get_overload(signature))

    def address_for(self, *arguments: object, announce: Callable[[], None]) -> int:
        """Like `compiled_for`, but for `call_kernel`."""
        signature = self._compile(arguments, announce)
        from banditfleet_agent.jit.internals import address_of

        return int(address_of(self._dispatcher, signature))

    def _compile(self, arguments: tuple[object, ...], announce: Callable[[], None]) -> Any:
        with _lock:
            from banditfleet_agent.jit import compiling

            signature = self._signature(arguments)
            if not compiling.load(self._dispatcher, signature):
                announce()
                compiling.compile_now(self._dispatcher, signature)
            if not self.is_at_hand():
                self._write_note(cached_in=self._dispatcher.stats.cache_path)
            self._is_loaded = True
        return signature

    @cached_property
    def _dispatcher(self) -> Any:
        from banditfleet_agent.jit.compiling import compiled

        return compiled(self._function, allocates=self._allocates)

    def _signature(self, arguments: tuple[object, ...]) -> tuple[Any, ...]:
        from banditfleet_agent.jit.compiling import signature_of

        return signature_of(arguments, allocates=self._allocates)

    def _is_cached(self) -> bool:
        folder = self._read_note().get("cached_in")
        return isinstance(folder, str) and any(Path(folder).glob(f"*_{self._digest}-*.nbc"))

    @cached_property
    def _digest(self) -> str:
        return digest_of(self._function)

    @cached_property
    def _version(self) -> str:
        """It changes with all that renews Numba's cache: our code, its file's date, and Numba."""
        numba = find_spec("numba")
        files = self._function.__code__.co_filename, numba and numba.origin
        dates = [Path(file).stat().st_mtime for file in files if file and Path(file).exists()]
        return f"{self._digest} {dates}"

    def _note_paths(self) -> list[Path]:
        """In the places where Numba tries to cache, and in the same order."""
        source = Path(self._function.__code__.co_filename)
        install = hashlib.sha256(os.fsencode(source) + sys.version.encode()).hexdigest()[:8]
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            folders = [Path(chosen)]
        else:
            users = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "numba"
            folders = [source.with_name("__pycache__"), users]
        return [
            each / f"{source.stem}.{self._function.__name__}-{install}.json" for each in folders
        ]

    def _read_note(self) -> dict[str, object]:
        for path in self._note_paths():
            with suppress(OSError, ValueError):
                note = json.loads(path.read_bytes())
                if isinstance(note, dict) and note.get("version") == self._version:
                    return note
        return {}

    def _write_note(self, **note: object) -> None:
        for path in self._note_paths():
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    draft.write_text(json.dumps({"version": self._version, **note}))
                return
