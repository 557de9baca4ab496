"""A compiled CUDA kernel, and the two ways to launch it."""

import sys
import threading
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cupy
from cupy.cuda import driver, runtime

from ..codegen.ctext.dialects import MOST_STRIDE, cuda_name, cuda_threads
from ..codegen.ctext.source import Code, Grid

try:
    from cuda.bindings import driver as bindings
except ImportError:  # our extras install it, but a user's own CuPy may not
    bindings = None

_BUFFER, _BUFFER_BYTES = 1, 2
"""CU_LAUNCH_PARAM_BUFFER_POINTER and CU_LAUNCH_PARAM_BUFFER_SIZE."""


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


class CUDAKernel:
    def __init__(self, code: Code, binary: bytes, shared_bytes: int, processors: int) -> None:
        module = cupy.cuda.function.Module()
        module.load(binary)
        self._function = function = module.get_function(cuda_name(code))
        self._parameters = 2 + len(code.parameters)
        self._threads = cuda_threads(code.grid)
        self._shared = shared_bytes if code.grid is Grid.WHOLE else 0
        if self._shared:
            most = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function.ptr, most, self._shared)
        self.most_blocks = sys.maxsize
        """A kernel whose blocks stride over its rows needs no more."""
        if code.grid in (Grid.WAVE, Grid.ROOMY, Grid.CROWDED):
            self.most_blocks = processors * driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function.ptr, self._threads, self._shared
            )
        elif code.grid is Grid.UNEVEN:
            self.most_blocks = MOST_STRIDE // self._threads

    def launch(self, blocks: int, arguments: Sequence[int], stream: Any) -> None:
        """Launches as CuPy does, but without making an object for each argument."""
        if not _thread.has_context:  # the driver's calls need one, and do not bind it themselves
            runtime.setDevice(runtime.getDevice())
            _thread.has_context = True
        # The options point to the arguments and to their size, both of which follow the end mark.
        words = array("q", [_BUFFER, 0, _BUFFER_BYTES, 0, 0, 8 * len(arguments), *arguments])
        options = words.buffer_info()[0]
        words[1], words[3] = options + 48, options + 40
        driver.launchKernel(
            self._function.ptr,
            blocks,
            1,
            1,
            self._threads,
            1,
            1,
            self._shared,
            stream.ptr,
            0,
            options,
        )

    def launch_early(self, blocks: int, arguments: Sequence[int], stream: Any) -> None:
        """A programmatic dependent launch, which CuPy lacks. It hides the gap between kernels."""
        config, words, places = self._early
        config.gridDimX, config.hStream = blocks, bindings.CUstream(stream.ptr)
        words[:] = array("q", arguments)
        (status,) = bindings.cuLaunchKernelEx(
            config, self._function.ptr, places.buffer_info()[0], 0
        )
        if status:
            raise driver.CUDADriverError(int(status))

    @cached_property
    def _early(self) -> tuple[Any, "array[int]", "array[int]"]:
        """The launch's configuration, room for its arguments, and their addresses.

        They can be shared, since only one thread captures at a time.
        """
        early = bindings.CUlaunchAttribute()
        early.id = (
            bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        early.value.programmaticStreamSerializationAllowed = 1
        config = bindings.CUlaunchConfig()
        config.blockDimX, config.sharedMemBytes = self._threads, self._shared
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = [early], 1
        words = array("q", bytes(8 * self._parameters))
        first = words.buffer_info()[0]
        return config, words, array("q", range(first, first + 8 * self._parameters, 8))
