"""Training on small data: choose the penalties on held-out rows, then fit every row with them."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from fastfm.train.examples import Examples
from fastfm.train.labels import Labelled, fewest
from fastfm.train.loop import Schedule, check_finite, judged, rank
from fastfm.train.network import rescale, tables
from fastfm.train.priors import LINE, VALUE, Penalties
from fastfm.train.solver import Solution, Solver

_MOST_ROWS, _MOST_WORK = 100_000, 1 << 24  # work: cells times the table's width
_FACTOR, _MOST_MOVES = 3.0, 5  # of a first-order penalty
_PAIRS = 4 / 1.6 ** np.arange(10)  # noise alone starts to move the embeddings at about 2
_CLEARLY_WORSE = 1.01
_LUCK = 3.0  # in held-out rows times the log of a ratio of losses, what interactions may gain by chance


def suits_search(data: Labelled, model: nn.Module) -> bool:
    """Whether the data is small, but has rows to hold out. A sparse matrix's `size` is its non-zeros."""
    work = data.table.size * tables(model)[0].embedding_dim
    return len(data.labels) <= _MOST_ROWS and work <= _MOST_WORK and fewest(data.labels) > 1


class _Trial(NamedTuple):
    entry: int  # of the history
    penalties: Penalties
    solutions: list[Solution]  # by fold
    calibration: tuple[float, float]


class Search:
    """Each trial of some penalties adds an entry to `history`.

    `folds` are pairs of training and validation rows. `base_rate` is as in `Run`.
    """

    def __init__(
        self,
        whole: Solver,
        folds: list[tuple[Examples, Examples]],
        schedule: Schedule,
        base_rate: float | None,
    ) -> None:
        self.whole, self.schedule, self.base_rate = whole, schedule, base_rate
        self.solvers = [Solver(whole.model, whole.terms, rows, whole.curvature) for rows, _ in folds]
        self.validation = [rows for _, rows in folds]
        self.history: list[dict[str, float]] = []
        self._best: _Trial | None = None

    @property
    def best(self) -> _Trial:
        assert self._best is not None
        return self._best

    @property
    def best_index(self) -> int:
        return self.best.entry

    def fit(self) -> None:
        """End with the weights of the best trial's penalties and calibration, even if Ctrl-C comes first."""
        try:
            with torch.autocast(self.whole.counts.device.type, enabled=False):
                with tqdm(self._trials(), unit=" trials", disable=self.schedule.hides_progress) as bar:
                    for trial in bar:
                        metric = self.schedule.metric
                        bar.set_postfix({metric: f"{self.history[trial.entry][metric]:.4f}"}, refresh=False)
                solution = self.best.solutions[0]
                if self.solvers[0].examples is not self.whole.examples:
                    solution = self.whole.solve(self.best.penalties, solution)
        except KeyboardInterrupt:
            if self._best is None:
                raise
            warnings.warn(
                f"interrupted after {len(self.history)} trials; keeping the best weights", stacklevel=4
            )
            solution = self.best.solutions[0]
        self.whole.model.load_state_dict(self.whole.weights(solution))
        rescale(self.whole.model, *self.best.calibration)

    def _trials(self) -> Iterator[_Trial]:
        """First the best linear model, so that interactions are kept only where they add to it."""
        yield self._try(Penalties(), [solver.start for solver in self.solvers])
        kinds = self.whole.terms.kinds[self.whole.counts > 0]
        for name, kind in (("values", VALUE), ("curves", LINE), ("lines", LINE)):
            before = self.best
            for factor in (_FACTOR, 1 / _FACTOR) if kind in kinds else ():
                for _ in range(_MOST_MOVES if self.best is before else 0):
                    penalties = self.best.penalties
                    moved = penalties._replace(**{name: getattr(penalties, name) * factor})
                    yield (trial := self._try(moved, self.best.solutions))
                    if trial is not self.best:
                        break
        trial = self.best
        for pairs in _PAIRS:
            yield (trial := self._try(trial.penalties._replace(pairs=float(pairs)), trial.solutions))
            # A plateau does not end the search, as a weaker penalty may yet show a gain.
            if self._loss(trial) > _CLEARLY_WORSE * self._loss(self.best):
                return

    def _loss(self, trial: _Trial) -> float:
        return self.history[trial.entry][self.whole.examples.objective.metric_names[0]]

    def _improves(self, trial: _Trial, rows: int) -> bool:
        adds_pairs = self.best.penalties.pairs is None and trial.penalties.pairs is not None
        if adds_pairs and self._loss(trial) * math.exp(_LUCK / rows) > self._loss(self.best):
            return False
        metric, objective = self.schedule.metric, self.whole.examples.objective
        new, old = (rank(self.history[each.entry], metric, objective) for each in (trial, self.best))
        return new > old

    def _try(self, penalties: Penalties, near: list[Solution]) -> _Trial:
        solutions = [solver.solve(penalties, each) for solver, each in zip(self.solvers, near, strict=True)]
        objective = self.whole.examples.objective
        logits = torch.cat(list(map(self.whole.logits, solutions, self.validation)))
        labels, weights = np.hstack([rows.labels_and_weights() for rows in self.validation])
        check_finite(self.solvers[0].passes, logits)
        # A free scale would hide a first-order penalty that is too strong.
        calibrate = penalties.pairs is not None
        metrics, calibration = judged(objective, logits, labels, weights, self.base_rate, calibrate)
        passes, loss = self.solvers[0].passes, solutions[0].loss * objective.loss_unit
        self.history.append({"epoch": passes, "step": passes, "loss": loss} | metrics)
        trial = _Trial(len(self.history) - 1, penalties, solutions, calibration)
        if self._best is None or self._improves(trial, len(labels)):
            self._best = trial
        return trial
