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
    """A model of a number, such as a rating, over a raw DataFrame or a sparse matrix. It fits squared error.

    `fastfm.train.estimator.Estimator` lists the other settings, and the attributes.

    Args:
        metric: "rmse" or "mae", which early stopping watches.
    """

    metric: str = "rmse"

    _format, _objective = storage.REGRESSOR, SquaredError()

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over a chunk, going on from any earlier fit. An error or Ctrl-C undoes the chunk."""
        return self._fit_chunk(X, y, None, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """`[N]`. Columns are matched by name, and others are ignored."""
        return self._outputs(X)

    def _find_classes(self, y: Any, rows: int) -> None:
        return None

    def _keep(self, fitted: Fitted) -> Self:
        super()._keep(fitted)
        self.model_ = InUnits(fitted.model, fitted.objective.mean, fitted.objective.unit).eval()
        return self
