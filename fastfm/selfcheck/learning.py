"""Training small models on planted interactions, to show that the gradients teach."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastfm.nn import CCPMStack, FactorizationMachine, FieldEmbedding
from fastfm.selfcheck.planted import Clicks


class Logits(nn.Module):
    """Embeddings, then layers that end in one number a sample."""

    def __init__(self, embedding: FieldEmbedding, layers: nn.Module | None = None) -> None:
        super().__init__()
        self.embedding, self.layers = embedding, layers

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        return (x.dense() if self.layers is None else self.layers(x)).flatten(1).sum(1)


def small_models(field_sizes: tuple[int, ...], dim: int = 8) -> dict[str, nn.Module]:
    stack = CCPMStack(len(field_sizes), channels=(4, 4), heights=(3, 3))
    head = nn.Linear(stack.channels[-1] * stack.k[-1] * dim, 1)
    return {
        "linear": Logits(FieldEmbedding(field_sizes, 1)),
        "FM": FactorizationMachine(field_sizes, dim),
        "CCPM": Logits(FieldEmbedding(field_sizes, dim, std=0.1), nn.Sequential(stack, nn.Flatten(), head)),
    }


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click outscores a non-click, with ties as half."""
    clicks, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return below.double().mean().item() / (2 * len(others))


def held_out_auc(model: nn.Module, clicks: Clicks, device: torch.device, epochs: int = 4) -> float:
    """Train on the first four fifths of the rows, and score the rest."""
    ids, labels, cut = clicks.ids.to(device), clicks.labels.to(device), len(clicks.ids) * 4 // 5
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.02)
    for _ in range(epochs):
        for batch in torch.randperm(cut, device=device).split(256):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        return auc(model(ids[cut:]), labels[cut:])
