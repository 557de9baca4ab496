"""Takes Arrow's columns, from Parquet or from a frame, as a part of an edge list."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import parts, spelling
from .files import LineError
from .parts import Notes, Part

STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def part_of(columns: Sequence[pa.ChunkedArray], is_unsigned: bool = False) -> Part:
    """They are the sources, the targets, and any weights. Errors count their rows from 1."""
    source, target, *weight = map(_values, (*parts.ROLES, "weight"), columns)
    integer = pa.uint64() if is_unsigned else pa.int64()
    ids, ends = _number(_ids("source", source, integer), _ids("target", target, integer))
    weights, rows = _weights(weight[0]) if weight else None, pd.RangeIndex(1, len(source) + 1)
    part = Part(ids, ends, weights, Notes(lines=len(source)), rows, unit="row")
    parts.refuse_ids(part, np.asarray(ids == "", bool), "is missing")
    return part


def _values(role: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py() + 1
        raise LineError(row, f": the {role} is missing", "row")
    return column


def _ids(role: str, column: pa.ChunkedArray, integer: pa.DataType) -> pa.ChunkedArray:
    """As integers where they fit, and otherwise as strings, like the same ids in a text file."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0):
        try:
            return column.cast(integer)
        except pa.ArrowInvalid:
            return column.cast(pa.large_string())
    if kind not in STRINGS:
        raise _wrong_type(role, column, "an integer or a string")
    return column


def _number(sources: pa.ChunkedArray, targets: pa.ChunkedArray) -> tuple[pd.Index, np.ndarray]:
    if all(pa.types.is_integer(column.type) for column in (sources, targets)):
        return parts.number_integers(np.append(sources.to_numpy(), targets.to_numpy()))
    chunks = [chunk.dictionary_encode() for chunk in sources.chunks + targets.chunks]
    words = pa.concat_arrays([chunk.dictionary.cast(pa.large_string()) for chunk in chunks])
    starts = np.cumsum([0, *(len(chunk.dictionary) for chunk in chunks)])
    indices = [chunk.indices.to_numpy() + starts[k] for k, chunk in enumerate(chunks)]
    encoded = words.dictionary_encode()
    # A categorical may list values that no row has.
    places, used = pd.factorize(encoded.indices.to_numpy()[np.concatenate(indices)])
    return parts.number_strings(places, encoded.dictionary.take(used))


def _weights(column: pa.ChunkedArray) -> np.ndarray:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    if not any(test(column.type) for test in tests):
        raise _wrong_type("weight", column, "a number")
    weights = column.cast(pa.float64(), safe=False).to_numpy()
    cells = pd.Series(weights, index=pd.RangeIndex(1, len(weights) + 1), copy=False)
    spelling.refuse(cells, ~np.isfinite(weights), "weight", "is not a finite number", "row")
    spelling.refuse(cells, weights < 0, "weight", "is negative", "row")
    return weights


def _wrong_type(role: str, column: pa.ChunkedArray, wanted: str) -> LineError:
    problem = f"has the type {column.type}, but must be {wanted}; convert the column"
    return LineError(1, f": the {role} {str(column[0])[:40]!r} {problem}", "row")
