"""RecBole's context-aware models: one table for the token fields, and one for the float fields."""

from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import children_of, is_intercepted
from fastfm.integrations.interactions import (
    ATTENTION,
    CROSS,
    NO_OP,
    attended,
    compressed,
    convolutions_obstacle,
    has_pairs,
    linears_obstacle,
    outer_products,
    pair_dots,
    pair_sum,
    unautocast,
)
from fastfm.integrations.offsets import dense_rows, gather_rule, keep_offsets, offset_lookup
from fastfm.integrations.rules import is_plain, leaves, penalises, replaces
from fastfm.integrations.shared import check_float_ids, tables_obstacle
from fastfm.ops.ffm import ffm
from fastfm.ops.pairwise import fwfm

LAYERS = "recbole.model.layers"
MODELS = "recbole.model.context_aware_recommender"

leaves(CROSS, MODELS, "dcn.DCN", "dcnv2.DCNV2", "kd_dagfm.CrossNet")
leaves(ATTENTION, MODELS, "autoint.AutoInt", "fignn.FiGNN")
leaves(NO_OP, MODELS, "eulernet.EulerInteractionLayer", "fignn.GraphLayer", "kd_dagfm.DAGFM")
leaves("fastfm has no rule for this form of CIN", MODELS, "kd_dagfm.CIN")


@penalises(f"{MODELS}.xdeepfm.xDeepFM", "xDeepFM's loss takes the norm of its first-order tables")
def _penalised(model: Any) -> Any:
    return model.first_order_linear.parameters()


@gather_rule(f"{LAYERS}.FMEmbedding", "embedding")
def _tokens(layer: Any, input_x: Tensor) -> Tensor | None:
    return dense_rows(layer, input_x, "embedding")


@gather_rule(f"{LAYERS}.FLEmbedding", "embedding")
def _floats(layer: Any, input_x: Tensor) -> Tensor | None:
    """`input_x` is `[B, F, 2]`: a value and its bucket."""
    if input_x.ndim != 3 or input_x.shape[2] != 2:
        return None
    rows = offset_lookup(layer, input_x[..., 1].long(), layer.embedding)
    if rows is None:
        return None
    check_float_ids(input_x.dtype, max(field.size for field in rows.layout.fields))
    return input_x[..., :1] * rows.dense()


@replaces(f"{LAYERS}.BaseFactorizationMachine", "fm or bi_interaction")
def _machine(layer: Any, input_x: Tensor) -> Tensor | None:
    return pair_sum(input_x, layer.reduce_sum)


@replaces(f"{MODELS}.pnn.InnerProductLayer", "pairwise_dot")
def _inner_product(layer: Any, feat_emb: Tensor) -> Tensor | None:
    return pair_dots(feat_emb) if feat_emb.shape[1:-1] == (layer.num_feature_field,) else None


@replaces(f"{MODELS}.pnn.OuterProductLayer", "bilinear")
def _outer_product(layer: Any, feat_emb: Tensor) -> Tensor | None:
    return outer_products(feat_emb, layer.kernel)


def _attention_obstacle(model: Any) -> str | None:
    if not is_plain(model.attlayer, f"{LAYERS}.AttLayer"):
        return "its attlayer has a hook or another class"
    return linears_obstacle([model.attlayer.w], bias=False)


@replaces(
    f"{MODELS}.afm.AFM", "afm", method="afm_layer", obstacle=_attention_obstacle, skips=("build_cross",)
)
def _attention(model: Any, infeature: Tensor) -> Tensor | None:
    if infeature.shape[1] != model.num_feature_field:
        return None
    pooled = attended(infeature, model.attlayer.w.weight, None, model.attlayer.h)
    return None if pooled is None else (model.dropout_layer(pooled) * model.p).sum(1, keepdim=True)


@replaces(f"{MODELS}.fwfm.FwFM", "fwfm", method="fwfm_layer")
def _field_weighted(model: Any, infeature: Tensor) -> Tensor | None:
    x, count, dropout = infeature, model.num_features, model.dropout_layer
    if not has_pairs(x, model.weight) or x.shape[1] != count:
        return None
    groups = torch.tensor([model.feature2field[f] for f in range(count)], device=x.device)
    mixing = model.weight[groups[:, None], groups, 0]  # [F, F]
    if type(dropout) is not nn.Dropout or is_intercepted(dropout) or (dropout.p and dropout.training):
        # It acts on [B, D], which fwfm never forms.
        return dropout((unautocast(torch.matmul, mixing.triu(1), x) * x).sum(1)).sum(1, keepdim=True)
    i, j = torch.triu_indices(count, count, 1, device=x.device)
    return unautocast(fwfm, x, mixing[i, j]).unsqueeze(1)


@replaces(
    f"{MODELS}.xdeepfm.xDeepFM",
    "cin",
    method="compressed_interaction_network",
    obstacle=lambda model: convolutions_obstacle(model.conv1d_list),
)
def _compressed(model: Any, input_features: Tensor, activation: Any = "ReLU") -> Tensor | None:
    if activation != "ReLU":
        return None
    return compressed(input_features, model.conv1d_list, torch.relu, not model.direct, hidden_first=True)


def _field_aware_obstacle(layer: Any) -> str | None:
    if not 1 < layer.num_features == len(layer.token_feature_names):
        return "it has float or sequence fields, or one field, and the rule reads token fields only"
    return tables_obstacle(children_of(layer.token_embeddings).items())


@replaces(
    f"{MODELS}.ffm.FieldAwareFactorizationMachine",
    "lookup and ffm",
    obstacle=_field_aware_obstacle,
    prepare=lambda layer: keep_offsets(layer, "token_offsets"),
    skips=("_emb_token_ffm_input", "_get_input_x_emb"),
)
def _field_aware(layer: Any, input_x: Any) -> Tensor | None:
    by_group = list(layer.token_embeddings)
    tables = [by_group[layer.feature2field[f]] for f in range(layer.num_features)]
    rows = offset_lookup(layer, input_x[0], tables, "token_offsets")
    return None if rows is None else ffm(rows, reduce="none")
