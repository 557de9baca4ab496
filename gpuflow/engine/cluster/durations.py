"""Reads a length of time from Dask's config."""

from contextlib import suppress

import dask.config
from dask.utils import parse_timedelta

from gpuflow_workers.contract.errors import InputError


def configured_seconds(key: str, default: str) -> float:
    given = dask.config.get(key, default)
    with suppress(ValueError, TypeError, KeyError, IndexError, AttributeError):
        if (seconds := parse_timedelta(given)) > 0:
            return float(seconds)
    raise InputError(f"{key} must be a time such as {default!r}, not {given!r}")
