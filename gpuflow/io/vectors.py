"""Reads and writes vectors as .npy, Matrix Market or text."""

import csv
import io
import os
import uuid
from itertools import cycle
from pathlib import Path

import numpy as np
import scipy.io
from numpy.typing import ArrayLike

from gpuflow.io import market
from gpuflow.io.files import Location, naming, read_bytes
from gpuflow.io.matrices import to_csr


def read_vector(path: Location) -> np.ndarray:
    """The finite real or complex values in the single column or row at a path or URL."""
    with naming(path):
        data = read_bytes(path)
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            values = np.load(io.BytesIO(data), allow_pickle=False)
        elif market.is_market(path, data):
            values = market.parse(data)[1]
        else:
            values = _parse_text(data)
        _check_shape(values.shape)
        if values.dtype.kind not in "biufc":
            raise ValueError(f"holds values of type {values.dtype}, not numbers")
        if not isinstance(values, np.ndarray):
            values = to_csr(values.reshape(-1, 1)).toarray()
        values = values.ravel()
        for k in np.flatnonzero(~np.isfinite(values))[:1]:
            raise ValueError(f"value {k + 1} (counted from 1) is {values[k]}")
        return values.astype(values.dtype.newbyteorder("="), copy=False)


def _check_shape(shape: tuple[int, ...], advice: str = "") -> None:
    if 0 in shape:
        raise ValueError("holds no values")
    if len(shape) != 1 and (len(shape) != 2 or 1 not in shape):
        raise ValueError(f"holds values of shape {shape}, not one column or one row{advice}")


def _parse_text(data: bytes) -> np.ndarray:
    from gpuflow.io import tables  # Loads pandas, which the other formats do without.

    table = tables.Table(data).cells()
    filled = np.flatnonzero((table.to_numpy() != "").any(axis=0))
    table = table.iloc[:, filled[0] : filled[-1] + 1]
    if all(map(tables.is_label, table.iloc[0])):
        table = table.iloc[1:]
    _check_shape(table.shape, "; leave out any index column, and write decimals with a point")
    cells = table.stack().droplevel(1)
    kind = complex if "j" in "".join(cells).lower() else float
    return tables.numbers(cells, "value", kind)


def check_output(path: Location, endings: tuple[str, ...] = (".npy", ".mtx", ".csv")) -> None:
    """Raise now if the file could not be written, before a long run is spent."""
    with naming(path):
        file = Path(path).expanduser()
        if file.suffix.lower() not in endings:
            raise ValueError(f"the name must end in {', '.join(endings[:-1])} or {endings[-1]}")
        if not file.parent.is_dir():
            raise ValueError(f"the folder {file.parent} does not exist")
        if file.is_dir():
            raise ValueError("is a folder, not a file")
        if not os.access(file.parent, os.W_OK):
            raise ValueError(f"the folder {file.parent} is not writable")


def write_vector(path: Location, values: ArrayLike, ids: ArrayLike | None = None) -> None:
    """Write a vector, or several as columns, in the format of the ending. Only CSV holds ids."""
    check_output(path)
    with naming(path):
        values = np.asarray(values)
        if values.ndim not in (1, 2):
            raise ValueError(f"values of shape {values.shape} are not a vector or columns")
        if ids is not None and np.shape(ids) != values.shape:
            raise ValueError(f"got {np.size(ids)} ids for {values.size} values")
        write_whole(path, _encode(Path(path).suffix.lower(), values, ids))


def write_whole(path: Location, data: bytes) -> None:
    """Write the whole file or nothing."""
    file = Path(path).expanduser().resolve()
    temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def _encode(ending: str, values: np.ndarray, ids: ArrayLike | None) -> bytes:
    # Text is read back as doubles, so singles need the digits of the double that they equal.
    columns = values if values.ndim == 2 else values[:, None]
    doubles = columns.astype(np.result_type(values, np.float64))
    if ending == ".csv":
        return _csv(doubles, ids).encode()
    buffer = io.BytesIO()
    if ending == ".npy":
        np.save(buffer, values, allow_pickle=False)
    else:
        scipy.io.mmwrite(buffer, doubles, symmetry="general")
    return buffer.getvalue()


def _csv(columns: np.ndarray, ids: ArrayLike | None) -> str:
    cells = (repr(value).strip("()") for value in columns.ravel().tolist())
    if ids is None:
        ends = cycle("," * (columns.shape[1] - 1) + "\n")
        return "".join(cell + next(ends) for cell in cells)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["id", "score"])
    writer.writerows(zip(map(_not_a_formula, np.asarray(ids).tolist()), cells, strict=True))
    return text.getvalue()


def _not_a_formula(node: object) -> object:
    """Spreadsheets take a cell that starts with an apostrophe as text."""
    risky = isinstance(node, str) and node.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{node}" if risky else node
