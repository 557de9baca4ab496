"""A sweep over lines, each of which a team of threads takes a *tile* at a time.

On a GPU a team is a few lanes of a warp, which take the tile's values in turn, so that their loads
coalesce. A block's teams have neighbouring lines, which a stencil finds in the cache. On a CPU a
team is one thread, whose loop over the tile the compiler vectorises.

In the code, `line` is the team's line, `tile` its first column, and `v` counts a thread's values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from operator import eq
from typing import Any

from ...contract.sizes import late
from .dialects import WARP
from .source import Source

_LONG_TILE = 128
_EACH = 4
"""The values that a thread takes of a tile, where there is a choice."""
_COALESCED_BYTES = 64


def _tile_of(typical: int) -> int:
    """The power of two that holds every extent with this typical size."""
    return 1 << max(0, int(typical) - 1).bit_length()


class Teams:
    OF_A_VALUE = "column", "down"
    """The positions that are defined only inside `each_value`."""

    def __init__(
        self,
        source: Source,
        shape: Sequence[Any],
        most: int | None,
        itemsize: int,
        decide: Callable[[Any], Any],
    ) -> None:
        """The `shape` may be late. With a typical length for `most`, a tile is a whole line.

        Lines that fill it get a kernel of their own, which is simpler. `decide` says if they do.
        """
        if most is not None and decide(late(eq, most, _tile_of(most))):
            shape = [*shape[:-1], _tile_of(most)]
        self._source, self._shape = source, [late(int, extent) for extent in shape]
        self.is_whole = most is not None
        tile = _LONG_TILE if most is None else _tile_of(most)
        self.most_lanes = min(max(tile // _EACH, _COALESCED_BYTES // max(4, itemsize)), tile, WARP)
        self._tile, self.most_each = tile, tile // self.most_lanes
        self.lanes, self.each = f"TEAM({self.most_lanes})", f"({tile} / TEAM({self.most_lanes}))"
        # Unsigned, or a GPU's compiler works out each value's address anew.
        self._lane = f"(int)((uint32)THREAD % {self.lanes})"
        self.extents = [
            str(n) if type(n) is int else source.integer(n, key) for n, key in self._keyed(shape)
        ]
        self.length = self.extents[-1]

    def _keyed(self, shape: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """An extent shares its parameter with the strides of the arrays."""
        for given, n in zip(shape, self._shape, strict=True):
            factors = getattr(given, "factors", None)
            yield n, factors and ("extent", factors, given.coefficient)

    @property
    def work(self) -> Any:
        """The number of values, padded to whole tiles, for `Device.blocks_for`."""
        *stack, length = self._shape
        return prod(stack) * ((length + (self._tile - 1)) // self._tile) * self._tile

    @contextmanager
    def each_line(self, walks: bool = False) -> Iterator[list[str]]:
        """Gives a value's position along each axis. If a team `walks`, it has all of its tiles."""
        source, (*stack, length) = self._source, self.extents
        lines, teams = " * ".join(["(int64)1", *stack]), f"(THREADS / {self.lanes})"
        tiles = (
            f"({length} > 0)"
            if self.is_whole
            else f"(({length} - 1 + {self._tile}) / {self._tile})"
        )
        source.write(f"const int64 lines = {lines}, tiles = {1 if walks else tiles};")
        with source.scope(f"EACH_ITEM(item, (lines + {teams} - 1) / {teams} * tiles)"):
            group = "item" if walks or self.is_whole else "item / tiles"
            source.write(f"""
                const int64 group = {group}, wanted = group * {teams} + THREAD / {self.lanes};
                const int64 line = WITHIN(wanted, lines);
                const int lane = {self._lane}, is_line = IS_WITHIN(wanted, lines);
            """)
            if not walks or self.is_whole:
                first = 0 if self.is_whole else f"(item - group * tiles) * {self._tile}"
                source.write(f"const int tile = {first};")
            names, rest = [source.name("at") for _ in stack], "line"
            for name, extent in zip(names[:0:-1], stack[:0:-1], strict=True):
                source.write(f"const int {name} = {rest} % {extent};")
                rest = f"{rest} / {extent}"
            for name in names[:1]:
                source.write(f"const int {name} = {rest};")
            yield [*names, "column"]

    @property
    def walk(self) -> str:
        """Opens the loop of a team that has all of its line's tiles."""
        return f"for (int tile = 0; tile < {self.length}; tile += {self._tile})"

    @contextmanager
    def each_value(self, tile: str = "tile") -> Iterator[None]:
        """Inside, `column` is a value's place in its line, and `is_value` says if it has one."""
        length = self.length
        with self._source.scope(f"EACH_IN_TILE(v, {self.each}, {length} - {tile})"):
            self._source.write(f"""
                const int place = {tile} + v * {self.lanes} + {self._lane};
                const int column = WITHIN(place, (int){length});
                const int is_value = IS_WITHIN(place, (int){length});
            """)
            yield

    @property
    def each_cell(self) -> str:
        """Opens a loop over a thread's values, in turn."""
        return f"EACH_CELL(v, {self.each}, {self.length})"

    def filled(self, type_: str, value: str) -> str:
        """Declares an array with a cell for each of a thread's values."""
        name = self._source.name("cells")
        self._source.write(f"""
            {type_} {name}[{self.each}];
            {self.each_cell} {name}[v] = {value};
        """)
        return name


class Columns(Teams):
    """A GPU's sweep in which no threads work together. Each has a few values down the first axis.

    So no lane is idle, whatever the lines' length, and those values share their other positions.
    """

    def __init__(self, source: Source, shape: Sequence[Any]) -> None:
        super().__init__(source, shape, None, 8, bool)
        self.is_whole = True
        self.most_each = min(_EACH, shape[0]) if type(shape[0]) is int and shape[0] else _EACH
        self.each = self.length = str(self.most_each)

    @property
    def work(self) -> Any:
        return prod(self._shape)

    @contextmanager
    def each_line(self, walks: bool = False) -> Iterator[list[str]]:
        source, (rows, *others) = self._source, self.extents
        count = " * ".join([f"(((int64){rows} + {self.each} - 1) / {self.each})", *others])
        with source.scope(f"EACH_ROW(int64, item, {count})"):
            names = [source.name("at") for _ in others]
            source.write("const int is_line = 1;\nuint64 rest = item, next;")
            for name, extent in zip(names[::-1], others[::-1], strict=True):
                source.write(f"""
                    next = rest / (uint32){extent};
                    const int {name} = rest - next * {extent};
                    rest = next;
                """)
            source.write(f"const int top = rest * {self.each};")
            yield ["down", *names]

    @contextmanager
    def each_value(self, tile: str = "tile") -> Iterator[None]:
        rows = self.extents[0]
        with self._source.scope(f"UNROLL for (int v = 0; v < {self.each}; v++)"):
            self._source.write(f"const int is_value = top + v < (int){rows};")
            self._source.write(f"const int down = LESSER(top + v, (int){rows} - 1);")
            yield
