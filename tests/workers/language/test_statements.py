"""Control flow, variables that change type, indexing, calls and faults."""

import math
import re

import numpy as np
import pytest

import gpuflow as gf
from tests.workers.language.running import (
    Batch,
    assert_as_python,
    assert_compile_as_cuda,
    kernel_of,
    on_devices,
)

N = 12
WEIGHTS = (4 / 9, 1 / 9, 1 / 36)
DIRECTIONS = ((0, 1), (-1, 0), (1, -1))
LARGEST = 2**63 - 1
DEBUG = False


@gf.kernel
def sums_in_the_arrays_type(i, a, out):
    """A docstring."""
    total = 0
    for j in range(i):
        total += a[j]
    out[i, 0] = total
    total = 0.1
    out[i, 1] = total * 3


@gf.kernel
def keeps_ints_that_do_not_fit(i, a, out):
    last, least = -1, 1000
    for j in range(i):
        last, least = a[j], min(least, a[j])
    out[i, 0], out[i, 1] = last, least
    out[i, 2] = a[i] if i % 2 else i * 100


@gf.kernel
def hashes(i, a, out, seed):
    wide, narrow = 0xCBF29CE484222325, seed
    for j in range(i + 1):
        wide = (wide ^ np.uint64(a[j])) * 0x100000001B3
        narrow = (narrow ^ np.uint32(a[j])) * 16777619
    out[i, 0] = wide ^ wide >> 33 & (1 << 64) - 1
    out[i, 1] = narrow * 0x85EBCA6B >> 13


@gf.kernel
def loop_variables(i, out):
    j = -5
    for j in range(i):
        j *= 2
    out[i, 0] = j
    stop = 4
    for k in range(stop):
        stop += k
        previous = stop
    out[i, 1] = k * 100 + previous
    for j in range(LARGEST - i, LARGEST, 5):
        out[i, 2] = j
    for j in range(-LARGEST - 1, LARGEST, LARGEST - i):
        out[i, 3] = j
    for j in range(i, -LARGEST - 1, -LARGEST):
        out[i, 4] = j


@gf.kernel
def rotates(i, out):
    a, b, c = 0, 1, i
    for _ in range(5):
        old = a
        a, b, c = b, c, a + b
    out[i, 0] = out[i, 1] = old
    out[i, 2], out[i, 3] = c, a
    out[i, 2], out[i, 3] = out[i, 3], out[i, 2]


@gf.kernel
def collatz(i, out):
    n: int = i + 1
    while True:
        if n == 1:
            steps = out[i, 0] / 2
            break
        out[i, 0] += 1
        if n % 2:
            n = 3 * n + 1
            continue
        n //= 2
    out[i, 1] = steps


@gf.kernel
def stencil(i, grid, out):
    rows, columns, _ = grid.shape
    for k in range(len(WEIGHTS)):
        down, right = DIRECTIONS[k]
        out[i, k] = WEIGHTS[k] * grid[(i + down) % rows, (i + right) % columns, -1 - k]
    out[i, 3] = WEIGHTS[i % 3 - 3] + DIRECTIONS[i % 3][-1] + grid.shape[i % 3] + max(WEIGHTS)


@gf.kernel
def short_circuits(i, a, out):
    out[i, 0] = i + 1 < len(a) and a[i + 1] > 0
    out[i, 1] = 0 < bump(out, i) < i > bump(out, i)
    out[i, 2] = i > 3 or bump(out, i)
    out[i, 3] += bump(out, i)
    out[i, bump(out, i) % 2] += bump(out, i)
    if DEBUG:
        out[i] = a


@gf.kernel
def bump(out, i):
    row = i
    out[row, 3] += 1
    return int(out[row, 3])


@gf.kernel
def first_above(a, limit):
    for j in range(len(a)):
        if a[j] > limit:
            return j + 0.5
    return -1


@gf.kernel
def calls_with_other_types(i, a, b, out):
    alias = a
    out[i, 0] = first_above(alias, i / 8)
    out[i, 1] = first_above(b, i * 30) * math.pi


@gf.kernel
def mandelbrot(i, c, out):
    z = 0
    for n in range(100):
        out[i, 1] = n
        z = z * z + c[i]
        if z.real * z.real + z.imag * z.imag > 4:
            break
    out[i, 0] = z


def calls():
    random = np.random.default_rng(0)
    reals, octets = random.normal(size=N).astype("f4"), random.integers(256, size=N, dtype="u1")

    def out(dtype):
        return np.zeros((N, 5), dtype)

    return [
        (sums_in_the_arrays_type, N, reals, out("f8")),
        (sums_in_the_arrays_type, N, octets, out("f8")),
        (keeps_ints_that_do_not_fit, N, octets, out("i8")),
        (hashes, N, octets, out("u8"), 2166136261),
        (loop_variables, N, out("i8")),
        (rotates, N, out("i2")),
        (collatz, N, out("i4")),
        (stencil, N, random.normal(size=(4, 5, 3)).astype("f4"), out("f8")),
        (short_circuits, N, reals, out("i8")),
        (calls_with_other_types, N, reals, octets, out("f8")),
        (mandelbrot, N, (reals + 0.3j).astype("c8"), out("c16")),
    ]


@on_devices
def test_statements(kind):
    assert_as_python(kind, calls())


def test_statements_compile_as_cuda(tmp_path):
    assert_compile_as_cuda(calls(), tmp_path)


@gf.kernel
def poke(a, row, column):
    a[row, column] = 1


@gf.kernel
def pokes(i, a, after, row, column):
    for _ in range(2):
        poke(a, row, column)
        after[i] += 1


@gf.kernel
def picks(i, out):
    out[i] = WEIGHTS[i]


@on_devices
def test_faults(kind):
    cases = {
        (2, 0): "index 2 is out of range for a length of 2",
        (0, 3): "index 3 is out of range for a length of 3",
        (-3, 0): "index -3 is out of range for a length of 2",
        (0, -LARGEST - 1): f"index {-LARGEST - 1} is out of range for a length of 3",
        (np.uint64(2**64 - 1), 0): f"index {2**64 - 1} is out of range for a length of 2",
    }
    batch = Batch(kind)
    for indices in [*cases, (-2, -3)]:
        batch.add(pokes, 1, np.zeros((2, 3)), np.zeros(1), *indices)
    batch.add(picks, 5, np.zeros(5))
    *faulty, sound, picked = batch.run()

    for message, (words, a, after) in zip(cases.values(), faulty, strict=True):
        error = batch.errors(words)[0]
        assert isinstance(error, IndexError) and not a.any() and not after.any()
        assert re.match(rf"{message}\n.*statements.py:\d+: a\[row, column\]", str(error))
    assert not sound[0].any() and sound[1][0, 0] == 1 and sound[2] == 2
    errors = batch.errors(picked[0])
    assert re.match(r"index 3 .* length of 3\n.*WEIGHTS\[i\]", str(errors[3]))
    assert list(errors) == [3, 4] and picked[1].tolist() == [*WEIGHTS, 0, 0]


@gf.kernel
def tally(counts, value):
    counts[value % len(counts)] += 1


@gf.kernel
def has_arrays_of_its_own(i, a, out):
    counts, sums = np.zeros(3, np.int8), np.zeros(N, a.dtype)
    for j in range(i):
        fresh = np.zeros(2)
        fresh[j % 2] += 0.5
        tally(counts, j * j)
        sums[-1 - j] = a[j] + fresh[0] + sums[-j]
    out[i, 0], out[i, 1] = counts[i // 3], sums[N - i - (i == 0)]


@on_devices
def test_a_call_can_have_arrays_of_its_own(kind):
    arrays = [np.arange(N, dtype=dtype) for dtype in ("f4", "c16")]
    calls = [(has_arrays_of_its_own, N, a, np.zeros((N, 2), a.dtype)) for a in arrays]
    assert_as_python(kind, calls, may_raise=0.25)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["x = np.zeros(i)"], "needs a constant length"),
        (["x = np.zeros(5000)"], "1 to 2,048 items of float64, not 5,000"),
        (["x = np.zeros(3, str)"], "takes a length, and a dtype"),
        (["x = np.zeros(3)", "for _ in range(i): x = np.zeros(3)", "out[i] = x[0]"], "the path"),
    ],
)
def test_what_its_own_arrays_cannot_be(lines, reason):
    with pytest.raises(gf.InputError, match=reason):
        kernel_of("i, out", *lines).over(1, np.zeros(1)).compute()
