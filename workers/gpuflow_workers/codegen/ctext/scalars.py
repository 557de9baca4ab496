"""C expressions for single values: calls of ufuncs, casts and constants."""

import re
from typing import Any

import numpy as np

from ...contract.ops.ufuncs import ARITY, PREDICATES, REAL_VALUED, UFUNCS
from .source import Source, c_type


def real_type(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def function(source: Source, name: str, dtype: np.dtype) -> str:
    """Defines a ufunc for one dtype, after those that it calls, and returns its C name."""
    if (c_name := f"{name}_{c_type(dtype)}") in source.helpers:
        return c_name
    real = real_type(dtype)
    words = {"T": c_type(dtype), "U": f"uint{8 * max(dtype.itemsize, 4)}", "R": c_type(real)}
    text = UFUNCS[name, dtype.kind]
    if dtype.kind == "c":
        words["Z"] = _constructor(source, dtype)
    text = re.sub(r"\b[TURZ]\b", lambda word: words[word[0]], text)
    text = re.sub(r"@(\w+)", r"\1f" if real == np.float32 else r"\1", text)
    text = re.sub(r"\$(\w+)", lambda used: function(source, used[1], dtype), text)
    arity = ARITY.get(name) or getattr(np, name).nin
    parameters = ", ".join(f"{words['T']} {operand}" for operand in "abc"[:arity])
    returns = "bool8" if name in PREDICATES else words["R" if name in REAL_VALUED else "T"]
    body = text if "return" in text else f" return {text}; "
    return source.helper(c_name, f"FUNCTION {returns} {c_name}({parameters}) {{{body}}}")


def call(source: Source, name: str, dtype: np.dtype, *operands: str) -> str:
    return f"{function(source, name, dtype)}({', '.join(operands)})"


def cast(source: Source, value: str, old: np.dtype, new: np.dtype) -> str:
    if old == new:
        return value
    if new.kind == "b":
        return call(source, "truth", old, value)
    real, imaginary = (f"({value}).re", f"({value}).im") if old.kind == "c" else (value, "0")
    if new.kind == "c":
        return f"{_constructor(source, new)}({real}, {imaginary})"
    return f"({c_type(new)})({real})"


def constant(source: Source, text: str, dtype: np.dtype) -> str:
    if dtype.kind == "c":
        return f"{_constructor(source, dtype)}({text}, {text if 'INF' in text else 0})"
    return f"({c_type(dtype)})({text})"


def literal(source: Source, value: complex, dtype: np.dtype) -> str:
    """A number, exactly. An integer that does not fit wraps."""
    if dtype.kind == "c":
        parts = [literal(source, part, real_type(dtype)) for part in (value.real, value.imag)]
        return f"{_constructor(source, dtype)}({', '.join(parts)})"
    if dtype.kind == "f":
        text = repr(float(value.real)).replace("inf", "INF").replace("nan", "INF - INF")
    else:
        whole = int(value.real)
        text = str(whole) if abs(whole) < 2**31 else f"{whole % 2**64}ULL"
    return constant(source, text, dtype)


def truncate(source: Source, value: str, old: np.dtype, new: np.dtype) -> str:
    """A float as an integer. C's own cast is undefined out of range; this one wraps, or gives the
    lowest int64 beyond 64 bits."""
    name, real = f"truncate_{old.name}_{new.name}", c_type(old)
    large = f"a >= ({real})0x1p63 && a < ({real})0x1p64 ? (uint64)a : " if new == np.uint64 else ""
    result = f"{large}a >= ({real})-0x1p63 && a < ({real})0x1p63 ? (uint64)(int64)a : 1ULL << 63"
    source.helper(name, f"FUNCTION {c_type(new)} {name}({real} a) {{ return {result}; }}")
    return f"{name}({value})"


def neutral(source: Source, combine: str, dtype: np.dtype) -> str:
    """The value that a reduction starts from."""
    if combine in ("add", "merge_bits"):
        return constant(source, "0", dtype)
    if combine == "multiply":
        return constant(source, "1", dtype)
    if dtype.kind == "b":
        return constant(source, "1" if combine == "minimum" else "0", dtype)
    largest = f"{np.iinfo(dtype).max}LL" if dtype.kind == "i" else "INF"
    smallest = f"-{largest} - 1" if dtype.kind == "i" else "-INF"
    return constant(source, largest if combine == "minimum" else smallest, dtype)


def multiply_add(source: Source, a: str, a_type: np.dtype, x: str, c: str, dtype: np.dtype) -> str:
    """`a * x + c` with one rounding. A real `a` stays real against complex `x` and `c`."""
    if dtype.kind == "c" and a_type.kind != "c":
        real = real_type(dtype)
        a = cast(source, a, a_type, real)
        parts = [call(source, "fma", real, a, f"{x}.{p}", f"{c}.{p}") for p in ("re", "im")]
        return f"{_constructor(source, dtype)}({', '.join(parts)})"
    return call(source, "fma", dtype, cast(source, a, a_type, dtype), x, c)


def _constructor(source: Source, dtype: np.dtype) -> str:
    name, real = f"make_{dtype.name}", c_type(real_type(dtype))
    return source.helper(
        name,
        f"FUNCTION {dtype.name} {name}({real} re, {real} im) "
        f"{{ const {dtype.name} z = {{re, im}}; return z; }}",
    )


def spelled_out(source: Source, text: str, dtype: np.dtype, **others: tuple[str, Any]) -> str:
    """Expands `T` to the dtype and `$name` to its ufunc, or to the ufunc and dtype in `others`."""

    def named(used: re.Match[str]) -> str:
        name, own = others.get(used[1], (used[1], dtype))
        return function(source, name, np.dtype(own))

    return re.sub(r"\bT\b", c_type(dtype), re.sub(r"\$(\w+)", named, text))
