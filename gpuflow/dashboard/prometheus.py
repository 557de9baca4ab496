"""The board as Prometheus metrics. A label is a living worker's address or a word of our own."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import ClassVar

from prometheus_client import REGISTRY, Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gpuflow_workers.contract.metrics import GAUGES, Metrics

from .board import Board
from .jobs import ENDINGS


class Collector(registry.Collector):
    _registered: ClassVar["Collector | None"] = None

    def __init__(self, board: Board) -> None:
        self._board = board
        self._endings: Counter[str] = Counter()
        self._solves: Counter[bool] = Counter()
        """The highest counts so far. A late verdict lowers the board's, but no counter may fall."""

    def register(self) -> None:
        """A process has one registry, which shows its latest scheduler, as Dask's metrics do."""
        if Collector._registered:
            Collector._registered.unregister()
        REGISTRY.register(self)
        Collector._registered = self

    def unregister(self) -> None:
        if Collector._registered is self:
            REGISTRY.unregister(self)
            Collector._registered = None

    def collect(self) -> Iterator[Metric]:
        board, live = self._board, self._board.live()
        for name in (field.name for field in fields(Metrics)):
            family = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
            values = {address: metrics[name] for address, metrics in board.workers.items()}
            yield _labelled(family, name, f"A worker's {name} in engine.stats()", "worker", values)

        states = {s: sum(job["state"] == s for job in live) for s in ("waiting", "running")}
        yield _labelled(GaugeMetricFamily, "jobs", "Jobs that have not ended", "state", states)
        self._endings |= board.endings
        self._solves |= board.solves
        endings = {state: self._endings[state] for state in ENDINGS}
        yield _labelled(CounterMetricFamily, "jobs_ended", "Ended jobs", "outcome", endings)
        solves = {"true": self._solves[True], "false": self._solves[False]}
        yield _labelled(CounterMetricFamily, "solves", "Solvers' endings", "converged", solves)
        yield CounterMetricFamily("gpuflow_recoveries", "Losses outlived", board.recovered)

        if states["running"]:
            job = live[0]
            for name, value in {
                "progress_ratio": job["progress"],
                "residual": job["residuals"][-1][1] if job["residuals"] else None,
                "iterations": job["iterations"],
                "left_seconds": job["seconds_left"],
                "silent_seconds": max(job["silent"].values(), default=0),
            }.items():
                if value is not None:
                    yield GaugeMetricFamily(
                        f"gpuflow_job_{name}", "Of the oldest running job", value
                    )


def _labelled(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    metric = family(f"gpuflow_{name}", meaning, labels=[label])
    for word, value in values.items():
        metric.add_metric([word], value)
    return metric
