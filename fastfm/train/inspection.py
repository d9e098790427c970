"""What a fitted model has learned: the vectors of values, and what pairs of columns contribute."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fastfm import models
from fastfm.common.checks import as_int
from fastfm.ops.bilinear import bilinear
from fastfm.ops.ffm import ffm
from fastfm.ops.pairwise import pairwise_dot
from fastfm.train.fitted import Fitted
from fastfm.train.frames import column_name
from fastfm.train.inputs import Encoded, upload
from fastfm.train.matrices import Matrix, MatrixEncoder, as_matrix

_PIECE = 1 << 22  # products of two numbers


@torch.no_grad()
def embeddings(fitted: Fitted, column: Any, values: Any) -> np.ndarray:
    if not pd.api.types.is_list_like(values, allow_sets=False):
        raise TypeError(f"values must be a list, an array or a Series, got {values!r}")
    inputs = upload(_encode_column(fitted, column, values), fitted.device)
    table = fitted.model.get_parameter("embedding.embedding.weight")
    if inputs.offsets is None:
        vectors = table[inputs.ids[:, 0]]
    else:
        options: dict[str, Any] = dict(mode="sum", per_sample_weights=inputs.values, include_last_offset=True)
        vectors = nn.functional.embedding_bag(inputs.ids.long(), table, inputs.offsets, **options)
    if isinstance(fitted.model, models.FFM):
        fields = list(fitted.columns)
        vectors = vectors.unflatten(1, (len(fields), -1))[:, list(map(fields.index, fitted.features))]
    return vectors.cpu().numpy()


def _encode_column(fitted: Fitted, column: Any, values: Any) -> Encoded:
    encoder = fitted.encoder
    if isinstance(encoder, MatrixEncoder):
        if as_int("column", column, 0) >= encoder.width:
            raise ValueError(f"column must be below the matrix's width, {encoder.width}, got {column}")
        count = len(values)
        matrix = Matrix((values, np.full(count, column), np.arange(count + 1)), (count, encoder.width))
        return encoder.encode(as_matrix(matrix, "values"))
    name = column_name(column)
    if name not in encoder.columns:
        raise ValueError(f"the model has no column {name!r}; it was fitted on {fitted.features}")
    cells = pd.Series(values, dtype=None if hasattr(values, "dtype") else object)
    return encoder.only([name]).encode(cells.to_frame(name))


@torch.no_grad()
def pair_importance(fitted: Fitted, X: Any) -> pd.DataFrame:
    fitted.require_columns("pair_importance")
    fields, inputs = list(fitted.columns), fitted.encode(X)
    if not len(inputs):
        raise ValueError("X has no rows to average over")
    embedding = fitted.model.get_submodule("embedding")
    pieces = inputs.split(_PIECE // (len(fields) ** 2 * fitted.architecture["dim"]) + 1)
    with torch.autocast(fitted.device.type, enabled=False):
        sums = [_pair_terms(fitted, embedding(*piece.arguments).dense()).abs().sum(0) for piece in pieces]
    means = np.zeros((len(fields), len(fields)))
    means[np.triu_indices(len(fields), 1)] = torch.stack(sums).cpu().double().sum(0).numpy() / len(inputs)
    table = pd.DataFrame((means + means.T) * fitted.objective.unit, fields, fields)
    return table.loc[fitted.features, fitted.features]


def _pair_terms(fitted: Fitted, rows: Tensor) -> Tensor:
    """`[B, P]`: what each pair of the `[B, F, D]` rows adds to the logit."""
    model: Any = fitted.model
    match fitted.architecture["model"]:
        case "fm" | "deepfm":
            return pairwise_dot(rows)
        case "hofm":
            return pairwise_dot(rows) * model.output[0]
        case "fwfm":
            return pairwise_dot(rows) * model.pair_weight
        case "fmfm":
            return bilinear(rows, model.pair_weight, reduce="pair")
        case "ffm":
            return ffm(rows.unflatten(2, (rows.shape[1], -1)), reduce="pair")
        case "afm":
            first, second = torch.triu_indices(rows.shape[1], rows.shape[1], 1, device=rows.device)
            products = rows[:, first] * rows[:, second]
            hidden = nn.functional.linear(products, model.attention_weight, model.attention_bias).relu()
            return (hidden @ model.projection).softmax(1) * (products @ model.output)
        case name:
            raise ValueError(
                f"the model {name!r} mixes its pairs in later layers, so none has a contribution of its own; "
                'pair_importance needs "fm", "ffm", "fwfm", "fmfm", "afm", "hofm" or "deepfm"'
            )
