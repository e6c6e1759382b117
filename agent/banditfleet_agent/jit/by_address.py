"""Has compiled code pass a named tuple as one pointer.

Numba would pass each field of each array in it: some 400 arguments for the rules' state, at every
call. Compiling those took most of the time. Such a tuple can be read only by its fields' names.
"""

import hashlib
from importlib import import_module
from typing import Any

import numpy as np
from llvmlite import ir

# These have few annotations.
cgutils: Any = import_module("numba.core.cgutils")
extending: Any = import_module("numba.extending")
numpy_support: Any = import_module("numba.np.numpy_support")
templates: Any = import_module("numba.core.typing.templates")
types: Any = import_module("numba.core.types")


def pass_by_address(*classes: type[tuple[Any, ...]]) -> None:
    """Call it before Numba first sees one of them."""
    for each in classes:
        extending.typeof_impl.register(each)(_type_of)


class _Address(types.Type):  # type: ignore[misc]
    def __init__(self, target: Any) -> None:
        self.target = target
        digest = hashlib.sha256(str(target).encode()).hexdigest()[:16]  # it goes into symbols
        super().__init__(f"{target.instance_class.__name__}_{digest}")


def _type_of(value: tuple[Any, ...], context: Any) -> _Address:
    fields = [_type_of_field(field, context) for field in value]
    return _Address(types.BaseTuple.from_types(fields, type(value)))


def _type_of_field(value: object, context: Any) -> Any:
    """For an array, Numba's own way imports `numpy.ma`, which takes as long as loading the code."""
    if type(value) is not np.ndarray:
        return extending.typeof_impl(value, context)
    element, layout = numpy_support.from_dtype(value.dtype), numpy_support.map_layout(value)
    return types.Array(element, value.ndim, layout, readonly=not value.flags.writeable)


class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = _Address

    def generic_resolve(self, kind: _Address, name: str) -> Any:
        return dict(zip(kind.target.fields, kind.target, strict=True)).get(name)


def _unbox(kind: _Address, value: Any, boxing: Any) -> Any:
    """The tuple lies on the stack of the wrapper that Python calls."""
    native = boxing.unbox(kind.target, value)
    place = cgutils.alloca_once_value(boxing.builder, native.value)

    def cleanup() -> None:
        if native.cleanup:
            native.cleanup()
        if boxing.context.enable_nrt:
            boxing.context.nrt.decref(boxing.builder, kind.target, native.value)

    address = boxing.builder.bitcast(place, cgutils.voidptr_t)
    return extending.NativeValue(address, native.is_error, cleanup)


def _field(context: Any, builder: Any, kind: _Address, address: Any, name: str) -> Any:
    place = kind.target.fields.index(name)
    whole = builder.bitcast(address, context.get_value_type(kind.target).as_pointer())
    value = _load(builder, cgutils.gep_inbounds(builder, whole, 0, place))
    if context.enable_nrt:
        context.nrt.incref(builder, kind.target[place], value)
    return value


def _load(builder: Any, address: Any) -> Any:
    """Number by number, each marked as never changing, so that LLVM may keep it in a register."""
    kind = address.type.pointee
    if not isinstance(kind, ir.Aggregate):
        value = builder.load(address)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value
    value = kind(ir.Undefined)
    for place in range(len(kind)):
        part = _load(builder, cgutils.gep_inbounds(builder, address, 0, place))
        value = builder.insert_value(value, part, place)
    return value


extending.register_model(_Address)(extending.models.OpaqueModel)
extending.unbox(_Address)(_unbox)
extending.lower_getattr_generic(_Address)(_field)
templates.infer_getattr(_Fields)
