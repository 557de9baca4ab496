"""From what a cluster's workers can run, chooses the device and the transport."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuflow_workers.contract.errors import Error

from .inquiry import WorkerFacts

_INSECURE = ("tcp", "ucx", "ucxx", "inproc", "ws")
_DIRECT = {
    "cuda": ("nccl", "every worker has NCCL and a GPU of its own"),
    "cpu": ("shared", "the workers share one host's /dev/shm"),
}
_OR_THE_CPU = 'or ask for the CPU with device="cpu" (--device cpu)'


class WorkerChoice(NamedTuple):
    transport: str
    reason: str


def choose_device(asked: str, workers: Collection[WorkerFacts]) -> str:
    device = _best_device(workers) if asked == "auto" else asked
    for worker in workers:
        if reason := worker.abilities.no_cuda if device == "cuda" else worker.abilities.no_compiler:
            cure = f"; mend it or leave it out, {_OR_THE_CPU}" if device == "cuda" else ""
            raise Error(f"{worker} cannot use the {device} device: {reason}{cure}")
    return device


def _best_device(workers: Collection[WorkerFacts]) -> str:
    """The CPU is never chosen where it would leave a GPU idle."""
    able = [worker for worker in workers if not worker.abilities.no_cuda]
    unable = [worker for worker in workers if worker.abilities.no_cuda]
    if idle := [worker for worker in unable if worker.abilities.has_gpu]:
        raise Error(
            f"{idle[0]} has a GPU that it cannot use{_likewise(idle)}: "
            f"{idle[0].abilities.no_cuda}; mend that and restart it, {_OR_THE_CPU}"
        )
    if able and unable:
        raise Error(
            f"the cluster mixes CPU and GPU workers: {able[0]} has a GPU, and {unable[0]} has "
            f"none{_likewise(unable)}; stop the CPU workers, {_OR_THE_CPU}"
        )
    return "cuda" if able else "cpu"


def _likewise(workers: Sequence[object]) -> str:
    return f", like {len(workers) - 1} more" if len(workers) > 1 else ""


def choose_transport(asked: str, device: str, workers: Collection[WorkerFacts]) -> WorkerChoice:
    if len(workers) == 1:
        return WorkerChoice("solo", "there is one worker")
    if asked == "comms":
        return WorkerChoice("comms", "gpuflow.transport asks for it")
    if asked == "auto" and device == "cuda" and _would_bypass_tls(workers):
        return WorkerChoice("comms", "the cluster uses TLS, and NCCL does not encrypt")
    if device == "cuda":
        _require_one_nccl(workers)
    direct = WorkerChoice(*_DIRECT[device])
    obstacle = _against_nccl(workers) if device == "cuda" else _against_shared(workers)
    if asked == "auto":
        return WorkerChoice("comms", obstacle) if obstacle else direct
    if asked != direct.transport or obstacle:
        cause = obstacle if asked == direct.transport else f"they are using the {device} device"
        raise Error(
            f"the {asked} transport cannot join these workers: {cause}; "
            "set gpuflow.transport to auto"
        )
    return direct


def require_compatible(
    asked: str, device: str, members: Sequence[WorkerFacts], new: WorkerFacts
) -> None:
    """Raises unless a worker can join these members, and leave them the NCCL that they have."""
    choose_device(device, [new])
    joint = choose_transport(asked, device, [*members, new])
    if asked == "auto" and device == "cuda" and members and joint.transport == "comms":
        present = choose_transport(asked, device, members).transport
        lacks_it = new.abilities.no_nccl and not members[0].abilities.no_nccl
        if present == "nccl" or (present == "solo" and lacks_it):
            raise Error(f"NCCL could not join the workers: {joint.reason}")


def _require_one_nccl(workers: Collection[WorkerFacts]) -> None:
    versions = {w.abilities.nccl_version: w for w in workers if not w.abilities.no_nccl}
    if len(versions) > 1:
        found = " and ".join(f"{w} has NCCL {version}" for version, w in versions.items())
        raise Error(
            f"{found}, but NCCL joins only workers of one version; install the same on all of "
            "them and restart them"
        )


def _would_bypass_tls(workers: Collection[WorkerFacts]) -> bool:
    """Whether NCCL would put on a network, in the clear, what Dask encrypts."""
    uses_tls = any(worker.address.partition("://")[0] not in _INSECURE for worker in workers)
    return uses_tls and not all(worker.abilities.nccl_on_loopback for worker in workers)


def _against_nccl(workers: Collection[WorkerFacts]) -> str:
    users: dict[object, WorkerFacts] = {}
    for worker in workers:
        if (first := users.setdefault(worker.abilities.gpu, worker)) is not worker:
            return f"{first} and {worker} share a GPU"
    return next((f"on {w}, {w.abilities.no_nccl}" for w in workers if w.abilities.no_nccl), "")


def _against_shared(workers: Collection[WorkerFacts]) -> str:
    first, *others = workers
    if not first.abilities.shared_memory:
        return f"{first} cannot write to /dev/shm"
    own = first.abilities.host, first.abilities.shared_memory
    for other in others:
        if (other.abilities.host, other.abilities.shared_memory) != own:
            return f"{first} and {other} do not share one host's /dev/shm, as one user"
    return ""


def memory_sharers(device: str, workers: Collection[WorkerFacts]) -> list[int]:
    """For each rank, how many use the memory that it does."""
    each = [worker.abilities for worker in workers]
    memories = [(w.host, w.gpu_uuid if device == "cuda" else w.container) for w in each]
    return list(map(memories.count, memories))
