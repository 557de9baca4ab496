"""The engine that users open, and which of the open ones is current."""

import sys
import threading
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import dask.config

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.devices.probe import why_no_compiler, why_no_cuda

from .backend import OWN_CLIENT, Backend, acting
from .local import LocalBackend
from .reference import ReferenceBackend

DEVICES = ("auto", "cuda", "cpu", "reference")

_open: list["Engine"] = []
_opening_default = threading.Lock()


class Stats(dict[str, dict[str, float]]):
    """Each worker's counters by its address, with the record of `jobs` and `recoveries`."""

    def __init__(
        self, workers: Any = (), jobs: Iterable[Any] = (), recoveries: Iterable[Any] = ()
    ) -> None:
        super().__init__(workers)
        self.jobs: list[dict[str, Any]] = list(jobs)
        """The running ones, the waiting ones, and then the recent ones from the latest."""
        self.recoveries: list[dict[str, Any]] = list(recoveries)


class Engine:
    """Where arrays live and work runs. The innermost open engine is the current one.

    `client` is a Dask client or a scheduler's address. `workers=N` starts a cluster of N workers
    on this machine, and closes it with the engine. With neither, the engine uses the current Dask
    client if there is one, and otherwise this process.

    `device` is "cuda", "cpu", "reference" (NumPy and SciPy) or "auto".

    >>> with gf.Engine(device="reference") as engine:
    ...     engine.workers, int(gf.arange(4).sum())
    (1, 6)
    """

    _is_private = False

    def __init__(
        self, client: Any = None, *, workers: int | None = None, device: str = "auto"
    ) -> None:
        device = configured_device(device)
        if device not in DEVICES:
            raise InputError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
        if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
            raise InputError(f"workers must be a whole number of 1 or more, not {workers!r}")
        if isinstance(client, Integral):
            raise InputError(f"the first argument is a client or an address; give workers={client}")
        if client is not None and workers is not None:
            raise InputError("give a client or a number of workers, not both")
        self._open(_open_backend(client, workers, device))

    @classmethod
    def _around(cls, backend: Backend) -> Self:
        """For a driver. The worker's other threads must not take it for theirs."""
        (engine := cls.__new__(cls))._is_private = True
        engine._open(backend)
        return engine

    def _open(self, backend: Backend) -> None:
        self._backend = backend
        self._thread = threading.current_thread()
        _open.append(self)

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def workers(self) -> int:
        """The number of ranks that rows are split over. On a cluster it can change."""
        return self._backend.ranks

    @property
    def closed(self) -> bool:
        return self not in _open

    @property
    def dashboard_link(self) -> str | None:
        """The address of gpuflow's tab in Dask's dashboard, on a cluster."""
        return backend_of(self).dashboard_link

    def stats(self) -> Stats:
        """Each worker's counters, by its address, or by "local" for this process.

        The result also has `.jobs` and `.recoveries`. Any thread may call it while a job runs.
        """
        backend = backend_of(self)
        return Stats(backend.stats(), **backend.history())

    def close(self) -> None:
        """Waits for its futures, frees its values, and stops the cluster if it started it."""
        if not self.closed:
            self._backend.sync_order.forbid_in_port_thread()
            try:
                self._backend.sync_order.catch_up()
            finally:
                self._backend.sync_order.cancel_all()  # after Ctrl-C
                if not self.closed:  # by a future's callback, meanwhile
                    _open.remove(self)
                    self._backend.close()

    def __enter__(self) -> Self:
        backend_of(self)
        self._thread = threading.current_thread()
        _open.append(self)
        _open.remove(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            self._backend.sync_order.cancel_all()
        self.close()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<gpuflow.Engine on {self.device}, {self.workers} worker(s){state}>"

    def _repr_html_(self) -> str:
        from ..observe.engine import engine_html

        return engine_html(self, None if self.closed else backend_of(self))


def configured_device(asked: str) -> str:
    return dask.config.get("gpuflow.device", "auto") if asked == "auto" else asked


def backend_of(engine: Engine) -> Backend:
    if engine not in _open:
        raise Error("this engine is closed, and its values are gone; sync out before closing it")
    return engine._backend


def current_engine() -> Engine:
    """The latest that this thread opened, else the one whose future it runs, else the latest.

    If none is open, it is a new one.
    """
    thread = threading.current_thread()
    for engine in reversed(_open):
        if engine._thread is thread:
            return engine
    for engine in reversed(_open):
        if engine._backend.sync_order.serves_a_future():
            return engine
    with _opening_default:
        return next((engine for engine in _open[::-1] if not engine._is_private), None) or Engine()


def current_backend() -> Backend:
    return acting.backend or backend_of(current_engine())


def _open_backend(client: Any, workers: int | None, device: str) -> Backend:
    if device == "reference":
        if client is not None or workers is not None:
            raise InputError("the reference device runs in this process, without workers")
        return ReferenceBackend()
    if client is None and workers is None:
        client = _default_client()
    if client is None:
        device = _local_device(device, may_interpret=workers is None)
    if client is None and workers is None:
        return ReferenceBackend() if device == "reference" else LocalBackend(device)
    from .cluster.connect import connect  # importing `distributed` takes half a second

    return connect(client, workers, device, _default_client())


def _default_client() -> Any:
    """Not one that another engine made for itself."""
    try:
        client = sys.modules["distributed"].Client.current()
    except (KeyError, ValueError):
        return None
    return None if f"-{OWN_CLIENT}-" in client.id else client


def _local_device(asked: str, may_interpret: bool) -> str:
    device = asked if asked != "auto" else "cpu" if why_no_cuda() else "cuda"
    reason = why_no_cuda() if device == "cuda" else why_no_compiler()
    if reason and asked == "auto" and may_interpret:
        warnings.warn(f"gpuflow is using NumPy and SciPy, which is slow: {reason}", stacklevel=4)
        return "reference"
    if reason:
        raise Error(f"cannot use the {device} device: {reason}")
    return device
