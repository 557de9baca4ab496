"""A `gf.Matrix` as SciPy's tests expect a sparse array: eager, and with NumPy's arrays as results.

It inherits no operation from SciPy, so what is not passed to gpuflow here fails.
"""

import operator
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.sparse

import gpuflow as gf

calls = Counter()
"""The operations that gpuflow was asked for. Making a matrix and reading it do not count."""

_METHODS = """
    __abs__ __bool__ __getitem__ __matmul__ __neg__ __pow__ __rmatmul__ __truediv__
    astype conj conjugate copy count_nonzero diagonal dot max mean min multiply power sum transpose
    arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh sqrt
    tan tanh trunc
"""
_MAY_BE_DENSE = {
    **{f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "__add__": operator.add,
    "__radd__": operator.add,
    "__sub__": operator.sub,
    "__rsub__": lambda own, other: other - own,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


class Vector(np.ndarray):
    """What is a 1-D sparse array in SciPy is dense here."""

    def toarray(self):
        return np.asarray(self)


class Adapter(scipy.sparse.sparray):
    __array_ufunc__ = gf.Matrix.__array_ufunc__
    __iter__ = gf.Matrix.__iter__
    format, ndim = "csr", 2

    def __init__(self, matrix):
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def toarray(self):
        """Both ways to read a matrix must agree."""
        dense = self.matrix.toarray().compute()
        np.testing.assert_array_equal(self.matrix.to_scipy().toarray(), dense, strict=True)
        return dense

    nnz = size = property(lambda self: self.matrix.nnz)
    data = property(lambda self: self.matrix.data.compute())
    indices = property(lambda self: self.matrix.to_scipy().indices)
    indptr = property(lambda self: self.matrix.to_scipy().indptr)

    def asformat(self, *_):
        return self

    tocsr = tocsc = tocoo = todok = tolil = asformat

    def __setitem__(self, key, value):
        """Tests fill their operands so. Those of assignment itself are left out."""
        host = self.matrix.to_scipy().tolil()
        host[key] = value
        self.matrix = gf.csr(host)


def _inward(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_inward, x))
    return x.matrix if isinstance(x, Adapter) else x


def _outward(x):
    if isinstance(x, gf.Array):
        host = np.asarray(x.compute())
        return host.view(Vector) if host.ndim == 1 else host[()]
    return Adapter(x) if isinstance(x, gf.Matrix) else x


def _through(name, function):
    def call(*args, **options):
        calls[name] += 1
        return _outward(function(*_inward(args), **options))

    return call


def _times(matrix, other):
    """SciPy's `A * B` is spelled `A.multiply(B)` here."""
    is_entrywise = isinstance(other, gf.Matrix | np.ndarray | list) and np.ndim(other)
    return matrix.multiply(other) if is_entrywise else matrix.__mul__(other)


def _or_dense(name, matrix, other):
    """A result that is refused as dense must be dense. It then comes from `gf.Matrix.toarray`."""
    function, is_array = _MAY_BE_DENSE[name], isinstance(other, np.ndarray)
    try:
        result = getattr(matrix, name)(other)
        return result.toarray().compute() if is_array else result
    except (gf.InputError, TypeError) as error:
        is_sum = is_array and "a matrix adds to a matrix" in str(error)
        if not (is_sum or "would be dense" in str(error)):
            raise
    is_matrix = isinstance(other, gf.Matrix)
    assert is_sum or np.any(function(0, 0 if is_matrix else other))
    dense = function(matrix.toarray(), other.toarray() if is_matrix else other).compute()
    return dense if is_array else gf.csr(dense)


for _name in _METHODS.split():
    setattr(Adapter, _name, _through(_name, getattr(gf.Matrix, _name)))
for _name in _MAY_BE_DENSE:
    setattr(Adapter, _name, _through(_name, partial(_or_dense, _name)))
for _name in ("T", "mT", "real", "imag"):
    setattr(Adapter, _name, property(_through(_name, operator.attrgetter(_name))))
Adapter.__mul__ = Adapter.__rmul__ = _through("__mul__", _times)


def _made(container, source, *args, **options):
    """SciPy reads the constructor's arguments, and does no more."""
    source = source.matrix.to_scipy() if isinstance(source, Adapter) else source
    return Adapter(gf.csr(container(source, *args, **options)))


CONTAINERS = {
    format: partial(_made, getattr(scipy.sparse, f"{format}_array"))
    for format in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")
}
BUILDERS = SimpleNamespace(**{n: _through(n, getattr(gf.sparse, n)) for n in gf.sparse.__all__})
# The older functions take the same arguments, and SciPy tests much through them alone.
BUILDERS.eye, BUILDERS.bmat = BUILDERS.eye_array, BUILDERS.block_array
BUILDERS.diags = lambda diagonals, offsets=0, **options: BUILDERS.diags_array(
    diagonals, offsets=offsets, **options
)
