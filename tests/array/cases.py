"""What the tests of indexing and of updates share."""

import numpy as np

import gpuflow as gf
from gpuflow_workers.contract.dtypes import DTYPES
from tests.helpers import sample

EVERY_DTYPE = sorted(dtype.name for dtype in DTYPES)


def awkward(random, shape, dtype):
    """Unless they are whole numbers, a third of its values are -0.0, infinities or NaN."""
    values = sample(random, shape, dtype)
    if values.dtype.kind in "fc":
        parts = values.reshape(-1).view(values.real.dtype)
        odd = random.choice([-0.0, -0.0, np.inf, -np.inf, np.nan], len(parts))
        np.copyto(parts, odd, where=random.random(len(parts)) < 1 / 3)
    return values


def assert_same_bits(actual, expected, note=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, str(note), strict=True)
    assert actual.tobytes() == expected.tobytes(), note


def random_slice(random, length):
    def end():
        return None if random.random() < 0.3 else int(random.integers(-length - 2, length + 3))

    return slice(end(), end(), [None, 1, -1, 2, -2, 3, -5, 17, -40][random.integers(9)])


def random_key(random, shape):
    """With at most one array of indices, which has repeats and counts from both ends."""
    key = [random_slice(random, length) for length in shape]
    for axis, length in enumerate(shape):
        if length and random.random() < 0.25:
            key[axis] = int(random.integers(-length, length))
    axis, kind = random.integers(len(shape)), random.integers(6)
    if length := shape[axis]:
        ids = random.integers(-length, length, random.integers(2 * length + 1))
        arrays = [ids, ids.astype(np.int32), random.random(length) < 0.5]
        key[axis] = arrays[kind] if kind < len(arrays) else key[axis]
    if kind == 5:
        key.insert(random.integers(len(key) + 1), ...)
    if kind == 4 and len(shape) == 1:
        key.insert(random.integers(2), None)
    return tuple(key)


def on_device(key):
    """The key, with its whole numbers and its arrays of them as gpuflow's arrays."""
    return tuple(gf.sync_in(item) if np.asarray(item).dtype.kind == "i" else item for item in key)


def in_a_step(function, like, *arrays):
    """`function` of the arrays as a loop's state, so that they are traced."""

    def step(state):
        return function(*state[1:]), *state[1:]

    return gf.loop(step, (np.zeros_like(like), *arrays), steps=1)[0]
