"""Turns a file's bytes into text, and writes the messages for whatever is wrong with them."""

import io
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from gpuflow_workers.contract.errors import InputError
from gpuflow_workers.support.urls import Redacted, redact

Location = str | os.PathLike[str]


class LineError(ValueError):
    """An error whose line number can be corrected, since a block cannot know the lines above it."""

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
        named = InputError(" ".join(f"{Redacted(path)}: {cause(error)}".splitlines()))
        is_url = "://" in os.fspath(path)
        try:
            raise named from None if is_url else error
        finally:
            if is_url:  # The errors of a file system quote the whole URL.
                named.__context__ = None


def cause(error: BaseException) -> str:
    words = redact(str(getattr(error, "strerror", None) or error) or type(error).__name__)
    return f"truncated: {words}" if isinstance(error, EOFError) else words


def flags(**options: object) -> str:
    """Options for a message, as the command line and as Python spell them. `...` is any value."""
    shell, python = [], []
    for name, value in options.items():
        shown = value is not ...
        shell.append(f"--{name.replace('_', '-')}" + f" {shlex.quote(str(value))}" * shown)
        python.append(f"{name}=" + repr(value) * shown)
    return f"{(' and ' if ... in options.values() else ' ').join(shell)} ({', '.join(python)})"


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8 text in which every line, the last included, ends in a line feed."""
    if b"\0" in data:
        raise ValueError("has NUL bytes, so it is binary, damaged or UTF-16; save it as UTF-8 text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise LineError(line, " is not UTF-8 text; save the file as UTF-8") from error
    return text if text.endswith("\n") else text + "\n"


def whole_lines(start: bytes) -> bytes:
    """The start of a file, less a last line that may be cut, unless that is the only one."""
    return start[: max(start.rfind(b"\n"), start.rfind(b"\r")) + 1] or start


def line_at(text: str, offset: int) -> str:
    """The line that starts at `offset`, numbered and quoted for a message."""
    return str(error_at(text, offset, ""))


def error_at(text: str, offset: int, problem: str) -> LineError:
    content = text[offset : offset + 60].partition("\n")[0].strip()
    return LineError(text.count("\n", 0, offset) + 1, f" ({content!r}){problem}")
