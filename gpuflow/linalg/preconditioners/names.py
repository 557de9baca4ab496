"""A solver's `M`, which may be a name."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gpuflow_workers.contract.errors import InputError

from ...sparse.matrix import Matrix, is_traced
from ...trace.tracing import Trace, current_trace
from ..operators import Operator, as_square
from .block_jacobi import block_jacobi
from .chebyshev import chebyshev
from .ilu import ilu
from .jacobi import jacobi
from .multigrid.amg import amg
from .schur import schur

BY_NAME: dict[str, Callable[[Any], Operator]] = {
    "jacobi": jacobi,
    "block-jacobi": block_jacobi,
    "chebyshev": chebyshev,
    "ilu": ilu,
    "amg": amg,
    "schur": schur,
}
_built: WeakKeyDictionary[Trace, dict[tuple[Matrix, str], Operator]] = WeakKeyDictionary()
"""Preconditioners by the trace that built them, so that a step's next trace can reuse them."""


def as_preconditioner(M: Any, A: Operator, blocks: bool = False) -> Operator | None:
    if M is None:
        return None
    if isinstance(M, str):
        if M not in BY_NAME:
            raise InputError(f"M is {M!r}; by name there is: {', '.join(BY_NAME)}")
        M = _by_name(M, A)
    return as_square(M, "M", A.shape[0], blocks)


def _by_name(name: str, A: Operator) -> Operator:
    trace = current_trace()
    if not trace or A._matrix is None or is_traced(A._matrix):
        return BY_NAME[name](A)
    key = A._matrix, name
    earlier = (built[key] for built in list(_built.values()) if key in built)
    M = _built.setdefault(trace, {})[key] = next(earlier, None) or BY_NAME[name](A)
    return M
