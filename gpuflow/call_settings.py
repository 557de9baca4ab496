"""The settings that each call reads. A driver has its client's, and leaves its worker's alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gpuflow_workers.support.settings import setting

_KEYS = "gpuflow.cg-reductions", "gpuflow.format", "gpuflow.relabel"
_of_the_client: ContextVar[dict[str, Any] | None] = ContextVar("settings", default=None)


def configured_choice(key: str) -> Any:
    given = _of_the_client.get()
    return given[key] if given else setting(key)


def current_settings() -> dict[str, Any]:
    return {key: configured_choice(key) for key in _KEYS}


@contextmanager
def using_settings(settings: dict[str, Any]) -> Iterator[None]:
    token = _of_the_client.set(settings)
    try:
        yield
    finally:
        _of_the_client.reset(token)
