"""What is parsed, what is refused, and what is known of a kernel without running it."""

import linecache
import pickle
import re

import cloudpickle
import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.codegen.ctext.source import Source
from gpuflow_workers.language.analysis import analyse, with_types
from gpuflow_workers.language.emit import define
from gpuflow_workers.language.proofs import ArgumentFacts, prove
from gpuflow_workers.language.types import FLOAT, INT, ArrayOf, Record, Scalar
from tests.workers.language.running import kernel_of, run_cell

VECTOR = ArrayOf(np.dtype("f4"), 1)
UNIT = Record((("v", Scalar(np.dtype("u1"))), ("band", VECTOR), ("id", INT)))


def shows(line, number):
    return rf"<ipython-input-\d+>:{number}: {re.escape(line)}"


@pytest.mark.parametrize(
    "line",
    [
        "x = [1, 2]", "x = 'text'", "x = None", "x = a[1:]", "x = a[...]", "x = {1: 2}",
        "x = lambda: 1", "x = (j for j in a)", "x = a @ a", "x = i is i", "x = i in a",
        "x = (y := 1)", "x, *y = 1, 2", "x = max(*a)", "x = max(1, 2, key=abs)", "x = a.sum()",
        "x = i(2)", "del i", "assert i", "raise ValueError", "import math", "global g", "yield i",
        "with a: pass", "def inner(): pass", "class C: pass", "for x in a: pass",
        "for x, y in range(2): pass", "math.pi = 3",
    ],
)  # fmt: skip
def test_syntax_is_refused_at_decoration(line):
    with pytest.raises(gf.InputError, match=shows(line, 4)):
        kernel_of("i, a", "pass", line)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("def f(i, n=1): pass", "no defaults"),
        ("def f(*a): pass", "positional"),
        ("async def f(i): pass", "async"),
        ("f = lambda i: i", "lambda"),
        ("f = print", "from a function"),
        ("def f(i):\n while i: pass\n else: pass", "else"),
    ],
)
def test_definitions_that_are_refused(text, reason):
    with pytest.raises(gf.InputError, match=reason):
        gf.kernel(run_cell(text)["f"])


def test_a_function_with_no_source():
    namespace = {}
    exec("def f(i): pass", namespace)
    with pytest.raises(gf.InputError, match="cannot find the source of f"):
        gf.kernel(namespace["f"])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = missing", "'missing' is not defined"),
        ("x = math.missing(1)", "'math.missing' is not defined"),
        ("x = np", "not a number"),
        ("print(i)", "cannot call print"),
        ("f(i, a, unit)", "cannot call itself"),
        ("x = round(1.5, 1)", "does not take 2 arguments"),
        ("for j in reversed(a): pass", "range"),
        ("for j in range(1.5): pass", "range takes integers"),
        ("for j in range(0, 9, 0): pass", "cannot be 0"),
        ("x = x + 1", "'x' has no value yet"),
        ("x = maybe", "'maybe' may have no value"),
        ("x = k", "'k' may have no value"),
        ("x = either[0]", "'either' depends on the path"),
        ("x = a + 1", "expected a number, not a 1-D array of float32"),
        ("return i, i", "expected a number, not a tuple"),
        ("x = a[0.5]", "must be an integer"),
        ("x = a[i > 0]", "must be an integer"),
        ("x = a[i, i]", "one index an axis"),
        ("x = i[0]", "cannot index int"),
        ("x = len(i)", "has no length"),
        ("x = a.T", "no attribute 'T'"),
        ("x, y = 1, 2, 3", "cannot unpack"),
        ("x = a[i] & 1", "not defined for np.float32 and int"),
        ("x = i // 2**70", "does not fit"),
        ("x = math.trunc(a[i])", "not defined for np.float32"),
        ("x = unit.v + 256", "256 does not fit np.uint8"),
        ("x = i if i else 2**70", "does not fit"),
        ("a[i] = 1j", "cannot make np.float32 of complex"),
        ("a.shape[0] = 1", "can be assigned"),
        ("unit.band = 0", "can be assigned"),
        ("unit.id = 0", "read-only"),
        ("unit.w = 0", "no field 'w', only v, band, id"),
    ],
)
def test_errors_show_the_line(line, reason):
    before = ["either = a", "for k in range(i): maybe, either = 1, unit.band"]
    kernel = kernel_of("i, a, unit", *before, line)
    with pytest.raises(gf.InputError, match=rf"{re.escape(reason)}.*\n  {shows(line, 5)}"):
        analyse(kernel._ir, (INT, VECTOR, UNIT))


def test_errors_in_calls():
    cell = run_cell("@gf.kernel\ndef g(x): x[0] = 1\n@gf.kernel\ndef f(x): return -g(x)")
    with pytest.raises(gf.InputError, match=r":2: def g.*\n  called from .*:4: def f"):
        analyse(cell["f"]._ir, (INT,))
    with pytest.raises(gf.InputError, match="returns nothing"):
        analyse(cell["f"]._ir, (VECTOR,))
    with pytest.raises(gf.InputError, match=r"takes 1 argument \(x\), not 2\n.*:4: def f"):
        analyse(cell["f"]._ir, (INT, INT))
    with pytest.raises(gf.InputError, match="'x' holds float16"):
        analyse(cell["f"]._ir, (ArrayOf(np.dtype("f2"), 1),))
    run_cell("@gf.kernel\ndef g(x): f(x)", cell)
    with pytest.raises(gf.InputError, match="cannot call itself"):
        analyse(cell["f"]._ir, (VECTOR,))


def scaling(factor):
    @gf.kernel
    def scale(x):
        """Scales.
This line is at the margin."""  # fmt: skip
        return x * factor

    return scale


def test_closures_with_other_constants_are_other_kernels():
    factors = [1, 1.0, True, np.float32(1), 0.0, -0.0]
    assert len({scaling(factor)._ir for factor in factors * 2}) == len(factors)
    assert scaling(3)(2) == 6 and scaling(3).__name__ == scaling(3)._ir.name == "scale"
    with pytest.raises(gf.InputError, match="pass it as an argument"):
        analyse(scaling(np.ones(2))._ir, (INT,))


def test_rebound_globals_are_followed():
    cell = run_cell("@gf.kernel\ndef f(): return g()\n@gf.kernel\ndef g(): return K\nK = 1")
    first = cell["f"]._ir
    assert cell["f"]._ir is first and with_types(first, ()).returns == {INT}
    cell["K"] = 1.0
    assert with_types(cell["f"]._ir, ()).returns == {FLOAT}
    run_cell("@gf.kernel\ndef g(): pass", cell)
    assert cell["f"]._ir.callees == [cell["g"]._ir]


def test_equal_code_shares_its_text_but_not_its_lines():
    kernels = [run_cell("\n" * k + "@gf.kernel\ndef f(a): a[0] = 1")["f"] for k in (0, 5)]
    assert kernels[0]._ir == kernels[1]._ir
    lines = [analyse(kernel._ir, (VECTOR,)).writes[0,] for kernel in kernels]
    assert ":2: " in lines[0] and ":7: " in lines[1]
    assert text_of(kernels[0], VECTOR) == text_of(kernels[1], VECTOR)


def test_pickles_need_no_source():
    cell = run_cell("K = 2\n@gf.kernel\ndef g(x): return x * K\n@gf.kernel\ndef f(x): return g(x)")
    function = cell["f"]._ir
    for kernel in (cell["f"], cell["g"]):
        linecache.cache.pop(kernel._ir.line.file, None)
    copy = pickle.loads(cloudpickle.dumps(cell["f"]))
    assert copy(3) == 6 and copy._ir == function == pickle.loads(pickle.dumps(function))


def test_summary():
    @gf.kernel
    def copy(source, k, target, j):
        target[j] = source[k]

    @gf.kernel
    def f(i, a, b, c, d, unused, unit):
        row = i
        copy(a, row, b, int(i))
        copy(unit.band, 0, c, i + 1)
        for _ in range(len(unused)):
            unit.v = d[row]
            row += 1
        if i:
            return unit.v

    summary = analyse(f._ir, (INT, *[VECTOR] * 5, UNIT))
    assert summary.reads == {(1,), (4,), (6, "band"), (6, "v")}
    assert set(summary.writes) == {(2,), (3,), (6, "v")}
    assert set(summary.elsewhere) == {3, 4}
    assert re.fullmatch(r".*test_definitions.py:\d+: unit.v = d\[row\]", summary.elsewhere[4])


def test_cost_follows_the_trips():
    kernels = [kernel_of("i, a", f"for j in range({n}): a[j] += 1") for n in (16, "i", 1600)]
    short, unknown, long = (analyse(kernel._ir, (INT, VECTOR)).cost for kernel in kernels)
    assert short == unknown and long == 100 * short


def text_of(kernel, *types):
    source, typed = Source(), with_types(kernel._ir, types)
    define(source, typed, prove(typed, ArgumentFacts()).checks)
    return "\n".join(source.finish(1).code.helpers)


def test_the_text_has_only_the_tests_that_it_needs():
    forward = kernel_of("secret", "for j in range(1, len(secret)): secret[j - 1] = secret[j]")
    assert not re.search(r"< 0 \?|fault\(|secret|ipython", text_of(forward, VECTOR))
    backward = text_of(kernel_of("a", "for j in range(9): a[j - 1] = 0"), VECTOR)
    assert "< 0 ?" in backward and "fault(" in backward


def test_an_unchecked_kernel_and_those_it_calls_have_no_checks():
    cell = run_cell(
        "@gf.kernel\ndef g(a, n): a[n] = 1 // n\n"
        "@gf.kernel(checked=False)\ndef f(a, n): g(a, n * n)\n"
        "@gf.kernel\ndef h(a, n): f(a, n); a[0] = 1"
    )
    kernels = cell["f"], gf.kernel(cell["g"], checked=False), cell["g"], cell["h"]
    assert [text_of(k, VECTOR, INT).count("record_fault(fault") for k in kernels] == [0, 0, 2, 1]


def test_only_loops_that_stay_small_are_unrolled():
    loops = ["for j in range(64):", "    for k in range(64):", "        a[k] += j"]
    assert len(re.findall(r"UNROLL_ON_GPU\s+for", text_of(kernel_of("a", *loops), VECTOR))) == 1
