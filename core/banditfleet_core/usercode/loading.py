"""The user's modules beside a scenario: read once, and then imported from memory.

They travel with the plan, so an edit never reaches a run or a sweep that has begun. They import
each other past `sys.modules`, so no machine and no scenario gets another's. The latest copy is left
there all the same, for pickle, `typing` and Numba's cache, which look modules up by name.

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
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from pathlib import Path
from threading import RLock
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast

from banditfleet_core.errors import InputError
from banditfleet_core.usercode.calling import describe
from banditfleet_core.usercode.repeatability import BESIDE, contents

T = TypeVar("T")

_lock = RLock()  # a sweep's threads each load what they play
_made: dict[tuple[object, ...], Any] = {}
_left: dict[str, tuple[Path, ModuleType]] = {}  # in `sys.modules`, each with its scenario's folder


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
        self._read_neighbour(module := _module_of(name))
        path = f"{module}.py" if ":" in name else name
        if ":" not in name or (self.folder / path).is_file():  # even if it is called random.py
            self._read_file(path, "")

    @property
    def names(self) -> set[str]:
        """What the modules are called once they are imported."""
        return {*self.neighbours, *map(_private_name, self.sources)}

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
                    module = copy.module(name, _module_of(name))
                same = name, make, self.folder, *copy.fingerprint()
                if same not in _made:
                    _made[same] = make(name, module)
                self._loaded[name, make] = _made[same]
            return cast(T, self._loaded[name, make])

    def load_class(self, name: str) -> type[Any]:
        """The class called `module:Class`. Unless it is installed, each call gives a fresh copy."""
        module_name, _, class_name = name.partition(":")
        with _lock, _importing(name, self.folder):
            if module_name in self.neighbours or f"{module_name}.py" in self.sources:
                module = _Copy(self).module(f"{module_name}.py", module_name)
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
        if not name or name in self.neighbours or (parent and parent not in self.neighbours):
            return
        if name.endswith(".*"):
            with suppress(SyntaxError, TypeError):
                source = self.sources.get(self.neighbours[parent], b"")
                for each in _outline(source).get("__all__", ()):
                    self._read_neighbour(f"{parent}.{each}")
        paths = f"{place}/__init__.py", f"{place}.py"
        path = next((each for each in paths if (self.folder / each).is_file()), "")
        if not (path or (self.folder / place).is_dir()):
            return
        if parent or not _is_installed(name, is_bare=not path):
            self.neighbours[name] = path
            if path:
                self._read_file(path, name if path == paths[0] else parent)


class _Copy:
    """One import of the user's modules. They import each other through its own `__import__`."""

    def __init__(self, modules: UserModules, *, compiled: bool = False) -> None:
        self._modules, self._compiled = modules, compiled
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._imported: dict[str, ModuleType] = {}
        self._paths: list[str] = []
        for name, (folder, module) in list(_left.items()):
            if folder != modules.folder and sys.modules.get(name) is module:
                del sys.modules[name], _left[name]

    def module(self, path: str, name: str) -> ModuleType:
        """The one that a scenario names."""
        found = self._modules.neighbours.get(name)
        if found == path or (found is not None and path not in self._modules.sources):
            return self._neighbour(name)
        return self._execute(_private_name(path), path)

    def fingerprint(self) -> Iterator[object]:
        """Each file's text, and its constants, which it may have read from other files."""
        yield from sorted((path, self._modules.sources[path]) for path in self._paths)
        for module in self._imported.values():
            yield from (contents(value) for key, value in vars(module).items() if key[:2] != "__")

    def _neighbour(self, name: str) -> ModuleType:
        with _lock:
            parent, _, child = name.rpartition(".")
            package = self._neighbour(parent) if parent else None
            if name not in self._imported:
                if name in self._modules.neighbours:
                    module = self._execute(name, self._modules.neighbours[name])
                else:  # an extension module, if anything
                    module = self._imported[name] = importlib.import_module(name)
                if package:
                    setattr(package, child, module)
            return self._imported[name]

    def _execute(self, name: str, path: str) -> ModuleType:
        folder, before = self._modules.folder, sys.modules.get(name)
        bare = ModuleSpec(name, None)
        bare.submodule_search_locations = [str(folder.joinpath(*name.split(".")))]
        module = module_from_spec((path and spec_from_file_location(name, folder / path)) or bare)
        vars(module).update({"__builtins__": self._builtins, BESIDE: True})
        self._imported[name] = sys.modules[name] = module
        try:
            if path:
                self._paths.append(path)
                source = self._modules.sources[path]
                exec(_compile(source, folder / path, self._compiled), vars(module))
        except BaseException:
            del self._imported[name], sys.modules[name]
            raise
        finally:
            if before and BESIDE not in vars(before):  # the caller's own import stays
                sys.modules[name] = before
        _left[name] = folder, module
        return module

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
        module, children = self._neighbour(name), list(fromlist or ())
        if "*" in children:
            children = list(getattr(module, "__all__", ()))
        for child in children if hasattr(module, "__path__") else ():
            if not hasattr(module, child):  # in a cycle, it is set before it has run to its end
                setattr(module, child, self._neighbour(f"{name}.{child}"))
        return module if fromlist else self._imported[top]


def _module_of(name: str) -> str:
    """Of `module:Class` or `file.py`. A file in a folder is imported on its own, as a script is."""
    if ":" in name:
        return name.partition(":")[0]
    return "" if "/" in name else name.removesuffix(".py")


def _private_name(path: str) -> str:
    return f"{Path(path).stem}_of_the_user"


def _is_installed(name: str, *, is_bare: bool) -> bool:
    """A neighbour shadows no library. A bare folder yields to any module that Python can find."""
    if name in (*sys.stdlib_module_names, "__main__") or name.startswith("banditfleet"):
        return True
    found = (finder.find_spec(name, None) for finder in sys.meta_path if is_bare)
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    return bool(PathFinder.find_spec(name, libraries) or any(s and s.origin for s in found))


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
