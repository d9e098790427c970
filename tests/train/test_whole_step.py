"""The compiled training step against the one that autograd takes."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from fastfm.kernels.cpu import step, threads
from fastfm.train import CTRClassifier, FMRegressor, learner


@pytest.mark.parametrize(
    ("estimator", "model", "optimizer", "options"),
    [
        *((CTRClassifier, "fm", optimizer, {"l2": 0.01}) for optimizer in learner.OPTIMIZERS),
        (CTRClassifier, "fm", "adam", {"buckets": 300}),  # columns share rows
        (CTRClassifier, "ffm", "adam", {"dim": 3}),
        (FMRegressor, "fm", "adagrad", {}),
    ],
)
def test_it_learns_what_autograd_does(monkeypatch, request, estimator, model, optimizer, options):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.zipf(1.3, (500, 5)) % 400).map("v{}".format)
    labels, weights = rng.integers(2, size=500), rng.random(500)
    settings = dict(optimizer=optimizer, batch_size=32, epochs=2, patience=None, init_scale=0.1, device="cpu")

    def fit():
        fitted = estimator(model, random_state=0, **settings, **options).fit(
            frame, labels, sample_weight=weights
        )
        return fitted.model_.state_dict(), [entry["loss"] for entry in fitted.history_]

    calls, call = [], step.WholeStep.__call__
    monkeypatch.setattr(step.WholeStep, "__call__", lambda *given: calls.append(call(*given)))
    compiled = fit()
    monkeypatch.setattr(learner, "whole_step", lambda *given: None)
    torch.testing.assert_close(compiled, fit(), rtol=1e-4, atol=1e-5)
    assert len(calls) == 30  # the short batch of each epoch goes through autograd
