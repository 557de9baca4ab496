"""Brings values to an engine's present workers, from those that have them or by their lineages.

A value's token names the workers that hold it, by their ids. A matrix that came from outside has a
fingerprint, which is a sum over its entries. That must come out the same when the matrix is made
again.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from gpuflow_workers.contract.errors import Aborted, OutOfMemory, Unreachable, WorkerLost

from ..data import Backup, Held, OfStored, Stored
from ..lineage import Step, likeness
from .backend import ClusterBackend
from .backups import backed_up, on_the_devices, owners_of
from .lease import GangCancelled
from .worker_group import named

_MOST_NAMED = 5
_OF_THE_ATTEMPT = Aborted, GangCancelled, OutOfMemory, Unreachable
"""These errors say nothing of the value that was being made."""


class Restorer:
    def __init__(self, backend: ClusterBackend) -> None:
        self._backend = backend
        self._group = backend.group

    def missing(self, held: Held) -> list[str]:
        """The departed workers that had a part which no other has."""
        departed = self._group.departed
        if departed.isdisjoint(held.token.holders):
            return []
        return [who for owners in owners_of(held) if departed.issuperset(owners) for who in owners]

    def require(self, needs: Iterable[Any]) -> None:
        """Raises before any work if something has no copy left."""
        gone = {held: who for held in _held(needs) if (who := self._gone_for_good(held))}
        if gone:
            names = [*map(_name, [*gone][:_MOST_NAMED]), *["more"] * (len(gone) > _MOST_NAMED)]
            raise WorkerLost(
                f"{self._blame(who for each in gone.values() for who in each)}, and with that "
                f"{', '.join(names)}, of which no backup is left; call checkpoint() on an array "
                "that must outlive several workers at once"
            )

    def _gone_for_good(self, held: Held) -> list[str]:
        if not ((missing := self.missing(held)) and held.lineage):
            return missing
        parents = (parent for step in self._steps_to([held])[0] for parent in step.parents)
        return [
            who for parent in parents if isinstance(parent, Held) for who in self.missing(parent)
        ]

    def renew(self, backups: Iterable[Backup]) -> None:
        """Makes backups anew if a loss has left some of their parts with only one copy."""
        for backup in backups:
            if self._group.departed.isdisjoint(backup.token.holders) or self.missing(backup):
                continue
            try:
                if renewed := backed_up(self._backend, backup):
                    backup.become(renewed)
            except _OF_THE_ATTEMPT:
                raise
            except WorkerLost:  # it has given way, as is said when it is needed
                pass

    def restore(self, needs: Iterable[Any]) -> None:
        holders = self._backend.holders
        stale = [x for x in _held(needs) if x.token.holders != holders and type(x) is not Backup]
        lost = list(filter(self.missing, stale))
        for held in stale:
            if held not in lost:
                held.become(on_the_devices(self._backend, held))
        if lost:
            self.require(lost)
            blame = self._blame(who for held in lost for who in self.missing(held))
            try:
                self._make_again(lost)
            except _OF_THE_ATTEMPT:
                raise
            except Exception as error:
                first = _name(next(filter(self.missing, lost), lost[0]))
                raise WorkerLost(f"{blame}, and {first} cannot be made again: {error}") from error

    def _steps_to(self, lost: list[Held]) -> tuple[list[Step], dict[Step, Held]]:
        """The steps to take, each after its ancestors; and the surviving values of other steps."""
        order: dict[Step, None] = {}
        at_hand: dict[Step, Held] = {}
        pending = [(held.lineage, False) for held in lost if held.lineage]
        while pending:  # a chain may be too long for recursion
            step, is_ready = pending.pop()
            if is_ready:
                order[step] = None
            elif step not in order and step not in at_hand:
                if (held := step.living()) and not self.missing(held):
                    at_hand[step] = held
                else:
                    pending += [(step, True), *((each, False) for each in step.ancestors)]
        return list(order), at_hand

    def _make_again(self, lost: list[Held]) -> None:
        """Makes lost values from their lineages, keeping an ancestor only until its last use."""
        steps, values = self._steps_to(lost)
        uses = Counter(each for step in steps for each in step.ancestors)
        self.restore(values.values())
        for step in steps:
            made = step.recipe(*(values[p] if isinstance(p, Step) else p for p in step.parents))
            if likeness(made) != step.likeness:
                raise ValueError("its file, function or Dask collection now gives other entries")
            values[step] = self._handed_over(made, step)
            for ancestor in step.ancestors:
                uses[ancestor] -= 1
                if not uses[ancestor] and not any(held.lineage is ancestor for held in lost):
                    del values[ancestor]
        for held in lost:
            assert held.lineage
            held.become(values[held.lineage])

    def _handed_over(self, made: Held, step: Step) -> Held:
        """Gives a remade value to the user's own handle on that step, if there still is one."""
        if held := step.living():
            held.become(made)
        return held or made

    def _blame(self, workers: Iterable[str]) -> str:
        return f"{named(sorted({self._group.addresses[who] for who in workers}))} lost"


def _held(needs: Iterable[Any]) -> list[Held]:
    values = (given.stored if isinstance(given, OfStored) else given for given in needs)
    return list(dict.fromkeys(value for value in values if isinstance(value, Held)))


def _name(held: Held) -> str:
    kind = "matrix" if isinstance(held, Stored) else "array"
    return f"the {kind} {held.dtype}{list(held.shape)} of {held.origin}"
