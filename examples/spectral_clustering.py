"""Finds the communities of a graph, by spectral clustering (Ng, Jordan and Weiss, 2001).

The top eigenvectors of the normalised adjacency matrix give each node a point on a sphere, and
k-means groups the points. The workers read the edges, and the points never leave the devices.
With no file, it makes a graph with planted communities, and checks that it finds them.

    python examples/spectral_clustering.py --workers 2
    python examples/spectral_clustering.py edges.parquet -k 12 --out communities.csv
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.linalg import norm
from scipy.optimize import linear_sum_assignment

import gpuflow as gf


def write_planted_graph(path, nodes, k, inside=12, outside=2):
    """Each node links to some in its own community and some anywhere. Returns the communities."""
    random = np.random.default_rng(0)
    planted = random.integers(k, size=nodes)
    targets = random.integers(nodes, size=(nodes, inside + outside))
    for community in range(k):
        members = np.flatnonzero(planted == community)
        targets[members, :inside] = random.choice(members, (len(members), inside))
    sources = np.repeat(np.arange(nodes), inside + outside)
    pd.DataFrame({"source": sources, "target": targets.ravel()}).to_parquet(path)
    return planted


def embed(A, k):
    """The top k eigenvalues of D^-1/2 A D^-1/2, their vectors, and the largest residual."""
    scale = gf.diags(1 / np.sqrt(A.sum(axis=1)))
    normalised = scale @ A @ scale
    values, vectors = gf.linalg.eigsh(normalised, k, which="LA", tol=1e-8)
    return values, vectors, norm(normalised @ vectors - vectors * values, axis=0).max()


def unit(X, axis):
    return X / np.maximum(norm(X, axis=axis, keepdims=True), 1e-30)


def spread_centres(points, k):
    """As columns. Each is the point that is least like those before it."""

    def add(state):
        j, centres, likeness = state
        centre = points[likeness.argmin()]
        return j + 1, centres.at[:, j].set(centre), np.maximum(likeness, points @ centre)

    start = 0, np.zeros((points.shape[1], k)), gf.zeros(len(points)) - 1
    return gf.loop(add, start, steps=k)[1]


def k_means(points, k, steps=100):
    """The cluster of each row, by Lloyd's iteration on the unit sphere."""

    def nearest(centres):
        return (points @ centres).argmax(axis=1)

    def step(state):
        labels, _ = state
        members = (labels[:, None] == np.arange(k)).astype(float)
        new_labels = nearest(unit(points.T @ members, axis=0))
        return new_labels, (new_labels == labels).all()

    start = nearest(spread_centres(points, k)), False
    return gf.loop(step, start, steps=steps, until=lambda state: state[1])[0]


def find_communities(path, k):
    """The community of each node by its id, the eigenvalues, and their largest residual."""
    edges = gf.read_edges(path, directed=False)
    values, vectors, residual = embed(edges.matrix, k)
    labels, values, residual = gf.sync_out(k_means(unit(vectors, axis=1), k), values, residual)
    return pd.Series(labels, pd.Index(edges.nodes, name="id"), name="community"), values, residual


def agreement(found, planted):
    """The share of nodes in the right community, whatever the communities are called."""
    counts = pd.crosstab(found, planted).to_numpy()
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / len(planted)


def main(path=None, k=4, nodes=20_000, out=None):
    """Runs on the current engine, and returns whether the answer passed its checks."""
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, "planted.parquet")
        planted = None if path else write_planted_graph(made, nodes, k)
        found, values, residual = find_communities(path or made, k)
    if out:
        found.to_csv(out)
    print(f"{len(found):,} nodes, in communities of", *found.value_counts())
    print("eigenvalues", *(f"{value:.6f}" for value in values[::-1]))
    # Each connected part of a graph has the eigenvalue 1, and there is none above it.
    verified = residual <= 1e-7 and abs(values[-1] - 1) <= 1e-7
    if planted is not None:
        share = agreement(found.to_numpy(), planted)
        print(f"{share:.2%} of the nodes are in their planted community")
        verified = verified and share >= 0.99
    print(f"largest residual {residual:.1e}:", "verified" if verified else "WRONG")
    return verified


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("edges", nargs="?", help="Parquet, whose first two columns are the edges")
    parser.add_argument("-k", type=int, default=4, help="how many communities")
    parser.add_argument("--nodes", type=int, default=20_000, help="of the planted graph")
    parser.add_argument("--out", help="write each node's community to this CSV file")
    parser.add_argument("--workers", type=int, help="start a local cluster of so many workers")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu", "reference"])
    options = parser.parse_args()
    with gf.Engine(workers=options.workers, device=options.device):
        sys.exit(0 if main(options.edges, options.k, options.nodes, options.out) else 1)
