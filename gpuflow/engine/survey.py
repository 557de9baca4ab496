"""From what a cluster's workers can run, chooses the device and the transport."""

from gpuflow_workers import __version__
from gpuflow_workers.devices.probe import Abilities
from gpuflow_workers.errors import Error, InputError

_INSECURE = ("tcp", "ucx", "ucxx", "inproc", "ws")


def require_same_version(address: str, answer: Abilities | BaseException) -> None:
    if isinstance(answer, BaseException):
        raise Error(f"worker {address} cannot run gpuflow ({answer!r}); install it there")
    if answer.version != __version__:
        raise Error(f"worker {address} has gpuflow {answer.version}, but this is {__version__}")


def choose_device(asked: str, workers: dict[str, Abilities]) -> str:
    if asked == "auto":
        asked = "cpu" if any(worker.no_cuda for worker in workers.values()) else "cuda"
    for address, worker in workers.items():
        if reason := worker.no_cuda if asked == "cuda" else worker.no_compiler:
            raise Error(f"worker {address} cannot use the {asked} device: {reason}")
    return asked


def choose_transport(asked: str, device: str, workers: dict[str, Abilities]) -> str:
    if len(workers) == 1:
        return "solo"
    if asked not in ("auto", "nccl", "shared", "comms"):
        raise InputError(f"gpuflow.transport must be auto, nccl, shared or comms, not {asked!r}")
    direct = "nccl" if device == "cuda" else "shared"
    obstacle = _against_nccl(workers) if device == "cuda" else _against_shared(workers)
    if not all(address.partition("://")[0] in _INSECURE for address in workers):
        obstacle = "the cluster uses TLS, and only Dask's comms encrypt"
    if asked in ("auto", "comms"):
        return "comms" if asked == "comms" or obstacle else direct
    if asked != direct or obstacle:
        cause = obstacle if asked == direct else f"they are using the {device} device"
        raise Error(f"the {asked} transport cannot join these workers: {cause}")
    return direct


def _against_nccl(workers: dict[str, Abilities]) -> str:
    if len({worker.gpu for worker in workers.values()}) < len(workers):
        return "two of them share a GPU"
    return next((worker.no_nccl for worker in workers.values() if worker.no_nccl), "")


def _against_shared(workers: dict[str, Abilities]) -> str:
    (_, shared), *others = {(worker.host, worker.shared_memory) for worker in workers.values()}
    return "" if shared and not others else "they do not share one host's /dev/shm, as one user"


def memory_sharers(device: str, workers: dict[str, Abilities]) -> list[int]:
    """For each rank, how many use the memory that it does."""
    memories = [(w.host, w.gpu[1] if w.gpu and device == "cuda" else "") for w in workers.values()]
    return list(map(memories.count, memories))
