"""What the graph needs of an engine, and the reference engine, which has no plan."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuflow_workers.ir import Partition, Split

from ..ir.interpreter import interpret
from ..ir.printer import show
from ..ir.program import Program
from .data import HostMatrix, Resident

Output = tuple[np.ndarray | Resident, np.ndarray | None]
"""What stands for a value from now on, and the value itself if it was fetched."""


class Backend(ABC):
    device: str
    ranks: int = 1

    def __init__(self) -> None:
        self.sync_lock = threading.RLock()
        """A sync point rewrites the graph that it has run, so threads take turns."""

    @abstractmethod
    def partition(self, matrix: HostMatrix) -> Partition: ...

    @abstractmethod
    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        """Raises `CheckFailed` if a check fails. `fetch` has positions among the outputs."""

    @abstractmethod
    def explain(self, program: Program, inputs: Sequence[Any]) -> str: ...

    @abstractmethod
    def stats(self) -> dict[str, dict[str, int]]: ...

    @abstractmethod
    def close(self) -> None: ...


class ReferenceBackend(Backend):
    device = "reference"

    def partition(self, matrix: HostMatrix) -> Partition:
        return Partition(matrix.rows, matrix.columns, Split((0,)), Split((0,)), matrix.csr.nnz)

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        values = interpret(program, [x.csr if isinstance(x, HostMatrix) else x for x in inputs])
        return [(x, x.copy() if position in fetch else None) for position, x in enumerate(values)]

    def explain(self, program: Program, inputs: Sequence[Any]) -> str:
        return show(program)

    def stats(self) -> dict[str, dict[str, int]]:
        return {}

    def close(self) -> None:
        pass
