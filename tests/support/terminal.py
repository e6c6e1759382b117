"""A real pseudo-terminal, and the screen that a terminal would make of what it is sent."""

import os
import termios
import threading
from contextlib import contextmanager, suppress

import pyte

_OVERRIDES = "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"


def environment(**changes):
    """This process's, as it would be in an ordinary terminal."""
    kept = {name: value for name, value in os.environ.items() if name not in _OVERRIDES}
    return kept | {"TERM": "xterm-256color"} | changes


class Screen:
    def __init__(self, end, columns, lines):
        self.end = end  # the file that a program writes to
        self.sent = b""
        self.lock = threading.Lock()
        self.cells = pyte.HistoryScreen(columns, lines, history=10_000)
        self._stream = pyte.ByteStream(self.cells)

    def feed(self, data):
        with self.lock:
            self.sent += data
            self._stream.feed(data)

    @property
    def text(self):
        with self.lock:
            return "\n".join(line.rstrip() for line in self.cells.display).rstrip()

    @property
    def has_scrolled(self):
        return bool(self.cells.history.top)

    def showing(self, *words):
        """The screen's text if it has all of `words`, or else None."""
        text = self.text
        return text if all(word in text for word in words) else None


@contextmanager
def terminal(columns=80, lines=24):
    """On leaving, the screen has all that was sent. Whoever writes to it must have ended."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (lines, columns))

    def listen():
        with suppress(OSError):  # Linux's way to say that the other end has closed
            while data := os.read(ours, 1 << 16):
                screen.feed(data)

    listener = threading.Thread(target=listen, daemon=True)
    try:
        with os.fdopen(theirs, "w", encoding="utf-8") as end:
            screen = Screen(end, columns, lines)
            listener.start()
            yield screen
    finally:
        listener.join(60)
        os.close(ours)
