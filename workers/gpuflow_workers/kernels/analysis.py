"""What a kernel does with arguments of given types."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .inference import infer
from .ir import Function, Line
from .typed import (
    Block,
    Invoke,
    Jump,
    Length,
    Load,
    Loop,
    Move,
    Overflow,
    Path,
    Reference,
    Store,
    TypedFunction,
    Value,
    blocks_in,
    steps,
)
from .types import DTYPES, ArrayOf, Record, Scalar, Type

_ASSUMED_TRIPS = 16
_MOST_UNROLLED_TRIPS = 64
_MOST_UNROLLED_STEPS = 2048


@dataclass(frozen=True)
class Summary:
    returns: Scalar | None
    """A path that returns nothing, where others return a value, counts as returning False."""
    reads: frozenset[Path]
    writes: Mapping[Path, str]
    """With a line that writes it."""
    elsewhere: Mapping[int, str]
    """The array arguments that may be indexed first by other than the first parameter, with a line
    that does so."""
    cost: int
    """Roughly how many operations a call takes."""


class _Access(NamedTuple):
    path: Path
    writes: bool
    row: int | None
    """The position of the parameter that is its first index, if one is."""


def analyse(function: Function, types: tuple[Type, ...]) -> Summary:
    return _summary(with_types(function, types))


def with_types(function: Function, types: tuple[Type, ...]) -> TypedFunction:
    for name, type_ in zip(function.parameters, types, strict=False):
        for part in dict(type_.fields).values() if isinstance(type_, Record) else [type_]:
            if part.dtype not in DTYPES:
                raise function.line.error(f"{name!r} holds {part.dtype}, which kernels cannot use")
            if isinstance(part, ArrayOf) and part.ndim < 1:
                raise function.line.error(f"{name!r} is an array with no axes; pass a number")
    typed = infer(function, tuple((type_, None) for type_ in types))
    _refuse_overflows(typed)
    return typed


@lru_cache(maxsize=1024)
def _refuse_overflows(typed: TypedFunction) -> None:
    for step in steps(typed.body):
        if isinstance(step, Overflow):
            raise step.line.error(step.reason)
        if isinstance(step, Invoke):
            _refuse_overflows(step.callee)


@lru_cache(maxsize=1024)
def _summary(typed: TypedFunction) -> Summary:
    # Reversed, so that the earliest line is the one that stays.
    accesses = list(_accesses(typed))[::-1]
    return Summary(
        typed.result.type if typed.result else None,
        frozenset(access.path for access, _ in accesses if not access.writes),
        {access.path: str(line) for access, line in accesses if access.writes},
        {a.path[0]: str(line) for a, line in accesses if len(a.path) == 1 and a.row != 0},
        max(1, _count(typed.body, executed=True)),
    )


def _accesses(typed: TypedFunction) -> Iterator[tuple[_Access, Line]]:
    positions = {p.number: k for k, p in enumerate(typed.parameters) if isinstance(p, Value)}

    def row(index: Value | Reference | None) -> int | None:
        return positions.get(index.number) if isinstance(index, Value) else None

    for step in steps(typed.body):
        if isinstance(step, Load | Store):
            place, writes = step.place, isinstance(step, Store)
            yield _Access(place.reference.path, writes, row(place.first_index)), place.line
        elif isinstance(step, Invoke):
            for inner, line in _accesses(step.callee):
                passed = step.arguments[inner.path[0]]
                assert isinstance(passed, Reference)
                path = passed.path if len(inner.path) == 1 else (passed.path[0], inner.path[1])
                index = None if inner.row is None else step.arguments[inner.row]
                yield _Access(path, inner.writes, row(index)), line


def unrolls(loop: Loop) -> bool:
    """An innermost loop may grow larger, since an array that it indexes can then be registers."""
    trips = loop.range.trips if loop.range else None
    if trips is None or trips > _MOST_UNROLLED_TRIPS:
        return False
    allowance = _MOST_UNROLLED_STEPS * (1 if _has_loop(loop.body) else 8)
    return trips * _count(loop.body, executed=False) <= allowance


def _has_loop(block: Block) -> bool:
    return any(
        isinstance(step, Loop) or (isinstance(step, Invoke) and _has_loop(step.callee.body))
        for step in steps(block)
    )


def _count(block: Block, executed: bool) -> int:
    """The operations that a call executes, or else those in its code once unrolled."""
    total = 0
    for step in block:
        if isinstance(step, Loop):
            trips = step.range.trips if step.range else None
            times = _ASSUMED_TRIPS if trips is None else trips
            total += (1 + _count(step.body, executed)) * (times if executed or unrolls(step) else 1)
        elif isinstance(step, Invoke):
            total += _count(step.callee.body, executed)
        elif not isinstance(step, Move | Jump | Length):
            total += 1 + sum(_count(inner, executed) for inner in blocks_in(step))
    return total
