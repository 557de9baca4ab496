"""Takes the result of one of Dask's futures without leaving a cycle through its client."""

from copy import copy
from typing import Any


def result_of(future: Any) -> Any:
    """A future's result.

    An error is raised as a copy, since the client keeps the original, whose traceback would keep
    the future alive.
    """
    from asyncio import CancelledError  # slow to import, and only clusters need it

    try:
        return future.result()
    except (Exception, CancelledError) as kept:
        traceback, kept.__traceback__ = kept.__traceback__, None
        raise copy(kept).with_traceback(traceback) from kept.__cause__
