"""`gf.CSRCache` on several streams and threads, and in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import gpuflow as gf
from tests.helpers import T, assert_same, random_matrix, sample
from tests.workers.parts.caches import every, host, on_gpu

_HOLD = """
extern "C" __global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


def hold(cupy):
    """Keeps the current stream busy for about half a second."""
    cupy.RawKernel(_HOLD, "hold")((1,), (1,), (np.int64(10**9),))


def skewed():
    """Its products need a workspace, in every format of the GPU."""
    random = np.random.default_rng(2)
    return random_matrix(random, 3001, 3001, skewed=True), sample(random, (2, 3001), "f8")


@every
def test_two_threads_use_one_plan_at_once(setting):
    A, starts = skewed()
    cache, together = setting.cache(A / abs(A).sum(1).max()), Barrier(2)

    def iterate(start, wait=together.wait):
        x = setting.array(start)
        wait()
        for _ in range(200):
            cache.matvec(x, x, 0.01, 1)
        return host(x)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(iterate, starts))
    assert np.array_equal(results, [iterate(start, lambda: None) for start in starts])
    assert cache.builds == 1


@on_gpu
def test_two_streams_use_one_plan_at_once(setting):
    (A, starts), cupy = skewed(), setting.xp
    cache, xs, ys = setting.cache(A), cupy.asarray(starts), cupy.zeros((2, 3001))
    streams, sizes = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], [cache.buffer_size]
    cupy.cuda.Device().synchronize()
    for stream, x, y in zip(streams, xs, ys, strict=True):
        with stream:
            cache.matvec(x, y)
        sizes.append(cache.buffer_size)
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0
    hold(cupy)
    released = cupy.cuda.get_current_stream().record()
    for stream, x, y in zip(streams, xs, ys, strict=True):
        stream.wait_event(released)
        with stream:
            for _ in range(99):
                cache.matvec(x, y, 1, 1)
    cupy.cuda.Device().synchronize()
    assert_same(ys.get(), 100 * (A @ starts.T).T, digits=11)


@on_gpu
def test_a_product_follows_the_current_stream_and_does_not_wait_for_it(setting):
    cache, cupy = setting.cache(T(4)), setting.xp
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.zeros(4), cupy.empty(4)
        for value in (3, 1):  # the first product prepares the stream's workspace
            hold(cupy)
            x.fill(value)
            cache.matvec(x, y)
            assert value == 3 or not stream.done
            assert y.tolist() == [value, 0, 0, value]


@on_gpu
@pytest.mark.parametrize("change", [lambda cache: cache.update(3 * T(4)), gf.CSRCache.forget])
def test_a_change_waits_for_products_on_other_streams(setting, change):
    cache, cupy = setting.cache(T(4)), setting.xp
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(4)
        y = cache.matvec(x)
        hold(cupy)
        cache.matvec(x, y, 7)
    change(cache)
    assert stream.done and y.tolist() == [7, 0, 0, 7]


@on_gpu
@pytest.mark.parametrize("regular", [False, True])
def test_products_are_captured_and_see_new_values(setting, regular):
    (A, (start, _)), cupy = skewed(), setting.xp
    A = T(3001) if regular else A
    cache = setting.cache(A)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.zeros(3001), cupy.zeros(3001)
        cache.matvec(y, y)
        stream.begin_capture()
        cache.matvec(x, y)
        cache.matvec(y, y, 2, 1)
        graph = stream.end_capture()
        for matrix in (A, -3 * A):
            cache.update(matrix)
            x.set(start)
            graph.launch(stream)
            assert_same(y.get(), 2 * (matrix @ (matrix @ start)) + matrix @ start, digits=11)
    assert cache.builds == 1


@on_gpu
def test_a_first_product_is_refused_in_a_capture(setting):
    cache, cupy = setting.cache(T(4)), setting.xp
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.ones(4), cupy.ones(4)
        stream.begin_capture()
        with pytest.raises(gf.Error, match="cannot be captured"):
            cache.matvec(x, y)
        stream.end_capture()
        assert cache.matvec(x, y).tolist() == [1, 0, 0, 1]


@on_gpu
def test_an_infinity_leaves_nothing_in_the_workspace(setting):
    (A, (x, _)), cupy = skewed(), setting.xp
    cache = setting.cache(A)
    cache.matvec(cupy.full(3001, np.inf))
    assert_same(cache.matvec(cupy.asarray(x)).get(), A @ x)
