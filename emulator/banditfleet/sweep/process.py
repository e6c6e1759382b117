"""Plays the chunks that a sweep sends it: `python -m banditfleet.sweep.process FD`.

FD is a socket pair that nobody else can reach, which is why it may carry pickles.
"""

import os
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue

from banditfleet.scenario import Plan
from banditfleet.sweep.workers import play
from banditfleet_core.errors import BanditfleetError

_Chunks = SimpleQueue[tuple[Plan, list[int]]]


def main(line: Connection) -> None:
    chunks: _Chunks = SimpleQueue()
    threading.Thread(target=_listen, args=(line, chunks), daemon=True).start()
    while True:
        try:
            line.send(play(*chunks.get()))
        except BanditfleetError as error:
            line.send(error)


def _listen(line: Connection, chunks: _Chunks) -> None:
    """In a thread of its own, so that even `kill -9` of the sweep ends a run that is under way."""
    try:
        while True:
            chunks.put(line.recv())
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
