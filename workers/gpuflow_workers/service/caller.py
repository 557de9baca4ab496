"""Calls users' functions on a thread of their own, so that an abort need not wait for them."""

import contextvars
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue
from typing import Any

from ..contract.errors import Aborted, Error
from ..transports.gang import Inbox


class Caller:
    """The thread is kept between gangs, since CUDA's libraries set up once for each thread."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def bound(
        self,
        function: Callable[..., Any],
        inbox: Inbox,
        context: Callable[[], AbstractContextManager[Any]],
    ) -> Callable[..., Any]:
        """Wraps a function so that the gang's thread hands it to ours. Others call it directly."""
        aborted: Future[None] = Future()
        inbox.on_abort(lambda: aborted.set_result(None))
        # Dask's `get_worker` needs the task's context.
        task, owner = contextvars.copy_context(), threading.current_thread()

        def run(result: Future[Any], args: tuple[Any, ...]) -> None:
            try:
                with context():
                    result.set_result(function(*args))
            except Exception as error:
                result.set_exception(error)
            except BaseException as error:  # Dask would close the worker
                result.set_exception(Error(f"{function.__name__} raised {error!r} on a worker"))

        def call(*args: Any) -> Any:
            if threading.current_thread() is not owner:
                return function(*args)
            result: Future[Any] = Future()
            self._submit(lambda: task.run(run, result, args))
            wait([result, aborted], return_when=FIRST_COMPLETED)
            if not result.done():
                self.close(interrupt=True)
                inbox.raise_if_aborted()
            return result.result()

        call.__name__ = function.__name__
        return call

    def _submit(self, call: Callable[[], None]) -> None:
        if not self._thread:
            self._calls = SimpleQueue()
            self._thread = threading.Thread(
                target=_serve, args=[self._calls], name="gpuflow-caller", daemon=True
            )
            self._thread.start()
        self._calls.put(call)

    def close(self, interrupt: bool = False) -> None:
        """An interrupted function ends at its next line of Python. Nothing waits for that."""
        thread, self._thread = self._thread, None
        if thread and thread.ident and interrupt:
            ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(Aborted)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
        self._calls.put(None)


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    with suppress(Aborted):
        while call := calls.get():
            call()
            del call
