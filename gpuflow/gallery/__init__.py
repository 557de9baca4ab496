"""Model problems, made from a seed. `gallery.by_name("poisson2d:1024")` is `poisson2d(1024)`.

A *weighted* matrix is a graph Laplacian with a uniform (0.5, 1.5) weight on each edge, plus 1e-4 on
the diagonal. It is positive definite, and its values do not repeat.

All are float64. All but the mesh are made by the workers, and are the same however many workers
there are.
"""

from .problems import (
    anisotropic,
    by_name,
    convection,
    diffusion3d,
    diffusion27,
    elasticity,
    mesh2d,
    poisson2d,
    reservoir,
    rigid_motions,
    rmat,
)

__all__ = [
    "anisotropic",
    "by_name",
    "convection",
    "diffusion3d",
    "diffusion27",
    "elasticity",
    "mesh2d",
    "poisson2d",
    "reservoir",
    "rigid_motions",
    "rmat",
]


def __dir__() -> list[str]:
    return __all__
