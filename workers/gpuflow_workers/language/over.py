"""A kernel with its size and its arguments, and what must be checked as it runs."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..codegen.ctext.source import Routine, Source
from ..contract.errors import InputError
from ..devices.base import Device
from ..support.arrays import is_cupy
from ..support.settings import whole_number
from . import claims
from .analysis import analyse, with_types
from .arguments import ArgumentForm, Words, argument_names, as_argument, is_array
from .bounds import LENGTH
from .emit import claims_type, define
from .ir import Function
from .polls import write_watch
from .proofs import ArgumentFacts, Proof, prove
from .races import ByteLayout, Races, find_races
from .typed import Load, Path, Store, TypedFunction
from .types import ROW


class Use(NamedTuple):
    """An array that a kernel reads or writes, and the memory that it covers."""

    name: str
    memory: np.ndarray
    """Where the array lies. If that is on a GPU, it must not be read."""
    start: int
    stop: int
    writes: bool

    def conflicts(self, other: "Use") -> bool:
        near = self.start < other.stop and other.start < self.stop
        return (
            near and (self.writes or other.writes) and np.shares_memory(self.memory, other.memory)
        )


class Checker(Protocol):
    """The memory in which a launch makes its checks."""

    device: Device
    fault_at: int
    stop_at: int

    def take_claims(self, words: int) -> int:
        """The address of so many words of claims, which no other member has."""


class Over:
    """`for i in range(size): function(i, *args)`."""

    def __init__(self, function: Function, size: int, args: Sequence[Any]) -> None:
        self.size = whole_number("size", size, least=0)
        if self.size > LENGTH.high:
            raise InputError(f"size must be at most {LENGTH.high:,}, not {self.size:,}")
        self._args = tuple(args)  # their words are valid only while they live
        names = argument_names(function, len(args))
        self._arguments = list(map(as_argument, names, args))
        types = (ROW, *(form.type for form, _ in self._arguments))
        self.typed, summary = with_types(function, types), analyse(function, types)
        self.gpus = {arg.device.id if is_cupy(arg) else None for arg in args if is_array(arg)}
        self.uses: dict[int, Use] = {}
        """The arrays that the kernel uses, by their positions among its arguments."""
        for position, (name, arg) in enumerate(zip(names, args, strict=True), 1):
            writes = (position,) in summary.writes
            if writes and isinstance(arg, np.ndarray) and not arg.flags.writeable:
                raise InputError(f"{name} is read-only, at {summary.writes[position,]}")
            if self.size and (writes or (position,) in summary.reads) and arg.size:
                memory = _memory(arg)
                self.uses[position] = Use(name, memory, *byte_bounds(memory), writes)
        proof = prove(self.typed, self._given())
        self._checks, self._races = proof.checks, self._find_races(proof)
        self.polls = proof.polls
        claimed = {self.uses[k].name: self.uses[k].memory for k in self._races.claimed}
        self.claim_words, self._claims = claims.lay_out(claimed)

    def _given(self) -> ArgumentFacts:
        integers: list[tuple[int, int]] = []
        shapes: list[tuple[Path, tuple[int, ...]]] = []
        for position, (arg, (form, words)) in enumerate(
            zip(self._args, self._arguments, strict=True), 1
        ):
            if is_array(arg):
                shapes.append(((position,), arg.shape))
            elif form.type.dtype.kind in "iu":
                integers.append((position, int(np.array(words).view(form.type.dtype)[0])))
        return ArgumentFacts(self.size, tuple(integers), tuple(shapes))

    def _find_races(self, proof: Proof) -> Races:
        uses = self.uses
        layouts = {
            position: ByteLayout(use.memory.itemsize, use.memory.shape, use.memory.strides)
            for position, use in uses.items()
        }
        aliases = {
            (a, b): uses[b].memory.ctypes.data - uses[a].memory.ctypes.data
            for a, b in combinations(uses, 2)
            if uses[a].conflicts(uses[b])
        }
        races = find_races(self.typed, proof, layouts, aliases)
        if not self.typed.function.checked:
            return races._replace(claimed=())
        if races.claimed and self.size > claims.MOST_CALLS:
            raise InputError(
                f"calls for different i may use one cell of {uses[races.claimed[0]].name}, which "
                f"can be checked for up to {claims.MOST_CALLS:,} calls; launch it in parts"
            )
        return races

    @property
    def may_fail(self) -> bool:
        return bool(self._checks or self._races.claimed)

    def sites(self) -> Iterator[int]:
        """The sites at which the kernel may fail."""
        yield from sorted(self._checks)
        for site, step in enumerate(self.typed.sites):
            if (
                isinstance(step, Load | Store)
                and step.place.reference.path[0] in self._races.claimed
            ):
                yield site

    def routine(self, memory: Checker) -> Routine:
        device, fault = memory.device, memory.fault_at
        claims_at = memory.take_claims(self.claim_words)
        forms = tuple(form for form, _ in self._arguments)
        routine = _over_range(self.typed, forms, self._checks, self._races, self.polls)
        words = [fault, self.size, *(word for _, own in self._arguments for word in own)]
        for position in self._races.claimed:
            use = self.uses[position]
            start, strides = self._claims[use.name]
            words += [claims_at + start * claims.CLAIM.itemsize, *use.memory.shape, *strides]
        words.append(memory.stop_at)
        return Routine(routine.code, tuple(routine.resolved(words)), device.blocks_for(self.size))


@lru_cache(4096)
def _over_range(
    typed: TypedFunction,
    forms: tuple[ArgumentForm, ...],
    checks: frozenset[int],
    races: Races,
    polls: frozenset[int],
) -> Routine:
    source = Source()
    words = Words(source)
    fault, size = words.pointer(np.int64), words.integer()
    forms += tuple(ArgumentForm(claims_type(typed.types[position])) for position in races.claimed)
    arguments = [fault, "NOT_NEGATIVE(i)", *map(words.value, forms)]
    function = define(source, typed, checks, races, polls=polls)
    unless_failed = f"if (!*{fault})" if checks or races.claimed or polls else ""
    with source.scope("EACH_BLOCK"), source.scope(unless_failed):
        if polls:
            arguments.append(write_watch(source, fault, words.pointer(np.int64)))
        source.write(f"EACH_ROW(int64, i, {size}) {function}({', '.join(arguments)});")
    return source.finish(1)


def _memory(array: Any) -> np.ndarray:
    if not is_cupy(array):
        return array
    interface = {"shape": array.shape, "typestr": array.dtype.str, "strides": array.strides}
    where = {**interface, "data": (array.data.ptr, True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=where))
