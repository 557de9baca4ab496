"""CG in gpuflow and in SciPy, as a user calls it. Each returns a function of the iterations."""

import scipy.sparse.linalg

import gpuflow as gf


def gpuflow_cg(matrix, b):
    A, b = gf.csr(matrix), gf.sync_in(b).persist()

    def run(iterations):
        x, info = gf.linalg.cg(A, b, rtol=0, maxiter=iterations)
        assert info.iterations == iterations, info.summary
        return x

    return run


def scipy_cg(matrix, b):
    return lambda iterations: scipy.sparse.linalg.cg(matrix, b, rtol=0, maxiter=iterations)[0]
