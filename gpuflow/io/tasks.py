"""Runs tasks on a given scheduler, and brings their errors back as values."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import dask
from dask.delayed import Delayed
from distributed import Client

from ..engine.backend import Backend
from .files import LineError, cause

Scheduler: TypeAlias = Backend | Client | str
"""An engine's back end waits for its Dask client's tasks, and ends the wait if the workers go."""


def attempt(function: Callable[..., Any], *arguments: Any) -> Delayed:
    """A task that returns its ValueError, since Dask would log a traceback for a raised one."""
    # Delayed arguments come last. A partial keeps Dask from taking the others apart.
    inputs = [argument for argument in arguments if isinstance(argument, Delayed)]
    constants = arguments[: len(arguments) - len(inputs)]
    caught = partial(_caught, function, *constants)
    key = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"  # The file may change between calls.
    return dask.delayed(caught, pure=False)(*inputs, dask_key_name=key)


def _caught(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except LineError as error:
        return type(error)(*error.args)  # Without the traceback, which holds the block's text.
    except Exception as error:  # Those of file systems and codecs may not survive pickling.
        return ValueError(cause(error))


def compute(tasks: Sequence[Delayed], scheduler: Scheduler) -> list[Any]:
    if isinstance(scheduler, Backend):
        return scheduler.compute(*tasks)
    return list(dask.compute(*tasks, scheduler=scheduler))


def persist(tasks: Sequence[Delayed], scheduler: Scheduler) -> list[Delayed]:
    return list(dask.persist(*tasks, scheduler=getattr(scheduler, "client", scheduler)))
