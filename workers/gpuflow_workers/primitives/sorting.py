"""Sorts a vector that is split over the ranks, by sampling it for the places at which to cut."""

from typing import Any

import numpy as np

from ..contract.splits import Split
from .communicator import Communicator

_SAMPLES = 32
"""The number of samples for each rank."""


def sorted_together(comm: Communicator, own: Any, split: Split) -> tuple[Any, Any]:
    """The rank's part of the values in order, and of the stable order, both in the same split."""
    order = comm.rising(own)
    values, ids = own[order], order + split.bounds[comm.rank]
    (values, ids), _ = comm.all_to_all([values, ids], _shares(comm, values, ids, split.total))
    order, held = comm.rising(values), comm.split_of(len(values))
    return comm.moved(values[order], held, split), comm.moved(ids[order], held, split)


def _shares(comm: Communicator, values: Any, ids: Any, total: int) -> Split:
    """How many sorted values go to each rank. Ids break ties, so no rank gets all equal ones."""
    step = max(1, total // (_SAMPLES * comm.size))
    samples = comm.gang.all_gather([comm.on_host(x[::step].copy()) for x in (values, ids)])
    of_values, of_ids = map(np.concatenate, zip(*samples, strict=True))
    order, cuts = np.argsort(of_values, kind="stable"), [0]
    for rank in range(1, comm.size):
        at = order[rank * len(order) // comm.size :][:1]
        value = comm.fetched(of_values[at])
        low, high = (int(comm.xp.searchsorted(values, value, s).sum()) for s in ("left", "right"))
        cuts.append(low + int((ids[low:high] < int(of_ids[at].sum())).sum()))
    return Split.between([*cuts, len(values)])
