"""Schedulers and workers that cannot serve are named, with the cure."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from distributed.core import Status

import gpuflow as gf
import gpuflow_workers
from gpuflow.cli import main
from gpuflow.dashboard.monitor import Monitor
from gpuflow.engine.cluster import inquiry
from gpuflow.engine.cluster.admission import Admission
from gpuflow.engine.cluster.inquiry import WorkerFacts
from gpuflow.engine.cluster.survey import choose_device, choose_transport, memory_sharers
from gpuflow.engine.cluster.worker_group import WorkerGroup
from gpuflow_workers.devices import probe
from gpuflow_workers.devices.compilers import c_compiler
from tests.conftest import cpu_cluster, threaded_cluster
from tests.engine.harm import eventually
from tests.helpers import T

CURE = f"install gpuflow {gf.__version__} in its environment and restart it"
HERE = probe.Abilities("no GPU is visible", "", "it needs a GPU", False, None, "host", 1, (1, 1))
CPU = {"no_cuda": "no GPU is visible", "has_gpu": False, "gpu": None}
IDLE_GPU = {"no_cuda": "CuPy is not installed", "has_gpu": True, "gpu": None}
NO_NCCL = {"no_nccl": "no NCCL", "nccl_version": 0}
LOOPBACK = {"nccl_on_loopback": True}


def gpu(bus, **changes):
    own = {"no_cuda": "", "no_nccl": "", "has_gpu": True, "gpu": ("host", bus)}
    return own | {"nccl_version": 22809} | changes


def install(folder, version):
    """It has none of this version's classes and functions."""
    for package in ("gpuflow", "gpuflow_workers"):
        (folder / package).mkdir(exist_ok=True)
        (folder / package / "__init__.py").write_text(f"__version__ = {version!r}\n")


def libraries_but_gpuflow(folder):
    """Those on `PYTHONPATH` come first, as they do here."""
    folder.mkdir()
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sites = [*given, *site.getsitepackages()]
    found = (library for each in reversed(sites) for library in Path(each).resolve().glob("*"))
    for name, library in {library.name: library for library in found}.items():
        if not name.startswith("gpuflow"):
            (folder / name).symlink_to(library)
    return folder


@contextmanager
def stock_dask(folder, *command):
    """Its only gpuflow is the one in `folder`, since `-S` hides the installed one."""
    folder.mkdir(exist_ok=True)
    where = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    path = os.pathsep.join([str(folder), str(libraries_but_gpuflow(folder / "libraries"))])
    command = [sys.executable, "-S", "-m", "dask", *map(str, command), *where]
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}) as process:
        try:
            yield process
        finally:
            process.kill()


def stock_worker(client, folder):
    options = ["--no-nanny", "--nthreads", 1, "--local-directory", folder, "--name", folder.name]
    return stock_dask(folder, "worker", client.scheduler.address, *options)


def await_running(client, workers):
    def running(dask_scheduler):
        return len(dask_scheduler.running)

    eventually(lambda: client.run_on_scheduler(running) == workers, "workers are missing")


def addresses(client):
    names = client.run(lambda dask_worker: str(dask_worker.name))
    return {name: address for address, name in names.items()}


def info(capsys, address, *options):
    status = main(["info", "--scheduler", address, *options])
    return status, capsys.readouterr().out


def test_a_scheduler_without_this_version_is_named(tmp_path, capsys):
    file = tmp_path / "scheduler.json"
    with stock_dask(tmp_path, "scheduler", "--port", 0, "--scheduler-file", file):
        eventually(lambda: file.exists() and file.read_text().endswith("}"), "no scheduler")
        address = json.loads(file.read_text())["address"]
        with pytest.raises(gf.Error, match=f"scheduler at {address} cannot load gpuflow .*{CURE}"):
            gf.Engine(address)

        old = f"scheduler at {address} runs gpuflow 0.0.1, but .*{CURE}"
        install(tmp_path, "0.0.1")
        with pytest.raises(gf.Error, match=old):
            gf.Engine(address)

        install(tmp_path, gf.__version__)  # with no restart, it keeps what it has loaded
        status, text = info(capsys, address, "--json")
        report = json.loads(text)
        assert status == 2 and report["scheduler"] == {"address": address, "gpuflow": "0.0.1"}
        assert re.search(old, report["faults"][0]) and "no worker" in report["faults"][1]


def test_workers_without_this_version_are_named(tmp_path, capsys):
    (tmp_path / "old").mkdir()
    install(tmp_path / "old", "0.0.1")
    with (
        cpu_cluster(1, processes=False, protocol="tcp://") as client,
        stock_worker(client, tmp_path / "bare") as bare_process,
        stock_worker(client, tmp_path / "old"),
    ):
        await_running(client, 3)
        at = addresses(client)
        bare = rf"worker {at['bare']} \(named 'bare'\) cannot load gpuflow .*No module.*{CURE}"
        old = rf"worker {at['old']} \(named 'old'\) runs gpuflow 0.0.1, but .*{CURE}"
        with pytest.raises(gf.Error, match=rf"({bare}|{old}) \(1 more"):
            gf.Engine(client, device="cpu")

        status, text = info(capsys, client.scheduler.address, "--device", "cpu")
        assert status == 2 and re.search(f"^fault +{bare}", text, re.M) and re.search(old, text)
        assert re.search(rf"worker {at['0']}\n  name +0\n  gpuflow +{gf.__version__}\n", text)

        bare_process.kill()
        await_running(client, 2)
        with pytest.raises(gf.Error, match=f"{old}$"):
            gf.Engine(client, device="cpu")


def test_a_worker_with_other_source_under_this_version_is_named(tmp_path):
    for package in (gf, gpuflow_workers):
        for folder in ("copied", "edited"):
            shutil.copytree(package.__path__[0], tmp_path / folder / package.__name__)
    (tmp_path / "copied/gpuflow/.#ranking.py").symlink_to("an editor's lock")
    with (tmp_path / "edited/gpuflow/ranking.py").open("a") as source:
        source.write("DAMPING = 0.9\n")
    with (
        cpu_cluster(0, processes=False, protocol="tcp://") as client,
        stock_worker(client, tmp_path / "copied"),
        stock_worker(client, tmp_path / "edited"),
    ):
        await_running(client, 2)
        other = r"\(named 'edited'\) runs other source of gpuflow .* one commit .* its install$"
        with pytest.raises(gf.Error, match=other):
            gf.Engine(client, device="cpu")


def pretended(dask_worker):
    return replace(probe.abilities(), **getattr(dask_worker, "pretence", CPU))


def test_a_mix_of_cpu_and_gpu_workers_needs_a_choice(monkeypatch, capsys):
    monkeypatch.setattr(inquiry, "abilities", pretended)
    with threaded_cluster(2) as client:
        with_gpu, without = client.cluster.workers.values()
        with_gpu.pretence = gpu("1")
        mix = f'{with_gpu.address} .* has a GPU, and worker {without.address} .*device="cpu"'
        with pytest.raises(gf.Error, match=mix):
            gf.Engine(client)
        status, text = info(capsys, client.scheduler.address)
        assert status == 2 and re.search(mix, text)
        with gf.Engine(client, device="cpu") as engine:
            assert engine.workers == 2 and gf.linalg.cg(T(40), np.ones(40))[1] == 0


def test_a_newcomer_of_another_version_is_left_out_with_one_warning():
    """This one loads the plugin, as a real release would, and only its number differs."""
    with cpu_cluster(1) as client, gf.Engine(client, device="cpu") as engine:
        client.cluster.scale(2)
        await_running(client, 2)
        late = addresses(client)["1"]
        client.run(exec, "import gpuflow_workers as w; w.__version__ = '9.9'", {}, workers=[late])
        with warnings.catch_warnings(record=True, action="always") as seen:
            for size in (40, 41):
                assert gf.linalg.cg(T(size), np.ones(size))[1] == 0
        (warning,) = [w for w in seen if w.category is RuntimeWarning]
        expected = rf"left out: worker {late} \(named '1'\) runs gpuflow 9.9, .*{CURE}"
        assert re.search(expected, str(warning.message)) and warning.filename == __file__
        assert engine.workers == 1


def test_a_newcomer_without_gpuflow_starts_and_is_left_out(tmp_path):
    with (
        cpu_cluster(1, processes=False, protocol="tcp://") as client,
        gf.Engine(client, device="cpu"),
        stock_worker(client, tmp_path / "bare"),
    ):
        await_running(client, 2)
        with pytest.warns(RuntimeWarning, match=rf"\(named 'bare'\) cannot load gpuflow .*{CURE}"):
            assert gf.linalg.cg(T(40), np.ones(40))[1] == 0
        assert client.submit(abs, -1, workers=["bare"]).result() == 1


def test_a_newcomer_without_the_device_is_left_out_with_a_warning(monkeypatch):
    with threaded_cluster(1) as client, gf.Engine(client, device="cpu") as engine:
        monkeypatch.setattr(inquiry, "abilities", pretended)
        client.cluster.scale(2)
        await_running(client, 2)
        late = client.cluster.workers[1]
        late.pretence = {"no_compiler": "no C compiler: install gcc"}
        with pytest.warns(RuntimeWarning, match=f"left out: worker {late.address} .*install gcc"):
            gf.csr(T(40))
        assert engine.workers == 1


def members(*changes, protocol="tcp"):
    return [
        WorkerFacts(f"{protocol}://w:{n}", f"w{n}", None, replace(HERE, **own))
        for n, own in enumerate(changes)
    ]


@pytest.mark.parametrize(
    ("asked", "workers", "message"),
    [
        ("auto", [IDLE_GPU] * 3, r"w:0 \(named 'w0'\) has a GPU that .* 2 more: CuPy is not"),
        ("auto", [gpu("1"), IDLE_GPU], r"w:1 \(named 'w1'\) has a GPU that it cannot use: CuPy"),
        ("cuda", [gpu("1"), CPU], r"w:1 \(named 'w1'\) cannot use the cuda device: no GPU"),
    ],
)
def test_gpus_are_not_left_idle_in_silence(asked, workers, message):
    with pytest.raises(gf.Error, match=f'{message}.*device="cpu"'):
        choose_device(asked, members(*workers))
    assert choose_device("cpu", members(*workers)) == "cpu"


@pytest.mark.parametrize(
    ("workers", "transport", "reason"),
    [
        (members(gpu("1"), gpu("2")), "nccl", "a GPU of its own"),
        (members(gpu("1"), gpu("2"), gpu("1")), "comms", "w:0 .* and .*w:2 .* share a GPU"),
        (members(gpu("1"), gpu("2", **NO_NCCL)), "comms", "w:1 .*no NCCL"),
        (members(gpu("1"), gpu("2"), protocol="tls"), "comms", "TLS"),
        (members(gpu("1", **LOOPBACK), gpu("2"), protocol="tls"), "comms", "TLS"),
        (members(gpu("1", **LOOPBACK), gpu("2", **LOOPBACK), protocol="tls"), "nccl", "own"),
        (members(CPU, CPU), "shared", "one host"),
        (members(CPU, CPU, protocol="tls"), "shared", "one host"),
        (members(CPU, {"host": "far"}), "comms", "w:0 .* and .*w:1 .* do not share"),
        (members({"shared_memory": None}, CPU), "comms", "w:0 .* cannot write"),
    ],
)
def test_a_transport_comes_with_its_reason(workers, transport, reason):
    choice = choose_transport("auto", choose_device("auto", workers), workers)
    assert choice.transport == transport and re.search(reason, choice.reason)


def test_a_tls_cluster_gets_nccl_between_hosts_if_it_asks():
    workers = members(gpu("1"), gpu("2"), protocol="tls")
    assert choose_transport("nccl", "cuda", workers).transport == "nccl"


def test_workers_with_two_versions_of_nccl_are_refused_if_they_would_use_it():
    mixed = gpu("1"), gpu("2", nccl_version=23007)
    for asked in ("auto", "nccl"):
        with pytest.raises(gf.Error, match=r"w:0 .* NCCL 22809 and .*w:1 .* NCCL 23007.*install"):
            choose_transport(asked, "cuda", members(*mixed))
    assert choose_transport("comms", "cuda", members(*mixed)).transport == "comms"
    assert choose_transport("auto", "cuda", members(*mixed, protocol="tls")).transport == "comms"
    assert choose_transport("auto", "cpu", members(*mixed)).transport == "shared"


@pytest.mark.parametrize(
    ("first", "newcomer", "transport", "refusal"),
    [
        ([gpu("1"), gpu("2")], gpu("3"), "nccl", None),
        ([gpu("1"), gpu("2")], gpu("3", **NO_NCCL), "nccl", "no NCCL"),
        ([gpu("1"), gpu("2")], gpu("3", nccl_version=23007), "nccl", "NCCL 23007"),
        ([gpu("1"), gpu("2")], gpu("2"), "nccl", "share a GPU"),
        ([gpu("1")], gpu("2"), "nccl", None),
        ([gpu("1")], gpu("2", **NO_NCCL), "solo", "no NCCL"),
        ([gpu("1")], gpu("1"), "comms", None),
        ([gpu("1", **NO_NCCL)], gpu("2", **NO_NCCL), "comms", None),
        ([gpu("1"), gpu("1")], gpu("2", **NO_NCCL), "comms", None),
        ([CPU, CPU], {"host": "far"}, "comms", None),
    ],
)
def test_a_newcomer_never_costs_the_others_their_nccl(
    first, newcomer, transport, refusal, monkeypatch
):
    monkeypatch.setattr(inquiry, "abilities", pretended)
    with threaded_cluster(len(first) + 1) as client:
        *early, late = client.cluster.workers.values()
        for worker, pretence in zip([*early, late], [*first, newcomer], strict=True):
            worker.pretence = pretence
        client.register_plugin(Monitor())
        client.register_plugin(Admission())
        client.cluster.scheduler.workers[late.address].status = Status.init
        group = WorkerGroup(client, "auto", raise_if_cancelled=lambda: None)
        client.cluster.scheduler.workers[late.address].status = Status.running
        with warnings.catch_warnings(record=True, action="always") as seen:
            group.regroup(needs_more=False, is_idle=True)
        told = [str(w.message) for w in seen if w.category is RuntimeWarning]
        assert (group.transport, len(group.members)) == (transport, len(first) + (not refusal))
        assert [late.address in text and refusal in text for text in told] == [True] * bool(refusal)


def test_workers_share_memory_only_within_a_container():
    workers = members({"container": "a"}, {"container": "b"}, {"container": "a"}, CPU)
    assert memory_sharers("cpu", workers) == [2, 1, 2, 1]


@pytest.mark.parametrize(("status", "count"), [(0, 2), (0, 0), (100, 2)])
def test_a_gpu_is_found_without_cupy(tmp_path, monkeypatch, status, count):
    monkeypatch.setattr(probe, "DRIVER", str(tmp_path / "driver.so"))
    assert not probe.driver_has_gpu()
    source = Path(tmp_path, "driver.c")
    source.write_text(
        f"int cuInit(unsigned flags) {{ return {status}; }}\n"
        f"int cuDeviceGetCount(int *count) {{ *count = {count}; return 0; }}\n"
    )
    subprocess.run([*c_compiler().command, "-shared", "-o", probe.DRIVER, source], check=True)
    assert probe.driver_has_gpu() == (status == 0 and count > 0)


@pytest.mark.gpu
def test_the_real_driver_is_found():
    assert probe.driver_has_gpu()
