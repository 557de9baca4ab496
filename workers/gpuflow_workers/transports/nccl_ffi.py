"""NCCL's nonblocking communicators, which CuPy does not offer.

Only these can be aborted while they connect. A blocking one waits for a lost peer for ever.
"""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from importlib import import_module

from .base import Message

_SUCCESS, _IN_PROGRESS = 0, 7
_UINT8 = 1
_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21400


class NcclError(RuntimeError):
    pass


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of NCCL 2.14. Later versions give their other fields defaults."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


@cache
def _library() -> ctypes.CDLL:
    import_module("cupy.cuda.nccl")  # it finds and loads the library, also in a wheel
    library = ctypes.CDLL("libnccl.so.2")
    transfer = (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    library.ncclSend.argtypes = library.ncclRecv.argtypes = transfer
    library.ncclCommInitRankConfig.argtypes = (POINTER(c_void_p), c_int, _UniqueId, c_int, c_void_p)
    library.ncclGetErrorString.restype = c_char_p
    return library


def _check(status: int) -> None:
    if status not in (_SUCCESS, _IN_PROGRESS):
        raise NcclError(_library().ncclGetErrorString(status).decode())


def unique_id() -> bytes:
    identity = _UniqueId()
    _check(_library().ncclGetUniqueId(byref(identity)))
    return bytes(identity)


class Handle:
    """A communicator. After `join` or `exchange`, make no other call until it `is_ready`."""

    def __init__(self) -> None:
        self._comm = c_void_p()

    def join(self, identity: bytes, size: int, rank: int) -> None:
        config = _Config(ctypes.sizeof(_Config), _MAGIC, _CONFIG_VERSION, blocking=0)
        unique = _UniqueId.from_buffer_copy(identity)
        _check(_library().ncclCommInitRankConfig(self._comm, size, unique, rank, byref(config)))

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message], stream: int) -> None:
        library = _library()
        _check(library.ncclGroupStart())
        try:
            for call, messages in ((library.ncclSend, sends), (library.ncclRecv, receives)):
                for peer, address, nbytes in messages:
                    _check(call(int(address), nbytes, _UINT8, peer, self._comm, stream))
        finally:
            _check(library.ncclGroupEnd())

    def is_ready(self) -> bool:
        """Whether the latest call has ended. Raises if it failed, or a link has broken since."""
        state = c_int()
        _check(_library().ncclCommGetAsyncError(self._comm, byref(state)))
        _check(state.value)
        return state.value == _SUCCESS

    def abort(self) -> None:
        """No other thread may be using this handle, which is of no use afterwards."""
        if self._comm:
            _library().ncclCommAbort(self._comm)
