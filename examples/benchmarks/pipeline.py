"""Filters, normalises and transposes a large matrix of counts on CPU workers, and reports the cost.

python examples/benchmarks/pipeline.py [ENTRIES ...]

Each size has a fresh client and four fresh workers of one thread. The answer is checked against
SciPy, which the workers run on a few rows at a time after the peaks have been taken.

The matrix is filtered by rows and by columns, and `log1p` is taken after it is normalised.
"""

import time
from functools import partial

import numpy as np
from large import in_fresh_process
from measure import option_parser, peak_rss, print_rows, require_close
from on_workers import cpu_workers
from scipy import sparse

import gpuflow as gf

WORKERS, COLUMNS, PER_ROW, BLOCK = 4, 30_000, 100, 10_000
LEAST_IN_A_ROW = 1.5 * PER_ROW


def counts(start, stop):
    """A tenth of the rows have low counts, and a tenth of the columns are rare."""
    blocks, spacing = [], COLUMNS // PER_ROW
    for first in range(start - start % BLOCK, stop, BLOCK):
        random, shape = np.random.default_rng(first), (BLOCK, PER_ROW)
        offsets = random.integers(spacing * 9 // 10, size=shape, dtype=np.int32)
        offsets += (random.random(shape) < 0.01) * (spacing // 10)
        columns = np.arange(0, COLUMNS, spacing, dtype=np.int32) + offsets
        is_rich = random.random((BLOCK, 1)) < 0.9
        values = 1.0 + is_rich * random.integers(5, size=shape)
        starts = np.arange(BLOCK + 1, dtype=np.int32) * PER_ROW
        block = sparse.csr_array((values.ravel(), columns.ravel(), starts), (BLOCK, COLUMNS))
        blocks.append(block[max(0, start - first) : stop - first])
    return sparse.vstack(blocks, "csr")


def rich_rows(X):
    return X[X.sum(axis=1) > LEAST_IN_A_ROW]


def normalised(X, common):
    X = X[:, common]
    return X.multiply(1e4 / X.sum(axis=1)[:, None]).log1p()


def pipeline(X):
    X = rich_rows(X)
    totals = X.sum(axis=0)
    return normalised(X, totals > totals.mean() / 4).T


def column_sums(common, start):
    X = rich_rows(counts(start, start + BLOCK))
    return (X if common is None else normalised(X, common)).sum(axis=0)


def by_scipy(client, rows):
    def total(common):
        return sum(client.gather(client.map(partial(column_sums, common), range(0, rows, BLOCK))))

    totals = total(None)
    return total(totals > totals.mean() / 4)


def measured(entries):
    rows = max(1, entries // PER_ROW // BLOCK) * BLOCK
    with cpu_workers(WORKERS) as client, gf.Engine(client, device="cpu"):
        pipeline(gf.csr_from_rows(counts, (WORKERS * BLOCK // 2, COLUMNS))).data.persist()
        X = gf.csr_from_rows(counts, (rows, COLUMNS))
        start = time.perf_counter()
        result = pipeline(X)
        result.data.persist()
        seconds = time.perf_counter() - start
        peaks = peak_rss(), max(client.run(peak_rss).values())
        require_close("gpuflow", result.sum(axis=1).compute(), by_scipy(client, rows))
        return X.nnz, seconds, *peaks


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("entries", nargs="*", type=float, default=[2e7, 2e8])
    results = (in_fresh_process(measured, int(size)) for size in parser.parse_args().entries)
    print_rows(
        {
            "Entries": f"{entries:,}",
            "Seconds": f"{seconds:.1f}",
            "Client MB": f"{client / 1e6:,.0f}",
            "Worker MB": f"{worker / 1e6:,.0f}",
        }
        for entries, seconds, client, worker in results
    )
