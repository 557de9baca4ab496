"""The one record of what a worker has done."""

from dataclasses import dataclass, fields


@dataclass
class Metrics:
    """Counters, and then from `array_bytes` on, gauges of the present state."""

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
    """Bytes of matrices sent to the device for a first build.

    Later builds count in the next field.
    """
    bytes_rebuilt: int = 0
    bytes_moved: int = 0
    """Bytes moved between kernels and the device's memory; see `costs`."""
    compute_seconds: float = 0
    """This and the next seven divide the time in gangs; see `activity`."""
    peer_seconds: float = 0
    host_seconds: float = 0
    feed_seconds: float = 0
    tap_seconds: float = 0
    copy_seconds: float = 0
    compile_seconds: float = 0
    prepare_seconds: float = 0

    array_bytes: int = 0
    """The bytes of resident arrays. The next two are of prepared matrices and the running plan."""
    matrix_bytes: int = 0
    working_bytes: int = 0
    budget_bytes: int = 0
    backup_bytes: int = 0
    """Host memory for checkpoints, and for backups of this worker's rows and another's."""
    rows: int = 0
    """This and the next two describe the latest plan that had a matrix or a loop."""
    entries: int = 0
    halo_bytes: int = 0
    queue_units: int = 0
    queue_capacity: int = 0
    feed_items: int = 0
    tap_items: int = 0


_NAMES = [field.name for field in fields(Metrics)]
GAUGES = frozenset(_NAMES[_NAMES.index("array_bytes") :])
