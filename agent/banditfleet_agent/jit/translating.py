"""Makes the copy of a user's function that Numba compiles, with a check on each operation.

`run` calls the function as the user wrote it. The copy has the same file name and line numbers, and
differs in these ways:

- Operators, `math` and a few built-in functions are replaced by their versions in `checked.py`.
- Assignments to items and attributes are checked too.
- A variable that may be read before it is set starts as None. Numba would read some number.
- `except` clauses are dropped, so that none of them can catch a check's exception.
"""

import ast
import builtins
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import lru_cache
from itertools import count
from types import FunctionType
from typing import Any

from banditfleet_agent.jit import checked

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.Invert: "invert",
}


def translate(function: FunctionType, *, has_numpy_integers: bool) -> FunctionType:
    """The checked copy. Its globals are a copy too, and also hold what `function` closes over.

    Raises `OSError` if the source cannot be found. NumPy's integers, which a rule is handed, refuse
    the negative powers that Python's allow.
    """
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    names = function.__globals__ | dict(zip(function.__code__.co_freevars, cells, strict=True))
    definition = _definition(function)
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    definition.args.kw_defaults = [None] * len(definition.args.kw_defaults)
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    module = ast.Module([_Translator(names, has_numpy_integers).visit(definition)], [])
    defined: dict[str, FunctionType] = {}
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    exec(code, names, defined)
    copy = defined[definition.name]
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def _definition(function: FunctionType) -> ast.FunctionDef:
    """From the module's loader, since a user's file may have been edited since it was read."""
    code, module = function.__code__, function.__globals__
    loader = module.get("__loader__")
    source = loader.get_source(module["__name__"]) if loader else None
    wanted = code.co_name, code.co_firstlineno
    found: list[ast.FunctionDef] = []
    for node in _nodes(source or ""):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if (node.name, first_line) == wanted:
                found.append(node)
        elif isinstance(node, ast.Lambda) and wanted == ("<lambda>", node.lineno):
            body = ast.copy_location(ast.Return(node.body), node)
            found.append(ast.copy_location(ast.FunctionDef("_", node.args, [body], []), node))
    if len(found) != 1:
        raise OSError(f"the source of {function.__name__} cannot be found; define it with def")
    return deepcopy(found[0])


@lru_cache(64)
def _nodes(source: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))


class _Translator(ast.NodeTransformer):
    def __init__(self, names: dict[str, Any], has_numpy_integers: bool) -> None:
        self._names, self._has_numpy_integers = names, has_numpy_integers
        self._numbers = count()
        self._variables: set[str] = set()  # of the function that is being visited
        self._surely_set: set[str] = set()  # those that have a value at this point
        self._read_unset: set[str] = set()  # those that are read where they may have none

    def visit(self, node: ast.AST) -> Any:
        """Whatever replaces a node is at its line."""
        result = super().visit(node)
        for each in result if isinstance(result, list) else [result]:
            ast.copy_location(each, node)
        return result

    # Operators and calls

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if constant := _evaluated(node):
            return constant
        if type(node.op) not in _OPERATORS:
            return ast.BinOp(self.visit(node.left), node.op, self.visit(node.right))
        function = _checked_operator(node.op)
        match node:
            case ast.BinOp(_, ast.Pow(), ast.UnaryOp(ast.USub())) if not self._has_numpy_integers:
                function = checked.negative_power
        return self._call(function, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if constant := _evaluated(node):
            return constant
        if type(node.op) not in _OPERATORS:
            return ast.UnaryOp(node.op, self.visit(node.operand))
        return self._call(_checked_operator(node.op), self.visit(node.operand))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A built-in function is replaced only where it is called, since `int` is a type too."""
        self.generic_visit(node)
        match node.func:
            case ast.Name(name) if name not in self._names and name not in self._variables:
                if function := checked.VERSIONS.get(vars(builtins).get(name)):
                    node.func = self._global(function)
        return node

    def visit_Try(self, node: ast.Try) -> list[ast.stmt]:
        return self._block([*node.body, *node.orelse, *node.finalbody])

    # Assignments

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        return self._assign(node.targets, self.visit(node.value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        return self._assign([node.target], self.visit(node.value)) if node.value else [ast.Pass()]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        """`a[i] += b` becomes `x = a; y = i; x[y] = iadd(x[y], b)`, so that i is evaluated once."""
        target, steps = node.target, list[ast.stmt]()
        if isinstance(target, ast.Subscript):
            container = self._keep(self.visit(target.value), steps)
            target = ast.Subscript(container, self._keep(self._index(target), steps), ast.Store())
        before = deepcopy(target)
        before.ctx = ast.Load()
        operands = self.visit(before), self.visit(node.value)
        if type(node.op) in _OPERATORS:
            after = self._call(_checked_operator(node.op, in_place=True), *operands)
        else:
            after = ast.BinOp(operands[0], node.op, operands[1])
        return steps + self._assign([target], after)

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        """The statements that assign a translated value to each of the targets."""
        steps: list[ast.stmt] = []
        value = self._keep(value, steps)
        for target in targets:
            match target:
                case ast.Tuple(parts) | ast.List(parts):
                    names = [self._new_name() for _ in parts]
                    unpacked = ast.Tuple([ast.Name(n, ast.Store()) for n in names], ast.Store())
                    steps.append(ast.Assign([unpacked], value))
                    for part, name in zip(parts, names, strict=True):
                        steps += self._assign([part], ast.Name(name, ast.Load()))
                case ast.Subscript(container):
                    place = self.visit(container), self._index(target)
                    steps.append(ast.Expr(self._call(checked.store, *place, value)))
                case ast.Attribute(owner, name):
                    place = self.visit(owner), ast.Constant(name)
                    steps.append(ast.Expr(self._call(checked.store_attribute, *place, value)))
                case _:
                    steps.append(ast.Assign([target], value))
                    self._surely_set |= _stored_in(target)
        return steps

    def _index(self, node: ast.Subscript) -> ast.expr:
        """What is between the brackets, as an expression that can be passed to a function."""

        def spelled_out(index: ast.expr) -> ast.expr:
            match index:
                case ast.Tuple(parts):
                    return ast.Tuple(list(map(spelled_out, parts)), ast.Load())
                case ast.Slice(lower, upper, step):
                    bounds = [lower or ast.Constant(None), upper or ast.Constant(None)]
                    return self._call(slice, *bounds, *filter(None, [step]))
            return index

        return spelled_out(self.visit(node.slice))

    # Variables that may be unset. One is surely set for the rest of the block that assigns it.

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer = self._variables, self._surely_set, self._read_unset
        arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        declared = (each for each in ast.walk(node) if isinstance(each, ast.Global | ast.Nonlocal))
        not_own = {name for each in declared for name in each.names}
        self._variables = (_stored_in(node) | arguments) - not_own
        self._surely_set, self._read_unset = arguments, set()
        node.body = self._block(node.body)
        for name in sorted(self._read_unset):
            node.body.insert(0, ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)))
        self._variables, self._surely_set, self._read_unset = outer
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self._variables - self._surely_set:
            self._read_unset.add(node.id)
            return self._call(checked.assigned, node)
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        node.test = self.visit(node.test)
        with self._scope():
            node.body = self._block(node.body)
        with self._scope():
            node.orelse = self._block(node.orelse)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        return self.visit_If(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        node.iter, name = self.visit(node.iter), self._new_name()
        with self._scope():
            first = self._assign([node.target], ast.Name(name, ast.Load()))
            node.target, node.body = ast.Name(name, ast.Store()), first + self._block(node.body)
        with self._scope():
            node.orelse = self._block(node.orelse)
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.DictComp) -> ast.AST:
        with self._scope():
            self._surely_set.update(*(_stored_in(each.target) for each in node.generators))
            return self.generic_visit(node)

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        return self.visit_ListComp(node)

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        with self._scope():
            self._surely_set |= {each.arg for each in node.args.args}
            return self.generic_visit(node)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """What is set within is not surely set afterwards."""
        before = set(self._surely_set)
        yield
        self._surely_set = before

    # Building nodes

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, statements)
        return [each for new in visited for each in (new if isinstance(new, list) else [new])]

    def _call(self, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        return ast.Call(self._global(function), list(arguments), [])

    def _global(self, value: object) -> ast.expr:
        self._names[name := self._new_name()] = value
        return ast.Name(name, ast.Load())

    def _keep(self, value: ast.expr, steps: list[ast.stmt]) -> ast.expr:
        """Add a step that puts the value in a new variable, and return that variable."""
        steps.append(ast.Assign([ast.Name(name := self._new_name(), ast.Store())], value))
        return ast.Name(name, ast.Load())

    def _new_name(self) -> str:
        return f"_translated_{next(self._numbers)}"


def _checked_operator(node: ast.AST, *, in_place: bool = False) -> Any:
    name = ("i" if in_place else "") + _OPERATORS[type(node)]
    return checked.VERSIONS[getattr(operator, f"__{name}__")]


def _stored_in(node: ast.AST) -> set[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _evaluated(node: ast.expr) -> ast.Constant | None:
    """The value of an expression of literals, such as `-1`, if compiled code can hold it."""
    literal = ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop
    if all(isinstance(each, literal) for each in ast.walk(node)):
        with suppress(ArithmeticError, TypeError, ValueError):
            value = eval(compile(ast.Expression(node), "", "eval"))
            if isinstance(value, float) or (isinstance(value, int) and -(2**63) < value < 2**64):
                return ast.Constant(value)
    return None
