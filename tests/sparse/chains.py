"""Random chains of sparse operations, each done by gpuflow and by SciPy.

Values are small whole numbers in every dtype, so sums are exact and cancel often, and patterns must
agree. Functions that round are checked, but not chained.
"""

import operator
import warnings

import numpy as np
from scipy import sparse

import gpuflow as gf
from tests.helpers import INEXACT, assert_same

DTYPES = ("bool", "int32", "int64", *INEXACT)
FUNCTIONS = [
    "sin",
    "tan",
    "arctan",
    "sinh",
    "tanh",
    "arcsinh",
    "expm1",
    "deg2rad",
    "rad2deg",
    "rint",
    "floor",
    "ceil",
    "trunc",
]
_LARGEST, _LONGEST = 40, 40


def assert_same_matrix(actual, expected, exactly=True):
    """In shape, dtype, pattern and values."""
    got, expected = actual.to_scipy(), sparse.csr_array(expected, copy=True)
    expected.sum_duplicates()
    assert (actual.shape, actual.dtype, actual.nnz) == (got.shape, got.dtype, got.nnz)
    assert (got.shape, got.dtype, got.nnz) == (expected.shape, expected.dtype, expected.nnz)
    np.testing.assert_array_equal(got.indptr, expected.indptr)
    np.testing.assert_array_equal(got.indices, expected.indices)
    (np.testing.assert_array_equal if exactly else assert_same)(got.data, expected.data)


def on_device(host):
    """On a GPU in this process it comes from CuPy, so that CuPy works on it however small it is."""
    backend = gf.engine.engine.current_backend()
    if backend.device != "cuda" or backend.client:
        return gf.csr(host)
    import cupy

    coo = host.tocoo()
    data, row, column = map(cupy.asarray, (coo.data, coo.row, coo.col))
    return gf.csr((data, (row, column)), shape=host.shape)


class Chain:
    """`ours` and `theirs` are the same matrix. A step returns both anew, or only checks."""

    def __init__(self, seed, ranks, dtypes=DTYPES):
        self.random, self.ranks, self.dtypes = np.random.default_rng(seed), ranks, dtypes
        self.log = [f"seed {seed}"]
        self.ours, self.theirs = self.matrix(self.length(), self.length())

    def run(self, names):
        try:
            for name in names:
                self.log.append(f"{name} of {self.theirs.dtype}{list(self.theirs.shape)}")
                self._step(name)
            assert_same_matrix(self.ours, self.theirs)
        except Exception as error:
            error.add_note("; ".join(self.log))
            raise

    def _step(self, name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sparse.SparseEfficiencyWarning)
            made = getattr(self, name)(self.ours, self.theirs)
        if made is None:
            return
        A, S = made[0], sparse.csr_array(made[1])
        S.sum_duplicates()
        is_spent = abs(S.data).max(initial=0) > _LARGEST or max(S.shape) > _LONGEST
        is_spent |= not S.nnz and self.chance(0.5)
        if is_spent or self.chance(0.3):  # a check would end the laziness that is to be tested
            assert_same_matrix(A, S)
        self.ours, self.theirs = self.matrix(self.length(), self.length()) if is_spent else (A, S)

    def chance(self, p):
        return self.random.random() < p

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def length(self):
        return self.pick(0, 1, 1, 2, 2, 3, 3, 5, 5, 5, 8, 8, 8, 13, 13, 13)

    def values(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.pick(*self.dtypes))
        real, imaginary = self.random.integers(-2, 3, (2, *shape))
        return (real + 1j * (imaginary // 2) if dtype.kind == "c" else real).astype(dtype)

    def split(self, rows):
        cuts = np.sort(self.random.integers(rows + 1, size=self.ranks - 1))
        uneven = gf.split.GBlock(np.diff([0, *cuts, rows]).tolist())
        last = gf.split.GBlock((*[0] * (self.ranks - 1), rows))
        return self.pick(None, None, None, uneven, last, gf.split.Block(), gf.split.Cyclic())

    def given(self, host):
        """As it is, or as a `gf.Array` in some split."""
        if self.chance(0.5):
            return host
        return gf.sync_in(host, split=self.split(len(host)) if host.ndim else None)

    def matrix(self, rows, columns):
        """It has empty rows, and explicit zeros, some of them from duplicates that cancel."""
        count = int(rows * columns * self.pick(0, 0.1, 0.3, 0.3, 0.6, 0.6, 2))
        i, j = (self.random.integers(max(n, 1), size=count) for n in (rows, columns))
        data, split = self.values((count,)), self.split(rows)
        host = sparse.csr_array((data, (i, j)), shape=(rows, columns))
        if self.chance(0.3):
            data, i, j = gf.sync_in(self.given(data)), self.given(i), self.given(j.astype("i4"))
            return gf.csr((data, (i, j)), shape=host.shape, split=split), host
        return gf.csr(host, split=split) if split else on_device(host), host

    def index(self, length):
        kind = self.pick("slice", "mask", "ids", "rising ids")
        if kind == "slice":
            ends = (self.pick(None, self.random.integers(-length - 1, length + 2)) for _ in "ab")
            return (slice(*ends, self.pick(None, None, 2, 3, -1, -2, 2**40)),) * 2
        host = self.random.random(length) < self.pick(0, 0.3, 0.7, 0.7, 0.7, 1)
        if kind != "mask":
            host = self.ids(length, self.length()) if kind == "ids" else np.flatnonzero(host)
        return self.pick(self.given(host), host.tolist()), host

    def ids(self, length, count):
        ids = self.random.integers(-length, length or 1, count if length else 0)
        return ids.astype(self.pick("i4", "i8"))

    def product(self, A, S):
        if self.chance(0.5):
            B, R = self.matrix(S.shape[1], self.length())
            return A @ B, S @ R
        B, R = self.matrix(self.length(), S.shape[0])
        return B @ A, R @ S

    def gram(self, A, S):
        return (A.T @ A, S.T @ S) if self.chance(0.5) else (A @ A.H, S @ S.T.conj())

    def masked_product(self, A, S):
        B, R = self.matrix(S.shape[1], self.length())
        C, M = self.matrix(S.shape[0], R.shape[1])
        return (A @ B).multiply(C) if self.chance(0.5) else C.multiply(A @ B), (S @ R).multiply(M)

    def add(self, A, S):
        B, R = (A, S) if self.chance(0.2) else self.matrix(*S.shape)
        can_subtract = "b" not in (S.dtype.kind, R.dtype.kind)
        function = operator.sub if can_subtract and self.chance(0.5) else operator.add
        return function(A, B), function(S, R)

    def transpose(self, A, S):
        return A.T, S.T

    def scale(self, A, S):
        if self.chance(0.4):
            return -2 * A, -2 * S
        v = self.values(S.shape[:1])
        return gf.diags(self.given(v)) @ A, sparse.diags_array(v, dtype=v.dtype) @ S

    def new_values(self, A, S):
        v = self.values((S.nnz,))
        new = sparse.csr_array((v, S.indices, S.indptr), S.shape)
        return A.with_values(gf.sync_in(self.given(v))), new

    def resplit(self, A, S):
        return gf.csr(A, split=self.split(S.shape[0])), S

    def reassemble(self, A, S):
        order = np.tile(self.random.permutation(S.nnz), 2)
        (i, j), coo = A.coords, S.tocoo()
        twice = sparse.csr_array((coo.data[order], (coo.row[order], coo.col[order])), S.shape)
        return gf.csr((A.data[order], (i[order], j[order])), shape=S.shape), twice

    def rows(self, A, S):
        ours, theirs = self.index(S.shape[0])
        return A[ours], S[np.arange(S.shape[0])[theirs]]

    def columns(self, A, S):
        ours, theirs = self.index(S.shape[1])
        return A[:, ours], S[:, np.arange(S.shape[1])[theirs]]

    def submatrix(self, A, S):
        i, j = (self.ids(n, self.length()) for n in S.shape)
        return A[self.given(i[:, None]), self.given(j)], S[i][:, j]

    def points(self, A, S):
        count, dense = self.length() * (0 not in S.shape), S.toarray()
        i, j = (self.ids(n, count) for n in S.shape)
        assert_same(A[self.given(i), self.given(j)], dense[i, j])
        if count:
            mask = self.random.random(S.shape[0]) < 0.5
            key = self.pick((i[0], j[0]), i[0], np.s_[:, j[0]], (i[0], j), (mask, j[0]))
            assert_same(A[key], dense[key])

    def by_matrix(self, A, S):
        C, M = self.matrix(*S.shape)
        assert_same(A[C.astype(bool)], S.toarray()[M.toarray() != 0])

    def multiply(self, A, S):
        B, R = self.matrix(*(n if self.chance(0.8) else 1 for n in S.shape))
        ours = A.multiply(B) if self.chance(0.5) else B.multiply(A)
        return ours, S.toarray() * R.toarray()

    def multiply_dense(self, A, S):
        rows, columns = S.shape
        x = self.values(self.pick(S.shape, (columns,), (1, columns), (rows, 1), (1, 1)))
        coo = S.tocoo()
        data = coo.data * np.broadcast_to(x, S.shape)[coo.coords]
        return A.multiply(self.given(x)), sparse.coo_array((data, coo.coords), S.shape)

    def compare(self, A, S):
        B, R = self.matrix(*S.shape)
        if "c" in (S.dtype.kind, R.dtype.kind):
            return A != B, S != R
        function, *others = self.pick(
            *[(f, B, R) for f in (operator.lt, operator.gt, operator.ne)],
            *[(f, 1, 1) for f in (operator.gt, operator.ge, operator.eq)],
            (operator.le, -1, -1),
            (operator.ne, 0, 0),
        )
        return function(A, others[0]), function(S, others[1])

    def extreme(self, A, S):
        name, sign = self.pick(("maximum", -1), ("minimum", 1))
        B, R = self.matrix(*S.shape) if self.chance(0.6) else (sign * self.pick(0, 1),) * 2
        if np.result_type(S.dtype, getattr(R, "dtype", int)).kind != "c":
            return getattr(A, name)(B), getattr(S, name)(R)

    def exact_function(self, A, S):
        dtype = self.pick(*(d for d in self.dtypes if S.dtype.kind != "c" or "complex" in d))
        options = [lambda X: X.real, lambda X: X.imag, lambda X: X.conj()]
        options += [lambda X: X.astype(dtype)]
        options += [lambda X: X.power(2), lambda X: -X] * (S.dtype.kind != "b")
        options += [abs, lambda X: X.sign()] * (S.dtype.kind in "if")
        function = self.pick(*options)
        return function(A), function(S)

    def rounding_function(self, A, S):
        name = self.pick(*FUNCTIONS)
        if S.dtype.kind in "if":
            assert_same_matrix(getattr(A, name)(), getattr(S, name)(), exactly=False)
        if S.dtype.kind != "b":
            assert_same_matrix(abs(A).log1p().sqrt(), abs(S).log1p().sqrt(), exactly=False)

    def prune(self, A, S):
        return A.without_zeros(), S.toarray()

    def reduce(self, A, S):
        axis, dense = self.pick(None, 0, 1, -1), S.toarray()
        assert_same(A.sum(axis), dense.sum(axis))
        assert_same(A.count_nonzero(axis), np.count_nonzero(dense, axis))
        if dense.size if axis is None else S.shape[axis]:
            assert_same(A.mean(axis), dense.mean(axis))
            if S.dtype.kind != "c":
                name = self.pick("min", "max")
                assert_same(getattr(A, name)(axis), getattr(dense, name)(axis))
                expected = getattr(S, name)(axis, explicit=True)
                expected = expected if axis is None else expected.toarray()
                assert_same(getattr(A, name)(axis, explicit=True), expected)

    def read(self, A, S):
        k, x = int(self.random.integers(-3, 4)), self.values(S.shape[1:])
        assert_same(A.diagonal(k), S.toarray().diagonal(k))
        assert_same(A.toarray(), S.toarray())
        assert_same(A @ self.given(x), S @ x)

    def stack(self, A, S):
        B, R = self.matrix(S.shape[0], self.length())
        C, M = self.matrix(self.length(), S.shape[1])
        build = self.pick(
            lambda module, a, b, c: module.hstack([a, b, a]),
            lambda module, a, b, c: module.vstack([c, a]),
            lambda module, a, b, c: module.block_array([[a, b], [c, None]]),
        )
        return build(gf.sparse, A, B, C), build(sparse, S, R, M)

    def kron(self, A, S):
        B, R = self.matrix(*self.random.integers(1, 4, 2).tolist())
        dtype = np.result_type(S.dtype, R.dtype)  # SciPy's empty result is always float64
        return gf.sparse.kron(A, B), sparse.kron(S, R, format="csr").astype(dtype)

    def triangle(self, A, S):
        name, k = self.pick("tril", "triu"), self.pick(0, 1, -1, 3, -20, 20)
        return getattr(gf.sparse, name)(A, k), getattr(sparse, name)(S, k)

    def add_diagonals(self, A, S):
        (rows, columns), dtype = S.shape, self.pick(*self.dtypes)
        offsets = self.random.permutation(np.arange(1 - rows, columns))[:3].tolist()
        if not (rows and columns):
            return A + gf.sparse.eye_array(rows, columns), S.astype(np.result_type(S.dtype, float))
        if self.chance(0.4):
            ours, theirs = (
                module.eye_array(rows, columns, k=offsets[0], dtype=dtype)
                for module in (gf.sparse, sparse)
            )
        else:
            lengths = [min(rows + k, columns - k, rows, columns) for k in offsets]
            vectors = [self.values((self.pick(n, n, 1),), dtype) for n in lengths]
            options = {"offsets": offsets, "shape": S.shape, "dtype": dtype}
            ours = gf.sparse.diags_array(list(map(self.given, vectors)), **options)
            theirs = sparse.diags_array(vectors, **options).tocsr()
        assert_same_matrix(ours, theirs)
        return A + ours, S + theirs

    def in_a_loop(self, A, S):
        """With traced values, whose zeros stay, so only a product with a vector is compared."""
        B, R = self.matrix(S.shape[1], self.length())
        C, M = self.matrix(S.shape[0], R.shape[1])
        ids = self.ids(S.shape[0], self.length())
        function = self.pick(
            lambda module, a, b, c: a @ b,
            lambda module, a, b, c: (a @ b).multiply(c),
            lambda module, a, b, c: c.T @ a,
            lambda module, a, b, c: a[ids][:, ::2],
            lambda module, a, b, c: module.hstack([module.tril(a), c]),
        )
        expected = function(sparse, S * np.int64(3), R, M).tocsr()
        x = self.values(expected.shape[1:], expected.dtype)

        def step(state):
            return state[0], function(gf.sparse, A * state[0], B, C) @ x

        start = np.int64(3), np.zeros(expected.shape[0], expected.dtype)
        assert_same(gf.loop(step, start, steps=1)[1], expected @ x)


STEPS = tuple(vars(Chain))[tuple(vars(Chain)).index("product") :]
STEPS = tuple(name for name in STEPS if not name.startswith("_"))
