"""Kernels that copy some of a matrix's entries. On a GPU each replaces a chain of CuPy's calls."""

from typing import Any

from ..codegen.ctext.dialects import WARP
from ..codegen.ctext.source import Source
from ..devices.base import Device


def copy_rows(device: Device, old: Any, ids: Any, new: Any) -> None:
    """Fills the entries of `new`, whose `indptr` is that of these rows of `old`."""
    source, mean = Source(), len(new.indices) // max(1, len(ids))
    shift = min(max(mean // 2, 4), WARP).bit_length() - 1
    wanted, old_starts, starts = (device.argument(source, a) for a in (ids, old.indptr, new.indptr))
    source.write(f"""
        const int shift = {source.integer(shift)};
        EACH_BLOCK {{
          EACH_ROW(int64, thread, {source.integer(len(ids) << shift)}) {{
            const int64 row = thread >> shift, first = {starts}[row], stop = {starts}[row + 1];
            const int64 move = {old_starts}[{wanted}[row]] - first;
            for (int64 to = first + thread - (row << shift); to < stop; to += 1 << shift) {{
              const int64 from = to + move;
              {_copy(source, device, old, new)}
            }}
          }}
        }}
    """)
    device.run(source, len(ids) << shift)


def copy_kept(device: Device, old: Any, counts: Any, new: Any) -> None:
    """Fills all of `new`. For each entry of `old`, `counts` has how many are kept, up to it."""
    source, work = Source(), max(len(counts), len(old.indptr))
    kept, old_starts, starts = (
        device.argument(source, a) for a in (counts, old.indptr, new.indptr)
    )
    source.write(f"""
        EACH_BLOCK {{
          EACH_ROW(int64, from, {source.integer(work)}) {{
            if (from < {source.integer(len(old.indptr))})
              {starts}[from] = {old_starts}[from] ? {kept}[{old_starts}[from] - 1] : 0;
            if (from < {source.integer(len(counts))}) {{
              const int64 to = from ? {kept}[from - 1] : 0;
              if ({kept}[from] > to) {{ {_copy(source, device, old, new)} }}
            }}
          }}
        }}
    """)
    device.run(source, work)


def _copy(source: Source, device: Device, old: Any, new: Any) -> str:
    return " ".join(
        f"{device.argument(source, target)}[to] = {device.argument(source, origin)}[from];"
        for origin, target in zip(old[1:], new[1:], strict=True)
        if origin is not None
    )
