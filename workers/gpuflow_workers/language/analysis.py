"""What a kernel does with arguments of given types."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from .inference import infer
from .ir import Function
from .typed import (
    Apply,
    Block,
    Branch,
    Choose,
    Load,
    Locate,
    Loop,
    Overflow,
    Path,
    Store,
    TypedFunction,
    Value,
    blocks_in,
    steps,
)
from .types import DTYPES, ArrayOf, Record, Type

_ASSUMED_TRIPS = 16
_MOST_UNROLLED_TRIPS = 64
_MOST_UNROLLED_STEPS = 2048


@dataclass(frozen=True)
class Summary:
    reads: frozenset[Path]
    writes: Mapping[Path, str]
    """What the kernel writes, each with a line that does so."""
    elsewhere: Mapping[int, str]
    """The array arguments that may be indexed first by other than the first parameter, with a line
    that does so."""
    at_row: frozenset[int]
    """Those that are indexed first by the first parameter, somewhere."""
    at_columns: frozenset[int]
    """Those of `elsewhere` whose other first indices are all columns of the kernel's row."""
    cost: int
    """Roughly how many operations a call takes."""


def analyse(function: Function, types: tuple[Type, ...]) -> Summary:
    return _summary(with_types(function, types))


def with_types(function: Function, types: tuple[Type, ...]) -> TypedFunction:
    for name, type_ in zip(function.parameters, types, strict=False):
        for part in dict(type_.fields).values() if isinstance(type_, Record) else [type_]:
            if part.dtype not in DTYPES:
                raise function.line.error(f"{name!r} holds {part.dtype}, which kernels cannot use")
            if isinstance(part, ArrayOf) and part.ndim < 1:
                raise function.line.error(f"{name!r} is an array with no axes; pass a number")
    typed = infer(function, types)
    _refuse_overflows(typed)
    return typed


@lru_cache(maxsize=1024)
def _refuse_overflows(typed: TypedFunction) -> None:
    for step in typed.sites:
        if isinstance(step, Overflow):
            raise step.line.error(step.reason)


@lru_cache(maxsize=1024)
def _summary(typed: TypedFunction) -> Summary:
    rows = [first.number for first in typed.parameters[:1] if isinstance(first, Value)]
    reads: set[Path] = set()
    writes: dict[Path, str] = {}
    elsewhere: dict[int, str] = {}
    at_row: set[int] = set()
    anywhere: set[int] = set()
    for step in typed.sites:
        if isinstance(step, Load | Store) and not step.place.reference.local_length:
            path, index, line = step.place.reference.path, step.place.first_index, step.place.line
            if isinstance(step, Load):
                reads.add(path)
            else:
                writes.setdefault(path, str(line))
            if not index or len(path) > 1:
                continue
            if index.number in rows:
                at_row.add(path[0])
                continue
            elsewhere.setdefault(path[0], str(line))
            if index.number not in typed.columns:
                anywhere.add(path[0])
    at_columns, cost = frozenset(elsewhere) - anywhere, max(1, _count(typed.body, executed=True))
    return Summary(frozenset(reads), writes, elsewhere, frozenset(at_row), at_columns, cost)


def unrolls(loop: Loop) -> bool:
    """An innermost loop may grow larger, since an array that it indexes can then be registers."""
    trips = loop.range.trips if loop.range else None
    if trips is None or trips > _MOST_UNROLLED_TRIPS:
        return False
    allowance = _MOST_UNROLLED_STEPS * (1 if _has_loop(loop.body) else 8)
    return trips * _count(loop.body, executed=False) <= allowance


def turn_cost(loop: Loop) -> int:
    """Roughly how many operations a turn takes."""
    return 1 + _count(loop.body, executed=True)


def _has_loop(block: Block) -> bool:
    return any(isinstance(step, Loop) for step in steps(block))


def _count(block: Block, executed: bool) -> int:
    """The operations that a call executes, or else those in its code once unrolled."""
    total = 0
    for step in block:
        if isinstance(step, Loop):
            trips = step.range.trips if step.range else None
            times = _ASSUMED_TRIPS if trips is None else trips
            total += (1 + _count(step.body, executed)) * (times if executed or unrolls(step) else 1)
        else:
            total += isinstance(step, Apply | Choose | Locate | Load | Store | Branch)
            total += sum(_count(inner, executed) for inner in blocks_in(step))
    return total
