"""A plan's kernels, written for one kind of matrices. Their sizes and addresses are late."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from ..codegen.costs import halo_bytes, label, most_rows, traffic
from ..codegen.ctext.source import Buffer, Code, LibraryCall, Routine, Source
from ..codegen.ctext.stand_ins import LateArray, stand_in
from ..codegen.launches import Launches, launches
from ..codegen.standalone import StandaloneLauncher
from ..contract.analyses import Analysis
from ..contract.ir import Var
from ..contract.plan import (
    Kernel,
    Merged,
    Plan,
    Segment,
    Standalone,
    Transfer,
    segments_of,
    steps_of,
)
from ..contract.sizes import Late, Sizes, count_of, late, rows_in
from ..devices.base import Device
from ..devices.stop_word import StopWord
from ..language.analysis import with_types
from ..language.faults import FAULT_WORDS
from ..language.operations import Launch
from ..language.typed import Loop, TypedFunction
from ..parts.merger import KernelMerger, PlanMember
from .evictable import Analysed
from .late_table import Getter, LateTable, getter
from .messages import Router
from .timeline import STAMP, STAMP_BYTES

CELL = 16
"""The bytes of the largest scalar."""
_ENDLESS = 1 << 62


class Launched(NamedTuple):
    what: Code | Callable[..., None]
    """A kernel, or a library's function."""
    words: Getter
    """Picks the number of blocks, whether they are light, and then the arguments."""


class ScalarInputs:
    def __init__(self, plan: Plan) -> None:
        self._positions = [at for at, var in enumerate(plan.inputs) if var.is_scalar]
        self._dtypes = [plan.inputs[at].dtype for at in self._positions]
        pairs = zip(self._positions, self._dtypes, strict=True)
        self._places = np.array(
            [at * CELL + k for at, t in pairs for k in range(t.itemsize)], np.intp
        )
        self.nbytes = len(self._places)

    def place(self, inputs: Sequence[Any], cells: np.ndarray) -> None:
        """Writes the scalars into the bytes of their cells, on the host."""
        values = map(np.asarray, map(inputs.__getitem__, self._positions), self._dtypes)
        cells[self._places] = np.frombuffer(b"".join(map(np.ndarray.tobytes, values)), np.uint8)


class Emitted:
    """A plan's kernels. While it is made, it is the `EmitContext` and the merger's `Memory`."""

    def __init__(
        self, plan: Plan, device: Device, sizes: Sizes, analysed: Mapping[Analysis, Analysed]
    ) -> None:
        self.plan, self.device = plan, device
        self.late = LateTable()
        self._scratch_bytes: list[Any] = []
        """The bytes of each scratch buffer. These follow the plan's own buffers."""
        self.constants: dict[Buffer, int] = {}
        """For each constant buffer, the place of its contents among the late numbers."""
        self.fault: Buffer | None = None
        """Where the `checked` kernels report a fault. It lies among the scalars."""
        self.checked: list[TypedFunction] = []
        self.stop_word: StopWord | None = None
        """Only a plan whose kernels poll has one."""
        self.has_peers = sizes.ranks > 1
        self.has_kernel_loops = _has_kernel_loops(plan)
        self._sizes = sizes
        self._decided: list[tuple[Late, Any]] = []
        self._stand_ins = {via: self._stand_in(via, each) for via, each in analysed.items()}
        self.limit = self.scratch(8)
        self.scalars = ScalarInputs(plan)
        first = len(plan.inputs)
        arrays = {at: v for at, v in enumerate(plan.buffers) if at >= first and not v.is_scalar}
        self.arrays = {at: var.dtype.itemsize for at, var in arrays.items()}
        """The item size of each array that a run allocates, by its buffer."""
        self.lengths = self._getter(map(count_of, arrays.values()))
        self.enter, self.advance = _limit_kernels()
        self.stamps = self.scratch(STAMP_BYTES) if plan.has_loops else None
        self.rows_and_halo_bytes = self._getter([most_rows(plan), halo_bytes(plan)])
        self.ranges = {id(step): device.named(label(step)) for step in steps_of(plan.body)}
        """By the id of a step, what names its launches for a profiler."""
        self.traffic = {
            id(each): self.late.place(traffic(steps_of((each,)))) for each in segments_of(plan.body)
        }
        transfers = (step for step in steps_of(plan.body) if isinstance(step, Transfer))
        self._routers = {id(step): Router(step, self) for step in transfers}
        self.routes = {step: self.late.place(each.route) for step, each in self._routers.items()}
        """By the id of a transfer, its route's place among the late numbers."""
        written: dict[int, Launches] = {}
        for segment in segments_of(plan.body):
            for placed in segment.steps:
                if not isinstance(placed.step, Transfer):
                    beside = None if placed.beside is None else segment.steps[placed.beside].step
                    assert isinstance(beside, Transfer | None)
                    written[id(placed.step)] = self._emit(placed.step, beside)
        self._stand_ins = {}  # a format that has no stand-in must be free to go
        self.scratch_bytes = self._getter(self._scratch_bytes)
        self.launches = {
            step: [list(map(self._launch, side)) for side in sides]
            for step, sides in written.items()
        }
        """A step's launches before its halo arrives, and after, by the step's id."""
        self.named = {id(each): self._named_by(each, written) for each in segments_of(plan.body)}
        """By the id of a segment, what picks the addresses that a graph of it holds."""
        routines = [routine for early, late_ in written.values() for routine in early + late_]
        routines += [self.enter, self.advance, STAMP] if self.stamps else []
        codes = [routine.code for routine in routines if isinstance(routine, Routine)]
        device.load(chain(codes, *(router.codes for router in self._routers.values())))

    def _getter(self, numbers: Iterable[Any]) -> Getter:
        return getter(list(map(self.late.place, numbers)))

    def _launch(self, routine: Routine | LibraryCall) -> Launched:
        buffers = len(self.plan.buffers) + len(self._scratch_bytes)
        grid = (routine.blocks, routine.is_light) if isinstance(routine, Routine) else (0, False)
        places = [
            word.index % buffers if type(word) is Buffer else buffers + self.late.place(word)
            for word in (*grid, *routine.arguments)
        ]
        return Launched(
            routine.code if isinstance(routine, Routine) else routine.function, getter(places)
        )

    def _named_by(self, segment: Segment, written: Mapping[int, Launches]) -> Getter:
        named = {self.limit.index}
        for step in steps_of((segment,)):
            named.update(self.plan.buffer_of[var.id] for var in step.reads + step.writes)
            if (router := self._routers.get(id(step))) and router.scratch:
                named.add(router.scratch.index)
            for routine in chain(*written.get(id(step), ())):
                named.update(a.index for a in routine.arguments if isinstance(a, Buffer))
        return getter(list(named))

    def serves(self, sizes: Sizes) -> bool:
        return all(question.value(sizes) == answer for question, answer in self._decided)

    def _stand_in(self, via: Analysis, analysed: Analysed) -> Any:
        numbers, words = count(), Late(lambda sizes: sizes.analysed[via].words)
        return stand_in(
            [analysed.parts, analysed.tables], lambda: Late(getitem, words, next(numbers))
        )

    def _emit(self, step: Kernel | Standalone | Merged, beside: Transfer | None) -> Launches:
        if isinstance(step, Kernel):
            return launches(step, beside, self)
        if isinstance(step, Standalone):
            return Launches([], step.op.routines(StandaloneLauncher(self), step.equation))
        merger, stages = KernelMerger(), []
        for member in step.members:
            *earlier, last = self._emit(member, None).late
            assert isinstance(last, Routine)
            stages += earlier
            merger.add(PlanMember(last, rows_in(member.split) if member.split else 0))
        return Launches([], [*stages, merger.link(self)])

    def constant(self, words: Any) -> Buffer:
        buffer = self.scratch(late(lambda array: array.nbytes, words))
        self.constants[buffer] = self.late.place(words)
        return buffer

    def buffer(self, var: Var) -> Buffer:
        return Buffer(self.plan.buffer_of[var.id])

    def parts(self, via: Analysis) -> dict[str, Any]:
        return self._stand_ins[via][0]

    def table(self, via: Analysis, name: str) -> LateArray:
        return self._stand_ins[via][1][name]

    def scratch(self, nbytes: Any) -> Buffer:
        self._scratch_bytes.append(nbytes)
        return Buffer(len(self.plan.buffers) + len(self._scratch_bytes) - 1)

    def faults(self, kernel: TypedFunction) -> Buffer:
        """Neighbouring cells, so that the copy of the scalars after each run brings them too."""
        self.checked.append(kernel)
        if not self.fault:
            self.fault, *_ = [self.scratch(CELL) for _ in range(8 * FAULT_WORDS // CELL)]
        return self.fault

    def stop_address(self) -> int:
        self.stop_word = self.stop_word or StopWord(self.device)
        return self.stop_word.address

    def decide(self, question: Any) -> Any:
        if type(question) is not Late:
            return question
        self._decided.append((question, answer := question.value(self._sizes)))
        return answer


def _has_kernel_loops(plan: Plan) -> bool:
    steps = (step for step in steps_of(plan.body) if not isinstance(step, Transfer))
    ops = (equation.op for step in steps for equation in step.equations)
    kernels = (with_types(op.function, op.types) for op in ops if isinstance(op, Launch))
    return any(isinstance(site, Loop) for typed in kernels for site in typed.sites)


def _limit_kernels() -> tuple[Routine, Routine]:
    """Kernels that set a loop's limit from its first condition, and lower it after a run."""
    enter, advance = Source(), Source()
    go = enter.pointer(np.dtype(bool), 0)
    enter.write(f"if (THREAD == 0) *limit = *{go} ? {_ENDLESS}LL : 0;")
    advance.write("if (THREAD == 0) *limit -= position;")
    return enter.finish(1), advance.finish(1)
