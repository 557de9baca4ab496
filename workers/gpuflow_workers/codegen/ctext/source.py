"""Collects a kernel's text and the arguments that it will be launched with."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, lru_cache
from textwrap import dedent, indent
from typing import Any

import numpy as np

from ...contract.generic import Extent
from ...contract.ir import REGISTER_WIDTH
from ...contract.sizes import Late

ENDED = "limit && position >= *limit"
"""True if the kernel must do nothing, because its loop has ended; see `dialects`."""


@dataclass(frozen=True)
class Buffer:
    """An argument that is known only at launch. In a plan, it is the address of a buffer."""

    index: int


Word = int | Buffer | Late

ROOMY_ROW_BYTES = 64
"""Rows this wide need a `Grid.ROOMY`, since a few fill the registers that a thread usually has."""


class Grid(Enum):
    """How a kernel's blocks meet the device."""

    WAVE = auto()
    """No more blocks are launched than a GPU holds at once, and they stride over the rows."""
    ROOMY = auto()
    """A wave of half as many blocks, each with twice the registers."""
    CROWDED = auto()
    """A wave of at least one and a half times as many blocks, with fewer registers each."""
    EXACT = auto()
    """Every block is launched, so that two kernels can agree on what each block has."""
    MERGED = auto()
    """Every block is launched, and each runs by itself as a block of some member."""
    UNEVEN = auto()
    """Rows differ in work, so blocks are small, and go to whichever processor is free."""
    WHOLE = auto()
    """Every block is launched, with a whole multiprocessor and all of its shared memory."""


@dataclass(frozen=True)
class Code:
    """All that decides what a kernel compiles to."""

    parameters: tuple[tuple[str, str], ...]
    helpers: tuple[str, ...]
    body: str
    grid: Grid = Grid.WAVE
    name: str = field(default="kernel", compare=False)
    """For profilers."""
    resident: int = 0
    """If it is given, a GPU leaves registers for so many blocks on a processor."""

    def __hash__(self) -> int:
        """Only the body is hashed, since every launch hashes, and helpers can be hundreds."""
        return hash(self.body)


@dataclass(slots=True)  # it never changes, but every launch makes one, and freezing is slow
class Routine:
    code: Code
    arguments: tuple[Any, ...]
    """Integers and `Buffer`s. In a plan, these and the next two may be late."""
    blocks: int
    """The most blocks that it has work for."""
    is_light: bool = False
    """Whether its blocks are too short to be worth a CPU's other threads."""

    def resolved(self, words: Sequence[int]) -> list[int]:
        """Its arguments, given what each `Buffer` stands for."""
        return _resolved(self.arguments, words)


@dataclass(frozen=True)
class LibraryCall:
    """Takes a kernel's place. It runs even when its loop has ended, so it writes only scratch."""

    function: Callable[[Sequence[int], Any], None]
    """It is called with the arguments' values and the stream."""
    arguments: tuple[Any, ...]

    def resolved(self, words: Sequence[int]) -> list[int]:
        return _resolved(self.arguments, words)


def _resolved(arguments: Sequence[int | Buffer], words: Sequence[int]) -> list[int]:
    return [words[a.index] if isinstance(a, Buffer) else a for a in arguments]


@cache  # NumPy works a dtype's name out each time
def c_type(dtype: np.dtype) -> str:
    """Types go by their NumPy names, which the prelude defines."""
    return "bool8" if dtype.kind == "b" else dtype.name


@lru_cache(1 << 12)  # kernels have most of their lines in common
def _indented(text: str, depth: int) -> str:
    return indent(dedent(text).strip("\n").rstrip(), "  " * depth)


class Source:
    """Names are given in order of use, so that kernels of one structure have one text."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self.helpers: dict[str, str] = {}
        self._parameters: dict[Hashable, tuple[str, str, Word]] = {}
        self._names = 0

    def name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def pointer(self, dtype: np.dtype, address: Word, stem: str = "p", key: Hashable = None) -> str:
        key = (dtype, address) if isinstance(address, Buffer) else key or object()
        return self._parameter(key, f"{c_type(dtype)} *", stem, address)

    def integer(self, value: Word, key: Hashable = None, stem: str = "n") -> str:
        """A run-time integer. Uses with the same key share one parameter."""
        return self._parameter(object() if key is None else key, "int64 ", stem, value)

    def extent(self, value: int, is_literal: bool = True) -> str:
        """Short loops are unrolled; long ones serve every size with one kernel."""
        if type(value) is Extent:
            return self.integer(value, ("extent", value.factors, value.coefficient))
        is_short = is_literal and value <= REGISTER_WIDTH
        return str(value) if is_short else self.integer(value, ("extent", value))

    def _parameter(self, key: Hashable, type_: str, stem: str, value: Word) -> str:
        if key not in self._parameters:
            self._parameters[key] = (type_, self.name(stem), value)
        return self._parameters[key][1]

    def helper(self, name: str, definition: str) -> str:
        self.helpers.setdefault(name, definition)
        return name

    def write(self, text: str) -> None:
        self._lines.append(_indented(text, self._depth))

    @contextmanager
    def scope(self, opening: str = "") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}")

    def finish(
        self, blocks: int, grid: Grid = Grid.WAVE, name: str = "kernel", resident: int = 0
    ) -> Routine:
        parameters = self._parameters.values()
        code = Code(
            tuple((type_, name) for type_, name, _ in parameters),
            tuple(self.helpers.values()),
            "\n".join(self._lines),
            grid,
            name,
            resident,
        )
        return Routine(code, tuple(value for _, _, value in parameters), blocks)
