"""Generated click logs. Most tests share one shape, as each new one compiles kernels on a GPU."""

import numpy as np
import pandas as pd

from fastfm.train import CTRClassifier, FMRegressor

QUICK = dict(dim=4, epochs=4, batch_size=64, learning_rate=0.02, bins=8, random_state=0)


def click_log(rows=600, seed=0):
    """Text, integers and fractions, each with gaps but `user`; `site` and `price` decide the clicks."""
    rng = np.random.default_rng(seed)
    site, price = rng.integers(6, size=rows), rng.lognormal(size=rows).round(2)
    frame = pd.DataFrame(
        {
            "site": np.where(site == 5, None, np.array([f"site {n}" for n in site], object)),
            "user": rng.integers(20, size=rows),
            "price": np.where(rng.random(rows) < 0.1, np.nan, price),
            "hour": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(4, size=rows)),
        }
    )
    return frame, (rng.logistic(size=rows) < 4 * (site % 2) - 2 + np.log(price)).astype(int)


def quick(model="fm", **options):
    return CTRClassifier(model, **QUICK | options)


def assert_same_predictions(first, second, X):
    # A GPU adds gradients in any order, so two fits differ by rounding there.
    atol = 2e-3 if first.model_.bias.is_cuda else 1e-6
    np.testing.assert_allclose(first.predict_proba(X), second.predict_proba(X), rtol=0, atol=atol)


def clicks_at(logits, rng):
    return (rng.logistic(size=len(logits)) < logits).astype(int)


def incomes(rows, seed=0):
    """Log-normal amounts, and clicks that follow them with an AUC of about 0.86."""
    rng = np.random.default_rng(seed)
    income = rng.lognormal(10.5, 0.8, rows)
    return income, clicks_at(2.6 * (np.log(income) - 10.5), rng)


def tagged(rows=600, seed=0):
    """`click_log`'s columns and up to four `tags`, of which "t0" and "t1" decide the clicks."""
    rng = np.random.default_rng(seed)
    tags = [[f"t{n}" for n in rng.permutation(8)[: rng.integers(5)]] for _ in range(rows)]
    logits = np.array([4 * ("t0" in bag) - 4 * ("t1" in bag) for bag in tags])
    return click_log(rows, seed)[0].assign(tags=tags), clicks_at(logits, rng)


def quick_regressor(model="fm", **options):
    return FMRegressor(model, **QUICK | options)
