"""Pickles that hold only plain data: numbers, text, NumPy arrays, random generators and containers.

A machine's saved state comes back to it in a message. Loading an ordinary pickle can run any code,
and a message must never do that, so `loads` can call only the constructors that are listed here.
"""

import io
import pickle
import pickletools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from random import Random
from typing import Any

import numpy as np


def dumps(data: object) -> bytes:
    """Raises `TypeError` if anything in it is not plain data."""
    pickler = _Pickler(data)
    if shared := {owner for owner, arrays in pickler.owners.items() if arrays > 1}:
        pickler = _Pickler(data, shared)
    return pickler.file.getvalue()


def loads(data: bytes) -> Any:
    if any(opcode.name == "BUILD" for opcode, *_ in pickletools.genops(data)):
        raise pickle.UnpicklingError  # BUILD could set an attribute of a constructor
    return _Unpickler(io.BytesIO(data)).load()


def _array(dtype: str, shape: tuple[int, ...], data: bytes, scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if scalar else array


def _view(owner: Any, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Any:
    # NumPy's own bounds check misses some cases, such as an empty buffer.
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    first = offset + sum(each for each in reaches if each < 0)
    last = offset + sum(each for each in reaches if each > 0)
    if not 0 <= first <= last <= owner.nbytes - owner.itemsize:
        raise pickle.UnpicklingError
    return np.ndarray(shape, owner.dtype, owner, offset, strides)


def _random(state: tuple[Any, ...]) -> Random:
    generator = Random(0)
    generator.setstate(state)
    return generator


def _numpy_random(state: dict[str, Any], is_legacy: bool) -> Any:
    # NumPy does not check these two positions, and would read memory beyond its buffers.
    in_bounds = 0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0
    if not in_bounds or state["bit_generator"] not in _BIT_GENERATORS:
        raise pickle.UnpicklingError
    bits = getattr(np.random, state["bit_generator"])(0)
    if is_legacy:
        legacy = np.random.RandomState(bits)
        legacy.set_state(state)
        return legacy
    bits.state = state
    return np.random.Generator(bits)


_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_CONTAINERS = deque, defaultdict, Counter, OrderedDict, list, dict, set, int, float, complex
_CONSTRUCTORS: dict[tuple[str, str], Callable[..., Any]] = {
    (each.__module__, each.__name__): each
    for each in (*_CONTAINERS, _array, _view, _random, _numpy_random)
}
"""Everything that a pickle may call. Stored runs hold these names, so they must not change."""


class _Pickler(pickle.Pickler):
    """Writes plain data, and counts in `owners` how many arrays use each array's memory.

    `shared` has the ids of the arrays whose memory several use. Those are written as views, so that
    they still share it after loading.
    """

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
        if type(value) in _CONTAINERS or any(value is each for each in _CONSTRUCTORS.values()):
            return NotImplemented
        if type(value) is Random:
            return _random, (value.getstate(),)
        if type(value) is np.random.RandomState:
            return _numpy_random, (value.get_state(legacy=False), True)
        if type(value) is np.random.Generator:
            return _numpy_random, (value.bit_generator.state, False)
        kind = f"NumPy array of {value.dtype}" if is_numpy else type(value).__name__
        raise TypeError(f"it holds a {kind}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CONSTRUCTORS[module, name]
