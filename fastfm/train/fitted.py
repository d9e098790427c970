"""All that a fit produces, and how it maps onto the model file."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from torch import Tensor, nn

from fastfm.train import network
from fastfm.train.encoder import Column, Encoder
from fastfm.train.frames import as_frame, column_name
from fastfm.train.inputs import Encoded, Inputs, upload
from fastfm.train.kinds import Sample
from fastfm.train.labels import Labelled, class_array, log_odds
from fastfm.train.learner import Moments
from fastfm.train.matrices import Matrix, MatrixEncoder, as_matrix
from fastfm.train.objectives import LogLoss, Objective, SquaredError
from fastfm.train.requests import encode_request
from fastfm.train.unknown import check_known

_COLUMN_ARRAYS = ("edges", "keys", "rows")


@dataclass(frozen=True)
class Fitted:
    classes: np.ndarray | None  # None for a regressor
    features: list[str]  # the columns in the order of the first X; none if that was sparse
    encoder: Encoder | MatrixEncoder
    architecture: dict[str, Any]
    model: nn.Module
    mean_weight: float  # sample weights are divided by it, in later chunks too
    history: list[dict[str, float]] = field(default_factory=list)
    best_index: int = -1
    moments: Moments = field(default_factory=dict)  # between calls of partial_fit; not saved
    class_rows: np.ndarray | None = None  # [2]: of all the data so far, whose base rate the bias follows
    objective: Objective = LogLoss()  # noqa: RUF009 (immutable, and earlier pickles read it from the class)

    @property
    def device(self) -> torch.device:
        return self.model.get_parameter("bias").device

    @property
    def columns(self) -> dict[str, Column]:
        """In the order of the model's fields."""
        return self.encoder.columns if isinstance(self.encoder, Encoder) else {}

    def require_columns(self, method: str) -> None:
        if not self.columns:
            raise ValueError(f"{method} needs a model fitted on a table of columns, not on a sparse matrix")

    def including(self, data: Labelled) -> tuple["Fitted", float]:
        """With these labels counted too, and how far that moves the bias."""
        if isinstance(self.objective, SquaredError):
            objective = self.objective.including(data.labels, data.weights, self.mean_weight)
            return replace(self, objective=objective), 0.0
        if self.class_rows is None:
            return self, 0.0
        class_rows = self.class_rows + data.class_rows()
        return replace(self, class_rows=class_rows), log_odds(class_rows) - log_odds(self.class_rows)

    def read(self, X: Any, name: str = "X") -> pd.DataFrame | Matrix:
        """`X` in the form that the encoder takes."""
        if isinstance(self.encoder, MatrixEncoder):
            return as_matrix(X, name, self.encoder.width)
        return as_frame(self.as_rows(X), name, self.features)

    def as_rows(self, X: Any) -> Any:
        """A dict of cells as a list of one row. Beside a single value, a bag column's list is a cell."""
        if type(X) is not dict:
            return X
        listed = [
            name for name, cell in X.items() if type(cell) not in (str, int, float) and is_list_like(cell)
        ]
        if len(listed) == len(X):
            return X
        bags = {name for name, column in self.columns.items() if column.kind == "bag"} if listed else ()
        return [X] if all(column_name(name) in bags for name in listed) else X

    def encode(self, X: Any) -> Inputs:
        ids = encode_request(self.encoder, self.as_rows(X)) if isinstance(self.encoder, Encoder) else None
        return upload(self.encode_read(self.read(X), "X") if ids is None else ids, self.device)

    def encode_read(self, table: pd.DataFrame | Matrix, name: str, names: list[str] | None = None) -> Encoded:
        """What `read` returned, or only the columns `names` of a frame."""
        if isinstance(self.encoder, MatrixEncoder):
            return self.encoder.encode(table)
        encoder = self.encoder if names is None else self.encoder.only(names)
        encoded = encoder.encode(table)
        check_known(encoder, table, encoded, name)
        return encoded

    def raw(self, logits: Tensor) -> np.ndarray:
        """The model's outputs in float64, and in the target's units."""
        outputs = logits.cpu().double().numpy()
        return outputs if self.classes is not None else outputs * self.objective.unit + self.objective.mean

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description of plain JSON values, and arrays by name."""
        arrays = {}
        for name, weight in self.model.named_parameters():
            used = weight[: self.encoder.taken + 1] if network.is_table(self.model, weight) else weight
            arrays[f"model.{name}"] = used.detach().cpu().contiguous().numpy()
        for position, column in enumerate(self.columns.values()):
            arrays |= {f"columns.{position}.{part}": getattr(column, part) for part in _COLUMN_ARRAYS}
            if column.sample is not None:
                arrays |= {f"columns.{position}.{part}": it for part, it in column.sample._asdict().items()}
        if self.class_rows is not None:
            arrays["class_rows"] = self.class_rows
        description: dict[str, Any] = {
            "features": self.features,
            "columns": [{"name": name, "kind": column.kind} for name, column in self.columns.items()],
            "buckets": self.encoder.buckets,
            "rows": self.encoder.taken + 1,
            "architecture": self.architecture,
            "mean_weight": self.mean_weight,
            "history": self.history,
            "best_index": self.best_index,
        }
        if self.classes is None:
            description["target"] = asdict(self.objective)
        else:
            description["classes"] = self.classes.tolist()
        if isinstance(self.encoder, MatrixEncoder):
            description["width"] = self.encoder.width
            arrays |= {f"matrix.{part}": getattr(self.encoder.seen, part) for part in _COLUMN_ARRAYS}
            arrays["matrix.scales"] = self.encoder.scales
        return description, arrays

    @classmethod
    def unpack(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], device: torch.device
    ) -> "Fitted":
        model = network.build(description["architecture"], description["rows"], seed=0)
        model.load_state_dict(
            {name: torch.from_numpy(arrays[f"model.{name}"]) for name in model.state_dict()}
        )
        regresses = "target" in description
        return cls(
            None if regresses else class_array(description["classes"]),
            description["features"],
            _encoder(description, arrays),
            description["architecture"],
            model.to(device),
            description["mean_weight"],
            description["history"],
            description["best_index"],
            class_rows=arrays.get("class_rows"),
            objective=SquaredError(**description["target"]) if regresses else LogLoss(),
        )


def _encoder(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Encoder | MatrixEncoder:
    buckets, taken = description["buckets"], description["rows"] - 1
    if "width" in description:
        seen = _column("text", "matrix", arrays)
        return MatrixEncoder(description["width"], buckets, taken, seen, arrays["matrix.scales"])
    columns = {
        column["name"]: _column(column["kind"], f"columns.{position}", arrays)
        for position, column in enumerate(description["columns"])
    }
    return Encoder(columns, buckets, taken)


def _column(kind: str, prefix: str, arrays: dict[str, np.ndarray]) -> Column:
    edges, keys, rows = (arrays[f"{prefix}.{part}"] for part in _COLUMN_ARRAYS)
    sample = None
    if f"{prefix}.numbers" in arrays:
        sample = Sample(arrays[f"{prefix}.numbers"], arrays[f"{prefix}.labels"])
    return Column(kind, edges, keys, rows, sample)
