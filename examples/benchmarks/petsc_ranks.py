"""What each MPI rank runs for petsc_peer.py, in PETSc's own environment.

It prints PETSc's version. Then each line of input, `FORMAT NORM ITERATIONS time|answer`, gets
the seconds that the solve took; `answer` also saves x.
"""

import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse

WORLD = MPI.COMM_WORLD


def load(folder):
    matrix, whole_b = sparse.load_npz(folder / "matrix.npz"), np.load(folder / "b.npy")
    b = PETSc.Vec().createMPI(len(whole_b))
    rows = slice(*b.getOwnershipRange())
    b.array[:], block = whole_b[rows], matrix[rows]
    csr = block.indptr.astype(PETSc.IntType), block.indices.astype(PETSc.IntType), block.data
    A = PETSc.Mat().createAIJ((b.getSizes(), b.getSizes()), csr=csr)
    A.setOption(PETSc.Mat.Option.SPD, True)
    return A, b


def make_solver(A, matrix_format):
    solver = PETSc.KSP().create()
    solver.setOperators(A if matrix_format == "aij" else A.convert(matrix_format, PETSc.Mat()))
    solver.setType("cg")
    solver.getPC().setType("none")
    return solver


def next_request():
    """Waiting in MPI would spin, and take a core from the contender whose turn it is."""
    line = sys.stdin.readline() if WORLD.rank == 0 else None
    arrived = WORLD.Ibarrier()
    while not arrived.Test():
        time.sleep(0.05)
    return WORLD.bcast(line).split()


def serve(folder):
    A, b = load(folder)
    x, solvers = b.duplicate(), {}
    if WORLD.rank == 0:
        print(*PETSc.Sys.getVersion(), sep=".", flush=True)
    while request := next_request():
        matrix_format, norm, count, wanted = request
        iterations = int(count)
        if matrix_format not in solvers:
            solvers[matrix_format] = make_solver(A, matrix_format)
        solver = solvers[matrix_format]
        solver.setNormType(getattr(PETSc.KSP.NormType, norm.upper()))
        solver.setTolerances(rtol=0, atol=0, divtol=1e300, max_it=iterations)
        WORLD.Barrier()
        start = time.perf_counter()
        solver.solve(b, x)
        WORLD.Barrier()
        seconds = time.perf_counter() - start
        assert solver.getIterationNumber() == iterations, solver.getConvergedReason()
        if wanted == "answer" and (parts := WORLD.gather(x.array)):
            np.save(folder / "x.npy", np.concatenate(parts))
        if WORLD.rank == 0:
            print(seconds, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
