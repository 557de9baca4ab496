import numpy as np
from scipy import sparse


def random_graph(seed, n, degree, dtype="float64"):
    """With hubs, self-loops, zero weights, ties and isolated nodes."""
    random = np.random.default_rng(seed)
    ends = (n * random.random((2, int(n * degree))) ** [[3], [2]]).astype(int)
    ends[1, ::17] = ends[0, ::17]
    ends = random.permutation(n)[ends[:, (ends % 11 != 5).all(axis=0)]]
    ends = np.unique(ends, axis=1)
    weights = random.integers(0, 6, ends.shape[1]) * np.where(
        seed % 2, 1, random.random(ends.shape[1])
    )
    return sparse.csr_array((weights.astype(dtype), ends), shape=(n, n))


def path(n, seed=None):
    order = np.arange(n) if seed is None else np.random.default_rng(seed).permutation(n)
    return sparse.csr_array((np.ones(n - 1), (order[:-1], order[1:])), shape=(n, n))


def by_first_nodes(labels):
    _, firsts, places = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[places]
