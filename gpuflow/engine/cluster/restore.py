"""Brings values to an engine's present workers, from those that have them or from sources."""

import weakref
from collections.abc import Iterable
from typing import Any

from gpuflow_workers.contract.errors import Aborted, OutOfMemory, Unreachable, WorkerLost
from gpuflow_workers.contract.ir import Layout, Var
from gpuflow_workers.contract.splits import Split
from gpuflow_workers.jobs import moves

from ..data import Held, OfStored, Resident, Stored
from ..lineage import Lineage, Step, has_source, likeness
from .backend import ClusterBackend
from .lease import GangCancelled
from .worker_group import named

_MOST_NAMED = 5


class Restorer:
    """For one attempt. It holds the ancestors that it has made, so that each is made once."""

    def __init__(self, backend: ClusterBackend) -> None:
        self._backend = backend
        self._group = backend.group
        self._ancestors: list[Held] = []

    def require(self, needs: Iterable[Any]) -> None:
        """Raises before any work if something has no copy left."""
        lost = [held for held in _held(needs) if self._missing(held) and not has_source(held)]
        if lost:
            names = [*map(_name, lost[:_MOST_NAMED]), *["more"] * (len(lost) > _MOST_NAMED)]
            raise WorkerLost(
                f"{self._blame(lost)}, and with that {', '.join(names)}; call checkpoint() on "
                "a computed array that must outlive a worker, or that a matrix is made of"
            )

    def restore(self, needs: Iterable[Any]) -> None:
        for held in _held(needs):
            if held.token.holders == self._backend.holders:
                continue
            if not self._missing(held):
                held.become(self._moved(held))
                continue
            self.require([held])
            assert held.lineage
            try:
                held.become(self._remade(held.lineage.step))
            except (Aborted, GangCancelled, OutOfMemory, Unreachable):
                raise
            except Exception as error:
                raise WorkerLost(
                    f"{self._blame([held])}, and {_name(held)} cannot be made again: {error}"
                ) from error

    def _missing(self, held: Held) -> list[str]:
        """The departed workers whose parts no other has."""
        holders, departed = held.token.holders, self._group.departed
        split = held.rows if isinstance(held, Stored) else getattr(held, "split", None)
        if split:
            return [
                who for who, n in zip(holders, split.sizes, strict=True) if n and who in departed
            ]
        return list(holders) if departed.issuperset(holders) else []

    def _blame(self, lost: list[Held]) -> str:
        addresses = {self._group.addresses[who] for held in lost for who in self._missing(held)}
        return f"{named(sorted(addresses))} lost"

    def _moved(self, held: Held) -> Held:
        backend, before = self._backend, held.token.holders
        was = [before.index(who) if who in before else None for who in backend.holders]
        if isinstance(held, Stored):
            (rows, columns), job = held.shape, moves.move_rows
            even = Split.even(rows, backend.ranks)
            return backend.store(job, even, held.key, columns, held.dtype, each=was)
        assert isinstance(held, Resident) and held.layout
        split = held.split and Split.even(held.split.total, backend.ranks)
        moved = backend.resident(held.shape, held.dtype, Layout(held.layout.axis, split))
        if split:
            var = Var(0, held.shape, held.dtype, held.layout)
            backend.ask(moves.move_array, moved.key, held.key, var, each=was)
        else:
            sender = next(rank for rank, old in enumerate(was) if old is not None)
            backend.ask(moves.copy_array, moved.key, held.key, sender)
        return moved

    def _remade(self, step: Step) -> Held:
        parents = [self._living(p) if isinstance(p, Step) else p for p in step.resolved()]
        made = step.recipe(*parents)
        if likeness(made) != step.likeness:
            raise ValueError("its file, function or Dask collection now gives other entries")
        return made

    def _living(self, step: Step) -> Held:
        if held := step.living():
            self.restore([held])
            return held
        self._ancestors.append(held := self._remade(step))
        held.lineage, step.living = Lineage(step), weakref.ref(held)
        return held


def _held(needs: Iterable[Any]) -> list[Held]:
    values = (given.stored if isinstance(given, OfStored) else given for given in needs)
    return list(dict.fromkeys(value for value in values if isinstance(value, Held)))


def _name(held: Held) -> str:
    kind = "matrix" if isinstance(held, Stored) else "array"
    return f"the {kind} {held.dtype}{list(held.shape)} of {held.origin}"
