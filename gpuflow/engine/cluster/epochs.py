"""Decides when workers drop their links: their shared segments and NCCL's communicators."""


class Epochs:
    """A link joins one set of workers, and serves one epoch.

    All ends of a link must drop it together, so the scheduler decides, and each lease carries the
    epoch to its ranks.
    """

    def __init__(self) -> None:
        self._current = 0
        self._linked: set[tuple[str, ...]] = set()
        self._latest: dict[str, tuple[str, ...]] = {}
        """The workers of each open engine's latest lease, by the engine's prefix."""

    def for_lease(self, owner: str, members: tuple[str, ...]) -> int:
        """A new epoch begins once a link is of no more use, as after the cluster has grown."""
        self._latest[owner] = members
        if not self._linked.issubset(self._latest.values()):
            self.advance()
        self._linked.add(members)
        return self._current

    def advance(self) -> None:
        """A failed gang or a lost worker may have left a link in any state."""
        self._current += 1
        self._linked.clear()

    def forget(self, prefix: str) -> None:
        """The engines with this prefix have closed."""
        self._latest = {k: v for k, v in self._latest.items() if not k.startswith(prefix)}
