"""A program or a plan as a tree of short entries, from which its text and its HTML are made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "plan", "sync", "resident", "matrix", "kernel", "exchange", "host", "loop", "equation", "note"
]


@dataclass(frozen=True)
class Entry:
    kind: Kind
    title: str
    facts: Sequence[str] = ()
    equations: Sequence[str] = ()
    children: Sequence["Entry"] = ()

    def lines(self) -> Iterator[str]:
        yield ", ".join([self.title, *self.facts])
        yield from (f"    {equation}" for equation in self.equations)
        yield from (f"  {line}" for child in self.children for line in child.lines())


def as_text(entries: Sequence[Entry]) -> str:
    return "\n".join(line for entry in entries for line in entry.lines())
