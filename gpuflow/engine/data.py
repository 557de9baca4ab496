"""What a program's inputs can be, besides host arrays and functions."""

from dataclasses import dataclass

from scipy.sparse import csr_array

from gpuflow_workers.ir import Layout, Partition, Split


@dataclass(frozen=True, eq=False)
class Resident:
    """A token for a value on the devices. The value is freed when the token is."""

    key: str
    layout: Layout | None = None


@dataclass(frozen=True)
class Prepared:
    resident: Resident
    partition: Partition
    formats: tuple[dict[str, str], ...]
    """For each rank, the format of each part."""


@dataclass(eq=False)
class HostMatrix:
    """A canonical CSR matrix that nothing will change, prepared on first use."""

    csr: csr_array
    rows: Split
    columns: Split
    prepared: Prepared | None = None
