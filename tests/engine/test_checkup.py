"""`gpuflow info --scheduler`. `test_unfit.py` has it on clusters with the wrong software."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter

import dask.config
import pytest
from distributed import Security

import gpuflow as gf
from gpuflow.cli import main
from gpuflow.engine import checkup
from gpuflow.engine.cluster import inquiry
from gpuflow_workers.devices import probe
from gpuflow_workers.jobs.network import ring_pairs
from gpuflow_workers.transports.comms import CommsTransport
from tests.conftest import cpu_cluster, threaded_cluster
from tests.engine.harm import eventually


def info(capsys, client, *options):
    status = main(["info", "--scheduler", client.scheduler.address, *options])
    return status, capsys.readouterr().out


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("cluster", "device", "transport", "links"),
    [
        ("client1", "cpu", "solo", 0),
        ("client2", "cpu", "comms", 1),
        ("client3", "cpu", "shared", 3),
        on_gpu("nccl_client", "cuda", "nccl", 1),
        on_gpu("nccl_client", "cuda", "comms", 1),
        on_gpu("nccl_client3", "cuda", "nccl", 3),
    ],
)
def test_a_sound_cluster_is_described_and_timed(request, capsys, cluster, device, transport, links):
    client = request.getfixturevalue(cluster)
    asked = "cpu" if device == "cpu" else "auto"
    with dask.config.set({"gpuflow.transport": "comms" if transport == "comms" else "auto"}):
        status, text = info(capsys, client, "--json", "--device", asked)
    report, addresses = json.loads(text), sorted(client.nthreads())
    assert (report["faults"], status) == ([], 0)
    assert " ".join(sorted(report)) == (
        "device faults links scheduler transport transport_reason workers"
    )
    assert (report["device"], report["transport"]) == (device, transport)
    assert [worker["address"] for worker in report["workers"]] == addresses
    for worker in report["workers"]:
        assert (worker["gpuflow"], worker["dask"]) == (gf.__version__, dask.__version__)
        assert "sm_" in worker["gpu 0"] if device == "cuda" else "compiler" in worker["cpu"]
    assert len({tuple(link["workers"]) for link in report["links"]}) == links
    for link in report["links"]:
        assert set(link["workers"]) <= set(addresses)
        assert link["latency_seconds"] > 0 and link["bytes_per_second"] > 0


@pytest.mark.parametrize("size", [3, 4, 5, 64, 65])
def test_any_ring_is_timed_in_three_turns(size):
    pairs, turns = ring_pairs(size), Counter()
    assert {frozenset(pair) for pair in pairs} == {
        frozenset({rank, (rank + 1) % size}) for rank in range(size)
    }
    for first, second in pairs:
        turns[first] = turns[second] = 1 + max(turns[first], turns[second])
    assert len(pairs) == size and max(turns.values()) <= 3


def test_damaged_bytes_are_a_fault(capsys, monkeypatch):
    pack = CommsTransport._pack
    monkeypatch.setattr(CommsTransport, "_pack", lambda *args: pack(*args) ^ 1)
    with threaded_cluster(2) as client, dask.config.set({"gpuflow.transport": "comms"}):
        status, text = info(capsys, client, "--device", "cpu")
    assert status == 2 and re.search("^fault +8 bytes from worker .* damaged", text, re.M)


async def stuck_if_second(dask_worker):
    if dask_worker.name == 1:
        await asyncio.Event().wait()
    return probe.abilities()


def test_a_silent_worker_is_a_fault_and_the_others_are_described(capsys, monkeypatch):
    monkeypatch.setattr(inquiry, "abilities", stuck_if_second)
    with threaded_cluster(2) as client:
        status, text = info(capsys, client, "--device", "cpu", "--timeout", "3")
    assert status == 2 and re.search(r"\(named '1'\) has not answered in 3 s", text)
    assert len(re.findall("^worker ", text, re.M)) == 2


_begun, _may_end = threading.Event(), threading.Event()


def occupy(rank):
    _begun.set()
    return _may_end.wait(60)


def test_a_busy_cluster_is_described_and_its_job_is_left_alone(capsys, monkeypatch):
    links = checkup._links  # only the wait for the job's workers is cut short
    monkeypatch.setattr(checkup, "_links", lambda client, device, _: links(client, device, 0.1))
    with threaded_cluster(2) as client, gf.Engine(client, device="cpu") as engine:
        backend = engine._backend
        job = backend.sync_order.submit(lambda: backend.ask(occupy))
        eventually(_begun.is_set, "the job has not begun")
        status, text = info(capsys, client, "--device", "cpu", "--timeout", "60")
        _may_end.set()
        assert job.result() == [True, True]
    assert status == 2 and "another job has the workers" in text
    assert re.search("^transport +shared", text, re.M)


def test_a_tls_cluster_is_reached_with_dasks_settings(tmp_path, capsys):
    security, environment = Security.temporary(), dict(os.environ)
    for name, text in [
        ("CA_FILE", security.tls_ca_file),
        ("CLIENT__CERT", security.tls_client_cert),
        ("CLIENT__KEY", security.tls_client_key),
    ]:
        (tmp_path / name).write_text(text)
        environment[f"DASK_DISTRIBUTED__COMM__TLS__{name}"] = str(tmp_path / name)
    with cpu_cluster(2, security=security, protocol="tls://") as client:
        command = ["info", "--scheduler", client.scheduler.address, "--device", "cpu"]
        assert main(command) == 2
        assert "client.cert" in capsys.readouterr().err
        run = subprocess.run(
            [sys.executable, "-m", "gpuflow", *command],
            env=environment,
            capture_output=True,
            text=True,
        )
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search("^transport +shared: ", run.stdout, re.M)
    assert re.search(r"^link +tls://\S+ <-> tls://\S+: [\d,.]+ us, [\d.]+ GB/s", run.stdout, re.M)
