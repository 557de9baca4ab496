"""Makes backups on the workers, and values from them or from the workers that have their rows.

A backup holds a rank's own part as well as another rank's. So the value itself can be freed while
its descendants still need the backup.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from gpuflow_workers.contract.errors import WorkerLost
from gpuflow_workers.contract.ir import Layout, Var
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs import moves

from ..data import Backup, Held, Resident, Stored
from ..lineage import nbytes_of
from .backend import ClusterBackend


def keepers_for(hosts: Sequence[Hashable]) -> tuple[int, ...]:
    """For each rank, the one that keeps its backups: on another host, if there is one."""
    by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    largest, *others = sorted(by_host.values(), key=len, reverse=True)
    rest = [rank for ranks in others for rank in ranks]
    if rest and len(largest) > len(rest):
        keepers = {rank: rest[at % len(rest)] for at, rank in enumerate(largest)}
        keepers |= dict(zip(rest, largest, strict=False))
    else:
        ring, step = largest + rest, len(largest) if rest else 1
        keepers = {rank: ring[(at + step) % len(ring)] for at, rank in enumerate(ring)}
    return tuple(keepers[rank] for rank in range(len(hosts)))


def present_keepers(backend: ClusterBackend) -> tuple[int, ...]:
    return keepers_for([member.abilities.host for member in backend.group.members.values()])


def layout_of(held: Held) -> Layout:
    layout = Layout(0, held.rows) if isinstance(held, Stored) else getattr(held, "layout", None)
    assert layout
    return layout


def owners_of(held: Held) -> list[tuple[str, ...]]:
    """For each rank's part, the workers that have it. An empty part needs none."""
    holders, split = held.token.holders, layout_of(held).split
    if not split:
        return [holders]
    keepers = held.keepers if isinstance(held, Backup) else range(len(holders))
    each = zip(holders, keepers, split.sizes, strict=True)
    return [(own, holders[keeper]) if size else () for own, keeper, size in each]


def _origin(backend: ClusterBackend, held: Held) -> moves.Origin:
    ranks = {who: rank for rank, who in enumerate(backend.holders)}
    owners = owners_of(held)
    if any(own and ranks.keys().isdisjoint(own) for own in owners):
        raise WorkerLost("every worker that had some rows of this value is gone")
    providers = (next((ranks[who] for who in own if who in ranks), None) for own in owners)
    var, name = Var(0, held.shape, held.dtype, layout_of(held)), getattr(held, "name", None)
    return moves.Origin(held.key, var, _is_matrix(held), name, tuple(providers))


def _is_matrix(held: Held) -> bool:
    return isinstance(held, Stored) or (isinstance(held, Backup) and held.is_matrix)


def _even(backend: ClusterBackend, layout: Layout) -> Layout:
    return layout._replace(split=layout.split and Split.even(layout.split.total, backend.ranks))


def backed_up(backend: ClusterBackend, held: Held) -> Backup | None:
    """On the present workers, if they have room. A value that is not a backup must be on them."""
    token, keepers, layout = backend.token(), present_keepers(backend), layout_of(held)
    if not all(backend.ask(moves.back_up, token.key, _origin(backend, held), keepers)):
        return None
    layout = _even(backend, layout) if isinstance(held, Backup) else layout
    return Backup(token, held.shape, held.dtype, layout, _is_matrix(held), keepers, nbytes_of(held))


def fetched(backend: ClusterBackend, held: Held) -> Any:
    """A value that one rank has whole."""
    return backend.ask(moves.back_up_on_client, _origin(backend, held))[0]


def on_the_devices(backend: ClusterBackend, held: Held) -> Resident | Stored:
    """The value, evenly split over the present workers, some of which have each of its parts."""
    origin = _origin(backend, held)
    if origin.is_matrix:
        return backend.store(moves.move_rows, origin)
    moved = backend.resident(held.shape, held.dtype, _even(backend, layout_of(held)))
    if moved.split:
        backend.ask(moves.move_array, moved.key, origin)
    else:
        backend.ask(moves.copy_array, moved.key, held.key, origin.providers[0])
    return moved
