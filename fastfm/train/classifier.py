"""The scikit-learn estimator."""

import math
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from fastfm.train import network, storage
from fastfm.train.encoder import Encoder
from fastfm.train.examples import Examples, logits_of, upload_ids
from fastfm.train.fitted import Fitted
from fastfm.train.frames import as_frame, training_frame
from fastfm.train.labels import Labelled, find_classes, hold_out, log_odds
from fastfm.train.learner import Learner, adam_rate, prefers_sparse
from fastfm.train.loop import Run
from fastfm.train.settings import check_settings, choose_device, declared_kinds
from fastfm.train.unknown import check_known

# How far the default rate lets training move a logit: less where no early stop follows to catch overfitting.
_FIT_DISTANCE, _CHUNK_DISTANCE = 20, 5


class CTRClassifier(ClassifierMixin, BaseEstimator):
    """A click model over a raw DataFrame, with any two labels.

    Args:
        model: "fm", "ffm", "fwfm", "nfm", "deepfm", "pnn" or "ccpm".
        dim: the width of an embedding.
        buckets: the most table rows. Values get a row each until these run out, then share them by hash.
        optimizer: "adam", "adagrad" or "sgd". `learning_rate=None` takes a rate that suits it.
        l2: weight decay, on weight matrices and on the table rows that a batch touches.
        metric: "logloss" or "auc", which early stopping watches.
        init: "uniform", "normal" or "truncated_normal", of size `init_scale`; or "xavier_" or "he_"
            followed by "uniform" or "normal".
        eval_every: steps between evaluations; None for each epoch.
        patience: evaluations without a gain before stopping. "auto" is 3, or enough to span 200 steps.
            None runs every epoch on every row, and keeps the last weights, uncalibrated.
        validation_fraction: the share of rows held out where there is no `eval_set`.
        numeric: columns to cut into `bins` quantiles. Others that hold quantities are found and cut too,
            unless `categorical` names them or their dtype is "category".
        model_options: keywords for the class in `fastfm.models`, such as `{"hidden": (400, 400)}`.
        device: None for the GPU where there is one.
        verbose: whether to show a progress bar; None shows one in a terminal or a notebook.

    Attributes:
        history_: a dict per evaluation: "epoch", "step", the training "loss", and the validation metrics.
        best_index_: the entry of `history_` whose weights were kept.
        model_: the torch module.
    """

    def __init__(
        self,
        model: str = "fm",
        *,
        dim: int = 16,
        buckets: int = 1 << 20,
        batch_size: int = 512,
        optimizer: str = "adam",
        learning_rate: float | None = None,
        l2: float = 0.0,
        epochs: int = 100,
        metric: str = "logloss",
        init: str = "normal",
        init_scale: float = 0.01,
        eval_every: int | None = None,
        patience: int | str | None = "auto",
        validation_fraction: float = 0.1,
        numeric: Any = None,
        categorical: Any = None,
        bins: int = 32,
        model_options: dict[str, Any] | None = None,
        device: torch.device | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | None = None,
    ) -> None:
        self.model = model
        self.dim = dim
        self.buckets = buckets
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.l2 = l2
        self.epochs = epochs
        self.metric = metric
        self.init = init
        self.init_scale = init_scale
        self.eval_every = eval_every
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.numeric = numeric
        self.categorical = categorical
        self.bins = bins
        self.model_options = model_options
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any, eval_set: Any = None, sample_weight: Any = None) -> Self:
        """Train a new model. `eval_set` is `(X, y)` or `(X, y, sample_weight)`. Errors keep the old one."""
        schedule, rng = check_settings(self.get_params()), self._generator(0)
        frame = training_frame(X)
        classes = find_classes("y", y, len(frame))
        data = Labelled.of(frame, y, sample_weight, classes)
        data.require_both_classes("y")
        fitted = self._start(data, classes, rng)
        held = None
        if eval_set is None and self.patience is not None:
            held = hold_out(data.labels, self.validation_fraction, rng)
        training = np.arange(len(data.labels)) if held is None else np.flatnonzero(~held)
        encoder = self._planned(fitted, data, complete=True)
        encoder, ids = encoder.learn(data.frame, slice(None) if held is None else training)
        fitted = replace(fitted, encoder=encoder)
        examples = _examples(fitted, data, ids)
        validation = None if eval_set is None else self._validation(fitted, eval_set)
        if held is not None:
            validation = examples.take(torch.from_numpy(np.flatnonzero(held)).to(fitted.device))

        network.grow(fitted.model, encoder.taken + 1, self.init, self.init_scale, _seed(rng))
        steps = math.ceil(len(training) / self.batch_size) * self.epochs
        learner = self._learner(fitted, encoder.taken, 0 if self.patience is None else _FIT_DISTANCE, steps)
        rows = torch.from_numpy(training).to(fitted.device)
        run = Run(learner, examples, rows, validation, schedule, data.rate() if eval_set is None else None)
        run.fit(_seed(rng))
        return self._keep(replace(fitted, history=run.history, best_index=run.best_index))

    @torch.inference_mode(False)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over a chunk, going on from any earlier fit. An error or Ctrl-C undoes the chunk.

        If the first chunk may lack a class, give `classes`.
        """
        schedule = replace(check_settings(self.get_params()), epochs=1, eval_every=None)
        given = None if classes is None else find_classes("classes", classes)
        shift = 0.0
        if self.__sklearn_is_fitted__():
            fitted = self._fitted
            if given is not None and given.tolist() != fitted.classes.tolist():
                raise ValueError(f"classes must stay {fitted.classes.tolist()}, got {given.tolist()}")
            data = Labelled.of(training_frame(X, "X", fitted.features), y, sample_weight, fitted.classes)
            if fitted.class_rows is not None:  # steps alone would take long to mend a first chunk's base rate
                class_rows = fitted.class_rows + data.class_rows()
                shift = log_odds(class_rows) - log_odds(fitted.class_rows)
                fitted = replace(fitted, class_rows=class_rows)
        else:
            frame = training_frame(X)
            given = find_classes("y", y, len(frame)) if given is None else given
            data = Labelled.of(frame, y, sample_weight, given)
            fitted = self._start(data, given, self._generator(0))
        rng = self._generator(1 + len(fitted.history))
        encoder, ids = self._planned(fitted, data, complete=False).learn(data.frame, slice(None))
        examples = _examples(fitted, data, ids)

        if encoder.taken >= network.tables(fitted.model)[0].num_embeddings:
            rows = min(max(encoder.taken, 2 * fitted.encoder.taken), encoder.buckets) + 1
            network.grow(fitted.model, rows, self.init, self.init_scale, _seed(rng))
        steps = math.ceil(len(ids) / self.batch_size) + (fitted.history[-1]["step"] if fitted.history else 0)
        learner = self._learner(fitted, encoder.buckets, _CHUNK_DISTANCE, int(steps))
        learner.resume(fitted.moments)
        run = Run(learner, examples, torch.arange(len(ids), device=fitted.device), None, schedule)
        run.fit_once(_seed(rng), shift)
        entry = run.history[0]
        if fitted.history:
            entry |= {key: fitted.history[-1][key] + entry[key] for key in ("epoch", "step")}
        fitted = replace(fitted, encoder=encoder, moments=learner.moments())
        return self._keep(replace(fitted, history=[*fitted.history, entry], best_index=len(fitted.history)))

    def decision_function(self, X: Any) -> np.ndarray:
        """`[N]`: the log-odds of `classes_[1]`. Columns are matched by name, and others are ignored."""
        fitted = self._checked()
        frame = as_frame(X, "X", fitted.features)
        ids = fitted.encoder.encode(frame)
        check_known(fitted.encoder, frame, ids, "X")
        return logits_of(fitted.model, upload_ids(ids, fitted.device)).cpu().double().numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, 2]`, in the order of `classes_`."""
        logits = torch.from_numpy(self.decision_function(X))
        return torch.stack([-logits, logits], 1).sigmoid().numpy()

    def predict(self, X: Any) -> np.ndarray:
        return self._checked().classes[(self.decision_function(X) > 0).astype(np.intp)]

    def save(self, path: str | os.PathLike) -> None:
        """Write one safetensors file, atomically. The optimizer's state is not kept."""
        description, arrays = self._checked().pack()
        params = self.get_params()
        del params["device"]
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = None
        storage.write(path, {**description, "params": network.plain(params)}, arrays)

    @classmethod
    @torch.inference_mode(False)  # so that the weights can be trained further
    def load(cls, path: str | os.PathLike, device: torch.device | str | None = None) -> Self:
        """Read what `save` wrote, onto `device`: by default the GPU where there is one."""
        description, arrays = storage.read(path)
        fitted = Fitted.unpack(description, arrays, choose_device(device))
        return cls(**description["params"], device=device)._keep(fitted)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.classifier_tags.multi_class = False
        return tags

    def _checked(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("this CTRClassifier is not fitted yet: call fit, partial_fit or load first")
        return self._fitted

    def _generator(self, call: int) -> np.random.Generator:
        return np.random.default_rng([check_random_state(self.random_state).randint(2**31 - 1), call])

    def _start(self, data: Labelled, classes: np.ndarray, rng: np.random.Generator) -> Fitted:
        """An untrained model, and an encoder that knows no value yet."""
        features, device = list(data.frame.columns), choose_device(self.device)
        shape = network.architecture(self.model, self.dim, len(features), self.model_options)
        class_rows = data.class_rows()
        model = network.start(shape, self.init, log_odds(class_rows), _seed(rng)).to(device)
        encoder = Encoder.empty(features, int(self.buckets))
        mean_weight = 1.0 if data.weights is None else float(data.weights.mean())
        return Fitted(classes, features, encoder, shape, model, mean_weight, class_rows=class_rows)

    def _planned(self, fitted: Fitted, data: Labelled, complete: bool) -> Encoder:
        declared = declared_kinds(self.numeric, self.categorical, fitted.features)
        return fitted.encoder.planned(data.frame, data.labels, declared, self.bins, complete)

    def _validation(self, fitted: Fitted, eval_set: Any) -> Examples:
        if isinstance(eval_set, list) and len(eval_set) == 1:  # as boosting libraries take it
            eval_set = eval_set[0]
        if (
            not isinstance(eval_set, (tuple, list))
            or len(eval_set) not in (2, 3)
            or isinstance(eval_set[0], tuple)
        ):
            raise ValueError("eval_set must be one (X, y) or (X, y, sample_weight)")
        X, y, weights = (*eval_set, None)[:3]
        frame = training_frame(X, "eval_set's X", fitted.features)
        data = Labelled.of(frame, y, weights, fitted.classes, "eval_set's ")
        data.require_both_classes("eval_set's y")
        ids = fitted.encoder.encode(data.frame)
        check_known(fitted.encoder, data.frame, ids, "eval_set")
        return _examples(fitted, data, ids)

    def _learner(self, fitted: Fitted, rows: int, distance: float, steps: int) -> Learner:
        rate = self.learning_rate
        if rate is None and self.optimizer == "adam":
            rate = adam_rate(distance, steps, len(fitted.features))
        sparse = prefers_sparse(rows, self.batch_size * len(fitted.features))
        return Learner(fitted.model, self.optimizer, rate, self.l2, sparse)

    def _keep(self, fitted: Fitted) -> Self:
        self._fitted = fitted
        self.classes_, self.model_ = fitted.classes, fitted.model
        self.history_, self.best_index_ = [dict(entry) for entry in fitted.history], fitted.best_index
        self.feature_names_in_, self.n_features_in_ = np.array(fitted.features, object), len(fitted.features)
        self.numeric_columns_ = [
            name for name in fitted.features if fitted.encoder.columns[name].kind in ("binned", "ranked")
        ]
        return self


def _examples(fitted: Fitted, data: Labelled, ids: np.ndarray) -> Examples:
    weights = None if data.weights is None else data.weights / fitted.mean_weight
    return Examples.on(fitted.device, ids, data.labels, weights)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))
