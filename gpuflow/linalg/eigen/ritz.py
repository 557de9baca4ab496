"""What Lanczos does between two cycles. It is small dense algebra, which runs on the host.

One Krylov space holds a single vector of a repeated eigenvalue. So converged pairs are *locked*,
and the search goes on from a random vector. A *ghost* is the share that a missed eigenvector would
have in each basis vector, if it had a share of 1 in the random one. True shares cannot pass 1, so
once a ghost has grown far enough, there is no such eigenvector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .filters import Filter, best_filter

GO_ON, FROM_FIRST, FROM_RANDOM, FINISHED = map(np.int32, range(4))
"""Where the next cycle starts: from the residual, the first column, a random vector, or nowhere."""
SCORES: dict[str, Callable[[Any], Any]] = {
    "LA": np.positive,
    "SA": np.negative,
    "LM": np.abs,
    "SM": lambda x: -abs(x),
}
_MISS = 1e-5
"""About the chance that a random vector has too little of an eigenvector for it to be found."""
_TOO_STEEP = 1e3
_BLUR = 64
"""Values within this many roundings of each other count as one."""


def best_first(values: np.ndarray, which: str) -> np.ndarray:
    if which != "BE":
        return np.argsort(-SCORES[which](values), kind="stable")
    rising = np.argsort(values, kind="stable")
    return np.column_stack([rising[::-1], rising]).ravel()[: len(values)]


class Search(NamedTuple):
    """What one restart leaves for the next."""

    source: Any
    kept: Any
    values: Any
    """The best estimates of the wanted values so far."""
    estimate: Any
    """An estimate of their largest residual."""
    bottom: Any
    top: Any
    locked: Any
    """The locked values, or NaN until there are some."""
    suspects: Any
    """Each ghost's eigenvalue, or NaN if it has been ruled out."""
    ghosts: Any
    filter: Filter

    @classmethod
    def begun(cls, k: int, columns: int) -> "Search":
        unknown, suspects, inf = np.full(k, np.nan), np.full(k + 1, np.nan), np.float64(np.inf)
        ghosts = np.zeros((columns, k + 1))
        return cls(GO_ON, np.int64(0), unknown, inf, inf, -inf, unknown, suspects, ghosts, Filter())


@dataclass(frozen=True)
class Rules:
    rows: int
    k: int
    which: str
    tol: float
    eps: float
    may_filter: bool
    is_inverse: bool
    """The operator is an inverse, so each value is wanted to its own relative precision."""
    is_squared: bool
    """The values are squares of singular values, which are likewise wanted down to rounding."""
    start_is_random: bool

    @property
    def is_graded(self) -> bool:
        """Whether values that the largest dwarfs must still be told apart."""
        return self.is_inverse or self.is_squared


class Restart:
    """The Ritz pairs of one cycle, best first."""

    def __init__(
        self, rules: Rules, search: Search, H: np.ndarray, j: int, size: float, exhausted: bool
    ) -> None:
        self._rules, self._before, self._columns = rules, search, len(H)
        self._size, self._exhausted = 0.0 if exhausted else float(size), exhausted
        lower = np.tril(H[:j, :j].real.astype(float))
        self._T = lower + np.tril(lower, -1).T
        filtered, vectors = np.linalg.eigh(self._T)
        order = best_first(search.filter.undone(filtered), rules.which)
        self._filtered, self._vectors = filtered[order], vectors[:, order]
        self._values = search.filter.undone(self._filtered)
        self._norm = max(abs(self._values).max(), -search.bottom, search.top)
        self._deflate_copies()
        self._couplings = self._size * self._vectors[-1]

        ends = self._filtered + np.outer([-1, 1], abs(self._couplings))
        self._reach = search.filter.undone(ends)
        bottom = min(search.bottom, self._reach[0, self._filtered.argmin()])
        top = max(search.top, self._reach[1, self._filtered.argmax()])
        self._norm = max(-bottom, top)
        self._estimates = abs(self._couplings)
        if search.filter.degree > 1:
            heights = np.maximum(abs(self._filtered) - 1, rules.eps)
            self._estimates *= (top - bottom) / heights
            self._estimates[search.filter.damps(self._filtered)] = top - bottom
        self._allowed = np.maximum(rules.tol * abs(self._values) / 4, self._rounding(self._values))
        self._converged = self._estimates <= self._allowed
        values, estimate = np.resize(self._values, rules.k), self._estimates[: rules.k].max()
        self._search = search._replace(values=values, estimate=estimate, bottom=bottom, top=top)

    def _deflate_copies(self) -> None:
        """Rotates the vectors of a repeated value so that only the last has a residual.

        Otherwise each new copy that rounding brings would mix its residual into them all.
        """
        values, left = self._values, np.arange(len(self._values))
        if (np.diff(np.sort(values)) > _BLUR * np.max(self._rounding(values))).all():
            return
        while len(left):
            near = abs(values[left] - values[left[0]]) <= _BLUR * self._rounding(values[left[0]])
            copies, left = left[near], left[~near]
            if len(copies) > 1:
                turn = np.linalg.qr(self._vectors[-1, copies[::-1], None], "complete")[0]
                self._vectors[:, copies] = self._vectors[:, copies] @ turn[::-1, ::-1]
                self._vectors[-1, copies[:-1]] = 0

    def planned(self, is_last: bool) -> tuple[np.ndarray, np.ndarray, Search]:
        """Returns the matrix that mixes this basis into the next, the next H, and the search."""
        search, columns = self._decided(is_last), self._columns
        j, kept = len(self._T), search.kept
        mix, H = np.zeros((2, columns, columns))
        mix[:j, :j] = self._vectors
        if search.source == FROM_FIRST:
            mix[:, 0] = mix[:, : self._rules.k].sum(axis=1)
        H[:kept, :kept] = np.diag(self._filtered[:kept])
        # A coupling below rounding is cut, which keeps a huge value's errors from the others.
        matters = abs(self._couplings) > self._rules.eps / 8 * abs(self._filtered)
        H[kept, :kept] = (self._couplings * matters)[:kept] * (search.source == GO_ON)
        return mix, H, search

    def _decided(self, is_last: bool) -> Search:
        search, k, j = self._search, self._rules.k, len(self._T)
        kept = min(j, k + max(1, (self._columns - k) // 3))
        if j < k:
            return search._replace(source=FROM_RANDOM, kept=j)
        if not is_last and (better := self._better_filter()):
            fresh = Search.begun(k, self._columns)
            unlocked = search._replace(locked=fresh.locked, suspects=fresh.suspects)
            return unlocked._replace(source=FROM_FIRST, kept=0, filter=better)
        found = self._converged[:k].all()
        if found and not self._same(self._values[:k], search.locked):
            return self._locked()
        if self._exhausted and not found:
            return search._replace(source=FROM_RANDOM, kept=kept, locked=search.locked * np.nan)
        search = self._with_ghosts_moved(kept)
        finished = found and np.isnan(search.suspects).all()
        return search._replace(source=FINISHED if finished else GO_ON, kept=kept)

    def _better_filter(self) -> Filter | None:
        """A filter that is worth restarting the Krylov space for, if there is one."""
        rules, search, k = self._rules, self._search, self._rules.k
        if search.filter.degree > 1 and abs(self._filtered).max() > _TOO_STEEP:
            return Filter()
        halfway = (self._estimates[:k] ** 2 <= self._allowed[:k] * self._norm).all()
        if not rules.may_filter or halfway or len(self._T) <= k or np.isfinite(search.locked).all():
            return None
        if search.filter.damps(self._filtered[:k]).any():
            return None
        score = SCORES[rules.which]
        scores = score(self._reach[:, 0]).max(), *score(self._values[k - 1 : k + 1])
        best = best_filter(rules.which, search.bottom, search.top, *scores)
        return best if best.degree > 2 * search.filter.degree else None

    def _same(self, values: np.ndarray, others: np.ndarray) -> bool:
        """Whether two sets of values are one answer.

        Where magnitudes decide, signs do not count.
        """
        score = SCORES.get(self._rules.which, np.positive)
        values, others = np.sort(score(values)), np.sort(score(others))
        return bool((abs(values - others) <= self._slack(values)).all())

    def _slack(self, values: np.ndarray) -> np.ndarray:
        return np.maximum(self._rules.tol * abs(values), _BLUR * self._rounding(values))

    def _rounding(self, values: np.ndarray) -> Any:
        rules, norm = self._rules, self._norm
        if rules.is_squared:
            return rules.eps * np.maximum(abs(values), rules.eps * norm)
        return rules.eps * (abs(values) if rules.is_inverse else norm)

    def _locked(self) -> Search:
        """Locks the converged pairs, and starts a ghost for each suspect value.

        A value is suspect if one more copy of it would change the answer. Where magnitudes decide,
        so is the last one's opposite, if the spectrum may reach it.
        """
        rules, k = self._rules, self._rules.k
        values = self._values[:k]

        def is_suspect(value: float) -> bool:
            more = np.append(values, value)
            return not self._same(more[best_first(more, rules.which)[:k]], values)

        suspect = [not rules.start_is_random or is_suspect(value) for value in values]
        other_end = -self._search.bottom if values[-1] > 0 else self._search.top
        may_reach = not rules.start_is_random or other_end > abs(values[-1]) / 2
        suspect.append(rules.which == "SM" or (rules.which == "LM" and may_reach))
        ghosts = np.zeros_like(self._search.ghosts)
        ghosts[k] = 1
        return self._search._replace(
            source=FROM_RANDOM if any(suspect) else FINISHED,
            kept=k,
            locked=values,
            suspects=np.where(suspect, [*values, -values[-1]], np.nan),
            ghosts=ghosts,
        )

    def _with_ghosts_moved(self, kept: int) -> Search:
        """Advances the ghosts through this cycle, and drops those that have been ruled out.

        They obey the basis vectors' recurrence, with their value in place of A.
        """
        search, j = self._search, len(self._T)
        shares = np.vstack([search.ghosts[:j], np.zeros_like(search.suspects)])
        with np.errstate(all="ignore"):
            filtered = search.filter.of(search.suspects)
            for i in range(self._before.kept, j):
                rest = filtered * shares[i] - self._T[i, : i + 1] @ shares[: i + 1]
                shares[i + 1] = rest / (self._T[i + 1, i] if i + 1 < j else self._size)
            alive = np.linalg.norm(shares, axis=0) < np.sqrt(self._rules.rows) / _MISS
        # A copy of the last wanted value is no ghost, and changes nothing.
        suspects = search.suspects
        spare = self._values[self._rules.k :][self._converged[self._rules.k :]]
        alive &= ~(abs(spare[:, None] - suspects) <= self._slack(suspects)).any(axis=0)
        shares = np.where(alive, shares, 0)
        ghosts = np.zeros_like(search.ghosts)
        ghosts[:kept], ghosts[kept] = self._vectors[:, :kept].T @ shares[:j], shares[j]
        return search._replace(suspects=np.where(alive, search.suspects, np.nan), ghosts=ghosts)
