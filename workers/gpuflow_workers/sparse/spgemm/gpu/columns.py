"""Counts and finds the columns of a product's rows, as *words*: the bits of 32 columns.

A row's words go into a hash table in shared memory, by a few lanes or else by a warp. A row that
overflows both goes to a whole block, with a bitmap.

A row of up to 32 words takes 8 lanes, and one of up to 512 takes a warp.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ....codegen.ctext.dialects import CUDA_THREADS, WARP
from ....codegen.ctext.source import Grid, Routine, Source
from ....devices.base import Device
from ..arguments import array, bound, number, words_of
from ..factors import Factors
from .teams import FEW, begin, blocks_for, each_row_of_few, each_taken
from .values import SHORT_ROW, SHORT_TERMS


class _Team(NamedTuple):
    lanes: int
    words: int
    """The most words in a row of the result."""
    terms: int
    """The most entries in its row of A, and in each of those rows of B."""


_TEAMS = _Team(FEW, 32, 256), _Team(WARP, 512, 2048)
_TERMS_OF_FEW = 2048
"""A row that is likely to have more terms would overflow a few lanes, so they skip it."""
_BITMAP_WORDS = 8192
_TALLIES = 6
_MIDDLING, _PIECES, _LONG, _LONG_ENTRIES, _TICKETS = range(_TALLIES - 1)
"""The places of the tallies: whether any row overflows a few lanes, or is summed in pieces; the
number of long rows, and their entries so far; and the next of those that each pass is to take."""


class State(NamedTuple):
    """What counting leaves for filling."""

    words: dict[str, Any]
    """The kernels' arguments, but for the result."""
    arrays: dict[str, Any]
    """What the words point to. A row's tier is its team's number, or one more if it is long."""
    tiers: int
    """How many tiers have rows, or may have."""
    has_pieces: bool


def _write_hashing(source: Source, team: _Team, terms: Any, keeps: bool) -> None:
    """Hashes the columns for A's entries from `low` to `high`.

    Unless the table `is_full`, the lanes' `n` add up to their count.
    """
    lanes, slots = team.lanes, 2 * team.words
    source.write(f"""
        #define SLOT(word) ((word) * 0x9E3779B1u >> {33 - slots.bit_length()})
        __shared__ int4 tables[THREADS / {lanes}][{slots // 2} + {lanes % WARP // 4}];
        __shared__ int lists[THREADS / {lanes}][{team.words + lanes % WARP if keeps else 1}];
        const int team = threadIdx.x / {lanes}, lane = threadIdx.x % {lanes};
        const uint32 fellows = ALL >> {WARP - lanes} << (LANE - lane);
        int *keys = (int *)tables[team], *list = lists[team];
        uint32 *bits = (uint32 *)keys + {slots};
        __syncwarp();
        UNROLL for (int i = 0; i < {slots // 4}; i += {lanes}) {{
          tables[team][i + lane] = make_int4(-1, -1, -1, -1);
          tables[team][{slots // 4} + i + lane] = make_int4(0, 0, 0, 0);
        }}
        __syncwarp();
        // A lane walks a row of B, or a part of one if A's row is short.
        int shift = 0, n = 0, words = 0;
        while (2 << shift <= {lanes} && high - low <= {lanes} >> (shift + 1)) shift++;
        bool is_full = high - low > {terms};
        for (int k = low + (lane >> shift); __any_sync(ALL, k < high && !is_full);
             k += {lanes} >> shift) {{
          int start = 0, length = 0;
          if (k < high) start = b_indptr[a_indices[k]], length = b_indptr[a_indices[k] + 1] - start;
          if (__ballot_sync(ALL, length > {team.terms}) & fellows) is_full = true, length = 0;
          const int *columns = OF_B(indices, start), part = lane & ((1 << shift) - 1);
          const int end = length * (part + 1) >> shift;
          int p = length * part >> shift, column = p < end ? columns[p] : 0;
          while (__any_sync(ALL, p < end && !is_full)) {{
            const int word = column >> 5;
            uint32 own_bits = 0;
            if (p < end && !is_full)
              do own_bits |= 1u << (column & 31);
              while (++p < end && (column = columns[p]) >> 5 == word);
            __syncwarp();
            int slot = SLOT(word), seen = word;
            if (own_bits)
              for (;; slot = (slot + 1) & {slots - 1}) {{
                if ((seen = keys[slot]) < 0) seen = atomicCAS(keys + slot, -1, word);
                if (seen < 0 || seen == word) break;
              }}
            const uint32 finders = __ballot_sync(ALL, seen < 0) & fellows;
            if (own_bits & ~bits[slot]) n += __popc(own_bits & ~atomicOr(bits + slot, own_bits));
            if ({int(keeps)} && seen < 0)
              list[words + __popc(finders & ((1u << LANE) - 1))] = word;
            is_full |= (words += __popc(finders)) > {team.words};
          }}
        }}
        __syncwarp();
    """)


def _write_columns(source: Source, team: _Team) -> None:
    """A bitonic sort of the words, whose columns then go to the row that starts at `first`."""
    lanes = team.lanes
    source.write(f"""
        int size = 1;
        while (__any_sync(ALL, size < words)) size *= 2;
        SELDOM_REPEATED for (int i = words + lane; i < size; i += {lanes}) list[i] = NONE;
        __syncwarp();
        for (int run = 2; run <= size; run *= 2)
          for (int gap = run / 2; gap; gap /= 2) {{
            SELDOM_REPEATED for (int pair = lane; pair < size / 2; pair += {lanes}) {{
              const int i = 2 * pair - (pair & (gap - 1)), x = list[i], y = list[i + gap];
              if ((x > y) == !(i & run)) list[i] = y, list[i + gap] = x;
            }}
            __syncwarp();
          }}
        for (int i = lane, done = first; __any_sync(ALL, i < words); i += {lanes}) {{
          uint32 own_bits = 0;
          const int word = i < words ? list[i] : 0;
          if (i < words) {{
            int slot = SLOT(word);
            while (keys[slot] != word) slot = (slot + 1) & {2 * team.words - 1};
            own_bits = bits[slot];
          }}
          const int end = done + running_sum<{lanes}>(__popc(own_bits));
          done = __shfl_sync(ALL, end, {lanes - 1}, {lanes});
          SELDOM_REPEATED for (int at = end - __popc(own_bits); own_bits; own_bits &= own_bits - 1)
            c_indices[at++] = 32 * word + __ffs(own_bits) - 1;
        }}
    """)


def _declare_state(source: Source) -> None:
    for name, dtype in {"tiers": np.int8, "long_rows": np.int32, "tallies": np.int64}.items():
        array(source, name, dtype)
    array(source, "counts", np.int64)


@cache
def _by_teams(tier: int, fills: bool, has_halo: bool) -> Routine:
    source, team = begin(None, has_halo), _TEAMS[tier]
    _declare_state(source)
    number(source, "worth_trying")
    choice = f"is_taken = unit < rows && tiers[unit] == {tier};"
    with each_taken(source, "rows", choice) if tier else each_row_of_few(source):
        is_own = "true" if tier else f"row < rows{' && !tiers[row]' * fills}"
        source.write(f"""
            {"const int64 row = taken;" * tier}
            const bool is_own = {is_own};
            const int low = is_own ? a_indptr[row] : 0, high = is_own ? a_indptr[row + 1] : 0;
            {"const int first = is_own ? c_indptr[row] : 0;" * fills}
        """)
        _write_hashing(source, team, team.terms if tier or fills else "worth_trying", keeps=fills)
        if fills:
            _write_columns(source, team)
        else:
            source.write(f"""
                n = running_sum<{team.lanes}>(n);
                if (is_own && lane == {team.lanes - 1}) {{
                  counts[row] = is_full ? 0 : n, tiers[row] = {tier} + is_full;
                  if ({tier} && is_full) long_rows[ATOMIC_ADD(tallies + {_LONG}, 1)] = row;
                  if (is_full && !tallies[{_MIDDLING}]) tallies[{_MIDDLING}] = 1;
                  const bool is_short = !is_full && n <= {SHORT_ROW} && high - low <= {SHORT_TERMS};
                  if (!is_short && !tallies[{_PIECES}]) tallies[{_PIECES}] = 1;
                }}
            """)
    name = f"{'fill' if fills else 'count'} {'middling' if tier else 'short'} products"
    return source.finish(0, Grid.UNEVEN, name, 5 if tier else 12)


@cache
def _by_blocks(fills: bool, has_halo: bool) -> Routine:
    """The kernel for long rows, with a block each, whose bitmap is a window that moves along."""
    source, warps = begin(None, has_halo), CUDA_THREADS // WARP
    _declare_state(source)
    number(source, "most")
    source.write(f"""
        #define MARK(column) \\
          atomicOr(bitmap + ((column - low) >> 5), 1u << ((column - low) & 31))
        constexpr int OF_WARP = {_BITMAP_WORDS // warps}, WINDOW = {32 * _BITMAP_WORDS};
        __shared__ uint32 bitmap[{_BITMAP_WORDS}];
        __shared__ int totals[{warps}], next_low, taken;
        const int warp = THREAD / 32, lane = THREAD % 32, first = warp * OF_WARP;
        for (int i = first + lane; i < first + OF_WARP; i += 32) bitmap[i] = 0;
        for (;;) {{
          BARRIER();
          if (!THREAD) {{
            const int64 ticket = ATOMIC_ADD(tallies + {_TICKETS + fills}, 1);
            const bool goes_on = {int(fills)} || READ_FRESH(tallies + {_LONG_ENTRIES}) <= most;
            taken = goes_on && ticket < tallies[{_LONG}] ? long_rows[ticket] : -1, next_low = NONE;
          }}
          BARRIER();
          const int row = taken;
          if (row < 0) return;
          const int k_first = a_indptr[row], k_stop = a_indptr[row + 1];
          // With few rows of B, all warps work on each. Otherwise each warp has its own.
          const bool is_shared = k_stop - k_first <= 32;
          int least = NONE, done = 0, cursor = 0;
          for (int k = k_first + THREAD; k < k_stop; k += THREADS) {{
            const int start = b_indptr[a_indices[k]];
            if (start < b_indptr[a_indices[k] + 1]) least = min(least, *OF_B(indices, start));
          }}
          for (;;) {{
            UNROLL for (int d = 16; d; d /= 2) least = min(least, from_lane(least, d));
            if (!lane) atomicMin(&next_low, least);
            BARRIER();
            const int low = next_low;
            BARRIER();
            if (low == NONE) break;
            if (!THREAD) next_low = NONE;
            least = NONE;
            for (int base = k_first + (is_shared ? 0 : warp); base < k_stop; base += THREADS) {{
              const int k = base + lane * (is_shared ? 1 : {warps});
              int start = 0, from = 0, to = 0;
              if (k < k_stop) {{
                start = b_indptr[a_indices[k]], to = b_indptr[a_indices[k] + 1] - start;
                const int *columns = OF_B(indices, start);
                from = !done ? 0 : k_stop - k_first <= THREADS ? cursor : below(columns, to, low);
                if (from < to && columns[to - 1] - low >= WINDOW) {{
                  to = from + below(columns + from, to - from, low + WINDOW);
                  least = min(least, columns[to]);
                }}
                cursor = to;
                if (to - from <= 4)
                  for (; from < to; from++) if (!(is_shared && warp)) MARK(columns[from]);
              }}
              EACH_HOLDER(holder, __ballot_sync(ALL, from < to)) {{
                const int theirs = __shfl_sync(ALL, start, holder);
                const int *columns = OF_B(indices, theirs), stop = __shfl_sync(ALL, to, holder);
                int p = __shfl_sync(ALL, from, holder) + (is_shared ? THREAD : lane);
                _Pragma("unroll 4")
                for (; p < stop; p += is_shared ? THREADS : 32) MARK(columns[p]);
              }}
            }}
            BARRIER();
            int ones = 0, before = 0, all = 0;
            uint32 filled = 0;
            UNROLL for (int i = 0; i < OF_WARP / 32; i++) {{
              const uint32 word = bitmap[first + 32 * i + lane];
              ones += __popc(word), filled |= (word != 0) << i;
            }}
            UNROLL for (int d = 16; d; d /= 2)
              ones += from_lane(ones, d), filled |= from_lane(filled, d);
            if (!lane) totals[warp] = ones;
            BARRIER();
            UNROLL for (int w = 0; w < {warps}; w++)
              all += totals[w], before += w < warp ? totals[w] : 0;
            int next = {"c_indptr[row] + done + before" if fills else 0};
            EACH_HOLDER(part, filled) {{
              const int i = first + 32 * part + lane;
              uint32 word = bitmap[i];
              bitmap[i] = 0;
              if ({int(not fills)}) continue;
              const int end = next + running_sum<32>(__popc(word));
              next = __shfl_sync(ALL, end, 31);
              for (int at = end - __popc(word); word; word &= word - 1)
                c_indices[at++] = low + 32 * i + __ffs(word) - 1;
            }}
            done += all;
          }}
          if ({int(not fills)} && !THREAD)
            counts[row] = done, ATOMIC_ADD(tallies + {_LONG_ENTRIES}, done);
        }}
    """)
    return source.finish(0, Grid.WAVE, f"{'fill' if fills else 'count'} long products")


def bound_columns(
    device: Device, has_halo: bool, words: dict[str, Any], tiers: int, fills: bool
) -> list[Routine]:
    """The kernels that count or fill the rows of so many tiers."""
    rows = words["rows"]
    routines = [
        bound(_by_teams(tier, fills, has_halo), words, blocks_for(rows, team.lanes))
        for tier, team in enumerate(_TEAMS[:tiers])
    ]
    if tiers > len(_TEAMS):
        blocks = min(rows + 1, 4 * device.processors)
        routines.append(bound(_by_blocks(fills, has_halo), words, blocks))
    return routines


def column_kernels(has_halo: bool) -> list[Routine]:
    tiers, passes = range(len(_TEAMS)), (False, True)
    by_teams = [_by_teams(tier, fills, has_halo) for tier in tiers for fills in passes]
    return [*by_teams, *(_by_blocks(fills, has_halo) for fills in passes)]


def working_bytes(device: Device, factors: Factors) -> int:
    return 24 * len(factors.left.indptr)


def count_columns(device: Device, factors: Factors, most: int) -> tuple[Any, int, State]:
    """The result's `indptr` and entry count. Past `most` entries it stops, with too low a count."""
    rows = len(factors.left.indptr) - 1
    cells = device.xp.zeros(rows + 1 + _TALLIES, np.int64)
    arrays = {"tiers": device.empty(rows, np.int8), "long_rows": device.empty(rows, np.int32)}
    words, first = words_of(device, factors, None, **arrays), device.address(cells)
    of_b = max(1, len(factors.right.indices) // len(factors.right.indptr))
    worth_trying = min(_TEAMS[0].terms, _TERMS_OF_FEW // of_b)
    words.update(counts=first + 8, tallies=first + 8 * (rows + 1))
    words.update(most=most, worth_trying=worth_trying)
    device.start(*bound_columns(device, factors.has_halo, words, len(_TEAMS) + 1, fills=False))
    indptr = device.accumulated(cells[: rows + 1])
    entries, *tallies = device.to_host(cells[rows:]).tolist()
    tiers = 1 + tallies[_MIDDLING] + bool(tallies[_LONG])
    return indptr, entries, State(words, arrays | {"cells": cells}, tiers, bool(tallies[_PIECES]))
