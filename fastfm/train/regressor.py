"""The scikit-learn regressor."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from fastfm.train import storage
from fastfm.train.estimator import Estimator
from fastfm.train.fitted import Fitted
from fastfm.train.modules import InUnits
from fastfm.train.objectives import SquaredError


@dataclass(eq=False, repr=False, kw_only=True)
class FMRegressor(RegressorMixin, Estimator):
    """A scikit-learn regressor for a number, such as a rating, over raw columns or a sparse matrix.

    `X` has N rows of raw values, which need no encoding, and `y` has their N targets. It fits squared error.
    `fastfm.train.estimator.Estimator` lists the other settings, and the attributes.

    Args:
        metric: "rmse" or "mae", which early stopping watches.

    Example:
        >>> X = {"user": ["ann", "ann", "bo", "bo"] * 50, "film": ["up", "jaws"] * 100}
        >>> model = fastfm.train.FMRegressor(random_state=0).fit(X, [5, 1, 2, 4] * 50)
        >>> model.predict({"user": ["ann", "bo"], "film": ["up", "up"]}).round().tolist()
        [5.0, 2.0]
    """

    metric: str = "rmse"

    _format, _objective = storage.REGRESSOR, SquaredError()

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Make one pass over a chunk of rows, going on from any earlier fit, and return the estimator.

        It takes N rows, their `[N]` targets and their `[N]` weights. An error or Ctrl-C undoes the chunk.

        Example:
            >>> model = fastfm.train.FMRegressor(random_state=0)
            >>> for stars in ([5, 1], [4, 2]):
            ...     model = model.partial_fit({"film": ["up", "jaws"] * 50}, stars * 50)
            >>> len(model.history_)  # an entry for each chunk
            2
        """
        return self._fit_chunk(X, y, None, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """`[N]`: the predicted target for each of the N rows of `X`.

        Columns are matched by name, and others are ignored. For one row, a dict in a list is the fast way.

        Example:
            >>> model = fastfm.train.FMRegressor().fit({"film": ["up", "jaws"] * 50}, [5, 1] * 50)
            >>> model.predict([{"film": "up"}]).round().tolist()
            [5.0]
        """
        return self._outputs(X)

    def _find_classes(self, y: Any, rows: int) -> None:
        return None

    def _keep(self, fitted: Fitted) -> Self:
        super()._keep(fitted)
        self.model_ = InUnits(fitted.model, fitted.objective.mean, fitted.objective.unit).eval()
        return self
