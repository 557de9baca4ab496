"""`gf.Frontier`: the sparse operand of a product that traverses a graph."""

from typing import Any, NamedTuple, Self

import numpy as np

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.contract.ops.frontiers import Advance
from gpuflow_workers.contract.ops.products import Semiring
from gpuflow_workers.contract.ops.ufuncs import PREDICATES, UFUNCS

from ..array.array import Array, as_array, as_value, hold
from ..array.creation import zeros
from ..lines import user_line
from ..trace.trees import Composite
from ..trace.values import apply
from .constructors import csr
from .matrix import as_sparse


class _Parts(NamedTuple):
    values: Any
    marks: Any
    notes: Any
    size: Any
    best: Any


class Frontier(Composite):
    """A value for each node of a graph, and the nodes that have yet to pass theirs on.

    Those start as the ones where `mask` is true. With `add=np.minimum` a smaller value is better,
    and with `np.maximum` a larger one. A frontier may be a loop's state, or a part of that.

    >>> roads = gf.csr([[0, 4.0, 1], [0, 0, 0], [0, 2, 0]])
    >>> start = gf.Frontier([0, np.inf, np.inf], [True, False, False])
    >>> end = gf.loop(lambda f: f.advance(roads), start, steps=3, until=lambda f: f.size == 0)
    >>> end.values.compute()
    array([0., 3., 1.])
    """

    def __init__(self, values: Any, mask: Any, *, add: Any = np.minimum) -> None:
        values, mask = as_array(values), as_array(mask)
        if add is not np.minimum and add is not np.maximum:
            raise InputError(f"{user_line()}: add must be np.minimum or np.maximum, not {add!r}")
        if values.ndim != 1 or values.dtype.kind not in "if":
            raise InputError(
                f"{user_line()}: a frontier's values are a vector of integers or floats, not "
                f"{values.dtype}{list(values.shape)}"
            )
        if (mask.shape, mask.dtype) != (values.shape, bool):
            raise InputError(
                f"{user_line()}: the mask must be bool{list(values.shape)}, like the values, not "
                f"{mask.dtype}{list(mask.shape)}"
            )
        self._add = add
        worst = Semiring(add.__name__).identity(values.dtype)
        own = np.where(mask & (values == values), values, worst)
        best = add.reduce(own) if len(own) else as_array(worst)
        notes = zeros(len(values), np.int32)
        self._parts = _Parts(values, mask.astype(np.int32), notes, mask.sum(), best)

    def __repr__(self) -> str:
        return f"<gpuflow.Frontier over {self._parts.values!r}>"

    @property
    def values(self) -> Array:
        """The values of all the nodes."""
        return self._parts.values

    @property
    def mask(self) -> Array:
        """Whether each node is in the frontier."""
        return self._parts.marks != 0

    @property
    def size(self) -> Array:
        """The number of nodes in the frontier."""
        return self._parts.size

    @property
    def best(self) -> Array:
        """The best value in the frontier, or the dtype's worst if it is empty."""
        return self._parts.best

    def advance(
        self, A: Any, *, multiply: Any = np.add, weight: Any = None, window: Any = None
    ) -> Self:
        """The frontier after one step along the edges, where `A[i, j]` leads from i to j.

        Each node i in it offers `multiply(A[i, j], values[i])` to j, or with `multiply=None` just
        its value. A node takes the best offer that beats its value, and joins the next frontier.

        A scalar `weight` replaces all of A's entries, which is quicker. With a `window`, a node
        whose value is more than that from the best makes no offers yet, and stays in the frontier.
        """
        A, (values, marks, notes, _, best) = csr(A), self._parts
        if A.shape != values.shape * 2:
            raise InputError(f"a frontier of {len(values)} nodes cannot advance by shape {A.shape}")
        for name, given in {"weight": weight, "window": window}.items():
            if np.ndim(given):
                raise InputError(f"{user_line()}: the {name} must be one number")
        incoming, outgoing = as_sparse(A.T), as_sparse(A)
        if weight is None and multiply is not None:
            dtype = np.result_type(values.dtype, A.dtype)
            weights = [as_value(own.values) for own in (incoming, outgoing)]
        else:
            weight = 0 if weight is None else weight
            dtype = (best + weight).dtype
            weights = [as_value(weight, dtype)]
        semiring = Semiring(self._add.__name__, _checked(multiply, dtype))
        cutoff = semiring.identity(dtype)
        if window is not None:  # the best node always advances
            is_least = self._add is np.minimum
            if dtype.kind == "i":
                window = np.fmin(as_array(window), float(np.iinfo(dtype).max // 2)).astype(dtype)
            cutoff = np.fmax(best, best + window) if is_least else np.fmin(best, best - window)
        arrays = [as_value(values, dtype), as_value(marks), as_value(notes)]
        args = [incoming.pattern.value, outgoing.pattern.value, *arrays]
        types = [*((x.shape, x.dtype) for x in arrays), ((), np.dtype(np.int64)), ((), dtype)]
        results = apply(Advance(semiring), [*args, as_value(cutoff, dtype), *weights], types)
        return self._with_parts(_Parts(*hold(results)))


def _checked(multiply: Any, dtype: np.dtype) -> str:
    if dtype.kind == "c":
        raise InputError("edge weights must be real")
    if multiply is None:
        return "second"
    is_binary = isinstance(multiply, np.ufunc) and (multiply.nin, multiply.nout) == (2, 1)
    name = multiply.__name__ if is_binary else ""
    if (name, dtype.kind) not in UFUNCS or name in PREDICATES:
        raise InputError(
            f"{user_line()}: multiply must be a ufunc from two {dtype} to one, not {multiply!r}"
        )
    return name
