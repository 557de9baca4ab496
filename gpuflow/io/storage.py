"""Opens a file wherever it is stored, and however it is compressed or archived."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import fsspec
from fsspec.compression import compr

from gpuflow_workers.support.urls import Redacted

from . import archives, systems
from .archives import ArchiveMember
from .files import Location, cause, naming
from .limits import require_fits
from .systems import Address

CHUNK = 2**20
# A name says little: a URL may have none, and a server may unpack a .gz or pack a .csv.
_CODECS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0|\]\0\0",
    "zstd": rb"\(\xb5/\xfd",
    "lz4": rb'\x04"M\x18',
}
_ARROW_CODECS = ("zstd", "lz4")
"""fsspec's zstd may take a truncated file for a whole one. Arrow's cannot seek, but does notice."""


@dataclass(frozen=True)
class File:
    name: str
    """What messages call the file."""
    address: Address
    on_cluster: bool
    path: Redacted | None = None
    """The path within the file system, if the address is a glob or a folder."""
    partition: tuple[tuple[str, str | None], ...] = ()
    """The columns and values that folders such as year=2024 give to all its rows."""

    # The rest is known once the file is `examined`.
    codec: str | None = None
    stored_size: int = 0
    """0 if it is not known."""
    seekable: bool = True
    """Whether its server can start in the middle."""
    member: ArchiveMember | None = None
    """The member to read, if the file is an archive."""

    @property
    def own_name(self) -> str:
        """The file's name with its ending, and without any chain of URLs or query."""
        return self.member.name if self.member else Redacted(self._located()[1])

    def is_packed(self) -> bool:
        return bool(self.member or self.codec)

    def seekable_size(self) -> int:
        """0 if the file can only be read from its start."""
        return self.stored_size if self.seekable and not self.is_packed() else 0

    def examined(self, choose: Callable[[list[ArchiveMember]], ArchiveMember]) -> "File":
        """The file, ready to be read. For an archive, that is the chosen member."""
        system, path = self._located()
        with self.reaching():
            size = system.size(path) or 0
            file = replace(self, stored_size=size, seekable=systems.serves_ranges(system, path))
        start = file.head(16)
        codec = next((name for name, magic in _CODECS.items() if re.match(magic, start)), None)
        file, name = replace(file, codec=codec), self.own_name
        if not archives.is_archive(name):
            return file
        with file.open(seeking=True) as stream:
            found = archives.members(stream, name)
        member = found[0] if archives.is_zip(name) and len(found) == 1 else choose(found)
        return replace(file, name=f"{self.name}: {member.name}", member=member)

    @contextmanager
    def open(self, seeking: bool = False) -> Iterator[IO[bytes]]:
        """Its contents, decompressed. For `seeking`, it may first be copied to a local file."""
        system, path = self._located()
        with ExitStack() as stack:
            with self.reaching():
                stream = stack.enter_context(_opened(system, path, self.seekable))
            if self.codec in _ARROW_CODECS:
                import pyarrow as pa

                stream = stack.enter_context(pa.CompressedInputStream(stream, self.codec))
            if (seeking or self.member) and (not self.seekable or self.codec in _ARROW_CODECS):
                stream = _copied(stream, stack.enter_context(tempfile.TemporaryFile()))
            if self.codec and self.codec not in _ARROW_CODECS:
                stream = stack.enter_context(compr[self.codec](stream, mode="rb"))
            if self.member:
                member = archives.open_member(stream, Redacted(path), self.member.name)
                stream = stack.enter_context(member)
            yield stream

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return read_up_to(stream, size)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Says why the file could not be reached, if it cannot."""
        try:
            yield
        except FileNotFoundError as error:
            # For a URL, the cause tells a missing file from a refused connection.
            why = cause(error.__cause__) if error.__cause__ else "no such file"
            raise self.unreachable(f"cannot be opened: {why}") from error
        except Exception as error:
            # Each cloud's library has its own class for missing credentials.
            if not (isinstance(error, PermissionError) or "Credential" in type(error).__name__):
                raise
            advice = "; put credentials in fsspec's settings" * ("://" in self.address.url)
            elsewhere = ", or in every worker's environment" * bool(advice and self.on_cluster)
            raise self.unreachable(
                f"cannot be opened: {cause(error)}{advice}{elsewhere}"
            ) from error

    def unreachable(self, problem: str) -> ValueError:
        advice = f"; the workers must be able to read it at {self.path or self.address.url}"
        return ValueError(problem + advice * self.on_cluster)

    def _located(self) -> tuple[fsspec.AbstractFileSystem, str]:
        with self.reaching():
            system, path = self.address.resolve()
        return system, self.path.whole if self.path else path


def locate(location: Location, on_cluster: bool = False) -> File:
    """A file, folder or glob that nothing has looked at yet."""
    with naming(location):
        return File(Redacted(location), systems.address_of(location), on_cluster)


def _opened(system: fsspec.AbstractFileSystem, path: str, seekable: bool) -> Any:
    # The buffer fills a short read, which a codec would take for the end.
    return system.open(path) if seekable else io.BufferedReader(system.open(path, block_size=0))


def _copied(stream: IO[bytes], copy: IO[bytes]) -> IO[bytes]:
    while chunk := stream.read(CHUNK):
        copy.write(chunk)
        require_fits(copy.tell(), "it can only be read whole")
    copy.seek(0)
    return copy


def read_up_to(stream: IO[bytes], size: int) -> bytes:
    """A stream may hand out its bytes a few at a time."""
    data = bytearray()
    while len(data) < size and (more := stream.read(min(size - len(data), CHUNK))):
        data += more
    return bytes(data)
