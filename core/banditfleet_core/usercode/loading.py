"""Importing the user's modules that lie beside a scenario.

Their sources are read once, with the scenario, and travel with its plan. `importlib` then imports
them from that frozen copy, so an edit never reaches a run or a sweep that has begun. The copy is in
memory: there is no folder to clean up after `kill -9`, and `__file__` is the real file's path, so a
module finds the data beside it.

`read` and `outline` run none of the user's code. The `load` methods do, so code that only reads a
record must not call them.
"""

import ast
import hashlib
import importlib
import io
import pickle
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from pathlib import Path
from threading import RLock
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self, TypeVar, cast
from uuid import uuid4

from banditfleet_core.errors import InputError
from banditfleet_core.usercode.calling import describe

T = TypeVar("T")

_lock = RLock()  # `sys.modules` holds one scenario's modules at a time
_made: dict[tuple[object, ...], Any] = {}  # what `load_file` has made, by code and constants


@dataclass
class UserModules:
    """The files that a scenario names, and those beside it that they import."""

    folder: Path = Path()
    sources: dict[str, bytes] = field(default_factory=dict, repr=False)  # by path in `folder`
    paths: dict[str, str] = field(default_factory=dict)  # by module name
    # Class objects that the caller gave, by name. They exist only in this process.
    held: dict[str, type] = field(default_factory=dict, compare=False, repr=False)
    # The same in every plan and every process that goes back to one reading of the scenario.
    identity: str = field(default_factory=lambda: uuid4().hex, compare=False, repr=False)
    _earlier: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    _files: dict[tuple[object, ...], Any] = field(default_factory=dict, compare=False, repr=False)
    _in_use: dict[str, list[ModuleType]] = field(default_factory=dict, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": {}, "_files": {}, "_in_use": {}}

    def for_changed_scenario(self) -> Self:
        """An empty set of modules, whose `read` takes a file from here if it has been read."""
        earlier = self._earlier | self.sources
        return type(self)(self.folder, held=self.held, identity=self.identity, _earlier=earlier)

    def read(self, name: str) -> None:
        """Read a `file.py` or a `module:Class`, and what it imports. Raises `ValueError`."""
        module, path = _split(name)
        self._read_module(module)
        if ":" not in name or (self.folder / path).is_file():
            self._read_file(path, package="")
            if self.paths.get(module) != path:  # it is in a folder, or has a library's name
                self.paths[_spare_name(path)] = path

    def outline(self, name: str) -> dict[str, Any]:
        """`read` it, and give the names that a file defines, with the values that are literals."""
        self.read(name)
        try:
            return {} if ":" in name else _outline(self.sources[name])
        except SyntaxError as error:
            raise ValueError(f"{name}, line {error.lineno}: {error.msg}") from None

    def load_file(self, name: str, make: Callable[[str, ModuleType], T]) -> T:
        """`make(name, module)` for a `file.py`.

        Plans with the same code and the same constants share the result, so it is compiled once.
        The constants count because a module may have read them from a data file.
        """
        with self.importable():
            if (name, make) not in self._files:
                imported = self.import_afresh(name)
                same = name, make, *map(_code_and_constants, imported)
                if same not in _made:
                    _made[same] = make(name, imported[0]), imported
                self._files[name, make], self._in_use[name] = _made[same]
            return cast(T, self._files[name, make])

    def load_class(self, name: str) -> type[Any]:
        """The class called `module:Class`. Unless it is installed, each call gives a fresh copy."""
        imported = self.import_afresh(name)
        module, (module_name, _, class_name) = imported[0], name.partition(":")
        if isinstance(found := self.held.get(name, getattr(module, class_name, None)), type):
            homes = (sys.modules.get(each.__module__) for each in found.__mro__[:-1])
            self._in_use[name] = list(dict.fromkeys([*imported, *filter(None, homes)]))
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

    def in_use(self, name: str) -> list[ModuleType]:
        """The modules that hold the code of what was last loaded under that name."""
        return self._in_use[name]

    def import_afresh(self, name: str) -> list[ModuleType]:
        """The module of a `file.py` or a `module:Class`, and then those beside it that it imported.

        They are all new copies. An installed module is imported as usual, and so only once.
        """
        module_name, path = _split(name)
        if name in self.held:
            return [sys.modules.get(self.held[name].__module__) or sys.modules[module_name]]
        if _spare_name(path) in self.paths:
            module_name = _spare_name(path)
        with self.importable(), _explaining_errors(name, self.folder):
            if module_name in self.paths:
                _finder.forget()
            module = importlib.import_module(module_name)
            others = map(sys.modules.get, self.paths)
            return [module, *(each for each in others if each and each is not module)]

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Within it, an `import` finds these modules, and no others of the same names.

        They stay importable afterwards, for an import inside one of their functions, until another
        scenario's take their place. Modules that the caller had imported itself are put back.
        """
        if not self.paths:
            with _lock:  # only briefly: a notebook's class that hangs must not block the next sweep
                _finder.serve(self)
            yield
            return
        with _lock:
            _finder.serve(self)
            clashing = [n for n in self.paths if n in sys.modules and not _is_frozen_copy(n)]
            callers = _take_imported([name for name in clashing if "." not in name])
            try:
                yield
            finally:
                if callers:
                    _finder.forget()
                    sys.modules.update(callers)

    def _read_file(self, path: str, package: str) -> None:
        if path not in self.sources:
            try:
                known = path in self._earlier
                source = self._earlier[path] if known else (self.folder / path).read_bytes()
            except OSError as error:
                raise ValueError(f"cannot read {path} in {self.folder}: {error.strerror}") from None
            self.sources[path] = source
            for name in _imported_names(source, package):
                self._read_module(name)

    def _read_module(self, name: str) -> None:
        """Read it and its parent packages, if they lie beside the scenario."""
        parent, place = name.rpartition(".")[0], name.replace(".", "/")
        if parent:
            self._read_module(parent)
        if not name or name in self.paths or (parent and parent not in self.paths):
            return
        if name.endswith(".*"):
            with suppress(SyntaxError, TypeError):
                source = self.sources.get(self.paths[parent], b"")
                for each in _outline(source).get("__all__", ()):
                    self._read_module(f"{parent}.{each}")
        as_package, as_file = f"{place}/__init__.py", f"{place}.py"
        path = next((each for each in (as_package, as_file) if (self.folder / each).is_file()), "")
        if not (path or (self.folder / place).is_dir()):
            return
        if parent or not _is_installed(name, is_bare_folder=not path):
            self.paths[name] = path or as_package  # a bare folder acts as if that file were empty
            if path:
                self._read_file(path, package=name if path == as_package else parent)


class _Finder:
    """First on `sys.meta_path`, where it answers for the modules of one scenario at a time."""

    def __init__(self) -> None:
        self._modules = UserModules()

    def serve(self, modules: UserModules) -> None:
        if modules is not self._modules:
            self.forget()
            self._modules = modules
        if modules.paths and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def forget(self) -> None:
        """Make the next import of each module run its source again."""
        _take_imported([name for name in self._modules.paths if _is_frozen_copy(name)])

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        modules = self._modules
        if name not in modules.paths or target:  # `importlib.reload` wants what is on the disk
            return None
        file = str(modules.folder / modules.paths[name])
        loader = _Loader(name, file, modules.sources.get(modules.paths[name], b""))
        return spec_from_file_location(name, file, loader=loader)


class _Loader(SourceFileLoader):
    """Python's own loader, with the source as it was read, and with no `__pycache__`."""

    def __init__(self, name: str, file: str, source: bytes) -> None:
        super().__init__(name, file)
        self.source = source

    def get_data(self, path: str) -> bytes:
        return self.source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return _compile(self.source, self.path)


_finder = _Finder()


def _is_frozen_copy(name: str) -> bool:
    return isinstance(getattr(sys.modules.get(name), "__loader__", None), _Loader)


def _take_imported(names: Collection[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from `sys.modules`, and return them."""
    packages = tuple(f"{name}." for name in names if hasattr(sys.modules[name], "__path__"))
    inside = [name for name in list(sys.modules) if name.startswith(packages)] if packages else []
    return {name: sys.modules.pop(name) for name in {*names, *inside}}


def _code_and_constants(module: ModuleType) -> tuple[object, ...]:
    constants = []
    for key, value in vars(module).items():
        if isinstance(value, FunctionType):
            constants.append((value.__defaults__, value.__kwdefaults__, *closed_over(value)))
        elif not (key.startswith("__") or callable(value)):
            constants.append(value)
    return module.__file__, getattr(module.__loader__, "source", None), *map(digest, constants)


def closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value
            yield cell.cell_contents


def digest(value: object) -> bytes:
    """A hash of the data that any object holds, to tell later whether that has changed."""
    file = io.BytesIO()
    with suppress(Exception):  # such as a structure that is too deep. Its start is hashed.
        _DataPickler(file).dump(value)
    return hashlib.sha256(file.getbuffer()).digest()


class _DataPickler(pickle.Pickler):
    """Writes only a name for code, and for what cannot be pickled, such as an open file."""

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, type | FunctionType | MethodType):
            return str, (value.__qualname__,)
        try:
            parts = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:
            return str, (type(value).__name__,)
        if isinstance(parts, str):
            return str, (parts,)
        return str, parts[:2], *parts[2:5]  # with `str`, pickle checks nothing about the class


def _split(name: str) -> tuple[str, str]:
    """The module and the file that a name stands for. A file in a folder has no module name."""
    if ":" in name:
        module = name.partition(":")[0]
        return module, f"{module}.py"
    return "" if "/" in name else name.removesuffix(".py"), name


def _spare_name(path: str) -> str:
    """The module name for a file that cannot be imported under its own, such as random.py."""
    return re.sub(r"[/.]", "__", path.removesuffix(".py")) + "_of_the_user"


def _is_installed(name: str, *, is_bare_folder: bool) -> bool:
    """Whether a library has that name, and so wins over what lies beside the scenario.

    A folder with no `__init__.py` loses to any module that Python can find, as it usually does.
    """
    if name in (*sys.stdlib_module_names, "__main__") or name.startswith("banditfleet"):
        return True
    libraries = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    if PathFinder.find_spec(name, libraries):
        return True
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _finder)
    return is_bare_folder and any(spec and spec.origin for spec in specs)


@contextmanager
def _explaining_errors(name: str, folder: Path) -> Iterator[None]:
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


@lru_cache(256)  # each machine of each simulated run imports its class afresh
def _compile(source: bytes, file: str) -> CodeType:
    return compile(source, file, "exec")


@lru_cache(256)
def _imported_names(source: bytes, package: str) -> list[str]:
    """Every name in an import statement that may be a module's."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return []  # importing the file reports that
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside any package
                module = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{each.name}" for each in node.names]
    return names


@lru_cache(256)
def _outline(source: bytes) -> dict[str, Any]:
    """The module's global names. A name whose value is not a literal has `...` for it."""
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
