"""Finds the header of an edge list, if it has one, and the columns that hold the edges."""

import re

import pandas as pd

from gpuflow.io.tables import is_label, is_number

Column = str | int | None

ROLE_NAMES = {
    "source": re.compile(r"(source|src|from|origin)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
    "target": re.compile(r"(target|dst|to|dest|destination)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
}


def choose(
    table: pd.DataFrame, source: Column, target: Column, weight: Column
) -> tuple[dict[str, int], bool]:
    """The positions of `source`, `target` and any `weight`, and whether there is a header."""
    first = [cell.strip() for cell in table.iloc[0]]
    if len(first) < 2:
        raise ValueError(
            f"line {table.index[0]} ({first[0][:40]!r}) has one column; an edge "
            "needs two, separated by a comma, semicolon, tab or space"
        )
    given = {"source": source, "target": target, "weight": weight}
    chosen = {role: column for role, column in given.items() if column is not None}
    named = any(_is_name(column, first) for column in chosen.values())
    header = named or _has_header(table, first, chosen)
    positions = _positions(chosen, first, header)
    if header:
        _check_defaults(first, {role: k for role, k in positions.items() if role not in chosen})
        _check_not_repeated(table)
    return positions, header


def _is_name(column: str | int, first: list[str]) -> bool:
    """Whether the argument can only be a name. Digits may be: a year, say."""
    if not isinstance(column, str):
        return False
    return not column.isdecimal() or (column in first and int(column) >= len(first))


def _positions(chosen: dict[str, str | int], first: list[str], header: bool) -> dict[str, int]:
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


def _has_header(table: pd.DataFrame, first: list[str], chosen: dict[str, str | int]) -> bool:
    if all(any(map(pattern.fullmatch, first)) for pattern in ROLE_NAMES.values()):
        return True
    ends = list(_positions(chosen, first, header=False).values())[:2]
    ids, rest = [first[k] for k in ends], table.iloc[1:]
    numeric = [k for k in table if len(rest) and all(map(is_number, rest[k].iloc[:100]))]
    if any(map(is_number, ids)):
        return False
    if any(is_label(first[k]) for k in numeric):
        return True
    recurs = rest[ends].isin([*ids, *table.iloc[0, ends]]).any(axis=None)
    if recurs or not all(ids) or chosen.keys() & {"source", "target"}:
        return False
    raise ValueError(
        f"line {table.index[0]} ({', '.join(ids)}) may be a header or an edge; "
        f"for a header give source={ids[0]!r} and target={ids[1]!r}, "
        "for an edge give source=0 and target=1"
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


def _check_not_repeated(table: pd.DataFrame) -> None:
    """Files that were joined end to end repeat their header, which would pass for an edge."""
    cells = table.to_numpy()
    for line in table.index[(cells == cells[0]).all(axis=1)][1:2]:
        raise ValueError(f"line {line} repeats the header; remove it, or rename the columns")
