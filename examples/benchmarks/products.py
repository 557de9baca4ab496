"""The repeated product `x = c * (A @ x)` on a GPU, in which each product needs the one before.

A step with a rectangular matrix is two products: with it, and with its stored transpose.
"""

import contextlib
import io
import re

import cupy
import cupyx.scipy.sparse
import numpy as np
import tuned
from measure import (
    interleaved,
    on_host,
    per_iteration,
    require_close,
    right_hand_side,
    spans,
    stopwatch,
)
from scipy import sparse

import gpuflow as gf


class Products:
    """One matrix, held by SciPy, by CuPy and by the current engine."""

    def __init__(self, matrix):
        self._matrix = matrix
        self._on_host = _factors(matrix, lambda A: A.T.tocsr())
        self._on_gpu = [cupyx.scipy.sparse.csr_matrix(A) for A in self._on_host]
        self._x0 = right_hand_side(matrix.T).astype(matrix.dtype)
        if matrix.dtype.kind == "c":
            self._x0 += 1j * self._x0[::-1]
        self._x0_on_gpu = cupy.asarray(self._x0)
        self._scale = 1 / _growth(self._on_gpu, self._x0_on_gpu)
        self._ours = _factors(gf.csr(matrix), lambda A: A.T)
        self._start = gf.sync_in(self._x0).persist()

    def _step(self, factors, x):
        for A in factors:
            x = self._scale * (A @ x)
        return x

    def _gpuflow(self, steps):
        return gf.loop(lambda x: self._step(self._ours, x), self._start, steps=steps).persist()

    def time_cupy(self, few, many, repeats):
        """Microseconds a step for CuPy's `A @ x`, with the scale taken into the matrix."""
        scaled = [A * self._scale for A in self._on_gpu]

        def run(steps):
            x = self._x0_on_gpu
            for A in scaled * steps:
                x = A @ x
            return finished(x)

        require_close("CuPy", on_host(run(many)), on_host(self._gpuflow(many)))
        return per_iteration(run, few, many, repeats)

    def formats(self):
        """As `gf.explain` describes them."""
        with contextlib.redirect_stdout(io.StringIO()) as plan:
            gf.explain(self._step(self._ours, self._start))
        return "; ".join(dict.fromkeys(re.findall(r"inner: (.*) \(on 1\)", plan.getvalue())))

    def race(self):
        """Microseconds a step for gpuflow, and for the faster of cuSPARSE's algorithms."""
        few, many, repeats = spans(self._matrix)
        runs = {
            name: tuned.prepared_products(self._on_gpu, self._x0_on_gpu, self._scale, algorithm)
            for name, algorithm in tuned.ALGORITHMS.items()
        } | {"gpuflow": self._gpuflow}
        self._check(runs, many)
        times = interleaved({who: stopwatch(run) for who, run in runs.items()}, few, many, repeats)
        return {
            "prepared cuSPARSE": min(map(times.get, tuned.ALGORITHMS)),
            "gpuflow": times["gpuflow"],
        }

    def _check(self, runs, steps):
        """Many steps leave only the dominant part of x, so the first is checked row by row."""
        limits = np.finfo(self._x0.dtype)
        first, last = self._step(self._on_host, self._x0), on_host(self._gpuflow(steps))
        terms = sum(np.diff(A.indptr).max() + 2 for A in self._on_host)
        sizes = self._step(map(_magnitudes, self._on_host), abs(self._x0))
        if not limits.tiny**0.4 < abs(last).max() < limits.max**0.4:
            raise SystemExit(f"x reaches {abs(last).max():.0e}, so the product cannot be timed")
        for who, run in runs.items():
            if not (abs(on_host(run(1)) - first) <= 4 * terms * limits.eps * sizes).all():
                raise SystemExit(f"{who} has the wrong answer: more than rounding in some row")
            require_close(who, on_host(run(steps)), last, 4 * limits.eps**0.5)


def _factors(A, transposed):
    return [A] if A.shape[0] == A.shape[1] else [A, transposed(A)]


def _growth(factors, x, steps=100):
    """By how much a product lengthens x in the long run."""
    lengths = []
    for A in factors * steps:
        x = A @ x
        lengths.append(abs(x).max())
        x /= lengths[-1]
    return float(np.exp(np.log([float(length) for length in lengths[len(lengths) // 2 :]]).mean()))


def _magnitudes(A):
    return sparse.csr_array((abs(A.data), A.indices, A.indptr), A.shape)


def finished(array):
    cupy.cuda.get_current_stream().synchronize()
    return array
