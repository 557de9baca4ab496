"""Where a reduction over the ranks costs more than the passes over a vector that avoid it.

The rule never looks at a clock, so that a result repeats bit for bit.
"""

from typing import Any

from ..call_settings import configured_choice
from ..engine.engine import current_backend

_EXTRA_PASSES = 2
_BYTES_A_SECOND = {"cpu": 10e9, "cuda": 2e12}
"""What one rank streams."""
_GPUS_A_HOST = 8
_MARGIN = 2
"""The reduction must cost this many times the passes, since all these figures are rough."""
_MOST_BYTES = 64e6
"""Of a vector on one rank, so that the further vectors take little of its memory."""


def takes_one_reduction(b: Any) -> bool:
    """Whether CG does, in each iteration, on the current engine."""
    asked = configured_choice("gpuflow.cg-reductions")
    if asked != "auto":
        return asked == 1
    backend = current_backend()
    below = break_even(getattr(backend, "transport", "solo"), backend.device, backend.ranks)
    return getattr(b, "nbytes", 0) < below


def break_even(transport: str, device: str, ranks: int) -> float:
    """The bytes of a vector, over all ranks, up to which saving a reduction pays."""
    if transport == "comms":  # measured, by examples/benchmarks/reductions.py
        seconds = 800e-6
    elif transport == "nccl":  # assumed, as in examples/benchmarks/gpu_model.py
        seconds = 15e-6 if ranks <= _GPUS_A_HOST else 40e-6
    else:
        return 0.0
    return ranks * min(seconds * _BYTES_A_SECOND[device] / (_EXTRA_PASSES * _MARGIN), _MOST_BYTES)
