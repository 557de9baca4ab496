"""Each setting has its documented default, and a bad value is refused by the setting's name."""

from pathlib import Path

import dask.config
import pytest
from dask.system import CPU_COUNT

import gpuflow as gf
from gpuflow_workers.support.settings import SETTINGS, setting


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cpu.threads", CPU_COUNT),
        ("retries", 3),
        ("checkpoint-interval", 30),
        ("replay-limit", 2**26),
        ("timeout", 3600),
        ("format", "auto"),
        ("relabel", "auto"),
        ("block-size", 2**26),
        ("cache-size", 2**30),
        ("compile-timeout", 300),
    ],
)
def test_the_defaults(key, value):
    with dask.config.set({"gpuflow": {}}):
        assert setting(f"gpuflow.{key}") == value


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("RELABEL", "none", "none"),
        ("CG_REDUCTIONS", "1", 1),
        ("MEMORY_LIMIT", "2 GiB", 2**31),
        ("TIMEOUT", "90", 90),
        ("CACHE_DIRECTORY", "~/kernels", Path.home() / "kernels"),
    ],
)
def test_a_setting_from_the_environment(variable, text, value):
    with dask.config.set(dask.config.collect_env({f"DASK_GPUFLOW__{variable}": text})):
        assert setting(f"gpuflow.{variable.lower().replace('_', '-')}") == value


def test_a_bad_value_is_refused_by_name():
    for key in SETTINGS:
        for value in (-1, float("nan"), float("inf"), ["auto"]):
            with dask.config.set({key: value}), pytest.raises(gf.InputError, match=f"{key} must"):
                setting(key)
