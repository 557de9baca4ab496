"""Compiled kernels on disk, by source, flags and target. The folder can be deleted at any time.

An entry is a digest and a binary. Devices load the bytes that were checked, never the file. So an
entry is written in place and is its own lock: one that is half written is merely a damaged one.
"""

import fcntl
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple, Protocol

from dask.system import CPU_COUNT

from ..codegen.ctext.source import Code
from ..contract.errors import Error
from ..support.settings import setting
from ..support.waiting import Latch

_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_DIGEST_BYTES = 32
_TRIMS_PER_FILL = 100
"""How often the folder is trimmed, on average, while as much is written as it may hold."""
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.005
_CREATION_ATTEMPTS = 100


class Compiler(Protocol):
    identity: str
    """Differs whenever the same source would compile to something else."""

    def render(self, code: Code) -> str: ...
    def batches(self, texts: Sequence[str]) -> dict[str, Sequence[str]]:
        """The sources to compile, each with the kernels that its binary will have."""

    def compile(self, text: str, target: Path, cancelled: Event | None = None) -> None: ...


class Binary(NamedTuple):
    contents: bytes
    from_disk: bool


def binaries(compiler: Compiler, codes: Sequence[Code]) -> list[Binary]:
    """The kernels' binaries. Those that are not on disk are compiled in parallel."""
    folder, texts = _Folder(), [compiler.render(code) for code in codes]
    found = {text: folder.read(_name(compiler, text)) for text in texts}
    missing = [text for text, binary in found.items() if not binary]
    pool, cancelled = ThreadPoolExecutor(CPU_COUNT), Event()
    try:
        builds = [
            pool.submit(_build, folder, compiler, source, batch, cancelled)
            for source, batch in compiler.batches(missing).items()
        ]
        for build in builds:
            built = Latch()
            build.add_done_callback(built.open)
            built.wait()
            found |= build.result()
        return [binary for text in texts if (binary := found[text])]
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)  # NVRTC cannot be interrupted


class _Folder:
    """This user's folder in the cache directory, whose other contents are never touched."""

    def __init__(self) -> None:
        self._path = setting("gpuflow.cache-directory") / f"kernels-{os.geteuid()}"
        self._limit = setting("gpuflow.cache-size")

    def read(self, name: str) -> Binary | None:
        with suppress(OSError), self._opened() as folder, _file(folder, name, os.O_RDONLY) as entry:
            digest, contents = entry.read(_DIGEST_BYTES), entry.read()
            if digest == _digest(name, contents):
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(entry.fileno())
                return Binary(contents, from_disk=True)
        return None

    def create(self, name: str) -> BinaryIO:
        for _ in range(_CREATION_ATTEMPTS):
            try:
                self._path.parent.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
                self._path.mkdir(stat.S_IRWXU, exist_ok=True)
                with self._opened() as folder:
                    return _file(folder, name, os.O_RDWR | os.O_CREAT)
            except OSError as error:  # a folder may have been deleted between two of these steps
                failure = error
        remedy = "set gpuflow.cache-directory in Dask's config"
        raise Error(f"cannot keep kernels in {self._path}: {failure.strerror}; {remedy}")

    def write(self, entry: BinaryIO, name: str, contents: bytes) -> None:
        """Trims by lot, with the digest as the draw, so that processes need share no count."""
        digest = _digest(name, contents)
        with suppress(OSError):  # a full disk or a deleted folder only costs another compile
            entry.write(digest + contents)
            size, draw = entry.truncate(), int.from_bytes(digest) / 256**_DIGEST_BYTES
            if draw * self._limit < size * _TRIMS_PER_FILL:
                self._trim()

    def _trim(self) -> None:
        """Leaves a tenth of the room free, for what is written before the next trim."""
        entries, room = [], 0.9 * self._limit
        with self._opened() as folder:
            for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
                with suppress(FileNotFoundError):
                    status = os.lstat(name, dir_fd=folder)
                    entries.append((status.st_mtime_ns, status.st_size, name))
            for _, size, name in sorted(entries, reverse=True):
                if (room := room - size) < 0:
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=folder)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        """Opens the folder as a descriptor, so that no one can swap it once it is checked."""
        folder = os.open(self._path, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.geteuid():
                raise PermissionError(0, "it belongs to another user")
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                os.fchmod(folder, stat.S_IRWXU)
            yield folder
        finally:
            os.close(folder)


def _build(
    folder: _Folder, compiler: Compiler, source: str, batch: Sequence[str], cancelled: Event
) -> dict[str, Binary]:
    found, lacking = {}, []
    with ExitStack() as held:
        # All take their turns in one order, so no two wait for each other.
        for name, text in sorted((_name(compiler, text), text) for text in batch):
            entry = held.enter_context(folder.create(name))
            _await_turn(entry, cancelled)
            if binary := folder.read(name):
                found[text] = binary
            else:
                lacking.append((entry, name, text))
        if lacking:
            with tempfile.TemporaryDirectory(prefix="gpuflow-") as scratch:
                target = Path(scratch, "kernel")
                compiler.compile(source, target, cancelled)
                contents = target.read_bytes()
            for entry, name, text in lacking:
                folder.write(entry, name, contents)
                found[text] = Binary(contents, from_disk=False)
    return found


def _await_turn(entry: BinaryIO, cancelled: Event) -> None:
    """Locks an entry, so that only one rank of a host compiles it, unless that one stalls."""
    with suppress(OSError):  # not every network file system has locks
        for _ in range(round(_PATIENCE_SECONDS / _POLL_SECONDS)):
            with suppress(BlockingIOError):
                return fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if cancelled.wait(_POLL_SECONDS):
                raise CancelledError


def _file(folder: int, name: str, flags: int) -> BinaryIO:
    """Opens an entry, after removing it if another user could have written it."""
    with suppress(FileNotFoundError):
        status = os.lstat(name, dir_fd=folder)
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if not (is_private and stat.S_ISREG(status.st_mode)):
            os.unlink(name, dir_fd=folder)
    return open(os.open(name, flags, 0o600, dir_fd=folder), "r+b", buffering=0)


def _name(compiler: Compiler, text: str) -> str:
    return hashlib.sha256(f"{compiler.identity}\n{text}".encode()).hexdigest()


def _digest(name: str, contents: bytes) -> bytes:
    """An entry's digest. It covers the name, so that one kernel cannot pass for another."""
    return hashlib.sha256(name.encode() + contents).digest()
