"""The NumPy functions that accept a `gf.Array`. Importing this package registers them."""

from . import (  # noqa: F401
    contractions,
    elementwise,
    factorizations,
    joins,
    likes,
    selections,
    shapes,
    sorting,
    statistics,
)
