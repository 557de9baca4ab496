"""Passes a solver's iterates and residuals on to the user's `callback` and `residuals`."""

from collections.abc import Callable
from typing import Any

from ..array.ports import tap
from .arguments import require_watchers


class Watcher:
    """`gf.solve` gives a solver a subclass as its `callback`, which restores the user's units."""

    def __init__(self, callback: Callable[[Any], Any] | None, residuals: list[Any] | None) -> None:
        require_watchers(callback, residuals)
        self.callback, self.residuals = callback, residuals

    def see_iterate(self, x: Any) -> None:
        if self.callback:
            tap(self.callback, x)

    def see_residual(self, relative: Any, x: Any, share: Any = 1, when: Any = None) -> None:
        """`relative` is the running residual. It is about `share` of the residual that x has."""
        if self.residuals is not None:
            tap(self.residuals.append, relative, when=when)


def as_watcher(callback: Any, residuals: list[Any] | None) -> Watcher:
    return callback if isinstance(callback, Watcher) else Watcher(callback, residuals)
