"""The record's JSON and zlib streams, written by faster libraries where those are installed.

A 32-bit Raspberry Pi and the containers have neither. What is written reads back the same.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress

import pydantic_core

to_json: Callable[[object], bytes] = pydantic_core.to_json
_compress: Callable[[bytes | memoryview, int], bytes] = zlib.compress

with suppress(ImportError):
    from orjson import dumps as to_json

with suppress(ImportError):
    from isal.isal_zlib import compress as _compress

__all__ = ["compress", "to_json"]


def compress(data: bytes | memoryview) -> bytes:
    """At the quickest level."""
    return _compress(data, 1)
