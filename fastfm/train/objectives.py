"""All that differs between classifying and regressing: the loss, its units, metrics and calibration."""

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from scipy.special import logit
from sklearn.metrics import mean_absolute_error, mean_squared_error, roc_auc_score
from torch import Tensor, nn

from fastfm.train import calibration


@dataclass(frozen=True)
class LogLoss:
    metric_names: ClassVar = ("logloss", "auc")  # the first follows the loss
    mean: ClassVar = 0.0  # a raw output is `mean + unit * logit`
    unit: ClassVar = 1.0
    loss_unit: ClassVar = 1.0

    def standardised(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def total_loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def metrics(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        return {
            "logloss": float(np.average(np.logaddexp(0, logits) - labels * logits, weights=weights)),
            "auc": float(roc_auc_score(labels, logits, sample_weight=weights)),
        }

    def constant(self, rate: float) -> float:
        """The best logit for labels whose mean is `rate`."""
        return float(logit(rate))

    def curvature(self, rate: float) -> float:
        """Of a row's loss at that constant."""
        return rate * (1 - rate)

    calibrated = staticmethod(calibration.scale_and_shift)


@dataclass(frozen=True)
class SquaredError:
    """Over a target standardised to a spread of 2, and divided by 8.

    Gradients and curvature are then those of the log loss at even odds, so the same settings suit both.
    """

    rows: float = 0.0  # so far, with their weighted mean and variance
    mean: float = 0.0
    variance: float = 0.0

    metric_names: ClassVar = ("rmse", "mae")

    @property
    def unit(self) -> float:
        return math.sqrt(self.variance) / 2

    @property
    def loss_unit(self) -> float:
        """Turns the loss into the squared error of the target."""
        return 8 * self.unit**2

    def including(self, labels: np.ndarray, weights: np.ndarray | None, mean_weight: float) -> "SquaredError":
        added = len(labels) if weights is None else float(weights.sum()) / mean_weight
        share, mean = added / (self.rows + added), np.average(labels, weights=weights)
        with np.errstate(over="ignore", invalid="ignore"):
            own, gap = np.average((labels - mean) ** 2, weights=weights), mean - self.mean
            variance = share * own + (1 - share) * (self.variance + share * gap**2)
        if not math.isfinite(variance):
            raise ValueError(f"y is too large to square, with values up to {np.abs(labels).max()}: scale it")
        return SquaredError(self.rows + added, float(self.mean + share * gap), float(variance))

    def standardised(self, labels: np.ndarray) -> np.ndarray:
        return (labels - self.mean) / (self.unit or 1)

    def total_loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        squares = (logits - labels).square()
        return (squares if weights is None else squares * weights).sum() / 8

    def metrics(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
        errors = self.unit * logits, (self.unit or 1) * labels
        return {
            "rmse": math.sqrt(mean_squared_error(*errors, sample_weight=weights)),
            "mae": float(mean_absolute_error(*errors, sample_weight=weights)),
        }

    def constant(self, rate: float) -> float:
        return rate

    def curvature(self, rate: float) -> float:
        return 1 / 4

    calibrated = staticmethod(calibration.least_squares)


Objective: TypeAlias = LogLoss | SquaredError
