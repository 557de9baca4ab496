"""Turns a path, URL, glob or folder into the files that a worker finds there."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import infer_compression

from gpuflow.io.files import Location, cause


@dataclass(frozen=True)
class File:
    name: str
    """For messages."""
    url: str
    """What the caller gave, made absolute. It names the file system."""
    on_cluster: bool
    path: str | None = None
    """Within the file system, if the URL is a glob or a folder."""

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Decompresses, if the name asks for it."""
        system, path = self._located()
        try:
            opened = system.open(path, compression="infer")
        except (FileNotFoundError, PermissionError) as error:
            # For a URL, the cause tells a missing file from a refused connection.
            usual = "no such file" if isinstance(error, FileNotFoundError) else cause(error)
            raise self.unreachable(f"cannot be opened: {error.__cause__ or usual}") from error
        with opened:
            yield opened

    def head(self, size: int) -> bytes:
        """The first `size` bytes, which a stream may hand out a few at a time."""
        data = bytearray()
        with self.open() as file:
            while len(data) < size and (more := file.read(size - len(data))):
                data += more
        return bytes(data)

    def seekable_size(self) -> int:
        """0 if the file can only be read from its start."""
        system, path = self._located()
        return 0 if infer_compression(path) else system.size(path) or 0

    def unreachable(self, problem: str) -> ValueError:
        advice = f"; the workers must be able to read it at {self.path or self.url}"
        return ValueError(problem + advice * self.on_cluster)

    def _located(self) -> tuple[fsspec.AbstractFileSystem, str]:
        system, path = fsspec.url_to_fs(self.url)
        return system, self.path or path


def absolute(location: Location, on_cluster: bool) -> File:
    """The workers have their own working folder and home."""
    name = os.fspath(location)
    *wrappers, last = name.split("::")  # As in zip://edges.csv::graphs.zip
    protocol, path = fsspec.core.split_protocol(last)
    if protocol is None or protocol in LocalFileSystem.protocol:
        last = "file://" * bool(wrappers) + make_path_posix(path)
    return File(name, "::".join([*wrappers, last]), on_cluster)


def expand(given: File) -> list[File]:
    """In the order of their names, less those such as _SUCCESS and .part-0.crc."""
    system, root = fsspec.url_to_fs(given.url)
    if system.isfile(root):
        return [given]
    if system.isdir(root):
        top, matches = root, [root]
    elif magic := re.search(r"[^/]*[*?[]", root):
        top, matches = root[: magic.start()], system.glob(root)
    else:
        with given.open():  # Which says what is wrong.
            return [given]
    paths = {
        path
        for match in matches
        for path in system.find(match, on_error="raise")
        if not re.search(r"(^|/)[_.]", path.removeprefix(top))
    }
    if not paths:
        raise given.unreachable("no files were found")
    label = str if isinstance(system, LocalFileSystem) else system.unstrip_protocol
    return [replace(given, name=label(path), path=path) for path in sorted(paths)]
