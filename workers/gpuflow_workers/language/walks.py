"""The C of a kernel's walk along its row of a matrix.

An entry has a *place*, which counts through the rank's own columns and then through its halo. An
array that stays split is read at the place, and the user's id of the column is looked up from it.
"""

from typing import NamedTuple

from ..codegen.ctext.source import Source, c_type
from .types import MatrixOf


class MatrixRow(NamedTuple):
    """One row of a matrix, as C expressions."""

    start: str
    stop: str
    length0: str
    length1: str
    first_id: str
    """The id of place 0, if there is no table of `ids`."""
    ids: str
    """Null if the ids follow one another."""
    order: str
    """The entries by rising id within each row. It is null if they lie so."""
    places: str
    values: str

    def value(self, source: Source, type_: MatrixOf) -> str:
        """Declares it, and returns its name."""
        name = source.name("matrix")
        source.write(f"const {row_type(source, type_)} {name} = {{{', '.join(self)}}};")
        return name


def row_type(source: Source, type_: MatrixOf) -> str:
    name = f"matrix_{type_.dtype.name}"
    return source.helper(
        name,
        "typedef struct { int64 start, stop, length0, length1, first_id; "
        f"const int64 *ids, *order; const int32 *places; const {c_type(type_.dtype)} *values; "
        f"}} {name};",
    )


def load_entry(row: str, position: str, place: str, column: str, value: str) -> str:
    """A statement that sets the last three. C drops the load of whichever is not used."""
    return (
        f"{{ const int64 entry = {row}.order ? {row}.order[{position}] : {position}; "
        f"{place} = {row}.places[entry]; {value} = {row}.values[entry]; "
        f"{column} = {row}.ids ? {row}.ids[{place}] : {row}.first_id + {place}; }}"
    )


def through_halo(near: str, far: str, place: str, others: list[str]) -> str:
    """An element of an array whose own rows are `near`, and whose halo is `far`."""

    def address(array: str, first: str) -> str:
        terms = (f"{at} * {array}.stride{k}" for k, at in enumerate([first, *others]))
        return f"{array}.data + {' + '.join(terms)}"

    beyond = address(far, f"({place} - {near}.length0)")
    return f"*({place} < {near}.length0 ? {address(near, place)} : {beyond})"
