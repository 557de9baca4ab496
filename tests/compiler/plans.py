"""Gets at the plan of a sync point, and at the steps in it."""

from typing import NamedTuple
from unittest import mock

from gpuflow.array.array import as_value
from gpuflow.compiler.report import Report
from gpuflow.trace.evaluate import describe
from gpuflow_workers.contract.ops.elementwise import Map
from gpuflow_workers.contract.plan import (
    Merged,
    Plan,
    Segment,
    Transfer,
    loops_of,
    steps_of,
)
from gpuflow_workers.contract.sizes import Sizes


class Planned(NamedTuple):
    plan: Plan
    sizes: Sizes
    """With what the workers' analyses have found."""

    @property
    def loop(self):
        """The first that has no loop in it."""
        return next(loop for loop in loops_of(self.plan.body) if not any(loops_of(loop.body)))

    @property
    def outside(self):
        """The block of all that is in no loop."""
        return tuple(item for item in self.plan.body if isinstance(item, Segment))

    def passes(self, block, rows):
        """For each kernel over so many rows, how many split arrays it reads and writes."""
        return [
            sum(bool(var.split) for var in (*kernel.reads, *kernel.writes))
            for kernel in kernels(block)
            if kernel.split and self.sizes.split(kernel.split).total == rows
        ]

    def bytes_crossing(self, block):
        """For each transfer, over all ranks."""

        def crossing(equation):
            source, result = map(self.sizes.var, (*equation.args, equation.result))
            return equation.op.crossing(self.sizes, source, result) * result.dtype.itemsize

        return [sum(map(crossing, step.equations)) for step in transfers(block)]

    def double_buffers(self):
        return sum(bool(self.plan.buffers[first].shape) for first, _ in self.loop.swaps)

    def bytes_held(self):
        """By the arrays of rank 0."""
        buffers = (var for at, var in enumerate(self.plan.buffers) if at not in self.plan.unread)
        return sum(self.sizes.var(var).nbytes(0) for var in buffers if var.is_array)


def planned(*arrays):
    with mock.patch("gpuflow.engine.gangs.Report", wraps=Report) as report:
        describe(list(map(as_value, arrays)))
    plan, findings, _ = report.call_args.args
    return Planned(plan, plan.sizes.on_rank(0, findings))


def launches(block):
    return [step for step in steps_of(block) if not isinstance(step, Transfer)]


def kernels(block):
    """Those that share a launch count one by one."""
    members = (step.members if isinstance(step, Merged) else [step] for step in launches(block))
    return [kernel for each in members for kernel in each]


def transfers(block):
    return [step for step in steps_of(block) if isinstance(step, Transfer)]


def operations(steps):
    """The classes of their operations, and for those that are elementwise, the functions."""
    ops = (equation.op for step in steps for equation in step.equations)
    return [op.function if isinstance(op, Map) else type(op) for op in ops]
