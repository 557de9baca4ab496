"""Finds the line of the user's program that is running, for messages."""

import sys
import warnings
from types import FrameType

_NOT_THE_USERS = ("gpuflow", "numpy", "contextlib", "functools", "threading")


def user_line() -> str:
    frame, _ = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=_users_frame()[1])


def _users_frame() -> tuple[FrameType | None, int]:
    """And its level, if that of this function's caller is 1."""
    frame: FrameType | None = sys._getframe()
    level = 0
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    return frame, level
