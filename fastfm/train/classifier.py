"""The scikit-learn classifier."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import ClassifierMixin

from fastfm.train import storage
from fastfm.train.estimator import Estimator
from fastfm.train.fitted import Fitted
from fastfm.train.labels import Labelled, find_classes
from fastfm.train.objectives import LogLoss


@dataclass(eq=False, repr=False, kw_only=True)
class CTRClassifier(ClassifierMixin, Estimator):
    """A click model over a raw DataFrame or a sparse matrix, with any two labels.

    `fastfm.train.estimator.Estimator` lists the other settings, and the attributes.

    Args:
        metric: "logloss" or "auc", which early stopping watches.
        class_weight: a weight by label, or "balanced" for the same total in each class. It multiplies the
            sample weights, so the probabilities are those of data with so many more rows of a class.
    """

    class_weight: dict[Any, float] | str | None = None

    _format, _objective = storage.CLASSIFIER, LogLoss()

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over a chunk, going on from any earlier fit. An error or Ctrl-C undoes the chunk.

        If the first chunk may lack a class, give `classes`.
        """
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError('class_weight "balanced" needs all the rows: give partial_fit a weight by label')
        given = None if classes is None else find_classes("classes", classes)
        if given is not None and self.__sklearn_is_fitted__() and given.tolist() != self.classes_.tolist():
            raise ValueError(f"classes must stay {self.classes_.tolist()}, got {given.tolist()}")
        return self._fit_chunk(X, y, given, sample_weight)

    def decision_function(self, X: Any) -> np.ndarray:
        """`[N]`: the log-odds of `classes_[1]`. Columns are matched by name, and others are ignored."""
        return self._outputs(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, 2]`, in the order of `classes_`."""
        return expit(self._outputs(X)[:, None] * [-1, 1])

    def predict(self, X: Any) -> np.ndarray:
        clicks = self._outputs(X) > 0
        return self.classes_[clicks.astype(np.intp)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _find_classes(self, y: Any, rows: int) -> np.ndarray:
        return find_classes("y", y, rows)

    def _weighted(self, data: Labelled, classes: Any) -> Labelled:
        return data if self.class_weight is None else data.weighted_by_class(self.class_weight, classes)

    def _keep(self, fitted: Fitted) -> Self:
        assert fitted.classes is not None
        self.classes_: np.ndarray = fitted.classes
        return super()._keep(fitted)
