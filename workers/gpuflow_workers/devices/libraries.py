"""Calls NVIDIA's libraries through their C interfaces, which a CUDA graph can capture."""

import ctypes
from functools import cached_property
from typing import Any

from ..contract.errors import Error


class Library:
    """It is loaded at its first call. Its functions are named without their prefix."""

    def __init__(self, name: str, create: str, describe_status: str) -> None:
        self._name, self._prefix = name, name.lower()
        self._create, self._describe_status = create, describe_status
        self._handles: dict[int, ctypes.c_void_p] = {}

    @cached_property
    def _loaded(self) -> ctypes.CDLL:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            return ctypes.CDLL(load_nvidia_dynamic_lib(self._prefix).abs_path)
        except (ImportError, OSError, RuntimeError) as error:
            remedy = "it comes with the cu12 and cu13 extras"
            raise Error(f"cannot load {self._name}: {remedy} ({error})") from error

    def has(self, function: str) -> bool:
        return hasattr(self._loaded, self._prefix + function)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._loaded, self._prefix + function)(*arguments):
            describe = getattr(self._loaded, self._prefix + self._describe_status)
            describe.restype = ctypes.c_char_p
            raise Error(f"{self._prefix}{function} failed: {describe(status).decode()}")

    def handle(self, gpu: int) -> ctypes.c_void_p:
        """The current GPU's handle. It is never destroyed, since that would wait for the device."""
        if gpu not in self._handles:
            self.call(self._create, ctypes.byref(handle := ctypes.c_void_p()))
            self._handles[gpu] = handle
        return self._handles[gpu]
