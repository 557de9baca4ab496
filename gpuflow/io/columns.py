"""Finds the header of an edge list, if it has one, and the columns that hold the edges."""

import re
from typing import NamedTuple

import pandas as pd

from gpuflow.io.files import LineError
from gpuflow.io.tables import is_label, is_number

Column = str | int | None
Chosen = dict[str, str | int]
"""The columns that the caller gave, by role."""

HEADER_SAMPLE = 100

ROLE_NAMES = {
    "source": re.compile(r"(source|src|from|origin)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
    "target": re.compile(r"(target|dst|to|dest|destination)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
}


class Choice(NamedTuple):
    first: tuple[str, ...]
    """The cells of the first row."""
    positions: dict[str, int]
    """Those of the source, the target and any weight."""
    header: bool | None
    """None if the first row is an edge only provided that one of its ids `recurs`."""

    def names(self) -> list[str]:
        return [self.first[k].strip() for k in self.positions.values()]


def choose(table: pd.DataFrame, chosen: Chosen) -> Choice:
    """Judges by the first row of a table and the `HEADER_SAMPLE` rows below it."""
    first = [cell.strip() for cell in table.iloc[0]]
    if len(first) < 2:
        raise ValueError(
            f"line {table.index[0]} ({first[0][:40]!r}) has one column; an edge "
            "needs two, separated by a comma, semicolon, tab or space"
        )
    named = any(_is_name(column, first) for column in chosen.values())
    header = named or _has_header(table, first, chosen)
    positions = by_name(first, chosen) if header else _positions(chosen, first, header=False)
    return Choice(tuple(table.iloc[0]), positions, header)


def by_name(names: list[str], chosen: Chosen) -> dict[str, int]:
    """The positions of the roles among columns that are known to have names."""
    positions = _positions(chosen, names, header=True)
    _check_defaults(names, {role: k for role, k in positions.items() if role not in chosen})
    return positions


def _is_name(column: str | int, first: list[str]) -> bool:
    """Whether the argument can only be a name. Digits may be: a year, say."""
    if not isinstance(column, str):
        return False
    return not column.isdecimal() or (column in first and int(column) >= len(first))


def _positions(chosen: Chosen, first: list[str], header: bool) -> dict[str, int]:
    positions = {"source": 0, "target": 1}
    for role, column in chosen.items():
        matches = _matches(str(column), first if header and isinstance(column, str) else [])
        matches = matches or [k for k in range(len(first)) if str(k) == str(column)]
        if len(matches) != 1:
            raise ValueError(
                f"{role}={column!r} matches {len(matches) or 'no'} columns; give a "
                f"name from {first} or a position from 0 to {len(first) - 1}"
            )
        positions[role] = matches[0]
    if len(set(positions.values())) < len(positions):
        raise ValueError(f"one column has two roles in {positions}; give both source and target")
    return positions


def _matches(wanted: str, names: list[str]) -> list[int]:
    exact = [k for k, name in enumerate(names) if name == wanted]
    return exact or [k for k, name in enumerate(names) if name.lower() == wanted.lower()]


def _has_header(table: pd.DataFrame, first: list[str], chosen: Chosen) -> bool | None:
    if all(any(map(pattern.fullmatch, first)) for pattern in ROLE_NAMES.values()):
        return True
    ends = list(_positions(chosen, first, header=False).values())[:2]
    ids, rest = [first[k] for k in ends], table.iloc[1 : 1 + HEADER_SAMPLE]
    numeric = [k for k in table if len(rest) and all(map(is_number, rest[k]))]
    if any(map(is_number, ids)):
        return False
    if any(is_label(first[k]) for k in numeric):
        return True
    return False if not all(ids) or chosen.keys() & {"source", "target"} else None


def recurs(choice: Choice, rows: pd.DataFrame) -> bool:
    """Whether one of the first row's ids is also an id in these rows."""
    ends = list(choice.positions.values())[:2]
    spellings = [*choice.names()[:2], *(choice.first[k] for k in ends)]
    return bool(rows[ends].isin(spellings).any(axis=None))


def undecided(choice: Choice, line: int) -> LineError:
    source, target = choice.names()[:2]
    return LineError(
        line,
        f" ({source}, {target}) may be a header or an edge; "
        f"for a header give source={source!r} and target={target!r}, "
        "for an edge give source=0 and target=1",
    )


def _check_defaults(names: list[str], defaults: dict[str, int]) -> None:
    """A leading index or a swapped pair of columns would silently give another graph."""
    for role, k in defaults.items():
        fitting = [name for name in names if ROLE_NAMES[role].fullmatch(name)]
        if not names[k] or (fitting and names[k] not in fitting):
            raise ValueError(
                f"the {role} would be column {k} ({names[k]!r}) of {names}; "
                "give source and target to choose the columns, or start a title with '# '"
            )


def check_not_repeated(choice: Choice, rows: pd.DataFrame) -> None:
    """Files that were joined end to end repeat their header, which would pass for an edge."""
    for line in rows.index[(rows.to_numpy() == choice.first).all(axis=1)][:1]:
        raise LineError(line, " repeats the header; remove it, or rename the columns")
