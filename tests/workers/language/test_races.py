"""The calls of one member give the result of Python's loop, or are refused."""

import numpy as np
import pytest

import gpuflow as gf
from tests.helpers import on_host
from tests.workers.language.running import compile_as_cuda, kernel_of

N = 20_000
RACE = r"uses a cell of [ab] that another call uses too.*write to another array.*\n  <ipython.*:3: "


@gf.kernel
def tally(i, x, h):
    h[x[i]] += 1


def test_twenty_million_items_in_four_bins(xp):
    x, h = (xp.arange(20_000_000, dtype=np.int32) % 4).astype(np.int8), xp.zeros(4, int)
    tally.over(len(x), x, h).compute()
    assert on_host(h).tolist() == [5_000_000] * 4


def same(whole):
    return whole, whole


def apart(whole):
    return whole[:N], whole[N:]


def run(xp, line, views, dtype="f8"):
    """What all the memory holds after the launch, and after Python's loop."""
    kernel, order = kernel_of("i, a, b, p", line), np.random.default_rng(0).permutation(N)
    expected = np.arange(2 * N).astype(dtype)
    actual = xp.array(expected)
    kernel.over(N, *views(actual), xp.asarray(order)).compute()
    for i in range(N):
        kernel(i, *views(expected), order)
    return on_host(actual), expected


@pytest.mark.parametrize(
    ("line", "views", "dtype"),
    [
        ("a[p[i]] = b[i]", apart, "f8"),
        ("a[p[i]] += a[p[i]] * b[p[i] // 7 + len(p)]", same, "f8"),
        ("a[i] = 2 * b[i] + a[i]", same, "f8"),
        ("a[i] = b[i]", lambda whole: (whole[::2], whole[::-1][::2]), "f8"),
        ("a[i] = abs(b[i] + 1j)", lambda whole: (whole.imag, whole), "c16"),
        ("a[p[i] // 2, p[i] % 2] = i", lambda whole: same(whole.reshape(2, N).T[::-1]), "f4"),
        ("a[p[i] % 5] -= b[i]; a[0] += 2", apart, "i4"),
        ("a[p[i] % 5] = 7", apart, "f8"),
    ],
)
def test_calls_that_keep_apart_or_commute_give_pythons_result(xp, line, views, dtype):
    actual, expected = run(xp, line, views, dtype)
    assert np.allclose(actual, expected, rtol=1e-15, atol=0)


@pytest.mark.parametrize(
    ("line", "views", "dtype"),
    [
        ("a[p[i] % 4] += b[i]", apart, "f8"),
        ("a[p[i] % 4] += 1", apart, "u1"),
        ("a[0] = b[i]", apart, "f8"),
        ("a[0] = max(a[0], b[i])", apart, "i8"),
        ("b[i] = a[0]; a[0] += 1", apart, "i8"),
        ("a[i] = a[i - 1]", apart, "f8"),
        ("a[max(p[i], 1)] = i", apart, "f8"),
        ("a[i] = b[i]", lambda whole: (whole[1:], whole), "f8"),
        ("a[i] = b[i]", lambda whole: (whole[:N], whole[:N][::-1]), "f8"),
    ],
)
def test_calls_that_race_are_refused_with_the_line(xp, line, views, dtype):
    with pytest.raises(gf.InputError, match=RACE):
        run(xp, line, views, dtype)


def test_arrays_whose_own_elements_overlap():
    whole, kernel = np.zeros(8), kernel_of("i, a, b", "a[i] = b[i] + 1")
    with pytest.raises(gf.InputError, match=RACE):
        kernel.over(4, np.lib.stride_tricks.as_strided(whole, [4], [0]), np.arange(4)).compute()
    with pytest.raises(gf.InputError, match="a of f and b of f partly overlap; pass a copy"):
        kernel.over(8, whole, whole.view("f4"))


def test_each_launch_and_each_member_has_its_own_claims(xp):
    scatter, order = kernel_of("i, a, p", "a[p[i]] += i"), xp.arange(5)
    merger, arrays = gf.KernelMerger(), xp.zeros((2, 5))
    merger.add(scatter.over(5, arrays[0], order))
    merger.add(scatter.over(5, arrays[1], order[::-1]))
    merger.compute()
    order[:] = order[::-1].copy()
    merger.compute()
    assert on_host(arrays).tolist() == [[4] * 5] * 2
    order[0] = order[1]
    with pytest.raises(gf.InputError, match=RACE):
        merger.compute()


def test_claims_and_sums_compile_as_cuda(tmp_path):
    merger, x = gf.KernelMerger(), np.arange(4)
    for dtype in ("i4", "u8", "f4"):
        merger.add(tally.over(4, x, np.zeros(4, dtype)))
    compile_as_cuda(merger._ready().routine.code, tmp_path)
