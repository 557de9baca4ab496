import math
import subprocess
import sys

import numpy as np
import pytest

import gpuflow as gf
from gpuflow_workers.devices.local import local_device
from gpuflow_workers.language.faults import assertion
from tests.helpers import on_host
from tests.workers.language.running import compile_as_cuda, kernel_of


@gf.kernel
def fill(i, a, value):
    a[i] = value


@gf.kernel
def wave(i, y, x, scale):
    y[i] = scale * math.sqrt(x[i]) + x[i] * x[i]


def merged(*members, **options):
    merger = gf.KernelMerger()
    for member in members:
        merger.add(member, **options)
    return merger


def test_three_sizes_are_one_launch_and_touch_nothing_past_their_ends(device, xp):
    arrays, sizes = [xp.full(12, -1.0) for _ in range(3)], (10, 5, 8)
    merger = merged(*(fill.over(n, a, float(n)) for n, a in zip(sizes, arrays, strict=True)))
    metrics = local_device(device).metrics
    before = metrics.launches
    merger.compute()
    assert (merger.size, len(merger), metrics.launches - before) == (23, 3, 1)
    assert [on_host(a).tolist() for a in arrays] == [[n] * n + [-1] * (12 - n) for n in sizes]


def test_zero_lengths_mixed_dtypes_and_a_thousand_members_that_share_code(xp):
    values = [True, np.uint8(200), -(2**40), np.float32(0.1), 0.1, 1 + 2j]
    sizes = [*np.random.default_rng(0).integers(0, 30, 998).tolist(), 0, 9001]
    cases = [(n, values[k % 6]) for k, n in enumerate(sizes)]
    arrays = [xp.zeros(n + 1, np.asarray(value).dtype) for n, value in cases]
    merger = merged(*(fill.over(n, a, value) for (n, value), a in zip(cases, arrays, strict=True)))
    merger.compute()
    assert (len(merger), merger.size) == (1000, sum(sizes))
    assert all(
        on_host(a).tolist() == [v] * n + [0] for (n, v), a in zip(cases, arrays, strict=True)
    )
    assert merger.source.count("FUNCTION void member") == 6
    assert merger.source.count("if (branch <") == 5


def test_merged_and_separate_launches_give_the_same_bits_as_python(xp):
    x = np.random.default_rng(0).random(20_000)
    sizes, there = (1, 700, 20_000), xp.asarray(x)
    together, apart = ([xp.zeros(n) for n in sizes] for _ in range(2))
    merged(*(wave.over(len(y), y, there, 0.3) for y in together)).compute()
    for y in apart:
        wave.over(len(y), y, there, 0.3).compute()
    expected = np.zeros(len(x))
    for i in range(len(x)):
        wave(i, expected, x, 0.3)
    assert all(np.array_equal(on_host(y), expected[: len(y)]) for y in together + apart)


def test_it_sets_up_again_when_its_members_change_and_adds_a_snapshot(xp):
    a, b, c = xp.zeros((3, 4))
    inner = merged(fill.over(4, a, 1.0))
    outer = merged(inner)
    inner.add(fill.over(4, b, 2.0))
    outer.compute()
    assert (len(outer), float(a.sum()), float(b.sum())) == (1, 4, 0)
    outer.add(fill.over(4, c, 3.0))
    outer.compute()
    assert float(c.sum()) == 12
    outer.clear()
    assert (len(outer), outer.size) == (0, 0)
    for method in (outer.setup, outer.compute):
        with pytest.raises(gf.InputError, match="no members"):
            method()


def test_members_that_would_race_are_refused_unless_stated_disjoint(xp):
    @gf.kernel
    def fill_from(i, a, start):
        a[start + i] = start

    x, y, grid = xp.ones(8), xp.zeros(8), xp.zeros((4, 2))
    merger = merged(wave.over(8, y, x, 1.0), fill.over(4, grid[:, 0], 1.0))
    for racing in (
        fill.over(2, x[6:], 0.0),
        fill.over(8, y, 0.0),
        wave.over(8, x + 1, y, 1.0),
        merger,
    ):
        with pytest.raises(gf.InputError, match=r"shares memory with .*disjoint=True"):
            merger.add(racing)
    merger.add(fill.over(4, grid[::-1, 1], 2.0))
    merger.compute()
    assert len(merger) == 3 and on_host(grid).tolist() == [[1, 2]] * 4
    merged(fill_from.over(3, y, 0), fill_from.over(5, y, 3), disjoint=True).compute()
    assert on_host(y).tolist() == [0] * 3 + [3] * 5


def test_an_index_out_of_range_names_the_line_and_writes_nothing_there(xp):
    a, b = xp.zeros(6), xp.zeros(3)
    merger = merged(fill.over(6, a[:5], 1.0), fill.over(3, b, 1.0))
    for _ in range(2):
        with pytest.raises(IndexError, match=r"index 5 .* length of 5\n.*a\[i\] = value"):
            merger.compute()
    assert float(a[5]) == 0


def test_bad_arguments_are_refused_with_their_names():
    a = np.zeros(3)
    for args, cause in [
        ((-1, a, 1), "size must be a whole number of 0 or more"),
        ((3, a), "needs 2 more, not 1"),
        ((3, [0, 0, 0], 1), "a of fill must be a number, or a NumPy or CuPy array, not a list"),
        ((3, a, 2**70), "does not fit 64"),
        ((3, a.astype("f2"), 1), "dtype float16"),
        ((3, a.astype(">f8"), 1), "do not support"),
        ((3, np.frombuffer(bytes(24)), 1), "a of fill is read-only"),
    ]:
        with pytest.raises(gf.InputError, match=cause):
            fill.over(*args)
    with pytest.raises(gf.InputError, match=r"add kernel\.over"):
        merged(fill)


@pytest.mark.gpu
def test_on_a_gpu_it_runs_on_the_current_stream_and_can_be_captured():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b = cupy.zeros(5), cupy.zeros(3)
        merger = merged(fill.over(5, a, 1.0), fill.over(3, b, 2.0))
        merger.setup()
        stream.begin_capture()
        merger.compute()
        graph = stream.end_capture()
        assert float(a.sum()) == 0
        merger.setup()  # the graph keeps the table that it was captured with
        graph.launch(stream)
        assert (float(a.sum()), float(b.sum())) == (5, 6)
    with pytest.raises(gf.InputError, match="all be NumPy's, or all be on one GPU"):
        merger.add(fill.over(3, np.zeros(3), 1.0))


CAPTURED_SCATTER = """
import cupy, gpuflow as gf

@gf.kernel
def scatter(i, a, places):
    a[places[i]] = i

with cupy.cuda.Stream(non_blocking=True) as stream:
    a, places, merger = cupy.zeros(3), cupy.array([2, 0, 1]), gf.KernelMerger()
    merger.add(scatter.over(3, a, places))
    merger.setup()
    stream.begin_capture()
    merger.compute()
    graph = stream.end_capture()
    for last in (1, 1, 3):
        places[2] = last
        graph.launch(stream)
        print(a.tolist(), flush=True)
"""


@pytest.mark.gpu
def test_a_fault_in_a_captured_graph_is_a_device_assertion_with_the_line(tmp_path):
    (script := tmp_path / "scatter.py").write_text(CAPTURED_SCATTER)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert run.returncode and run.stdout.count("[1.0, 2.0, 0.0]") == 2, run.stderr
    assert "cudaErrorAssert" in run.stderr
    assert "scatter.py:6: a[places[i]] = i" in run.stderr + run.stdout


def test_the_assertion_compiles_as_cuda_whatever_the_line_holds(tmp_path):
    kernel = kernel_of("i, a, p", 'a[p[i]] = 1 // i  # "*/ \\n %s é')
    launch = merged(kernel.over(3, np.zeros(3), np.arange(3)))._ready()
    code = assertion(launch.sites, 0).code
    assert code.body.count("__assertfail") == 3
    compile_as_cuda(code, tmp_path)
