"""Runs a statement of C for each of some items. On a GPU it replaces a chain of CuPy's calls.

Each such call also takes ten times as long to compile, because of CuPy's headers.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..codegen.ctext import scalars
from ..codegen.ctext.source import Code, Routine, Source, c_type
from ..devices.base import Device


def for_each(device: Device, count: int, statement: str, **given: Any) -> None:
    """Runs a statement for each `at` below `count`. It sees the arrays and integers by name.

    If there are `values`, `T` is their type, for which there are `ADD`, `IS_TRUE` and `IS_FINITE`.
    """
    dtypes, words = [], []
    for x in given.values():
        is_array = getattr(x, "ndim", 0)
        dtypes.append(x.dtype if is_array else None)
        words.append(device.address(x) if is_array else int(x))
    code = _code(statement, (*given, "count"), (*dtypes, None))
    device.start(Routine(code, (*words, int(count)), device.blocks_for(count)))


def cast(device: Device, vector: Any, dtype: DTypeLike) -> Any:
    """Like `astype` with no needless copy, for a contiguous vector on the host or the device."""
    dtype = np.dtype(dtype)
    if (
        vector.dtype == dtype
        or isinstance(vector, np.ndarray)
        or {dtype.kind, vector.dtype.kind} - set("if")
    ):
        return vector.astype(dtype, copy=False)
    result = device.empty(len(vector), dtype)
    for_each(device, len(vector), "to[at] = of[at];", to=result, of=vector)
    return result


def are_finite(device: Device, vector: Any) -> bool:
    if isinstance(vector, np.ndarray):
        return bool(np.isfinite(vector).all())
    found = device.xp.zeros(1, np.int32)
    for_each(
        device, len(vector), "if (!IS_FINITE(values[at])) *found = 1;", values=vector, found=found
    )
    return not device.to_host(found)[0]


@cache
def _code(statement: str, names: tuple[str, ...], dtypes: tuple[np.dtype | None, ...]) -> Code:
    source = Source()
    for name, dtype in zip(names, dtypes, strict=True):
        if dtype is None:
            source.write(f"const int64 {name} = {source.integer(0)};")
            continue
        source.write(f"{c_type(dtype)} *{name} = {source.pointer(dtype, 0)};")
        if name == "values":
            add = scalars.function(source, "add", dtype)
            is_true = scalars.cast(source, "(x)", dtype, np.dtype(bool))
            macros = f"#define ADD {add}\n#define IS_TRUE(x) {is_true}"
            macros += f"\n#define IS_FINITE(x) {scalars.call(source, 'isfinite', dtype, 'x')}"
            source.helper("T", f"typedef {c_type(dtype)} T;\n{macros}")
    with source.scope("EACH_BLOCK"), source.scope("EACH_ROW(int64, at, count)"):
        source.write(statement)
    return source.finish(0).code
