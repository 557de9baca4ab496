"""Finds the header of an edge list, if it has one, and the columns that hold the edges."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from .files import LineError, flags
from .layout import MOST_TITLES
from .spelling import is_label, is_number

Column = str | int | None
Chosen = dict[str, str | int]
"""The columns that the caller gave, by role."""

HEADER_SAMPLE = 100
_ENOUGH_ROWS = 2
"""It takes this many rows of one kind to cast doubt on a row above them that is unlike them."""
_CHOOSE = f"choose the columns with {flags(source=..., target=...)}"

ROLE_NAMES = {
    "source": re.compile(r"(source|src|from|origin)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
    "target": re.compile(r"(target|dst|to|dest|destination)[ _]?(node)?[ _]?(id)?", re.IGNORECASE),
}
_COUNTER_NAME = re.compile(r"(edge|row)?[ _]?(id|idx|index|no|nr)\.?|edge|row|#", re.IGNORECASE)


class ColumnChoice(NamedTuple):
    first: tuple[str, ...]
    """The cells of the first row."""
    positions: dict[str, int]
    """The positions of the source, the target and any weight."""
    header: bool | None
    """None if the first row is an edge only provided that one of its ids `recurs`."""

    def names(self) -> list[str]:
        return [self.first[k].strip() for k in self.positions.values()]

    def unused(self) -> list[str]:
        """The other columns, as `weight` would name them."""
        others = (k for k, cell in enumerate(self.first) if cell.strip())
        return [
            self.first[k].strip() if self.header else str(k)
            for k in others
            if k not in self.positions.values()
        ]


def choose(table: pd.DataFrame, chosen: Chosen, starts_here: bool) -> ColumnChoice:
    """Judges by the first row of a table and the `HEADER_SAMPLE` rows below it.

    `starts_here` is the caller's word that no titles are left above the table.
    """
    first, line = [cell.strip() for cell in table.iloc[0]], int(table.index[0])
    if len(first) < 2:
        raise ValueError(
            f"line {line} ({first[0][:40]!r}) has one column, but an edge needs two; "
            f"give {flags(separator=...)}, or skip a title with {flags(skip_rows=...)}"
        )
    named = any(is_name(column, first) for column in chosen.values())
    header = named or _has_header(table, first, chosen)
    positions = by_name(first, chosen) if header else _positions(chosen, first, header=False)
    edges = table.iloc[1 if header else 0 : 1 + HEADER_SAMPLE, list(positions.values())[:2]]
    labelled = named or _has_usual_names(first)
    if not labelled:
        _check_no_lone_cell(table.iloc[:MOST_TITLES], positions)
    if not starts_here:
        _check_no_heading(edges, labelled)
    if len(first) > 2 and not chosen.keys() & ROLE_NAMES and not _has_usual_names(first):
        _check_not_weights(edges)
        if 2 not in positions.values():
            _check_not_counted(table.iloc[1 : 1 + HEADER_SAMPLE, :3])
    return ColumnChoice(tuple(table.iloc[0]), positions, header)


def by_name(names: list[str], chosen: Chosen) -> dict[str, int]:
    """The positions of the roles among columns that are known to have names."""
    usual = {role: _usual(role, names) for role in ROLE_NAMES}
    # Behind two other columns, as in u,v,from,to, the usual names may mean something else.
    clear = all(len(found) == 1 for found in usual.values()) and min(usual.values())[0] < 2
    if clear and not chosen.keys() & ROLE_NAMES:
        chosen = {role: found[0] for role, found in usual.items()} | chosen
    positions = _positions(chosen, names, header=True)
    _check_defaults(names, {role: k for role, k in positions.items() if role not in chosen})
    has_spare = len(names) > len(positions) and not chosen.keys() & ROLE_NAMES
    if has_spare and _COUNTER_NAME.fullmatch(names[0]):
        raise ValueError(
            f"the source would be {names[0]!r} of {names}, which may number the rows; {_CHOOSE}"
        )
    return positions


def names_both_ends(names: list[str], chosen: Chosen) -> bool:
    """Whether the order of the columns has no say in which are the source and the target."""
    if not chosen.keys() & ROLE_NAMES:
        return _has_usual_names(names)
    return all(
        is_name(chosen[role], names) if role in chosen else _usual(role, names)
        for role in ROLE_NAMES
    )


def displaced(keys: list[str], names: list[str] | None) -> ValueError:
    """A column that became folders such as u=7 has left the file, and the others moved up."""
    if names:
        advice = f"{flags(source=..., target=...)} by name, from {names}"
    else:
        advice = f"{flags(source=0, target=1)} if the file holds both ends, or add a header"
    return ValueError(
        f"the column {keys[0]!r} is in the folders' names, so the first two in the file "
        f"may not be the source and the target; give {advice}"
    )


def is_header(chosen: Chosen, cells: list[str]) -> bool:
    """Whether the cells' names alone show that they are the header."""
    if _names(chosen):
        return holds_names(chosen, cells) and len(list(filter(None, cells))) > 1
    return _has_usual_names(cells)


def holds_names(chosen: Mapping[str, str | int], cells: list[str]) -> bool:
    """Whether columns are chosen by name, and the cells have all those names."""
    return bool(names := _names(chosen)) and all(_matches(name, cells) for name in names)


def _names(chosen: Mapping[str, str | int]) -> list[str]:
    """The chosen names, less those made of digits, which any row of data may hold."""
    return [each for each in chosen.values() if isinstance(each, str) and not each.isdecimal()]


def _usual(role: str, names: list[str]) -> list[int]:
    return [k for k, name in enumerate(names) if ROLE_NAMES[role].fullmatch(name)]


def _has_usual_names(names: list[str]) -> bool:
    return all(_usual(role, names) for role in ROLE_NAMES)


def is_name(column: str | int, first: list[str]) -> bool:
    """Whether the argument can only be a name. Digits may be: a year, say."""
    if not isinstance(column, str):
        return False
    return not column.isdecimal() or (column in first and int(column) >= len(first))


def _positions(chosen: Chosen, first: list[str], header: bool) -> dict[str, int]:
    positions = {"source": 0, "target": 1}
    positions |= {role: position(role, column, first, header) for role, column in chosen.items()}
    if len(set(positions.values())) < len(positions):
        raise ValueError(f"one column has two roles in {positions}; {_CHOOSE}")
    return positions


def position(role: str, column: str | int, first: list[str], header: bool) -> int:
    matches = _matches(str(column), first if header and isinstance(column, str) else [])
    matches = matches or [k for k in range(len(first)) if str(k) == str(column)]
    if len(matches) != 1:
        title = f"; skip a title with {flags(skip_rows=...)}" * ("" in first)
        raise ValueError(
            f"{flags(**{role: column})} matches {len(matches) or 'no'} columns; give a "
            f"name from {first} or a position from 0 to {len(first) - 1}{title}"
        )
    return matches[0]


def _matches(wanted: str, names: list[str]) -> list[int]:
    exact = [k for k, name in enumerate(names) if name == wanted]
    return exact or [k for k, name in enumerate(names) if name.lower() == wanted.lower()]


def _has_header(table: pd.DataFrame, first: list[str], chosen: Chosen) -> bool | None:
    if _has_usual_names(first):
        return True
    ends = list(_positions(chosen, first, header=False).values())[:2]
    ids, rest = [first[k] for k in ends], table.iloc[1 : 1 + HEADER_SAMPLE]
    numeric = [k for k in table if len(rest) and all(map(is_number, rest[k]))]
    if any(map(is_number, ids)):
        return False
    if any(is_label(first[k]) for k in numeric):
        return True
    return False if not all(ids) or chosen.keys() & {"source", "target"} else None


def recurs(choice: ColumnChoice, rows: pd.DataFrame) -> bool:
    """Whether one of the first row's ids is also an id in these rows."""
    ends = list(choice.positions.values())[:2]
    spellings = [*choice.names()[:2], *(choice.first[k] for k in ends)]
    return bool(rows[ends].isin(spellings).any(axis=None))


def undecided(choice: ColumnChoice, line: int) -> LineError:
    source, target = choice.names()[:2]
    return LineError(
        line,
        f" ({source}, {target}) may be a header or an edge; "
        f"for a header give {flags(source=source, target=target)}, "
        f"for an edge {flags(source=0, target=1)}, and for a title {flags(skip_rows=line)}",
    )


def _check_defaults(names: list[str], defaults: dict[str, int]) -> None:
    """A leading index or a swapped pair of columns would silently give another graph."""
    for role, k in defaults.items():
        fitting = [name for name in names if ROLE_NAMES[role].fullmatch(name)]
        if not names[k] or (fitting and names[k] not in fitting):
            raise ValueError(
                f"the {role} would be column {k} ({names[k]!r}) of {names}; "
                f"{_CHOOSE}, or skip a title with {flags(skip_rows=...)}"
            )


def _check_no_lone_cell(top: pd.DataFrame, positions: dict[str, int]) -> None:
    """Near the top it may be a title, or a sign of the wrong separator."""
    for line, row in top[(top != "").sum(axis=1) == 1].iterrows():
        if is_number("".join(row)) and line > top.index[0]:
            return  # A damaged edge, which its block reports.
        raise LineError(
            line,
            f": the {'target' if row[positions['source']] else 'source'} is missing; skip a "
            f"title with {flags(skip_rows=int(line))}, or give {flags(separator=...)}",
        )


def _check_no_heading(edges: pd.DataFrame, labelled: bool) -> None:
    """A row of units, or a title such as `Year 2024`, would pass for an edge."""
    rows = [[cell.strip() for cell in row] for row in edges.to_numpy()]
    count = max((k + 1 for k, row in enumerate(rows) if not all(map(is_number, row))), default=0)
    enough = len(rows) - _ENOUGH_ROWS - labelled
    k = count - 1 if 0 < count <= min(MOST_TITLES, enough) else 0
    if k >= enough:
        return
    words = k == count - 1 and all(rows[k]) and not any(map(is_number, rows[k]))
    if not (words or (not labelled and _is_odd_pair(rows[k], rows[k + 1 :]))):
        return
    line = int(edges.index[k])
    raise LineError(
        line,
        f" ({', '.join(rows[k]):.80}) is unlike the edges below it; give "
        f"{flags(skip_rows=line)} to start below it, or {flags(skip_rows=0)} to keep it",
    )


def _is_odd_pair(first: list[str], below: list[list[str]]) -> bool:
    """A word that does not recur and a number, one of them above a column of the other kind."""
    word, number = (1, 0) if is_number(first[0]) else (0, 1)
    is_word = is_label(first[word]) and first[word].rstrip(":,").isalpha()
    if not (is_word and is_number(first[number])) or any(first[word] in row for row in below):
        return False
    above_numbers = all(is_number(row[word]) for row in below)
    return above_numbers or not any(is_number(row[number]) for row in below)


def _check_not_weights(edges: pd.DataFrame) -> None:
    """Fractions beside a column of whole ids suggest that the weights come first."""
    whole = [edges[k].str.fullmatch(r"\s*-?\d+\s*").all() for k in edges]
    for role, k, other_is_whole in zip(ROLE_NAMES, edges, reversed(whole), strict=True):
        fractions = edges[k][edges[k].str.fullmatch(r"\s*-?\d*\.\d*[1-9]\d*\s*").to_numpy(bool)]
        if other_is_whole and len(fractions) and all(map(is_number, edges[k])):
            problem = (
                f"the {role} would be {fractions.iloc[0].strip()!r}, which looks like a weight"
            )
            raise LineError(fractions.index[0], f": {problem}; {_CHOOSE}")


def _check_not_counted(rows: pd.DataFrame) -> None:
    """A running number before two columns of words would give each edge a source of its own."""
    counts, *ends = (rows[k].str.strip() for k in rows)
    if len(rows) <= _ENOUGH_ROWS or not counts.str.fullmatch(r"[0-9]{1,18}").all():
        return
    are_words = all(cell and not is_number(cell) for end in ends for cell in end)
    if are_words and (counts.map(int).diff().iloc[1:] == 1).all():
        raise ValueError(f"the source would be column 0, which numbers the rows; {_CHOOSE}")


def check_not_repeated(choice: ColumnChoice, rows: pd.DataFrame) -> None:
    """Files that were joined end to end repeat their header, which would pass for an edge."""
    for line in rows.index[(rows.to_numpy() == choice.first[: rows.shape[1]]).all(axis=1)][:1]:
        raise LineError(line, " repeats the header; remove it, or rename the columns")
