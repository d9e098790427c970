"""What the scikit-learn estimators share: settings, training, the file, and reading a fitted model."""

import math
import os
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from torch import Tensor

from fastfm.train import inspection, network, ranking, storage
from fastfm.train.encoder import Encoder
from fastfm.train.examples import Examples, logits_of
from fastfm.train.fitted import Fitted
from fastfm.train.frames import as_frame, not_empty
from fastfm.train.inputs import Encoded
from fastfm.train.labels import Labelled, folds, hold_out
from fastfm.train.learner import Learner, adam_rate, prefers_sparse
from fastfm.train.loop import Run, Schedule
from fastfm.train.matrices import Matrix, MatrixEncoder, as_matrix
from fastfm.train.objectives import Objective
from fastfm.train.priors import Terms
from fastfm.train.search import Search, suits_search
from fastfm.train.settings import (
    check_settings,
    choose_device,
    declared_kinds,
    for_steps,
    leaves_training_open,
)
from fastfm.train.solver import Solver

# How far the default rate lets training move a logit: less where no early stop follows to catch overfitting.
_FIT_DISTANCE, _CHUNK_DISTANCE = 20, 5


@dataclass(eq=False, repr=False)  # an earlier release's pickle reads settings that it lacks from the class
class Estimator(BaseEstimator):
    """The base of `CTRClassifier` and `FMRegressor`.

    Args:
        model: "fm", "ffm", "fwfm", "fmfm", "hofm", "afm", "nfm", "deepfm", "xdeepfm", "pnn" or "ccpm".
        dim: the width of an embedding.
        buckets: the most table rows. Values get a row each until these run out, then share them by hash.
        batch_size: "auto" is 512, and grows with the rows of `fit` to 4,096.
        optimizer: "adam", "adagrad", "sgd" or "ftrl". `learning_rate=None` takes a rate that suits it.
            "auto" is Adam, but `fit` solves an FM or FFM on small data by L-BFGS, with penalties chosen on
            held-out rows, unless `batch_size`, `learning_rate`, `l2`, `epochs`, `eval_every` or `patience`
            is set.
        l1: FTRL's penalty on the first-order weights, which leaves the weak ones at exactly zero.
        l2: weight decay, on weight matrices and on the table rows that a batch touches. "auto" is none.
        epochs: the most passes over the rows. "auto" is 100.
        metric: what early stopping watches.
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
        model_: the torch module, which takes what `encode` returns.
    """

    model: str = "fm"
    _: KW_ONLY
    dim: int = 16
    buckets: int = 1 << 20
    batch_size: int | str = "auto"
    optimizer: str = "auto"
    learning_rate: float | None = None
    l1: float = 0.0
    l2: float | str = "auto"
    epochs: int | str = "auto"
    metric: str = "logloss"
    init: str = "normal"
    init_scale: float = 0.01
    eval_every: int | None = None
    patience: int | str | None = "auto"
    validation_fraction: float = 0.1
    numeric: Any = None
    categorical: Any = None
    bins: int = 32
    model_options: dict[str, Any] | None = None
    device: torch.device | str | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool | None = None

    _format: ClassVar[str]  # of the file
    _objective: ClassVar[Objective]  # before any data

    def _find_classes(self, y: Any, rows: int) -> np.ndarray | None:
        raise NotImplementedError

    def _weighted(self, data: Labelled, classes: Any) -> Labelled:
        return data

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any, eval_set: Any = None, sample_weight: Any = None) -> Self:
        """Train a new model, and return the estimator. After an error it keeps the model that it had.

        Args:
            X: N rows, as a pandas, Polars or Arrow table, a dict of columns, a list of rows, an array or a
                SciPy sparse matrix.
            y: `[N]` labels, or a regressor's targets.
            eval_set: `(X, y)` or `(X, y, sample_weight)`, the rows that decide when to stop. Without it,
                `validation_fraction` of the rows are held out.
            sample_weight: `[N]`. Rows of weight 0 are left out.

        Example:
            >>> X, y = {"site": ["news", "shop"] * 50}, [0, 1] * 50
            >>> later = {"site": ["shop", "news", "news"]}, [1, 0, 0]
            >>> model = fastfm.train.CTRClassifier().fit(X, y, eval_set=later)
            >>> model.history_[model.best_index_]["auc"]
            1.0
        """
        self._schedule()  # a bad setting is named before the data is read
        rng, table = self._generator(0), _first_table(X)
        classes = self._find_classes(y, table.shape[0])
        data = Labelled.of(table, y, sample_weight, classes)
        data.require_both_classes("y")
        data = self._weighted(data, classes)
        fitted = self._start(data, classes, rng)
        encoder, schedule = self._planned(fitted, data, complete=True), self._schedule(len(data.labels))
        rate = float(np.average(fitted.objective.standardised(data.labels), weights=data.weights))
        if leaves_training_open(self.get_params()) and suits_search(data, fitted.model):
            return self._keep(self._solved(replace(fitted, encoder=encoder), data, eval_set, rate, rng))
        held = None
        if eval_set is None and self.patience is not None:
            held = hold_out(data.labels, self.validation_fraction, rng)
        training = np.arange(len(data.labels)) if held is None else np.flatnonzero(~held)
        encoder, encoded = encoder.learn(data.table, slice(None) if held is None else training)
        fitted = replace(fitted, encoder=encoder)
        examples = _examples(fitted, data, encoded)
        validation = None if eval_set is None else self._validation(fitted, eval_set)
        if held is not None:
            validation = examples.where(held)

        network.grow(fitted.model, encoder.taken + 1, self.init, self.init_scale, _seed(rng))
        steps = math.ceil(len(training) / schedule.batch_size) * schedule.epochs
        distance = 0 if self.patience is None else _FIT_DISTANCE
        learner = self._learner(fitted, examples, schedule.batch_size, encoder.taken, distance, steps)
        rows = torch.from_numpy(training).to(fitted.device)
        run = Run(learner, examples, rows, validation, schedule, rate if eval_set is None else None)
        run.fit(_seed(rng))
        return self._keep(replace(fitted, history=run.history, best_index=run.best_index))

    def _solved(
        self, fitted: Fitted, data: Labelled, eval_set: Any, rate: float, rng: np.random.Generator
    ) -> Fitted:
        encoder, encoded = fitted.encoder.learn(data.table, slice(None))
        fitted, device = replace(fitted, encoder=encoder), fitted.device
        examples = _examples(fitted, data, encoded)
        if eval_set is None:
            pairs = [
                (examples.where(~held), examples.where(held))
                for held in folds(data.labels, self.validation_fraction, rng)
            ]
        else:
            pairs = [(examples, self._validation(fitted, eval_set))]
        network.grow(fitted.model, encoder.taken + 1, self.init, self.init_scale, _seed(rng))
        terms = Terms.of(fitted.columns, data.table, encoder.taken + 1, device)
        solver = Solver(fitted.model, terms, examples, fitted.objective.curvature(rate))
        search = Search(solver, pairs, self._schedule(), rate if eval_set is None else None)
        search.fit()
        return replace(fitted, history=search.history, best_index=search.best_index)

    @torch.inference_mode(False)
    def _fit_chunk(self, X: Any, y: Any, classes: np.ndarray | None, sample_weight: Any) -> Self:
        schedule, shift = replace(self._schedule(), epochs=1, eval_every=None), 0.0
        if self.__sklearn_is_fitted__():
            classes = self._fitted.classes
            data = Labelled.of(not_empty(self._fitted.read(X)), y, sample_weight, classes)
            data = self._weighted(data, classes)
            # Steps alone would take long to mend a first chunk's base rate.
            fitted, shift = self._fitted.including(data)
        else:
            table = _first_table(X)
            classes = self._find_classes(y, table.shape[0]) if classes is None else classes
            data = self._weighted(Labelled.of(table, y, sample_weight, classes), classes)
            fitted = self._start(data, classes, self._generator(0))
        rng, count = self._generator(1 + len(fitted.history)), len(data.labels)
        encoder, encoded = self._planned(fitted, data, complete=False).learn(data.table, slice(None))
        examples = _examples(fitted, data, encoded)

        if encoder.taken >= network.tables(fitted.model)[0].num_embeddings:
            rows = min(max(encoder.taken, 2 * fitted.encoder.taken), encoder.buckets) + 1
            network.grow(fitted.model, rows, self.init, self.init_scale, _seed(rng))
        steps = math.ceil(count / schedule.batch_size) + (fitted.history[-1]["step"] if fitted.history else 0)
        learner = self._learner(
            fitted, examples, schedule.batch_size, encoder.buckets, _CHUNK_DISTANCE, int(steps)
        )
        learner.resume(fitted.moments)
        run = Run(learner, examples, torch.arange(count, device=fitted.device), None, schedule)
        run.fit_once(_seed(rng), shift)
        entry = run.history[0]
        if fitted.history:
            entry |= {key: fitted.history[-1][key] + entry[key] for key in ("epoch", "step")}
        fitted = replace(fitted, encoder=encoder, moments=learner.moments())
        return self._keep(replace(fitted, history=[*fitted.history, entry], best_index=len(fitted.history)))

    def encode(self, X: Any) -> tuple[Tensor, ...]:
        """Turn the N rows of `X` into the arguments of the torch module `model_`, or of its export.

        Returns:
            A tuple such that `model_(*encoded)` is the `[N]` raw output: a classifier's log-odds, or a
            regressor's prediction. It is `(ids,)`, with `[N, columns]` table rows. A model with bags or of
            a sparse matrix gives `(ids, values, offsets)`, as `fastfm.lookup` takes jagged bags.

        Example:
            >>> model = fastfm.train.FMRegressor().fit({"film": ["up", "jaws"] * 50}, [5, 1] * 50)
            >>> (ids,) = model.encode({"film": ["up", "jaws"]})
            >>> ids.shape
            torch.Size([2, 1])
            >>> model.model_(ids).round().tolist()
            [5.0, 1.0]
        """
        return self._checked().encode(X).arguments

    def embeddings(self, column: Any, values: Any) -> np.ndarray:
        """The learned vectors of some raw `values` of `column`. An unseen value gives zeros.

        For a model of a sparse matrix, `column` is a column's number and `values` are entries of it.

        Returns:
            `[len(values), dim]`. FFM gives `[len(values), columns, dim]`: the vector that each value uses
            with each column, in the order of `feature_names_in_`.

        Example:
            >>> model = fastfm.train.FMRegressor(dim=2).fit({"film": ["up", "jaws"] * 50}, [5, 1] * 50)
            >>> vectors = model.embeddings("film", ["up", "jaws", "unheard of"])
            >>> vectors.shape, vectors[2].tolist()
            ((3, 2), [0.0, 0.0])
        """
        return inspection.embeddings(self._checked(), column, values)

    def pair_importance(self, X: Any) -> pd.DataFrame:
        """How much each pair of columns adds to the raw output, as a mean absolute value over `X`'s rows.

        It is for "fm", "ffm", "fwfm", "fmfm" and "afm", and the second-order part of "hofm" and "deepfm".

        Returns:
            A symmetric `[columns, columns]` DataFrame, labelled by name, with zeros on its diagonal.

        Example:
            >>> X = {"user": ["ann", "ann", "bo", "bo"] * 50, "film": ["up", "jaws"] * 100}
            >>> y = [5, 1, 1, 5] * 50  # each pair adds 2 to the mean of 3, or takes 2 away
            >>> model = fastfm.train.FMRegressor(random_state=0).fit(X, y)
            >>> model.pair_importance(X).round()
                  user  film
            user   0.0   2.0
            film   2.0   0.0
        """
        return inspection.pair_importance(self._checked(), X)

    def prepare_candidates(self, candidates: Any) -> ranking.Candidates:
        """Do the candidates' share of `score_candidates` once, for many calls.

        Args:
            candidates: a table of N rows with some of the model's columns.

        Returns:
            An object to pass in place of that table. After another fit it is refused.

        Example:
            >>> X = {"user": ["ann", "ann", "bo", "bo"] * 50, "film": ["up", "jaws"] * 100}
            >>> model = fastfm.train.FMRegressor(random_state=0).fit(X, [5, 1, 2, 4] * 50)
            >>> films = model.prepare_candidates({"film": ["up", "jaws"]})
            >>> model.score_candidates({"user": ["bo"]}, films).round().tolist()
            [[2.0, 4.0]]
        """
        return ranking.prepare(self._checked(), candidates)

    def score_candidates(self, context: Any, candidates: Any) -> np.ndarray:
        """Score each of U contexts, such as users, with each of N candidates, such as items.

        Args:
            context: a table of U rows with some of the model's columns.
            candidates: a table of N rows with all the others, or what `prepare_candidates` made of it.

        Returns:
            `[U, N]` raw outputs: a classifier's log-odds, or a regressor's predictions.

        Example:
            >>> X = {"user": ["ann", "ann", "bo", "bo"] * 50, "film": ["up", "jaws"] * 100}
            >>> model = fastfm.train.FMRegressor(random_state=0).fit(X, [5, 1, 2, 4] * 50)
            >>> model.score_candidates({"user": ["ann", "bo"]}, {"film": ["up", "jaws"]}).round().tolist()
            [[5.0, 1.0], [2.0, 4.0]]
        """
        return ranking.score(self._checked(), context, candidates)

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings, the encoding and the weights to one safetensors file, for `load`.

        `path` is replaced whole or not at all. The optimizer's state is not kept.

        Example:
            >>> model = fastfm.train.FMRegressor().fit({"film": ["up", "jaws"] * 50}, [5, 1] * 50)
            >>> model.save("films.safetensors")
        """
        description, arrays = self._checked().pack()
        storage.write(path, self._format, {**description, "params": network.plain(self._saved())}, arrays)

    @classmethod
    @torch.inference_mode(False)  # so that the weights can be trained further
    def load(cls, path: str | os.PathLike, device: torch.device | str | None = None) -> Self:
        """Return the fitted estimator that `save` wrote, on `device`: by default the GPU where there is one.

        Example:
            >>> from fastfm.train import FMRegressor
            >>> FMRegressor().fit({"film": ["up", "jaws"] * 50}, [5, 1] * 50).save("films.safetensors")
            >>> FMRegressor.load("films.safetensors").predict([{"film": "jaws"}]).round().tolist()
            [1.0]
        """
        description, arrays = storage.read(path, cls._format)
        fitted, params = Fitted.unpack(description, arrays, choose_device(device)), description["params"]
        if isinstance(params.get("class_weight"), list):
            params["class_weight"] = dict(params["class_weight"])
        return cls(**params, device=device)._keep(fitted)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.input_tags.sparse = self.model == "fm"
        return tags

    def _saved(self) -> dict[str, Any]:
        params = self.get_params()
        del params["device"]
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = None
        if isinstance(params.get("class_weight"), dict):  # JSON would turn its labels into text
            params["class_weight"] = list(params["class_weight"].items())
        return params

    def _outputs(self, X: Any) -> np.ndarray:
        fitted = self._checked()
        return fitted.raw(logits_of(fitted.model, fitted.encode(X)))

    def _checked(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            name = type(self).__name__
            raise NotFittedError(f"this {name} is not fitted yet: call fit, partial_fit or load first")
        return self._fitted

    def _schedule(self, rows: int = 0) -> Schedule:
        return check_settings(for_steps(self.get_params(), rows), self._objective.metric_names)

    def _generator(self, call: int) -> np.random.Generator:
        return np.random.default_rng([check_random_state(self.random_state).randint(2**31 - 1), call])

    def _start(self, data: Labelled, classes: np.ndarray | None, rng: np.random.Generator) -> Fitted:
        """An untrained model that predicts the labels' mean, and an encoder that knows no value yet."""
        encoder: Encoder | MatrixEncoder
        if scipy.sparse.issparse(data.table):
            features, encoder = [], MatrixEncoder(data.table.shape[1], int(self.buckets))
        else:
            features = list(data.table.columns)
            encoder = Encoder.empty(features, int(self.buckets))
        shape = network.architecture(self.model, self.dim, len(features) or None, self.model_options)
        model = network.start(shape, self.init, _seed(rng)).to(choose_device(self.device))
        mean_weight = 1.0 if data.weights is None else float(data.weights.mean())
        fitted = Fitted(classes, features, encoder, shape, model, mean_weight, objective=self._objective)
        fitted, bias = replace(fitted, class_rows=None if classes is None else np.zeros(2)).including(data)
        model.get_parameter("bias").detach().fill_(bias)
        return fitted

    def _planned(self, fitted: Fitted, data: Labelled, complete: bool) -> Encoder | MatrixEncoder:
        if isinstance(fitted.encoder, MatrixEncoder):
            if self.numeric is not None or self.categorical is not None:
                raise ValueError("numeric and categorical are for tables: a sparse X is taken as it is")
            return fitted.encoder
        declared = declared_kinds(self.numeric, self.categorical, fitted.features)
        high = fitted.objective.standardised(data.labels) > 0  # a click, or a target above its mean
        return fitted.encoder.planned(data.table, high, declared, self.bins, complete)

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
        table = not_empty(fitted.read(X, "eval_set's X"), "eval_set's X")
        data = Labelled.of(table, y, weights, fitted.classes, "eval_set's ")
        data.require_both_classes("eval_set's y")
        data = self._weighted(data, fitted.classes)
        return _examples(fitted, data, fitted.encode_read(data.table, "eval_set"))

    def _learner(
        self, fitted: Fitted, examples: Examples, batch_size: int, rows: int, distance: float, steps: int
    ) -> Learner:
        lookups = max(examples.inputs.ids.numel() / len(examples.inputs), 1)  # of a sample
        rate, params = self.learning_rate, for_steps(self.get_params())
        growth = batch_size / params["batch_size"]
        if rate is None and params["optimizer"] == "adam":
            rate = adam_rate(distance, steps, len(fitted.features) or lookups, growth)
        # Before any growth, which must not cost a table its sparse updates and their compiled step.
        sparse = prefers_sparse(rows, params["batch_size"] * lookups)
        return Learner(fitted.model, params["optimizer"], rate, params["l2"], sparse, self.l1)

    def _keep(self, fitted: Fitted) -> Self:
        self._fitted, self.model_ = fitted, fitted.model
        self.history_, self.best_index_ = [dict(entry) for entry in fitted.history], fitted.best_index
        if isinstance(fitted.encoder, MatrixEncoder):
            self.n_features_in_ = fitted.encoder.width
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.n_features_in_ = len(fitted.features)
            self.feature_names_in_ = np.array(fitted.features, object)
        self.numeric_columns_ = [
            name for name in fitted.features if fitted.columns[name].kind in ("binned", "ranked")
        ]
        return self


def _first_table(X: Any) -> pd.DataFrame | Matrix:
    return not_empty(as_matrix(X) if scipy.sparse.issparse(X) else as_frame(X))


def _examples(fitted: Fitted, data: Labelled, encoded: Encoded) -> Examples:
    weights = None if data.weights is None else data.weights / fitted.mean_weight
    return Examples.on(fitted.device, encoded, data.labels, weights, fitted.objective)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))
