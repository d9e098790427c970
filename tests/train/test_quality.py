"""Default settings against simpler models."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fastfm.selfcheck.planted import planted_clicks
from fastfm.train import CTRClassifier
from fastfm.train.network import MODELS


def split(frame, label):
    X, y, cut = frame.drop(columns=label), frame[label], len(frame) * 4 // 5
    return X[:cut], y[:cut], X[cut:], y[cut:]


def auc_of(model, X, y, test, labels):
    return roc_auc_score(labels, model.fit(X, y).decision_function(test))


@pytest.mark.parametrize("model", MODELS)
def test_beats_logistic_regression_on_planted_interactions(model):
    clicks = planted_clicks(8000)
    data = split(pd.DataFrame(clicks.ids.numpy()).assign(click=clicks.labels.numpy()), "click")
    linear = auc_of(make_pipeline(OneHotEncoder(), LogisticRegression()), *data)
    assert auc_of(CTRClassifier(model, epochs=25, random_state=0), *data) > linear + 0.15


def criteo(folder):
    return split(pd.read_csv(folder / "criteo_10k.tsv.gz", sep="\t", header=None), 0)


def avazu(folder):
    return split(pd.read_csv(folder / "avazu_10k.csv.gz").drop(columns="id"), "click")


def adult(folder):
    train = pd.read_csv(folder / "adult.data.gz", header=None)
    test = pd.read_csv(folder / "adult.test.gz", header=None, skiprows=1)
    return train.drop(columns=[2, 14]), train[14], test.drop(columns=[2, 14]), test[14].str.rstrip(".")


@pytest.mark.parametrize(("read", "plain_pytorch"), [(criteo, 0.726), (avazu, 0.685), (adult, 0.927)])
def test_default_fm_matches_a_plain_pytorch_one(data_folder, read, plain_pytorch):
    data = read(data_folder)
    scores = [auc_of(CTRClassifier(random_state=seed), *data) for seed in range(3)]
    assert np.mean(scores) >= plain_pytorch - 0.005
