"""What the emitter is told of a rank. All sizes and addresses in it are late."""

from typing import Any, Protocol

from ..contract.analyses import Analysis
from ..contract.ir import Var
from ..devices.base import Device
from ..language.typed import TypedFunction
from .ctext.source import Buffer
from .ctext.stand_ins import LateArray


class EmitContext(Protocol):
    device: Device
    has_peers: bool
    has_kernel_loops: bool
    """Whether any user's kernel in the plan has a loop."""

    def buffer(self, var: Var) -> Buffer: ...

    def parts(self, via: Analysis) -> dict[str, Any]:
        """Stand-ins for an analysis's "rows", or for its "inner" and "outer" part."""

    def table(self, via: Analysis, name: str) -> LateArray: ...

    def scratch(self, nbytes: Any) -> Buffer:
        """Adds a buffer. If it is no larger than a scalar, it starts as zero."""

    def faults(self, kernel: TypedFunction) -> Buffer:
        """Where a user's kernel says that it has failed."""

    def stop_address(self) -> int:
        """The address of the word that tells a user's kernel to stop."""

    def decide(self, late: Any) -> Any:
        """A late value in this run. The text is then used only for runs with that same value."""
