"""Points out ids that were read as they are written, but may have been meant otherwise."""

from collections.abc import Iterator

import numpy as np

_FORMATTED_INTEGER = r"-?\d+\.0+|-?\d{1,3}(?:[,. ]\d{3})+"


def notes_on(nodes: np.ndarray) -> Iterator[str]:
    if nodes.dtype.kind == "i":
        return
    import pandas as pd

    ids = pd.Series(nodes, dtype="string[pyarrow]")
    plain = ids.str.normalize("NFKC").str.lower().str.strip().str.rstrip(".")
    if (repeats := plain[plain.duplicated()]).size:
        one, other = ids[plain == repeats.iloc[0]].iloc[:2]
        yield (
            f"{len(repeats):,} id(s) differ from another only in letter case, width, spaces or a "
            f"final point, and are separate nodes, such as {one!r:.40} and {other!r:.40}"
        )
    formatted = plain.str.fullmatch(_FORMATTED_INTEGER)
    if formatted.any() and (formatted | plain.str.fullmatch(r"-?\d+")).all():
        example = ids[formatted].iloc[0]
        yield f"{example!r:.40} is not a plain integer, so the ids are kept and sorted as text"
