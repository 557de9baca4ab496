"""Chooses a matrix's splits, and brings each rank its rows with their columns as positions.

Every rank of the gang must call each function.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..contract.splits import Relabelled, Split
from ..primitives.collectives import distinct, look_up, permute
from ..primitives.routes import Route
from ..transports.gang import Gang
from .algebra import at_home
from .balance import balanced, is_balanced, row_costs
from .block import Block, assembled
from .relabel import Order, candidates

_NOT_WORTH_MOVING = 0.03
_WORTH_SHARING = 0.1
"""The imbalance that is borne so that vectors can pass between two matrices as they lie."""
_FEWEST_RELABELLED = 1024
_WORTH_TRYING = 0.1
"""The share of entries in other ranks' columns."""
_WORTH_RELABELLING = 0.8
"""The new halos against the old, as their mean and their largest together."""

Routes = Callable[[Split], Route]


class Placed(NamedTuple):
    block: csr_array
    rows: Split
    columns: Split
    route: Route | None = None
    """That of a new relabelling."""


def place(block: Block, rows: Split, columns: Split, routes: Routes, gang: Gang) -> Placed:
    rows.require_within_limit()
    own = at_home(block, rows.natural, gang)
    if rows.order:
        own = permute(own, routes(rows).positions, rows, gang)
    if columns.order:
        positions = look_up(routes(columns).positions, columns, own.indices, gang)
        own = assembled(own.data.copy(), positions, own.indptr, columns.total)
        own.sort_indices()
    return Placed(own, rows, columns)


def suits(placed: Placed, gang: Gang) -> bool:
    """Whether splits that were chosen for another matrix serve this one."""
    return placed.rows != placed.columns or is_balanced(
        row_costs(placed.block), _WORTH_SHARING, gang
    )


def choose(block: Block, method: str, key: str, routes: Routes, gang: Gang) -> Placed:
    """By cost, and then in whichever order has much the smallest halo. `key` names that order."""
    rows, square = block.home, block.home.total == block.columns
    if gang.size > 1 and not is_balanced(costs := row_costs(block.rows()), _NOT_WORTH_MOVING, gang):
        rows = balanced(costs, gang)
    best = place(
        block, rows, rows if square else Split.even(block.columns, gang.size), routes, gang
    )
    if not square or gang.size == 1 or method == "none" or not rows.total:
        return best

    entries, remote, halo = _cut_sizes(best, gang)
    if method == "auto" and (rows.total < _FEWEST_RELABELLED or remote <= _WORTH_TRYING * entries):
        return best
    to_beat = _WORTH_RELABELLING * halo if method == "auto" else np.inf
    for order in candidates(block.rows(), block.home, method, gang):
        placed = _relabelled(block, order, key, gang)
        if (halo := _cut_sizes(placed, gang)[2]) < to_beat:
            best, to_beat = placed, halo
    return best


def _relabelled(block: Block, order: Order, key: str, gang: Gang) -> Placed:
    split, ids = Split(order.sizes, Relabelled(key, order.method)), block.home.positions(gang.rank)
    route = Route(
        split,
        permute(ids, order.positions, split, gang),
        permute(order.positions, ids, split.natural, gang),
    )
    return place(block, split, split, lambda _: route, gang)._replace(route=route)


def _cut_sizes(placed: Placed, gang: Gang) -> tuple[int, int, float]:
    """Over all ranks: the entries, those in other ranks' columns, and the halos' weight."""
    own, columns = placed.columns.rows(gang.rank), placed.block.indices
    remote = columns[(columns < own.start) | (columns >= own.stop)]
    halo, _ = distinct(remote, placed.columns.total)
    entries, remotes, halos = np.transpose(gang.all_gather([len(columns), len(remote), len(halo)]))
    return entries.sum(), remotes.sum(), halos.mean() + halos.max()
