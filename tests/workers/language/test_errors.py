"""Where Python raises, a compiled kernel raises the same, and where it does not, they agree."""

import math
from functools import cache

import numpy as np
import pytest

import gpuflow as gf
from tests.workers.language.running import (
    assert_as_python,
    assert_compile_as_cuda,
    edges,
    kernel_of,
    on_devices,
    same_bits,
)

INTS = np.union1d(edges("i8"), [2**31, -(2**32), 3037000500, 2**53 + 1, -(2**53) - 1, 10**18 + 7])
REALS = np.r_[edges("f8"), 2.0**53, 2.0**63, -(2.0**63), 255.9, 256, -128.9, 710, 2.0**31, -3]
INTEGER_TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]


def cases(statements, first, second=(0,), wrappers=("", ""), dtype="i8"):
    """A call with a row for each statement and pair of values. An expression is stored in `out`."""
    which, a, b = (x.ravel() for x in np.meshgrid(range(len(statements)), first, np.array(second)))
    lines = [f"x, y = {wrappers[0]}(a[i]), {wrappers[1]}(b[i])"]
    for k, text in enumerate(statements):
        lines += [f"if which[i] == {k}:", f"    {'out[i] = ' * ('out[i]' not in text)}{text}"]
    return kernel_of("i, which, a, b, out", *lines), len(a), which, a, b, np.zeros(len(a), dtype)


@cache
def of_ints():
    python, mixed = ("int", "int"), ("int", "float")
    small, large = np.arange(-2, 3), np.r_[REALS, 2.0**64, 1e30]
    signs = ["+", "-", "*", "//", "%", "&", "|", "^"]
    masked = ["(x * y + 1) & 0xFFFFFFFF", "(x * y - x) % 2**40", "(-x ^ x << 9) & 255"]
    words = ["x & 2**64 - 1", "x * y % 2**64", "(x & 2**64 - 1) >> 7", "(x & 2**64 - 1) // 10"]
    counts = np.array([-1, 0, 1, 2, 3, 19, 40, 62, 63, 64, 70])
    return [
        cases([*(f"x {s} y" for s in signs), "-x", "abs(x)", "~x", *masked], INTS, INTS, python),
        cases(words, INTS, INTS, python, "u8"),
        cases(["x << y", "x >> y", "x ** max(y, 0)", "x << y & 1023"], INTS, counts, python),
        cases(["x / y", "x / 1000000000", "7 / x"], INTS, INTS, python, "f8"),
        cases(["x ** y", "(x ** y) * np.int8(1)"], small, small, python, "f8"),
        cases(["x >> 1", "x % 10", "x > y", "x & y & 255", "x"], edges("u8"), INTS, python),
        cases(["x / 3", "x / y", "x"], edges("u8"), INTS, python, "f8"),
        cases(["x < y", "x == y", "y <= x", "y != x"], INTS, REALS, mixed),
        cases(["x < y", "x == y", "y >= 10**30", "y < 2**64"], edges("u8"), large, mixed),
        cases(["x ** y"], edges("i1"), edges("i1")),
        cases(["for _ in range(0, 9, x): out[i] += 1"], np.arange(-1, 3)),
    ]


@cache
def of_casts():
    casts = [f"np.{name}(x) // 2" for name in INTEGER_TYPES]
    combined = [f"(np.{name}(y) + x) // 2" for name in INTEGER_TYPES]
    whole = ["int(x)", "round(x)", "math.floor(x)", "math.ceil(x)"]
    within = np.array([-300.5, -1.5, -0.5, 127.9, 300, 7e4])
    calls = [
        cases([*casts, *combined], np.r_[INTS, 127, 128, 255, 256, -129], [1], ("int", "")),
        cases([*casts, *whole], REALS, wrappers=("float", "")),
        cases(whole, edges("f4")),
        cases(whole, np.array([2**62 + 1, -5])),
        cases(casts[:3], within),
    ]
    for dtype in ("i1", "u1", "i4", "u8"):
        calls.append(cases(["x", "int(x)", "np.uint64(x)"], np.r_[INTS, 128, 256], dtype=dtype))
    calls += [cases(["x", "float(x)"], REALS, dtype="i4"), cases(["x"], within, dtype="u1")]
    return calls


@cache
def of_floats():
    python = ("float", "float")
    names = "sqrt log log2 log10 log1p exp expm1 exp2 sinh cosh tanh sin cos tan asin acos acosh "
    names += "atanh gamma lgamma erf cbrt degrees"
    pairs = ["x ** y", "x ** 2", "math.pow(x, y)", "math.fmod(x, y)", "math.log(x, y)"]
    some = np.array([0, -1, 1, 0.5, -3, 1e300, -math.inf, math.inf, math.nan])
    numbers = np.array([0, 1, -2 + 1j, 1e200])
    return [
        cases(["x / y", "x // y", "x % y", *pairs], some, some, python, "f8"),
        cases([f"math.{name}(x)" for name in names.split()], np.r_[some, 711, 1e308], dtype="f8"),
        cases(["x / y", "x ** y"], numbers, [0, -1, 2, 1j], ("complex", "complex"), "c16"),
        cases(["abs(x)"], np.array([1.7e308 + 1.7e308j, math.inf, 3j]), [0], ("complex", ""), "f8"),
    ]


@cache
def of_mixed_types():
    narrow = ["max(x, 5) * 100", "max(x, y)", "min(x, y) - 9", "(x or 7) * 99", "(y and x) << 6"]
    narrow += ["(x if y > 2 else 200) + 100", "-(3, x)[y % 2]", "(x > 1 and y > 1) + (y > 0)"]
    narrow += ["max(x, 300) + 1", "(x if y else 2.5) & 1", "min(x, 5) + max(x, 300)"]
    reals = ["max(x, 0.1)", "max(x, 0) + 0.1", "min(x, y) / 3", "1 / max(x, 0)"]
    return [
        cases(narrow, edges("u1"), [-1, 0, 1, 3, 2**40], ("", "int")),
        cases(narrow[:3], edges("i4"), [3, 2**40], ("", "int")),
        cases(reals, edges("f4"), [0.1, 1e300], ("", "float"), "f8"),
    ]


@on_devices
def test_ints_are_exact_or_raise(kind):
    assert_as_python(kind, of_ints(), may_raise=0.5)


@on_devices
def test_casts_and_stores_wrap_or_raise_as_numpy_does(kind):
    assert_as_python(kind, of_casts(), may_raise=0.7)


@on_devices
def test_floats_and_math_raise_as_python_does(kind):
    def close(actual, expected):
        return same_bits(actual, expected) | np.isclose(actual, expected, rtol=1e-12, atol=0)

    assert_as_python(kind, of_floats(), 0.5, close, limits="fractional power is complex")


@on_devices
def test_a_value_has_the_type_of_the_path_that_was_taken(kind):
    assert_as_python(kind, of_mixed_types(), may_raise=0.3)


def test_the_checks_compile_as_cuda(tmp_path):
    assert_compile_as_cuda([*of_ints()[:4], *of_ints()[7:9], of_mixed_types()[0]], tmp_path)


@pytest.mark.parametrize(
    ("expression", "error", "reason"),
    [
        ("n * n // n", OverflowError, "does not fit the 64 bits of a kernel's int; mask it"),
        ("int(1e30 * n) > 0", OverflowError, "a float does not fit the 64 bits"),
        ("np.uint8(np.float32(n))", OverflowError, "a float does not fit np.uint8"),
        ("abs((-1.0 * n) ** 0.5)", ValueError, r"write complex\(x\) \*\* y"),
    ],
)
def test_what_a_kernel_cannot_hold_is_an_error_with_the_line(xp, expression, error, reason):
    kernel = kernel_of("i, out, n", f"out[i] = {expression}")
    with pytest.raises(error, match=rf"{reason}.*\n  <ipython.*:3: out\[i\] ="):
        kernel.over(1, xp.zeros(1), 2**40).compute()


@gf.kernel
def first_above(a, limit):
    for j in range(len(a)):
        if a[j] > limit:
            return j


@gf.kernel
def searches(i, a, found, place):
    found[i] = bool(first_above(a, i))
    place[i] = first_above(a, i) + 1


@gf.kernel
def fnv(i, octets, out):
    """In Python's own ints, which are masked before anything sees that they have outgrown."""
    h = 0xCBF29CE484222325
    for j in range(i):
        h ^= int(octets[j])
        h *= 0x100000001B3
        h &= 0xFFFFFFFFFFFFFFFF
    out[i, 0], out[i, 1] = h, (h ^ h >> 29) % 1000003
    out[i, 2] = np.uint64(h) * (0x9E3779B97F4A7C15, 3)[i % 2]


@on_devices
def test_a_missing_result_is_none_and_masked_hashes_are_exact(kind):
    a = np.array([1, 2, 3, 200], np.uint8)
    calls = [(searches, 5, a[:3], np.zeros(5, bool), np.zeros(5, int))]
    assert_as_python(kind, [*calls, (fnv, 5, a, np.zeros((5, 3), "u8"))], may_raise=0.2)
