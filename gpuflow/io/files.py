"""Fetches a file's contents, and puts its name on whatever goes wrong with them."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import fsspec

from gpuflow_workers.errors import InputError

Location = str | os.PathLike[str]


class LineError(ValueError):
    """Keeps the number apart, as a block does not know how many lines come before it."""

    def __init__(self, line: int, rest: str, unit: str = "line") -> None:
        super().__init__(line, rest, unit)
        self.line, self.rest, self.unit = int(line), rest, unit

    def __str__(self) -> str:
        return f"{self.unit} {self.line}{self.rest}"

    def after(self, lines: int) -> "LineError":
        return LineError(self.line + lines, self.rest, self.unit)


@contextmanager
def naming(path: Location) -> Iterator[None]:
    """Turn a failure in the block into a one-line InputError that starts with the path."""
    try:
        yield
    except Exception as error:  # File systems, codecs and parsers share no narrower base.
        raise InputError(" ".join(f"{os.fspath(path)}: {cause(error)}".splitlines())) from error


def cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def read_bytes(path: Location) -> bytes:
    """The decompressed contents of a path or URL."""
    try:
        with fsspec.open(os.fspath(path), compression="infer") as file:
            data = file.read()
    except FileNotFoundError as error:
        # For a URL, the cause tells a missing file from a refused connection.
        raise ValueError(f"cannot be opened: {error.__cause__ or 'no such file'}") from error
    if not data:
        raise ValueError("the file is empty")
    return data


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8 text in which every line, the last included, ends in a line feed."""
    if b"\0" in data:
        raise ValueError("holds zero bytes, so it is binary, damaged or UTF-16; save it as UTF-8")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise LineError(line, " is not UTF-8 text; save the file as UTF-8") from error
    return text if text.endswith("\n") else text + "\n"


def line_at(text: str, offset: int) -> str:
    """The line that starts at `offset`, numbered and quoted for a message."""
    return str(error_at(text, offset, ""))


def error_at(text: str, offset: int, problem: str) -> LineError:
    content = text[offset : offset + 60].partition("\n")[0].strip()
    return LineError(text.count("\n", 0, offset) + 1, f" ({content!r}){problem}")
