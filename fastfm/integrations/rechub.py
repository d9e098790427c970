"""torch-rechub: a table per field, a dict of inputs, and the fields chosen on each call."""

from typing import Any

import torch
from torch import Tensor

from fastfm.common.torch_internals import children_of, weight_of
from fastfm.integrations.interactions import (
    ATTENTION,
    CROSS,
    SENET,
    convolutions_obstacle,
    linears_obstacle,
    members,
    pair_sum,
    relu_cin,
    through_linears,
)
from fastfm.integrations.rules import is_plain, leaves, replaces
from fastfm.integrations.shared import Bag, check_float_ids, gather_fields, table_obstacle, tables_obstacle
from fastfm.ops.ffm import ffm

LAYERS = "torch_rechub.basic.layers"

leaves(CROSS, LAYERS, "CrossLayer", "CrossNetwork", "CrossNetV2", "CrossNetMix")
leaves(ATTENTION, LAYERS, "InteractingLayer", "MultiInterestSA")
leaves(ATTENTION, "torch_rechub.models.ranking", "din.ActivationUnit")
leaves(SENET, LAYERS, "SENETLayer", "CEN")


def _obstacle(layer: Any) -> str | None:
    return (
        None
        if is_plain(layer.input_mask, f"{LAYERS}.InputMask")
        else "its input_mask has a hook or another class"
    )


def _feature_obstacle(feature: Any) -> str | None:
    kind = type(feature).__name__
    if kind == "SequenceFeature":
        return None if feature.pooling in ("sum", "mean") else f"pools by {feature.pooling}"
    return None if kind in ("SparseFeature", "DenseFeature") else f"is a {kind}"


def _remarks(layer: Any) -> list[str]:
    reasons = [(feature.name, _feature_obstacle(feature)) for feature in layer.features]
    reasons += [(name, table_obstacle(table)) for name, table in layer.embed_dict.items()]
    return [f"calls with field {name}, which {why}" for name, why in dict.fromkeys(reasons) if why]


@replaces(f"{LAYERS}.EmbeddingLayer", "lookup", obstacle=_obstacle, remarks=_remarks)
def _embedding(layer: Any, x: Any, features: Any, squeeze_dim: bool = False) -> Tensor | None:
    by_name = children_of(layer.embed_dict)
    ids: list[Tensor] = []
    named_tables, bags, numbers = [], {}, []
    for feature in features:
        if _feature_obstacle(feature) is not None:
            return None
        kind, piece = type(feature).__name__, x[feature.name]
        if kind == "DenseFeature":
            numbers.append(piece)
            continue
        if kind == "SequenceFeature":
            if piece.ndim != 2 or not piece.shape[1]:
                return None
            bags[len(ids)] = Bag(piece.shape[1], feature.padding_idx, feature.pooling)
        name = feature.name if feature.shared_with is None else feature.shared_with
        ids.append(piece)
        named_tables.append((name, by_name[name]))
    if tables_obstacle(named_tables) is not None:
        return None
    for piece, (_, table) in zip(ids, named_tables, strict=True):
        check_float_ids(piece.dtype, weight_of(table).shape[0])
    embedded = _embed(ids, [table for _, table in named_tables], bags)
    if embedded is None or not squeeze_dim:
        return embedded
    flat = embedded.flatten(1)
    return torch.column_stack([flat, *(piece.float() for piece in numbers)]) if numbers else flat


def _embed(ids: list[Tensor], tables: list, bags: dict[int, Bag]) -> Tensor | None:
    if all(piece.ndim == 1 or field in bags for field, piece in enumerate(ids)):
        return gather_fields(ids, tables, bags, {}).dense()
    if bags or any(piece.ndim != 2 or piece.shape != ids[0].shape for piece in ids):
        return None
    # DeepFFM reads n ids from each field, for [B, F, n, D].
    embedded = gather_fields([piece.flatten() for piece in ids], tables, {}, {}).dense()
    return embedded.unflatten(0, ids[0].shape).transpose(1, 2).contiguous()


@replaces(f"{LAYERS}.FM", "fm or bi_interaction")
def _machine(layer: Any, x: Tensor) -> Tensor | None:
    return pair_sum(x, layer.reduce_sum)


@replaces(f"{LAYERS}.FFM", "ffm")
def _field_aware(layer: Any, x: Tensor) -> Tensor | None:
    if x.ndim != 4 or x.shape[1:3] != (layer.num_fields, layer.num_fields):
        return None
    return ffm(x, reduce="pair").unsqueeze(2) if layer.reduce_sum else ffm(x, reduce="none")


@replaces(
    f"{LAYERS}.BiLinearInteractionLayer",
    "bilinear",
    obstacle=lambda layer: linears_obstacle(members(layer.bilinear_layer), bias=False),
)
def _bilinear(layer: Any, x: Tensor) -> Tensor | None:
    return through_linears(x, layer.bilinear_layer, layer.bilinear_type)


replaces(f"{LAYERS}.CIN", "cin", obstacle=lambda layer: convolutions_obstacle(layer.conv_layers))(relu_cin)
