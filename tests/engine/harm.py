"""Ways to harm a test's own workers, and to see that nothing is left afterwards."""

import gc
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import dask.config
import psutil
import pytest

import gpuflow as gf
from gpuflow_workers.service import plugin
from tests.helpers import total


def _segments():
    return set(Path("/dev/shm").glob("gpuflow-*"))


_STRANGERS = _segments()


def eventually(holds, what):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, what() if callable(what) else what
        time.sleep(0.02)


def await_the_main_thread_in(function):
    def is_inside():
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code is function.__code__ for frame, _ in stack)

    eventually(is_inside, f"the main thread has not called {function.__qualname__}")


def settle(client, workers):
    """Until so many are running. By name, since a mere count takes in one that is to retire."""

    def statuses(dask_scheduler):
        return {worker.name: worker.status.name for worker in dask_scheduler.workers.values()}

    client.cluster.scale(workers)
    wanted = dict.fromkeys(client.cluster.worker_spec, "running")
    eventually(lambda: client.run_on_scheduler(statuses) == wanted, "workers are missing")


def open_engine(client, device="cpu", **settings):
    """It takes checkpoints as often as it may."""
    settings = {"checkpoint_interval": "10 ms", **settings}
    with dask.config.set({f"gpuflow.{key}": value for key, value in settings.items()}):
        return gf.Engine(client, device=device)


def last_worker(client):
    """Its address and its process."""
    return max(client.run(os.getpid).items())


def last_member(engine):
    """As `last_worker`, but not a replacement that the engine has yet to take on."""
    return max(engine._backend.client.run(os.getpid, workers=list(engine.stats())).items())


def kill(client, address, pid):
    with suppress(ProcessLookupError):  # a frozen one's nanny may have been first
        os.kill(pid, signal.SIGKILL)
    await_loss(client, address)


def await_loss(client, address):
    eventually(lambda: address not in client.nthreads(), "the scheduler has not noticed")


def doom(client, name, calls=1, choose=max):
    """Has a worker kill itself on the given call of a function. Returns its address."""

    def plant():
        owner, _, attribute = name.rpartition(".")
        owner, numbers = pkgutil.resolve_name(owner), count(1)
        original = getattr(owner, attribute)

        def fatal(*args, **kwargs):
            if next(numbers) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        setattr(owner, attribute, fatal)

    client.run(plant, workers=[address := choose(client.nthreads())])
    return address


def doom_after_a_checkpoint(client, choose=max):
    """The client asks for a second once it has the first."""
    return doom(client, "gpuflow_workers.transports.gang.Outbox.take", 2, choose)


@contextmanager
def one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert len([w for w in caught if w.category is RuntimeWarning]) == 1


@contextmanager
def once_iterating(engine, action, counter="iterations"):
    before = total(engine, counter)

    def wait_then_act():
        while total(engine, counter) == before:
            time.sleep(0.02)
        action()

    thread = threading.Thread(target=wait_then_act, daemon=True)
    thread.start()
    yield
    thread.join()


def _busy_threads():
    """Those in our code, but for the one that waits to call users' functions."""
    stacks = map(traceback.extract_stack, sys._current_frames().values())
    ours = (
        [
            f.name
            for f in stack
            if "gpuflow" in Path(f.filename).parts[-3:-1]
            or "gpuflow_workers" in Path(f.filename).parts
        ]
        for stack in stacks
    )
    return [names for names in ours if names not in ([], ["_serve"])]


def _left_on_worker(dask_worker):
    runtimes = dask_worker.plugins[plugin.NAME].runtimes.values()
    mapped = {m.path for m in psutil.Process().memory_maps() if "/dev/shm/gpuflow" in m.path}
    held = [key for runtime in runtimes for key in runtime.held()]
    # One segment serves the present workers.
    return [*held, *dask_worker.state.tasks, *_busy_threads(), *sorted(mapped)[1:]]


def _left_on_scheduler(dask_scheduler):
    return [*dask_scheduler.tasks, *dask_scheduler.plugins["gpuflow"]._leases]


def await_no_lease(client):
    def left():
        return [x for x in client.run_on_scheduler(_left_on_scheduler) if "gpuflow-lease" in x]

    eventually(lambda: not left(), left)


def assert_nothing_left(client):
    """No task, value, thread or shared segment."""

    def left():
        on_workers = client.run(_left_on_worker, on_error="ignore").values()
        segments = map(str, _segments() - _STRANGERS)
        here = [*client.run_on_scheduler(_left_on_scheduler), *segments, *_busy_threads()]
        return [*here, *(each for own in on_workers for each in own)]

    gc.collect()
    eventually(lambda: not left(), left)
