"""PETSc's solvers on MPI ranks that stay alive between runs, so as to take turns with ours."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import sparse

FORMATS = ("aij", "sell", "sbaij")
# With no preconditioner these are the same norm, but the natural one saves a reduction.
NORMS = ("unpreconditioned", "natural")
BINDINGS = {"bound": "core", "unbound": "none"}


class Ranks:
    def __init__(self, process, folder):
        self._process, self._folder = process, folder
        self.version = self._reply()

    def seconds(self, matrix_format, norm, iterations):
        return self._ask(f"{matrix_format} {norm} {iterations} time")

    def solve(self, matrix_format, norm, iterations):
        self._ask(f"{matrix_format} {norm} {iterations} answer")
        return np.load(self._folder / "x.npy")

    def solve_by_multigrid(self, method, preconditioner, block):
        """The seconds, with the set-up; and x."""
        seconds = self._ask(f"multigrid {method} {preconditioner} {block}")
        return seconds, np.load(self._folder / "x.npy")

    def _ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        return float(self._reply())

    def _reply(self):
        if line := self._process.stdout.readline().strip():
            return line
        raise SystemExit("PETSc's ranks stopped; their message is above")


@contextmanager
def petsc_ranks(prefix, ranks, binding, matrix, b, candidates=None):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}  # shared memory only
    environment.pop("PYTHONPATH", None)
    if os.geteuid() == 0:  # as in a container, where Open MPI wants to be told twice
        environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = [prefix / "bin/mpiexec", "-n", str(ranks), "--bind-to", binding]
    # mpi4py's launcher ends every rank if one raises.
    command += [prefix / "bin/python", "-m", "mpi4py", Path(__file__).with_name("petsc_ranks.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sparse.save_npz(folder / "matrix.npz", matrix, compressed=False)
        np.save(folder / "b.npy", b)
        if candidates is not None:
            np.save(folder / "B.npy", candidates)
        with subprocess.Popen([*command, folder], env=environment, **pipes) as process:
            yield Ranks(process, folder)
