"""What a sync point costs on a cluster, beside a round of as many empty Dask tasks.

python examples/benchmarks/sync_points.py [--device cuda] [--workers 2 8]

The sync point is `float((A @ x).sum())` on 10,000 rows. The contenders take turns of 50 calls.
"""

import statistics
import time

from distributed import Client
from measure import option_parser, print_rows, require_close

import gpuflow as gf


def measured(workers, device):
    with gf.Engine(workers=workers, device=device):
        client, A = Client.current(), gf.gallery.poisson2d(100)
        x, addresses = gf.random(10_000, seed=0).persist(), list(client.nthreads())
        expected = (A.to_scipy() @ x.compute()).sum()

        def sync_point():
            return float((A @ x).sum())

        def empty_tasks():
            client.gather([client.submit(int, pure=False, workers=[at]) for at in addresses])

        require_close("the sync point", [sync_point() for _ in range(20)][-1], expected)
        times = {sync_point: [], empty_tasks: []}
        for call in [*times] * 3:
            for _ in range(50):
                start = time.perf_counter()
                call()
                times[call].append(1e3 * (time.perf_counter() - start))
    ours, theirs = map(statistics.median, times.values())
    cells = {
        "Empty tasks, ms": theirs,
        "Sync point, ms": ours,
        "Its mean": statistics.mean(times[sync_point]),
        "Sync point / tasks": ours / theirs,
    }
    return {"Workers": f"{workers} on {device}"} | {k: f"{x:.2f}" for k, x in cells.items()}


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 8])
    options = parser.parse_args()
    print_rows(measured(workers, options.device) for workers in options.workers)
