"""Decides how each equation over row-major arrays runs, since a thread for each row would not do.

Most join a sweep by *lines*, in which a team of threads shares the last axis. A dense product goes
to BLAS, and a sum over the rows that has many results gets kernels of its own.
"""

from dataclasses import replace

from gpuflow_workers.contract.ir import (
    REGISTER_WIDTH,
    Axes,
    Equation,
    Kind,
    Layout,
    Lines,
    Rows,
    Var,
    is_short_line,
)
from gpuflow_workers.contract.ops.dense_products import MatMul, as_matrices
from gpuflow_workers.contract.ops.elementwise import Map, identity
from gpuflow_workers.contract.ops.products import RowProduct
from gpuflow_workers.contract.ops.reductions import FEW_TERMS, FoldRows, Reduce

from ..ir.program import Program
from .builder import Builder, fresh, rewrite


def assign_lines(program: Program, narrow: int) -> Program:
    return rewrite(program, _Assigner(narrow).assign)


class _Assigner:
    def __init__(self, narrow: int) -> None:
        self._narrow = narrow
        self._of_lines: dict[Var, Lines] = {}
        """Results with one value for each line, whose readers may as well join the same sweep."""

    def assign(self, builder: Builder, equation: Equation) -> None:
        op = equation.op
        if op.kind is not Kind.FUSED or not equation.rows:
            builder.keep(equation)
        elif isinstance(op, Reduce) and not op.limits:
            self._reduce(builder, equation, op)
        elif isinstance(op, RowProduct) and equation.result.width > self._narrow:
            args = (self._row_major(builder, x) if x.shape[1:] else x for x in equation.args)
            builder.keep(replace(equation, args=tuple(args), lines=_each_element(equation)))
        else:
            self._keep(builder, equation, self._as_guest(equation))

    def _keep(self, builder: Builder, equation: Equation, lines: Lines | None = None) -> None:
        is_own = equation.result.row_major and not (
            equation.crosses_rows or equation.op.is_in_place
        )
        equation = replace(equation, lines=lines or (_each_element(equation) if is_own else None))
        if equation.lines and equation.is_for_each_line and equation.has_short_lines:
            self._of_lines[equation.result] = equation.lines
        builder.keep(equation)

    def _as_guest(self, equation: Equation) -> Lines | None:
        """The sweep that a function of per-line values can join, such as the log of a row's sum."""
        for var in equation.args if isinstance(equation.op, Map) else ():
            if lines := self._of_lines.get(var):
                *stack, _ = shape = lines.shape
                if equation.result.shape in ((*stack,), (*stack, 1)):
                    return Lines(shape, (*range(len(stack)), None))
        return None

    def _map(self, builder: Builder, op: Map, x: Var, result: Var) -> Var:
        rows = Rows(x.axis, x.split) if x.split else None
        self.assign(builder, Equation(op, (x,), (result,), rows))
        return result

    def _row_major(self, builder: Builder, x: Var) -> Var:
        copy = fresh(x).laid_out(Layout(x.axis, x.split, row_major=True))
        return x if x.row_major else self._map(builder, identity(len(x.shape)), x, copy)

    def _reduce(self, builder: Builder, equation: Equation, op: Reduce) -> None:
        assert equation.rows
        result, kept = equation.result, len(equation.result.shape)
        if _suits_blas(equation, op):
            args = [self._for_blas(builder, equation, at) for at in range(2)]
            builder.keep(Equation(MatMul(op, equation.rows), tuple(args), equation.results))
            return
        lines = _of_a_whole_operand(equation, op)
        last = lines.labels[-1] if lines else None
        if not equation.crosses_rows:
            if lines and last is not None and last >= kept and len(op.over) > 1:
                self._in_two_steps(builder, equation, op, last)
            elif last == kept or not result.row_major:
                self._keep(builder, equation, lines if last == kept else None)
            else:  # a small factor, as C in `X @ C`, is read along the result's lines
                pairs = zip(equation.args, op.axes, strict=True)
                factors = (
                    self._row_major(builder, x) if axes[1:] == (kept - 1,) and not x.split else x
                    for x, axes in pairs
                )
                self._keep(builder, replace(equation, args=tuple(factors)))
        elif lines and (not kept or _is_sum_of_columns(equation, lines)):
            self._keep(builder, equation, lines)
        elif kept and any(x.row_major and x.axis < len(x.shape) - 1 for x in equation.args):
            builder.keep(Equation(FoldRows(op, equation.rows), equation.args, (result,)))
        else:
            builder.keep(equation)

    def _for_blas(self, builder: Builder, equation: Equation, position: int) -> Var:
        """Returns an operand in the result's dtype, conjugated if the product calls for that."""
        x, dtype = equation.args[position], equation.result.dtype
        copy = identity(len(x.shape))
        if x.dtype != dtype:
            x = self._map(builder, copy, x, replace(fresh(x), dtype=dtype))
        if not position and isinstance(equation.op, Reduce) and equation.op.function == "vdot":
            x = self._map(builder, Map("conjugate", copy.axes), x, fresh(x))
        return x

    def _in_two_steps(self, builder: Builder, equation: Equation, op: Reduce, last: int) -> None:
        """Emits a reduction in two steps: along the lines first, and then over the other axes."""
        assert equation.rows
        extents, result = equation.extents, equation.result
        left = [label for label in range(len(extents)) if label != last]
        renamed = {label: at for at, label in enumerate([*left, last])}
        axes = tuple(tuple(a if a is None else renamed[a] for a in each) for each in op.axes)
        shape = tuple(extents[label] for label in left)
        partial = replace(fresh(result), shape=shape, layout=Layout(*equation.rows))
        partial = partial.laid_out(Layout(*equation.rows, partial.width > self._narrow))
        first = Reduce(op.combine, op.function, axes, (extents[last],))
        rest = Reduce(op.combine, "copy", (tuple(range(len(shape))),), shape[len(result.shape) :])
        self.assign(builder, Equation(first, equation.args, (partial,), equation.rows))
        self.assign(builder, Equation(rest, (partial,), (result,), equation.rows))


def _each_element(equation: Equation) -> Lines:
    return Lines(equation.result.shape, tuple(range(len(equation.result.shape))))


def _of_a_whole_operand(equation: Equation, op: Reduce) -> Lines | None:
    """The sweep over a row-major operand that has all the labels, if there is one."""
    needed = {label for label, extent in enumerate(equation.extents) if extent != 1}

    def is_whole(x: Var, axes: Axes) -> bool:
        return bool(x.row_major and x.split) and axes[-1] is not None and needed <= set(axes)

    pairs = zip(equation.args, op.axes, strict=True)
    return next((Lines(x.shape, axes) for x, axes in pairs if is_whole(x, axes)), None)


def _is_sum_of_columns(equation: Equation, lines: Lines) -> bool:
    assert equation.rows
    is_short = is_short_line(lines.shape, lines.labels.index(equation.rows.label))
    return is_short and len(equation.result.shape) == 1 and lines.labels[-1] == 0


def _suits_blas(equation: Equation, op: Reduce) -> bool:
    """Whether a product goes to BLAS.

    With few terms, or few results of a sum over the rows, a fused kernel moves fewer bytes.
    """
    assert equation.rows
    if op.function == "copy" or equation.result.dtype.kind not in "fc":
        return False
    if not (found := as_matrices(equation, op, equation.rows)):
        return False
    stack, m, n, k = (found.extent(equation, group) for group in found[:4])
    if found.stack:
        return stack > 0 and min(m, n, k) > REGISTER_WIDTH
    if equation.crosses_rows:
        return m * n > 2 * REGISTER_WIDTH or any(x.row_major for x in equation.args)
    return k > (FEW_TERMS if equation.result.row_major else REGISTER_WIDTH)
