"""A plan as an outline, for `gf.explain`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuflow_workers.contract.ir import Equation, Gather, Halo, Partition, Shadow, Shuffle, Var
from gpuflow_workers.contract.ops.calls import Consume, Feed, Host, MapBlocks, Tap
from gpuflow_workers.contract.plan import (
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
from gpuflow_workers.contract.splits import overlap
from gpuflow_workers.runtime.messages import shadow_runs
from gpuflow_workers.runtime.ports import carried

from ..ir.outline import Entry
from ..ir.printer import Printer

Formats = tuple[str, Sequence[Mapping[str, str]]]


def _nbytes(var: Var) -> int:
    return var.size * var.dtype.itemsize


def _bytes(*variables: Var) -> str:
    return f"{sum(map(_nbytes, variables)):,} bytes"


def _inputs_in_loops(plan: Plan) -> dict[int, int]:
    """A loop has variables of its own for the plan's inputs, in the same buffers."""
    owners = {plan.buffer_of[var.id]: var.id for var in plan.inputs}
    return {var: owners[buffer] for var, buffer in plan.buffer_of.items() if buffer in owners}


class Report:
    def __init__(self, plan: Plan, ranks: int, captures_transfers: bool) -> None:
        self._captures_transfers = captures_transfers
        self._plan = plan
        self._ranks = ranks
        self._printer = Printer(_inputs_in_loops(plan))

    def entries(self, matrices: Mapping[int, Formats], hosts: set[int]) -> Iterator[Entry]:
        """By input: how a matrix's halo is sent and each rank's formats, and what is synced in."""
        plan, typed = self._plan, self._printer.typed
        held = sum(var.nbytes(0) for var in plan.buffers if var.is_array)
        memory = f"with {held:,} bytes of arrays on rank 0"
        yield Entry("plan", f"plan for {self._ranks} rank(s)", [memory])
        scalars = []
        for position, var in enumerate(plan.inputs):
            if var.partition:
                yield self._matrix(var, var.partition, matrices[position])
            elif position in hosts and not var.shape:
                scalars.append(var)
            elif position in hosts:
                yield Entry("sync", f"sync in {typed(var)}", [_bytes(var)])
            elif var.is_array:
                yield Entry("resident", f"resident {typed(var)}")
        if scalars:
            yield Entry("sync", f"sync in {self._scalars(scalars)}", [_bytes(*scalars)])
        yield from self._block(plan.body)
        for var in plan.outputs:
            yield Entry("sync", f"sync out or keep {typed(var)}", [_bytes(var)])

    def _scalars(self, scalars: list[Var]) -> str:
        if len(scalars) == 1:
            return self._printer.typed(scalars[0])
        first, *_, last = map(self._printer.name, scalars)
        return f"{len(scalars)} scalars ({first} to {last})"

    def _matrix(self, var: Var, partition: Partition, prepared: Formats) -> Entry:
        how, formats = prepared
        notes = [f"rows {partition.rows}"]
        if partition.halo.total:
            notes.append(f"halos {partition.halo}, {how}")
        chosen = Counter(pair for rank in formats for pair in rank.items())
        notes += (f"{part}: {format} (on {n})" for (part, format), n in chosen.items())
        title, size = f"matrix {self._printer.typed(var)}", f"{partition.nnz:,} entries"
        return Entry("matrix", title, [size], children=[Entry("note", note) for note in notes])

    def _block(self, block: Block) -> Iterator[Entry]:
        for item in block:
            match item:
                case Segment(steps):
                    for placed in steps:
                        yield self._step(placed.step, placed.stream, placed.beside is not None)
                case HostCall():
                    yield self._call(item)
                case Repeat(body, _, swaps, run_length):
                    replayed = item.is_replayable(self._captures_transfers)
                    how = f"{run_length} iterations a run" if replayed else "driven by the host"
                    doubled = sum(bool(self._plan.buffers[home].shape) for home, _ in swaps)
                    facts = [how, f"{doubled} double buffer(s)"]
                    yield Entry("loop", "loop", facts, children=list(self._block(body)))

    def _call(self, call: HostCall) -> Entry:
        names, typed = self._printer.names, self._printer.typed
        args = tuple(var for var in call.args if var.is_array)
        if isinstance(call.op, Feed | Tap):
            items, word = carried(call), "feed" if isinstance(call.op, Feed) else "tap"
            return Entry("sync", f"{word} {', '.join(map(typed, items))}", [_bytes(*items)])
        where = {Host: "on host", MapBlocks: "on each rank's rows", Consume: "ordered queue"}
        results = ", ".join(map(typed, call.results))
        return Entry("host", f"{where[type(call.op)]}: {results} from {names(args)}")

    def _step(self, step: DeviceStep, stream: int, beside: bool) -> Entry:
        if isinstance(step, Merged):
            title = f"one launch on stream {stream} of {len(step.members)} merged:"
            members = [self._step(member, stream, False) for member in step.members]
            return Entry("kernel", title, children=members)
        equations = list(map(self._printer.equation, step.equations))
        if isinstance(step, Transfer):
            nbytes = sum(map(self._crossing, step.equations))
            bound = "up to " * any(isinstance(e.op, Shuffle) for e in step.equations)
            size = f"{bound}{nbytes:,} bytes"
            return Entry("exchange", f"exchange on stream {stream}", [size], equations)
        extent, facts = "in one block", []
        if step.split:
            reads, writes = (sum(1 for v in side if v.split) for side in (step.reads, step.writes))
            extent = f"over {step.split.total:,} rows"
            facts = [f"reads {reads}", f"writes {writes}"]
            facts += ["starts while its halo travels"] * beside
        elif isinstance(step, UserKernel):
            extent = f"over {step.writes[0].shape[0]:,} replicated rows"
        return Entry("kernel", f"kernel on stream {stream} {extent}", facts, equations)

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
