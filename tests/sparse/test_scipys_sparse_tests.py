"""SciPy's own tests of its sparse arrays, from its wheel, with ours in their place."""

import importlib.util
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatch
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

from gpuflow_workers.contract.dtypes import DTYPES, supported
from tests.conftest import long_only, on
from tests.sparse import scipy_adapter as adapter

FOLDER = Path(scipy.sparse.__file__).parent / "tests"
SORTED_FOR = "1.17."
"""The release of SciPy whose every test is in one of these tables."""

APPLY = """
    abs add add0 add_dense add_sub bad_index binop_custom_type binop_custom_type_with_shape
    binop_explicit_zeros block_creation bool bool_rollover comparisons_custom_type count_nonzero
    diagonal diags diags_array diags_bad diags_default diags_default_bad diags_dtype diags_empty
    diags_int diags_one_diagonal diags_vs_diag dot_scalar dtype_preservation
    dtype_preservation_empty_index dtype_preservation_empty_slice elementwise_multiply
    elementwise_multiply_broadcast elementwise_power ellipsis_fancy_bool ellipsis_fancy_slicing
    ellipsis_slicing empty_arithmetic eq eq_ne_different_shapes eye fancy_indexing
    fancy_indexing_boolean fancy_indexing_broadcast fancy_indexing_empty fancy_indexing_ndarray
    fancy_indexing_randomized fancy_indexing_regression_3087 fancy_indexing_sparse_boolean ge
    get_horiz_slice get_slices get_vert_slice getelement getnnz_axis gt hstack imag kron le lt
    matmat_dense matmat_sparse matmul matvec maximum_minimum mean mean_dtype mean_invalid_param
    minmax minmax_axis minmax_invalid_params missized_masking mu mul_custom_type mul_scalar
    multiple_ellipsis_slicing ne neg non_unit_stride_2d_indexing None_slicing numpy_mean numpy_sum
    pow radd real rmatvec rmul_scalar rmul_scalar_type_error rsub size_zero_matrix_arithmetic
    slicing_2 slicing_3 small_multiplication star_vs_at_sign_for_sparray_and_spmatrix sub sub_dense
    sum sum_dtype sum_invalid_params sum_mean_container_type transpose tril triu ufuncs
    unsorted_arithmetic vstack
""".split()  # noqa: SIM905
# These pass up to a part that does not apply, which must raise this error.
APPLY_UNTIL = {
    "diags_bad": "expected an array of numbers",  # an InputError, where SciPy has a TypeError
    "kron": "not two-dimensional",
    "minmax": "complex numbers have no minimum",
}
DO_NOT_APPLY = {
    "a gf.Matrix is immutable": """
        *assign* *_set set* *inplace* idiv_scalar imul_scalar resize eliminate_zeros sort_indices
        astype astype_immutable copy""",
    "results are new arrays, so there is no `out`": "sum_out mean_out toarray todense",
    "there are no sparse arrays of one axis, or of three": """
        *1d* *_ndim_exceptions *swapaxes *_dims minmax_container_type""",
    "one worker holds under 2**31 rows": "kron_large",
    "no entry is NaN or infinite": "nanminmax elementwise_divide",
    "there is one format, and no spmatrix": """
        *format* eye_one has_sorted_indices tobsr size_zero_conversions *_return_type
        *array_vs_matrix *_matrix_or_array""",
    "the dtype of indices is ours to choose": """
        *idx_dtype *int32_overflow""",
    "they test SciPy's constructors, which the adapter uses as they are": """
        constructor* from_* singleton_* invalid_shapes dtype_check empty""",
    "they read SciPy's texts, warnings or internals": """
        repr str str_maxprint diags_int_to_float64 numpy_minmax""",
    "a gf.Matrix lives on its engine, so it is not pickled or iterated over": "pickle iterator",
    "NumPy's ufuncs do not take a gf.Matrix, whose methods have their names": "unary_ufunc_*",
    "gpuflow has no such name": """
        argmax *nonzero reshape round trace expm inv solve find spdiags identity kronsum
        block_diag_* rand randn random_*""",
}
# Each small size compiles kernels of its own, so the usual run takes few tests to the CPU.
COMPILED = ("abs", "binop_explicit_zeros", "fancy_indexing_broadcast", "numpy_sum")
SLOW = ("slicing_3",)
# These ask for NumPy's very bits, from which a device's own functions may differ in the last ones.
ROUNDED = ("pow", "ufuncs")


class _Marks:
    """SciPy's own marks, such as `slow`, all become one that is registered and does nothing."""

    def __getattr__(self, name, marks=pytest.mark):
        is_pytests = name in ("filterwarnings", "parametrize", "skip", "skipif", "xfail")
        return getattr(marks, name if is_pytests else "fail_slow")


_ANY_WORDS = SimpleNamespace(match=lambda _: True)


@contextmanager
def _refused(kind):
    with pytest.raises((ValueError, TypeError) if kind is NotImplementedError else kind):
        yield _ANY_WORDS


def _raises(kind, function=None, /, *args, match=None, **options):
    """It checks the kind of error alone, since our messages have their own words."""
    if function is None:
        return _refused(kind)
    with _refused(kind):
        function(*args, **options)
    return _ANY_WORDS


def _assert_equal(actual, desired, *args, **options):
    """It expects the dtypes that we widen to."""
    if isinstance(actual, np.dtype):
        desired = supported(desired)
    np.testing.assert_equal(actual, desired, *args, **options)


def _loaded(name):
    """A copy of the module of our own, in which every sparse array is an adapter."""
    spec = importlib.util.spec_from_file_location(name.removeprefix("test_"), FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest, "mark", _Marks())
        # Decorators name the builders as the module loads.
        builders = vars(scipy.sparse._construct) | vars(adapter.BUILDERS)
        patch.setattr(scipy.sparse, "_construct", SimpleNamespace(**builders))
        spec.loader.exec_module(module)
    vars(module).update(
        {f"{format}_array": made for format, made in adapter.CONTAINERS.items()},
        construct=adapter.BUILDERS,
        _extract=adapter.BUILDERS,
        supported_dtypes=[dtype.type for dtype in DTYPES],
        sparse_formats=["csr"] * 2,  # some tests skip the first
        issparse=lambda x: isinstance(x, scipy.sparse.sparray),
        assert_equal=_assert_equal,
        assert_raises=_raises,
        pytest=SimpleNamespace(**vars(pytest) | {"raises": _raises}),
    )
    return module


def _names(holder):
    return {name.removeprefix("test_") for name in dir(holder) if name.startswith("test_")}


def _counted(name, test):
    @wraps(test)
    def run(*args, **options):
        adapter.calls.clear()
        until = APPLY_UNTIL.get(name)
        with pytest.raises(Exception, match=until) if until else nullcontext():
            test(*args, **options)
        assert adapter.calls.total(), "this test asked gpuflow for no operation"

    return run


def _selected(holder):
    """Its tests that apply, and None for the others, which hides them in a subclass."""
    tests = {name: getattr(holder, f"test_{name}") for name in sorted(_names(holder))}
    return {
        f"test_{name}": _counted(name, test) if name in APPLY else None
        for name, test in tests.items()
    }


base, construct, extract = map(_loaded, ("test_base", "test_construct", "test_extract"))
_containers = {f"{name}_container": staticmethod(made) for name, made in adapter.CONTAINERS.items()}
TestCSR = type("TestCSR", (base.TestCSR,), _selected(base.TestCSR) | _containers)
TestConstruct, TestExtract = (
    type(theirs.__name__, (theirs,), _selected(theirs))
    for theirs in (construct.TestConstructUtils, extract.TestExtract)
)
globals().update(_selected(construct))

pytestmark = on("reference", "cpu", "cuda")


@pytest.fixture(autouse=True)
def _on_an_engine(request, engine, monkeypatch):
    name = request.node.originalname.removeprefix("test_")
    if name in SLOW or (engine.device != "reference" and name not in COMPILED):
        long_only("minutes of compiling, or thousands of cases")
    if name in ROUNDED and engine.device != "reference":
        monkeypatch.setattr(
            base, "assert_array_equal", partial(np.testing.assert_allclose, rtol=2e-15)
        )
    if request.cls is TestCSR:
        TestCSR.init_class()


def test_each_of_scipys_tests_applies_or_has_a_reason():
    if not scipy.__version__.startswith(SORTED_FOR):
        pytest.skip(f"the tables are for SciPy {SORTED_FOR}")
    names = set().union(*map(_names, (TestCSR, TestConstruct, TestExtract, construct)))
    patterns = " ".join(DO_NOT_APPLY.values()).split()
    others = names - set(APPLY)
    assert set(APPLY) <= names
    assert not [name for name in others if not any(fnmatch(name, p) for p in patterns)]
    assert not [p for p in patterns if not any(fnmatch(name, p) for name in others)]
