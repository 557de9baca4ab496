"""A plan as text, for `gf.explain`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuflow_workers.calls import Consume, Feed, Host, MapBlocks, Tap
from gpuflow_workers.ir import Equation, Gather, Halo, Shadow, Shuffle, Var
from gpuflow_workers.messages import shadow_runs
from gpuflow_workers.plan import (
    Block,
    DeviceStep,
    HostCall,
    Merged,
    Plan,
    Repeat,
    Segment,
    Transfer,
    UserKernel,
)
from gpuflow_workers.ports import carried
from gpuflow_workers.splits import overlap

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
        self, matrices: Mapping[int, tuple[str, Sequence[Mapping[str, str]]]], hosts: set[int]
    ) -> Iterator[str]:
        """By input: how a matrix's halo is sent and each rank's formats, and what is synced in."""
        plan, typed = self._plan, self._printer.typed
        held = sum(var.nbytes(0) for var in plan.buffers if var.is_array)
        yield f"plan for {self._ranks} rank(s), with {held:,} bytes of arrays on rank 0"
        for position, var in enumerate(plan.inputs):
            if var.partition:
                yield f"matrix {typed(var)}, {var.partition.nnz:,} entries"
                (how, formats), halo = matrices[position], var.partition.halo
                yield f"  rows {var.partition.rows}"
                if halo.total:
                    yield f"  halos {halo}, {how}"
                chosen = Counter(pair for rank in formats for pair in rank.items())
                yield from (f"  {part}: {how} (on {n})" for (part, how), n in chosen.items())
            elif position in hosts:
                yield f"sync in {typed(var)}, {_nbytes(var):,} bytes"
            elif var.is_array:
                yield f"resident {typed(var)}"
        yield from self._block(plan.body)
        for var in plan.outputs:
            yield f"sync out or keep {typed(var)}, {_nbytes(var):,} bytes"

    def _block(self, block: Block) -> Iterator[str]:
        for item in block:
            match item:
                case Segment(steps):
                    for placed in steps:
                        yield from self._step(placed.step, placed.stream, placed.beside is not None)
                case HostCall():
                    yield self._call(item)
                case Repeat(body, _, swaps, run_length):
                    replayed = item.is_replayable(self._captures_transfers)
                    how = f"{run_length} iterations a run" if replayed else "driven by the host"
                    doubled = sum(bool(self._plan.buffers[home].shape) for home, _ in swaps)
                    yield f"loop, {how}, {doubled} double buffer(s)"
                    yield from (f"  {line}" for line in self._block(body))

    def _call(self, call: HostCall) -> str:
        names, typed = self._printer.names, self._printer.typed
        args = tuple(var for var in call.args if var.is_array)
        if isinstance(call.op, Feed | Tap):
            items, word = carried(call), "feed" if isinstance(call.op, Feed) else "tap"
            return f"{word} {', '.join(map(typed, items))}, {sum(map(_nbytes, items)):,} bytes"
        where = {Host: "on host", MapBlocks: "on each rank's rows", Consume: "ordered queue"}
        return f"{where[type(call.op)]}: {', '.join(map(typed, call.results))} from {names(args)}"

    def _step(self, step: DeviceStep, stream: int, beside: bool) -> Iterator[str]:
        if isinstance(step, Merged):
            yield f"one launch on stream {stream} of {len(step.members)} merged:"
            for member in step.members:
                yield from (f"  {line}" for line in self._step(member, stream, False))
            return
        if isinstance(step, Transfer):
            nbytes = sum(map(self._crossing, step.equations))
            bound = "up to " * any(isinstance(e.op, Shuffle) for e in step.equations)
            yield f"exchange on stream {stream}, {bound}{nbytes:,} bytes"
        elif step.split:
            reads, writes = (sum(1 for v in side if v.split) for side in (step.reads, step.writes))
            rows = f"{step.split.total:,} rows"
            early = ", starts while its halo travels" * beside
            yield f"kernel on stream {stream} over {rows}, reads {reads}, writes {writes}{early}"
        elif isinstance(step, UserKernel):
            yield f"kernel on stream {stream} over {step.writes[0].shape[0]:,} replicated rows"
        else:
            yield f"kernel on stream {stream} in one block"
        yield from (f"    {self._printer.equation(equation)}" for equation in step.equations)

    def _crossing(self, equation: Equation) -> int:
        """The bytes that leave a rank for another, over all ranks."""
        source, target = equation.args[-1], equation.result
        if isinstance(equation.op, Halo | Shuffle):
            return _nbytes(target)
        if isinstance(equation.op, Gather):
            return _nbytes(target) * (self._ranks - 1)
        rows = 0
        for rank in range(self._ranks):
            if isinstance(equation.op, Shadow) and source.split:
                sends, _ = shadow_runs(equation.op.shift, source.split, rank)
            else:
                has = source.rows(rank)
                sends = [(peer, overlap(has, target.rows(peer))) for peer in range(self._ranks)]
            rows += sum(run.stop - run.start for peer, run in sends if peer != rank)
        return rows * target.width * target.dtype.itemsize
