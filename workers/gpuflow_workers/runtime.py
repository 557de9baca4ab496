"""What a worker keeps between gangs, and the two jobs that a gang can run."""

import threading
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from . import halo
from .cache import CSRCache
from .devices import open_device
from .errors import Error
from .executable import Executable
from .executor import Executor
from .frame import Frame, flatten
from .gang import Gang
from .ir import Split, Var
from .lru import Recent
from .metrics import Metrics
from .plan import Plan
from .streams import StreamPool
from .transports.base import Transport

_KEPT_PLANS = 128


class Runtime:
    def __init__(self, kind: str, threads: int) -> None:
        self.metrics = Metrics()
        self.device = open_device(kind, threads, self.metrics)
        self.streams = StreamPool(self.device)
        self.cache = CSRCache(self.device)
        self.arrays: dict[str, Any] = {}
        self.executables: Recent[Executable] = Recent(_KEPT_PLANS)
        self._lock = threading.RLock()

    def perform(self, job: "Job", gang: Gang, transport: Transport) -> Any:
        with self._lock, self.device.active():
            self.metrics.gangs += 1
            return job.perform(self, gang, transport)

    def release(self, key: str) -> None:
        """Any thread may call it: a running plan holds what it uses."""
        self.arrays.pop(key, None)
        self.cache.matrices.pop(key, None)

    def release_all(self, prefix: str) -> None:
        for key in [*self.arrays, *self.cache.matrices]:
            if key.startswith(prefix):
                self.release(key)

    def stats(self) -> dict[str, int]:
        arrays = {id(array): array.nbytes for array in list(self.arrays.values())}
        self.metrics.array_bytes = sum(arrays.values())
        self.metrics.matrix_bytes = self.cache.nbytes
        return asdict(self.metrics)


@dataclass(frozen=True)
class MatrixSummary:
    sent: int
    received: int
    formats: dict[str, str]


@dataclass(frozen=True)
class Prepare:
    """Builds the halo and the formats of a rank's rows of a matrix."""

    key: str
    block: csr_array
    columns: Split

    @property
    def nbytes(self) -> int:
        return self.block.data.nbytes + self.block.indices.nbytes + self.block.indptr.nbytes

    def perform(self, runtime: Runtime, gang: Gang, transport: Transport) -> MatrixSummary:
        parts, plan = halo.cut(self.block, self.columns, gang)
        prepared = runtime.cache.build(self.key, parts, plan)
        runtime.metrics.bytes_in += self.nbytes
        formats = {name: part.description for name, part in prepared.parts.items()}
        return MatrixSummary(plan.sends.total, plan.receives.total, formats)


@dataclass(frozen=True)
class Run:
    """Runs a plan, keeps the outputs that have a key, and returns those to `fetch`."""

    plan: Plan
    inputs: tuple[Any, ...]
    """Each is the rank's part of a host array, the key of a resident value, or a function."""
    keys: tuple[str | None, ...]
    fetch: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.inputs if isinstance(value, np.ndarray))

    def perform(self, runtime: Runtime, gang: Gang, transport: Transport) -> list[np.ndarray]:
        plan, device = self.plan, runtime.device
        inputs = [_bind(runtime, *pair) for pair in zip(plan.inputs, self.inputs, strict=True)]
        matrices = {i: inputs[i] for i, var in enumerate(plan.inputs) if var.partition}
        executable = runtime.executables.get(
            (plan.key, gang.rank, *(matrix.key for matrix in matrices.values())),
            lambda: Executable(plan, device, gang.rank, matrices),
        )
        frame = Frame(executable, device, gang.rank, inputs)
        Executor(executable, frame, device, runtime.streams, gang, transport).run()

        for var, key in zip(plan.outputs, self.keys, strict=True):
            if key:
                runtime.arrays[key] = frame[var]
        fetched = frame.read([plan.outputs[position] for position in self.fetch])
        runtime.metrics.bytes_in += self.nbytes
        runtime.metrics.bytes_out += sum(array.nbytes for array in fetched)
        return fetched


Job = Prepare | Run


def _bind(runtime: Runtime, var: Var, given: Any) -> Any:
    if var.partition:
        return runtime.cache.get(given)
    if isinstance(given, str):
        if given not in runtime.arrays:
            raise Error("an array is missing from its worker, which may have restarted")
        return runtime.arrays[given]
    return runtime.device.to_device(flatten(given, var)) if var.shape else given
