"""Operators and functions, on every type and at its edges."""

import math
from functools import cache
from itertools import product

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.language.analysis import with_types
from gpuflow_workers.language.library import FUNCTIONS
from gpuflow_workers.language.types import DTYPES, scalar_type
from tests.workers.language.running import (
    assert_as_python,
    assert_compile_as_cuda,
    edges,
    kernel_of,
    on_devices,
    same_bits,
)

ALL = sorted(DTYPES, key=str)
SAMPLES = [True, 2, 1.5, 1j, *(dtype.type(1) for dtype in ALL)]
COMPARISONS = [f"x {sign} y" for sign in ("<", "<=", ">", ">=", "==", "!=")]
EXACT = [
    *(f"x {sign} y" for sign in ("+", "-", "*", "/", "//", "%", "<<", ">>", "&", "|", "^")),
    *COMPARISONS,
    *("-x", "+x", "~x", "not x", "abs(x)", "bool(x)", "x.real", "x.imag", "x // 4", "x % 8"),
]
CHOICES = ["min(x, y)", "max(x, y)", "x and y", "x or y"]


def python_type(expression, x, y):
    try:
        with np.errstate(all="ignore"):
            return scalar_type(eval(expression, {"x": x, "y": y, "np": np, "math": math}))
    except TypeError:
        return None


@pytest.mark.parametrize("expression", [*EXACT, "x ** 2", "x ** -1.5", "2.0 ** y", "np.add(x, y)"])
def test_types_are_pythons(expression):
    function = kernel_of("x, y", f"return {expression}")._ir
    for x, y in product(SAMPLES, repeat=2):
        types, expected = (scalar_type(x), scalar_type(y)), python_type(expression, x, y)
        if expected:
            assert with_types(function, types).returns == {expected}, types
        else:
            with pytest.raises(gf.InputError, match="is not defined for"):
                with_types(function, types)


def table(expressions, first, second, wrappers=("", "")):
    """A call that tabulates the expressions over all pairs, with an array for each result dtype."""
    a, b = (grid.ravel() for grid in np.meshgrid(first, second))
    samples = [eval(f"{w}(one)", {"one": v[-1]}) for w, v in zip(wrappers, (a, b), strict=True)]
    lines, widths = [f"x, y = {wrappers[0]}(a[i]), {wrappers[1]}(b[i])"], {}
    for expression in expressions:
        if type_ := python_type(expression, *samples):
            column = widths[type_.dtype] = widths.get(type_.dtype, -1) + 1
            lines.append(f"{type_.dtype}s[i, {column}] = {expression}")
    kernel = kernel_of(", ".join(["i, a, b", *(f"{dtype}s" for dtype in widths)]), *lines)
    return kernel, len(a), a, b, *(np.zeros((len(a), n + 1), d) for d, n in widths.items())


@cache
def numpy_tables():
    calls = []
    for dtype in ALL:
        expressions = [e for e in EXACT if dtype.kind != "c" or e not in ("x / y", "abs(x)")]
        expressions += CHOICES + ["x ** (y & 127)"] * (dtype.kind in "iu")
        targets = [d for d in ALL if d.kind in {"c": "bc", "f": "bfc"}.get(dtype.kind, "biufc")]
        expressions += [f"np.{target}(x)" for target in targets]
        calls.append(table(expressions, edges(dtype), edges(dtype)))
    for pair in ("i8 u8", "u8 i1", "u4 i4", "i1 u1", "u2 f4", "i8 f4", "? i2", "f4 c8"):
        expressions = [*COMPARISONS, "x + y", "x * y", "x // y", "x % y", "x >> y"]
        calls.append(table(expressions, *map(edges, pair.split())))
    for dtype in ("u1", "i2", "u4", "u8", "f4"):
        calls.append(table(COMPARISONS, edges(dtype), edges("i8"), ("", "int")))
    calls.append(table(EXACT, edges("f4"), edges("f8"), ("", "float")))
    calls.append(table(EXACT, edges("f4"), np.array([-3, 2**60 + 2**36 + 1]), ("", "int")))
    return calls


@on_devices
def test_numpy_scalars_at_their_edges(kind):
    assert_as_python(kind, numpy_tables())


def test_the_operators_compile_as_cuda(tmp_path):
    """One dtype of each kind, since the others have the same text."""
    tables = [numpy_tables()[ALL.index(code)] for code in ("?", "i1", "u8", "f4", "c16")]
    assert_compile_as_cuda([*tables, *library_tables()], tmp_path)


@on_devices
def test_python_numbers(kind):
    ints, reals = np.array([-(2**31), -9, -4, -1, 0, 1, 2, 7, 2**31]), edges("f8")
    finite = np.array([-2.5, -1.5, -0.5, -0.0, 0.3, 0.5, 1.5, 2.5, 7.9, 1e15 + 0.5])
    safe = [e for e in EXACT if e not in ("x << y", "x >> y")]
    shifts = ["x << y", "x >> y", "x ** (y % 2 + 1)", "(-1) ** x", "x * True"]
    whole = ["int(x)", "round(x)", "math.floor(x)", "math.ceil(x)", "math.trunc(x)", "np.int64(x)"]
    calls = [
        table([*safe, *CHOICES, "complex(x, y)"], ints, ints[ints != 0], ("int", "int")),
        table(shifts, ints[1:-1], np.array([0, 1, 5, 31]), ("int", "int")),
        table([*safe, *CHOICES], reals, reals[reals != 0], ("float", "float")),
        table(safe, ints, reals[reals != 0], ("int", "float")),
        table([*EXACT, *CHOICES], edges("?"), edges("?")[1:], ("bool", "bool")),
        table(whole, finite, ints[:1], ("float", "")),
        table(whole, finite.astype("f4"), ints[:1]),
    ]
    assert_as_python(kind, calls)


@cache
def library_tables():
    expressions = {"math": ["math.log(x, y + 1)", "x ** y"], "np": ["x ** y", "x / y", "abs(x)"]}
    for name, entry in FUNCTIONS.items():
        module, _, function = name.replace("numpy", "np").partition(".")
        if function and not isinstance(entry.original, type):
            first = "x + 1" if function.endswith("cosh") else "x"
            second = ", y" if entry.counts[0] == 2 else ""
            expressions[module].append(f"{module}.{function}({first}{second})")
    x = np.array([0.125, 0.4, 0.9])
    return [
        table(expressions["math"], x, 3 * x, ("float", "float")),
        table(["2 ** -(y % 4 + 1)"], np.arange(1), np.arange(4), ("int", "int")),
        table(expressions["np"], x.astype("f4"), 3 * x.astype("f4")),
        table(["x / y", "x ** y", "x ** 2", "abs(x)", "np.exp(x)"], x - 1j, x * 2j + 1),
    ]


@on_devices
def test_library_functions(kind):
    def close(actual, expected):
        if actual.dtype.kind not in "fc":
            return same_bits(actual, expected)
        return np.isclose(actual, expected, rtol=16 * np.finfo(actual.dtype).eps, atol=0)

    assert_as_python(kind, library_tables(), same=close)
