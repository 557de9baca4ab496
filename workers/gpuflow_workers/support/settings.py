"""Every `gpuflow.*` setting of Dask's config, with its default and its check."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import dask.config
import platformdirs
from dask.system import CPU_COUNT
from dask.utils import parse_bytes, parse_timedelta

from ..contract.errors import InputError

DEVICES = "auto", "cuda", "cpu", "reference"
FORMATS = "auto", "cusparse"
MOST_THREADS = 4096
_LARGEST = 2**63 - 1
_UNREADABLE = ArithmeticError, AttributeError, LookupError, TypeError, ValueError

_Check = Callable[[str, Any], Any]
"""Takes a setting's key and what the user gave, and returns the value to use."""


def whole_number(name: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
    is_whole = isinstance(value, Integral)
    if is_whole and least <= value <= most:
        return int(value)
    open_ended = most == _LARGEST and not (is_whole and value > most)
    bounds = f"of {least} or more" if open_ended else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")


def _bytes(key: str, value: Any, least: int = 2) -> int:
    """By default it refuses 1, which Dask's own limits take for a fraction of the memory."""
    with suppress(*_UNREADABLE):
        if (size := parse_bytes(value)) >= least:
            return size
    raise InputError(f'{key} must be a size such as "1 GiB", not {value!r}')


def _seconds(key: str, value: Any) -> float:
    with suppress(*_UNREADABLE):
        if (seconds := parse_timedelta(value)) > 0:
            return float(seconds)
    raise InputError(f'{key} must be a time such as "5 minutes", not {value!r}')


def _cache_directory(key: str, value: Any) -> Path:
    with suppress(TypeError, RuntimeError):
        return Path(value).expanduser() if value else platformdirs.user_cache_path("gpuflow")
    raise InputError(f"{key} must be the path of a folder, not {value!r}")


def _one_of(*choices: Any) -> _Check:
    def check(key: str, value: Any) -> Any:
        if value in choices:
            return choices[choices.index(value)]
        raise InputError(f"{key} must be one of {', '.join(map(str, choices))}, not {value!r}")

    return check


def _or_none(check: _Check, meaning: Any = None) -> _Check:
    return lambda key, value: meaning if value is None else check(key, value)


SETTINGS: dict[str, tuple[Any, _Check]] = {
    "gpuflow.device": ("auto", _one_of(*DEVICES)),
    "gpuflow.transport": ("auto", _one_of("auto", "nccl", "shared", "comms")),
    "gpuflow.memory-limit": (None, _or_none(_bytes)),
    "gpuflow.transfer-streams": (None, _or_none(partial(whole_number, most=64))),
    "gpuflow.cpu.threads": (None, _or_none(partial(whole_number, most=MOST_THREADS), CPU_COUNT)),
    "gpuflow.retries": (3, partial(whole_number, least=0)),
    "gpuflow.checkpoint-interval": ("30 s", _seconds),
    "gpuflow.replay-limit": (None, _or_none(_bytes, parse_bytes("64 MiB"))),
    "gpuflow.frozen-after": (None, _or_none(_seconds)),  # the default depends on the scheduler
    "gpuflow.timeout": ("1 hour", _seconds),
    "gpuflow.format": (None, _or_none(_one_of(*FORMATS), "auto")),
    # Dask reads "none" in an environment variable as None.
    "gpuflow.relabel": (
        "auto",
        _or_none(_one_of("auto", "none", "rcm", "metis", "degree"), "none"),
    ),
    "gpuflow.cg-reductions": ("auto", _one_of("auto", 1, 2)),
    "gpuflow.block-size": ("64 MiB", partial(_bytes, least=1)),
    "gpuflow.cache-directory": (None, _cache_directory),
    "gpuflow.cache-size": ("1 GiB", partial(_bytes, least=0)),
    "gpuflow.compile-timeout": ("5 minutes", _seconds),
    "gpuflow.cpu.slice-height": (8, _one_of(8, 32)),
}


def setting(key: str) -> Any:
    """Its present value, checked. A size is in bytes, and a time in seconds."""
    default, check = SETTINGS[key]
    return check(key, dask.config.get(key, default))
