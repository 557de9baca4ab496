"""Joins independent kernels into one launch, over the concatenation of their blocks.

A table on the device starts with the place of each block's record. A member's record has its
branch, its first block, its number of blocks and its arguments. A balanced if/else tree leads to
the branch. Members with the same code share a function, and a branch too, unless they name
different buffers: those move between launches, so they are parameters and not in the table.

Each member's text is a function of its own block number, so its barriers and reductions work as
they do in a launch of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...contract.sizes import late
from .source import Buffer, Code, Grid, Routine, Source, Word

_Branch = tuple[Code, tuple[Buffer | None, ...]]
_HEADER = 3
_LIGHT_ROWS = 8192


def merge(members: Sequence[Routine], rows: Any, constant: Callable[[Any], Word]) -> Routine:
    """`rows` are those of all the members. `constant` gives the table a place on the device.

    If the members have late arguments, the table is late too.
    """
    branches: dict[_Branch, int] = {}
    records = []
    for member in members:
        buffers = tuple(a if isinstance(a, Buffer) else None for a in member.arguments)
        branch = branches.setdefault((member.code, buffers), len(branches))
        known = (a for a in member.arguments if not isinstance(a, Buffer))
        records.append(late(lambda *words: words, branch, member.blocks, *known))

    source = Source()
    table = source.pointer(np.dtype(np.int64), constant(late(_table, *records)))
    functions: dict[Code, str] = {}
    for code, _ in branches:
        if code not in functions:
            functions[code] = _define(source, code)
    with source.scope("EACH_MERGED_BLOCK"):
        source.write(f"""
            const int64 *record = {table} + READ_OFTEN({table} + block);
            const int branch = record[0], own_block = block - record[1], own_blocks = record[2];
        """)
        calls = [_call(source, functions[code], code, buffers) for code, buffers in branches]
        _tree(source, calls, 0)
    blocks = late(lambda *each: sum(each), *(member.blocks for member in members))
    is_light = late(lambda count: count < _LIGHT_ROWS, rows)
    return replace(source.finish(blocks, Grid.MERGED, "merged"), is_light=is_light)


def _table(*members: tuple[int, ...]) -> np.ndarray:
    """Each member is its branch, its blocks and its arguments."""
    total = sum(blocks for _, blocks, *_ in members)
    places: list[int] = []
    records: list[int] = []
    for branch, blocks, *known in members:
        record = [branch, len(places), blocks, *known]
        places += [total + len(records)] * blocks
        records += record
    return np.array(places + records, np.int64)


def _define(source: Source, code: Code) -> str:
    for helper in code.helpers:
        source.helper(helper, helper)
    name = source.name("member")
    own = "".join(f", {type_}{parameter}" for type_, parameter in code.parameters)
    shared = "int64 *limit, int64 position, int block, int blocks"
    return source.helper(name, f"FUNCTION void {name}({shared}{own}) {{\n{code.body}\n}}")


def _call(source: Source, function: str, code: Code, buffers: Sequence[Buffer | None]) -> str:
    arguments, word = ["limit", "position", "own_block", "own_blocks"], _HEADER
    for (type_, _), buffer in zip(code.parameters, buffers, strict=True):
        value = source.integer(buffer, buffer) if buffer else f"READ_OFTEN(record + {word})"
        arguments.append(f"({type_.strip()}){value}")
        word += not buffer
    return f"{function}({', '.join(arguments)});"


def _tree(source: Source, calls: Sequence[str], first: int) -> None:
    if len(calls) == 1:
        source.write(calls[0])
        return
    half = len(calls) // 2
    with source.scope(f"if (branch < {first + half})"):
        _tree(source, calls[:half], first)
    with source.scope("else"):
        _tree(source, calls[half:], first + half)
