"""Finds and opens a member of a tar or zip archive, with nothing extracted to disk."""

import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from .limits import require_fits

MOST_MEMBERS = 10_000
_LARGEST_READ = 2**24
_NAMED_MEMBERS = 8


class ArchiveMember(NamedTuple):
    name: str
    size: int


class _SmallReads:
    """tarfile reads a long name or an extended header at once, whatever size it claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_READ:
            raise ValueError(f"the archive is damaged: one of its headers claims {size:,} bytes")
        return self.stream.read(size)


def is_archive(path: str) -> bool:
    return is_zip(path) or bool(re.search(r"\.(tgz|tar(\.(gz|bz2|xz))?)$", path, re.IGNORECASE))


def is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def members(stream: IO[bytes], path: str) -> list[ArchiveMember]:
    """The regular files, less hidden ones such as macOS adds. A tar comes decompressed."""
    if is_zip(path):
        entries = zipfile.ZipFile(stream).infolist()
        found = [
            ArchiveMember(each.filename, each.file_size) for each in entries if not each.is_dir()
        ]
    else:
        found = _tar_members(stream)
    return [each for each in found if not PurePosixPath(each.name).name.startswith(".")]


def _tar_members(stream: IO[bytes]) -> list[ArchiveMember]:
    found = []
    with _open_tar(stream) as archive:
        for count, each in enumerate(archive, 1):
            claim = f"its member {each.name!r:.80} declares {each.size:,} bytes"
            require_fits(each.offset_data + each.size, claim)
            if count > MOST_MEMBERS:
                raise ValueError(f"has more than {MOST_MEMBERS:,} members")
            if each.isfile():
                found.append(ArchiveMember(each.name, each.size))
    # Only at the end of the stream is its checksum compared.
    if len(stream.read(_LARGEST_READ)) == _LARGEST_READ:
        raise ValueError("the archive is damaged: it goes on after its last member")
    return found


@contextmanager
def _open_tar(stream: IO[bytes]) -> Iterator[tarfile.TarFile]:
    guarded: Any = _SmallReads(stream)
    try:
        with tarfile.TarFile(fileobj=guarded) as archive:
            yield archive
    except tarfile.TarError as error:
        raise ValueError(f"truncated, or not a tar archive: {error}") from error


@contextmanager
def open_member(stream: IO[bytes], path: str, name: str) -> Iterator[Any]:
    if is_zip(path):
        with zipfile.ZipFile(stream) as zipped, zipped.open(name) as member:
            yield member
    else:
        with _open_tar(stream) as archive:
            yield archive.extractfile(next(e for e in archive if e.name == name and e.isfile()))


def main_matrix(found: list[ArchiveMember]) -> ArchiveMember:
    """SuiteSparse keeps NAME/NAME.mtx beside NAME_b.mtx, NAME_coord.mtx and the like."""
    matrices = [each for each in found if each.name.lower().endswith(".mtx")]
    if not matrices:
        raise ValueError(f"holds no .mtx file{_choice_among(found)}")
    stems = [_stem(each) for each in matrices]
    companions = tuple(f"{stem}_" for stem in stems)
    named = [m for m, s in zip(matrices, stems, strict=True) if re.search(r"(^|/)(.+)/\2$", s)]
    main = named or [each for each in matrices if not _stem(each).startswith(companions)]
    if len(main) > 1:
        raise ValueError(f"holds several matrices{_choice_among(main)}")
    return main[0]


def right_hand_side(found: list[ArchiveMember]) -> ArchiveMember:
    matrix = main_matrix(found)
    for each in found:
        if each.name.lower() == f"{_stem(matrix)}_b.mtx":
            return each
    wanted = f"{PurePosixPath(matrix.name).stem}_b.mtx"
    raise ValueError(f"holds no right-hand side {wanted}{_choice_among(found)}")


def _stem(member: ArchiveMember) -> str:
    return member.name.lower().removesuffix(".mtx")


def _choice_among(found: list[ArchiveMember]) -> str:
    if not found:
        return ": it is empty"
    names = ", ".join(f"{each.name!r:.80}" for each in found[:_NAMED_MEMBERS])
    more = f" and {len(found) - _NAMED_MEMBERS:,} more" * (len(found) > _NAMED_MEMBERS)
    return f"; choose among {names}{more} with tar://MEMBER::ARCHIVE or zip://MEMBER::ARCHIVE"
