"""The arguments of a product's kernels, which are bound by name so that each text is made once."""

from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...codegen.ctext import scalars
from ...codegen.ctext.source import Routine, Source, c_type
from ...codegen.ctext.stand_ins import length_of
from ...devices.base import Device
from ..patterns import LocalRows
from .factors import Factors

_PARTS = "a", "b", "halo", "c"
_NAMES = [[f"{part}_{field}" for field in LocalRows._fields] for part in _PARTS]


def array(source: Source, name: Any, dtype: DTypeLike, is_fixed: bool = False) -> None:
    """Declares an array. It `is_fixed` if no kernel of a run writes it; see `READ_OFTEN`."""
    kind = f"{c_type(np.dtype(dtype))} {'const *__restrict__' if is_fixed else '*'}"
    source.write(f"{kind} {name} = {source.pointer(np.dtype(dtype), name)};")


def number(source: Source, name: Any) -> None:
    source.write(f"const int64 {name} = {source.integer(name)};")


def declared(dtype: np.dtype | None, has_halo: bool = True) -> Source:
    """A source that declares `a_indptr` and so on for each part, and with a `dtype` values of T.

    `JUDGE(sum)` notes a zero, or a value that is not finite, in the `verdict`, if there is one.
    """
    source = Source()
    for part in _PARTS:
        for name in ("indptr", "indices"):
            array(source, f"{part}_{name}", np.int32, is_fixed=part != "c")
    for name in ("rows", "width", "of_rank"):
        number(source, name)
    source.write("const int own = of_rank;")
    either = "at >= own ? halo_##name + (at - own) : " * has_halo
    source.helper("OF_B", f"#define OF_B(name, at) ({either}b_##name + at)")
    if dtype is None:
        return source
    for part in _PARTS:
        array(source, f"{part}_data", dtype)
    array(source, "verdict", np.int64)
    term = scalars.call(
        source, "add", dtype, "sum", scalars.call(source, "multiply", dtype, "a", "b")
    )
    is_true = scalars.cast(source, "sum", dtype, np.dtype(bool))
    is_finite = scalars.call(source, "isfinite", dtype, "sum")
    text = f"""
        typedef {c_type(dtype)} T;
        #define ZERO {scalars.constant(source, "0", dtype)}
        FUNCTION T with_term(T sum, T a, T b) {{ return {term}; }}
        #define JUDGE(value) judge(value, verdict)
        FUNCTION void judge(T sum, int64 *verdict) {{
          if (!({is_true} & {is_finite}) && verdict) verdict[{is_true}] = 1;
        }}"""
    source.helper("values", text)
    return source


def addresses_of(device: Device, **arrays: Any) -> dict[str, Any]:
    return {name: device.locate(held) for name, held in arrays.items() if held is not None}


def words_of(
    device: Device, factors: Factors, result: LocalRows | None, **more: Any
) -> dict[str, Any]:
    """The sizes and the arrays' addresses by name, with those of some `more` arrays."""
    words = addresses_of(device, **more)
    for names, part in zip(_NAMES, (*factors[:3], result or ()), strict=True):
        for name, held in zip(names, part, strict=False):
            if held is not None:
                words[name] = device.locate(held)
    rows, own = length_of(factors.left.indptr) - 1, length_of(factors.right.indices)
    return words | {"rows": rows, "width": factors.width, "of_rank": own}


def bound(routine: Routine, words: dict[str, Any], blocks: Any) -> Routine:
    """A kernel with its arguments filled in. An array that is not given is a null pointer."""
    return Routine(routine.code, tuple(map(words.get, routine.arguments, repeat(0))), blocks)
