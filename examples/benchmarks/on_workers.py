"""Clusters for the benchmarks, and a system that is made, solved and checked where it lives."""

import logging
from contextlib import contextmanager

import dask.config
import numpy as np
from distributed import Client, LocalCluster
from measure import per_iteration, require_close, span_lasting

import gpuflow as gf
from gpuflow.engine.cluster.private import QUIET

RUN_SECONDS = 0.6
MOST_ITERATIONS = 2000


@contextmanager
def cpu_workers(count):
    """A client of `count` fresh processes, each with one thread and `workers=N`'s timers."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with (
        dask.config.set(QUIET),
        LocalCluster(
            n_workers=count, threads_per_worker=1, silence_logs=logging.ERROR, **options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def total(engine, counter):
    return sum(worker[counter] for worker in engine.stats().values())


class System:
    """A gallery problem, prepared on the current engine. Only scalars come back to the client."""

    def __init__(self, name):
        self.A = gf.gallery.by_name(name)
        self.rows = self.A.shape[0]
        self.b = gf.random((self.rows,), seed=0)
        # The first product prepares A, and leaves b split as A is.
        float((self.A @ self.b).sum())
        self.b = self.b.persist()

    def solve(self, iterations, reductions=None):
        with dask.config.set({"gpuflow.cg-reductions": reductions} if reductions else {}):
            x, info = gf.linalg.cg(self.A, self.b, rtol=0, maxiter=iterations)
        if info.iterations != iterations:
            raise SystemExit(f"CG ended before {iterations} iterations: {info.summary}")
        return x, info

    def check(self, x, info):
        """Returns the relative residual and the energy, x.Ax / 2 - b.x, which CG minimises."""
        b, product = self.b, self.A @ x
        residual, curvature, work = gf.sync_out(
            np.linalg.norm(b - product) / np.linalg.norm(b), x @ product, x @ b
        )
        require_close("CG's reported residual", info.residual, residual, 1e-6)
        # CG keeps its residual orthogonal to x, which a wrong step or a stale halo would not.
        require_close("CG", curvature, work, 1e-6)
        return float(residual), float(curvature / 2 - work)

    def microseconds(self, run, repeats):
        # On a small system, a longer CG would drive its running residual to zero.
        most = max(10, min(MOST_ITERATIONS, self.rows // 20))
        return per_iteration(run, *span_lasting(run, RUN_SECONDS, most), repeats)
