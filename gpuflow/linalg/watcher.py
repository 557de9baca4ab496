"""Passes a solver's iterates and residuals on to the user's `callback` and `residuals`."""

from collections.abc import Callable
from typing import Any

from ..array.ports import tap
from .arguments import require_watchers


class Watcher:
    """Holds a solve's watchers.

    `gf.solve` passes a subclass as `callback`, to restore the units.
    """

    def __init__(self, callback: Callable[[Any], Any] | None, residuals: list[Any] | None) -> None:
        require_watchers(callback, residuals)
        self.callback, self.residuals = callback, residuals

    def see_iterate(self, x: Any) -> None:
        if self.callback:
            tap(self.callback, x)

    def see_residual(self, relative: Any, x: Any, share: Any = 1, when: Any = None) -> None:
        """Reports the running residual `relative`, which is about `share` of the residual of x."""
        if self.residuals is not None:
            tap(self.residuals.append, relative, when=when)


def as_watcher(callback: Any, residuals: list[Any] | None) -> Watcher:
    return callback if isinstance(callback, Watcher) else Watcher(callback, residuals)
