"""What each MPI rank runs for petsc_peer.py, in PETSc's own environment.

It prints PETSc's version. Then each line of input, `FORMAT NORM ITERATIONS time|answer`, gets
the seconds that the solve took; `answer` also saves x. So does a line of
`multigrid METHOD PRECONDITIONER BLOCK`, which is a whole solve.
"""

import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse

WORLD = MPI.COMM_WORLD
MULTIGRIDS = {
    "gamg": {"pc_type": "gamg"},
    "gamg-filtered": {"pc_type": "gamg", "pc_gamg_threshold": 0.02},
    "boomeramg": {
        "pc_type": "hypre",
        "pc_hypre_boomeramg_coarsen_type": "HMIS",
        "pc_hypre_boomeramg_interp_type": "ext+i",
        "pc_hypre_boomeramg_P_max": 4,
    },
}
MULTIGRIDS["boomeramg-aggressive"] = MULTIGRIDS["boomeramg"] | {"pc_hypre_boomeramg_agg_nl": 1}


def load(folder, block=1):
    matrix, whole_b = sparse.load_npz(folder / "matrix.npz"), np.load(folder / "b.npy")
    b = PETSc.Vec().createMPI(len(whole_b), bsize=block)
    rows = slice(*b.getOwnershipRange())
    b.array[:], own = whole_b[rows], matrix[rows]
    csr = own.indptr.astype(PETSc.IntType), own.indices.astype(PETSc.IntType), own.data
    A = PETSc.Mat().createAIJ((b.getSizes(), b.getSizes()), bsize=block, csr=csr)
    return A, b


def make_solver(A, matrix_format):
    solver = PETSc.KSP().create()
    solver.setOperators(A if matrix_format == "aij" else A.convert(matrix_format, PETSc.Mat()))
    solver.setType("cg")
    solver.getPC().setType("none")
    return solver


def solve_by_multigrid(folder, method, preconditioner, block):
    A, b = load(folder, int(block))
    A.setOption(PETSc.Mat.Option.SPD, method == "cg")
    if (folder / "B.npy").exists():
        basis = np.linalg.qr(np.load(folder / "B.npy"))[0][slice(*b.getOwnershipRange())]
        vectors = [PETSc.Vec().createWithArray(column.copy(), b.getSizes()) for column in basis.T]
        A.setNearNullSpace(PETSc.NullSpace().create(vectors=vectors))
    options, x, solver = PETSc.Options(), b.duplicate(), PETSc.KSP().create()
    chosen = MULTIGRIDS[preconditioner] | {"ksp_type": method, "ksp_norm_type": "unpreconditioned"}
    for name, value in chosen.items():
        options[f"{preconditioner}_{name}"] = value
    solver.setOptionsPrefix(f"{preconditioner}_")
    solver.setOperators(A)
    solver.setTolerances(rtol=1e-8, max_it=300)
    solver.setFromOptions()
    seconds = timed(solver, b, x)
    save(folder, x)
    return seconds


def timed(solver, b, x):
    WORLD.Barrier()
    start = time.perf_counter()
    solver.solve(b, x)
    WORLD.Barrier()
    return time.perf_counter() - start


def save(folder, x):
    if parts := WORLD.gather(x.array):
        np.save(folder / "x.npy", np.concatenate(parts))


def next_request():
    """Waiting in MPI would spin, and take a core from the contender whose turn it is."""
    line = sys.stdin.readline() if WORLD.rank == 0 else None
    arrived = WORLD.Ibarrier()
    while not arrived.Test():
        time.sleep(0.05)
    return WORLD.bcast(line).split()


def serve(folder):
    A, b = load(folder)
    A.setOption(PETSc.Mat.Option.SPD, True)
    x, solvers = b.duplicate(), {}

    def iterate(matrix_format, norm, count, wanted):
        if matrix_format not in solvers:
            solvers[matrix_format] = make_solver(A, matrix_format)
        solver = solvers[matrix_format]
        solver.setNormType(getattr(PETSc.KSP.NormType, norm.upper()))
        solver.setTolerances(rtol=0, atol=0, divtol=1e300, max_it=int(count))
        seconds = timed(solver, b, x)
        assert solver.getIterationNumber() == int(count), solver.getConvergedReason()
        if wanted == "answer":
            save(folder, x)
        return seconds

    if WORLD.rank == 0:
        print(*PETSc.Sys.getVersion(), sep=".", flush=True)
    while request := next_request():
        is_whole = request[0] == "multigrid"
        seconds = solve_by_multigrid(folder, *request[1:]) if is_whole else iterate(*request)
        if WORLD.rank == 0:
            print(seconds, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
