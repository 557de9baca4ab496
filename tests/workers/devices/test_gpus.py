"""What one GPU cannot show: other generations, several on a host, and RMM's frees."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client

import gpuflow as gf
from gpuflow.engine.cluster import connect, private
from gpuflow.engine.cluster.inquiry import WorkerFacts
from gpuflow.engine.cluster.survey import choose_transport, memory_sharers
from gpuflow_workers.codegen.ctext.dialects import UNEVEN_THREADS, render_cuda
from gpuflow_workers.codegen.ctext.source import Code, Grid, Routine
from gpuflow_workers.contract.metrics import Metrics
from gpuflow_workers.contract.splits import MOST_ROWS
from gpuflow_workers.devices import compilers, probe
from gpuflow_workers.devices.local import local_device
from gpuflow_workers.service import plugin
from tests.conftest import LOOPBACK, on

cupy = pytest.importorskip("cupy", reason="install the nvrtc extra")

from gpuflow_workers.devices.cuda_memory import Lender  # noqa: E402

THREADS_OF_A_MULTIPROCESSOR = {75: 1024, 80: 2048, 86: 1536, 89: 1536, 90: 2048, 120: 1536}
PAGEABLE = 4096


def idle(grid=Grid.WAVE):
    return Code((), (), "", grid)


@pytest.mark.parametrize(("capability", "most"), THREADS_OF_A_MULTIPROCESSOR.items())
def test_launch_bounds_fit_a_multiprocessor(capability, most, monkeypatch, tmp_path):
    monkeypatch.setattr(compilers, "_architecture", lambda *_: f"compute_{capability}")
    compilers.CUDACompiler(capability).compile(render_cuda(idle(Grid.CROWDED)), tmp_path / "ptx")
    ptx = (tmp_path / "ptx").read_text()
    threads, blocks = (int(re.search(rf"{x} (\d+)", ptx)[1]) for x in ("maxntid", "minnctapersm"))
    assert threads * blocks == min(most, 1536)
    assert ("griddepcontrol.wait" in ptx) == (capability >= 90)


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_advice(tmp_path):
    compilers.CUDACompiler("990").compile(render_cuda(idle()), tmp_path / "ptx")
    ptx = (tmp_path / "ptx").read_text()
    assert f".target sm_{max(cupy.cuda.nvrtc.getSupportedArchs())}" in ptx
    assert "griddepcontrol.wait" in ptx and ptx.endswith("\0")
    with pytest.raises(gf.Error, match=r"this GPU is sm_30.*cu12"):
        compilers.CUDACompiler("30")


@pytest.mark.gpu
def test_ptx_runs(monkeypatch):
    monkeypatch.setattr(compilers, "_architecture", lambda own, _: f"compute_{own}")
    if cupy.cuda.nvrtc.getVersion() > divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100):
        pytest.skip("the driver is older than NVRTC, and cannot read its PTX")
    with gf.Engine(device="cuda"):
        assert gf.linalg.cg(gf.gallery.poisson2d(20), np.ones(400))[1] == 0


@pytest.mark.gpu
def test_a_grid_of_a_thread_a_row_does_not_step_past_an_int():
    body = f"EACH_ROW(int, row, {MOST_ROWS}) if (row < 0 || row == {MOST_ROWS - 1}) COUNT(seen);"
    code, device = Code((("int *", "seen"),), (), body, Grid.UNEVEN), local_device("cuda")
    with device.borrowed():
        seen = cupy.zeros(1, np.int32)
        device.load([code])
        routine = Routine(code, (), MOST_ROWS // UNEVEN_THREADS)
        device.launch(routine, [0, 0, seen.data.ptr], device.stream)
    assert seen.item() == 1


@pytest.mark.parametrize(
    ("listed", "count", "workers", "given"),
    [
        (None, 8, 3, ["0", "1", "2"]),
        ("5,3,1", 3, 2, ["5", "3"]),
        ("2,-1,0", 1, 1, ["2"]),
        ("GPU-b,GPU-a", 2, 2, ["GPU-b", "GPU-a"]),
        ("MIG-a,MIG-b", 1, 2, ["MIG-a", "MIG-b"]),
        ("MIG-a,MIG-b", 1, 3, ["MIG-a", "MIG-b", "MIG-a"]),
        ("4,6,-1,0", 2, 3, ["4", "6", "4"]),
    ],
)
def test_each_worker_is_given_its_gpu(listed, count, workers, given, monkeypatch):
    def sharing(specs, *_, **__):
        return [spec["options"]["env"]["CUDA_VISIBLE_DEVICES"] for spec in specs.values()]

    dask_cuda = SimpleNamespace(LocalCUDACluster=lambda **own: own["CUDA_VISIBLE_DEVICES"])
    monkeypatch.setitem(sys.modules, "dask_cuda", dask_cuda)
    monkeypatch.setattr(private, "SpecCluster", sharing)
    monkeypatch.setattr(probe, "gpu_count", lambda: count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed or "")
    assert private._new_cluster(workers, "cuda") == given


@pytest.fixture
def surveyed(monkeypatch):
    """Makes a member of this process, as if it ran on a given GPU after a given boot."""

    def member(boot, bus, uuid):
        monkeypatch.setattr(probe, "_host", lambda: boot)
        monkeypatch.setattr(probe, "_uuid", [uuid].__getitem__)
        monkeypatch.setattr(cupy.cuda, "Device", [SimpleNamespace(pci_bus_id=bus)].__getitem__)
        return WorkerFacts(f"ucx://{boot}:1", uuid, None, probe.abilities())

    monkeypatch.delenv("NCCL_HOSTID", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "clone")
    monkeypatch.setattr(probe, "why_no_cuda", str)
    monkeypatch.setattr(probe, "why_no_nccl", str)
    monkeypatch.setattr(probe, "nccl_version", lambda: 22809)
    return member


def test_machines_of_one_name_do_not_share_a_gpu(surveyed):
    workers = [surveyed("one", "0:1", "a"), surveyed("other", "0:1", "b")]
    assert choose_transport("auto", "cuda", workers).transport == "nccl"


def test_mig_instances_share_a_bus_address_but_no_memory(surveyed):
    workers = [surveyed("one", "0:1", uuid) for uuid in "aba"]
    assert choose_transport("auto", "cuda", workers[:2]).transport == "comms"
    assert memory_sharers("cuda", workers) == [2, 1, 2]


def test_workers_that_missed_their_gpus_are_refused(surveyed, monkeypatch):
    monkeypatch.setattr(connect, "visible_gpus", lambda: ["0", "1"])
    workers = [surveyed("one", uuid, uuid) for uuid in "aab"]
    with pytest.raises(gf.Error, match=rf"2 workers of {__file__}:\d+ are on only 1 GPU.*__main__"):
        connect._require_own_gpus(workers[:2])
    connect._require_own_gpus(workers)
    connect._require_own_gpus(workers[:1])


@pytest.mark.gpu
def test_the_uuid_is_the_drivers():
    listing = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True)
    assert probe.abilities().gpu_uuid in listing.replace("-", "")


def test_a_worker_opens_its_own_gpu_whichever_is_current(monkeypatch):
    current = [3]

    class Selection:
        def __init__(self, gpu):
            self.gpu = gpu

        def __enter__(self):
            current.append(self.gpu)

        def __exit__(self, *_):
            current.pop()

    monkeypatch.setattr(cupy.cuda, "Device", Selection)
    monkeypatch.setattr(plugin, "Runtime", lambda *_: current[-1])
    worker = SimpleNamespace(state=SimpleNamespace(nthreads=1))
    assert plugin.RankPlugin._runtime(SimpleNamespace(runtimes={}, _worker=worker), "cuda") == 0


@pytest.fixture
def pretended(monkeypatch):
    """Opens the device of a GPU that need not exist, and lists the copies and waits it makes."""
    from gpuflow_workers.devices import cuda

    def opened(**attributes):
        calls = []
        attributes["MultiProcessorCount"] = attributes["MaxSharedMemoryPerBlockOptin"] = 1
        attributes["MaxThreadsPerMultiProcessor"] = 1
        gpu = SimpleNamespace(id=0, compute_capability="90", attributes=attributes, mem_info=(1, 1))
        stream = SimpleNamespace(ptr=0, synchronize=lambda: calls.append("wait"))
        monkeypatch.setattr(cupy.cuda, "Device", lambda: gpu)
        monkeypatch.setattr(cuda, "bindings", None)
        monkeypatch.setattr(cuda.runtime, "driverGetVersion", lambda: 13000)
        monkeypatch.setattr(cuda.runtime, "memcpyAsync", lambda *_: calls.append("copy"))
        monkeypatch.setattr(cuda.CUDADevice, "new_stream", lambda _: stream)
        monkeypatch.setattr(cuda.CUDADevice, "is_pageable", lambda _, address: address == PAGEABLE)
        return cuda.CUDADevice(Metrics()), calls

    return opened


def test_cupy_alone_is_enough(pretended):
    assert not pretended()[0]._starts_early


@pytest.mark.parametrize("shares_tables", [0, 1])
def test_a_gpu_that_reads_pageable_memory_in_place_is_waited_for(pretended, shares_tables):
    device, calls = pretended(PageableMemoryAccessUsesHostPageTables=shares_tables)
    device.copy(64, 128, 8)
    device.copy(64, PAGEABLE, 8)
    assert calls == ["copy", "copy"] + ["wait"] * shares_tables


@on("cpu")
def test_feeds_taps_and_borrowers_select_the_engines_device(engine, monkeypatch):
    device, current, seen = engine._backend._runtime.device, threading.local(), []

    @contextmanager
    def selected():
        before, current.is_ours = getattr(current, "is_ours", False), True
        yield
        current.is_ours = before

    def look(*_):
        seen.append(getattr(current, "is_ours", False))
        return 1.0

    def step(x):
        gf.tap(look, x)
        return x + gf.feed(items, like=1.0)

    monkeypatch.setattr(device, "selected", selected)
    items = map(look, range(2))
    assert float(gf.loop(step, 0.0, steps=2)) == 2
    monkeypatch.setattr(device, "current_stream", lambda: look() and device.stream)
    with device.borrowed():
        assert seen == [True] * 5


def test_no_thread_frees_memory_during_a_capture():
    freed, lender = [], Lender(0)

    class Pointer:
        def __init__(self, nbytes):
            self.ptr = nbytes

        def __del__(self):
            freed.append(self.ptr)

    with cupy.cuda.using_allocator(Pointer):
        held = list(map(lender.allocator(), (1, 2, 3, 4)))
    assert [pointer.ptr for pointer in held] == [1, 2, 3, 4] and not freed
    held.pop()
    with pytest.raises(ZeroDivisionError), lender.capturing():
        held.pop()
        dropping = threading.Thread(target=held.pop)
        dropping.start()
        dropping.join()
        assert freed == [4]
        raise ZeroDivisionError
    assert sorted(freed) == [2, 3, 4]
    assert lender.allocator() == cupy.cuda.get_allocator()


def drop_an_array_during_a_capture(rank):
    """Returns the bytes that RMM got back, and what the graph's three launches counted."""
    import rmm

    device, in_use = rank[0].device, rmm.mr.get_current_device_resource().get_allocated_bytes
    held, counter = [device.empty(1 << 20, "u1")], cupy.zeros(1, np.int32)
    code = Code((("int *", "counter"),), (), "if (THREAD == 0) COUNT(counter);")
    device.load([code])

    def launches():
        device.launch(Routine(code, (), 1), [0, 0, counter.data.ptr], device.stream)
        dropping = threading.Thread(target=held.clear)
        dropping.start()
        dropping.join()

    before = in_use()
    graph = device.record(launches)
    returned = before - in_use()
    with device.new_stream():  # it takes the freed block, and waits for the pool's event
        cupy.zeros(1 << 20, "u1").sum().item()
    for _ in range(3):
        graph.launch(device.stream)
    return returned, counter.item()


@pytest.mark.gpu
@pytest.mark.parametrize("pool", [{"rmm_pool_size": "64 MiB"}, {"rmm_async": True}], ids=str)
def test_rmm_gets_back_an_array_that_was_dropped_during_a_capture(pool):
    pytest.importorskip("rmm")
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(n_workers=1, rmm_track_allocations=True, **pool, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
        gf.Engine(client, device="cuda") as engine,
    ):
        ((returned, launches),) = engine._backend.ask(drop_an_array_during_a_capture)
        assert returned >= 1 << 20 and launches == 3
        assert gf.linalg.cg(gf.gallery.poisson2d(300), gf.random(90_000))[1] == 0
