"""Training on small data with no settings for steps, and what "auto" means otherwise."""

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fastfm.train import CTRClassifier, FMRegressor, labels, search, solver
from fastfm.train.settings import for_steps
from tests.train.clicks import click_log, clicks_at, tagged

X, y = click_log()
VALIDATION = click_log(seed=1)


@pytest.mark.parametrize(
    "setting",
    [
        {"optimizer": "adam"},
        {"batch_size": 512},
        {"epochs": 100},
        {"l2": 0},
        {"learning_rate": 0.01},
        {"eval_every": 2},
        {"patience": 3},
        {"model": "fwfm"},
    ],
    ids=str,
)
def test_a_setting_for_steps_gets_steps(setting):
    model = CTRClassifier(random_state=0, **setting).fit(X[:100], y[:100])
    assert model.history_[0]["step"] == setting.get("eval_every", 1)


def test_large_data_gets_steps_on_larger_batches(monkeypatch):
    params = CTRClassifier().get_params()
    assert [for_steps(params, rows)["batch_size"] for rows in (10, 60_000, 250_000, 10**9)] == [
        512,
        1024,
        4096,
        4096,
    ]
    assert for_steps(params | {"batch_size": 100}, 10**9)["batch_size"] == 100
    monkeypatch.setattr(search, "_MOST_ROWS", 599)
    assert CTRClassifier(random_state=0).fit(X, y).history_[0]["step"] == 2


def test_an_eval_set_chooses_the_penalties():
    model = CTRClassifier(random_state=0).fit(X, y, VALIDATION)
    loss = log_loss(VALIDATION[1], model.predict_proba(VALIDATION[0]))
    assert loss == pytest.approx(model.history_[model.best_index_]["logloss"], abs=1e-6)
    assert loss < model.history_[0]["logloss"]


def test_folds_share_no_row_and_hold_each_class():
    clicks = np.arange(200) < 4
    folds = labels.folds(clicks, 0.1, np.random.default_rng(0))
    assert len(folds) == 3 and np.sum(folds, 0).max() == 1
    assert all(clicks[held].sum() == 1 and 18 <= held.sum() <= 21 for held in folds)


def test_neighbouring_bins_are_alike():
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(-2, 2, 500), np.linspace(-1.9, 1.9, 100)
    model = FMRegressor(random_state=0).fit({"x": x}, x**2 + rng.normal(size=500))
    # A bin's own mean would be off by 0.25.
    assert np.sqrt(np.mean((model.predict({"x": grid}) - grid**2) ** 2)) < 0.2


def test_bags_and_sparse_rows_are_solved_too():
    test, clicks = tagged(seed=1)
    truth = roc_auc_score(clicks, [("t0" in bag) - ("t1" in bag) for bag in test.tags])
    model = CTRClassifier(random_state=0).fit(*tagged())
    assert roc_auc_score(clicks, model.decision_function(test)) > truth - 0.03
    rng = np.random.default_rng(0)
    dense = rng.uniform(-1, 1, (1500, 4))
    matrix, clicks = scipy.sparse.csr_array(dense), clicks_at(8 * dense[:, 0] * dense[:, 1], rng)
    model = CTRClassifier(random_state=0).fit(matrix[:500], clicks[:500])
    assert roc_auc_score(clicks[500:], model.decision_function(matrix[500:])) > 0.8


def test_the_callers_torch_mode_changes_nothing():
    plain = CTRClassifier(random_state=0, device="cpu").fit(X, y, VALIDATION)
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = CTRClassifier(random_state=0, device="cpu").fit(X, y, VALIDATION)
    np.testing.assert_array_equal(inside.predict_proba(X), plain.predict_proba(X))


def test_ctrl_c_keeps_the_best_trial(monkeypatch):
    solve, calls = solver.Solver.solve, iter(range(3))

    def interrupted(*given):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return solve(*given)

    monkeypatch.setattr(solver.Solver, "solve", interrupted)
    with pytest.warns(UserWarning, match="interrupted after 3 trials"):
        model = CTRClassifier(random_state=0).fit(X, y, VALIDATION)
    best = min(entry["logloss"] for entry in model.history_)
    assert log_loss(VALIDATION[1], model.predict_proba(VALIDATION[0])) == pytest.approx(best, abs=1e-6)
