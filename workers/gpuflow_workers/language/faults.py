"""How an error gets from a running kernel to the user.

The first call to fail records the kernel's mark, the site of the step, and two numbers to show.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ..codegen.ctext.source import Routine, Source
from ..contract.errors import Aborted, InputError
from . import typed as t
from .ir import Line

FAULT_WORDS = 4

_RECORD = """\
FUNCTION void record_fault(int64 *fault, uint64 mark, int64 site, int64 first, int64 second) {
  if (COMPARE_AND_SWAP((uint64 *)fault, 0ULL, mark) == 0) {
    fault[1] = site;
    fault[2] = first;
    fault[3] = second;
  }
}"""


def record_fault(source: Source, typed: t.TypedFunction, site: int, *shown: str) -> str:
    """A C statement."""
    name, (first, second, *_) = source.helper("record_fault", _RECORD), (*shown, "0", "0")
    return f"{name}(fault, {typed.mark}ULL, {site}, {first}, {second});"


def raise_fault(words: np.ndarray, kernels: Iterable[t.TypedFunction]) -> None:
    mark, site, first, second = map(int, words[:FAULT_WORDS])
    if mark:
        typed = next(typed for typed in kernels if typed.mark == mark)
        step = typed.sites[site]
        shown = step.index if isinstance(step, t.Locate) else getattr(step, "shown", None)
        is_unsigned = shown is not None and shown.kind == "u"
        raise _error_at(typed, site, first % 2**64 if is_unsigned else first, second)


def assertion(sites: Mapping[t.TypedFunction, set[int]], fault: int) -> Routine:
    """A CUDA kernel that turns a fault at any of the sites into a failed device assertion."""
    source = Source()
    words = source.pointer(np.dtype(np.int64), fault)
    source.write(f"if (THREAD != 0 || !{words}[0]) return;")
    for typed, own in sites.items():
        for site in sorted(own):
            reason, line = str(_error_at(typed, site, "?", "?")), _line_of(typed.sites[site])
            texts = (" ".join(reason.split()), line.file, typed.function.name)
            message, file, name = map(_literal, texts)
            source.write(
                f"if ({words}[0] == {typed.mark}LL && {words}[1] == {site}) "
                f"__assertfail({message}, {file}, {line.number}, {name}, 1);"
            )
    return source.finish(1, name="assertion")


def _literal(text: str) -> str:
    escaped = "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{escaped}"'


def _line_of(step: t.Step) -> Line:
    assert isinstance(step, t.Check | t.Locate | t.Load | t.Store)
    return step.line if isinstance(step, t.Check | t.Locate) else step.place.line


def _error_at(typed: t.TypedFunction, site: int, first: object, second: object) -> Exception:
    step = typed.sites[site]
    if isinstance(step, t.Loop):
        return Aborted(f"the kernel was stopped in a loop\n  {typed.function.line}")
    if isinstance(step, t.Check):
        reason = step.reason.format(first) if step.shown else step.reason
        return step.error(f"{reason}\n  {step.line}")
    if isinstance(step, t.Locate):
        return IndexError(f"index {first} is out of range for a length of {second}\n  {step.line}")
    assert isinstance(step, t.Load | t.Store)
    name = typed.function.parameters[step.place.reference.path[0]]
    return InputError(
        f"the call for i = {first} uses a cell of {name} that another call uses too, and one of "
        "them writes it, but calls run at the same time; write to another array, give each i its "
        f"own cells, or loop inside one call\n  {step.place.line}"
    )
