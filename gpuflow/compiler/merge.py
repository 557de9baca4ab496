"""Joins small independent kernels into one launch: the user's, the compiler's and halo packing.

The members of a launch share no memory, so none of them updates in place.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpuflow_workers.contract.ops.products import needs_halo
from gpuflow_workers.contract.plan import Kernel, Merged, Standalone

from .fuse import FusedLoop, Step

SMALL_ROWS = 1 << 15
"""A kernel with fewer rows than this on a rank takes a GPU less time to run than to launch."""
_CAPACITY = 256
"""The most equations and variables in a launch, which keeps its arguments within CUDA's 4 KiB."""

_REACH = 16
"""How many steps a kernel may move past, which keeps planning linear."""

Member = Kernel | Standalone


def merge(steps: Sequence[Step], ranks: int) -> list[Step]:
    """Moves each small kernel into the earliest group that it can reach after its inputs."""
    placed: list[Step | list[Member]] = []
    for step in steps:
        if isinstance(step, FusedLoop):
            placed.append(replace(step, steps=merge(step.steps, ranks)))
        elif not (isinstance(step, Member) and _is_mergeable(step, ranks)):
            placed.append(step)
        elif group := _reachable_group(step, placed):
            group.append(step)
        else:
            placed.append([step])
    return [_joined(step) if isinstance(step, list) else step for step in placed]


def _is_mergeable(kernel: Member, ranks: int) -> bool:
    """Whether a kernel may share a launch.

    An update in place may not, since members share no memory, and nor may a kernel that overlaps
    its halo.
    """
    if kernel.split and kernel.split.total > SMALL_ROWS * ranks:
        return False
    if isinstance(kernel, Standalone):
        return kernel.op.is_one_kernel
    return not any(
        e.lines or (e.is_update and not e.in_registers) or needs_halo(e) for e in kernel.equations
    )


def _reachable_group(kernel: Member, placed: list[Step | list[Member]]) -> list[Member] | None:
    reads, found = {var.id for var in kernel.reads}, None
    for earlier in reversed(placed[-_REACH:]):
        if not isinstance(earlier, list | Member):
            break
        group = earlier if isinstance(earlier, list) else [earlier]
        if any(var.id in reads for member in group for var in member.writes):
            break
        if group is earlier and sum(map(_weight, [*group, kernel])) <= _CAPACITY:
            found = group
    return found


def _weight(kernel: Member) -> int:
    return len(kernel.equations) + len(kernel.reads) + len(kernel.writes)


def _joined(group: list[Member]) -> Step:
    return Merged(tuple(group)) if len(group) > 1 else group[0]
