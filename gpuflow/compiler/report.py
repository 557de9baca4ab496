"""A plan as an outline, for `gf.explain`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuflow_workers.contract.analyses import Analysis, Formatted, Partition, PlacedRows, WalkedRows
from gpuflow_workers.contract.ir import Equation, Var
from gpuflow_workers.contract.ops.calls import Host, MapBlocks
from gpuflow_workers.contract.ops.sorts import Sort
from gpuflow_workers.contract.ops.transfers import TransferOp
from gpuflow_workers.contract.plan import (
    Block,
    DeviceStep,
    HostCall,
    Merged,
    Plan,
    Repeat,
    Segment,
    Standalone,
    Transfer,
    run_length,
)
from gpuflow_workers.contract.splits import Split

from ..ir.outline import Entry
from ..ir.printer import Printer


class Findings(NamedTuple):
    """What one analysis found, over all ranks."""

    sent: Split
    received: Split
    made: Split | None
    formats: Sequence[Mapping[str, str]]


def _inputs_in_loops(plan: Plan) -> dict[int, int]:
    """Maps the variables by which loops capture the plan's inputs to those inputs, by id."""
    owners = {plan.buffer_of[var.id]: var.id for var in plan.inputs}
    return {var: owners[buffer] for var, buffer in plan.buffer_of.items() if buffer in owners}


class Report:
    def __init__(
        self, plan: Plan, findings: Mapping[Analysis, Findings], captures_transfers: bool
    ) -> None:
        self._plan, self._findings, self._captures_transfers = plan, findings, captures_transfers
        self._sizes = plan.sizes.on_rank(0, findings)
        self._printer = Printer(_inputs_in_loops(plan), plan.inputs, self._sizes)

    def entries(self, hosts: set[int]) -> Iterator[Entry]:
        """The outline's entries. `hosts` has the positions of the inputs that are synced in."""
        plan, typed = self._plan, self._printer.typed
        arrays = (var for at, var in enumerate(plan.buffers) if at not in plan.unread)
        held = sum(self._sizes.var(var).nbytes(0) for var in arrays if var.is_array)
        memory = f"with {held:,} bytes of arrays on rank 0"
        yield Entry("plan", f"plan for {self._sizes.ranks} rank(s)", [memory])
        scalars = []
        for position, var in enumerate(plan.inputs):
            if var.is_pattern:
                yield self._pattern(position)
            elif position in hosts and not var.shape:
                scalars.append(var)
            elif position in hosts:
                yield Entry("sync", f"sync in {typed(var)}", [self._bytes(var)])
            elif var.is_array:
                yield Entry("resident", f"resident {typed(var)}")
        if scalars:
            yield Entry("sync", f"sync in {self._scalars(scalars)}", [self._bytes(*scalars)])
        yield from self._block(plan.body)
        for var in plan.outputs:
            yield Entry("sync", f"sync out or keep {typed(var)}", [self._bytes(var)])

    def _bytes(self, *variables: Var) -> str:
        return f"{sum(v.size * v.dtype.itemsize for v in map(self._sizes.var, variables)):,} bytes"

    def _scalars(self, scalars: list[Var]) -> str:
        if len(scalars) == 1:
            return self._printer.typed(scalars[0])
        first, *_, last = map(self._printer.name, scalars)
        return f"{len(scalars)} scalars ({first} to {last})"

    def _pattern(self, position: int) -> Entry:
        notes: list[str] = []
        facts = []
        for via, found in self._findings.items():
            rows = via.rows if isinstance(via, Formatted | WalkedRows) else via
            if isinstance(rows, PlacedRows) and rows.pattern == position:
                partition = rows.partition.resized(self._sizes)
                facts = [f"{partition.entries.total:,} entries"]
                notes += _notes(partition, found)
        children = [Entry("note", note) for note in dict.fromkeys(notes)]
        title = f"matrix {self._printer.typed(self._plan.inputs[position])}"
        return Entry("matrix", title, facts, children=children)

    def _block(self, block: Block) -> Iterator[Entry]:
        for item in block:
            match item:
                case Segment(steps):
                    for placed in steps:
                        yield self._step(placed.step, placed.stream, placed.beside is not None)
                case HostCall():
                    yield self._call(item)
                case Repeat(body, _, swaps):
                    how = f"{run_length(item.seconds(self._sizes))} iterations a run"
                    if not item.is_replayable(self._captures_transfers):
                        how = "driven by the host"
                    doubled = sum(bool(self._plan.buffers[first].shape) for first, _ in swaps)
                    facts = [how, f"{doubled} double buffer(s)"]
                    yield Entry("loop", "loop", facts, children=list(self._block(body)))

    def _call(self, call: HostCall) -> Entry:
        names, typed = self._printer.names, self._printer.typed
        if call.op.has_effect:
            items = ", ".join(map(typed, call.carried))
            return Entry("sync", f"{call.op.name} {items}", [self._bytes(*call.carried)])
        where = {Host: "on host", MapBlocks: "on each rank's rows", Sort: "sort"}.get(type(call.op))
        results, args = ", ".join(map(typed, call.results)), [v for v in call.args if v.is_array]
        return Entry("host", f"{where or 'ordered queue'}: {results} from {names(args)}")

    def _step(self, step: DeviceStep, stream: int, beside: bool) -> Entry:
        if isinstance(step, Merged):
            title = f"one launch on stream {stream} of {len(step.members)} merged:"
            members = [self._step(member, stream, False) for member in step.members]
            return Entry("kernel", title, children=members)
        equations = list(map(self._printer.equation, step.equations))
        if isinstance(step, Transfer):
            size = f"{sum(map(self._crossing, step.equations)):,} bytes"
            return Entry("exchange", f"exchange on stream {stream}", [size], equations)
        extent, facts = "in one block", []
        if step.split:
            reads, writes = (sum(1 for v in side if v.split) for side in (step.reads, step.writes))
            extent = f"over {self._sizes.split(step.split).total:,} rows"
            facts = [f"reads {reads}", f"writes {writes}"]
            facts += ["a team for each line"] * bool(any(e.lines for e in step.equations))
            facts += ["starts while its halo travels"] * beside
        elif isinstance(step, Standalone):
            shape = self._sizes.var(step.writes[0]).shape
            extent = f"over {shape[0]:,} replicated rows" if shape else "over a matrix's entries"
        return Entry("kernel", f"kernel on stream {stream} {extent}", facts, equations)

    def _crossing(self, equation: Equation) -> int:
        """The bytes that leave a rank for another, over all ranks."""
        assert isinstance(equation.op, TransferOp)
        source, result = map(self._sizes.var, (*equation.args, equation.result))
        return equation.op.crossing(self._sizes, source, result) * result.dtype.itemsize


def _notes(partition: Partition, found: Findings) -> Iterator[str]:
    yield f"rows {partition.rows}"
    if partition.halo:
        yield f"halos {found.received}, {partition.halo}"
    chosen = Counter(pair for rank in found.formats for pair in rank.items())
    yield from (f"{part}: {format} (on {n})" for (part, format), n in chosen.items())
