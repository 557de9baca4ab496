"""Turns a path, URL, glob or folder into the files that a worker finds there.

Linked folders are followed, and each folder is read once. Names that start with `_` or `.` are
left out, except partitions such as `_day=1`, and so are an object store's folder markers.
"""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from gpuflow_workers.support import urls
from gpuflow_workers.support.urls import Redacted

from . import systems
from .files import cause
from .storage import File

# These are names such as _SUCCESS and .part-0.crc, and the objects that mark folders in a store.
# As in Spark, a folder such as _day=1 is a partition all the same.
_NOT_DATA = re.compile(r"(^|/)(\.|_[^/=]*(/|$))|/$|_\$folder\$$")
_PARTITION_FOLDER = re.compile(r"([^=]+)=.*")
# These tables keep the files of deleted rows, and only their logs say which files are live.
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}


class _LocalFolders(LocalFileSystem):
    """fsspec's own walk passes over linked folders, and those that it cannot read, in silence."""

    def ls(self, path: str, detail: bool = False, **options: Any) -> list[Any]:
        try:
            entries = super().ls(path, detail=True)
        except PermissionError as error:
            raise ValueError(f"the folder {path} cannot be read: {cause(error)}") from error
        found = []
        for entry in entries:
            name = Path(entry["name"])
            if entry["islink"] and name.is_dir():
                if any(map(name.samefile, name.parents)):
                    continue  # The link leads back up.
                entry["type"] = "directory"
            if not _NOT_DATA.search(name.name):
                found.append(entry if detail else entry["name"])
        return found


def expand(given: File) -> list[File]:
    """The files in the order of their names, each with the partition that its folders name."""
    with given.reaching():
        system, root = given.address.resolve()
        local = isinstance(system, LocalFileSystem)
        top, paths = _found(_LocalFolders() if local else system, root)
        if paths is None:
            return [replace(given, partition=_partition(Redacted(root), top))]
        _refuse_table_with_log(system, top, paths)
    if not paths:
        raise given.unreachable("no files were found")
    if local:  # A link may lead to a folder that is there already, as latest does to 2024.
        real = {(os.path.realpath(Path(p).parent), Path(p).name): p for p in reversed(paths)}
        paths = sorted(real.values())
    return [
        replace(
            given,
            name=path if local else Redacted(system.unstrip_protocol(path)),
            path=Redacted(systems.percent_encoded(path) if urls.is_web(path) else path),
            partition=_partition(path, top),
        )
        for path in paths
    ]


def _found(system: AbstractFileSystem, root: str) -> tuple[str, list[str] | None]:
    """The folder that the search starts from, and its files. None says that `root` is the file."""
    if urls.is_web(root):  # A server has no folders, though fsspec can follow a page's links.
        magic = re.search(r"(?<=[^/]/)[^/]*[*[]", root)
        if not magic or "?" in root or system.isfile(root):
            return posixpath.dirname(Redacted(root)), None
        top, matches = root[: magic.start() - 1], system.glob(root)
    elif _is_folder(system, root):
        top, matches = root, system.find(root)
    elif glob.has_magic(root) and not system.isfile(root):
        top, matches = _globbed(system, root)
    else:
        return posixpath.dirname(root), None
    folders = {folder for path in matches for folder in _folders_above(path)}
    data = (path for path in matches if not _NOT_DATA.search(path.removeprefix(top)))
    return top, sorted(set(data) - folders)


def _is_folder(system: AbstractFileSystem, path: str) -> bool:
    try:
        info = system.info(path)
    except FileNotFoundError:
        return False
    # In a store, an empty object may have the name of a folder, to mark it.
    return info["type"] == "directory" or (info["size"] == 0 and system.isdir(path))


def _globbed(system: AbstractFileSystem, pattern: str) -> tuple[str, list[str]]:
    """A folder that exists, such as br[1], is itself and no pattern."""
    above = _folders_above(pattern)
    top = next((each for each in above if not glob.has_magic(each) or system.isdir(each)), "")
    if glob.has_magic(top):
        below = pattern.removeprefix(top)
        depth = None if "**" in below else below.count("/")
        fits = re.compile(re.escape(top) + glob_translate(below)).match
        entries = system.find(top, maxdepth=depth, withdirs=True, detail=True)
        matches = {path: entry for path, entry in entries.items() if fits(path)}
    else:
        matches = system.glob(pattern, detail=True)
    folders = {path for path, entry in matches.items() if entry["type"] == "directory"}
    files = [path for path in matches if path not in folders]
    for folder in folders:
        if folders.isdisjoint(_folders_above(folder)):
            files += system.find(folder)
    return top, files


def _folders_above(path: str) -> Iterator[str]:
    """The folders above a path, with the nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def _is_partition(folder: str) -> bool:
    return bool(_PARTITION_FOLDER.fullmatch(posixpath.basename(folder)))


def _partition(path: str, top: str) -> tuple[tuple[str, str | None], ...]:
    """Folders such as year=2024 count below `top`, and above it until one has another name."""
    within = takewhile(lambda f: len(f) > len(top) or _is_partition(f), _folders_above(path))
    folders = [posixpath.basename(each) for each in within if _is_partition(each)][::-1]
    if not folders:
        return ()
    import pyarrow as pa
    import pyarrow.dataset as ds

    keys = dict.fromkeys(unquote(folder.partition("=")[0]) for folder in folders)
    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    values = ds.get_partition_keys(hive.parse("/".join([*folders, ""])))
    return tuple((key, values.get(key)) for key in keys)


def _refuse_table_with_log(system: AbstractFileSystem, top: str, paths: list[str]) -> None:
    """Every folder that could be the root of such a table is looked at, even above `top`."""
    highest = next((each for each in _folders_above(f"{top}/") if not _is_partition(each)), "")
    parquet = (path for path in paths if path.endswith(".parquet"))
    folders = {each for path in parquet for each in _folders_above(path) if each >= highest}
    for folder in sorted(each for each in folders if not _is_partition(each)):
        kinds = [kind for log, kind in _TABLE_LOGS.items() if system.exists(f"{folder}/{log}")]
        if kinds := kinds or ["an Iceberg"] * _is_iceberg_data(system, folder):
            raise ValueError(
                f"belongs to {kinds[0]} table, whose files hold deleted rows too; "
                "read the table with its own library, and write its rows as plain Parquet"
            )


def _is_iceberg_data(system: AbstractFileSystem, folder: str) -> bool:
    metadata = posixpath.join(posixpath.dirname(folder), "metadata")
    beside = folder.endswith("/data") and system.exists(metadata)
    return beside and any(path.endswith(".metadata.json") for path in system.find(metadata))
