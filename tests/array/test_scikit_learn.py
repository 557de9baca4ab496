"""Our arrays as scikit-learn's input give what NumPy's give."""

import importlib

import numpy as np
import pytest

import gpuflow as gf
from tests.conftest import on

pytestmark = on("cpu")
X = np.random.default_rng(0).random((30, 3))
Y, GUESS = (X[:, 0] > 0.5).astype(np.int64), (X[:, :2].sum(axis=1) > 1).astype(np.int64)


def named(path):
    pytest.importorskip("sklearn")
    module, name = path.split(".")
    return getattr(importlib.import_module(f"sklearn.{module}"), name)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("cluster.KMeans", {"n_clusters": 2, "random_state": 0}),
        ("decomposition.PCA", {"n_components": 2}),
        ("linear_model.LogisticRegression", {}),
        ("linear_model.LassoCV", {"alphas": 3}),
        ("preprocessing.StandardScaler", {"copy": False}),
    ],
)
def test_estimators(engine, path, options):
    def result(x, y):
        fitted = named(path)(**options).fit(x, y)
        return fitted.predict(x) if hasattr(fitted, "predict") else fitted.transform(x)

    x = gf.sync_in(X)
    assert np.allclose(result(x, gf.sync_in(Y)), result(X.copy(), Y))
    assert np.array_equal(x.compute(), X)


@pytest.mark.parametrize("name", ["accuracy_score", "roc_auc_score", "confusion_matrix"])
def test_metrics(engine, name):
    metric, weights = named(f"metrics.{name}"), X[:, 2]
    actual = metric(gf.sync_in(Y), gf.sync_in(GUESS), sample_weight=gf.sync_in(weights))
    assert np.allclose(actual, metric(Y, GUESS, sample_weight=weights))


def test_train_test_split(engine):
    split, y = named("model_selection.train_test_split"), gf.sync_in(Y)
    actual = split(gf.sync_in(X), y, stratify=y, random_state=0)
    for own, expected in zip(actual, split(X, Y, stratify=Y, random_state=0), strict=True):
        assert np.array_equal(own.compute(), expected)


def test_other_callers_are_still_refused(engine):
    with pytest.raises(TypeError, match="unique"):
        np.unique(gf.sync_in(Y))
