"""Default settings against simpler models."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fastfm.selfcheck.planted import planted_clicks
from fastfm.train import CTRClassifier, FMRegressor
from fastfm.train.network import MODELS
from zoo.tables import GENERATED, adult, avazu, criteo, logistic_scores, scores, split


def auc_of(model, X, y, test, labels):
    return roc_auc_score(labels, model.fit(X, y).decision_function(test))


@pytest.mark.parametrize("model", MODELS)
def test_beats_logistic_regression_on_planted_interactions(model):
    clicks = planted_clicks(8000)
    data = split(pd.DataFrame(clicks.ids.numpy()).assign(click=clicks.labels.numpy()), "click")
    linear = auc_of(make_pipeline(OneHotEncoder(), LogisticRegression()), *data)
    assert auc_of(CTRClassifier(model, epochs=25, random_state=0), *data) > linear + 0.15


@pytest.mark.parametrize(("read", "plain_pytorch"), [(criteo, 0.726), (avazu, 0.685), (adult, 0.927)])
def test_default_fm_matches_a_plain_pytorch_one(data_folder, read, plain_pytorch):
    data = read(data_folder)
    aucs = [auc_of(CTRClassifier(random_state=seed), *data) for seed in range(3)]
    assert np.mean(aucs) >= plain_pytorch - 0.005


def gains(data, model="fm"):
    """Over logistic regression, in AUC and in log loss."""
    return np.subtract(scores(CTRClassifier(model, random_state=0), *data), logistic_scores(*data)) * [1, -1]


@pytest.mark.parametrize("name", ["user-item", "rare-class", "plateau", "few-rows", "dense"])
def test_defaults_win_where_there_are_interactions(name):
    assert (gains(GENERATED[name](0)) > [0.02, 0.005]).all()


def test_a_default_ffm_wins_too():
    assert (gains(GENERATED["few-rows"](0), "ffm") > [0.02, 0.005]).all()


@pytest.mark.parametrize("name", ["no-pairs", "few-rows-no-pairs", "dense-no-pairs"])
def test_defaults_keep_up_where_there_are_none(name):
    assert (gains(GENERATED[name](0)) > -0.006).all()


def test_the_regressor_finds_a_line_in_200_rows():
    X, y = make_regression(2200, 10, n_informative=1, noise=20, random_state=42)
    ours, ridge = (
        model.fit(X[:200], y[:200]).score(X[200:], y[200:])
        for model in (FMRegressor(random_state=0), Ridge())
    )
    assert ours > ridge - 0.05 > 0.5
