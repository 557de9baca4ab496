"""`gf.Matrix`, its constructors and its algebra. Those in `__all__` are SciPy's, as `gf.sparse`."""

from .building import block_array, diags_array, eye_array, hstack, kron, tril, triu, vstack

__all__ = ["block_array", "diags_array", "eye_array", "hstack", "kron", "tril", "triu", "vstack"]


def __dir__() -> list[str]:
    return __all__
