"""The three kernels of one round of the ordered queue.

`run` fills the slots, with the survivors from the other buffer and then the next units, and runs
each resident. `count` adds up the continuation flags of each block's slots, and its last block does
the round's accounts. `rank` completes the prefix sum, and lists the survivors' slots in order. So a
survivor moves as it is loaded, with no pass of its own.

A slot has its unit's place in the input, its steps so far, its draws and its scratch. A unit's
own fields stay where they are, so results are in input order. Each kernel takes the same words:
the `RoundArrays`, the `Settings`, the two buffers' arrays, the stop word if the step polls, then
the fields and shared arguments.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ..codegen.ctext import scalars
from ..codegen.ctext.source import Grid, Routine, Source, c_type
from .analysis import Summary
from .arguments import ArgumentForm, Strided, Words
from .emit import define, record_type
from .polls import write_watch
from .typed import TypedFunction
from .types import ArrayOf
from .units import Recipe, Scratch

_WORD = np.dtype(np.int64)
_IN_REGISTERS = 256
"""The bytes of scratch that a thread keeps to itself during a round."""


class Tally(IntEnum):
    """The words of the queue's state."""

    SURVIVORS = 0
    NEXT = 1
    STEPS = 2
    """The most steps that a resident takes in the coming round."""
    RANKED = 3
    """The residents of the round that has just run."""
    ROUNDS = 4
    RUNS = 5
    MOVES = 6
    OFFERED = 7
    """The runs that there would have been if every slot had worked as long as the busiest."""
    STUCK = 8
    """The first unit to reach `max_steps`, as an unsigned word."""
    TICKET = 9
    SEED = 10
    """It is no argument of the kernels, so that one recorded graph serves every seed."""
    FAULT = 11


class RoundArrays(NamedTuple):
    """The C names of the arrays that a round's kernels share."""

    tally: str
    outcomes: str
    """For each slot, its runs in this round: positive if it goes on, and negative if not."""
    origins: str
    """For each survivor, its slot in the round before."""
    counts: str
    """For each block of `count`, its survivors, its runs and its longest run."""
    ids: str
    """Null if a unit's id is its place."""


class Settings(NamedTuple):
    units: str
    capacity: str
    max_steps: str
    least_steps: str
    most_steps: str
    threads: str


@dataclass(frozen=True)
class Signature:
    recipe: Recipe
    fields: tuple[tuple[str, ArgumentForm], ...]
    shared: tuple[ArgumentForm, ...]
    typed: TypedFunction
    checks: frozenset[int]
    """The sites of the checks that the step must make."""
    polls: frozenset[int]
    interleaved: bool
    """Whether neighbouring slots' scratch is interleaved, as a GPU's loads want it."""

    @property
    def arrays(self) -> dict[str, ArrayOf]:
        return {name: form.type for name, form in self.fields if isinstance(form.type, ArrayOf)}

    @cached_property
    def summary(self) -> Summary:
        return self.recipe.summary(self.arrays, tuple(form.type for form in self.shared))

    @cached_property
    def slot(self) -> tuple[Scratch, ...]:
        """What moves with a survivor."""
        counters = ["place", "steps", *["_draws"] * ((0, "_draws") in self.summary.writes)]
        return (*(Scratch(name, 1, _WORD) for name in counters), *self.recipe.scratch)


@lru_cache(256)
def round_kernels(signature: Signature) -> tuple[Routine, Routine, Routine]:
    return _Kernel(signature).run(), _Kernel(signature).count(), _Kernel(signature).rank()


class _Kernel:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._source = source = Source()
        self._words = words = Words(source)
        self._board = RoundArrays(*map(words.pointer, (_WORD, np.int32, np.int32, _WORD, _WORD)))
        self._settings = Settings(*(words.integer() for _ in Settings._fields))
        self._slot = signature.slot
        self._front, self._back = ([words.pointer(part.dtype) for part in self._slot] for _ in "ab")
        self._stop = words.pointer(_WORD) if signature.polls else ""

    def _tally(self, word: Tally) -> str:
        return f"{self._board.tally}[{word.value}]"

    def _vector(self, buffer: list[str], part: int, slot: str) -> Strided:
        _, length, dtype = self._slot[part]
        if self._signature.interleaved:
            start, stride = slot, self._settings.capacity
        else:
            start, stride = f"(int64){slot} * {length}", "1"
        return Strided(dtype, f"({buffer[part]} + {start})", [str(length)], [stride])

    def _count_residents(self) -> None:
        settings = self._settings
        self._source.write(f"""
            const int64 survivors = {self._tally(Tally.SURVIVORS)};
            const int64 next = {self._tally(Tally.NEXT)}, steps = {self._tally(Tally.STEPS)};
            const int residents = LESSER({settings.capacity}, survivors + {settings.units} - next);
            if (!residents) {{ {self._tally(Tally.RANKED)} = 0; return; }}
        """)

    def run(self) -> Routine:
        source, (places, steps, *_) = self._source, self._front
        old_places, old_steps, *_ = self._back
        self._count_residents()
        fault = f"&{self._tally(Tally.FAULT)}"
        with source.scope("EACH_BLOCK"), ExitStack() as scopes:
            watch = [write_watch(source, fault, self._stop)] if self._stop else []
            scopes.enter_context(source.scope("EACH_ROW(int, slot, residents)"))
            source.write(f"""
                const int fresh = slot >= survivors;
                const int origin = fresh ? 0 : {self._board.origins}[slot];
                const int64 place = fresh ? next + slot - survivors : {old_places}[origin];
                const int64 before = fresh ? 0 : {old_steps}[origin];
            """)
            results, carried = self._load_unit()
            self._take_steps(fault, watch)
            source.write(
                "\n".join([*results, f"{self._board.outcomes}[slot] = again ? ran : -ran;"])
            )
            with source.scope("if (again)"):
                source.write(f"{places}[slot] = place;\n{steps}[slot] = before + ran;")
                source.write("\n".join(carried))
                self._report_if_stuck()
        return source.finish(1, Grid.UNEVEN)

    def _load_unit(self) -> tuple[list[str], list[str]]:
        """Writes `unit`. Returns what stores its results, and what stores a survivor's state."""
        source, signature, ids = self._source, self._signature, self._board.ids
        record = signature.recipe.record(signature.arrays)
        member = {name: f"unit.f{number}" for number, (name, _) in enumerate(record.fields)}
        values = {
            "id": f"{ids} ? {ids}[place] : place",
            "_seed": self._tally(Tally.SEED),
            "_draws": "0",
        }
        results, carried = [], []
        for name, form in signature.fields:
            row = self._words.strided(form).row("place")
            values[name] = row.value(source) if row.shape else f"*{row.data}"
            if not row.shape and (0, name) in signature.summary.writes:
                results.append(f"*{row.data} = {member[name]};")
        room = _IN_REGISTERS
        for part, vector in list(enumerate(self._slot))[2:]:
            if vector.name == "_draws":
                values["_draws"] = f"fresh ? 0 : {self._back[part]}[origin]"
                carried.append(f"{self._front[part]}[slot] = {member['_draws']};")
            else:
                in_registers = vector.nbytes <= room
                room -= vector.nbytes * in_registers
                values[vector.name], store = self._load_scratch(part, in_registers)
                carried += store
        source.write(f"{record_type(source, record)} unit;")
        source.write("\n".join(f"{member[name]} = {value};" for name, value in values.items()))
        return results, carried

    def _load_scratch(self, part: int, in_registers: bool) -> tuple[str, list[str]]:
        """Returns the vector, and what stores it."""
        source, (_, length, dtype) = self._source, self._slot[part]
        old = self._vector(self._back, part, "origin").element(["j"])
        working = kept = self._vector(self._front, part, "slot")
        if in_registers:
            working = kept._replace(data=source.name("scratch"), strides=["1"])
            source.write(f"{c_type(dtype)} {working.data}[{length}];")
        each = f"{'UNROLL ' * in_registers}for (int j = 0; j < {length}; j++)"
        element, zero = working.element(["j"]), scalars.constant(source, "0", dtype)
        source.write(f"{each} {element} = fresh ? {zero} : {old};")
        return working.value(source), [f"{each} {kept.element(['j'])} = {element};"] * in_registers

    def _take_steps(self, fault: str, watch: list[str]) -> None:
        source, signature = self._source, self._signature
        step = define(source, signature.typed, signature.checks, polls=signature.polls)
        arguments = ", ".join([fault, "&unit", *map(self._words.value, signature.shared), *watch])
        source.write(f"""
            const int allowed = LESSER(steps, {self._settings.max_steps} - before);
            int ran = 0, again;
            do again = {step}({arguments}); while (++ran < allowed && again);
        """)

    def _report_if_stuck(self) -> None:
        stuck = f"(uint64 *)&{self._tally(Tally.STUCK)}"
        self._source.write(f"""
            if (before + ran == {self._settings.max_steps})
              for (uint64 seen = ~0ULL, now; (uint64)place < seen; seen = now)
                if ((now = COMPARE_AND_SWAP({stuck}, seen, (uint64)place)) == seen) break;
        """)

    def _share(self, residents: str) -> str:
        """A block's slots are one run, which its threads take a tile at a time."""
        self._source.write(f"""
            const int64 width = ({residents} / blocks / THREADS + 1) * THREADS;
            const int stop = LESSER((block + 1) * width, {residents});
        """)
        return "for (int64 tile = block * width; tile < stop; tile += THREADS)"

    def _combine_counts(self) -> None:
        add, larger = (scalars.function(self._source, name, _WORD) for name in ("add", "maximum"))
        self._source.write(f"""
            BLOCK_REDUCE(int64, kept, {add}, 0);
            BLOCK_REDUCE(int64, runs, {add}, 0);
            BLOCK_REDUCE(int64, longest, {larger}, 0);
        """)

    def count(self) -> Routine:
        source, counts = self._source, self._board.counts
        self._count_residents()
        with source.scope("EACH_BLOCK"):
            source.write(f"""
                int64 kept = 0, runs = 0, longest = 0;
                {self._share("residents")} if (tile + THREAD < stop) {{
                  const int outcome = {self._board.outcomes}[tile + THREAD];
                  const int ran = outcome < 0 ? -outcome : outcome;
                  kept += outcome > 0, runs += ran, longest = ran > longest ? ran : longest;
                }}
            """)
            self._combine_counts()
            source.write(f"""
                int64 *own = {counts} + 3 * block;
                if (THREAD == 0) own[0] = kept, own[1] = runs, own[2] = longest;
            """)
        source.write(f"""
            if (!LAST_BLOCK((uint32 *)&{self._tally(Tally.TICKET)})) return;
            int64 kept = 0, runs = 0, longest = 0;
            for (int b = THREAD; b < blocks; b += THREADS) {{
              const int64 *own = {counts} + 3 * b, ran = READ_FRESH(own + 2);
              kept += READ_FRESH(own), runs += READ_FRESH(own + 1);
              longest = ran > longest ? ran : longest;
            }}
        """)
        self._combine_counts()
        with source.scope("if (THREAD == 0)"):
            self._account()
        return source.finish(1, Grid.EXACT)

    def _account(self) -> None:
        """Longer rounds cost fewer moves, and shorter ones leave fewer threads idle."""
        tally, settings = self._tally, self._settings
        self._source.write(f"""
            const int failed = {tally(Tally.STUCK)} >= 0 || {tally(Tally.FAULT)};
            const int64 taken = failed ? {settings.units} : next + residents - survivors;
            {tally(Tally.NEXT)} = taken;
            {tally(Tally.SURVIVORS)} = failed ? 0 : kept;
            {tally(Tally.RANKED)} = kept ? residents : 0;
            {tally(Tally.ROUNDS)} += 1;
            {tally(Tally.RUNS)} += runs;
            {tally(Tally.MOVES)} += kept;
            {tally(Tally.OFFERED)} += {settings.capacity} * longest;
            const int draining = taken == {settings.units} && kept < {settings.threads} / 4;
            if (draining || 16 * kept > 15LL * residents)
              {tally(Tally.STEPS)} = LESSER(2 * steps, {settings.most_steps});
            else if (4 * kept < 3LL * residents && steps / 2 >= {settings.least_steps})
              {tally(Tally.STEPS)} = steps / 2;
        """)

    def rank(self) -> Routine:
        source = self._source
        source.write(f"const int residents = {self._tally(Tally.RANKED)};\nif (!residents) return;")
        with source.scope("EACH_BLOCK"):
            source.write(f"""
                int64 ahead = 0;
                for (int b = THREAD; b < block; b += THREADS) ahead += {self._board.counts}[3 * b];
                BLOCK_REDUCE(int64, ahead, {scalars.function(source, "add", _WORD)}, 0);
            """)
            with source.scope(self._share("residents")):
                source.write(f"""
                    const int64 slot = tile + THREAD;
                    const int survives = slot < stop && {self._board.outcomes}[slot] > 0;
                    RANK_IN_BLOCK(survives, before, total);
                    if (survives) {self._board.origins}[ahead + before] = slot;
                    ahead += total;
                """)
        return source.finish(1, Grid.EXACT)
