"""Checks the numbers that users give as settings."""

from numbers import Integral
from typing import Any

from .errors import InputError

_LARGEST = 2**63 - 1


def whole_number(name: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"of {least} or more" if most == _LARGEST else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)
