"""NumPy's operations on an array of any shape, with arguments drawn at random.

Each takes a `Draws` and a NumPy or gpuflow array of small whole numbers, of one dimension or more.
"""

import math

import numpy as np
from scipy import special

import gpuflow as gf
from tests.array.cases import random_slice
from tests.helpers import random_matrix


class Draws:
    """The same seed gives NumPy's program and ours the same arguments."""

    def __init__(self, seed, x):
        self.random, self.shape, self.dtype = np.random.default_rng(seed), x.shape, x.dtype
        self.is_ours = isinstance(x, gf.Array)
        self.axis = self.number(x.ndim)
        self.length = x.shape[self.axis]

    def number(self, stop):
        return int(self.random.integers(stop))

    def pick(self, *choices):
        return choices[self.number(len(choices))]

    def given(self, host):
        """Half of the time, on the devices."""
        return gf.sync_in(host) if self.number(2) and self.is_ours else host

    def values(self, *shape):
        return self.random.integers(-4, 5, shape).astype(self.dtype)

    def axes(self):
        return tuple(self.random.permutation(len(self.shape))[: 1 + self.number(2)].tolist())

    def slices(self):
        common = slice(1, -1), slice(None), slice(2, None), slice(-1)
        return tuple(self.pick(*common, random_slice(self.random, n)) for n in self.shape)

    def key(self):
        """Slices, new axes, integers and arrays of indices that broadcast together."""
        key, block = list(self.slices()), self.pick((5,), (3, 2), (1100, 2), (0,))
        for axis in (axis for axis in self.axes() if self.shape[axis]):
            shape = self.pick(block, block[-1:], ())
            key[axis] = self.given(self.random.integers(-self.shape[axis], self.shape[axis], shape))
        key.insert(self.number(len(key) + 1), self.pick(None, ...))
        return tuple(key)

    def matrix(self, rows, columns):
        host = random_matrix(self.random, rows, max(columns, 1), "int32", True)[:, :columns]
        return gf.csr(host) if self.is_ours else host


def updated(x, key, method, value):
    if isinstance(x, gf.Array):
        return getattr(x.at[key], method)(value)
    x = x.copy()
    if method == "set":
        x[key] = value
    else:
        {"add": np.add, "min": np.minimum, "max": np.maximum}[method].at(x, key, value)
    return x


def along(d, item):
    return (*[slice(None)] * d.axis, item)


def stencil(d, x):
    inside = (slice(1, -1),) * x.ndim
    sides = (slice(2, None), slice(-2))
    near = [x[(*inside[:a], side, *inside[a + 1 :])] for a in range(x.ndim) for side in sides]
    return updated(x, inside, d.pick("set", "add"), sum(near) - 2 * x[inside])


def boundaries(d, x):
    for axis in (axis for axis, length in enumerate(x.shape) if length > 1):
        before = (slice(None),) * axis
        x = updated(x, (*before, 0), "set", x[(*before, 1)])
        x = updated(x, (*before, d.given(np.int64(-1))), d.pick("set", "add"), 3)
    return x


def scattered(d, x):
    key = d.key()
    return updated(x, key, d.pick("add", "min", "max"), d.pick(1, x[key] + 1))


def softmax(d, x):
    library = gf.special if d.is_ours else special
    return d.pick(library.softmax, library.log_softmax, library.logsumexp)(x, -1) if x.size else x


def extreme(d, x):
    return d.pick(np.max, np.min, np.ptp)(x, d.axes()) if x.size else x


def regrouped(d, x):
    factor = math.gcd(x.size, d.pick(2, 6, 20, x.shape[-1]))
    shape = [factor, x.size // max(factor, 1)][:: d.pick(1, -1)]
    return np.reshape(x, d.pick(shape, [1, *shape]), order=d.pick("C", "C", "F"))


def as_matrix(x):
    return x.reshape(len(x), math.prod(x.shape[1:]))


def narrow(x, most=40):
    return as_matrix(x)[:, :most]


def regular(d, x):
    """A stack of definite matrices."""
    x = narrow(x, d.pick(3, 18))
    return x[:, :, None] * x[:, None] / 8 + 20 * np.eye(x.shape[1], dtype=x.dtype)


def padded(d, x):
    mode = d.pick("edge", "wrap", "reflect", "symmetric") if x.size else "constant"
    return np.pad(x, d.random.integers(3, size=(x.ndim, 2)), mode)


def looked_up(d, x):
    ids = d.random.integers(max(d.length, 1), size=x.shape)
    return np.take_along_axis(x, d.given(ids), d.axis)


def own_rows(d, x):
    x = as_matrix(x)
    return (
        x[np.arange(len(x)), d.given(d.random.integers(x.shape[1], size=len(x)))] if x.size else x
    )


def with_holes(x):
    return np.where(x == 1, np.nan, np.where(x == 2, np.inf, x))


OPERATIONS = {
    "slices": lambda d, x: (2 * x + 1)[d.slices()],
    "indices": lambda d, x: x[d.key()],
    "own rows": own_rows,
    "one index": lambda d, x: x[along(d, d.given(np.int64(d.length // 2)))] if d.length else x,
    "host mask": lambda d, x: x[d.random.random(x.shape[:2]) < 0.5],
    "set slices": lambda d, x: updated(x, key := d.slices(), "set", -x[key]),
    "set indices": lambda d, x: updated(x, key := d.key(), "set", -x[key]),
    "set mask": lambda d, x: updated(x, x > 0, "set", 2),
    "scatter": scattered,
    "stencil": stencil,
    "boundaries": boundaries,
    "reshape": regrouped,
    "ravel": lambda d, x: np.ravel(x),
    "transpose": lambda d, x: x.transpose(d.random.permutation(x.ndim)) + 1,
    "moveaxis": lambda d, x: np.moveaxis(np.expand_dims(x, d.axis), d.axis, -1).squeeze(),
    "flip": lambda d, x: np.flip(x, d.axes()),
    "roll": lambda d, x: np.roll(x, 1, d.axes()) - np.roll(x, d.number(9) - 4, d.pick(None, -1)),
    "concatenate": lambda d, x: np.concatenate([x, x[along(d, slice(1))], -x], d.axis),
    "stack": lambda d, x: np.stack([x, x * x, -x], d.number(x.ndim + 1)),
    "split": lambda d, x: np.append(*np.array_split(x, 2, d.axis)[::-1], d.axis),
    "pad": lambda d, x: np.pad(x, (1, 2), constant_values=(3, -1)),
    "pad modes": padded,
    "repeat": lambda d, x: np.tile(np.repeat(x, d.number(3), d.axis), d.pick(2, (2, 1))),
    "diff": lambda d, x: np.diff(x, 1 + d.number(2), d.axis, **d.pick({}, {"prepend": 1})),
    "gradient": lambda d, x: np.gradient(x, 0.5, axis=d.axis) if d.length > 1 else x,
    "meshgrid": lambda d, x: np.subtract(*np.meshgrid(x.ravel()[:90], np.arange(70))),
    "take": looked_up,
    "diagonal": lambda d, x: np.diagonal(as_matrix(x), d.number(3) - 1),
    "triangles": lambda d, x: np.tril(y := np.diag(x.ravel()[:70], 1) + 1) - np.triu(y, 1),
    "sum": lambda d, x: x.sum(d.axes()),
    "row sums": lambda d, x: x - np.sqrt(abs(x).sum(-1, keepdims=True)),
    "column sums": lambda d, x: x + (x * x).sum(0) + x.sum(),
    "last sums": lambda d, x: x.sum(tuple(range(1, x.ndim))),
    "extremes": extreme,
    "softmax": softmax,
    "prod": lambda d, x: np.prod(np.where(x < 0, -1, np.ones_like(x)), d.axes()),
    "cumsum": lambda d, x: np.cumulative_sum(x, axis=d.axis, include_initial=bool(d.number(2))),
    "cumprod": lambda d, x: np.cumprod(np.sign(x + 0.5), d.axis) + np.maximum.accumulate(x, d.axis),
    "norm": lambda d, x: np.linalg.vector_norm(x, axis=d.axis, ord=d.pick(0, 1, 2, 3)),
    "sort": lambda d, x: np.sort(with_holes(x), d.pick(d.axis, None)),
    "argsort": lambda d, x: np.argsort(with_holes(x), d.pick(d.axis, None), stable=True),
    "searchsorted": lambda d, x: np.searchsorted(np.sort(x, None), x / 2, d.pick("left", "right")),
    "isin": lambda d, x: np.isin(x, [1, -3]) + np.interp(x / 3, [-1, 0, 1], [4, -2, 0]),
    "median": lambda d, x: np.median(x, d.axis) if d.length else x,
    "round": lambda d, x: np.round(x / 7, 1) + np.nan_to_num(with_holes(x), nan=5, posinf=-2),
    "nansum": lambda d, x: np.nansum(np.where(x == 1, np.nan, x), d.axis),
    "special": lambda d, x: special.expit(x) + special.erf(x) + special.gammaln(x + 5.5),
    "outer": lambda d, x: np.outer(v := x.ravel()[:1100], v[:19]) + np.add.outer(v, v[:19]),
    "einsum": lambda d, x: np.einsum("i...,i,ij->...j", x, d.values(len(x)), d.values(len(x), 18)),
    "einsum of rows": lambda d, x: np.einsum("nii,nij", y := 8 * regular(d, x), y[:, :, :2]),
    "tensordot": lambda d, x: np.tensordot(x, d.values(d.length, d.pick(2, 20)), (d.axis, 0)),
    "X @ C": lambda d, x: x @ d.values(x.shape[-1], d.pick(1, 17, 70)),
    "X.T @ Y": lambda d, x: narrow(x).T @ narrow(x + 1, d.pick(3, 40)),
    "X @ c": lambda d, x: np.dot(x, d.values(x.shape[-1])),
    "X.T @ y": lambda d, x: as_matrix(x).T @ d.values(len(x)),
    "stacks": lambda d, x: (y := 8 * regular(d, x)) @ y.mT[:, ::-1],
    "cross": lambda d, x: (
        np.cross(y := np.pad(narrow(x), [(0, 0), (0, 3)])[:, :3], [1, 2, -1])
        + np.kron(y[:, :1], [[1, 0, 2]])
    ),
    "solve": lambda d, x: 99 * np.linalg.solve(y := regular(d, x), y[:, :, :1] + 1),
    "cholesky": lambda d, x: (
        np.linalg.cholesky(y := regular(d, x)) + np.linalg.det(y / 20)[:, None, None]
    ),
    "sparse": lambda d, x: (y := as_matrix(x)) - d.matrix(len(x), len(x)) @ y if len(x) else x,
    "sparse sums": lambda d, x: (d.matrix(70, len(x)) @ as_matrix(x)).sum(d.pick(0, 1, None)),
}
