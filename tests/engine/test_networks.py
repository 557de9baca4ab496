"""Clusters that are more than loopback: workers with a network between them, and TLS."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask.config
import numpy as np
import pytest
from distributed import Client, Security

import gpuflow as gf
from tests.conftest import cpu_cluster
from tests.helpers import assert_same, random_matrix, total

# These exist only inside the namespaces, so they cannot clash with the machine's own.
HOSTS = ("10.0.0.1", "10.0.0.2")
SCHEDULER_PORT = "8786"
ROOT = Path(__file__).parents[2]


def check_answers(client):
    """Checks CG and a transposed product, and returns the bytes that each sent through comms."""
    random = np.random.default_rng(0)
    with gf.Engine(client, device="cpu") as engine:
        assert engine.workers == 2
        at_start = total(engine, "bytes_staged")
        A, b = gf.gallery.poisson2d(40), random.standard_normal(1600)
        x, info = gf.linalg.cg(A, b, rtol=1e-8)
        after_cg = total(engine, "bytes_staged")
        assert info.converged
        assert np.linalg.norm(b - A.to_scipy() @ x) <= 2e-8 * np.linalg.norm(b)

        matrix, y = random_matrix(random, 3000, 2000), random.standard_normal(3000)
        before_product = total(engine, "bytes_staged")
        assert_same(gf.csr(matrix).T @ (gf.sync_in(y, split=gf.split.Block()) + 0), matrix.T @ y)
        return after_cg - at_start, total(engine, "bytes_staged") - before_product


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


def python_in(namespace, *arguments):
    return ["ip", "netns", "exec", namespace, sys.executable, *arguments]


@contextmanager
def running(command):
    process = subprocess.Popen(command, cwd=ROOT)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def namespaces():
    """Two network namespaces, joined to each other and to nothing else."""
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    if not shutil.which("ip"):
        pytest.skip("the ip command of iproute2 is not installed")
    names = [f"gpuflow-{uuid.uuid4().hex[:12]}" for _ in HOSTS]
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
                ip(f"netns exec {name} ip link set lo up")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"network namespaces are refused: {refusal.stderr.strip()}")
        for name, host in zip(names, HOSTS, strict=True):
            ip(f"-n {name} address add {host}/24 dev wire")
            ip(f"-n {name} link set wire up")
        yield names


@pytest.fixture(scope="module")
def scheduler(namespaces, tmp_path_factory):
    """The address of a scheduler in the first namespace, which has a worker in each."""
    address = f"tcp://{HOSTS[0]}:{SCHEDULER_PORT}"
    scratch = tmp_path_factory.mktemp("workers")
    with ExitStack() as processes:

        def start(namespace, host, *command):
            options = ["--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"]
            processes.enter_context(running(python_in(namespace, "-m", "dask", *command, *options)))

        start(namespaces[0], HOSTS[0], "scheduler", "--port", SCHEDULER_PORT)
        # Without a nanny, a worker has no child that could outlive the test.
        worker = ["worker", address, "--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
        for namespace, host in zip(namespaces, HOSTS, strict=True):
            start(namespace, host, *worker, "--local-directory", scratch)
        yield address


def act_as_client(scheduler, transport):
    with Client(scheduler, timeout=60) as client, dask.config.set({"gpuflow.transport": transport}):
        client.wait_for_workers(2, timeout=60)
        hosts = [address.removeprefix("tcp://").split(":")[0] for address in client.nthreads()]
        assert sorted(hosts) == list(HOSTS)
        staged = check_answers(client)
    if transport == "comms":
        assert min(staged) > 0, staged


@pytest.mark.parametrize("transport", ["comms", "auto"])
def test_workers_in_two_network_namespaces(namespaces, scheduler, transport):
    # This process has no route to the scheduler, so the client is a process beside it.
    client = python_in(namespaces[0], "-m", "tests.engine.test_networks", scheduler, transport)
    subprocess.run(client, cwd=ROOT, check=True, timeout=180)


@pytest.mark.parametrize("transport", ["comms", "auto"])
def test_a_tls_cluster_on_one_host_shares_memory_unless_told_not_to(transport):
    with (
        cpu_cluster(2, security=Security.temporary(), protocol="tls://") as client,
        dask.config.set({"gpuflow.transport": transport}),
    ):
        addresses = [client.scheduler.address, *client.nthreads()]
        assert all(address.startswith("tls://") for address in addresses)
        assert [staged > 0 for staged in check_answers(client)] == [transport == "comms"] * 2


if __name__ == "__main__":
    act_as_client(*sys.argv[1:])
