"""Whether two implementations of an op agree, in the result and in every gradient."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastfm.selfcheck.trial import Trial
from fastfm.selfcheck.workload import DEVICE

LIMIT = 1e-4  # relative error in float32
HALF_PEER_LIMIT = 3e-2  # for the result of plain PyTorch, which rounds after every step


def exact_convolutions() -> Any:
    """A context without TF32, whose rounding would change what CCPM selects in most columns."""
    if DEVICE.type != "cuda":
        return contextlib.nullcontext()
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Either may be sparse."""

    def norm(tensor: Tensor) -> float:
        return (tensor.coalesce().values() if tensor.is_sparse else tensor).norm().item()

    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.float(), expected.float()
    difference = expected - actual if actual.is_sparse else actual - expected
    return norm(difference) / max(norm(expected), 1e-30)


def assert_agree(actual: Sequence[Tensor], expected: Sequence[Tensor], limit: float = LIMIT) -> float:
    """Compares a result and then its gradients. Returns the largest relative error."""
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    for position, error in enumerate(errors):
        if not error <= limit:
            what = f"gradient {position}" if position else "the result"
            raise AssertionError(f"{what} has a relative error of {error:.1e}, above {limit:.0e}")
    return max(errors)


class Checker:
    """Compares what implementations return for `given`, when called inside `conditions()`."""

    def __init__(self, trial: Trial, given: Tensor) -> None:
        self.trial, self.given = trial, given
        self._yardstick: Sequence[Tensor] | None = None

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        """A near-tie may fall either way, so its column is left out of the result and the gradients."""
        trial = self.trial
        with exact_convolutions():
            if trial.task.untied:
                with torch.no_grad():
                    mask = trial.task.untied(trial.gather(self.given))
                if not mask.any():
                    raise AssertionError("every column has a near-tie, which leaves nothing to check")
                trial.mask = mask
            try:
                yield
            finally:
                trial.mask = None

    def __call__(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
        """Raises AssertionError if they disagree. Returns our largest relative error."""
        dtype = self.trial.workload.dtype
        if dtype.itemsize > 2:
            return assert_agree(ours, theirs)
        # Plain PyTorch sums a hot row's gradient in half precision, so it is no yardstick there.
        self._yardstick = self._yardstick or self._in_float32()
        layers = len(self.trial.task.weights) // 2 if self.trial.op.startswith("ccpm") else 1
        error = assert_agree(ours, self._yardstick, layers * torch.finfo(dtype).eps)  # each one rounds
        assert_agree(ours[:1], theirs[:1], HALF_PEER_LIMIT)
        return error

    def _in_float32(self) -> Sequence[Tensor]:
        half = self.trial
        wide = Trial(half.op, replace(half.workload, dtype=torch.float32), half.source, half.backward)
        for ours, copy in zip(half.parameters, wide.parameters, strict=True):
            copy.detach().copy_(ours.detach())
        wide.mask, wide.upstream = half.mask, None if half.upstream is None else half.upstream.float()
        return wide.passes(wide.peer)(self.given if half.tables else self.given.float())
