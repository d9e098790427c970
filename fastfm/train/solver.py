"""The penalised optimum of an FM or FFM on a few rows, by L-BFGS over all of them at once."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastfm.train.examples import Examples
from fastfm.train.priors import Penalties, Terms

_PASSES, _MEMORY = 40, 5
_SETTLED = 0.002  # a change in the summed loss


class Solution(NamedTuple):
    bias: Tensor
    weights: Tensor  # [terms, 1]
    embeddings: Tensor  # [terms, width]
    loss: float = 0.0  # a row's, without the penalties


class Solver:
    """`model` lends its arithmetic and its starting weights, and is left as it was."""

    def __init__(self, model: nn.Module, terms: Terms, examples: Examples, curvature: float) -> None:
        """`curvature` is that of a row's loss, and the variance of its slope, before any training."""
        self.model, self.terms, self.examples, self.curvature = model, terms, examples, curvature
        self.counts, self.passes = terms.counts(examples.inputs), 0
        table = model.get_parameter("embedding.embedding.weight").detach()
        embeddings = nn.functional.pad(table, (0, 0, 0, len(terms.kinds) - len(table)))
        self.start = Solution(
            model.get_parameter("bias").detach().clone(),
            embeddings.new_zeros(len(embeddings), 1),
            embeddings * (self.counts > 0)[:, None],
        )

    def weights(self, solution: Solution) -> dict[str, Tensor]:
        """The model's `state_dict`."""
        return {
            "bias": solution.bias,
            "linear.weight": self.terms.table(solution.weights),
            "embedding.embedding.weight": self.terms.table(solution.embeddings),
        }

    def logits(self, solution: Solution, examples: Examples) -> Tensor:
        return torch.func.functional_call(self.model, self.weights(solution), examples.inputs.arguments)

    def solve(self, penalties: Penalties, near: Solution) -> Solution:
        rows, kinds = len(self.examples.labels), self.terms.kinds
        counts = [self.counts.new_tensor(rows), self.counts[:, None]]
        pulls = [self.counts.new_zeros(()), penalties.of_weights(kinds)[:, None]]
        first = [near.bias, near.weights]
        if penalties.pairs is not None:
            partners = max(float(self.counts[: self.terms.size].sum()) / rows - 1, 1)
            counts.append(self.counts[:, None])
            pulls.append(penalties.of_embeddings(kinds, self.counts, self.curvature * partners)[:, None])
            # A stronger penalty may have left zeros, from which no gradient leads away.
            first.append(near.embeddings + self.start.embeddings)
        # In these units the loss curves about alike along every term.
        units = [(self.curvature * count + pull).rsqrt() for count, pull in zip(counts, pulls, strict=True)]
        free = [(each / unit).requires_grad_() for each, unit in zip(first, units, strict=True)]

        def current() -> tuple[list[Tensor], Tensor]:
            parts = [each * unit for each, unit in zip(free, units, strict=True)]
            return parts, self.examples.total_loss(self.logits(self._completed(parts), self.examples))

        def objective() -> Tensor:
            optimizer.zero_grad()
            parts, loss = current()
            for pull, part in zip(pulls, parts, strict=True):
                loss = loss + (pull * part * part).sum() / 2
            loss.backward()
            self.passes += 1
            return loss.detach()

        optimizer = torch.optim.LBFGS(
            free,
            max_iter=_PASSES,
            history_size=_MEMORY,
            tolerance_change=_SETTLED if penalties.pairs is None else _SETTLED / 100,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(objective)
        with torch.no_grad():
            parts, loss = current()
        return self._completed(parts, float(loss) / rows)

    def _completed(self, parts: list[Tensor], loss: float = 0.0) -> Solution:
        return Solution(parts[0], parts[1], parts[2] if len(parts) > 2 else self.start.embeddings, loss)
