"""Examines a running cluster, and finds out what it can of a faulty one."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from distributed import Client

from gpuflow_workers import __version__
from gpuflow_workers.contract.errors import Error
from gpuflow_workers.devices.facts import worker_facts
from gpuflow_workers.jobs.network import time_links
from gpuflow_workers.support.settings import setting

from .cluster.connect import reach
from .cluster.inquiry import Unfit, WorkerFacts, called, inquire, require_on_scheduler, worker_names
from .cluster.survey import choose_device, choose_transport
from .engine import Engine, backend_of


@dataclass
class Checkup:
    """What could not be found out is None or empty, and a fault says why."""

    scheduler: dict[str, Any]
    workers: list[dict[str, Any]] = field(default_factory=list)
    device: str | None = None
    transport: str | None = None
    transport_reason: str | None = None
    links: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def check_up(address: str, device: str, patience: float) -> Checkup:
    """The workers have `patience` seconds to answer, and as many to time their links."""
    with reach(address) as client:
        report = Checkup({"address": client.scheduler.address, "gpuflow": __version__})
        try:
            require_on_scheduler(client)
        except Unfit as fault:
            report.scheduler["gpuflow"] = fault.version
            report.faults.append(str(fault))
        members = client.sync(_examine_all, client, report, patience)
        try:
            if members:
                report.device = choose_device(device, members)
                asked = setting("gpuflow.transport")
                choice = choose_transport(asked, report.device, members)
                report.transport, report.transport_reason = choice
            if report.device and not report.faults:
                report.links = _links(client, report.device, patience)
        except Error as fault:
            report.faults.append(str(fault))
    return report


async def _examine_all(client: Client, report: Checkup, patience: float) -> list[WorkerFacts]:
    """Returns the workers that are fit, in the order of their ranks."""

    async def examine(worker: dict[str, Any]) -> WorkerFacts | str:
        address, name = worker["address"], worker["name"]
        try:
            async with asyncio.timeout(patience):
                abilities = await inquire(client, address, name)
                worker.update((await client.run(worker_facts, workers=[address]))[address])
            return WorkerFacts(address, name, None, abilities)
        except Unfit as fault:
            worker["gpuflow"] = fault.version
            return str(fault)
        except TimeoutError:
            return (
                f"{called(address, name)} has not answered in {patience:g} s; restart it, or see "
                "that the scheduler can reach its port"
            )
        except Exception as error:
            return f"{called(address, name)} could not be examined: {error!r}"

    names = sorted((await worker_names(client)).items())
    report.workers = [{"address": a, "name": name, "gpuflow": None} for a, name in names]
    if not names:
        report.faults.append("no worker has joined; start `dask cuda worker` or `dask worker`")
    found = await asyncio.gather(*map(examine, report.workers))
    report.faults += [fault for fault in found if isinstance(fault, str)]
    return [member for member in found if isinstance(member, WorkerFacts)]


def _links(client: Client, device: str, patience: float) -> list[dict[str, Any]]:
    with Engine(client, device=device) as engine:
        backend: Any = backend_of(engine)
        timing = partial(backend.retry_on_loss, partial(backend.ask, time_links))
        try:
            links = backend.sync_order.submit(timing).result(patience) if engine.workers > 1 else []
        except TimeoutError:
            raise Error(
                f"the links were not timed in {patience:g} s: another job has the workers, or they "
                f"cannot reach each other by the {backend.transport} transport"
            ) from None
        addresses = [member.address for member in backend.group.members.values()]
    return [
        {
            "workers": [addresses[rank] for rank in link.ranks],
            "latency_seconds": link.latency,
            "bytes_per_second": link.bandwidth,
        }
        for link in chain.from_iterable(links)
    ]
