"""Finds the line of the user's program that is running, for messages."""

import sys
from types import FrameType

_NOT_THE_USERS = ("gpuflow", "numpy", "contextlib", "functools", "threading")


def user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
