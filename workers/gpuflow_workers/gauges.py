"""Takes a loop's progress and residual from the scalars that the host reads of it anyway."""

from collections.abc import Sequence

import numpy as np

from .activity import Activity
from .frame import Frame
from .plan import Repeat

_ENDLESS = 1 << 53


def read_gauges(
    loops: Sequence[Repeat], iterations: int, frame: Frame, cells: np.ndarray, activity: Activity
) -> None:
    """After some more iterations of the last of the running loops."""
    *outer, loop = loops
    values = {name: frame.scalar(cells, var).item() for name, var in loop.gauges.items()}
    if not outer:
        steps = values.get("steps", values.get("most_steps"))
        activity.reach(values["count"], _known(steps), "most_steps" in values)
    if iterations and "residual" in values and not any("residual" in x.gauges for x in outer):
        reading = activity.reading
        reading.target, reading.is_nested = values.get("target"), bool(outer)
        reading.most_iterations = _known(values.get("most_iterations"))
        activity.plot(iterations, values["residual"])


def _known(count: int | None) -> int | None:
    return count if count is not None and count < _ENDLESS else None
