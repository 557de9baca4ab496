"""The settings that each call reads. A driver has its client's, and leaves its worker's alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import dask.config

_NAMES = "cg-reductions", "format", "relabel"
_of_the_client: ContextVar[dict[str, Any] | None] = ContextVar("settings", default=None)


def setting(name: str) -> Any:
    given = _of_the_client.get()
    return given[name] if given else dask.config.get(f"gpuflow.{name}", "auto")


def current_settings() -> dict[str, Any]:
    return {name: setting(name) for name in _NAMES}


@contextmanager
def using_settings(settings: dict[str, Any]) -> Iterator[None]:
    token = _of_the_client.set(settings)
    try:
        yield
    finally:
        _of_the_client.reset(token)
