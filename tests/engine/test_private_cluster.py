"""A cluster that an engine starts serves that engine in full, and nobody else."""

import asyncio
import json
import os
import ssl
import stat
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import ProxyHandler, build_opener

import dask.array as da
import dask.config
import numpy as np
import psutil
import pytest
from distributed import Client, Security, rpc

import gpuflow as gf
from gpuflow.engine.cluster import private
from gpuflow_workers.devices.probe import gpu_count
from tests.engine.harm import doom_after_a_checkpoint, kill, last_worker, one_warning
from tests.helpers import T, assert_same, total

A_SITES_SETTINGS = {"NCCL_SOCKET_IFNAME": "^lo", "NCCL_RAS_ENABLE": "1"}
ROOT = Path(__file__).parents[2]


def listening(pid):
    sockets = psutil.Process(pid).net_connections("inet")
    return {s.laddr for s in sockets if s.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}


def dasks_addresses(client):
    nannies = client.run(lambda dask_worker: dask_worker.nanny)
    return [client.scheduler.address, *nannies, *nannies.values()]


async def admits(address, **connection):
    try:
        async with rpc(address, timeout=10, connection_args=connection) as server:
            return "type" in await server.identity()
    except OSError:
        return False


async def try_without_the_key(addresses):
    """In plain text, with no certificate, and with one of its own. It would trust any server."""
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    self_made = Security.temporary().get_connection_args("client")["ssl_context"]
    for context in (anonymous, self_made):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    attempts = [admits(address.replace("tls://", "tcp://")) for address in addresses]
    attempts += [admits(a, ssl_context=c) for a in addresses for c in (anonymous, self_made)]
    return await asyncio.gather(*attempts)


def assert_only_the_key_admits(client):
    addresses = dasks_addresses(client)
    command = [sys.executable, "-m", "tests.engine.test_private_cluster", *addresses]
    admitted = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=120))
    assert admitted == [False] * 3 * len(addresses)
    assert all(asyncio.run(admits(address, **client.connection_args)) for address in addresses)


def fetch(url):
    try:
        with build_opener(ProxyHandler({})).open(url) as page:
            return page.status, page.read().decode()
    except HTTPError as refusal:
        with refusal:
            return refusal.status, f"{refusal.headers}{refusal.read().decode()}"


def assert_only_the_link_admits(link):
    secret = urlsplit(link).path.split("/")[1]
    assert len(secret) >= 32 and fetch(link)[0] == fetch(urljoin(link, "metrics"))[0] == 200
    assert "bokeh.min.js" in fetch(urljoin(link, "status"))[1]
    for path in ("/", "/sitemap.json", "/gpuflow", "/status", "/metrics", "/info/main/logs.html"):
        status, text = fetch(urljoin(link, path))
        assert status == 403 and "dashboard_link" in text and secret not in text


@pytest.fixture
def audit(monkeypatch):
    """It returns the other ports that the workers listen on. The scheduler and nannies are here."""
    for name, value in A_SITES_SETTINGS.items():
        monkeypatch.setenv(name, value)
    earlier = listening(os.getpid())

    def check(client):
        here = listening(os.getpid()) - earlier
        workers = set().union(*map(listening, client.run(os.getpid).values()))
        assert [at for at in here | workers if not ip_address(at.ip).is_loopback] == []
        assert {name: os.environ[name] for name in A_SITES_SETTINGS} == A_SITES_SETTINGS
        guarded = {urlsplit(address).port for address in dasks_addresses(client)}
        dashboard = client.scheduler_info()["services"]["dashboard"]
        assert {at.port for at in here} - guarded == {dashboard}
        return {at.port for at in workers} - guarded

    return check


def solve():
    assert gf.linalg.cg(T(20), np.ones(20))[1] == 0


def nccl_interfaces(client):
    return set(client.run(os.getenv, "NCCL_SOCKET_IFNAME").values())


def test_strangers_are_refused_and_cpu_workers_still_share_memory(audit):
    with gf.Engine(workers=2, device="cpu") as engine:
        client = engine._backend.client
        solve()
        assert engine._backend.transport == "shared" and total(engine, "bytes_staged") == 0
        assert not audit(client)
        assert_only_the_key_admits(client)
        assert_only_the_link_admits(engine.dashboard_link)


def test_no_other_user_can_write_to_the_folders_that_dask_imports_from():
    def scratch_on_path():
        return [folder for folder in sys.path if "dask-scratch-space" in folder]

    earlier = set(scratch_on_path())
    with gf.Engine(workers=1, device="cpu") as engine:
        (on_worker,) = engine._backend.client.run(scratch_on_path).values()
        added = {*on_worker, *scratch_on_path()} - earlier
    (parent,) = {Path(folder.partition("dask-scratch-space")[0]) for folder in added}
    assert parent.stat().st_uid == os.geteuid() and stat.S_IMODE(parent.stat().st_mode) == 0o700


def test_dasks_collections_feeds_taps_and_checkpoints_work_with_the_key():
    with dask.config.set({"gpuflow.checkpoint-interval": "10 ms"}):
        engine = gf.Engine(workers=2, device="cpu")
    with engine:
        client, ramp, seen = engine._backend.client, np.arange(300_000.0), []
        assert da.arange(100, chunks=10).sum().compute() == 4950
        assert_same((gf.sync_in(ramp) + 1).to_dask().compute(), ramp + 1)
        assert_same(gf.sync_in(da.from_array(ramp, chunks=100_000)).compute(), ramp)

        def step(x):
            gf.tap(seen.append, x)
            return x + gf.feed([1.0, 2.0, 3.0], like=x)

        assert float(gf.loop(step, 0.0, steps=3)) == 6 and seen == [0, 1, 3]

        address = doom_after_a_checkpoint(client)
        with one_warning(f"{address} was lost.*from a checkpoint"):
            assert_same(gf.loop(lambda x: x + 1, ramp, steps=30_000).compute(), ramp + 30_000)


def test_a_worker_that_is_slow_to_restart_is_waited_for(tmp_path):
    """Its second start takes longer than Dask allows, and than an engine waits for a stranger."""
    slow_restart = f"""
import pathlib, time
def dask_setup(worker):
    if (started := pathlib.Path({str(tmp_path / "started")!r})).exists():
        time.sleep(3.5)
    started.touch()
"""
    settings = {"deploy.lost-worker-timeout": "10 ms", "worker.preload": [slow_restart]}
    with (
        dask.config.set({f"distributed.{key}": value for key, value in settings.items()}),
        gf.Engine(workers=1, device="cpu") as engine,
    ):
        x = gf.sync_in(np.ones(2000)).persist()
        kill(engine._backend.client, *last_worker(engine._backend.client))
        with one_warning("goes on with 1 worker"):
            assert float(x.sum()) == 2000


def test_the_cluster_for_shared_gpus_without_its_gpus(audit, monkeypatch):
    monkeypatch.setattr(private, "visible_gpus", lambda: ["0"])
    with (
        private.start_cluster(2, "cuda") as cluster,
        Client(cluster, set_as_default=False) as client,
        gf.Engine(client, device="cpu") as engine,
    ):
        assert engine.workers == 2 and not audit(client)
        assert all(address.startswith("tls://") for address in dasks_addresses(client))
        assert_only_the_link_admits(engine.dashboard_link)
        assert nccl_interfaces(client) == {"lo"}


@pytest.mark.gpu
def test_dask_cudas_cluster(audit):
    with gf.Engine(workers=gpu_count(), device="cuda") as engine:
        client = engine._backend.client
        assert type(client.cluster).__name__ == "LocalCUDACluster"
        solve()
        assert engine._backend.transport == ("nccl" if gpu_count() > 1 else "solo")
        audit(client)
        assert nccl_interfaces(client) == {"lo"}
        assert_only_the_key_admits(client)
        assert_only_the_link_admits(engine.dashboard_link)


@pytest.mark.gpu
def test_strangers_are_refused_and_gpu_workers_still_use_nccl(audit):
    """NCCL lets the workers share a GPU, since it takes each for a host."""
    pose_as_a_host = """
import os
def dask_setup(worker):
    os.environ.update(NCCL_HOSTID=worker.id, NCCL_IB_DISABLE="1")
"""
    with dask.config.set({"distributed.worker.preload": [pose_as_a_host]}):
        engine = gf.Engine(workers=gpu_count() + 1, device="cuda")
    with engine:
        client = engine._backend.client
        solve()
        assert engine._backend.transport == "nccl" and total(engine, "bytes_staged") == 0
        assert audit(client), "NCCL listens on no port"
        assert_only_the_key_admits(client)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(try_without_the_key(sys.argv[1:]))))
