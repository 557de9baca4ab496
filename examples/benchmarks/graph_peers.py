"""Searches and components by the peers. Each takes a SciPy graph, prepares it, and gives its tasks.

A task returns its result where it lies, and a function that fetches that as SciPy would give it.
"""

import numpy as np
from scipy.sparse import csgraph

_KERNELS = r"""
#define EACH(i, n) \
  for (long i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

// It pushes from a list with a warp or 4 lanes a node, or pulls if the list has many edges.
extern "C" __global__ void level(int n, int at, int lanes, const int *starts, const int *targets,
    const int *indptr, const int *sources, int *levels, int *lists, int *counts, int *edges) {
  const int *list = lists + at % 2 * n;
  int *next = lists + (at + 1) % 2 * n, found = 0;
  if (edges[at] > starts[n] / 16) {
    EACH(j, n) if (levels[j] < 0) for (int e = indptr[j]; e < indptr[j + 1]; e++)
      if (levels[sources[e]] == at) {
        levels[j] = at + 1, next[atomicAdd(counts + at + 1, 1)] = j;
        found += starts[j + 1] - starts[j];
        break;
      }
  } else {
    if (counts[at] < 64) lanes = 1024;
    EACH(lane, (long)counts[at] * lanes) {
      const int i = list[lane / lanes];
      for (int e = starts[i] + lane % lanes; e < starts[i + 1]; e += lanes) {
        const int j = targets[e];
        if (levels[j] >= 0 || atomicCAS(levels + j, -1, at + 1) >= 0) continue;
        next[atomicAdd(counts + at + 1, 1)] = j;
        found += starts[j + 1] - starts[j];
      }
    }
  }
  for (int d = 16; d; d /= 2) found += __shfl_xor_sync(~0u, found, d);
  if (threadIdx.x % 32 == 0 && found) atomicAdd(edges + at + 1, found);
}

__device__ int root(int i, volatile int *parents) {
  for (int up; (up = parents[i]) != i; i = up) {
    const int above = parents[up];
    if (above != up) parents[i] = above;
  }
  return i;
}
// A union-find with a thread for each edge, as in ECL-CC.
extern "C" __global__ void join(int count, const int *rows, const int *columns, int *parents) {
  EACH(e, count) for (int a = root(rows[e], parents), b = root(columns[e], parents); a != b;) {
    const int high = max(a, b), low = min(a, b), old = atomicCAS(parents + high, high, low);
    if (old == high) break;
    a = root(old, parents), b = low;
  }
}
extern "C" __global__ void roots(int n, int *parents, int *firsts) {
  EACH(i, n) firsts[i] = root(i, parents);
}
"""


def _numbered(firsts):
    return np.unique(firsts, return_inverse=True)[1]


def scipy_tasks(graph, source):
    def levels(found):
        return csgraph.dijkstra(found, indices=source, unweighted=True)

    def tree(found):
        nodes, shape = found[0][1:], graph.shape
        return levels(type(graph)((np.ones(len(nodes)), (found[1][nodes], nodes)), shape))

    return {
        "search": lambda: (csgraph.breadth_first_order(graph, source), tree),
        "paths": lambda: (csgraph.dijkstra(graph, indices=source), np.asarray),
        "components": lambda: (csgraph.connected_components(graph)[1], np.asarray),
    }


def cupy_kernel_tasks(graph, source):
    """CUDA by hand, which asks for the frontier's size only every few levels."""
    import cupy as cp

    module, n, grid = cp.RawModule(code=_KERNELS), np.int32(graph.shape[0]), ((528,), (512,))
    level, join, roots = map(module.get_function, ("level", "join", "roots"))
    ways = graph, graph.T.tocsr()
    arrays = [cp.asarray(x, np.int32) for way in ways for x in (way.indptr, way.indices)]
    lanes = np.int32(32 if graph.nnz > 8 * n else 4)
    rows = cp.asarray(graph.tocoo().row, np.int32)

    def search():
        levels, lists = cp.full(int(n), -1, np.int32), cp.empty(2 * int(n), np.int32)
        counts, edges = cp.zeros((2, int(n) + 300), np.int32)
        levels[source], lists[0], counts[0], at = 0, source, 1, 0
        while not at or int(counts[at]):
            for _ in range(min(at + 8, 256)):
                level(*grid, (n, np.int32(at), lanes, *arrays, levels, lists, counts, edges))
                at += 1
        return levels, lambda found: np.where(found.get() < 0, np.inf, found.get())

    def components():
        parents, firsts = cp.arange(int(n), dtype=np.int32), cp.empty(int(n), np.int32)
        join(*grid, (np.int32(graph.nnz), rows, arrays[1], parents))
        roots(*grid, (n, parents, firsts))
        labels = (cp.cumsum(firsts == cp.arange(int(n)), dtype=np.int32) - 1)[firsts]
        int(labels[0])
        return labels, cp.asnumpy

    return {"search": search, "components": components}


def cupy_array_tasks(graph, source):
    """cuSPARSE's product for each level, and hooking by scatters."""
    import cupy as cp
    from cupyx.scipy import sparse

    n, incoming = graph.shape[0], sparse.csr_matrix(graph.T.tocsr().astype(np.float32))
    incoming.data[:] = 1
    rows, columns = (cp.asarray(x, np.int32) for x in graph.tocoo().coords)

    def search():
        levels, frontier, at = cp.full(n, np.inf, np.float32), cp.arange(n) == source, 0
        while at % 4 or frontier.any():
            levels = cp.where(frontier, np.float32(at), levels)
            frontier, at = (incoming @ frontier.astype(np.float32) > 0) & (levels > at), at + 1
        return levels, cp.asnumpy

    def components():
        parents, a, b = cp.arange(n, dtype=np.int32), rows, columns
        while len(a):
            cp.minimum.at(parents, cp.maximum(a, b), cp.minimum(a, b))
            while ((above := parents[parents]) != parents).any():
                parents = above
            a, b = parents[a], parents[b]
            a, b = a[apart := cp.flatnonzero(a != b)], b[apart]
        return parents, lambda firsts: _numbered(firsts.get())

    return {"search": search, "components": components}


def graphblas_tasks(graph, source):
    """LAGraph's ways: a search that pushes or pulls, Bellman-Ford on a frontier, and FastSV."""
    import graphblas as gb
    from graphblas import binary, semiring

    n, A = graph.shape[0], gb.io.from_scipy_sparse(graph)
    forward = gb.unary.one[bool](A).new()
    backward, both = forward.T.new(), binary.any(forward | forward.T).new()

    def dense(vector):
        return vector.dup(float).to_dense(np.inf)

    def search():
        levels, frontier = gb.Vector(np.int32, n), gb.Vector.from_coo([source], True, size=n)
        for at in range(n):
            levels(frontier.S) << at
            pulls = frontier.nvals > n / 100
            step = backward @ frontier if pulls else frontier @ forward
            frontier(~levels.S, replace=True) << semiring.any_pair[bool](step)
            if not frontier.nvals:
                break
        return levels.wait(), dense

    def paths():
        distances = gb.Vector.from_scalar(np.inf, n)
        frontier, distances[source] = gb.Vector.from_coo([source], 0.0, size=n), 0
        while frontier.nvals:
            offers = semiring.min_plus(frontier @ A).new()
            frontier(binary.lt(offers & distances).new().V, replace=True) << offers
            distances(binary.min) << frontier
        return distances.wait(), dense

    def components():
        parents = grandparents = np.arange(n, dtype=np.int32)
        while True:
            least = gb.Vector.ss.import_full(grandparents)
            least(binary.min) << semiring.min_second[np.int32](both @ least)
            least = least.to_dense()
            hooked = np.minimum(parents, least)
            np.minimum.at(hooked, parents, least)
            parents, old, grandparents = hooked, grandparents, hooked[hooked]
            if np.array_equal(old, grandparents):
                return grandparents, _numbered

    return {"search": search, "paths": paths, "components": components}
