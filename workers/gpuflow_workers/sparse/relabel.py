"""Other orders for a square matrix's rows, which may need smaller halos than the user's."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from ..contract.errors import Error
from ..contract.splits import Split
from ..primitives.arranging import Arranger
from ..primitives.communicator import Communicator
from ..transports.gang import Gang
from .balance import balanced, row_costs
from .patterns import LocalRows

MOST_GATHERED = 1 << 27
"""The most entries for Cuthill-McKee and METIS, which need the whole pattern on one rank."""
_HUB = 10
"""A hub has this many times the mean number of entries."""


class Order(NamedTuple):
    method: str
    positions: np.ndarray
    """The new positions of the rank's stored rows."""
    sizes: tuple[int, ...]


def candidates(comm: Communicator, rows: LocalRows, stored: Split, method: str) -> Iterator[Order]:
    """The orders to try. "auto" sorts a graph with hubs by degree, and a mesh by locality."""
    gang, lengths = comm.gang, np.diff(rows.indptr)
    entries = sum(gang.all_gather(len(rows.indices)))
    in_hubs = sum(gang.all_gather(int(lengths[lengths > _HUB * entries / stored.total].sum())))
    if method == "degree" or (method == "auto" and 4 * in_hubs > entries):
        # Dealt in turn, every rank gets its share of the hubs, and of the halo that they need.
        turn, owner = np.divmod(_by_degree(lengths, gang), gang.size)
        dealt = Split.cyclic(stored.total, gang.size, 1)
        yield Order("degree", np.take(dealt.bounds, owner) + turn, dealt.sizes)
    elif method != "auto" or entries <= MOST_GATHERED:
        yield from _by_neighbourhood(comm, rows, stored, method)


def _by_degree(lengths: np.ndarray, gang: Gang) -> np.ndarray:
    """Each row's position when the longest come first. Ranks share only their counts."""
    own, which, counts = np.unique(-lengths, return_inverse=True, return_counts=True)
    before = np.zeros(len(own), np.int64)
    for rank, (theirs, their_counts) in enumerate(gang.all_gather((own, counts))):
        if rank != gang.rank:
            ahead = np.searchsorted(theirs, own, side="right" if rank < gang.rank else "left")
            before += np.concatenate([[0], np.cumsum(their_counts)])[ahead]
    return before[which] + _inverse(np.argsort(which, kind="stable"))


def _by_neighbourhood(
    comm: Communicator, rows: LocalRows, stored: Split, method: str
) -> Iterator[Order]:
    gang, shape = comm.gang, (stored.sizes[comm.rank], stored.total)
    pattern = csr_array((np.ones(len(rows.indices), bool), rows.indices, rows.indptr), shape)
    blocks = gang.gather(pattern)
    orders = _whole_orders(vstack(blocks, "csr"), method, gang.size) if blocks else []
    del blocks
    shares = [[o._replace(positions=o.positions[run]) for o in orders] for run in stored.runs()]
    for order in gang.scatter(shares):
        costs = comm.permute(row_costs(rows.indptr), order.positions, stored)
        yield order._replace(sizes=order.sizes or balanced(costs, gang).sizes)


def _whole_orders(pattern: csr_array, method: str, ranks: int) -> list[Order]:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    costs, graph = row_costs(pattern.indptr), _graph_without_hubs(pattern)
    by_rcm = reverse_cuthill_mckee(graph, symmetric_mode=True).astype(np.int64)
    orders = [] if method == "metis" else [Order("rcm", _inverse(by_rcm), ())]
    if method == "metis" or (method == "auto" and find_spec("pymetis")):
        orders.append(_by_metis(graph, costs, by_rcm, ranks))
    return orders


def _graph_without_hubs(pattern: csr_array) -> csr_array:
    """The symmetric graph without hubs, which hide locality and slow SciPy's ordering."""
    edges = (pattern + pattern.T).tocoo()
    degrees = np.bincount(edges.row, minlength=edges.shape[0])
    is_hub = degrees > _HUB * max(degrees.mean(), _HUB)
    kept = (edges.row != edges.col) & ~is_hub[edges.row] & ~is_hub[edges.col]
    return csr_array((edges.data[kept], (edges.row[kept], edges.col[kept])), shape=edges.shape)


def _by_metis(graph: csr_array, costs: np.ndarray, by_rcm: np.ndarray, ranks: int) -> Order:
    """The order of METIS's parts, each with its inner rows first and in their local order."""
    try:
        import pymetis
    except ImportError as error:
        raise Error("METIS is not on the first worker: install gpuflow's metis extra") from error

    adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
    part = np.asarray(pymetis.part_graph(ranks, adjacency, vweights=costs).vertex_part)
    edges = graph.tocoo()
    on_boundary = np.zeros(len(part), bool)
    on_boundary[edges.row[part[edges.row] != part[edges.col]]] = True
    order = by_rcm[np.argsort((2 * part + on_boundary)[by_rcm], kind="stable")]
    return Order("metis", _inverse(order), tuple(np.bincount(part, minlength=ranks).tolist()))


def _inverse(permutation: np.ndarray) -> np.ndarray:
    return Arranger(None, 0).inverse(permutation)
