"""A scale and a shift of the logits that make them honest predictions, fitted on the validation rows."""

import numpy as np
import scipy.optimize
from scipy.special import expit, logit

_LEAST_SCALE = 0.02  # with no sign of skill: close to the base rate, but with the rows still in order
_CHANCE_GAIN = 3.0  # in summed log loss, what two parameters and the best of many epochs may gain by luck


def to_constant(constant: float) -> tuple[float, float]:
    """The scale and shift for a model that no validation rows have checked."""
    return _LEAST_SCALE, (1 - _LEAST_SCALE) * constant


def scale_and_shift(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, rate: float | None
) -> tuple[float, float]:
    """Platt scaling for data whose base rate is `rate`, or else that of these rows.

    The result is drawn towards the base rate by the share of its gain that chance could explain.
    """
    share = np.average(labels, weights=weights)
    rate = share if rate is None else rate
    weights = weights * np.where(labels, rate / share, (1 - rate) / (1 - share))
    weights = _as_rows(weights)
    # Softened, so that separable rows give a finite scale and one lucky click proves nothing.
    targets = labels + (rate - labels) / (2 * min(rate, 1 - rate) * weights.sum() + 1)
    mean, spread = logits.mean(), logits.std() or 1.0
    inputs = np.stack([(logits - mean) / spread, np.ones_like(logits)])  # [2, N]

    def loss(line: np.ndarray) -> float:
        outputs = line @ inputs
        return weights @ (np.logaddexp(0, outputs) - targets * outputs)

    def gradient(line: np.ndarray) -> np.ndarray:
        return inputs @ (weights * (expit(line @ inputs) - targets))

    constant = np.array([0, logit(rate)])
    bounds = [(_LEAST_SCALE * spread, None), (None, None)]
    best = scipy.optimize.minimize(loss, constant, jac=gradient, bounds=bounds).x
    slope, level = constant + _trust(loss(constant) - loss(best)) * (best - constant)
    return float(slope / spread), float(level - slope / spread * mean)


def least_squares(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, rate: float | None
) -> tuple[float, float]:
    """`scale_and_shift` for a numeric target whose mean is `rate`, or else that of these rows."""
    weights = _as_rows(weights)
    centre, mean = np.average([logits, labels], 1, weights)
    (spread, shared), (_, variance) = np.cov(logits, labels, aweights=weights, bias=True)
    slope = max(shared / (spread or 1), _LEAST_SCALE)
    explained = np.clip(slope * shared / (variance or 1), 0, 1 - 1e-12)
    rate = mean if rate is None else rate
    # These rows' mean is off by chance. The logits show the part of that which they explain.
    level = explained * (mean - rate) - slope * centre
    trust = _trust(-(weights.sum() - 2) / 2 * np.log1p(-explained))  # a line fits any two rows
    return float(trust * slope), float(rate + trust * level)


def _as_rows(weights: np.ndarray) -> np.ndarray:
    """Scaled to add up to the effective number of rows."""
    return weights * (weights.sum() / (weights**2).sum())


def _trust(gain: float) -> float:
    """The share of a gain in summed log likelihood that chance does not explain."""
    return max(1 - _CHANCE_GAIN / max(gain, _CHANCE_GAIN), _LEAST_SCALE)
