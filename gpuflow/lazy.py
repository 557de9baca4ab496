"""What is loaded or computed at its first use."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


def on_first_use(package: str, **modules: str) -> Callable[[str], Any]:
    """A package's `__getattr__`. Each name's module is relative to the package."""
    known = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        known[name] = getattr(import_module(modules[name], package), name)
        return known[name]

    return get


class cached_property(functools.cached_property[T]):
    """For a property that waits for the devices, whose holder may ask for it too.

    Before Python 3.12, all instances would share a lock.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
