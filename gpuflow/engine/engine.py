"""The engine that users open, and which of the open ones is current."""

import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Self

import dask.config

from gpuflow_workers.contract.errors import Error, InputError
from gpuflow_workers.devices.probe import why_no_compiler, why_no_cuda
from gpuflow_workers.support.settings import DEVICES, SETTINGS, setting

from .backend import OWN_CLIENT, Backend, acting
from .local import LocalBackend
from .reference import ReferenceBackend

_open: list["Engine"] = []
_opening_default = threading.Lock()


class Stats(dict[str, dict[str, float]]):
    """Each worker's counters by its address, with the record of `jobs` and `recoveries`."""

    def __init__(
        self, workers: Any = (), jobs: Iterable[Any] = (), recoveries: Iterable[Any] = ()
    ) -> None:
        super().__init__(workers)
        self.jobs: list[dict[str, Any]] = list(jobs)
        """A dict for each job: those that run, those that wait, then recent ones, latest first."""
        self.recoveries: list[dict[str, Any]] = list(recoveries)
        """A dict for each recovery from the loss of a worker."""


class Engine:
    """Where arrays live and work runs. The innermost open engine is the current one.

    `client` is a Dask client or a scheduler's address. `workers=N` starts a `LocalCUDACluster` or
    a `LocalCluster` of N workers on this machine, and closes it with the engine. With neither, the
    engine uses the current Dask client if there is one, and otherwise this process. While an
    engine that started a cluster or was given its address is open, Dask's own `.compute()` runs
    there too.

    `device` is "cuda", "cpu", "reference" (NumPy and SciPy) or "auto". That takes the setting
    `gpuflow.device`, or else the first of the three that works, and warns if it is "reference".

    Using an array or a matrix in another engine, or after its own has closed, raises `gf.Error`.
    In a future's host functions and callbacks, the future's own engine is current.

    The workers of `workers=N` import your script before they are given their GPUs. If it calls
    CUDA outside its `if __name__ == "__main__":`, and so puts them all on one GPU, the engine
    raises `gf.Error`. More workers than GPUs share the GPUs, which serves only to try things out.

    The "cpu" device shares its cores with other programs. When one takes a thread's core, the other
    threads run the work that it has not started. An idle thread yields its core after 20
    microseconds, and sleeps after a millisecond. A worker that waits for a peer yields too, and
    sleeps if its core is crowded.

    Each worker has a memory budget, `gpuflow.memory-limit`:

    - GPU memory comes from a dask-cuda worker's RMM pool, or else from CuPy's current allocator.
    - On a cluster, an array is freed within about 0.1 s after you drop it. One that a traceback
      held may wait for Python's collector, which runs when room is short.
    - An engine with one worker keeps the working memory of up to 64 small plans, 64 MiB in all, so
      that running one again allocates only its results. That memory is the first to be given up.
    - On a CPU, backups count against the budget too, and are the last to be given up.

    On a cluster, a backup of a value protects it against the loss of a worker. It is made at the
    end of a sync point, if that takes under 2% of the time that it protects. It is made at any cost
    if the value cannot be computed again, or if that would mean keeping dropped inputs of over 16
    times its size. No backup is made that would fill three quarters of a worker's share of its
    host. With a single worker, the client keeps the backups, in at most a quarter of its memory.

    >>> with gf.Engine(device="reference") as engine:
    ...     engine.workers, int(gf.arange(4).sum())
    (1, 6)
    """

    _is_private = False
    _is_implicit = False

    def __init__(
        self, client: Any = None, *, workers: int | None = None, device: str = "auto"
    ) -> None:
        device = configured_device(device)
        if device not in DEVICES:
            raise InputError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
        if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
            raise InputError(f"workers must be a whole number of 1 or more, not {workers!r}")
        if isinstance(client, Integral) or client in DEVICES:
            meant = f"device={client!r}" if client in DEVICES else f"workers={client}"
            raise InputError(f"the first argument is a client or an address; give {meant}")
        if client is not None and workers is not None:
            raise InputError("give a client or a number of workers, not both")
        _warn_of_unknown_settings()
        self._open(_open_backend(client, workers, device))

    @classmethod
    def _around(cls, backend: Backend) -> Self:
        """An engine for a driver on a worker. It never becomes current in the other threads."""
        (engine := cls.__new__(cls))._is_private = True
        engine._open(backend)
        return engine

    def _open(self, backend: Backend) -> None:
        self._backend = backend
        self._thread = threading.current_thread()
        _open.append(self)

    @property
    def device(self) -> str:
        """The kind of device that runs the work: "cuda", "cpu" or "reference"."""
        return self._backend.device

    @property
    def workers(self) -> int:
        """The number of workers that rows are split over. On a cluster it can change."""
        return self._backend.ranks

    @property
    def closed(self) -> bool:
        """Whether the engine has been closed, and its values are gone."""
        return self not in _open

    @property
    def dashboard_link(self) -> str | None:
        """The address of gpuflow's tab in Dask's dashboard, or None without a cluster."""
        return backend_of(self).dashboard_link

    def stats(self) -> Stats:
        """Each worker's counters, by its address, or by "local" for this process.

        Any thread may call this while a job runs. A silent worker has the counters that it sent
        last, and the reference engine keeps no record. The manual's page on the dashboard lists
        the counters and the keys of a job.

        The result's `.recoveries` has the last 16 recoveries, each with its `time`, the `lost`
        addresses, the `workers` that went on, and the `message`. Its `.jobs` has the last 32 jobs,
        with 256 points of each residual curve. Jobs of under a second from one line count as one,
        so that a plain Python loop does not push out the rest. On a cluster, both lists include
        the work of other engines.

        A loop of yours is `unconverged` if it ends with its residual above its target, or uses all
        its `steps` without its `until` ending it. A loop without a residual is never `diverged`.
        Of the solves inside a loop, the last is judged. If watched loops nest, the outermost gives
        the curve. For `eigsh`, the curve's iterations are restarts. After a recovery, the curve
        goes on from the checkpoint.

        Progress and the time left refer to the outermost running loop. It is expected to end at
        its last step, or sooner if the residual reaches its target at the slope of the last third
        of the curve. That slope also gives the job's `trend`:

        - "converging": the residual falls, and will reach any target before the limit.
        - "too slow": it falls, but the limit will come first.
        - "stalled": it has changed by under 5%, or is too slow and would not fall tenfold in all
          the iterations allowed.
        - "rising" or "not finite": it rises, or is NaN or infinite.
        - "repeating": it is that of short solves, which a loop of yours runs again and again.

        A job has no trend and no time left while one of its workers has been silent for 3 s.

        `bytes_moved` and the bandwidth count once each array and matrix that a kernel reads or
        writes. `V[:, :j]` counts as half of `V`, and a queue's units do not count. A small problem
        runs from the processor's cache, and so can exceed the memory's bandwidth.
        """
        backend = backend_of(self)
        return Stats(backend.stats(), **backend.history())

    def close(self) -> None:
        """Waits for the engine's futures, frees its values, and stops a cluster that it started."""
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
    return setting("gpuflow.device") if asked == "auto" else asked


def _warn_of_unknown_settings() -> None:
    """Dask's config takes any key, so a misspelt limit would be ignored in silence."""
    ours = {k: v for k, v in dask.config.config.items() if str(k).startswith("gpuflow")}
    for key in sorted({key.replace("_", "-") for key in _keys(ours)} - SETTINGS.keys()):
        names = [known.removeprefix("gpuflow") for known in SETTINGS]
        close = get_close_matches(key.removeprefix("gpuflow"), names, n=1)
        guess = f"; did you mean gpuflow{close[0]}?" if close else ""
        warnings.warn(f"{key} is not a setting, and has no effect{guess}", stacklevel=3)


def _keys(config: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in _keys(value))
        elif value is not None:
            yield str(name)


def backend_of(engine: Engine) -> Backend:
    if engine not in _open:
        raise Error("this engine is closed, and its values are gone; sync out before closing it")
    return engine._backend


def current_engine() -> Engine:
    """The engine that this thread opened last, or else the one whose future it is running.

    Failing both, it is the latest engine of any thread. If none is open, a new one is opened.
    """
    thread = threading.current_thread()
    for engine in reversed(_open):
        if engine._thread is thread:
            if engine._is_implicit and _has_new_client(engine._backend):
                engine.close()
                return current_engine()
            return engine
    for engine in reversed(_open):
        if engine._backend.sync_order.serves_a_future():
            return engine
    with _opening_default:
        if not (latest := next((each for each in _open[::-1] if not each._is_private), None)):
            (latest := Engine())._is_implicit = True
        return latest


def _has_new_client(backend: Backend) -> bool:
    """Whether its Dask client has closed and another is current, as when a cell is run again."""
    client = backend.client
    return bool(client and client.status == "closed" and _default_client() not in (None, client))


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
    """The current Dask client, unless another engine made it for itself."""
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
