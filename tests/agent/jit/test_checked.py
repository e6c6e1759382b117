"""A user's compiled code gives what plain Python gives, to the bit, or else it raises.

Many expressions go into one function, so that all of them cost a few compilations.
"""

import importlib
import itertools
import math
import random
from array import array

import numba
import numpy as np
import pytest

from banditfleet_agent.jit import checked
from banditfleet_agent.jit.linking import CheckedCopies

OF_INTEGERS = [
    *(f"a {sign} b" for sign in ("+", "-", "*", "//", "%", "&", "|", "^", ">>")),
    *("a << b % 200", "a ** (b % 200)", "-a", "~a", "divmod(a, b)[1]", "pow(a, b % 3)"),
    *("int(a)", "round(a)", "math.floor(a)", "sum([a, a, a])", "a + (a < b)", "2**62 * a"),
]
OF_NUMBERS = [
    *(f"a {sign} b" for sign in ("+", "*", "/", "//", "%")),
    *("a ** min(b, 2000)", "a ** -min(abs(b), 2000)", "a ** 2", "a ** 0.5", "a ** -1", "2.0 ** a"),
    *("math.pow(a, b)", "0 ** -1 + a", "10.0 ** 400 + a", "-a", "abs(a)", "min(a, b)", "max(a, b)"),
    *("int(a)", "round(a)", "round(a, 2)", "math.floor(a)", "math.ceil(a)", "math.trunc(a)"),
    *(f"math.{name}(a)" for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10")),
    *(f"math.{name}(a)" for name in ("sin", "tan", "acos", "cosh", "tanh", "atanh", "erf")),
    *("math.gamma(a)", "math.lgamma(a)", "math.atan2(a, b)", "math.ldexp(a, 3)"),
    *("logarithm(a)", "kl(a / 16, b / 16)", "operator.truediv(a, b)", "twice(a)"),
    "math.log(a, b)",
]
HEADER = """
import math, operator
from math import log as logarithm
from banditfleet_core.policies.kl_ucb import kl

twice = lambda x, times=2: times * x
"""

SMALL = [-3, -1, 0, 1, 2, 7, 12]
INTEGERS = [*SMALL, 63, 64, 2**31, 2**53 + 1, 3**39, 2**63 - 1, -(2**63)]
UNSIGNED = [0, 5, 2**63 - 1, 2**63, 2**64 - 1]  # as `streams.bits` gives them
ORDINARY = [-2.3, -0.0, 0.0, 0.1, 1.0, *(random.Random(n).uniform(0, 12) for n in range(20))]
FLOATS = [*ORDINARY, 0.5, 2.5, 2.675, 710.0, -746.0, 1e19, 1e308, 5e-324]
FLOATS += [math.inf, -math.inf, math.nan]


@pytest.fixture
def define(tmp_path, monkeypatch):
    """The function `f` of a source text, as plain Python and compiled."""
    monkeypatch.syspath_prepend(tmp_path)

    def define(source):
        name = f"cases_{tmp_path.name}"
        (tmp_path / f"{name}.py").write_text(HEADER + source)
        plain = importlib.import_module(name).f
        return plain, numba.njit(CheckedCopies().of(plain), **checked.OPTIONS)

    return define


def branches(bodies, arguments):
    """One function that runs the body with the number `case`."""
    lines = [f"def f(case, {arguments}):"]
    for case, body in enumerate(bodies):
        lines += [f"    if case == {case}:", *(f"        {line}" for line in body.splitlines())]
    return "\n".join([*lines, "    raise LookupError"])


def outcome(function, *arguments):
    """The result as text, in which NaN equals NaN and -0.0 differs from 0.0. None if it raises."""
    try:
        return repr(function(*arguments))
    except numba.NumbaError:  # it did not compile
        raise
    except Exception:
        return None


def compare(define, expressions, returned, pairs, ordinary):
    plain, compiled = define(branches([returned.format(each) for each in expressions], "a, b"))
    wrong, slow = {}, {}
    for (case, expression), (a, b) in itertools.product(enumerate(expressions), pairs):
        ours = outcome(compiled, case, a, b)
        theirs = outcome(plain, case, *(x.item() if type(x) is np.uint64 else x for x in (a, b)))
        if ours not in (None, theirs):
            wrong[expression] = a, b, ours, theirs
        if ours is None and theirs and a in ordinary and b in ordinary:
            slow[expression] = a, b
    assert wrong == {}
    return set(slow)


def test_integer_arithmetic(define):
    pairs = [*itertools.product([*INTEGERS, *map(np.uint64, UNSIGNED)], INTEGERS)]
    # A result may be unsigned, so it is returned in two halves.
    returned = "result = {}\nreturn result >> 32, result & 0xFFFFFFFF"
    gives_up = compare(define, OF_INTEGERS, returned, pairs, [1, 2, 7, 12])
    assert gives_up == {"2**62 * a"}


def test_floats(define):
    pairs = [*itertools.product(FLOATS, FLOATS)]
    assert compare(define, OF_NUMBERS, "return float({})", pairs, ORDINARY) == set()


def test_integers_where_floats_are_usual(define):
    pairs = [*itertools.product(INTEGERS, INTEGERS)]
    gives_up = compare(define, OF_NUMBERS, "return float({})", pairs, SMALL)
    assert gives_up == {"a ** min(b, 2000)"}  # with a negative b


STATEMENTS = {  # each with whether compiled code gives its result, for n = 3
    "if n > 5:\n    late = 1\nreturn late": False,
    "if n > 2:\n    early = 1\nreturn early + 1": True,
    "for last in range(n - 3):\n    pass\nreturn last": False,
    "for k in range(n):\n    if k:\n        n += before\n    before = k\nreturn n": True,
    "best = None\nif n:\n    best = 2**62\nreturn 0 if best is None else best * 4": False,
    "whole = [0] * n\nwhole[1] = 0.5\nreturn whole[1]": False,
    "parts = [0.0] * n\nparts[1] += 2\nreturn sum([part * n for part in parts])": True,
    "return [1, 2][n]": False,
    "own = np.zeros((n, 2))\nown[1:, 0] = 2\nown += 1\nreturn own.sum()": True,
    "counted = np.zeros(n, np.int64)\ncounted[0] = math.nan\nreturn 0": False,
    "n, memory[n] = 0, 5\nreturn memory[0]": True,
    "memory[n], n = 5, 0\nreturn memory[3]": True,
    "memory[1] = memory[2] = n\nmemory[1] **= 2\nreturn memory[1] + memory[2]": True,
    "memory[:] = 1.0\nreturn 0": False,
    "return memory[n + 1]": False,
    "sums[0] = 1.0\nreturn 0": False,
    "return sum(sums) + max(sums) + min(sums) + (0.2 in sums) + sums[-1]": True,
    "return np.argmax(sums) + np.max(sums)": True,
    "return np.argmax(np.asarray(sums) / np.array(sums)[::-1])": True,
    "try:\n    return 2 ** (n * 30) % 7\nexcept Exception:\n    return -1": False,
    "try:\n    return 6 / n\nexcept ZeroDivisionError:\n    return -1": True,
    "return ~(n > 0)": False,
    "return math.hypot(n, 4.0)": True,
}


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
def test_variables_and_assignments(define):
    plain, compiled = define("import numpy as np\n" + branches(STATEMENTS, "n, sums, memory"))
    for case, (statements, finishes) in enumerate(STATEMENTS.items()):
        sums, memories = (0.1, 0.2, 0.3), [memoryview(array("d", [0] * 4)) for _ in range(2)]
        ours = outcome(compiled, case, 3, memoryview(array("d", sums)).toreadonly(), memories[0])
        theirs = outcome(lambda *given: float(plain(*given)), case, 3, sums, memories[1])
        assert ours == (theirs if finishes else None), statements
        assert not finishes or (ours and memories[0] == memories[1]), statements
