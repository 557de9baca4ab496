"""Chebyshev filters, which damp the unwanted part of a spectrum.

Lanczos on a filter takes about as many products as on A itself, but orthogonalises once for each
`degree` of them, and it is the orthogonalisation that costs most.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...array.loops import loop

_HIGHEST_DEGREE = 127
_GROWTH = 3.0
"""A wanted value is amplified by at most `cosh` of this, or the others would lose digits."""


class Filter(NamedTuple):
    """`T((A - centre) / radius)`, for the Chebyshev polynomial T of an odd degree.

    It keeps the values within `radius` of `centre` below 1, and those outside in their order.
    """

    centre: Any = np.float64(0)
    radius: Any = np.float64(1)
    degree: Any = np.int64(1)

    def apply(self, A: Callable[[Any], Any], degree: int | None, v: Any) -> Any:
        """Applies the filter to v. If the `degree` is known, the recurrence is unrolled."""
        real = np.finfo(v.dtype).dtype
        centre, twice = self.centre.astype(real), (2 / self.radius).astype(real)

        def two_degrees(pair: tuple[Any, Any]) -> tuple[Any, Any]:
            even = twice * (A(pair[1]) - centre * pair[1]) - pair[0]
            return even, twice * (A(even) - centre * even) - pair[1]

        pair = v, twice / 2 * (A(v) - centre * v)
        if degree is None:
            return loop(two_degrees, pair, steps=self.degree // 2)[1]
        for _ in range(degree // 2):
            pair = two_degrees(pair)
        return pair[1]

    def damps(self, filtered: np.ndarray) -> np.ndarray:
        return (abs(filtered) <= 1) & (self.degree > 1)

    def of(self, values: np.ndarray) -> np.ndarray:
        """The filtered values of these eigenvalues, which must lie outside the damped range."""
        x = (values - self.centre) / self.radius
        if self.degree == 1:
            return x
        return np.sign(x) * np.cosh(self.degree * np.arccosh(np.maximum(abs(x), 1)))

    def undone(self, filtered: np.ndarray) -> np.ndarray:
        """Maps filtered values back to A's.

        Damped ones cannot be recovered, but keep their order.
        """
        if self.degree > 1:
            beyond = np.cosh(np.arccosh(np.maximum(abs(filtered), 1)) / self.degree)
            filtered = np.clip(filtered, -1, 1) * beyond
        return self.centre + self.radius * filtered


def best_filter(
    which: str, bottom: float, top: float, peak: float, last: float, following: float
) -> Filter:
    """Chooses a filter for a spectrum from `bottom` to `top`.

    `peak`, `last` and `following` are the scores of the best value, the last wanted one and the
    next.
    """
    least = (top - bottom) * (_GROWTH / _HIGHEST_DEGREE) ** 2 / 8
    cut = last - max(peak - last, last - following, least)
    low = bottom if which == "LA" else max(bottom, -cut)
    high = top if which == "SA" else min(top, cut)
    if not low < high:
        return Filter()
    rate = np.arccosh(1 + 2 * (peak - cut) / (high - low))
    degree = int(min(_GROWTH / rate, _HIGHEST_DEGREE) - 1) // 2 * 2 + 1
    return Filter((low + high) / 2, (high - low) / 2, degree) if degree > 1 else Filter()
