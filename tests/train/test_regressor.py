"""A numeric target: its units, its metrics, chunks and the file."""

import pickle

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

from fastfm.train import CTRClassifier, FMRegressor
from tests.train.clicks import click_log, quick, quick_regressor


def ratings(seed):
    """Nearly all of the signal is in the pair of `site` and `user`."""
    frame = click_log(1500, seed)[0]
    pair = np.where(frame.site.isin(["site 0", "site 1", "site 2"]) == (frame.user < 10), 1, -1)
    return frame, 3 + pair + np.random.default_rng(seed).normal(0, 0.3, len(frame))


(X, y), TEST = ratings(0), ratings(1)


@pytest.fixture(scope="module")
def fitted():
    return quick_regressor().fit(X, y)


def test_learns_an_interaction(fitted):
    assert fitted.score(*TEST) > 0.85
    np.testing.assert_allclose(fitted.model_(*fitted.encode(X)).detach().cpu(), fitted.predict(X), atol=1e-5)


@pytest.mark.parametrize(("unit", "mean"), [(1e6, 1e12), (1e-9, 0)])
def test_the_units_of_the_target_change_nothing(fitted, unit, mean):
    model = quick_regressor().fit(X, y * unit + mean)
    np.testing.assert_allclose((model.predict(X) - mean) / unit, fitted.predict(X), atol=5e-3)


@pytest.mark.parametrize(
    ("metric", "score"), [("rmse", root_mean_squared_error), ("mae", mean_absolute_error)]
)
def test_the_history_is_in_the_targets_units(metric, score):
    weights = np.arange(1500) % 3 + 1
    model = quick_regressor(metric=metric).fit(X, 10 * y, (TEST[0], 10 * TEST[1], weights))
    final = score(10 * TEST[1], model.predict(TEST[0]), sample_weight=weights)
    assert final == pytest.approx(min(entry[metric] for entry in model.history_), rel=1e-5)
    assert model.history_[-1]["loss"] == pytest.approx(3**2, rel=0.3)


def test_noise_and_constants_get_their_mean():
    noise = np.random.default_rng(5).normal(7, 1, 300)
    np.testing.assert_allclose(
        quick_regressor(epochs=20).fit(X[:300], noise).predict(X), noise.mean(), atol=0.2
    )
    np.testing.assert_allclose(quick_regressor().fit(X[:50], [1e-6] * 50).predict(X), 1e-6, rtol=1e-9)


def test_a_first_chunk_of_one_row_does_not_fix_the_units(tmp_path):
    model, weights = quick_regressor().partial_fit(X[:1], 1e4 * y[:1]), np.arange(1500) % 2 + 1
    for _ in range(3):
        model.partial_fit(X, 1e4 * y, sample_weight=weights).save(tmp_path / "model")
    assert model.score(TEST[0], 1e4 * TEST[1]) > 0.85
    assert FMRegressor.load(tmp_path / "model").partial_fit(X, 1e4 * y).score(TEST[0], 1e4 * TEST[1]) > 0.85


def test_the_file(fitted, tmp_path):
    fitted.save(tmp_path / "ratings")
    for again in (FMRegressor.load(tmp_path / "ratings"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(again.predict(X), fitted.predict(X))
        assert again.get_params() == fitted.get_params()
    with pytest.raises(ValueError, match=r"read it with FMRegressor\.load"):
        CTRClassifier.load(tmp_path / "ratings")
    quick(epochs=1).fit(X, y > 3).save(tmp_path / "clicks")
    with pytest.raises(ValueError, match=r"read it with CTRClassifier\.load"):
        FMRegressor.load(tmp_path / "clicks")


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (None, "not missing, got nan at position 0"),
        ("good", "'good' .row 0. is not a number"),
        (1e200, "too large"),
    ],
)
def test_bad_targets_are_named(first, message):
    with pytest.raises(ValueError, match=message):
        quick_regressor().fit(X, [first, *y[1:]])


def test_a_classifiers_metric_is_refused():
    with pytest.raises(ValueError, match=r"^metric .*rmse"):
        quick_regressor(metric="auc").fit(X, y)
