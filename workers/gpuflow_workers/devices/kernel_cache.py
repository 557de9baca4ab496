"""Compiled kernels on disk, by source, flags and target. The folder can be deleted at any time."""

import fcntl
import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import dask.config
import platformdirs

from ..codegen.source import Code
from ..errors import Error


class Compiler(Protocol):
    identity: str
    """Differs whenever the same source would compile to something else."""

    def render(self, code: Code) -> str: ...
    def compile(self, text: str, target: Path) -> None: ...


def cache_directory() -> Path:
    configured = dask.config.get("gpuflow.cache-directory", None)
    return Path(configured).expanduser() if configured else platformdirs.user_cache_path("gpuflow")


def compiled(compiler: Compiler, code: Code) -> tuple[Path, bool]:
    """The binary's path, and whether it had to be compiled."""
    text = compiler.render(code)
    directory = cache_directory().absolute()
    path = directory / hashlib.sha256(f"{compiler.identity}\n{text}".encode()).hexdigest()
    if path.exists():
        return path, False
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        turn = path.with_suffix(".lock").open("a")
        drafts = tempfile.TemporaryDirectory(dir=directory)
    except OSError as error:
        remedy = "set gpuflow.cache-directory in Dask's config"
        raise Error(f"cannot keep kernels in {directory}: {error.strerror}; {remedy}") from error
    with turn, drafts as scratch:
        # The ranks of one host want the same kernels at the same time. One compiles each.
        with suppress(OSError):  # not every network file system has locks
            fcntl.flock(turn, fcntl.LOCK_EX)
        if path.exists():
            return path, False
        # Renamed into place, so that another worker never loads half a file.
        draft = Path(scratch, "kernel")
        compiler.compile(text, draft)
        draft.replace(path)
        path.with_suffix(".lock").unlink(missing_ok=True)
    return path, True
