"""Telling whether two class objects do the same thing, without their source."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType

from banditfleet_core.usercode.calling import code_objects, is_users
from banditfleet_core.usercode.loading import closed_over, digest

_SIMPLE = str, bytes, int, float, type(None)


def fingerprint(cls: type, *, simple_data_only: bool = False) -> bytes:
    """A hash of a class's code and data, and of the user's functions and classes that it names.

    With `simple_data_only` it is the same in every process, which that of a set of strings is not.
    """
    parts = (part for part in _parts(cls) if isinstance(part, _SIMPLE) or not simple_data_only)
    return digest(b"".join(map(digest, parts)))


def _parts(cls: type) -> Iterator[object]:
    found: list[object] = [cls]
    seen = set()
    for each in found:
        if not isinstance(each, type | FunctionType):
            yield each
        elif each not in seen and is_users(each):
            seen.add(each)
            found += _members(each) if isinstance(each, type) else _used_by(each)


def _members(cls: type) -> Iterator[object]:
    yield from cls.__bases__
    for name, member in vars(cls).items():
        value = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(value, FunctionType) or not name.startswith("__"):
            yield from (name, value)


def _used_by(function: FunctionType) -> Iterator[object]:
    for code in code_objects(function):
        yield from (code.co_code, *code.co_names)
        yield from (each for each in code.co_consts if not isinstance(each, CodeType))
        steps = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from (function.__globals__.get(step.argval) for step in steps)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from closed_over(function)
