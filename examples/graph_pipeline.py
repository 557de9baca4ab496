"""From a Parquet folder of edges with string ids to a Parquet folder of figures for each node.

It keeps the largest component, with each node's triangles and its PageRank from one seed. The edges
are made up so that the answers are known: a ring with chords, and some pairs apart from it. Neither
they nor the ids pass through this process.

    python examples/graph_pipeline.py --edges 50_000_000 --workers 4
"""

import argparse
import sys
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd

import gpuflow as gf

CHORDS = np.array([1, 2, 3, 5, 8, 37, 150, 611, 2503, 9001])
ALPHA, NODES_A_FILE = 0.85, 100_000


def names(nodes):
    """They are in no order, as real ids are."""
    return "user-" + pd.Series(np.asarray(nodes) * 2654435761 % 2**32).astype("string[pyarrow]")


def edges_from(first, ring):
    nodes = np.arange(first, min(first + NODES_A_FILE, ring))
    apart = ring + nodes[nodes % 100 == 0]
    sources = np.append(np.repeat(nodes, len(CHORDS)), apart)
    targets = np.append((nodes[:, None] + CHORDS) % ring, apart + 1)
    return pd.DataFrame({"follower": names(sources), "followed": names(targets)})


def analyse(frame, seed):
    edges = gf.read_edges(frame, directed=False)
    A = edges.matrix
    _, labels = gf.csgraph.connected_components(A)
    is_largest = labels == np.bincount(labels).argmax()
    rank = gf.pagerank(A, alpha=ALPHA, personalization={edges.rows(seed): 1})
    triangles = ((A @ A).multiply(A).sum(axis=1) / 2).astype(int)
    nodes = edges.to_frame(is_largest=is_largest, rank=rank, triangles=triangles)
    return nodes[nodes["is_largest"]].drop(columns="is_largest")


def is_right(nodes, ring):
    """Each node has the same triangles, and the ranks near the seed meet their equation."""
    steps = np.append(CHORDS, -CHORDS) % ring
    triangles = np.isin((steps[:, None] - steps) % ring, steps).sum() // 2
    near = names(((np.arange(3)[:, None] + [0, *steps]) % ring).ravel())
    ranks = nodes[nodes["id"].isin(near)].compute().set_index("id")["rank"][near].to_numpy()
    own, others = np.hsplit(ranks.reshape(3, -1), [1])
    error = abs(own[:, 0] - ALPHA * others.mean(axis=1) - [1 - ALPHA, 0, 0]).max()
    count, total = len(nodes), nodes["rank"].sum().compute()
    print(f"{count:,} nodes in the largest component, with ranks off their equation by {error:.0e}")
    has_triangles = (nodes["triangles"] == triangles).all().compute()
    return bool(count == ring and has_triangles and error < 1e-9 and abs(total - 1) < 1e-9)


def main(edges=1_000_000):
    """Runs on the current engine, and returns whether the result is right."""
    ring = max(edges // len(CHORDS), 2 * CHORDS.max() + 1)
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "edges"), Path(folder, "nodes")
        firsts, like = range(0, ring, NODES_A_FILE), edges_from(ring - 1, ring)
        dd.from_map(edges_from, firsts, ring=ring, meta=like).to_parquet(given)
        analyse(dd.read_parquet(given), seed=names([0])[0]).to_parquet(result)
        verified = is_right(dd.read_parquet(result), ring)
    print("verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=int, default=1_000_000)
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.edges) else 1)
