"""How a loop that may never end lets the host stop it.

Each thread has a credit of operations, which such loops spend. When it runs out, the thread reads
the host's stop word. If that is set, or another call has failed, the call ends as at a fault.
"""

from collections.abc import Mapping

from ..codegen.ctext.source import Source
from . import typed as t
from .analysis import unrolls

CREDIT = 1 << 20
"""A CPU spends this in about a millisecond. With less, a GPU's many threads would crowd the bus."""
STRIP = 1 << 14
"""Roughly the operations of a `for` that are paid for at once."""
_MOST_FREE_TURNS = 8192
"""Shorter loops do not poll, since a poll's exit keeps a GPU's threads from reconverging."""
_ROW_TRIPS = 64
"""Memory bounds a matrix's row, so a walk polls only if it has long loops inside it."""

_WATCH = f"""\
typedef struct {{ const volatile int64 *stop; int32 credit; }} Watch;
FUNCTION bool8 must_stop(const volatile int64 *fault, Watch *watch, int32 work) {{
  if (__builtin_expect((watch->credit -= work) >= 0, 1)) return 0;
  const bool8 stops = *fault || *watch->stop;
  watch->credit = stops ? 0 : {CREDIT};
  return stops;
}}"""


def find_polls(typed: t.TypedFunction, trips: Mapping[int, float]) -> frozenset[int]:
    """The sites of the loops that must poll, given the most trips of each that can be reached."""
    polls: set[int] = set()

    def free_turns(block: t.Block) -> float:
        total: float = 0
        for step in block:
            inner = sum(map(free_turns, t.blocks_in(step)))
            if isinstance(step, t.Loop) and (site := typed.site_of[id(step)]) in trips:
                is_walk = any(isinstance(first, t.Entry) for first in step.body[:1])
                turns = (_ROW_TRIPS if is_walk else trips[site]) * (1 + inner)
                if turns <= _MOST_FREE_TURNS or unrolls(step):
                    inner = turns
                else:
                    polls.add(site)
                    inner = 0
            total += inner
        return total

    free_turns(typed.body)
    return frozenset(polls)


def watch_type(source: Source) -> str:
    return source.helper("Watch", _WATCH)


def write_watch(source: Source, fault: str, stop: str) -> str:
    """Declares a thread's credit, which all its calls share. Returns what a call is given."""
    source.write(f"{watch_type(source)} watch = {{{stop}, *({fault}) ? 0 : {CREDIT}}};")
    return "&watch"
