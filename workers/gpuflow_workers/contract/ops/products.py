"""Operations over a sparse matrix, which is a pattern and a vector of values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ...support.settings import FORMATS
from ..analyses import (
    COLUMNS,
    ENTRIES,
    ROWS,
    STORED_ENTRIES,
    STORED_ROWS,
    Analysis,
    Formatted,
    Partition,
    PlacedRows,
    StoredRows,
)
from ..errors import InputError
from ..ir import REPLICATED, AnalysedOp, Axis, Equation, Layout, Op, StandaloneOp, Var
from ..rules import ROW, Index, Launcher, Namer, Placer, Writer
from .transfers import received

PLAIN_CSR = "csr"
"""Multiplies the CSR arrays directly, while a format would not repay its preparation."""
BY_LANES = "lanes"
"""The same for rows known to be of middling length, each of which gets several lanes of a GPU."""
UNFORMATTED = PLAIN_CSR, BY_LANES
QUICK = "quick"
"""Like "auto", but for a few dozen products, which repay only the simplest preparation."""
_TYPICAL_HALO = 1024


def checked_format(name: str, on_cpu: bool = False) -> str:
    if name not in FORMATS:
        raise InputError(f"a matrix's format must be one of {', '.join(FORMATS)}, not {name!r}")
    if name == "cusparse" and on_cpu:
        raise InputError('the cusparse format needs the cuda device; on the CPU, use "auto"')
    return name


class Semiring(NamedTuple):
    """A row's result is the fold by `add` of `multiply(entry, x[column])`.

    Both are ufuncs by name. `multiply` may also be "first" or "second", which ignore an operand.
    """

    add: str = "add"
    multiply: str = "multiply"

    def identity(self, dtype: np.dtype) -> Any:
        """The result for an empty row."""
        if self.add in ("fmin", "fmax") and dtype.kind == "f":
            return dtype.type(np.nan)  # or a row of NaN alone would give an infinity
        if self.add in ("minimum", "fmin", "maximum", "fmax"):
            is_least = self.add in ("minimum", "fmin")
            if dtype.kind == "i":
                return dtype.type(np.iinfo(dtype).max if is_least else np.iinfo(dtype).min)
            return dtype.type(is_least if dtype.kind == "b" else np.inf if is_least else -np.inf)
        if self == ("add", "second") and dtype.kind in "fc":
            return -dtype.type(0)  # or adding it to an array would change a -0.0 there
        return np.array(getattr(np, self.add).identity).astype(dtype)[()]


ARITHMETIC = Semiring()


def _by_rows(pattern: Any, terms: np.ndarray, semiring: Semiring) -> np.ndarray:
    shape = (pattern.shape[0], *terms.shape[1:])
    result, is_filled = np.full(shape, semiring.identity(terms.dtype)), np.diff(pattern.indptr) > 0
    add = getattr(np, semiring.add)
    dtype = None if semiring.add.startswith("logical") else terms.dtype
    folded = add.reduceat(terms, pattern.indptr[:-1][is_filled], dtype=dtype)
    result[is_filled] = add(result[is_filled], folded)
    return result


def _matrix_faults(equation: Equation) -> Iterator[str]:
    pattern, values, *_ = equation.args
    if not pattern.is_pattern or len(values.shape) != 1:
        yield "its first operands are not a pattern and its values"
    elif equation.result.shape[0] != pattern.shape[0]:
        yield "the result does not have the matrix's rows"


@dataclass(frozen=True)
class Product(Op):
    """Takes `(pattern, values, x)`, and multiplies a vector or an (n, k) array, in `x`'s dtype."""

    format: str
    semiring: Semiring = ARITHMETIC
    is_placed = False

    def faults(self, equation: Equation) -> Iterator[str]:
        yield from _matrix_faults(equation)
        pattern, _, x = equation.args
        if x.shape != pattern.shape[1:] + equation.result.shape[1:]:
            yield "the operand does not have the matrix's columns"

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        pattern, values, x = args
        if self.semiring == ARITHMETIC:
            return csr_array((values, pattern.indices, pattern.indptr), pattern.shape) @ x
        values = values.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
        terms = getattr(np, self.semiring.multiply)(values, x[pattern.indices])
        return _by_rows(pattern, terms.astype(x.dtype), self.semiring)

    def multiplied(self, equation: Equation) -> Iterable[Var]:
        return equation.args[:1]

    def bound(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        pattern, values, x = equation.args
        pairs = (equation.result, ROWS), (x, COLUMNS), (values, ENTRIES)
        return [[(pattern, axis), (var, 0)] for var, axis in pairs]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        x, result = equation.args[2], equation.result
        return [[(result, axis), (x, axis)] for axis in range(1, len(x.shape))]

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (pattern, values, x), result = equation.args, equation.result
        number, _, partition = placer.pattern(pattern)
        assert partition
        via: Analysis = (rows := PlacedRows(number, partition, self.format == BY_LANES))
        format = self.format
        if format == PLAIN_CSR and self.semiring == ARITHMETIC:
            format = placer.format_in_use(pattern, values) or format
        if result.width > placer.narrow and format not in UNFORMATTED:
            format = PLAIN_CSR  # beside so many columns, the matrix's own bytes hardly count
        if format not in UNFORMATTED and (position := placer.resident(values)) is not None:
            via, args = Formatted(rows, format, values.dtype, position), []
        else:
            args = [placer.coerce(values, Layout(0, partition.entries))]
            if format not in UNFORMATTED:
                via = Formatted(rows, format, values.dtype, None, args[0].id)
                args = [placer.emit(Refill(via), args, (), bool, REPLICATED)]
        op = RowProduct(via, self.semiring, bool(args), bool(partition.halo))
        args.append(x := placer.coerce(x, Layout(0, partition.columns)))
        if partition.halo:
            args.append(halo_of(placer, x, via, partition))
        return [placer.emit(op, args, result.shape, result.dtype, Layout(0, partition.rows))]

    def text(self, namer: Namer, equation: Equation) -> str:
        pattern, values, x = map(namer.name, equation.args)
        return f"{pattern}({values}) {_sign(self.semiring)} {x}"


def halo_of(placer: Placer, x: Var, via: Analysis, partition: Partition) -> Var:
    """Emits the exchange of the halo of `x`, which is split like the matrix's columns."""
    return received(placer, x, via, _TYPICAL_HALO, is_halo=True, packs=partition.halo == "packed")


def _sign(semiring: Semiring) -> str:
    return "@" if semiring == ARITHMETIC else f"{semiring.add}.{semiring.multiply}"


class _OfStoredRows(Op):
    """Takes `(pattern, values)`, and gives a number for each row, with no halo or preparation."""

    is_placed = False

    def faults(self, equation: Equation) -> Iterator[str]:
        return _matrix_faults(equation)

    def bound(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        pattern, values = equation.args
        pairs = (equation.result, STORED_ROWS), (values, STORED_ENTRIES)
        return [[(pattern, axis), (var, 0)] for var, axis in pairs]

    def aligned(self, equation: Equation) -> Iterable[Sequence[Axis]]:
        return ()

    def place(self, placer: Placer, equation: Equation) -> Sequence[Var]:
        (pattern, values), result = equation.args, equation.result
        number, stored, _ = placer.pattern(pattern)
        values = placer.coerce(values, Layout(0, stored.entries))
        op, layout = self.lowered(StoredRows(number)), Layout(0, stored.rows)
        return [placer.emit(op, [values], result.shape, result.dtype, layout)]

    def lowered(self, via: StoredRows) -> Op:
        raise NotImplementedError


@dataclass(frozen=True)
class RowReduce(_OfStoredRows):
    """The fold of each row's values, in the result's dtype."""

    combine: str

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        return _by_rows(args[0], args[1].astype(equation.result.dtype), self._semiring)

    @property
    def _semiring(self) -> Semiring:
        return Semiring(self.combine, "first")

    def lowered(self, via: StoredRows) -> Op:
        return RowProduct(via, self._semiring, True, False)


@dataclass(frozen=True)
class Diagonal(_OfStoredRows):
    """Each row's entry in the column of its own number, or zero."""

    def interpret(self, equation: Equation, args: list[Any]) -> Any:
        pattern, values = args
        diagonal = csr_array((values, pattern.indices, pattern.indptr), pattern.shape).diagonal()
        return np.pad(diagonal, (0, pattern.shape[0] - len(diagonal)))

    def lowered(self, via: StoredRows) -> Op:
        return FindDiagonal(via)


@dataclass(frozen=True)
class _OverRows(AnalysedOp):
    def faults(self, equation: Equation) -> Iterator[str]:
        if not all(var.split and not var.axis for var in (equation.args[-1], equation.result)):
            yield "it is not split by rows"

    def gathers(self, equation: Equation) -> bool:
        return True


@dataclass(frozen=True)
class FindDiagonal(_OverRows):
    """A `Diagonal`, by a binary search of each row."""

    def element(self, writer: Writer, equation: Equation, index: Index) -> str:
        starts, columns = (writer.table(self.via, name) for name in ("indptr", "places"))
        low, high = writer.let(f"{starts}[{ROW}]"), writer.let(f"{starts}[{ROW} + 1]")
        own, stop = writer.let(writer.id_of(ROW)), writer.let(high)
        writer.statement(f"""
            while ({low} < {high}) {{
              const int64 middle = ({low} + {high}) / 2;
              if ({columns}[middle] < {own}) {low} = middle + 1; else {high} = middle;
            }}
        """)
        found, zero = writer.element(equation.args[0], [low]), equation.result.dtype
        return f"{low} < {stop} && {columns}[{low}] == {own} ? {found} : {writer.constant(0, zero)}"

    def text(self, namer: Namer, equation: Equation) -> str:
        return f"diagonal({_matrix_text(namer, self.via, equation.args[0])})"


@dataclass(frozen=True)
class RowProduct(_OverRows):
    """A product with a rank's rows of an analysed matrix. `operands` sorts out its arguments."""

    semiring: Semiring
    has_values: bool
    has_halo: bool

    def operands(self, equation: Equation) -> tuple[Var | None, Var | None, Var | None]:
        """The values (or `Refill`'s result), `x` and its halo. Any that is absent is None."""
        args: list[Var | None] = [*[None] * (not self.has_values), *equation.args, None, None]
        return args[0], args[1], args[2]

    def write(self, writer: Writer, equation: Equation) -> None:
        writer.product(equation)

    def word(self, equation: Equation) -> str:
        return {"first": "row sums", "second": "scatter"}.get(self.semiring.multiply, "product")

    def text(self, namer: Namer, equation: Equation) -> str:
        values, *vectors = self.operands(equation)
        matrix, operands = _matrix_text(namer, self.via, values), filter(None, vectors)
        return f"{matrix} {_sign(self.semiring)} {' and '.join(map(namer.name, operands))}".strip()


def _matrix_text(namer: Namer, via: Any, values: Var | None) -> str:
    if hasattr(via, "ids"):
        return f"segments({namer.input(via.ids)})"
    pattern = namer.input(getattr(via, "rows", via).pattern)
    return f"{pattern}({namer.name(values) if values else namer.input(via.values)})"


def needs_halo(equation: Equation) -> bool:
    return isinstance(equation.op, RowProduct) and equation.op.has_halo


@dataclass(frozen=True)
class Refill(AnalysedOp, StandaloneOp):
    """Writes values into a format. Its result holds nothing, and orders the products after it."""

    def faults(self, equation: Equation) -> Iterator[str]:
        if not equation.args[0].split:
            yield "the values are not split with the rows"

    def routines(self, launcher: Launcher, equation: Equation) -> list[Any]:
        return launcher.refill(self.via, equation.args[0])

    def word(self, equation: Equation) -> str:
        return "refill"
