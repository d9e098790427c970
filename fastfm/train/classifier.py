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
    """A scikit-learn classifier for clicks, or any two labels, over raw columns or a sparse matrix.

    `X` has N rows of raw values, which need no encoding, and `y` has their N labels.
    `fastfm.train.estimator.Estimator` lists the other settings, and the attributes.

    Args:
        metric: "logloss" or "auc", which early stopping watches.
        class_weight: a weight by label, or "balanced" for the same total in each class. It multiplies the
            sample weights, so the probabilities are those of the reweighted data.

    Example:
        >>> X = {"site": ["news", "shop"] * 50, "price": [0.5, 1.5, 2.5, 3.5, 4.5] * 20}
        >>> model = fastfm.train.CTRClassifier(random_state=0).fit(X, ["no", "yes"] * 50)
        >>> model.predict([{"site": "shop", "price": 1.75}]).tolist()
        ['yes']
    """

    class_weight: dict[Any, float] | str | None = None

    _format, _objective = storage.CLASSIFIER, LogLoss()

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass over a chunk of rows, going on from any earlier fit, and return the estimator.

        An error or Ctrl-C undoes the chunk.

        Args:
            X, y, sample_weight: N rows, their `[N]` labels and their `[N]` weights, as in `fit`.
            classes: the two labels. Give them if the first chunk may lack one.

        Example:
            >>> model = fastfm.train.CTRClassifier(random_state=0)
            >>> for site, click in [("news", 0), ("shop", 1)]:
            ...     model = model.partial_fit({"site": [site] * 50}, [click] * 50, classes=[0, 1])
            >>> len(model.history_)  # an entry for each chunk
            2
        """
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError('class_weight "balanced" needs all the rows: give partial_fit a weight by label')
        given = None if classes is None else find_classes("classes", classes)
        if given is not None and self.__sklearn_is_fitted__() and given.tolist() != self.classes_.tolist():
            raise ValueError(f"classes must stay {self.classes_.tolist()}, got {given.tolist()}")
        return self._fit_chunk(X, y, given, sample_weight)

    def decision_function(self, X: Any) -> np.ndarray:
        """`[N]`: the log-odds of `classes_[1]` for the N rows of `X`, which is read as in `predict_proba`.

        Example:
            >>> model = fastfm.train.CTRClassifier().fit({"site": ["news", "shop"] * 50}, [0, 1] * 50)
            >>> (model.decision_function({"site": ["news", "shop"]}) > 0).tolist()
            [False, True]
        """
        return self._outputs(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, 2]`: the probability of each class for the N rows of `X`, in the order of `classes_`.

        Columns are matched by name, and others are ignored. For one row, a dict in a list is the fast way.

        Example:
            >>> X, y = {"site": ["news", "shop"] * 200}, ([0, 1] * 4 + [1, 0]) * 40  # shop: 4 clicks in 5
            >>> model = fastfm.train.CTRClassifier(random_state=0).fit(X, y)
            >>> model.predict_proba([{"site": "shop"}]).round(1).tolist()
            [[0.2, 0.8]]
        """
        return expit(self._outputs(X)[:, None] * [-1, 1])

    def predict(self, X: Any) -> np.ndarray:
        """`[N]`: the likelier label for each of the N rows of `X`, which is read as in `predict_proba`.

        Example:
            >>> model = fastfm.train.CTRClassifier().fit({"site": ["news", "shop"] * 50}, ["no", "yes"] * 50)
            >>> model.predict({"site": ["shop", "news"]}).tolist()
            ['yes', 'no']
        """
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
