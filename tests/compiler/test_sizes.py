"""One plan, and one text of its kernels, serve every size."""

from unittest import mock

import numpy as np

import gpuflow as gf
from gpuflow.compiler import compile_program
from gpuflow_workers.runtime.emitted import Emitted
from tests.conftest import on
from tests.helpers import T, assert_same, total


def assert_right(n, m, start=20):
    """Of a product, slices, a gather, a scatter and sums, in a loop."""
    random = np.random.default_rng(n)
    ids, host = random.integers(n, size=m), T(n) / 4

    def step(state, A, added):
        x, y = state
        y = x[ids] + y.mean() + x[start:].sum() / n
        return added(A @ x + x[::-1], y / m), y

    def on_host(x, y):
        return x + np.bincount(ids, y, n)

    expected = first = random.random(n), random.random(m)
    for _ in range(2):
        expected = step(expected, host, on_host)
    A = gf.csr(host)
    ends = gf.loop(lambda s: step(s, A, lambda x, y: x.at[ids].add(y)), first, steps=2)
    for pair in zip(gf.sync_out(*ends), expected, strict=True):
        assert_same(*pair, digits=12)


@on("cpu", "cpu-2", "cuda", "cuda-nccl")
def test_new_sizes_make_no_plan_and_no_kernel(engine):
    def kernels_loaded():
        return total(engine, "kernels_compiled") + total(engine, "kernels_from_disk")

    write = Emitted.__init__
    with (
        mock.patch("gpuflow.engine.gangs.compile_program", wraps=compile_program) as compiling,
        mock.patch.object(Emitted, "__init__", autospec=True, side_effect=write) as writing,
    ):
        assert_right(5001, 3001)
        before = compiling.call_count, writing.call_count, kernels_loaded()
        assert before[0] and (before[1] or engine.workers > 1)  # workers write in their processes
        for sizes in [(5003, 3003, 21), (7777, 1111, 30), (6501, 2001, 17)]:
            assert_right(*sizes)
        assert (compiling.call_count, writing.call_count, kernels_loaded()) == before


@on("cpu", "cpu-3", "cuda", long=["cpu"])
def test_sizes_in_other_orders_and_ranges_are_right_after_one_another(engine):
    for n, m in [(3000, 2000), (2000, 3000), (40, 1025), (70_000, 3), (3001, 2001)]:
        assert_right(n, m)
