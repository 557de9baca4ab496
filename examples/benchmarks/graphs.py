"""Breadth-first search, shortest paths and weak components, on a skewed graph and on a deep one.

python examples/benchmarks/graphs.py cuda
python examples/benchmarks/graphs.py cpu   # it needs python-graphblas

Each contender has the graph prepared, and leaves its result where it lies. Our first call, which
prepares the graph but has its kernels compiled, is shown too.

The weights are uniform from 0 to 1. A search starts from the hub, or from the grid's corner. The
hand-written CUDA is in CuPy `RawKernel`s: a search that pushes or pulls, and a union-find.

The CPU's peer is installed by `pip install python-graphblas 'suitesparse-graphblas<10'`.
"""

import statistics
import time

import graph_peers
import numpy as np
from measure import option_parser, print_rows
from scipy import sparse

import gpuflow as gf

GRAPHS = {"cuda": ["rmat:22", "grid:2000"], "cpu": ["rmat:20", "grid:1000"]}
PEERS = {
    "cuda": {"CuPy": graph_peers.cupy_array_tasks, "CUDA by hand": graph_peers.cupy_kernel_tasks},
    "cpu": {"GraphBLAS": graph_peers.graphblas_tasks},
}


def graph_of(name):
    """With weights from 0 to 1, and the source: the hub, or a corner."""
    kind, size = name.split(":")
    if kind == "grid":
        line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(int(size),) * 2)
        graph = sparse.kronsum(line, line, "csr")
    else:
        graph = gf.gallery.by_name(name).to_scipy()
    graph.data = np.random.default_rng(0).random(graph.nnz)
    return graph, 0 if kind == "grid" else int(np.diff(graph.indptr).argmax())


def our_tasks(graph, source):
    A = gf.csr(graph)
    return {
        "search": lambda: (gf.csgraph.dijkstra(A, indices=source, unweighted=True), np.asarray),
        "paths": lambda: (gf.csgraph.dijkstra(A, indices=source), np.asarray),
        "components": lambda: (gf.csgraph.connected_components(A)[1], np.asarray),
    }


def timed(task, repeats):
    """The median in milliseconds after a first call, and the answer."""
    times = []
    while len(times) < repeats and sum(times[1:]) < 1000:
        start = time.perf_counter()
        result, fetch = task()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:] or times), fetch(result)


def rows(name, graph, source, device):
    makers = {"SciPy": graph_peers.scipy_tasks, **PEERS[device], "gpuflow": our_tasks}
    contenders = {who: make(graph, source) for who, make in makers.items()}
    for task in contenders["gpuflow"]:
        row, times = {"Milliseconds": f"`{name}`, {task}"}, {}
        for who, tasks in contenders.items():
            if task in tasks:
                times[who], answer = timed(tasks[task], 1 if who == "SciPy" else 8)
                if who == "SciPy":
                    expected = answer
                elif not np.array_equal(answer, expected):
                    raise SystemExit(f"{who} has the wrong answer for {task}")
            row[who] = f"{times[who]:,.{1 if times[who] < 100 else 0}f}" if who in times else ""
        ours = times.pop("gpuflow")
        row["Best peer / gpuflow"] = f"{min(times.values()) / ours:.2f}"
        first = timed(lambda task=task: our_tasks(graph, source)[task](), 1)[0]
        yield row | {"First call, from SciPy's matrix": f"{first:,.0f}"}


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("device", choices=list(GRAPHS))
    parser.add_argument("graphs", nargs="*")
    options = parser.parse_args()
    with gf.Engine(device=options.device):
        names = options.graphs or GRAPHS[options.device]
        print_rows(row for name in names for row in rows(name, *graph_of(name), options.device))
