"""The one record of what a worker has done."""

from dataclasses import dataclass


@dataclass
class Metrics:
    gangs: int = 0
    iterations: int = 0
    """Steps of innermost loops."""
    launches: int = 0
    """Kernels launched one by one, outside any replayed graph."""
    graphs_captured: int = 0
    graphs_replayed: int = 0
    kernels_compiled: int = 0
    kernels_from_disk: int = 0
    unit_rounds: int = 0
    unit_runs: int = 0
    """Rounds of ordered queues, and calls of their steps."""
    matrix_builds: int = 0
    matrix_hits: int = 0
    matrix_misses: int = 0
    """Uses of a matrix that had been evicted, and was built again."""
    matrix_evictions: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    bytes_staged: int = 0
    """Bytes of exchanges that went through host memory."""
    checkpoints: int = 0
    bytes_saved: int = 0
    bytes_prepared: int = 0
    """Bytes of matrices sent to the device for their first build; then `bytes_rebuilt`."""
    bytes_rebuilt: int = 0
    array_bytes: int = 0
    """What resident arrays hold now; and prepared matrices, in `matrix_bytes`."""
    matrix_bytes: int = 0
    budget_bytes: int = 0
