"""The reference engine: the graph's interpreter, with no plan."""

from collections.abc import Sequence
from typing import Any

from gpuflow_workers.contract.analyses import Partition
from gpuflow_workers.runtime.store import Job, Rank, Store
from gpuflow_workers.transports.gang import Gang

from ..ir.interpreter import interpret
from ..ir.outline import Entry
from ..ir.printer import outline
from ..ir.program import Program
from ..ir.subprograms import inlined
from .backend import Backend, Output
from .data import Entries, PatternData, Resident
from .ports import FeedSource, TapSink, open_ports


class ReferenceBackend(Backend):
    device = "reference"

    def __init__(self) -> None:
        super().__init__("reference")
        self._store = Store()

    def launch(self, jobs: Sequence[Job]) -> list[Any]:
        return [jobs[0].perform(Rank(self._store, Gang()))]

    def release(self, key: str) -> None:
        self._store.release(key)

    def partition(self, pattern: PatternData) -> Partition:
        return pattern.stored.partition

    def run(self, program: Program, inputs: Sequence[Any], fetch: set[int]) -> list[Output]:
        ends = open_ports(inputs)
        given = [
            ends[x].in_order() if isinstance(x, FeedSource | TapSink) else self._on_host(x)
            for x in inputs
        ]
        values = interpret(inlined(program), given, self.sync_order.raise_if_cancelled)
        return [(x, x.copy() if position in fetch else None) for position, x in enumerate(values)]

    def _on_host(self, given: Any) -> Any:
        if isinstance(given, PatternData):
            return self._store.rows(given.stored.key)
        return self._store.on_host(given.key) if isinstance(given, Resident | Entries) else given

    def explain(self, program: Program, inputs: Sequence[Any]) -> list[Entry]:
        return outline(inlined(program))

    def stats(self) -> dict[str, dict[str, float]]:
        return {}

    def close(self) -> None:
        self._store.release_all(self.prefix)
