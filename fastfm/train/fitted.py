"""All that a fit produces, and how it maps onto the model file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from fastfm.train import network
from fastfm.train.encoder import Column, Encoder
from fastfm.train.kinds import Sample
from fastfm.train.labels import class_array
from fastfm.train.learner import Moments

_COLUMN_ARRAYS = ("edges", "keys", "rows")


@dataclass(frozen=True)
class Fitted:
    classes: np.ndarray
    features: list[str]  # the columns in the order of the first X
    encoder: Encoder
    architecture: dict[str, Any]
    model: nn.Module
    mean_weight: float  # sample weights are divided by it, in later chunks too
    history: list[dict[str, float]] = field(default_factory=list)
    best_index: int = -1
    moments: Moments = field(default_factory=dict)  # between calls of partial_fit; not saved
    class_rows: np.ndarray | None = None  # [2]: of all the data so far, whose base rate the bias follows

    @property
    def device(self) -> torch.device:
        return self.model.get_parameter("bias").device

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description of plain JSON values, and arrays by name."""
        arrays = {}
        for name, weight in self.model.named_parameters():
            used = weight[: self.encoder.taken + 1] if network.is_table(self.model, weight) else weight
            arrays[f"model.{name}"] = used.detach().cpu().contiguous().numpy()
        for position, column in enumerate(self.encoder.columns.values()):
            arrays |= {f"columns.{position}.{part}": getattr(column, part) for part in _COLUMN_ARRAYS}
            if column.sample is not None:
                arrays |= {f"columns.{position}.{part}": it for part, it in column.sample._asdict().items()}
        if self.class_rows is not None:
            arrays["class_rows"] = self.class_rows
        description = {
            "classes": self.classes.tolist(),
            "features": self.features,
            "columns": [{"name": name, "kind": column.kind} for name, column in self.encoder.columns.items()],
            "buckets": self.encoder.buckets,
            "rows": self.encoder.taken + 1,
            "architecture": self.architecture,
            "mean_weight": self.mean_weight,
            "history": self.history,
            "best_index": self.best_index,
        }
        return description, arrays

    @classmethod
    def unpack(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], device: torch.device
    ) -> "Fitted":
        columns = {
            column["name"]: _column(column["kind"], f"columns.{position}", arrays)
            for position, column in enumerate(description["columns"])
        }
        model = network.build(description["architecture"], description["rows"], seed=0)
        model.load_state_dict(
            {name: torch.from_numpy(arrays[f"model.{name}"]) for name in model.state_dict()}
        )
        return cls(
            class_array(description["classes"]),
            description["features"],
            Encoder(columns, description["buckets"], description["rows"] - 1),
            description["architecture"],
            model.to(device),
            description["mean_weight"],
            description["history"],
            description["best_index"],
            class_rows=arrays.get("class_rows"),
        )


def _column(kind: str, prefix: str, arrays: dict[str, np.ndarray]) -> Column:
    edges, keys, rows = (arrays[f"{prefix}.{part}"] for part in _COLUMN_ARRAYS)
    sample = None
    if f"{prefix}.numbers" in arrays:
        sample = Sample(arrays[f"{prefix}.numbers"], arrays[f"{prefix}.labels"])
    return Column(kind, edges, keys, rows, sample)
