"""Teaches Numba `lanes`, as LLVM's vectors.

Numba leaves such code scalar: it keeps LLVM's vectorizer for it off, since that has miscompiled.
"""

import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

from llvmlite import ir

from banditfleet_agent.jit import lanes

extending: Any = import_module("numba.extending")  # these two have few annotations
types: Any = import_module("numba.core.types")

FUNCTIONS = lanes.load, lanes.store, lanes.at_most, lanes.any_reaches

_VECTOR = ir.VectorType(ir.DoubleType(), lanes.WIDTH)


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")


@extending.register_model(_LanesType)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _define(function: Callable[..., Any], result: Any, *kinds: Any) -> Callable[[Any], None]:
    """Compile `function` for such arguments with the decorated `emit(builder, *values)`.

    A float is spread over the lanes, and an array becomes the address of its first eight.
    """

    def register(emit: Any) -> None:
        @extending.type_callable(function)  # type: ignore[untyped-decorator]
        def typing(context: Any) -> Any:
            def of(*given: Any) -> Any:
                fits = len(given) == len(kinds) and all(map(isinstance, given, kinds))
                return result if fits else None

            return (lambda a: of(a)) if len(kinds) == 1 else (lambda a, b: of(a, b))

        @extending.lower_builtin(function, *kinds)  # type: ignore[untyped-decorator]
        def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(signature.args, values, strict=True)
            value = emit(builder, *(_operand(context, builder, *each) for each in given))
            return context.get_dummy_value() if result is types.none else value

    return register


def _operand(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Float):
        value, spread = context.cast(builder, value, kind, types.float64), _VECTOR(None)
        for lane in range(lanes.WIDTH):
            spread = builder.insert_element(spread, value, ir.IntType(32)(lane))
        return spread
    if kind is _LANES:
        return value
    assert kind.ndim == 1
    assert kind.layout == "C"
    vector = ir.VectorType(context.get_data_type(kind.dtype), lanes.WIDTH)
    array = context.make_array(kind)(context, builder, value)
    return builder.bitcast(array.data, vector.as_pointer())


for _kinds in (_LanesType, _LanesType), (_LanesType, types.Float), (types.Float, _LanesType):
    _define(operator.add, _LANES, *_kinds)(ir.IRBuilder.fadd)
    _define(operator.mul, _LANES, *_kinds)(ir.IRBuilder.fmul)


@_define(lanes.load, _LANES, types.Array)
def _load(builder: Any, address: Any) -> Any:
    value = builder.load(address, align=4)
    return value if value.type == _VECTOR else builder.fpext(value, _VECTOR)


@_define(lanes.store, types.none, types.Array, _LanesType)
def _store(builder: Any, address: Any, value: Any) -> None:
    stored = address.type.pointee
    builder.store(value if stored == _VECTOR else builder.fptrunc(value, stored), address, align=4)


@_define(lanes.at_most, _LANES, _LanesType, types.Float)
def _at_most(builder: Any, value: Any, most: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", most, value), most, value)


@_define(lanes.any_reaches, types.boolean, _LanesType, types.Float)
def _any_reaches(builder: Any, value: Any, level: Any) -> Any:
    bits = builder.bitcast(builder.fcmp_ordered(">=", value, level), ir.IntType(lanes.WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))
