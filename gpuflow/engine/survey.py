"""Asks a cluster's workers what they can run, and chooses the device and the transport."""

import dask.config
from distributed import Client

from gpuflow_workers import __version__
from gpuflow_workers.devices.probe import Abilities, abilities
from gpuflow_workers.errors import Error, InputError

_PATIENCE_SECONDS = 30
_INSECURE = ("tcp", "ucx", "ucxx", "inproc", "ws")


def survey_workers(client: Client) -> dict[str, Abilities]:
    """By address, in the order of the ranks: those of one host are neighbours."""
    try:
        client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
    except TimeoutError:
        raise Error(f"no worker has joined the cluster in {_PATIENCE_SECONDS} s") from None
    found = dict(sorted(client.run(abilities, on_error="return").items()))
    for address, answer in found.items():
        if isinstance(answer, BaseException):
            raise Error(f"worker {address} cannot run gpuflow ({answer!r}); install it there")
        if answer.version != __version__:
            raise Error(f"worker {address} has gpuflow {answer.version}, but this is {__version__}")
    return found


def choose_device(asked: str, workers: dict[str, Abilities]) -> str:
    if asked == "auto":
        asked = "cpu" if any(worker.no_cuda for worker in workers.values()) else "cuda"
    for address, worker in workers.items():
        if reason := worker.no_cuda if asked == "cuda" else worker.no_compiler:
            raise Error(f"worker {address} cannot use the {asked} device: {reason}")
    return asked


def choose_transport(device: str, workers: dict[str, Abilities]) -> str:
    asked = dask.config.get("gpuflow.transport", "auto")
    if asked not in ("auto", "nccl", "comms"):
        raise InputError(f"gpuflow.transport must be auto, nccl or comms, not {asked!r}")
    obstacle = _against_nccl(device, workers)
    if asked == "nccl" and obstacle:
        raise Error(f"NCCL cannot join these workers: {obstacle}")
    return "comms" if asked == "comms" or obstacle else "nccl"


def _against_nccl(device: str, workers: dict[str, Abilities]) -> str:
    if device != "cuda":
        return "they are not using GPUs"
    if not all(address.partition("://")[0] in _INSECURE for address in workers):
        return "the cluster uses TLS, and NCCL does not encrypt"
    if len({worker.gpu for worker in workers.values()}) < len(workers):
        return "two of them share a GPU"
    return next((worker.no_nccl for worker in workers.values() if worker.no_nccl), "")
