"""Tables of clicks, public and generated, and the one-hot logistic regression to beat on them."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, StandardScaler

TEST_ROWS = 10_000  # of a generated set


def clicks(X, logits, rng):
    """Training rows and labels, then test rows and labels."""
    X, y = pd.DataFrame(X), rng.logistic(size=len(logits)) < logits
    return X[:-TEST_ROWS], y[:-TEST_ROWS], X[-TEST_ROWS:], y[-TEST_ROWS:]


def categories(seed, rows, sizes, alone, together, bias=0.0, skew=0.0):
    """`alone` and `together` are the spreads of the first-order part of the logit, and of the pairs' part."""
    rng, rows, X = np.random.default_rng(seed), rows + TEST_ROWS, {}
    first, second, total = np.zeros(rows), np.zeros(rows), np.zeros((rows, 3))
    for field, size in enumerate(sizes):
        odds = 1 / np.arange(1, size + 1) ** skew
        ids = rng.choice(size, rows, p=odds / odds.sum())
        vectors = rng.normal(size=(size, 3))[ids]
        vectors -= vectors.mean(0)  # so that pairs add nothing that a linear model could find
        first += rng.normal(size=size)[ids]
        second += (total * vectors).sum(1)
        total += vectors
        X[f"c{field}"] = np.char.add("v", ids.astype(str))
    logits = alone * (first - first.mean()) / first.std() + together * second / second.std()
    return clicks(X, bias + logits, rng)


def numbers(seed, rows, together):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows + TEST_ROWS, 10))
    pairs = X[:, 0] * X[:, 1] - X[:, 2] * X[:, 3]
    return clicks(X, X @ rng.normal(0, 0.4, 10) + together * pairs, rng)


LARGE = (20_000, 3000, 300, 30, 10, 5)
GENERATED = {
    "user-item": partial(categories, rows=30_000, sizes=(2000, 500), alone=0.8, together=1.5, skew=0.9),
    "rare-class": partial(
        categories, rows=20_000, sizes=(5, 10, 20, 30, 50), alone=0.8, together=1, bias=-3.7
    ),
    "plateau": partial(categories, rows=20_000, sizes=(300, 300, 10), alone=0.3, together=2),
    "no-pairs": partial(categories, rows=5000, sizes=(5, 20, 100, 1000), alone=1, together=0, skew=0.7),
    "few-rows": partial(categories, rows=400, sizes=(3, 4, 5, 6), alone=1, together=1.5),
    "few-rows-no-pairs": partial(categories, rows=400, sizes=(3, 4, 5, 6), alone=1, together=0),
    "dense": partial(numbers, rows=3000, together=0.7),
    "dense-no-pairs": partial(numbers, rows=3000, together=0),
    "large-no-pairs": partial(categories, rows=250_000, sizes=LARGE, alone=1, together=0, bias=-1.5, skew=1),
    "large": partial(categories, rows=250_000, sizes=LARGE, alone=0.8, together=1, bias=-1.5, skew=1.0),
}


def split(frame, label):
    X, y, cut = frame.drop(columns=label), frame[label], len(frame) * 4 // 5
    return X[:cut], y[:cut], X[cut:], y[cut:]


def criteo(folder):
    return split(pd.read_csv(folder / "criteo_10k.tsv.gz", sep="\t", header=None), 0)


def avazu(folder):
    return split(pd.read_csv(folder / "avazu_10k.csv.gz").drop(columns="id"), "click")


def adult(folder):
    train = pd.read_csv(folder / "adult.data.gz", header=None)
    test = pd.read_csv(folder / "adult.test.gz", header=None, skiprows=1)
    return train.drop(columns=[2, 14]), train[14], test.drop(columns=[2, 14]), test[14].str.rstrip(".")


PUBLIC = {"criteo": criteo, "avazu": avazu, "adult": adult}


def scores(model, X, y, test, labels):
    """AUC and log loss."""
    chances = model.fit(X, y).predict_proba(test)[:, 1]
    return roc_auc_score(labels, chances), log_loss(labels, chances)


def logistic_scores(X, y, test, labels):
    """The best AUC and the best log loss on the test rows, of C = 0.1 and 1 and of each encoding."""
    if (X.dtypes == "float64").all():
        bins = KBinsDiscretizer(10, quantile_method="averaged_inverted_cdf")
        everything = list(range(X.shape[1]))
        encoders = [
            StandardScaler(),
            make_column_transformer((StandardScaler(), everything), (bins, everything)),
        ]
    else:
        encoders, X, test = [OneHotEncoder(handle_unknown="ignore")], X.map(str), test.map(str)
    models = [
        make_pipeline(each, LogisticRegression(C=C, max_iter=1000)) for each in encoders for C in (0.1, 1)
    ]
    aucs, losses = zip(*(scores(model, X, y, test, labels) for model in models), strict=True)
    return max(aucs), min(losses)
