"""Times a CG iteration with two reductions and with one, and checks that the answers agree.

python examples/benchmarks/reductions.py [PROBLEM ...] [--workers 2] [--transport comms]

The two forms take turns on the same CPU workers, so noise falls on both alike.
"""

import statistics
from functools import partial

import dask.config
from measure import (
    interleaved,
    microseconds,
    option_parser,
    print_rows,
    require_close,
    span_lasting,
    stopwatch,
)
from on_workers import RUN_SECONDS, System, cpu_workers

import gpuflow as gf
from gpuflow.linalg.reduction_cost import takes_one_reduction

PROBLEMS = [f"poisson2d:{side}" for side in (64, 256, 512, 1024, 2048)]
CHECKED_ITERATIONS = 50
FORMS = (2, 1)


def compare(problem, workers, rounds):
    system = System(problem)
    solves = {form: partial(system.solve, reductions=form) for form in FORMS}
    classic, single = (system.check(*solves[form](CHECKED_ITERATIONS)) for form in FORMS)
    for name, ours, expected in zip(("residual", "energy"), single, classic, strict=True):
        require_close(f"the {name} with one reduction", ours, expected)
    # On a small system, a longer CG would drive its running residual to zero.
    span = span_lasting(solves[2], RUN_SECONDS, max(10, system.rows // 20))
    stopwatches = {form: stopwatch(solve) for form, solve in solves.items()}
    times = [interleaved(stopwatches, *span, repeats=3) for _ in range(rounds)]
    ratios = [each[2] / each[1] for each in times]
    return {
        "Problem": f"`{problem}`",
        "Rows a rank": f"{system.rows // workers:,}",
        "Two reductions": microseconds(statistics.median(each[2] for each in times)),
        "One": microseconds(statistics.median(each[1] for each in times)),
        "Two / one": f"{statistics.median(ratios):.2f}",
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Chosen": "one" if takes_one_reduction(gf.zeros(system.rows)) else "two",
    }


def main():
    parser = option_parser(__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--transport", choices=("comms", "shared"), default="comms")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"Microseconds a CG iteration on {options.workers} CPU workers, by {options.transport}.")
    print(f"Medians of {options.rounds} rounds, and the range of their ratios.")
    with (
        dask.config.set({"gpuflow.transport": options.transport}),
        cpu_workers(options.workers) as client,
        gf.Engine(client, device="cpu"),
    ):
        print_rows(compare(name, options.workers, options.rounds) for name in options.problems)


if __name__ == "__main__":
    main()
