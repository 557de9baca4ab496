"""Graph algorithms, with the arguments and results of `scipy.sparse.csgraph`."""

from .components import connected_components
from .laplacians import laplacian
from .paths import dijkstra

__all__ = ["connected_components", "dijkstra", "laplacian"]


def __dir__() -> list[str]:
    return __all__
