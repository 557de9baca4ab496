"""Reads a vector from .npy, Matrix Market, a MATLAB file, a SuiteSparse archive or text."""

import io
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from . import archives, arrays, market, matlab
from .contents import read_whole
from .files import Location, decode, flags, naming, whole_lines
from .formats import FileFormat, format_of
from .layout import TableLayout, checked_layout
from .matrices import to_csr
from .storage import locate

_LOADERS: dict[FileFormat, Callable[[bytes], np.ndarray | sparse.sparray]] = {
    FileFormat.NPY: arrays.load_npy,
    FileFormat.MARKET: lambda data: market.parse(data)[1],
    FileFormat.MATLAB: matlab.vector_in,
}


def read_vector(
    path: Location,
    *,
    column: int | str | None = None,
    separator: str | None = None,
    skip_rows: int | None = None,
) -> np.ndarray:
    """The finite real or complex values in a file's only column or row, or in `column`."""
    layout = checked_layout(separator, skip_rows)
    file = locate(path)
    with naming(path):
        file = file.examined(archives.right_hand_side)
    with naming(file.name):
        data = read_whole(file, partial(_most_bytes, file.own_name))
        if (format_ := _vector_format(file.own_name, data)) == FileFormat.TEXT:
            values = _parse_text(data, column, layout)
        else:
            layout.require_unused(format_)
            values = _vector_in(_LOADERS[format_](data), column)
        for k in np.flatnonzero(~np.isfinite(values))[:1]:
            raise ValueError(f"value {k + 1} (counted from 1) is {values[k]}")
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def _vector_format(name: str, start: bytes) -> FileFormat:
    if (format_ := format_of(name, start)) not in (FileFormat.TEXT, *_LOADERS):
        raise ValueError(f"is {format_}; save the vector as .npy, Matrix Market or text")
    return format_


def _most_bytes(name: str, start: bytes) -> float:
    format_ = _vector_format(name, start)
    if format_ == FileFormat.NPY:
        return arrays.check_npy(io.BytesIO(start))
    if format_ == FileFormat.MARKET:
        return market.most_bytes(start)
    if format_ == FileFormat.TEXT:
        decode(whole_lines(start), errors="replace")  # Which refuses what is not text.
    return math.inf


def _vector_in(values: np.ndarray | sparse.coo_array, column: int | str | None) -> np.ndarray:
    if values.dtype.kind not in "biufc":
        raise ValueError(f"holds values of type {values.dtype}, not numbers")
    if column is not None and values.ndim in (1, 2):
        values = values.reshape(-1, 1) if values.ndim == 1 else values
        if not (str(column).isdecimal() and int(column) < values.shape[1]):
            raise ValueError(f"{flags(column=column)} must be from 0 to {values.shape[1] - 1}")
        values = (to_csr(values) if sparse.issparse(values) else values)[:, [int(column)]]
    _check_shape(values.shape)
    if not isinstance(values, np.ndarray):
        values = to_csr(values.reshape(-1, 1)).toarray()
    return values.ravel()


def _check_shape(shape: tuple[int, ...], advice: str = "") -> None:
    if 0 in shape:
        raise ValueError("holds no values")
    if len(shape) != 1 and (len(shape) != 2 or 1 not in shape):
        advice = f"; choose one with {flags(column=...)}{advice}" * (len(shape) == 2)
        raise ValueError(f"holds values of shape {shape}, not one column or one row{advice}")


def _parse_text(data: bytes, column: int | str | None, layout: TableLayout) -> np.ndarray:
    from . import columns, spelling, tables  # They load pandas, unlike the other formats.

    chosen = {} if column is None else {"column": column}
    table = tables.Table(data, layout, partial(columns.holds_names, chosen)).cells()
    first = [cell.strip() for cell in table.iloc[0]]
    named = column is not None and columns.is_name(column, first)
    if column is None:
        filled = np.flatnonzero((table.to_numpy() != "").any(axis=0))
        table = table.iloc[:, filled[0] : filled[-1] + 1]
    else:
        table = table[[columns.position("column", column, first, named)]]
    top = [cell for cell in table.iloc[0] if cell]  # pandas leaves its index without a name.
    if named or (top and all(map(spelling.is_label, top))):
        table = table.iloc[1:]
    _check_shape(table.shape, f", or if commas are decimal give {flags(separator=';')}")
    cells = table.stack().droplevel(1)
    if len(cells) and not spelling.is_number(cells.iloc[0]):
        advice = f"; skip a title with {flags(skip_rows=int(cells.index[0]))}"
        raise spelling.cell_error(cells, 0, "value", spelling.NOT_A_NUMBER + advice)
    kind = complex if "j" in "".join(cells).lower() else float
    return spelling.numbers(cells, "value", kind)
