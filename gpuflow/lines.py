"""Finds the line of the user's program that is running, for messages."""

import sys
import traceback
import warnings
from functools import cache
from types import FrameType
from typing import Any

_NOT_THE_USERS = ("gpuflow", "numpy", "scipy", "contextlib", "functools", "threading")
_NEVER_TO_BLAME = {"gpuflow_workers", "dask", "distributed", *sys.stdlib_module_names}


def user_line() -> str:
    frame, _ = _users_frame()
    return f"{_place(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "an unknown line"


def raising_line(error: BaseException) -> str | None:
    """The innermost of the user's lines in a traceback, rather than one of a library it calls."""
    own = installed = None
    for frame, number in traceback.walk_tb(error.__traceback__):
        package, file = frame.f_globals.get("__name__", "").split(".")[0], frame.f_code.co_filename
        if is_the_users(frame.f_globals) and package not in _NEVER_TO_BLAME:
            line = f"{_place(file)}:{number}"
            own, installed = (own, line) if "-packages" in file else (line, installed)
    return own or installed


def _place(file: str) -> str:
    """A file's name, or a notebook cell's prompt such as In[5], since its file's name is a hash."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return cell[1] if cell else file


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=_users_frame()[1])


def is_the_users(module_globals: dict[str, Any]) -> bool:
    return _is_the_users(module_globals.get("__name__", ""))


@cache
def _is_the_users(module: str) -> bool:
    return module.split(".")[0] not in _NOT_THE_USERS


def _users_frame() -> tuple[FrameType | None, int]:
    """The innermost frame of the user's code, and its `stacklevel` from this function's caller."""
    frame: FrameType | None = sys._getframe()
    level = 0
    while frame and not _is_the_users(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    return frame, level
