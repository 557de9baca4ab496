"""A plan as text, for `gf.explain`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuflow_workers.ir import Equation, Gather, Halo, Var
from gpuflow_workers.plan import Block, HostCall, Kernel, Plan, Repeat, Segment, Transfer

from ..ir.printer import Printer


def _nbytes(var: Var) -> int:
    return var.size * var.dtype.itemsize


class Report:
    def __init__(self, plan: Plan, ranks: int, captures_transfers: bool) -> None:
        self._captures_transfers = captures_transfers
        self._plan = plan
        self._ranks = ranks
        self._printer = Printer()

    def lines(
        self, formats: Mapping[int, Sequence[Mapping[str, str]]], hosts: set[int]
    ) -> Iterator[str]:
        """By input, `formats` has each rank's, and `hosts` has those to be synced in."""
        plan, typed = self._plan, self._printer.typed
        held = sum(var.nbytes(0) for var in plan.buffers if var.is_array)
        yield f"plan for {self._ranks} rank(s), with {held:,} bytes of arrays on rank 0"
        for position, var in enumerate(plan.inputs):
            if var.partition:
                yield f"matrix {typed(var)}, {var.partition.nnz:,} entries"
                yield f"  rows {var.partition.rows.sizes}, halos {var.partition.halo.sizes}"
                chosen = Counter(pair for rank in formats[position] for pair in rank.items())
                yield from (f"  {part}: {how} (on {n})" for (part, how), n in chosen.items())
            elif position in hosts:
                yield f"sync in {typed(var)}, {_nbytes(var):,} bytes"
            elif var.is_array:
                yield f"resident {typed(var)}"
        yield from self._block(plan.body)
        for var in plan.outputs:
            yield f"sync out or keep {typed(var)}, {_nbytes(var):,} bytes"

    def _block(self, block: Block) -> Iterator[str]:
        names = self._printer.names
        for item in block:
            match item:
                case Segment(steps):
                    for placed in steps:
                        yield from self._step(placed.step, placed.stream)
                case HostCall(_, _, args, results):
                    yield f"on host: {names(results)} from {names(args)}"
                case Repeat(body, _, swaps, run_length):
                    replayed = item.is_replayable(self._captures_transfers)
                    how = f"{run_length} iterations a run" if replayed else "driven by the host"
                    doubled = sum(bool(self._plan.buffers[home].shape) for home, _ in swaps)
                    yield f"loop, {how}, {doubled} double buffer(s)"
                    yield from (f"  {line}" for line in self._block(body))

    def _step(self, step: Kernel | Transfer, stream: int) -> Iterator[str]:
        if isinstance(step, Transfer):
            nbytes = sum(map(self._crossing, step.equations))
            yield f"exchange on stream {stream}, {nbytes:,} bytes"
        elif step.split:
            reads, writes = (sum(1 for v in side if v.split) for side in (step.reads, step.writes))
            rows = f"{step.split.total:,} rows"
            yield f"kernel on stream {stream} over {rows}, reads {reads}, writes {writes}"
        else:
            yield f"kernel on stream {stream} in one block"
        yield from (f"    {self._printer.equation(equation)}" for equation in step.equations)

    def _crossing(self, equation: Equation) -> int:
        """The bytes that leave a rank for another, over all ranks."""
        source, target = equation.args[-1], equation.result
        if isinstance(equation.op, Halo):
            return _nbytes(target)
        if isinstance(equation.op, Gather):
            return _nbytes(target) * (self._ranks - 1)
        rows = 0
        for rank in range(self._ranks):
            has, needs = source.rows(rank), target.rows(rank)
            kept = max(0, min(has.stop, needs.stop) - max(has.start, needs.start))
            rows += needs.stop - needs.start - kept
        return rows * target.width * target.dtype.itemsize
