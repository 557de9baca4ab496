"""`gf.Matrix`, its constructors and its algebra. Those in `__all__` are SciPy's, as `gf.sparse`.

They accept SciPy's `format` argument, which has no effect.
"""

from .building import block_array, diags_array, eye_array, hstack, kron, tril, triu, vstack

__all__ = ["block_array", "diags_array", "eye_array", "hstack", "kron", "tril", "triu", "vstack"]


def __dir__() -> list[str]:
    return __all__
