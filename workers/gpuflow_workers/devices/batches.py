"""Joins C kernels into few sources: starting the compiler takes as long as a small kernel does."""

import hashlib
import re
from collections.abc import Sequence

from ..codegen.ctext.dialects import render_c
from ..codegen.ctext.source import Code

_MOST_ON_AVERAGE = 8
"""Kernels in a batch. The cache keeps the whole library for each of them."""
_ENTRY = "void kernel("
_PRELUDE = render_c(Code((), (), "")).partition(_ENTRY)[0].rstrip()
_HELPER = r"FUNCTION \w+ (\w+)\(|typedef struct [^{}]*\{[^{}]*\} (\w+);$"
_LASTING = re.compile(rf"#|^(?!{_HELPER}|{re.escape(_ENTRY)}|[\s}}]|$)", re.MULTILINE)
"""What could reach the next kernel: a directive, or any definition other than a helper's."""


def symbol(text: str) -> str:
    """The name of a kernel's function, in whichever library has it."""
    return f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def batches(texts: Sequence[str], cores: int) -> dict[str, Sequence[str]]:
    """The sources to compile, each with the kernels in it. Each core gets equally many batches."""
    sources: dict[str, Sequence[str]] = {}
    joinable = []
    for text in sorted(texts, key=len, reverse=True):
        if text.startswith(_PRELUDE) and not _LASTING.search(text, len(_PRELUDE)):
            joinable.append(text)
        else:
            sources[_named(text)] = [text]
    count = min(len(joinable), cores * -(-len(joinable) // (cores * _MOST_ON_AVERAGE)))
    shares: list[list[str]] = [[] for _ in range(count)]
    for text in joinable:
        min(shares, key=_work).append(text)
    for batch in shares:
        sources["".join([_PRELUDE, *map(_set_apart, batch, range(len(batch)))])] = batch
    return sources


def _work(batch: Sequence[str]) -> int:
    """A guess of the time to compile it."""
    return sum(len(text) - len(_PRELUDE) for text in batch)


def _named(text: str) -> str:
    return text.replace(_ENTRY, f"void {symbol(text)}(")


def _set_apart(text: str, number: int) -> str:
    """Each kernel keeps helpers of its own, so that it compiles as it would alone."""
    own = _named(text).removeprefix(_PRELUDE)
    names = [function or type_ for function, type_ in re.findall(_HELPER, own, re.MULTILINE)]
    renamings = "".join(f"\n#define {name} {name}_of_{number}" for name in names)
    return renamings + own + "".join(f"#undef {name}\n" for name in names)
