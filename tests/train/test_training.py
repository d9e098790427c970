"""How it trains: stopping, starting weights, optimizers, chunks and the GPU's loop."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fastfm.train import CTRClassifier, estimator, learner
from fastfm.train.network import INITS, MODELS
from tests.train.clicks import assert_same_predictions, click_log, quick

X, y = click_log()
VALIDATION = click_log(seed=1)
OVERFITS = dict(learning_rate=0.1, epochs=200)


@pytest.fixture(params=[False, True], ids=["dense", "sparse"])
def either_update(request, monkeypatch):
    monkeypatch.setattr(estimator, "prefers_sparse", lambda *_: request.param)


def interrupt_at(monkeypatch, step):
    call, calls = learner.Stepper.__call__, iter(range(step))

    def interrupted(self, rows):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        call(self, rows)

    monkeypatch.setattr(learner.Stepper, "__call__", interrupted)


@pytest.mark.parametrize(
    ("metric", "score", "best"), [("auc", roc_auc_score, max), ("logloss", log_loss, min)]
)
def test_stops_early_with_the_best_weights(metric, score, best):
    weights = np.arange(600) % 3 + 1
    model = quick(metric=metric, eval_every=7, patience=2, **OVERFITS).fit(X, y, (*VALIDATION, weights))
    scores = [entry[metric] for entry in model.history_]
    assert [entry["step"] for entry in model.history_] == list(range(7, 7 * len(scores) + 1, 7))
    assert scores[model.best_index_] == scores[-3] == best(scores)
    final = score(VALIDATION[1], model.predict_proba(VALIDATION[0])[:, 1], sample_weight=weights)
    assert final == pytest.approx(best(scores), abs=1e-6)


def test_stops_early_by_default_on_held_out_rows():
    model = quick(**OVERFITS).fit(X, y)
    assert [entry["epoch"] for entry in model.history_] == list(range(1, len(model.history_) + 1))
    assert len(model.history_) == model.best_index_ + 1 + math.ceil(200 / model.history_[0]["step"]) < 200


def test_the_last_steps_are_evaluated_too():
    model = quick(eval_every=1000).fit(X, y, eval_set=[VALIDATION])
    assert [(entry["epoch"], entry["step"]) for entry in model.history_] == [(4, 40)]


def test_without_patience_every_epoch_runs_on_every_row():
    model = quick(patience=None, learning_rate=1e-12).fit(X, y)
    assert [entry["step"] for entry in model.history_] == [10, 20, 30, 40]
    assert model.history_[-1]["loss"] == pytest.approx(log_loss(y, model.predict_proba(X)), abs=1e-6)


def test_probabilities_keep_improving_once_the_auc_is_perfect():
    labels = X.user < 10
    assert quick(epochs=20, patience=2).fit(X, labels).predict_proba(X[labels])[:, 1].min() > 0.9


def test_a_class_too_small_for_its_share_still_gives_a_row():
    model = quick().fit(X[:8], [0, 1] * 4)
    assert "logloss" in model.history_[0]
    with pytest.warns(UserWarning, match="a class has one row"):
        model = quick(epochs=30).fit(X[:50], np.arange(50) == 7)
    chances = model.predict_proba(X[:50])[:, 1]
    assert chances.argmax() == 7
    np.testing.assert_allclose(chances, 1 / 50, atol=0.01)


def test_ctrl_c_keeps_the_best_weights(monkeypatch):
    interrupt_at(monkeypatch, 105)
    with pytest.warns(UserWarning, match="interrupted after 105 steps; keeping the best"):
        model = quick(metric="logloss", patience=99, **OVERFITS).fit(X, y, VALIDATION)
    losses = [entry["logloss"] for entry in model.history_]
    assert log_loss(VALIDATION[1], model.predict_proba(VALIDATION[0])) == pytest.approx(min(losses), abs=1e-6)
    assert min(losses) < losses[-1]


def test_progress_bar(capsys):
    quick().fit(X, y)
    assert capsys.readouterr() == ("", "")
    quick(verbose=True).fit(X, y)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("loss=", "logloss=", "rows/s", "100%"))


@pytest.mark.parametrize("init", INITS)
def test_starting_weights(init):
    frame = X.assign(user=range(600))
    model = quick(init=init, init_scale=0.1, learning_rate=1e-12, epochs=1, patience=None).fit(frame, y)
    weight = model.model_.embedding.weight.detach()
    by_kind = {"uniform": 0.1 / 3**0.5, "normal": 0.1, "truncated": 0.088}
    by_kind |= {"xavier": (2 / (len(weight) + 4)) ** 0.5, "he": (2 / len(weight)) ** 0.5}
    std = by_kind[init.split("_")[0]]
    assert not weight[0].any()
    assert weight.std().item() == pytest.approx(std, rel=0.06)
    low, high = (1.6, 1.74) if "uniform" in init else (2.1, 2.28) if "truncated" in init else (2.7, 6)
    assert low < weight.abs().max() / std < high


def test_random_state_alone_decides():
    before = torch.get_rng_state()
    first = quick("deepfm", init="he_normal", device="cpu").fit(X, y).predict_proba(X)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    with torch.no_grad():
        same, other = (
            quick("deepfm", init="he_normal", device="cpu", random_state=n).fit(X, y) for n in (0, 1)
        )
    np.testing.assert_array_equal(same.predict_proba(X), first)
    assert np.abs(other.predict_proba(X) - first).max() > 0.01


@pytest.mark.parametrize("model", ["deepfm", "afm"])
def test_dropout_acts_in_steps_alone_and_follows_random_state(model, tmp_path):
    def train(dropout):
        options = dict(model_options={"dropout": dropout}, epochs=2, device="cpu")
        return quick(model, **options).fit(X, y, VALIDATION)

    before, first = torch.get_rng_state(), train(0.5)
    assert torch.equal(torch.get_rng_state(), before)
    assert log_loss(VALIDATION[1], first.predict_proba(VALIDATION[0])) == pytest.approx(
        first.history_[first.best_index_]["logloss"], abs=1e-6
    )
    torch.manual_seed(99)
    first.save(tmp_path / "model")
    for same in (train(0.5), CTRClassifier.load(tmp_path / "model", "cpu")):
        np.testing.assert_array_equal(same.predict_proba(X), first.predict_proba(X))
    assert np.abs(train(0).predict_proba(X) - first.predict_proba(X)).max() > 1e-3


def test_l1_leaves_weak_first_order_weights_at_zero(either_update):
    model = quick(optimizer="ftrl", learning_rate=0.1, l1=0.15).fit(
        X, X.site.isin(["site 1", "site 3", "site 4"])
    )
    weights = model.model_.linear(model.encode(X)[0])[:, :, 0]  # hour, price, site, user
    assert weights[:, 2].all() and (weights[:, 3] == 0).float().mean() > 0.8
    with pytest.raises(ValueError, match='l1 needs optimizer="ftrl"'):
        quick(l1=0.3).fit(X, y)


@pytest.mark.parametrize("optimizer", learner.OPTIMIZERS)
def test_each_optimizer_learns_at_its_own_rate(optimizer, either_update):
    model = quick(optimizer=optimizer, learning_rate=None, epochs=12, patience=None).fit(X, y)
    assert roc_auc_score(VALIDATION[1], model.decision_function(VALIDATION[0])) > 0.85


def test_l2_means_the_same_in_sparse_and_dense_updates(monkeypatch):
    frame, fits = X.assign(user=np.arange(600) % 300), []
    for sparse, l2 in ((False, 0.05), (True, 0.05), (True, 0)):
        monkeypatch.setattr(estimator, "prefers_sparse", lambda *_, sparse=sparse: sparse)
        fits.append(quick(optimizer="sgd", learning_rate=0.5, l2=l2, patience=None).fit(frame, y))
    assert_same_predictions(fits[0], fits[1], frame)
    assert fits[1].model_.linear.weight.norm() < 0.7 * fits[2].model_.linear.weight.norm()


def test_large_tables_get_sparse_updates():
    frame = X.assign(user=range(600))
    models = [quick(batch_size=size, epochs=1, device="cpu").fit(frame, y).model_ for size in (32, 512)]
    assert [model.linear.sparse for model in models] == [True, False]


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_nan_loss_is_named_and_keeps_the_earlier_fit(method, either_update):
    model = quick(optimizer="sgd").fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(FloatingPointError, match=r"NaN.*learning_rate"):
        getattr(model.set_params(learning_rate=1e30), method)(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_a_last_step_that_overflows_is_caught():
    with pytest.raises(FloatingPointError):
        quick(learning_rate=1e30, epochs=1, batch_size=600, patience=None).fit(X, y)


@pytest.mark.filterwarnings("ignore:training saw none")
def test_chunks_learn_values_that_arrive_late(either_update):
    model = quick()
    for chunk in range(6):
        frame, labels = click_log(seed=chunk + 2)
        model.partial_fit(
            frame.assign(site=frame.site + str(min(chunk, 3)), user=frame.user + 20 * chunk), labels
        )
    test, labels = VALIDATION
    assert roc_auc_score(labels, model.decision_function(test.assign(site=test.site + "3", user=-1))) > 0.87
    assert [(entry["epoch"], entry["step"]) for entry in model.history_] == [(n, 10 * n) for n in range(1, 7)]


def test_chunks_keep_the_optimizer_state_while_the_table_grows(either_update):
    model = quick(optimizer="adagrad").partial_fit(X, y)
    users = model._fitted.encoder.encode(X)[:, 3].tolist()
    first = model._fitted.moments["adagrad", "linear.weight"]["sum"].clone()
    model = pickle.loads(pickle.dumps(model)).partial_fit(X.assign(user=range(100, 700)), y)
    second = model._fitted.moments["adagrad", "linear.weight"]["sum"]
    assert len(second) > len(first) and first[users].all()
    assert torch.equal(second[users], first[users])


def test_an_interrupted_chunk_is_undone(monkeypatch, either_update):
    model = quick().partial_fit(X, y)
    untouched = copy.deepcopy(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 5)
        model.partial_fit(X.assign(user=X.user + 10), y)
    np.testing.assert_array_equal(model.predict_proba(X), untouched.predict_proba(X))
    assert_same_predictions(model.partial_fit(X, y), untouched.partial_fit(X, y), X)


def test_chunks_of_one_class_and_other_surprises():
    with pytest.raises(ValueError, match="pass `classes`"):
        quick().partial_fit(X[y == 0], y[y == 0])
    model = quick().partial_fit(X[y == 0], y[y == 0], classes=[1, 0]).partial_fit(X[y == 1], ["1"] * y.sum())
    assert model.classes_.tolist() == [0, 1]
    with pytest.raises(ValueError, match="classes must stay"):
        model.partial_fit(X, y, classes=[0, 2])
    with pytest.raises(ValueError, match=r"column 'hour'.*name it in `numeric`"):
        quick().partial_fit(*click_log(5000)).partial_fit(X.assign(hour=0.5), y)
    assert len(model.partial_fit(X.assign(site="1.5"), y).history_) == 3


@pytest.mark.parametrize("model", MODELS)
def test_a_replayed_step_matches_an_eager_one(gpu, model, either_update, monkeypatch):
    options = dict(optimizer="sgd", learning_rate=0.1, l2=1e-3, patience=None, epochs=2)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graphed = quick(model, **options).fit(X, y, sample_weight=y + 1)
    monkeypatch.setattr(learner, "_STEPS_FOR_A_GRAPH", math.inf)
    eager = quick(model, **options).fit(X, y, sample_weight=y + 1)
    assert len(replays) == 2 * 9 - 3
    assert graphed.history_[-1]["loss"] == pytest.approx(eager.history_[-1]["loss"], abs=1e-4)
    assert_same_predictions(graphed, eager, X)


def test_no_step_waits_for_the_gpu(gpu, either_update, monkeypatch):
    call = learner.Stepper.__call__

    def watched(self, rows):
        torch.cuda.set_sync_debug_mode("error" if self.graph else "default")
        try:
            call(self, rows)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    quick().fit(X, y)  # the short last batch may compile a kernel
    monkeypatch.setattr(learner.Stepper, "__call__", watched)
    assert quick().fit(X, y).score(X, y) > 0.75


@pytest.mark.parametrize("mode", ["autocast", "inference_mode", "no_grad"])
def test_the_callers_torch_mode_changes_nothing(mode, tmp_path):
    def train():
        quick("deepfm", optimizer="sgd", epochs=1).fit(X, y).save(tmp_path / "model")
        return CTRClassifier.load(tmp_path / "model")

    plain = train().partial_fit(X, y)
    device = plain.model_.bias.device.type
    with torch.autocast(device) if mode == "autocast" else getattr(torch, mode)():
        inside = train().partial_fit(X, y)
        chances = plain.predict_proba(X)
    np.testing.assert_allclose(chances, plain.predict_proba(X), rtol=0, atol=1e-6)
    assert_same_predictions(inside.partial_fit(X, y), plain.partial_fit(X, y), X)


@pytest.mark.parametrize("numeric", [None, "price"])
def test_a_column_that_starts_empty_is_binned_once_it_has_values(numeric):
    model = quick(numeric=numeric).partial_fit(X.assign(price=np.nan), y)
    for _ in range(3):
        model.partial_fit(X, y)
    assert model.numeric_columns_ == ["price"]
    cheap, dear = (model.decision_function(X.assign(price=price)).mean() for price in (0.111, 9.999))
    assert dear > cheap + 0.5
