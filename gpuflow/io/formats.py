"""Tells the format of a file from its first bytes, and names those formats that are not read."""

import re
from enum import StrEnum


class FileFormat(StrEnum):
    """Each value completes "The file is ..."."""

    TEXT = "text"
    PARQUET = "Parquet"
    MARKET = "Matrix Market"
    HARWELL_BOEING = "Harwell-Boeing"
    MATLAB = "a MATLAB file"
    NPY = "a NumPy array"
    NPZ = "a NumPy archive"


START = 2**16
"""A file's format is judged from this many of its first bytes."""
BINARY = (FileFormat.PARQUET, FileFormat.MATLAB, FileFormat.NPY, FileFormat.NPZ)

_SIGNATURES = {
    FileFormat.PARQUET: rb"PAR1\x15",  # The last byte tells it from text whose first id is PAR1.
    FileFormat.MARKET: rb"(?is).{0,51}%matrixmarket",
    FileFormat.HARWELL_BOEING: (
        rb"(?i)[^\r\n]*[\r\n]+[ \d]{56,}[\r\n]+[rcpiq][suhzr][ae] {11}[ \d]{42}"
    ),
    FileFormat.MATLAB: rb"MATLAB 5\.0 MAT-file",
    FileFormat.NPY: rb"\x93NUMPY",
    FileFormat.NPZ: rb"PK\x03\x04",
}
_AS_TABLE = "save it as CSV or Parquet"
_AS_EDGES = "convert it to an edge list, as networkx.write_edgelist does"
_TEXT_START = rb"(?:\xef\xbb\xbf)?(?:\s|[%#].*\n)*+"
_NOT_READ = {
    rb"MATLAB 7\.3 MAT-file": "a MATLAB 7.3 file; save it with -v7, or as Matrix Market",
    rb"\x89HDF": "HDF5; load it with h5py",
    rb"(?s)PK\x03\x04.*?(xl/|opendocument\.spreadsheet)|\xd0\xcf\x11\xe0": (
        "a spreadsheet; save it as CSV"
    ),
    rb"ARROW1\0|FEA1\0": f"an Arrow or Feather file; {_AS_TABLE}",
    rb"(?i)" + _TEXT_START + rb"<(!doctype html|html)[\s>]": (
        "a web page; give the address of the file itself, with any credentials"
    ),
    _TEXT_START + rb"<(\?xml|graphml|gexf)[\s>]": f"XML, such as GraphML or GEXF; {_AS_EDGES}",
    rb"(?i)" + _TEXT_START + rb"\*(vertices +\d|network\b)": f"a Pajek graph; {_AS_EDGES}",
    _TEXT_START + rb"((Creator|Version) .*\n)*graph\s*\[\s": f"a GML graph; {_AS_EDGES}",
    _TEXT_START + rb"(strict )?(di)?graph\b[^,;\n]*\n?\{\s": f"a DOT graph; {_AS_EDGES}",
    _TEXT_START + rb'(\[\s*)?\{\s*"[^"\n]*"\s*:': f"JSON; {_AS_TABLE}",
}


def format_of(name: str, start: bytes) -> FileFormat:
    """Raises for a format that is known, but not read."""
    for signature, what in _NOT_READ.items():
        if re.match(signature, start[:START]):
            raise not_read(what)
    for format_, signature in _SIGNATURES.items():
        if re.match(signature, start[:START]):
            return format_
    # A file that has lost its signature must not pass for a table. MATLAB 4 never had one.
    if name.lower().endswith(".parquet"):
        return FileFormat.PARQUET
    if re.search(r"\.mtx(\.\w+)?$", name, re.IGNORECASE):
        return FileFormat.MARKET
    return (
        FileFormat.MATLAB
        if name.lower().endswith(".mat") and b"\0" in start[:20]
        else FileFormat.TEXT
    )


def not_read(what: str) -> ValueError:
    name, remedy = what.split("; ", 1)
    return ValueError(f"is {name}, which is not read; {remedy}")


def refuse_metis(name: str, start: bytes) -> None:
    """METIS has no signature: below the counts of nodes and edges, a line lists each node's own.

    This is asked only of text that has failed as a table, for the sake of the message.
    """
    rows = [line.split() for line in start[:START].splitlines() if not line.startswith(b"%")]
    whole = len(start) < START
    counts, *nodes = (rows if whole else rows[:-1]) or [[]]
    if not (2 <= len(counts) <= 4 and all(w.isdigit() for row in [counts, *nodes] for w in row)):
        return
    if re.search(r"\.(m?graph|metis)(\.\w+)?$", name, re.IGNORECASE):
        fits = True
    elif whole:
        ends = sum(map(len, nodes)) == 2 * int(counts[1]) or len(counts) > 2
        fits = ends and sum(map(bool, nodes)) <= int(counts[0]) <= len(nodes)
    else:
        fits = len({len(row) for row in nodes if row} - {len(counts)}) > 1
    if fits:
        raise not_read("a METIS graph; convert it to an edge list, or to Matrix Market")
