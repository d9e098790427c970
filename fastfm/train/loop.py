"""Epochs, early stopping and the progress bar."""

import math
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastfm.train.calibration import to_constant
from fastfm.train.examples import Examples, logits_of
from fastfm.train.learner import Learner, Stepper
from fastfm.train.network import is_table, rescale, tables
from fastfm.train.objectives import Objective

_PATIENT_STEPS = 200  # interactions start near zero, and can take this long to show a gain
_STEPS_PER_LOOK = 128  # reading the loss waits for the device


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    epochs: int
    metric: str
    eval_every: int | None
    patience: int | str | None
    verbose: bool | None

    @property
    def hides_progress(self) -> bool | None:
        return None if self.verbose is None else not self.verbose


def check_finite(steps: int, *tensors: Tensor) -> None:
    if not all(math.isfinite(tensor.detach().sum()) for tensor in tensors):
        raise FloatingPointError(
            f"the loss turned NaN or inf within {steps} steps; lower learning_rate or init_scale"
        )


def judged(
    objective: Objective,
    logits: Tensor,
    labels: np.ndarray,
    weights: np.ndarray,
    base_rate: float | None,
    calibrate: bool = True,
) -> tuple[dict[str, float], tuple[float, float]]:
    """The metrics of validation rows once calibrated, and the scale and shift that do that."""
    outputs = logits.cpu().double().numpy()
    scale, shift = objective.calibrated(outputs, labels, weights, base_rate) if calibrate else (1.0, 0.0)
    return objective.metrics(scale * outputs + shift, labels, weights), (scale, shift)


def rank(entry: dict[str, float], metric: str, objective: Objective) -> tuple[float, float]:
    """The loss breaks ties: the AUC can reach 1 long before the probabilities are any good."""
    return entry[metric] if metric == "auc" else -entry[metric], -entry[objective.metric_names[0]]


class _Best(NamedTuple):
    entry: int  # of the history
    weights: dict[str, Tensor]
    calibration: tuple[float, float]  # a scale and a shift


class Run:
    """Training on the `rows` of `examples`. Each evaluation adds an entry to `history`.

    Early stopping judges the model as it would be once calibrated, since a model often goes on learning
    after it has grown overconfident. `base_rate` is the data's mean label, if `validation` is a part of it.
    """

    def __init__(
        self,
        learner: Learner,
        examples: Examples,
        rows: Tensor,
        validation: Examples | None,
        schedule: Schedule,
        base_rate: float | None = None,
    ) -> None:
        self.base_rate, self.objective = base_rate, examples.objective
        self.model, self.rows, self.validation, self.schedule = learner.model, rows, validation, schedule
        batch_size = min(schedule.batch_size, len(rows))
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.stepper = Stepper(learner, examples, batch_size, self.steps_per_epoch * schedule.epochs)
        self.every = schedule.eval_every or self.steps_per_epoch
        self.patience = float(
            max(3, math.ceil(_PATIENT_STEPS / self.every))
            if schedule.patience == "auto"
            else schedule.patience or math.inf
        )
        self.history: list[dict[str, float]] = []
        self.steps = 0
        self._best: _Best | None = None
        self._rows_since_entry = self._rows_unshown = 0

    @property
    def best_index(self) -> int:
        """The entry of `history` whose weights the model ends with."""
        return len(self.history) - 1 if self._best is None else self._best.entry

    def fit(self, seed: int) -> None:
        """Train, and end with the best weights, calibrated, even if Ctrl-C comes first."""
        try:
            self._train(seed)
        except KeyboardInterrupt:
            if not self.steps:
                raise
            kept = "latest" if self._best is None else "best"
            warnings.warn(f"interrupted after {self.steps} steps; keeping the {kept} weights", stacklevel=4)
        self.model.zero_grad()
        if self._best is not None:
            self.model.load_state_dict(self._best.weights)
            rescale(self.model, *self._best.calibration)
        elif self.validation is None and self.base_rate is not None and self.schedule.patience is not None:
            rescale(self.model, *to_constant(self.objective.constant(self.base_rate)))
        self._check_weights(slice(None))

    def fit_once(self, seed: int, shift: float) -> None:
        """Add `shift` to the bias of a model in use, and train it. On any error it is left as it was."""
        touched = self.rows.new_zeros(tables(self.model)[0].num_embeddings, dtype=torch.bool)
        touched[self.stepper.examples.inputs.ids] = True
        rows = touched.nonzero()[:, 0]
        with self.stepper.learner.undoing_failure(rows):
            self.model.get_parameter("bias").detach().add_(shift)
            self._train(seed)
            self._check_weights(rows)

    def _train(self, seed: int) -> None:
        schedule, device = self.schedule, self.rows.device
        rng = torch.Generator(device).manual_seed(seed)
        last = self.steps_per_epoch * schedule.epochs
        bar = tqdm(
            total=len(self.rows) * schedule.epochs,
            unit=" rows",
            unit_scale=True,
            disable=schedule.hides_progress,
        )
        with bar, self.stepper.running(seed + 1):
            for epoch in range(1, schedule.epochs + 1):
                bar.set_description(f"epoch {epoch}", refresh=False)
                order = self.rows[torch.randperm(len(self.rows), generator=rng, device=device)]
                for rows in order.split(self.stepper.batch_size):
                    self.stepper(rows)
                    self.steps += 1
                    self._rows_since_entry += len(rows)
                    self._rows_unshown += len(rows)
                    if self.steps % self.every == 0 or self.steps == last:
                        self._evaluate(epoch)
                        self._show(bar, self.history[-1]["loss"])
                        if len(self.history) - 1 - self.best_index >= self.patience:
                            return
                    elif self.steps % _STEPS_PER_LOOK == 0:
                        self._show(bar, self._mean_loss())

    def _check_weights(self, rows: Tensor | slice) -> None:
        """No loss has seen what the last step did to these table rows and the other parameters."""
        weights = [each[rows] if is_table(self.model, each) else each for each in self.model.parameters()]
        some = self.stepper.examples.inputs.take(self.rows[:256])
        check_finite(self.steps, logits_of(self.model, some), *weights)

    def _mean_loss(self) -> float:
        check_finite(self.steps, self.stepper.loss)
        return float(self.stepper.loss) * self.objective.loss_unit / self._rows_since_entry

    def _evaluate(self, epoch: int) -> None:
        entry = {"epoch": epoch, "step": self.steps, "loss": self._mean_loss()}
        self.stepper.loss.zero_()
        self._rows_since_entry = 0
        if self.validation is None:
            return self.history.append(entry)
        logits, stops_early = (
            logits_of(self.model.eval(), self.validation.inputs),
            self.schedule.patience is not None,
        )
        self.model.train()
        check_finite(self.steps, logits)
        truth = self.validation.labels_and_weights()
        metrics, calibration = judged(self.objective, logits, *truth, self.base_rate, stops_early)
        self.history.append(entry | metrics)
        if stops_early and (self._best is None or self._rank(-1) > self._rank(self._best.entry)):
            # One assignment, so that Ctrl-C cannot leave half of two states.
            weights = {name: weight.clone() for name, weight in self.model.state_dict().items()}
            self._best = _Best(len(self.history) - 1, weights, calibration)

    def _rank(self, index: int) -> tuple[float, float]:
        return rank(self.history[index], self.schedule.metric, self.objective)

    def _show(self, bar: tqdm, loss: float) -> None:
        shown = {"loss": loss}
        if self.history and self.validation is not None:
            shown[self.schedule.metric] = self.history[-1][self.schedule.metric]
        bar.set_postfix({name: f"{value:.4f}" for name, value in shown.items()}, refresh=False)
        bar.update(self._rows_unshown)
        self._rows_unshown = 0
