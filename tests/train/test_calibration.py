"""Default probabilities: close to the true ones, and no worse than the base rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from fastfm.train import CTRClassifier, network
from tests.train.clicks import click_log, clicks_at, incomes, quick


@pytest.mark.parametrize("seed", [0, 1])
def test_two_sites_in_ten_click_often(seed):
    rng, rows = np.random.default_rng(seed), 10_000
    site, truth = rng.integers(10, size=rows), np.where(np.arange(10) < 2, 0.9, 0.05)
    model = CTRClassifier(random_state=seed).fit({"site": site}, rng.random(rows) < truth[site])
    np.testing.assert_allclose(model.predict_proba({"site": range(10)})[:, 1], truth, atol=0.06)
    assert "auc" in model.history_[0]


@pytest.mark.parametrize(
    ("rows", "weight", "bias"), [(2000, 0.1, 0), (2000, 0, 0), (300, 0, 0), (60, 0, 0), (2000, 0, -5.5)]
)
def test_weak_columns_do_no_harm(rows, weight, bias):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(rows + 5000, 28))
    y = clicks_at(weight * X.sum(1) + bias, rng)
    chances = CTRClassifier(random_state=2).fit(X[:rows], y[:rows]).predict_proba(X[rows:])
    assert log_loss(y[rows:], chances) < 1.01 * log_loss(y[rows:], np.full(5000, y[:rows].mean()))


def test_small_data_is_trained_far_enough():
    rng = np.random.default_rng(0)
    site, truth = rng.integers(4, size=3000), np.array([0.03, 0.2, 0.6, 0.97])
    model = CTRClassifier(random_state=0).fit({"site": site}, rng.random(3000) < truth[site])
    assert np.abs(model.predict_proba({"site": range(4)})[:, 1] - truth).mean() < 0.06


def test_a_barely_trained_model_is_scaled_up():
    rng = np.random.default_rng(0)
    flag = rng.integers(2, size=4000)
    model = quick(metric="auc", epochs=1, learning_rate=1e-3).fit(
        {"flag": flag}, clicks_at(3 * flag - 2, rng)
    )
    np.testing.assert_allclose(model.predict_proba({"flag": [0, 1]})[:, 1], expit([-2, 1]), atol=0.06)


@pytest.mark.parametrize(
    ("name", "options"), [*dict.fromkeys(network.MODELS).items(), ("deepfm", {"hidden": ()})]
)
def test_rescaling_the_weights_rescales_the_logits(name, options):
    X, y = click_log()
    model = quick(name, model_options=options, epochs=1, init_scale=0.3).fit(X, y)
    before = model.decision_function(X)
    network.rescale(model.model_, 2.5, -1)
    np.testing.assert_allclose(model.decision_function(X), 2.5 * before - 1, atol=1e-4)


def in_chunks(X, y, first):
    """The AUC and the log loss on the last 4,000 rows, after the rows `first` and then all the others."""
    model = CTRClassifier(random_state=0)
    for rows in (first, *np.arange(len(X) - 4000).reshape(-1, 2000)):
        model.partial_fit(X.iloc[rows], y[rows], classes=[0, 1])
    chances = model.predict_proba(X[-4000:])[:, 1]
    return roc_auc_score(y[-4000:], chances), log_loss(y[-4000:], chances)


@pytest.mark.parametrize("first", [36_315.15, 36_315, "?", None])
@pytest.mark.parametrize("digits", [0, 2])
def test_a_first_chunk_of_one_row_does_not_fix_the_bins(first, digits):
    income, y = incomes(16_000)
    X = pd.DataFrame({"income": pd.Series([first, *income[1:].round(digits)], dtype=object), "site": "a"})
    auc, loss = in_chunks(X, y, [0])
    assert auc > 0.84 and loss < 0.5


def test_a_first_chunk_without_a_click_does_not_fix_the_bias():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(30, size=(16_000, 8)))
    y = clicks_at(0.4 * rng.normal(size=(8, 30))[np.arange(8), X].sum(1) - 1, rng)
    skewed, fair = (in_chunks(X, y, first[:50]) for first in (np.flatnonzero(y == 0), np.arange(50)))
    np.testing.assert_allclose(skewed, fair, atol=0.01)
    assert skewed[0] > 0.7
