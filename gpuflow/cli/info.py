"""Show the devices, the versions and what is missing, here or on a cluster."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dask.system import CPU_COUNT

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.devices.facts import facts
from gpuflow_workers.devices.probe import gpu_count

from ..engine.engine import configured_device
from ..engine.titles import job
from .common import file_name, positive

if TYPE_CHECKING:
    from ..engine.checkup import Checkup

_DEVICES = ("auto", "cuda", "cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        type=file_name,
        metavar="ADDRESS",
        help="check a running Dask cluster, and time its links",
    )
    parser.add_argument(
        "--device", choices=_DEVICES, default="auto", help="the one to check the cluster for"
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=60,
        metavar="SECONDS",
        help="the wait for the workers' answers, and again for the links (default: 60)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    if arguments.scheduler:
        return _check_cluster(arguments)
    found = facts(CPU_COUNT, range(gpu_count()))
    print(json.dumps(found) if arguments.json else "\n".join(_table(found)))
    return 0


def _check_cluster(arguments: argparse.Namespace) -> int:
    from ..engine.checkup import check_up  # importing `distributed` takes half a second

    if (device := configured_device(arguments.device)) not in _DEVICES:
        raise InputError(f"a cluster's device must be one of {', '.join(_DEVICES)}, not {device!r}")
    with job("gpuflow info"):
        report = check_up(arguments.scheduler, device, arguments.timeout)
    print(json.dumps(asdict(report)) if arguments.json else "\n".join(_lines(report)), flush=True)
    if report.faults:
        raise Error(f"the cluster has {len(report.faults)} fault(s)")
    return 0


def _lines(report: "Checkup") -> Iterator[str]:
    for kind, process in [
        ("scheduler", report.scheduler),
        *(("worker", w) for w in report.workers),
    ]:
        yield f"{kind} {process['address']}"
        known = {k: v or "unknown" for k, v in process.items() if v != process["address"]}
        yield from (f"  {line}" for line in _table(known))
    transport = report.transport and f"{report.transport}: {report.transport_reason}"
    yield from _table({"device": report.device or "none", "transport": transport or "none"})
    for link in report.links:
        speed = (
            f"{1e6 * link['latency_seconds']:,.1f} us, {link['bytes_per_second'] / 1e9:.3g} GB/s"
        )
        yield from _table({"link": f"{' <-> '.join(link['workers'])}: {speed}"})
    for fault in report.faults:
        yield from _table({"fault": fault})


def _table(rows: dict[str, Any]) -> Iterator[str]:
    """A worker's name may hold anything, and must not steer the terminal."""
    for name, fact in rows.items():
        yield f"{name:<13} {fact if fact.isprintable() else repr(fact)}"
