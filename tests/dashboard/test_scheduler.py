"""What a scheduler serves: the tab, the metrics and the names of tasks."""

import os
from dataclasses import fields
from urllib.request import urlopen

import numpy as np
import pytest
from distributed import Client
from prometheus_client.parser import text_string_to_metric_families

import gpuflow as gf
from gpuflow.dashboard.jobs import ENDINGS
from gpuflow_workers.contract.metrics import Metrics
from tests.conftest import cpu_cluster, threaded_cluster
from tests.dashboard.test_record import ENDLESS, named, running
from tests.engine.harm import eventually, kill, last_worker, once_iterating, one_warning
from tests.helpers import T, on_the_task_stream

HOSTILE = '<script>alert("x")</script>{{ 7 * 7 }}'


def get(engine, path="gpuflow"):
    with urlopen(engine.dashboard_link.removesuffix("gpuflow") + path) as reply:
        return reply.read().decode()


def scrape(engine):
    families = text_string_to_metric_families(get(engine, "metrics"))
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in samples if s.name.startswith("gpuflow")}


@pytest.fixture(scope="module")
def own_client():
    options = {"http_prefix": "/team/a", "preload": ["gpuflow.dashboard.preload"]}
    with cpu_cluster(2, scheduler_kwargs=options) as client:
        status = client.dashboard_link.replace("/status", "/team/a/status")
        with urlopen(status.replace("status", "gpuflow")) as reply:
            assert b"No job yet" in reply.read()
        yield client


def test_metrics_are_the_record_with_bounded_labels(own_client):
    with gf.Engine(own_client, device="cpu") as engine:
        assert engine.dashboard_link.endswith("/team/a/gpuflow")
        assert '<a href="gpuflow">' in get(engine, "status")
        before = scrape(engine)
        with gf.job(HOSTILE), on_the_task_stream(engine) as stream:
            gf.linalg.cg(T(150), np.ones(150))
            gf.linalg.cg(T(150), np.ones(150), maxiter=2)
        assert set(stream) == {f"gpuflow-{kind}" for kind in ("load", "prepare", "cg")}

        def differences():
            stats, scraped = engine.stats(), scrape(engine)
            return [
                (name, address)
                for address, own in stats.items()
                for name in (field.name for field in fields(Metrics))
                if own[name]
                not in (scraped.get((f"gpuflow_{name}{end}", address)) for end in ("", "_total"))
            ]

        eventually(lambda: not differences(), differences)
        after = scrape(engine)
        for key, more in {
            ("gpuflow_solves_total", "true"): 1,
            ("gpuflow_solves_total", "false"): 1,
            ("gpuflow_jobs_ended_total", "done"): len(stream) // 2 - 1,
            ("gpuflow_jobs_ended_total", "unconverged"): 1,
        }.items():
            assert after[key] == before[key] + more
        words = {"true", "false", "waiting", "running", *ENDINGS}
        assert {label for _, *labels in after for label in labels} == words | set(engine.stats())
        page = get(engine)
        assert "&lt;script&gt;alert(" in page and "{{ 7 * 7 }}" in page and HOSTILE not in page
        assert "not converged (maxiter)" in page and "<polyline" in page


def test_a_waiting_job_and_a_slow_worker_are_shown(own_client):
    def uneven(x):
        sum(range(10**6 * (len(x) == 3)))
        return x

    with (
        Client(own_client.scheduler.address, set_as_default=False) as second,
        gf.Engine(own_client, device="cpu") as engine,
    ):
        x = gf.sync_in(np.ones(8), split=gf.split.GBlock([5, 3]))
        x = gf.loop(lambda x: x / gf.map_blocks(uneven, x, like=x).sum(), x, steps=ENDLESS)
        with running(engine, x, lambda job: job["iterations"] > 9) as job:
            other = gf.Engine(second, device="cpu")
            with gf.job("patient"):
                future = gf.sync_out(gf.arange(5).sum(), wait=False)
            eventually(lambda: named(engine, "patient"), "it has not arrived")
            assert [each["state"] for each in engine.stats().jobs[:2]] == ["running", "waiting"]
            assert "Its turn" in get(engine, f"gpuflow?job={named(engine, 'patient')['id']}")
            slow = list(job["workers"])[1]
            eventually(
                lambda: f'Worker <span class="worker" title="{slow}"' in get(engine), "no straggler"
            )
            assert "</span>, in your host function" in get(engine)
            scraped = scrape(engine)
            assert scraped["gpuflow_jobs", "running"] == scraped["gpuflow_jobs", "waiting"] == 1
            assert (
                scraped["gpuflow_job_iterations",] > 9 and ("gpuflow_job_residual",) not in scraped
            )
        assert future.result() == 10
        other.close()


def test_a_recovery_is_recorded_and_its_worker_leaves_the_metrics(own_client):
    address, pid = last_worker(own_client)
    with gf.Engine(own_client, device="cpu") as engine, gf.job("hardy"):
        fragile = lambda x: x + (os.getpid() != pid)  # noqa: E731
        step = lambda x: gf.map_blocks(fragile, x, like=x)  # noqa: E731
        x = gf.loop(step, np.zeros(8), steps=ENDLESS, until=lambda x: (x > 9).all())
        with (
            one_warning("was lost"),
            once_iterating(engine, lambda: kill(own_client, address, pid)),
        ):
            assert x.compute().min() == 10
        stats = engine.stats()
        loops = [(job["state"], job["recoveries"]) for job in stats.jobs if job["name"] == "hardy"]
        assert loops == [("done", 1)]
        (recovery,) = stats.recoveries
        assert set(recovery) == {"time", "lost", "workers", "message"}
        assert recovery["lost"] == (address,)
        assert f"worker {address} was lost; gpuflow goes on" in get(engine)
        scraped = scrape(engine)
        assert scraped["gpuflow_recoveries_total",] == 1
        assert not any(address in key for key in scraped)


@pytest.mark.alone
def test_the_page_stands_alone_on_a_scheduler_without_dasks_pages():
    with (
        cpu_cluster(1, scheduler_kwargs={"dashboard": False}) as client,
        gf.Engine(client, device="cpu") as engine,
    ):
        assert "No job yet" in get(engine) and 'href="status"' not in get(engine)


@pytest.mark.alone
def test_a_scheduler_that_has_forgotten_the_engine_is_named():
    def forget(dask_scheduler):
        for name in ("gpuflow_membership", "gpuflow_place"):
            del dask_scheduler.handlers[name]

    with threaded_cluster(1) as client, gf.Engine(client, device="cpu") as engine:
        client.run_on_scheduler(forget)
        for ask in (engine.stats, lambda: engine.dashboard_link):
            with pytest.raises(gf.WorkerLost, match="scheduler has been replaced"):
                ask()
