"""SciPy sparse input."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fastfm.train import FMRegressor, estimator
from tests.train.clicks import click_log, quick, quick_regressor

rng = np.random.default_rng(0)
DENSE = rng.uniform(-1, 1, (1200, 12)) * (rng.random((1200, 12)) < rng.random((1200, 1)))
X, y = scipy.sparse.csr_array(DENSE), 3 * DENSE[:, 0] * DENSE[:, 1] + DENSE[:, 2]


@pytest.fixture(scope="module")
def fitted():
    return quick_regressor(epochs=8).fit(X, y)


def test_every_non_zero_meets_every_other(fitted):
    assert fitted.score(X, y) > 0.95
    vectors = np.concatenate([fitted.embeddings(column, [1]) for column in range(12)])
    constant, unit = fitted.predict(np.zeros((1, 12))), fitted.model_.unit
    expected = constant + DENSE @ (fitted.predict(np.eye(12)) - constant)
    for i, j in itertools.combinations(range(12), 2):
        expected += unit * (vectors[i] @ vectors[j]) * DENSE[:, i] * DENSE[:, j]
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-5)


def test_every_format_is_the_same_matrix(fitted, tmp_path):
    coo = X.tocoo()
    halves = scipy.sparse.coo_array((np.tile(coo.data / 2, 2), np.tile(coo.coords, 2)), X.shape)
    dump_svmlight_file(X, y, str(tmp_path / "rows"))
    for same in (halves, scipy.sparse.csc_matrix(X), DENSE, load_svmlight_file(tmp_path / "rows")[0]):
        np.testing.assert_allclose(fitted.predict(same), fitted.predict(X), atol=1e-6)
    assert fitted.predict(X[:0]).shape == (0,)


def test_large_values_are_scaled(tmp_path):
    amounts = X * np.r_[1e6, 50, np.ones(10)]
    quick_regressor(epochs=8).fit(amounts, y).save(tmp_path / "model")
    assert FMRegressor.load(tmp_path / "model").score(amounts, y) > 0.95


@pytest.mark.parametrize("sparse", [False, True])
def test_only_the_non_zeros_cost_anything(sparse, monkeypatch):
    monkeypatch.setattr(estimator, "prefers_sparse", lambda *_: sparse)
    wide = scipy.sparse.csr_array((X.data, X.indices.astype(np.int64) * 2**28, X.indptr), (1200, 2**32))
    model = quick_regressor(l2=1e-5).partial_fit(wide[:1], y[:1])
    for _ in range(6):
        model.partial_fit(wide, y)
    assert model.score(wide, y) > 0.9 and len(model.model_.model.linear.weight) <= 25
    unseen = scipy.sparse.csr_array(([5.0], ([0], [7])), (2, 2**32))
    assert len(set(model.predict(unseen))) == 1


def test_a_one_hot_pipeline():
    (frame, labels), columns = click_log(), ["site", "user"]
    pipeline = make_pipeline(OneHotEncoder(), quick()).fit(frame[columns], labels)
    assert pipeline.score(frame[columns], labels) > 0.8


def test_bad_input_is_named(fitted):
    with pytest.raises(ValueError, match=r"X has 5 features.*expecting 12.*n_features"):
        fitted.predict(X[:, :5])
    with pytest.raises(ValueError, match="got nan in row 1, column 3"):
        fitted.predict(scipy.sparse.csr_array(([np.nan], ([1], [3])), (2, 12)))
    with pytest.raises(ValueError, match='model must be "fm" for sparse input'):
        quick_regressor("ffm").fit(X, y)
    with pytest.raises(ValueError, match="numeric and categorical are for tables"):
        quick_regressor(numeric=[0]).fit(X, y)
    with pytest.raises(ValueError, match="pair_importance needs a model fitted on a table"):
        fitted.pair_importance(X)
