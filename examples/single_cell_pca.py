"""The principal components of sparse counts, as in single-cell sequencing, from Dask's chunks.

Cells and genes with too few counts are dropped. Each cell is scaled to one total, and its
logarithms are taken. The matrix stays sparse, since the search centres it only as it multiplies.

    python examples/single_cell_pca.py --cells 1_000_000 --workers 2
"""

import argparse
import sys

import dask
import dask.array as da
import numpy as np
from scipy import sparse

import gpuflow as gf

GENES, KINDS, CELLS_A_CHUNK = 1000, 8, 10_000
LEAST_COUNTS, LEAST_CELLS, TOTAL, COMPONENTS = 20, 3, 1e4, 5


def counts_of(chunk, cells):
    """Each kind of cell prefers some genes, and cells differ in how deeply they were read."""
    shares = np.random.default_rng(0).lognormal(0, 1, (KINDS, GENES)) * 0.99 ** np.arange(GENES)
    random = np.random.default_rng(chunk + 1)
    depths = random.lognormal(-1, 0.7, (cells, 1))
    return sparse.csr_array(random.poisson(depths * shares[random.integers(KINDS, size=cells)]))


def pca(counts):
    """The genes that are kept, the variances along the components, and the cells' coordinates."""
    X = gf.csr(counts)
    X = X[X.sum(axis=1) >= LEAST_COUNTS]
    X = X[:, (genes := X.count_nonzero(axis=0) >= LEAST_CELLS)]
    X = X.multiply(TOTAL / X.sum(axis=1)[:, None]).log1p()
    mean = X.mean(axis=0).persist()
    centred = gf.linalg.Operator(
        X.shape, lambda v: X @ v - mean @ v, lambda u: X.T @ u - mean * u.sum()
    )
    u, s, _ = gf.linalg.svds(centred, COMPONENTS)
    return genes, s**2 / (X.shape[0] - 1), u * s


def moments(counts, genes):
    """Of one chunk, by SciPy."""
    X = counts[counts.sum(axis=1) >= LEAST_COUNTS][:, genes]
    X = sparse.csr_array(X * (TOTAL / X.sum(axis=1))[:, None]).log1p()
    return X.shape[0], X.sum(axis=0), (X.T @ X).toarray()


def main(cells=50_000):
    """Runs on the current engine, and returns whether the variances are those of the covariance."""
    sizes = np.diff([*range(0, cells, CELLS_A_CHUNK), cells]).tolist()
    chunks = [dask.delayed(counts_of)(k, size) for k, size in enumerate(sizes)]
    meta = sparse.csr_array((0, 0), dtype=int)
    blocks = [da.from_delayed(c, (n, GENES), meta=meta) for c, n in zip(chunks, sizes, strict=True)]
    genes, variances, coordinates = pca(da.concatenate(blocks))
    genes, variances, spread = gf.sync_out(genes, variances, coordinates.var(axis=0, ddof=1))
    print(
        f"{len(coordinates):,} cells and {genes.sum()} genes, with variances {variances.round(1)}"
    )

    parts = (dask.delayed(moments, nout=3)(chunk, genes) for chunk in chunks)
    count, sums, squares = dask.compute(*map(sum, zip(*parts, strict=True)))
    expected = np.linalg.eigvalsh((squares - np.outer(sums, sums) / count) / (count - 1))
    verified = np.allclose([variances, spread], expected[-COMPONENTS:], rtol=1e-9)
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", type=int, default=50_000)
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.cells) else 1)
