"""Times CG on CPU workers beside PETSc on MPI ranks and beside plain Dask, and checks every answer.

python examples/benchmarks/peers.py [--petsc PREFIX] [--no-dask]

PREFIX is an environment that has mpiexec and petsc4py, such as the one made by
`micromamba create -p PREFIX -c conda-forge petsc4py mpi4py scipy`.

PETSc's time is its best of three formats, two norms, and bound or unbound ranks.
"""

from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import dask.config
import numpy as np
import problems
from contenders import gpuflow_cg, scipy_cg
from dask_peer import array_cg, delayed_cg
from measure import (
    interleaved,
    option_parser,
    print_rows,
    require_close,
    right_hand_side,
    stopwatch,
)
from on_workers import cpu_workers
from petsc_peer import BINDINGS, FORMATS, NORMS, petsc_ranks

import gpuflow as gf

CHECKED_ITERATIONS = 10
FOR_THE_PEERS = {
    # The nanny's setting slows tasks that allocate, as NumPy's do.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # An idle cluster's housekeeping would take time from PETSc's ranks.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class Race:
    """Contenders on one problem. Each is checked against SciPy as it enters."""

    def __init__(self, problem):
        self.matrix = problems.load(problem)
        self.problem, self.b = problem, right_hand_side(self.matrix)
        self._expected = scipy_cg(self.matrix, self.b)(CHECKED_ITERATIONS)
        self._stopwatches = {}
        self.enter("gpuflow", gpuflow_cg(self.matrix, self.b))

    def enter(self, who, solve, seconds=None):
        require_close(who, np.asarray(solve(CHECKED_ITERATIONS)), self._expected, 1e-10)
        self._stopwatches[who] = seconds or stopwatch(solve)

    def run(self, iterations, repeats, ours_longer=1):
        """`ours_longer` lengthens gpuflow's runs, where short ones would be lost in its set-up."""
        ours = self._stopwatches["gpuflow"]
        longer = {"gpuflow": lambda n: ours(n * ours_longer) / ours_longer}
        times = interleaved(self._stopwatches | longer, 2, 2 + iterations, repeats)
        best = min((who for who in times if who != "gpuflow"), key=times.get)
        print_rows(
            [
                {
                    f"CG iteration, `{self.problem}`": who + " (best peer)" * (who == best),
                    "Microseconds": f"{time:,.0f}",
                    "Time / gpuflow's": f"{time / times['gpuflow']:.2f}",
                }
                for who, time in times.items()
            ]
        )


def against_petsc(options):
    race = Race(options.petsc_problem)
    with ExitStack() as running:
        for label, binding in BINDINGS.items():
            ranks = running.enter_context(
                petsc_ranks(options.petsc, options.workers, binding, race.matrix, race.b)
            )
            for variant in product(FORMATS, NORMS):
                who = f"PETSc {ranks.version}, {', '.join(variant)} norm, {label}"
                race.enter(who, partial(ranks.solve, *variant), partial(ranks.seconds, *variant))
        race.run(options.iterations, options.repeats)


def against_dask(client, options):
    race = Race(options.dask_problem)
    race.enter("dask.array", array_cg(client, race.matrix, race.b))
    race.enter("dask.delayed, fused by hand", delayed_cg(client, race.matrix, race.b))
    race.run(options.iterations, options.repeats, ours_longer=10)


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--petsc", type=Path, metavar="PREFIX")
    parser.add_argument("--no-dask", dest="dask", action="store_false")
    parser.add_argument("--petsc-problem", default="diffusion3d:128")
    parser.add_argument("--dask-problem", default="poisson2d:512")
    parser.add_argument("--workers", type=int, default=2, help="and MPI ranks")
    parser.add_argument("--iterations", type=int, default=40, help="timed in each repeat")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.petsc and not (options.petsc / "bin/mpiexec").exists():
        parser.error(f"{options.petsc} has no bin/mpiexec")
    print(f"{options.workers} one-thread workers or ranks")
    with dask.config.set(FOR_THE_PEERS), cpu_workers(options.workers) as client:
        if options.petsc:
            with gf.Engine(client, device="cpu"):
                against_petsc(options)
        if options.dask:
            with gf.Engine(client, device="cpu"):
                against_dask(client, options)


if __name__ == "__main__":
    main()
