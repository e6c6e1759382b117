"""Pickles of plain data alone. One comes back in a message, which must never run other code."""

import io
import pickle
import pickletools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np


def dumps(data: object) -> bytes:
    """Raises `TypeError` for all but numbers, text, NumPy arrays and containers of them."""
    pickler = _Pickler(data)
    if shared := {owner for owner, arrays in pickler.owners.items() if arrays > 1}:
        pickler = _Pickler(data, shared)
    return pickler.file.getvalue()


def loads(data: bytes) -> Any:
    if any(opcode.name == "BUILD" for opcode, *_ in pickletools.genops(data)):
        raise pickle.UnpicklingError  # it could set an attribute of one of the makers
    return _Unpickler(io.BytesIO(data)).load()


def _array(dtype: str, shape: tuple[int, ...], data: bytes, scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if scalar else array


def _view(owner: Any, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Any:
    # NumPy's own check of the bounds has gaps, as for an empty buffer.
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(each for each in reaches if each < 0)
    last = offset + sum(each for each in reaches if each > 0)
    if not 0 <= first <= last <= owner.nbytes - owner.itemsize:
        raise pickle.UnpicklingError
    return np.ndarray(shape, owner.dtype, owner, offset, strides)


_CONTAINERS = deque, defaultdict, Counter, OrderedDict, list, dict, set, int, float, complex
_MAKERS: dict[tuple[str, str], Callable[..., Any]] = {
    (each.__module__, each.__name__): each for each in (*_CONTAINERS, _array, _view)
}
"""All that a pickle can call."""


class _Pickler(pickle.Pickler):
    """Arrays whose memory belongs to one of the `shared` ids stay views of it."""

    def __init__(self, data: object, shared: Collection[int] = ()) -> None:
        self.file, self.owners, self._shared = io.BytesIO(), Counter[int](), shared
        super().__init__(self.file)
        self.dump(data)

    def reducer_override(self, value: Any) -> Any:
        is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in "biufcSU":
            owner = value.base if isinstance(value.base, np.ndarray) and value.size else value
            self.owners[id(owner)] += 1
            if owner is value or id(owner) not in self._shared:
                array = np.asarray(value)
                return _array, (array.dtype.str, array.shape, array.tobytes(), array is not value)
            if not owner.flags.c_contiguous or owner.dtype != value.dtype:
                raise TypeError("two arrays share memory, and not as slices of one in C order")
            offset = value.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
            return _view, (owner, value.shape, offset, value.strides)
        if type(value) in _CONTAINERS or any(value is each for each in _MAKERS.values()):
            return NotImplemented
        kind = f"NumPy array of {value.dtype}" if is_numpy else type(value).__name__
        raise TypeError(f"it holds a {kind}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MAKERS[module, name]
