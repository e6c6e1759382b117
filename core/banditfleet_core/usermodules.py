"""The user's modules beside a scenario: read once, and then imported from memory.

They travel with the plan, so an edit never reaches a run or a sweep that has begun. Python's own
import system never sees them, so no machine and no scenario gets another's.

`read` and `outline` run nothing. The `load` methods do, so no reader of a record may call them.
"""

import ast
import builtins
import importlib
import site
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from threading import RLock
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast

from banditfleet_core.errors import InputError
from banditfleet_core.sharedstate import contents
from banditfleet_core.usercode import describe

T = TypeVar("T")

_lock = RLock()  # a sweep's threads each load what they play
_made: dict[tuple[object, ...], Any] = {}


@dataclass
class UserModules:
    """The files that a scenario names, and its *neighbours*: those beside it that they import."""

    folder: Path = Path()
    sources: dict[str, bytes] = field(default_factory=dict, repr=False)  # by path in `folder`
    neighbours: dict[str, str] = field(default_factory=dict)  # by name. A bare folder's path is "".
    _loaded: dict[tuple[object, ...], Any] = field(default_factory=dict, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {}}

    def read(self, name: str) -> None:
        """Take in a `file.py` or a `module:Class`, with its neighbours, or raise `ValueError`."""
        module, is_class, _ = name.partition(":")
        if not is_class:
            self._read_file(name, "")
        elif "." not in module and (self.folder / f"{module}.py").is_file():
            self._read_file(f"{module}.py", "")
        else:
            self._read_neighbour(module)

    def outline(self, name: str) -> dict[str, Any]:
        """`read`, and the names that a file defines, each with its value if that is a literal."""
        self.read(name)
        try:
            return {} if ":" in name else _outline(self.sources[name])
        except SyntaxError as error:
            raise ValueError(f"{name}, line {error.lineno}: {error.msg}") from None

    def mention(self, attribute: str) -> bool:
        """Whether any of the files reads an attribute of that name."""
        return any(attribute in _attributes(source) for source in self.sources.values())

    def load_file(self, name: str, make: Callable[[str, ModuleType], T]) -> T:
        """`make(name, module)`. Plans with the same code and constants share it, compiled once."""
        with _lock:
            if (name, make) not in self._loaded:
                copy = _Copy(self, compiled=True)
                with _importing(name, self.folder):
                    module = copy.execute(name)
                same = name, make, self.folder, *copy.fingerprint()
                if same not in _made:
                    _made[same] = make(name, module)
                self._loaded[name, make] = _made[same]
            return cast(T, self._loaded[name, make])

    def load_class(self, name: str) -> type[Any]:
        """The class called `module:Class`. Unless it is installed, each call gives a fresh copy."""
        module_name, _, class_name = name.partition(":")
        with _lock, _importing(name, self.folder):
            if module_name in self.neighbours:
                module = _Copy(self).neighbour(module_name)
            elif f"{module_name}.py" in self.sources:
                module = _Copy(self).execute(f"{module_name}.py")
            else:
                module = importlib.import_module(module_name)
        if isinstance(found := getattr(module, class_name, None), type):
            return found
        if module_name == "__main__":
            raise InputError(
                f"{name}: this process has no such class. A script's or a notebook's class works "
                "only with simulate; for run, put it in a file beside the scenario"
            )
        defined = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise InputError(
            f"{name}: {module_name} has no class {class_name}; "
            f"it defines {', '.join(defined) or 'none'}"
        )

    def _read_file(self, path: str, package: str) -> None:
        if path not in self.sources:
            try:
                self.sources[path] = (self.folder / path).read_bytes()
            except OSError as error:
                raise ValueError(f"cannot read {path} in {self.folder}: {error.strerror}") from None
            for name in _imports(self.sources[path], package):
                self._read_neighbour(name)

    def _read_neighbour(self, name: str) -> None:
        parent, place = name.rpartition(".")[0], name.replace(".", "/")
        if parent:
            self._read_neighbour(parent)
        if name in self.neighbours or (parent and parent not in self.neighbours):
            return
        paths = f"{place}/__init__.py", f"{place}.py"
        path = next((each for each in paths if (self.folder / each).is_file()), "")
        if not (path or (self.folder / place).is_dir()):
            return
        if parent or not _is_installed(name, package=path != paths[1]):
            self.neighbours[name] = path
            if path:
                self._read_file(path, _package(name, path))


class _Copy:
    """One import of the user's modules. They import each other through its own `__import__`."""

    def __init__(self, modules: UserModules, *, compiled: bool = False) -> None:
        self._modules, self._compiled = modules, compiled
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._imported: dict[str, ModuleType] = {}
        self._executed: dict[str, ModuleType] = {}

    def execute(self, path: str, name: str = "") -> ModuleType:
        """Run a file, as the neighbour `name` if that is given."""
        # Under a name that Python can import, Numba would import a second copy and keep it.
        module = ModuleType(f"{name or Path(path).stem}_of_the_user")
        module.__file__ = str(file := self._modules.folder / path)
        vars(module).update(__package__=_package(name, path), __builtins__=self._builtins)
        if name:
            self._imported[name] = module
        if path:
            self._executed[path] = module
            sys.modules[module.__name__] = module  # a dataclass looks for its module there
            try:
                exec(_compile(self._modules.sources[path], file, self._compiled), vars(module))
            finally:
                sys.modules.pop(module.__name__, None)
        return module

    def neighbour(self, name: str) -> ModuleType:
        with _lock:
            parent, _, child = name.rpartition(".")
            package = self.neighbour(parent) if parent else None
            if name not in self._modules.neighbours:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            if name not in self._imported:
                module = self.execute(self._modules.neighbours[name], name)
                if package:
                    setattr(package, child, module)
            return self._imported[name]

    def fingerprint(self) -> Iterator[object]:
        """Each file's text, and its constants, which it may have read from other files."""
        for path, module in self._executed.items():
            yield path, self._modules.sources[path]
            yield from (contents(value) for key, value in vars(module).items() if key[:2] != "__")

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,  # noqa: A002 (as `__import__` names them)
        locals: Mapping[str, Any] | None = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        name = resolve_name("." * level + name, (globals or {}).get("__package__"))
        if (top := name.partition(".")[0]) not in self._modules.neighbours:
            return builtins.__import__(name, globals, locals, fromlist or ())
        module = self.neighbour(name)
        for child in fromlist or ():
            if not hasattr(module, child) and f"{name}.{child}" in self._modules.neighbours:
                setattr(module, child, self.neighbour(f"{name}.{child}"))
        return module if fromlist else self._imported[top]


def _package(name: str, path: str) -> str:
    return name if Path(path).name in ("", "__init__.py") else name.rpartition(".")[0]


def _is_installed(name: str, *, package: bool) -> bool:
    """A neighbour shadows nothing installed. That is any package that Python finds by itself."""
    if name in (*sys.stdlib_module_names, "__main__") or name.startswith("banditfleet"):
        return True
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    found = find_spec(name) if package else PathFinder.find_spec(name, libraries)
    return bool(found and found.origin)


@contextmanager
def _importing(name: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        module = name.partition(":")[0]
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if ":" in name and f"{module}.".startswith(f"{missing}."):
            fix = f"put {module.replace('.', '/')}.py in {folder}, or install its package"
            if module.endswith(".py"):
                fix = f"write {name.replace('.py:', ':')}"
            raise InputError(f"{name}: there is no module {module}; {fix}") from None
        raise InputError(f"{name} could not be imported: {describe(error)}") from error


@lru_cache(256)
def _compile(source: bytes, file: Path, compiled: bool) -> CodeType:
    tree = ast.parse(source, file)
    for node in ast.walk(tree) if compiled else ():
        match node:  # to Numba, 2 ** -1 is 0. To Python, it is the same as 2 ** -1.0.
            case ast.BinOp(_, ast.Pow(), ast.UnaryOp(ast.USub(), ast.Constant(int(n)) as power)):
                power.value = float(n)
    return compile(tree, file, "exec")


def _nodes(source: bytes) -> list[ast.AST]:
    """None of a file that cannot be parsed. Importing it says why."""
    with suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(source)))
    return []


@lru_cache(256)
def _attributes(source: bytes) -> frozenset[str]:
    return frozenset(node.attr for node in _nodes(source) if isinstance(node, ast.Attribute))


@lru_cache(256)
def _imports(source: bytes, package: str) -> list[str]:
    """Every name in an import statement that may be a module's."""
    names = []
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{each.name}" for each in node.names]
    return names


@lru_cache(256)
def _outline(source: bytes) -> dict[str, Any]:
    names: dict[str, Any] = {}
    nodes: list[ast.AST] = [ast.parse(source)]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = ...
        elif isinstance(node, ast.alias):
            names[node.asname or node.name] = ...
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.setdefault(node.id, ...)
        else:
            nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            with suppress(ValueError, TypeError):
                names[node.targets[0].id] = ast.literal_eval(node.value)
    return names
