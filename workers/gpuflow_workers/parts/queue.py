"""The ordered queue: many units, each of which needs an unknown number of steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..codegen.ctext.dialects import UNEVEN_THREADS
from ..contract.errors import InputError
from ..devices.base import Device, Event, Recording
from ..devices.local import local_device
from ..devices.replay import Reports
from ..devices.stop_word import OnAbort, StopWord
from ..language.arguments import (
    ArgumentForm,
    argument_names,
    as_argument,
    is_array,
    supported_dtype,
)
from ..language.faults import FAULT_WORDS, raise_fault
from ..language.proofs import ArgumentFacts, prove
from ..language.rounds import Signature, Tally, round_kernels
from ..language.typed import Path
from ..language.types import ArrayOf
from ..language.units import MAX_STEPS, Recipe, count_units, never_ends, seed_word
from ..support.arrays import is_cupy
from ..support.lru import LRUCache
from ..support.seeds import PROCESS
from .transfers import Transfers

_ROUNDS_IN_A_RUN = 8
"""An even number, so that a run leaves the two buffers as it found them."""
_KEPT_GRAPHS = 8
_SLOTS_A_THREAD = 4
_CPU_SLOTS = 4096
_BUFFER_BYTES = 1 << 28
_COUNTERS_BYTES = 32
# These count a step's operations. A round should outweigh moving a slot, yet end soon for Ctrl-C.
_LEAST_WORK, _WORK_A_BYTE, _MOST_WORK = 1024, 4, 1 << 15


class QueueStats(NamedTuple):
    """What one `consume` took."""

    rounds: int = 0
    runs: int = 0
    """Calls of the step."""
    moves: int = 0
    """The unfinished units of all rounds, added up."""
    utilisation: float = 0.0
    """`runs`, divided by what it would be if every slot worked as long as each round's busiest."""


class Share(NamedTuple):
    """What a worker's queue needs to know of the larger run that its units belong to."""

    seed: int
    ids: Any
    """The ids of its units, on the device."""
    wait: Callable[[Event], None]
    note: Callable[[int, int, int], None]
    """Takes the numbers of resident units, of finished units, and of all units."""
    on_abort: OnAbort | None = None


class OrderedQueue:
    """Runs a step on many units until each has finished, on one device and with no engine.

    A unit is one row of a dict of arrays. `step` is a `gf.kernel` that changes its unit, and
    returns true to be run again. The queue works in rounds, each of which fills its free slots with
    the next units. Results depend on no option but `seed`.

    - `scratch={name: (length, dtype)}` gives each unit working vectors, which start as zero and
      exist only while it has a slot. Up to 256 bytes of them stay in a thread's own memory during a
      round.
    - `capacity` is the number of slots, and is not rounded. The default is four for each thread of
      a GPU, or 4,096 on the CPU, within 256 MiB for each of the queue's two buffers.
    - `steps_per_round` is the most steps that a unit takes in a round. By default it starts from an
      estimate of the step's cost, doubles while few units end, and halves while many do.
    - A unit that needs more than `max_steps` steps raises a `gf.Error` that names it.
    - `seed` is for `unit.random()`. With a seed, every `consume` draws the same numbers. With none,
      each draws new ones, which are the same at every run of the script.
    - `device` is "cuda", "cpu" or "auto".

    `stats` describes the latest `consume`. It has the number of `rounds`, the `runs` of the step,
    and the `moves`, which are the unfinished units of all rounds added up. Its `utilisation` is the
    share of the slots' time that was used, taking a round to last as long as its busiest slot.

    >>> @gf.kernel
    ... def make_odd(unit):
    ...     if unit.v % 2:
    ...         return False
    ...     unit.v //= 2
    ...     return True
    >>> gf.OrderedQueue(make_odd, capacity=2).consume({"v": np.array([12, 5, 8])})
    {'v': array([3, 5, 1])}
    """

    def __init__(
        self,
        step: Any,
        *,
        scratch: Mapping[str, tuple[int, Any]] | None = None,
        capacity: int | None = None,
        steps_per_round: int | None = None,
        max_steps: int = MAX_STEPS,
        seed: int | None = None,
        device: str | Device = "auto",
    ) -> None:
        self._step = step
        self._options = scratch, capacity, steps_per_round, max_steps
        self._recipe = Recipe.checked(step, *self._options)
        self._is_seeded = seed is not None
        self._seed = PROCESS.next_seed() if seed is None else seed_word(seed)
        self._device = local_device(device)
        self._transfers = Transfers(self._device)
        self._graphs: LRUCache[Recording] = LRUCache(_KEPT_GRAPHS)
        self._stop_word = cache(partial(StopWord, self._device))
        self.stats = QueueStats()
        """The rounds, runs, moves and utilisation of the latest `consume`."""

    def consume(
        self, units: Mapping[str, Any], *args: Any, share: Share | None = None
    ) -> dict[str, Any]:
        """Runs all the units to their end, and returns them in input order as a dict of new arrays.

        Each array is NumPy or CuPy as it was given. `args` are arrays and numbers that follow the
        unit in each call of the step, and are shared and read-only.

        `share` is for an engine's workers. It says which part of a run this queue has, and makes
        the queue work in place on the device's arrays.
        """
        with self._rounds(units, args, share) as rounds:
            if not self._is_seeded:
                self._seed = PROCESS.next_seed()
            self.stats = rounds.run(self._graphs)
            return {name: self._result(units[name], own) for name, own in rounds.fields.items()}

    def residents(self, units: Mapping[str, Any], *args: Any) -> list[list[int]]:
        """The ids in the slots, for each round that the next `consume` would take."""
        with self._rounds(units, args) as rounds:
            return list(rounds.one_by_one())

    @contextmanager
    def _rounds(
        self, units: Mapping[str, Any], args: Sequence[Any], share: Share | None = None
    ) -> Iterator["_Rounds"]:
        if share:  # a worker holds the device already, and its step cannot change
            yield _Rounds(self._device, self._recipe, units, args, share, self._stop_word)
            return
        count_units(units)
        recipe = Recipe.checked(self._step, *self._options)
        with self._device.borrowed():
            fields = {name: self._on_device(name, x, True) for name, x in units.items()}
            named = zip(argument_names(recipe.step, len(args)), args, strict=True)
            shared = [self._on_device(name, x, False) if is_array(x) else x for name, x in named]
            alone = Share(self._seed, None, lambda event: event.synchronize(), lambda *_: None)
            yield _Rounds(self._device, recipe, fields, shared, alone, self._stop_word)

    def _on_device(self, name: str, given: Any, own: bool) -> Any:
        device = self._device
        given = given if is_cupy(given) else np.asanyarray(given)
        supported_dtype(name, given.dtype)
        if np.ma.isMaskedArray(given):
            raise InputError(f"{name} is a masked array; fill it first")
        if not device.can_read(given):
            raise InputError(f"{name} is on GPU {given.device.id}, and this queue is not")
        if isinstance(given, device.xp.ndarray):
            return given.copy("K") if own else given
        return self._transfers.to_device(given)

    def _result(self, given: Any, own: Any) -> Any:
        return own if self._device.is_host or is_cupy(given) else self._transfers.to_host(own)


def capacity_for(recipe: Recipe, units: int, device: Device) -> int:
    """The number of slots. The default keeps the device busy while a round's slowest block ends."""
    wanted = _CPU_SLOTS if device.is_host else _SLOTS_A_THREAD * device.threads
    fitting = max(1, _BUFFER_BYTES // _slot_bytes(recipe))
    return min(units, recipe.capacity or min(wanted, fitting))


def working_bytes(recipe: Recipe, units: int, device: Device) -> int:
    return 2 * capacity_for(recipe, units, device) * _slot_bytes(recipe)


def _slot_bytes(recipe: Recipe) -> int:
    return _COUNTERS_BYTES + sum(vector.nbytes for vector in recipe.scratch)


def _shapes(recipe: Recipe, fields: Mapping[str, Any], shared: Sequence[Any]) -> ArgumentFacts:
    shapes: dict[Path, tuple[int, ...]] = {(0, name): x.shape[1:] for name, x in fields.items()}
    shapes |= {(0, vector.name): (vector.length,) for vector in recipe.scratch}
    shapes |= {(position,): x.shape for position, x in enumerate(shared, 1) if is_array(x)}
    return ArgumentFacts(shapes=tuple(shapes.items()))


class _Rounds:
    """One pass of units through a queue, in place on the device's arrays."""

    def __init__(
        self,
        device: Device,
        recipe: Recipe,
        fields: Mapping[str, Any],
        shared: Sequence[Any],
        share: Share,
        stop_word: Callable[[], StopWord],
    ) -> None:
        self.fields = fields
        self._device, self._recipe, self._shared, self._share = device, recipe, shared, share
        seed, ids = share.seed, share.ids
        self._units = count_units(fields)
        capacity = capacity_for(recipe, self._units, device)
        arguments = [as_argument(name, array) for name, array in fields.items()]
        arguments += map(as_argument, argument_names(recipe.step, len(shared)), shared)
        forms: list[ArgumentForm] = [form for form, _ in arguments]
        arrays = {name: ArrayOf(array.dtype, array.ndim) for name, array in fields.items()}
        typed = recipe.typed(arrays, tuple(form.type for form in forms[len(fields) :]))
        proof = prove(typed, _shapes(recipe, fields, shared))
        self._stop_word = stop_word() if proof.polls else None
        self._signature = signature = Signature(
            replace(recipe, capacity=None, steps_per_round=None, max_steps=0),
            tuple(zip(fields, forms, strict=False)),
            tuple(forms[len(fields) :]),
            typed,
            proof.checks,
            proof.polls,
            not device.is_host,
        )
        run, *scans = round_kernels(signature)
        blocks = device.blocks_for(capacity)
        self._routines = [
            replace(run, blocks=max(1, -(-capacity // UNEVEN_THREADS))),
            *(replace(routine, blocks=blocks) for routine in scans),
        ]
        device.load(routine.code for routine in self._routines)

        least, most = self._steps_a_round()
        tally = np.zeros(Tally.FAULT + FAULT_WORDS, np.int64)
        tally[[Tally.STEPS, Tally.STUCK, Tally.SEED]] = least, -1, seed
        self._tally = device.to_device(tally)
        outcomes, self._origins = (device.empty(capacity, np.int32) for _ in range(2))
        self._board = [self._tally, outcomes, self._origins, device.empty(3 * blocks, np.int64)]
        self._buffers = [
            [device.empty(capacity * part.length, part.dtype) for part in signature.slot]
            for _ in range(2)
        ]
        board = [*map(device.address, self._board), 0 if ids is None else device.address(ids)]
        settings = [self._units, capacity, recipe.max_steps, least, most, device.threads]
        front, back = (list(map(device.address, buffer)) for buffer in self._buffers)
        rest = [self._stop_word.address] if self._stop_word else []
        rest += [word for _, words in arguments for word in words]
        self._words = [
            [*board, *settings, *a, *b, *rest] for a, b in ((front, back), (back, front))
        ]

    def _steps_a_round(self) -> tuple[int, int]:
        """The fewest and the most steps in a round. Short rounds gain nothing on a CPU."""
        recipe, signature = self._recipe, self._signature
        if recipe.steps_per_round:
            return recipe.steps_per_round, recipe.steps_per_round
        cost = max(1, signature.summary.cost)
        least = -(-(_LEAST_WORK + _WORK_A_BYTE * _slot_bytes(recipe)) // cost)
        most = max(_MOST_WORK // cost, 8 * least)
        return most if self._device.is_host else least, most

    def _stoppable(self) -> AbstractContextManager[None]:
        return self._stop_word.armed(self._share.on_abort) if self._stop_word else nullcontext()

    def _launch(self, number: int) -> None:
        for routine in self._routines:
            arguments = routine.resolved(self._words[number % 2])
            self._device.launch(routine, [0, 0, *arguments], self._device.stream)

    def run(self, graphs: LRUCache[Recording]) -> QueueStats:
        device = self._device
        if not self._units:
            return QueueStats()

        def one_run() -> None:
            for number in range(_ROUNDS_IN_A_RUN):
                self._launch(number)

        graph = graphs.get((self._signature, *self._words[0]), lambda: device.record(one_run))
        reports = Reports(device, device.address(self._tally), len(self._tally))
        tallies = reports.after_each(lambda: graph.launch(device.stream), self._share.wait)
        try:
            with self._stoppable():
                while not self._has_ended(tally := next(tallies)):
                    finished = tally[Tally.NEXT] - tally[Tally.SURVIVORS]
                    self._share.note(int(tally[Tally.RANKED]), int(finished), self._units)
        finally:
            device.stream.synchronize()
        rounds, runs, moves, offered = tally[Tally.ROUNDS : Tally.OFFERED + 1].tolist()
        return QueueStats(rounds, runs, moves, runs / offered)

    def _has_ended(self, tally: np.ndarray) -> bool:
        raise_fault(tally[Tally.FAULT :], [self._signature.typed])
        if (stuck := int(tally[Tally.STUCK])) >= 0:
            unit = stuck if self._share.ids is None else int(self._share.ids[stuck])
            raise never_ends(unit, self._recipe.max_steps)
        return not tally[Tally.SURVIVORS] and tally[Tally.NEXT] == self._units

    def one_by_one(self) -> Iterator[list[int]]:
        """Runs the rounds one at a time, and yields the ids in the slots for each."""
        while not self._has_ended(before := self._device.to_host(self._tally)):
            number = int(before[Tally.ROUNDS])
            places = self._buffers[1 - number % 2][0]
            survivors = self._device.to_host(places[self._origins[: before[Tally.SURVIVORS]]])
            with self._stoppable():
                self._launch(number)
                taken = range(before[Tally.NEXT], self._device.to_host(self._tally)[Tally.NEXT])
            yield [*survivors.tolist(), *taken]
