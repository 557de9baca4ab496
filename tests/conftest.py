"""The engines that tests run on. Clusters start once, and each test opens its own engine."""

import gc
import importlib
import logging
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import dask.config
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

import gpuflow as gf
from gpuflow_workers.devices.probe import why_no_cuda

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
# With this setting the CPU runs the GPU's formats.
GPU_FORMATS = {"gpuflow.cpu.slice-height": 32}
# No user runs those, so they need not be optimised, which is most of the time that compiling takes.
QUICK_CC = f"""sh -c 'exec {os.environ.get("CC") or "cc"} "$@" -O0' cc"""
_STARTING_WORKERS = ("test_dask", "test_partition", "test_streams", "test_transports")

# The tests of S3 have their own server. No process may look for an account or a metadata service.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull

# An idle cluster would spend a quarter of a core on these, and the tests keep four clusters open.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "500ms"
dask.config.refresh()

# Or a cluster closes a nanny whose worker is away at that time after an earlier loss.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"})
if why_no_cuda():  # a forked worker starts in a tenth of the time, but not in its own environment
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(
        [
            "cupy",
            "gpuflow.engine.cluster.connect",
            "gpuflow.sparse.dask_sources",
            "gpuflow.io.edge_parts",
            "tests.frozen",
        ]
    )


def on(*names, long=()):
    """Runs a test on these engines, not the usual ones. Those also in `long` are `long_only`."""
    engines = [_marked(name, long=name in long) for name in names]
    return pytest.mark.parametrize("engine", engines, indirect=True)


def on_partitions(*always):
    """Runs a test on 1, 2 and 3 partitions. Engines that are not named are `long_only`."""
    return on(*PARTITIONS, long=set(PARTITIONS) - set(always))


def _marked(name, long=False):
    marks = [pytest.mark.gpu] if name.startswith("cuda") else []
    return pytest.param(name, marks=[*marks, pytest.mark.long] if long else marks)


def pytest_sessionstart():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


def pytest_collection_finish():
    """Many tests collect garbage, which need not search the modules and the tests themselves."""
    gc.freeze()


def pytest_itemcollected(item):
    """Workers spin while they wait, and deadlines are short, so their tests get every core."""
    engine = getattr(item, "callspec", None) and item.callspec.params.get("engine")
    has_workers = (engine and _ENGINES[engine][0]) or any("client" in f for f in item.fixturenames)
    starts_workers = item.path.parent.name == "engine" or item.path.stem in _STARTING_WORKERS
    if has_workers or starts_workers or (item.get_closest_marker("gpu") and not why_no_cuda()):
        item.add_marker("alone")


def long_only(reason):
    if not os.environ.get("GPUFLOW_TEST_LONG"):
        pytest.skip(f"{reason}; set GPUFLOW_TEST_LONG=1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_cuda():
        pytest.skip(why_no_cuda())
    if item.get_closest_marker("long"):
        long_only("it compiles its kernels anew for each number of partitions")


@contextmanager
def cpu_cluster(workers, **options):
    options = {"threads_per_worker": 1, "memory_limit": 0, **LOOPBACK, **options}
    with (
        LocalCluster(n_workers=workers, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def threaded_cluster(workers):
    """Its workers are threads of this process, so a test can look inside them."""
    return cpu_cluster(workers, processes=False, protocol="inproc://", host=None)


@contextmanager
def nccl_cluster(workers=2):
    """dask-cuda workers. NCCL lets them share a GPU if it takes them for several hosts."""
    from dask_cuda import LocalCUDACluster

    network = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**network, "NCCL_HOSTID": "first"}.items():
            patch.setenv(name, value)
        cluster = LocalCUDACluster(n_workers=1, memory_limit=0, **LOOPBACK)
    command = [sys.executable, "-m", "dask", "cuda", "worker", cluster.scheduler_address]
    command += ["--host", "127.0.0.1", "--no-dashboard"]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    environment = {**network, "CUDA_VISIBLE_DEVICES": first_gpu}
    with cluster, Client(cluster, set_as_default=False) as client:
        others = [
            subprocess.Popen(
                [*command, "--name", name],
                env=os.environ | environment | {"NCCL_HOSTID": name},
                stderr=subprocess.DEVNULL,
            )
            for name in ("second", "third")[: workers - 1]
        ]
        try:
            client.wait_for_workers(workers, timeout=120)
            yield client
        finally:
            for other in others:
                other.terminate()
                other.wait(30)


@pytest.fixture(scope="session")
def client1():
    with cpu_cluster(1) as client:
        yield client


@pytest.fixture(scope="session")
def client2():
    with cpu_cluster(2) as client:
        yield client


@pytest.fixture(scope="session")
def client3():
    with dask.config.set(GPU_FORMATS):
        cluster = cpu_cluster(3, env={"CC": QUICK_CC})
        client = cluster.__enter__()
    yield client
    cluster.__exit__(None, None, None)


@pytest.fixture(scope="session")
def nccl_client():
    with nccl_cluster() as client:
        yield client


@pytest.fixture(scope="session")
def nccl_client3():
    with nccl_cluster(3) as client:
        yield client


_ENGINES = {
    "reference": (None, "reference", {}),
    "cpu": (None, "cpu", {}),
    "cpu-sliced": (None, "cpu", GPU_FORMATS),
    "cpu-1": ("client1", "cpu", {}),
    "cpu-2": ("client2", "cpu", {}),
    "cpu-3": ("client3", "cpu", {}),
    "cpu-comms": ("client2", "cpu", {"gpuflow.transport": "comms"}),
    "cuda": (None, "cuda", {}),
    "cuda-nccl": ("nccl_client", "cuda", {"gpuflow.transport": "nccl"}),
    "cuda-nccl-3": ("nccl_client3", "cuda", {"gpuflow.transport": "nccl"}),
    "cuda-comms": ("nccl_client", "cuda", {"gpuflow.transport": "comms"}),
}
DISTRIBUTED = ("cpu-2", "cpu-3", "cuda-nccl", "cuda-nccl-3")
EVERY = ("reference", "cpu", "cpu-1", *DISTRIBUTED, "cuda")
PARTITIONS = ("reference", "cpu", *DISTRIBUTED, "cuda")
COMPILED = ("cpu", "cpu-sliced", "cuda", *DISTRIBUTED)
USUAL = ("reference", "cpu", "cpu-3", "cuda", "cuda-nccl", "cuda-nccl-3")


@pytest.fixture(params=list(map(_marked, USUAL)))
def engine(request):
    cluster, device, config = _ENGINES[request.param]
    client = cluster and request.getfixturevalue(cluster)
    with dask.config.set(config), pytest.MonkeyPatch.context() as patch:
        if config is GPU_FORMATS:
            patch.setenv("CC", QUICK_CC)
        opened = gf.Engine(client, device=device)
    with opened:
        yield opened


@pytest.fixture(params=list(map(_marked, ("cpu", "cuda"))))
def device(request):
    """For the parts that work alone."""
    return request.param


@pytest.fixture
def iterating(monkeypatch):
    """`gf.solve` treats a small matrix as it does a large one, and does not factorize it first."""
    monkeypatch.setattr("gpuflow.linalg.choices._SMALL_ROWS", 0)


@pytest.fixture
def xp(device):
    """The device's own arrays."""
    return importlib.import_module("cupy" if device == "cuda" else "numpy")
