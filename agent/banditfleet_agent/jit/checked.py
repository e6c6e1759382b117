"""Checked versions of Python's operators and numeric functions, for users' compiled code.

Numba's own versions go on where Python would stop, or give another answer: `math.log(0)` is −∞,
integers wrap around, and `2 ** -1` is 0. Each version here gives Python's result, or else raises.
Raising is always safe, since the caller then asks plain Python.

Numba calls the functions here with the *types* of the arguments, and they return the code to
compile for those types. `translating.py` puts the calls into a user's function.
"""

# mypy: allow-untyped-defs, allow-untyped-calls
# (Numba compares each function's signature with that of the code that it returns.)

import ctypes
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from banditfleet_core.usercode.calling import NeedsPython

OPTIONS: Any = {
    "error_model": "python",  # a division by zero raises
    "boundscheck": True,
    "forceinline": True,
    "no_cfunc_wrapper": True,
}

VERSIONS: dict[Any, Any] = {}
"""The checked version of each operator and function that needs one."""

_LARGEST = 2.0**63 - 2.0**12  # an integer fits in 64 bits if its estimate as a float is within this
_LARGEST_EXACT = 2.0**53  # up to here, a float holds every integer

_TOO_LARGE = "an integer is too large"
_NOT_FINITE = "a power or a math function has no finite result"
_READ_ONLY = "it writes to something that it may only read"

# Through a pointer, or LLVM would turn x ** 2 into x * x, which can differ in the last bit.
_c_pow = ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)(("pow", ctypes.CDLL(None)))


def _compiled_as(name: str, code_for: Callable[..., Any]) -> Any:
    """A function that only compiled code can call. Numba's errors show its `name`."""

    def function(*arguments):
        raise NotImplementedError

    function.__name__ = function.__qualname__ = name
    overload(function, jit_options=OPTIONS, strict=False)(code_for)
    return function


def _checked(original: Any) -> Callable[[Any], Any]:
    """Makes the decorated function the checked version of `original`, for one or two numbers.

    Where it returns no code, `original` is compiled as it is.
    """

    def decorate(code_for):
        def with_defaults(*kinds):
            if any(isinstance(kind, types.Optional) for kind in kinds):  # a number, or None
                function = VERSIONS[original]
                if len(kinds) == 1:
                    return lambda a: function(assigned(a))
                return lambda a, b: function(assigned(a), assigned(b))
            if code := code_for(*kinds):
                return code
            return (lambda a: original(a)) if len(kinds) == 1 else (lambda a, b: original(a, b))

        VERSIONS[original] = _compiled_as(original.__name__, with_defaults)
        return VERSIONS[original]

    return decorate


def _are_integers(*kinds):
    return all(isinstance(kind, types.Integer | types.Boolean) for kind in kinds)


def _are_booleans(*kinds):
    return all(isinstance(kind, types.Boolean) for kind in kinds)


def _are_numbers(*kinds):
    return all(isinstance(kind, types.Integer | types.Boolean | types.Float) for kind in kinds)


# Variables and assignments


def _assigned(value):
    """A variable's value. Translated code starts a variable as None if it may be read unset."""
    if value == types.none:
        return None  # Numba asks again once it has seen the other assignments
    if not isinstance(value, types.Optional):
        return lambda value: value
    without_none = numba.njit((types.unliteral(value.type),))(lambda value: value)

    def code(value):
        if value is None:
            raise NeedsPython("a variable has no value")
        return without_none(value)

    return code


def _store(container, index, value):
    """`container[index] = value`."""
    is_record = isinstance(container, types.Record | types.NestedArray)
    is_buffer = isinstance(container, types.Array | types.MemoryView)
    if is_record or (is_buffer and not container.mutable):
        return _giving_up(_READ_ONLY)
    if isinstance(container, types.MemoryView) and not _are_integers(index):
        return _giving_up("it assigns to a slice of turn.memory")
    if isinstance(container, types.List | types.DictType) and _are_numbers(value):
        held = container.dtype if isinstance(container, types.List) else container.value_type
        if not isinstance(held, types.Float) and held != types.unliteral(value):
            return _giving_up("it puts a number of another type into a list or dict")

    def code(container, index, value):
        container[index] = value

    def code_for_integer_array(container, index, value):
        container[index] = _int64(value)

    has_integers = isinstance(container, types.Array) and isinstance(container.dtype, types.Integer)
    return code_for_integer_array if has_integers and isinstance(value, types.Float) else code


def _giving_up(reason):
    def code(*arguments):
        raise NeedsPython(reason)

    return code


# Numba takes a result's type from a `return`, so code that needs one calls this before it.
_refuse_write = register_jitable(_giving_up(_READ_ONLY))

assigned = _compiled_as("assigned", _assigned)
store = _compiled_as("setitem", _store)
store_attribute = _compiled_as("setattr", lambda owner, name, value: _giving_up(_READ_ONLY))


# Integers. All results are signed, since Numba turns a mix of signed and unsigned into floats.


def _as_int64(number):
    def code(number):
        if not abs(np.float64(number)) <= _LARGEST:  # or NaN
            raise NeedsPython(_TOO_LARGE)
        return np.int64(number)

    return code


_int64 = _compiled_as("int", _as_int64)


def _check_overflow(operation):
    @_checked(operation)
    def code_for(a, b):
        are_booleans = _are_booleans(a, b)

        def code(a, b):
            if are_booleans:  # they may be NumPy's, for which True + True is True
                raise NeedsPython("it adds or multiplies two booleans")
            if abs(operation(np.float64(a), np.float64(b))) > _LARGEST:
                raise NeedsPython(_TOO_LARGE)
            return operation(np.int64(a), np.int64(b))

        return code if _are_integers(a, b) else None


def _check_sign(operation):
    """For an operation whose result is no larger than its operands. `streams.bits` is unsigned."""
    is_shift, divides = operation is operator.rshift, operation in (operator.floordiv, operator.mod)

    @_checked(operation)
    def code_for(a, b):
        def signed(a, b):
            if is_shift and not 0 <= b < 64:
                raise NeedsPython("a shift is out of range")
            return operation(_int64(a), _int64(b))

        def unsigned(a, b):
            if a < 0 or b < 0 or (is_shift and b >= 64):
                raise NeedsPython(_TOO_LARGE)
            return _int64(operation(np.uint64(a), np.uint64(b)))

        def of_floats(a, b):
            if abs(a) > _LARGEST_EXACT:  # it may be an integer that shares a variable with floats
                raise NeedsPython(_TOO_LARGE)
            return operation(a, b)

        if _are_booleans(a, b) and not (is_shift or divides):
            return None
        if _are_integers(a, b):
            return unsigned if types.uint64 in map(types.unliteral, (a, b)) else signed
        return of_floats if divides and _are_numbers(a, b) else None


for _operation in operator.add, operator.sub, operator.mul:
    _check_overflow(_operation)
for _name in "floordiv", "mod", "rshift", "and_", "or_", "xor":
    _check_sign(getattr(operator, _name))
_add, _mul = VERSIONS[operator.add], VERSIONS[operator.mul]
_floordiv, _mod = VERSIONS[operator.floordiv], VERSIONS[operator.mod]


@_checked(operator.truediv)
def _truediv(a, b):
    def code(a, b):
        # Python divides exactly and then rounds, so it never rounds an operand.
        if max(abs(np.float64(a)), abs(np.float64(b))) >= _LARGEST_EXACT:
            raise NeedsPython(_TOO_LARGE)
        return np.float64(a) / np.float64(b)

    return code if _are_integers(a, b) else None


@_checked(divmod)
def _divmod(a, b):
    return lambda a, b: (_floordiv(a, b), _mod(a, b))


@_checked(operator.lshift)
def _lshift(a, b):
    def code(a, b):
        if not 0 <= b < 63:
            raise NeedsPython("a shift is out of range")
        return _mul(a, 1 << np.int64(b))

    return code if _are_integers(a, b) else None


@_checked(operator.neg)
def _neg(a):
    return (lambda a: -_int64(a)) if _are_integers(a) else None


@_checked(abs)
def _abs(a):
    return (lambda a: abs(_int64(a))) if _are_integers(a) else None


@_checked(operator.invert)
def _invert(a):
    is_boolean = _are_booleans(a)

    def code(a):
        if is_boolean:  # Python's gives -2 for True, and NumPy's gives False
            raise NeedsPython("it applies ~ to a boolean")
        return ~_int64(a)

    return code if _are_integers(a) else None


# Powers


@_checked(math.pow)
def _float_pow(a, b):
    def code(a, b):
        result = _c_pow(np.float64(a), np.float64(b))
        if not math.isfinite(result) and math.isfinite(a) and math.isfinite(b):
            raise NeedsPython(_NOT_FINITE)
        return result

    return code


@_checked(operator.pow)
def _pow(a, b):
    def of_integers(a, b):
        if b < 0:
            raise NeedsPython("an integer has a negative power; write the integer as a float")
        if abs(np.float64(a)) ** np.float64(b) > _LARGEST / 2 or b > _LARGEST_EXACT:
            raise NeedsPython(_TOO_LARGE)
        return np.int64(a) ** np.int64(b)

    if _are_integers(a, b):
        return of_integers
    return (lambda a, b: _float_pow(a, b)) if _are_numbers(a, b) else None


def _negative_power(a, b):
    """`a ** b` where `b` is written with a minus sign. The result is always a float."""

    def of_integers(a, b):
        result = _float_pow(a, b)
        if b >= 0 and abs(result) >= _LARGEST_EXACT:
            raise NeedsPython(_TOO_LARGE)
        return result

    return of_integers if _are_integers(a, b) else lambda a, b: _pow(a, b)


negative_power = _compiled_as("pow", _negative_power)
VERSIONS[pow] = _pow


def _check_in_place(name):
    """`a += b` and the like. Only an array or a list is changed in place."""
    plain = VERSIONS[getattr(operator, f"__{name}__")]

    @_checked(getattr(operator, f"__i{name}__"))
    def code_for(a, b):
        def read_only(a, b):
            _refuse_write()
            return a

        if isinstance(a, types.NestedArray) or (isinstance(a, types.Array) and not a.mutable):
            return read_only
        return (lambda a, b: plain(a, b)) if _are_numbers(a, b) else None


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    _check_in_place(_name)
for _name in "lshift", "rshift", "and", "or", "xor":
    _check_in_place(_name)


# From floats to integers


def _check_rounding(function):
    @_checked(function)
    def code_for(x):
        def code(x):
            if not abs(x) <= _LARGEST:
                raise NeedsPython("a float is too large for an integer, or is NaN")
            return function(x)

        if isinstance(x, types.Integer):
            return lambda x: x
        return code if isinstance(x, types.Float) else None


for _function in int, math.floor, math.ceil, math.trunc:
    _check_rounding(_function)


def _asking_python(function):
    """Code that calls the plain function, in about a microsecond."""

    def code(*numbers):
        with numba.objmode(result="float64"):
            result = function(*numbers)
        return result  # noqa: RET504 (objmode needs a variable)

    return code


@_checked(round)
def _round(x, digits=None):
    if digits is not None:  # Python rounds the exact decimal value
        return _asking_python(round)
    return (lambda x: x) if isinstance(x, types.Integer) else lambda x: _int64(np.rint(x))


# The rest of `math`, and sequences

for _name in "gamma", "lgamma", "hypot", "ldexp":  # Numba's own can give other results
    _checked(getattr(math, _name))(lambda *kinds, name=_name: _asking_python(getattr(math, name)))


def _check_domain(function):
    """Python raises if a number gives NaN, or a finite number gives infinity."""

    @_checked(function)
    def code_for(x):
        def code(x):
            result = function(np.float64(x))
            if math.isfinite(result) or math.isnan(x):
                return result
            if math.isfinite(x) or math.isnan(result):
                raise NeedsPython(_NOT_FINITE)
            return result

        return code if _are_numbers(x) else None


for _name in (
    *("sqrt", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh"),
):
    _check_domain(getattr(math, _name))
_natural_log = VERSIONS[math.log]


@_checked(math.log)
def _log(x, base=None):
    if base is None:
        return lambda x: _natural_log(x)
    return lambda x, base: _natural_log(x) / _natural_log(base)


@_checked(sum)
def _sum(values, start=None):
    def in_order(values, start=0):
        total = start
        for value in values:
            total = _add(total, value)
        return total

    def compensated(values, start=0):
        """Neumaier's sum, which Python uses for its own floats from version 3.12 on."""
        total, error = np.float64(start), 0.0
        for value in values:
            large, small = (total, value) if abs(total) >= abs(value) else (value, total)
            total += value
            error += (large - total) + small
        return total + error if error and math.isfinite(error) else total

    has_floats = isinstance(getattr(values, "dtype", None), types.Float)
    is_python = not isinstance(values, types.Array)
    return compensated if has_floats and is_python and sys.version_info >= (3, 12) else in_order


def _accept_sequences(function):
    """A turn's and a pull's sequences are memoryviews, which Numba's NumPy does not take."""

    @overload(function, jit_options=OPTIONS, strict=False)
    def code_for(values):
        if isinstance(values, types.MemoryView):
            return lambda values: function(np.array(list(values)))
        return None


for _name in "argmax", "argmin", "max", "min", "sum", "mean":
    _accept_sequences(getattr(np, _name))


@overload(np.array, jit_options=OPTIONS, strict=False)
@overload(np.asarray, jit_options=OPTIONS, strict=False)
def _as_array(values):
    """Not for `turn.memory`, since `np.asarray` would let the caller write to it."""
    if isinstance(values, types.MemoryView) and not values.mutable:
        return lambda values: np.array(list(values))
    return None


@overload(operator.contains, jit_options=OPTIONS)
def _contains(values, wanted):
    if isinstance(values, types.MemoryView):
        return lambda values, wanted: wanted in list(values)
    return None
