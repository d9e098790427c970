"""DeepCTR-Torch: a table per field, and all inputs side by side in one float matrix `X`."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fastfm.common.checks import sum_dtype
from fastfm.common.torch_internals import children_of, weight_of
from fastfm.integrations.ccpm import DEEPCTR_POOL
from fastfm.integrations.interactions import (
    ATTENTION,
    CROSS,
    NO_OP,
    SENET,
    attended,
    compressed,
    convolutions_obstacle,
    kernel_obstacle,
    linears_obstacle,
    members,
    outer_products,
    pair_dots,
    pair_sum,
    through_linears,
)
from fastfm.integrations.rules import is_plain, leaves, penalises, replaces
from fastfm.integrations.shared import Bag, check_float_ids, gather_fields, tables_obstacle
from fastfm.lookups.arguments import lookup
from fastfm.ops.kmax_pool import kmax_pool

LAYERS = "deepctr_torch.layers.interaction"
BASE_MODEL = "deepctr_torch.models.basemodel.BaseModel"
PAST_THE_END = -(2**62)  # stands for the ids beyond a sequence's length

leaves(CROSS, LAYERS, "CrossNet", "CrossNetMix")
leaves(
    ATTENTION,
    "deepctr_torch.layers",
    "interaction.InteractingLayer",
    "sequence.AttentionSequencePoolingLayer",
)
leaves(SENET, LAYERS, "SENETLayer")
leaves(NO_OP, LAYERS, "LogTransformLayer")


@penalises(
    BASE_MODEL,
    "DeepCTR's regulariser reads every row; build the model with l2_reg_embedding=0 and l2_reg_linear=0",
)
def _penalised(model: Any) -> list[Tensor]:
    listed = [each for weights, l1, l2 in model.regularization_weight if l1 > 0 or l2 > 0 for each in weights]
    return [each[1] if isinstance(each, tuple) else each for each in listed]  # some come with their names


def _check_ids(X: Tensor, tables: list) -> None:
    check_float_ids(X.dtype, max([weight_of(table).shape[0] for table in tables], default=0))


def _sorted(columns: Any) -> tuple[list, list, list]:
    """Feature columns by kind: single-valued, multi-valued, numeric."""
    single: list = []
    multiple: list = []
    numeric: list = []
    for column in columns:
        if hasattr(column, "maxlen"):
            multiple.append(column)
        else:
            (single if hasattr(column, "embedding_name") else numeric).append(column)
    return single, multiple, numeric


def _obstacle(owner: Any, multiple: list) -> str | None:
    for column in multiple:
        if column.combiner not in ("sum", "mean"):
            return f"field {column.name} pools by {column.combiner}, which a lookup does not"
    return tables_obstacle(children_of(owner.embedding_dict).items())


def _slices(X: Tensor, index: dict, columns: list) -> list[Tensor]:
    """The columns' parts of `X`, with neighbours joined."""
    spans: list[tuple[int, int]] = []
    for column in columns:
        start, end = index[column.name]
        spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))
    return [X[:, start:end] for start, end in spans]


def _embed(owner: Any, X: Tensor, single: list, multiple: list) -> Tensor:
    """`[B, F, D]`, with the single-valued fields first."""
    index, by_name = owner.feature_index, children_of(owner.embedding_dict)
    tables = [by_name[column.embedding_name] for column in (*single, *multiple)]
    _check_ids(X, tables)
    ids, bags, values = _slices(X, index, single), {}, {}
    for field, column in enumerate(multiple, len(single)):
        (piece,) = _slices(X, index, [column])
        width, padding = piece.shape[1], 0
        if column.length_name is not None:  # then id 0 is an ordinary row
            length, padding = X[:, slice(*index[column.length_name])].long(), PAST_THE_END
            piece = torch.where(torch.arange(width, device=X.device) < length, piece.long(), padding)
            if column.combiner == "mean":  # DeepCTR divides by the length, even one above maxlen
                values[len(ids)] = width / length.clamp(min=width).to(sum_dtype(tables[0].weight.dtype))
        ids.append(piece)
        bags[field] = Bag(width, padding, column.combiner)
    return gather_fields(ids, tables, bags, values).dense()


@replaces(
    BASE_MODEL,
    "lookup",
    skips=("forward",),
    method="input_from_feature_columns",
    obstacle=lambda model: _obstacle(model, _sorted(model.dnn_feature_columns)[1]),
)
def _inputs(
    model: Any, X: Tensor, feature_columns: Any, embedding_dict: Any, support_dense: bool = True
) -> tuple[list[Tensor], list[Tensor]] | None:
    if feature_columns is not model.dnn_feature_columns or embedding_dict is not model.embedding_dict:
        return None
    single, multiple, numeric = _sorted(feature_columns)
    if numeric and not support_dense:
        return None
    numbers = [X[:, slice(*model.feature_index[column.name])] for column in numeric]
    return list(_embed(model, X, single, multiple).split(1, 1)), numbers


@replaces(
    "deepctr_torch.models.basemodel.Linear",
    "lookup",
    concerns=lambda layer: len(layer.embedding_dict) > 0,
    obstacle=lambda layer: _obstacle(layer, layer.varlen_sparse_feature_columns),
)
def _linear(layer: Any, X: Tensor, sparse_feat_refine_weight: Tensor | None = None) -> Tensor | None:
    if not X.is_floating_point():
        return None
    weights = _embed(layer, X, layer.sparse_feature_columns, layer.varlen_sparse_feature_columns)
    if sparse_feat_refine_weight is not None:
        weights = weights * sparse_feat_refine_weight.unsqueeze(2)
    logits = weights.sum(1)
    if layer.dense_feature_columns:
        logits = (
            logits + torch.cat(_slices(X, layer.feature_index, layer.dense_feature_columns), 1) @ layer.weight
        )
    return logits.to(X.dtype)


def _pairs_obstacle(model: Any) -> str | None:
    pairs = children_of(model.second_order_embedding_dict)
    for name, pair in pairs.items():
        if not is_plain(pair, "deepctr_torch.models.onn.Interac"):
            return f"pair {name} has a hook or another class"
    return tables_obstacle(
        [(name, table) for name, pair in pairs.items() for table in children_of(pair).values()]
    )


@replaces(
    "deepctr_torch.models.onn.ONN",
    "lookup of the field-aware tables",
    method="_ONN__input_from_second_order_column",
    obstacle=_pairs_obstacle,
    skips=("forward",),
)
def _field_aware(
    model: Any, X: Tensor, feature_columns: Any, second_order_embedding_dict: Any
) -> list[Tensor]:
    """ONN keeps two tables for each pair of fields, which `ffm` cannot read in place."""
    names = [column.embedding_name for column in _sorted(feature_columns)[0]]
    ids = {name: X[:, model.feature_index[name][0]] for name in names}
    pairs = list(combinations(names, 2))
    layers = [second_order_embedding_dict["+".join(pair)] for pair in pairs]
    sides = [each.emb1 for each in layers], [each.emb2 for each in layers]
    _check_ids(X, [*sides[0], *sides[1]])
    left, right = (
        lookup(torch.stack([ids[pair[side]] for pair in pairs], 1).long(), tables).dense()
        for side, tables in enumerate(sides)
    )
    return [(left * right).flatten(1).unsqueeze(1)]  # its one caller joins the pairs side by side


@replaces(f"{LAYERS}.FM", "fm")
def _machine(layer: Any, inputs: Tensor) -> Tensor | None:
    return pair_sum(inputs, True)


@replaces(f"{LAYERS}.BiInteractionPooling", "bi_interaction")
def _bi_interaction(layer: Any, inputs: Tensor) -> Tensor | None:
    pooled = pair_sum(inputs, False)
    return None if pooled is None else pooled.unsqueeze(1)


def _joined(fields: list[Tensor]) -> Tensor | None:
    """`[B, F, D]` from a `[B, 1, D]` for each field."""
    return (
        None if any(each.ndim != 3 or each.shape[1] != 1 for each in fields) else torch.cat(list(fields), 1)
    )


@replaces(
    f"{LAYERS}.InnerProductLayer",
    "pairwise_dot",
    obstacle=lambda layer: (
        None if layer.reduce_sum else "reduce_sum=False keeps every product, so there is no sum to fuse"
    ),
)
def _inner_product(layer: Any, inputs: list[Tensor]) -> Tensor | None:
    x = _joined(inputs)
    return None if x is None else pair_dots(x).unsqueeze(2)


@replaces(f"{LAYERS}.OutterProductLayer", "bilinear or pairwise_dot", obstacle=kernel_obstacle)
def _outer_product(layer: Any, inputs: list[Tensor]) -> Tensor | None:
    x = _joined(inputs)
    return None if x is None else outer_products(x, layer.kernel)


@replaces(
    f"{LAYERS}.BilinearInteraction",
    "bilinear",
    obstacle=lambda layer: linears_obstacle(members(layer.bilinear), bias=False),
)
def _bilinear(layer: Any, inputs: Tensor) -> Tensor | None:
    return through_linears(inputs, layer.bilinear, layer.bilinear_type)


@replaces(f"{LAYERS}.CIN", "cin", obstacle=lambda layer: convolutions_obstacle(layer.conv1ds))
def _compressed(layer: Any, inputs: Tensor) -> Tensor | None:
    activation = None if isinstance(layer.activation, str) else layer.activation
    return compressed(inputs, layer.conv1ds, activation, layer.split_half, hidden_first=True)


@replaces(
    f"{LAYERS}.AFMLayer",
    "afm, in training",
    remarks=lambda layer: ["in evaluation: it keeps normalized_att_score, which afm never forms"],
)
def _attention(layer: Any, inputs: list[Tensor]) -> Tensor | None:
    x = _joined(inputs) if layer.training else None
    pooled = None if x is None else attended(x, layer.attention_W.t(), layer.attention_b, layer.projection_h)
    if pooled is None:
        return None
    layer.normalized_att_score = None  # or an earlier batch's would pass for this one's
    return layer.dropout(pooled) @ layer.projection_p


@replaces(DEEPCTR_POOL, "kmax_pool")
def _kmax(layer: Any, inputs: Tensor) -> Tensor:
    return kmax_pool(inputs, layer.k, layer.axis)
