"""Writes results as .npy, Matrix Market or CSV. A file appears whole or not at all."""

import csv
import io
import os
import shutil
import stat
import tempfile
import uuid
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np
import scipy
from numpy.typing import ArrayLike

from . import listing
from .files import Location, cause, naming
from .storage import locate


def check_output(path: Location, endings: tuple[str, ...] = (".npy", ".mtx", ".csv")) -> None:
    """Raise now if the file could not be written, before a long run is spent."""
    with naming(path):
        if Path(path).suffix.lower() not in endings:
            raise ValueError(f"the name must end in {', '.join(endings[:-1])} or {endings[-1]}")
        if "://" in os.fspath(path):
            raise ValueError("is a URL; results are written to local files")
        file = _target(path)
        if not file.parent.is_dir():
            raise ValueError(f"the folder {file.parent} does not exist")
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(file.stat().st_mode):
                raise ValueError(
                    f"is a {'folder' if file.is_dir() else 'device or pipe'}, not a file"
                )
            if not os.access(file, os.W_OK):
                raise ValueError("is read-only")
        try:  # Permissions do not tell of a full disk or a quota.
            with tempfile.TemporaryFile(dir=file.parent, buffering=0) as probe:
                probe.write(b"\n")
        except OSError as error:
            raise ValueError(f"the folder {file.parent} is not writable: {cause(error)}") from error


def check_not_input(path: Location, source: Location) -> None:
    """Raise if writing `path` would replace `source`, or a file of that folder or glob."""
    file, is_input = _target(path), False
    with suppress(OSError, ValueError):  # Reading the source says what is wrong with it.
        given = locate(source)
        if file.exists() and "://" not in given.address.url:
            paths = (each.path or each.address.url for each in listing.expand(given))
            is_input = any(map(file.samefile, paths))
    with naming(path):
        if is_input:
            raise ValueError("is an input, and would be overwritten; choose another name")


def _target(path: Location) -> Path:
    """A link stays, and the file that it points to is replaced."""
    return Path(path).expanduser().resolve()


def write_vector(
    path: Location, values: ArrayLike, ids: ArrayLike | None = None, name: str = "score"
) -> None:
    """Write a vector, or several as columns, in the format of the ending. Only CSV holds ids."""
    check_output(path)
    with naming(path):
        values = np.asarray(values)
        if values.ndim not in (1, 2):
            raise ValueError(f"values of shape {values.shape} are not a vector or columns")
        if ids is not None and np.shape(ids) != values.shape:
            raise ValueError(f"got {np.size(ids)} ids for {values.size} values")
        write_whole(path, _encode(Path(path).suffix.lower(), values, ids, name))


def write_whole(path: Location, data: bytes) -> None:
    """Write the whole file or nothing."""
    file = _target(path)
    temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            with suppress(OSError):  # There may be no file yet, or no modes on this file system.
                shutil.copymode(file, temporary)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())  # Some file systems report a full disk only now.
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def _encode(ending: str, values: np.ndarray, ids: ArrayLike | None, name: str) -> bytes:
    # Text is read back as doubles, so singles need the digits of the double that they equal.
    columns = values if values.ndim == 2 else values[:, None]
    doubles = columns.astype(np.result_type(values, int if values.dtype.kind == "i" else float))
    if ending == ".csv":
        return _csv(doubles, ids, name).encode()
    buffer = io.BytesIO()
    if ending == ".npy":
        np.save(buffer, values, allow_pickle=False)
    else:
        scipy.io.mmwrite(buffer, doubles, symmetry="general")
    return buffer.getvalue()


def _csv(columns: np.ndarray, ids: ArrayLike | None, name: str) -> str:
    cells = (repr(value).strip("()") for value in columns.ravel().tolist())
    if ids is None:
        ends = cycle("," * (columns.shape[1] - 1) + "\n")
        return "".join(cell + next(ends) for cell in cells)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["id", name])
    writer.writerows(zip(map(_not_a_formula, np.asarray(ids).tolist()), cells, strict=True))
    return text.getvalue()


def _not_a_formula(node: object) -> object:
    """Spreadsheets take a cell that starts with an apostrophe as text."""
    risky = isinstance(node, str) and node.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{node}" if risky else node
