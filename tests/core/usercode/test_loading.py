import importlib
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from banditfleet_core.errors import InputError
from banditfleet_core.usercode.loading import UserModules


def read(name, folder, files=()):
    for path, source in dict(files).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source)
    modules = UserModules(folder)
    modules.read(name)
    return modules


def load_class(name, folder, files=()):
    return read(name, folder, files).load_class(name)


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("yours:Mine", "", "no module yours; put yours.py in"),
        ("yours.sub:Mine", "", "put yours/sub.py in"),
        ("mine.py:Mine", "class Mine: pass", "no module mine.py; write mine:Mine"),
        ("__main__:Mine", "", "works only with simulate"),
        ("mine:Mien", "class Mine: pass", "has no class Mien; it defines Mine"),
        ("mine:Mine", "class Mine pass", r"SyntaxError.*mine.py, line 1"),
        ("mine:Mine", "\nimport not_there", r"No module named 'not_there' \(mine.py, line 2\)"),
    ],
)
def test_a_class_that_cannot_be_loaded_is_bad_input(tmp_path, name, source, complaint):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=complaint):
        load_class(name, tmp_path)


def test_files_of_one_name_and_edited_files_stay_apart(tmp_path):
    for number, folder in enumerate([tmp_path / "a", tmp_path / "b", tmp_path / "a"]):
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(f"class Mine: number = {number}")
        assert load_class("mine:Mine", folder).number == number


def test_a_file_may_import_its_neighbours_and_shadows_nothing(tmp_path):
    (tmp_path / "neighbour_of_random.py").write_text("NUMBER = 7")
    source = "import random, neighbour_of_random as n\nclass Mine: made = random.Random, n.NUMBER"
    (tmp_path / "random.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_class("random:Mine", tmp_path).made == (sys.modules["random"].Random, 7)


def test_an_installed_module_is_found(tmp_path):
    assert load_class("fractions:Fraction", tmp_path) is Fraction


PACKAGE = {
    "lab/__init__.py": "from .half import half",
    "lab/half.py": "from . import cycle\ndef half(x): return x / 2",
    "lab/cycle.py": "from . import half",
    "lab/deep/number.py": "from .. import half\nNUMBER = half(14)",
    "lab/all/__init__.py": "__all__ = ['one']",
    "lab/all/one.py": "N = 1",
    "lab/ping.py": "import lab.pong as pong\nN = 7",
    "lab/pong.py": "import lab.ping as ping",
    "lab/n": "7",
    "lab/fast.py": "import not_there",
    "lab/box.py": """from __future__ import annotations
import dataclasses
Count = int
try:
    from .fast import FAST
except ImportError:
    FAST = 0
@dataclasses.dataclass
class Box:
    n: Count
""",
    "lab/mine.py": "from .deep.number import NUMBER\nclass Mine: number = NUMBER",
}


@pytest.mark.parametrize(
    "lines",
    [
        "import lab.deep.number; n = lab.deep.number.NUMBER",
        "import lab.deep.number as m; n = m.NUMBER",
        "from lab.deep import number; n = number.NUMBER",
        "from lab.deep.number import *; n = NUMBER",
        "from lab import half; n = half(14)",
        "from lab.all import *; n = one.N + 6",
        "import lab.ping as p; n = p.pong.ping.N",
        "import lab, importlib.resources as r; n = int(r.files(lab).joinpath('n').read_text())",
        "import pickle, lab.box as b; n = pickle.loads(pickle.dumps(b.Box(7))).n",
        "import typing, lab.box as b; n = typing.get_type_hints(b.Box)['n'](7)",
        "import lab.box as b; n = b.FAST + 7\ntry: import lab.fast; n = 0\nexcept ImportError: ...",
    ],
)
def test_a_package_is_imported_as_python_would(tmp_path, lines):
    files = PACKAGE | {"mine.py": f"{lines}\nclass Mine: number = n"}
    assert load_class("mine:Mine", tmp_path, files).number == 7
    assert load_class("lab.mine:Mine", tmp_path).number == 7


def test_only_what_is_imported_is_read_and_it_needs_the_files_no_more(tmp_path):
    source = "class Mine:\n    def get(self):\n        import late\n        return late.NUMBER"
    files = {"mine.py": source, "late.py": "NUMBER = 7", "unused.py": ""}
    modules = pickle.loads(pickle.dumps(read("mine:Mine", tmp_path, files)))
    for path in files:
        (tmp_path / path).unlink()
    assert modules.sources.keys() == {"mine.py", "late.py"}
    assert modules.load_class("mine:Mine")().get() == 7


def test_a_neighbour_is_its_own_folders_whatever_python_has_imported(tmp_path, monkeypatch):
    source = "import its_helper\nclass Mine: number = its_helper.NUMBER"
    monkeypatch.syspath_prepend(tmp_path / "0")  # as for a notebook in that folder
    monkeypatch.setitem(sys.modules, "its_helper", pytest)
    for number in range(2):
        files = {"mine.py": source, "its_helper.py": f"NUMBER = {number}"}
        assert load_class("mine:Mine", tmp_path / str(number), files).number == number
    assert sys.modules["its_helper"] is pytest


def test_a_package_is_read_though_a_script_beside_it_could_import_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert "lab/deep/number.py" in read("lab.mine:Mine", tmp_path, PACKAGE).sources


def test_a_scenario_cannot_import_what_another_has_beside_it(tmp_path):
    files = {"mine.py": "import only_here\nclass Mine: pass"}
    load_class("mine:Mine", tmp_path / "a", files | {"only_here.py": ""})
    with pytest.raises(InputError, match="No module named 'only_here'"):
        load_class("mine:Mine", tmp_path / "b", files)


def test_an_installed_package_is_not_shadowed(tmp_path):
    files = {"mine.py": "import numpy\nclass Mine: made = numpy", "numpy.py": ""}
    assert load_class("mine:Mine", tmp_path, files).made is sys.modules["numpy"]


LATE = "class Mine:\n    def get(self):\n        import late\n        return late.NUMBER"


def test_an_import_in_a_method_sees_no_edit_and_no_module_of_the_callers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "late", pytest)
    modules = read("mine:Mine", tmp_path, {"mine.py": LATE, "late.py": "NUMBER = 7"})
    (tmp_path / "late.py").write_text("NUMBER = 8")
    with modules.importable():
        assert modules.load_class("mine:Mine")().get() == 7
    assert sys.modules["late"] is pytest


def test_threads_that_play_two_scenarios_each_import_their_own(tmp_path):
    def play(number):
        files = {"mine.py": LATE, "late.py": f"NUMBER = {number}"}
        modules = read("mine:Mine", tmp_path / str(number), files)
        with modules.importable():
            return [modules.load_class("mine:Mine")().get() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(play, range(8))) == [[number] * 20 for number in range(8)]


def test_each_class_comes_with_its_own_copy_of_what_it_imports(tmp_path):
    files = {"mine.py": "import box\nclass Mine: things = box.THINGS", "box.py": "THINGS = []"}
    modules = read("mine:Mine", tmp_path, files)
    modules.load_class("mine:Mine").things.append(1)
    assert modules.load_class("mine:Mine").things == []


def test_importing_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    load_class("mine:Mine", tmp_path, {"mine.py": "class Mine: pass"})
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


def test_a_notebook_can_reload_a_module_that_it_has_edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    load_class("reloaded:Mine", tmp_path, {"reloaded.py": "class Mine: number = 7"})
    (tmp_path / "reloaded.py").write_text("class Mine: number = 8")
    assert importlib.reload(importlib.import_module("reloaded")).Mine.number == 8


def test_files_of_one_name_in_two_folders_stay_apart(tmp_path):
    modules = read("a/x.py", tmp_path, {"a/x.py": "N = 1", "b/x.py": "N = 2"})
    modules.read("b/x.py")
    loaded = [modules.load_file(name, lambda _, module: module) for name in ("a/x.py", "b/x.py")]
    assert [module.N for module in loaded] == [1, 2]
