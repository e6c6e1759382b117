"""All that reaches below Numba's public interface: its private names, and hand-written LLVM.

Each part says what it buys. docs/internals/compiling.md says how that was measured. Check this file
first when a new release of Numba breaks something.
"""

import hashlib
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from llvmlite import ir

from banditfleet_agent.jit import lanes

cgutils: Any = import_module("numba.core.cgutils")  # these have few annotations
codegen: Any = import_module("numba.core.codegen")
compiler: Any = import_module("numba.core.compiler")
compiler_lock: Any = import_module("numba.core.compiler_lock")
extending: Any = import_module("numba.extending")
machinery: Any = import_module("numba.core.compiler_machinery")
templates: Any = import_module("numba.core.typing.templates")
typed_passes: Any = import_module("numba.core.typed_passes")
types: Any = import_module("numba.core.types")


# 1. No reference counting. With it, the simulator is ten times slower, since each call counts
# references to the dozens of arrays in the rules' state.

NO_REFERENCE_COUNTING = {"_nrt": False}


# 2. Loading from the cache without the compiler. Numba's own way first imports its compiler and
# SciPy, which takes 0.3 s and 50 MB more. That makes resuming a run 1.4 times slower.


@compiler_lock.global_compiler_lock  # type: ignore[untyped-decorator]
def load_from_cache(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Whether the code for this signature was in the cache, and is now loaded."""
    if not NO_REFERENCE_COUNTING.items() <= dispatcher.targetoptions.items():
        dispatcher.targetctx.refresh()  # which starts the allocator that such code needs
    if dispatcher.stats.cache_path:
        with suppress(OSError):
            if result := dispatcher._cache._load_overload(signature, dispatcher.targetctx):
                dispatcher.add_overload(result)
    return signature in dispatcher.signatures


# 3. Calling users' compiled code by its address. An edited file is then compiled by itself, in a
# second or less. Compiling it together with the simulator would take 10 s. The simulator
# calls the checks in the same way, so that it shares their machine code with the agent.


@compiler_lock.global_compiler_lock  # type: ignore[untyped-decorator]
def address_of(dispatcher: Any, signature: tuple[Any, ...]) -> int:
    """Of the machine code for this signature. It is valid for as long as `dispatcher` lives."""
    result = dispatcher.overloads[signature]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def _read_address(typing: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], ir.IntType(64).as_pointer()))

    return types.int64(types.int64), generate


read_address = extending.intrinsic(_read_address)
"""In compiled code, `read_address(place)` is the address that is stored at that place in memory."""


@cache
def caller_by_address(returns: Any, *, by_value: bool) -> Any:
    """`call(address, arguments)`, for a function that returns that type. Exceptions pass through.

    The function may see the arguments as other types, if those are laid out alike in memory.
    With `by_value` it gets the named tuple that a reference stands for, as users' code expects.
    """

    def call(typing: Any, address: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convention, kinds = context.call_conv, list(signature.args[1])
            given = cgutils.unpack_tuple(builder, values[1], len(kinds))
            for place, kind in enumerate(kinds):
                if by_value and isinstance(kind, _Reference):
                    kinds[place], given[place] = kind.referent, builder.load(given[place])
            pointer = convention.get_function_type(returns, kinds).as_pointer()
            function = builder.inttoptr(values[0], pointer)
            status, result = convention.call_function(builder, function, returns, kinds, given)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return result

        return returns(types.int64, arguments), generate

    return extending.intrinsic(call)


# 4. Calling Python from compiled code, for users' classes. A call takes 0.12 µs. Through Numba's
# `objmode` it takes 0.85 µs, which makes each pull of a class that does nothing 1.5 times slower.


def _call_python(typing: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python, kinds = context.get_python_api(builder), tuple(signature.args[1])
        lock = python.gil_ensure()
        given = cgutils.unpack_tuple(builder, values[1], len(kinds))
        boxed = [python.from_native_value(*each) for each in zip(kinds, given, strict=True)]
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), boxed)
        for each in boxed:
            python.decref(each)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            python.gil_release(lock)
            context.call_conv.return_exc(builder)
        number = python.long_as_longlong(result)
        python.decref(result)
        python.gil_release(lock)
        return number

    return types.int64(types.int64, arguments), generate


call_python = extending.intrinsic(_call_python)
"""`call_back` in compiled code."""


# 5. The functions of `lanes.py` as vector instructions, which Numba does not generate for such
# code. With tuples of eight floats instead, a fleet of 1,000 is simulated 1.3 times slower.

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


# 6. Named tuples by reference. Numba passes one by value, which for the rules' state is over 400
# arguments to each function. Such code is slow to compile, and runs fast only if all is inlined.


class _Reference(types.Type):  # type: ignore[misc]
    """A pointer to a named tuple. Its fields can be read by name, and that is all."""

    def __init__(self, referent: Any) -> None:
        self.referent = referent
        # The name is the type's key in the cache, so it says all that the layout depends on.
        fields = zip(referent.fields, map(by_reference, referent), strict=True)
        listed = ", ".join(f"{name}: {kind}" for name, kind in fields)
        super().__init__(f"{referent.instance_class.__name__}*({listed})")

    @property
    def mangling_args(self) -> tuple[str, tuple[str]]:
        """For symbols' names, which would otherwise spell out the type of each field."""
        return "Reference", (hashlib.sha256(self.name.encode()).hexdigest()[:16],)


@cache
def by_reference(kind: Any) -> Any:
    """The type by which to pass a value of this type. Only code without reference counting may."""
    return _Reference(kind) if isinstance(kind, types.BaseNamedTuple) else kind


@extending.register_model(_Reference)
class _ReferenceModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, manager.lookup(kind.referent).get_value_type().as_pointer())


@extending.infer_getattr
class _FieldTypes(templates.AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, kind: Any, name: str) -> Any:
        return by_reference(dict(zip(kind.referent.fields, kind.referent, strict=True)).get(name))


def _read_field(context: Any, builder: Any, kind: Any, pointer: Any, name: str) -> Any:
    number = kind.referent.fields.index(name)
    place = cgutils.gep_inbounds(builder, pointer, 0, number)
    if isinstance(kind.referent[number], types.BaseNamedTuple):
        return place
    field = builder.load(place)
    # A tuple never changes, so LLVM may keep a field in a register across writes to arrays.
    field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return field


def _unbox_reference(kind: Any, value: Any, unboxing: Any) -> Any:
    """Lay the tuple out on the stack of the call from Python."""
    native, builder = unboxing.unbox(kind.referent, value), unboxing.builder
    filled = cgutils.alloca_once_value(builder, native.value)
    # No instruction, but LLVM cannot see through it, and so moves no read ahead of the filling.
    same = ir.FunctionType(filled.type, [filled.type])
    pointer = builder.asm(same, "", "=r,0,~{memory}", [filled], side_effect=True)
    return extending.NativeValue(pointer, is_error=native.is_error, cleanup=native.cleanup)


extending.lower_getattr_generic(_Reference)(_read_field)
extending.unbox(_Reference)(_unbox_reference)


# 7. Optimizing only once. Numba optimizes each function together with all that it calls, and makes
# machine code of that, so a function eight calls deep is compiled eight times.


class _UnoptimizedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only there to be linked into its caller's."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None: ...

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _SealedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Keeps its callees to itself. Another process may have cached others under the same names."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr" and function.name.startswith("_ZN"):
                function.linkage = "internal"
        super()._optimize_final_module()


@machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerForLinking(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "banditfleet_lower_for_linking"

    def run_pass(self, state: Any) -> bool:
        state.library = _UnoptimizedLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        super().run_pass(state)
        # Callers find a function by its entry point, which must be a built-in method of its own.
        # There is no machine code to enter, so any such method will do.
        state.cr = state.cr._replace(cfunc=[None].clear)
        state.targetctx.insert_user_function(state.cr.cfunc, state.cr.fndesc, [state.library])
        return True


class CalleeCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """The `pipeline_class` for a function that only compiled code calls."""

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_LowerForLinking if each is typed_passes.NativeLowering else each, description)
            for each, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    """The `pipeline_class` for a function that Python calls."""

    def define_pipelines(self) -> Any:
        self.state.library = _SealedLibrary(self.state.targetctx.codegen(), "kernel")
        self.state.library.enable_object_caching()
        return super().define_pipelines()
