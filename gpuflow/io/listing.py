"""Turns a path, URL, glob or folder into the files that a worker finds there."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem, make_path_posix
from fsspec.utils import infer_compression

from gpuflow.io import archives
from gpuflow.io.archives import Member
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
    member: Member | None = None
    """Within the file, if that is an archive."""

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Decompresses, if the name asks for it."""
        system, path = self._located()
        try:
            opened = system.open(path, compression=_compression(path))
        except (FileNotFoundError, PermissionError) as error:
            # For a URL, the cause tells a missing file from a refused connection.
            usual = "no such file" if isinstance(error, FileNotFoundError) else cause(error)
            raise self.unreachable(f"cannot be opened: {error.__cause__ or usual}") from error
        with opened:
            if self.member:
                with archives.open_member(opened, path, self.member.name) as member:
                    yield member
            else:
                yield opened

    def within(self, choose: Callable[[list[Member]], Member]) -> "File":
        """The chosen member if this is an archive, and otherwise the file itself."""
        path = self._located()[1]
        if not archives.is_archive(path):
            return self
        with self.open() as stream:
            found = archives.members(stream, path)
        member = found[0] if archives.is_zip(path) and len(found) == 1 else choose(found)
        return replace(self, name=f"{self.name}: {member.name}", member=member)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return read_up_to(stream, size)

    def is_packed(self) -> bool:
        return bool(self.member or _compression(self._located()[1]))

    def stored_size(self) -> int:
        """0 if it is not known."""
        system, path = self._located()
        with suppress(OSError):  # Opening the file says what is wrong.
            return system.size(path) or 0
        return 0

    def seekable_size(self) -> int:
        """0 if the file can only be read from its start."""
        return 0 if self.is_packed() else self.stored_size()

    def unreachable(self, problem: str) -> ValueError:
        advice = f"; the workers must be able to read it at {self.path or self.url}"
        return ValueError(problem + advice * self.on_cluster)

    def _located(self) -> tuple[fsspec.AbstractFileSystem, str]:
        system, path = fsspec.url_to_fs(self.url)
        return system, self.path or path


def _compression(path: str) -> str | None:
    if archives.is_zip(path):
        return None  # fsspec would take its first member, whichever that is.
    return "gzip" if path.lower().endswith(".tgz") else infer_compression(path)


def read_up_to(stream: IO[bytes], size: int) -> bytes:
    """A stream may hand out its bytes a few at a time."""
    data = bytearray()
    while len(data) < size and (more := stream.read(min(size - len(data), 2**20))):
        data += more
    return bytes(data)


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
