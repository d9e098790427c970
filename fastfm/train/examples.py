"""Encoded rows and their labels on the device, and a model's logits on them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastfm.train.inputs import Encoded, Inputs, upload
from fastfm.train.objectives import Objective

PREDICT_ROWS = 16_384


class Examples(NamedTuple):
    inputs: Inputs
    labels: Tensor  # [N] float32, in the objective's units
    weights: Tensor | None  # [N] float32
    objective: Objective

    @classmethod
    def on(
        cls,
        device: torch.device,
        encoded: Encoded,
        labels: np.ndarray,
        weights: np.ndarray | None,
        objective: Objective,
    ) -> "Examples":
        def floats(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.float32)).to(device)

        inputs, targets = upload(encoded, device), floats(objective.standardised(labels))
        return cls(inputs, targets, None if weights is None else floats(weights), objective)

    def take(self, rows: Tensor) -> "Examples":
        weights = None if self.weights is None else self.weights.index_select(0, rows)
        return Examples(self.inputs.take(rows), self.labels.index_select(0, rows), weights, self.objective)

    def where(self, chosen: np.ndarray) -> "Examples":
        return self.take(torch.from_numpy(np.flatnonzero(chosen)).to(self.labels.device))

    def labels_and_weights(self) -> tuple[np.ndarray, np.ndarray]:
        weights = torch.ones_like(self.labels) if self.weights is None else self.weights
        return self.labels.cpu().double().numpy(), weights.cpu().double().numpy()

    def total_loss(self, logits: Tensor) -> Tensor:
        return self.objective.total_loss(logits, self.labels, self.weights)


@torch.no_grad()
def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    with torch.autocast(inputs.ids.device.type, enabled=False):
        return torch.cat([model(*piece.arguments) for piece in inputs.split(PREDICT_ROWS)])
