"""Encoded rows on the device, and a model's logits and metrics on them."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

_PREDICT_ROWS = 16_384


class Examples(NamedTuple):
    ids: Tensor  # [N, F] int32 table rows
    labels: Tensor  # [N] float32
    weights: Tensor | None  # [N] float32

    @classmethod
    def on(
        cls, device: torch.device, ids: np.ndarray, labels: np.ndarray, weights: np.ndarray | None
    ) -> "Examples":
        def floats(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.float32)).to(device)

        return cls(upload_ids(ids, device), floats(labels), None if weights is None else floats(weights))

    def take(self, rows: Tensor) -> "Examples":
        weights = None if self.weights is None else self.weights.index_select(0, rows)
        return Examples(self.ids.index_select(0, rows), self.labels.index_select(0, rows), weights)

    def labels_and_weights(self) -> tuple[np.ndarray, np.ndarray]:
        weights = torch.ones_like(self.labels) if self.weights is None else self.weights
        return self.labels.bool().cpu().numpy(), weights.cpu().double().numpy()

    def total_loss(self, logits: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(
            logits, self.labels, self.weights, reduction="sum"
        )


def upload_ids(ids: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(ids).to(device).contiguous()


@torch.no_grad()
def logits_of(model: nn.Module, ids: Tensor) -> Tensor:
    with torch.autocast(ids.device.type, enabled=False):
        return torch.cat([model(piece) for piece in ids.split(_PREDICT_ROWS)])


def metrics_of(logits: Tensor, examples: Examples) -> dict[str, float]:
    labels, weights = examples.labels_and_weights()
    return {
        "logloss": float(examples.total_loss(logits.float())) / float(weights.sum()),
        "auc": float(roc_auc_score(labels, logits.cpu().numpy(), sample_weight=weights)),
    }
