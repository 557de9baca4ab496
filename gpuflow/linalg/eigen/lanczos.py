"""Thick-restart Lanczos (Wu and Simon, 2000), on a Chebyshev filter where that pays."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...array.loops import loop
from ...array.sync import on_host
from ...trace import trees
from .. import arnoldi
from .ritz import FINISHED, FROM_FIRST, FROM_RANDOM, Restart, Rules, Search

_LOW_DEGREES = 1, 3


class LanczosProgress(NamedTuple):
    basis: arnoldi.Basis
    """At the end, its first columns are the wanted vectors."""
    search: Search
    products: Any
    restarts: Any


def lanczos(
    A: Callable[[Any], Any],
    weigh: arnoldi.Weigh,
    start: Any,
    columns: int,
    rules: Rules,
    most_restarts: Any,
    draw: Callable[[Any], Any],
    report: Callable[[Search], None],
) -> LanczosProgress:
    """Runs the search. `draw` gives a different random vector for each count of products."""

    def filled(first: arnoldi.Basis, apply: Callable[[Any], Any], is_wanted: Any) -> arnoldi.Basis:
        def step(basis: arnoldi.Basis) -> arnoldi.Basis:
            # The operator may magnify what one round leaves until it swamps the rest.
            basis = arnoldi.cleaned(basis, weigh) if rules.is_graded else basis
            return arnoldi.extended(basis, apply, weigh)[0]

        steps = (columns - first.j) * is_wanted
        return loop(step, first, steps=steps, until=lambda basis: basis.exhausted)

    def cycle(old: LanczosProgress) -> LanczosProgress:
        filter_, basis = old.search.filter, old.basis
        if rules.may_filter:
            # Low degrees are unrolled. A nested loop is driven by the host, whose cost would show
            # beside so few products.
            for degree in (*_LOW_DEGREES, None):
                is_it = filter_.degree == degree if degree else filter_.degree > _LOW_DEGREES[-1]
                basis = filled(basis, partial(filter_.apply, A, degree), is_it)
        else:
            basis = filled(basis, A, True)
        j, V, H, u, size, exhausted = basis
        products = old.products + (j - old.basis.j) * filter_.degree
        restarts = old.restarts + (j >= rules.k)

        given = H, j, size, exhausted, restarts >= most_restarts, *trees.leaves(old.search)
        like = H, H, *trees.leaves(old.search)
        mix, H, *rest = on_host(partial(_restart, rules), *given, like=like)
        search = trees.rebuild(old.search, rest)
        report(search)

        V = V[:, :j] @ mix
        u = np.where(search.source == FROM_RANDOM, draw(products), u)
        u = np.where(search.source == FROM_FIRST, V[:, 0], u)
        basis = arnoldi.cleaned(arnoldi.Basis(search.kept, V, H, u, size, np.False_), weigh)
        return LanczosProgress(basis, search, products, restarts)

    if rules.is_graded:  # a value that dwarfs the others then has the first vector to itself
        image = A(start)
        start = np.where((image != 0).any(), image, start)
    basis = arnoldi.started(np.zeros_like(start, shape=(len(start), columns)), start, weigh)
    return loop(
        cycle,
        LanczosProgress(basis, Search.begun(rules.k, columns), np.int64(0), np.int64(0)),
        steps=most_restarts + rules.k * rules.k,
        until=lambda state: (state.search.source == FINISHED) | (state.restarts >= most_restarts),
    )


def _restart(
    rules: Rules, H: np.ndarray, j: Any, size: Any, exhausted: Any, is_last: Any, *rest: Any
) -> tuple[Any, ...]:
    search = trees.rebuild(Search.begun(rules.k, len(H)), (x[()] for x in rest))
    if not (np.isfinite(H[:j, :j]).all() and np.isfinite(size)):
        return H + np.nan, H, *trees.leaves(search._replace(source=FINISHED))
    return tuple(trees.leaves(Restart(rules, search, H, int(j), size, exhausted).planned(is_last)))
