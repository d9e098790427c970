"""FuxiCTR: a table per field, and a dict of inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import children_of, weight_of
from fastfm.integrations.ccpm import FUXICTR_POOL
from fastfm.integrations.interactions import (
    ATTENTION,
    CROSS,
    NO_OP,
    PER,
    SENET,
    compressed,
    convolutions_obstacle,
    pair_sum,
    through_matrices,
)
from fastfm.integrations.rules import class_name, is_plain, leaves, penalises, replaces
from fastfm.integrations.shared import (
    TABLE_CLASSES,
    Bag,
    check_float_ids,
    gather_fields,
    row_type,
    table_obstacle,
)
from fastfm.ops.kmax_pool import kmax_pool
from fastfm.ops.pairwise import pairwise_dot
from fastfm.optim.clip import clip_grad_norm_

LAYERS = "fuxictr.pytorch.layers"
BASE_MODEL = "fuxictr.pytorch.models.rank_model.BaseModel"
TABLES = f"{LAYERS}.embeddings.feature_embedding.FeatureEmbeddingDict"
INNER_PRODUCT = f"{LAYERS}.interactions.inner_product.InnerProductInteraction"

leaves(
    "FuxiCTR's regulariser finds it by its exact type; it is fused only inside a FeatureEmbedding",
    *TABLES.rsplit(".", 1),
)
leaves(CROSS, f"{LAYERS}.interactions.cross_net", "CrossNet", "CrossNetV2", "CrossNetMix")
leaves(
    NO_OP,
    f"{LAYERS}.interactions",
    "holographic_interaction.HolographicInteraction",
    "interaction_machine.InteractionMachine",
)
leaves(SENET, f"{LAYERS}.attentions", "squeeze_excitation.SqueezeExcitation")
leaves(
    ATTENTION,
    f"{LAYERS}.attentions",
    "dot_product_attention.ScaledDotProductAttention",
    "target_attention.DIN_Attention",
)


@penalises(BASE_MODEL, "FuxiCTR's regulariser reads every row; build the model without embedding_regularizer")
def _penalised(model: Any) -> list[Tensor]:
    holders = [module for module in model.modules() if class_name(type(module)) == TABLES]
    embeddings = {each for holder in holders for each in holder.parameters()}
    return [
        each
        for each in model.parameters()
        if (model._embedding_regularizer if each in embeddings else model._net_regularizer)
    ]


def _has_sparse_table(model: Any) -> bool:
    return any(isinstance(module, TABLE_CLASSES) and module.sparse for module in model.modules())


@replaces(
    BASE_MODEL, "train_step clips sparse gradients too", method="train_step", concerns=_has_sparse_table
)
def _train_step(model: Any, batch_data: Any) -> Tensor | None:
    """FuxiCTR always clips, with torch's function, which fails on a sparse gradient."""
    if not _has_sparse_table(model):
        return None
    model.optimizer.zero_grad()
    loss = model.compute_loss(model.forward(batch_data), model.get_labels(batch_data))
    loss.backward()
    clip_grad_norm_(model.parameters(), model._max_gradient_norm)
    model.optimizer.step()
    return loss


def _field_obstacle(kind: str, table: Any, encoder: Any) -> str | None:
    if kind == "sequence":
        # MaskedAveragePooling counts the rows that do not sum to zero, which the ids cannot tell.
        if not is_plain(encoder, f"{LAYERS}.pooling.MaskedSumPooling"):
            return "is not pooled by a plain MaskedSumPooling"
    elif encoder is not None:
        return "has a feature_encoder"
    if kind != "numeric":
        return table_obstacle(table)
    plain = is_plain(table, "torch.nn.modules.linear.Linear") and table.bias is None
    return None if plain else "is not embedded by a plain nn.Linear"


def _divide(holder: Any, names: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The tables that one lookup can read, and why each other field stays with FuxiCTR; by field."""
    specs, layers = holder._feature_map.features, children_of(holder.embedding_layers)
    encoders = children_of(holder.feature_encoders)
    tables, others, first = {}, {}, None
    for name in names:
        kind, table = specs[name]["type"], layers[name]
        reason = _field_obstacle(kind, table, encoders.get(name))
        if reason is None:
            if kind == "numeric":  # one row, which the value scales
                table = table.weight.view(1, -1)
            row = row_type(table)
            first = first or row
            reason = None if row == first else "differs from the first in width, dtype or device"
        if reason is None:
            tables[name] = table
        else:
            others[name] = reason
    return tables, others


def _obstacle(layer: Any) -> str | None:
    return (
        None if is_plain(layer.embedding_layer, TABLES) else "its embedding_layer has a hook or another class"
    )


def _remarks(layer: Any) -> list[str]:
    holder = layer.embedding_layer
    return [f"field {name} {why}" for name, why in _divide(holder, list(holder.embedding_layers))[1].items()]


def _listed(spec: dict, key: str, wanted: Any) -> bool:
    return not wanted or spec[key] in (wanted if isinstance(wanted, list) else [wanted])


@replaces(
    f"{LAYERS}.embeddings.feature_embedding.FeatureEmbedding",
    "lookup",
    obstacle=_obstacle,
    remarks=_remarks,
    covers=("embedding_layer",),
)
def _embedding(
    layer: Any, X: dict, feature_source: Any = (), feature_type: Any = (), flatten_emb: bool = False
) -> Tensor | None:
    holder = layer.embedding_layer
    specs, layers = holder._feature_map.features, children_of(holder.embedding_layers)
    names = [name for name in specs if name in layers and name in X]
    if feature_source or feature_type:
        names = [
            name
            for name in names
            if _listed(specs[name], "source", feature_source) and _listed(specs[name], "type", feature_type)
        ]
    for name in names:
        if X[name].is_floating_point() and isinstance(layers[name], nn.Embedding):
            check_float_ids(X[name].dtype, weight_of(layers[name]).shape[0])
    tables, others = _divide(holder, names)
    ids, bags, values, zeros = [], {}, {}, None
    for field, name in enumerate(tables):
        kind, piece = specs[name]["type"], X[name]
        if kind == "numeric":
            values[field] = piece.float().flatten()
            piece = zeros = torch.zeros_like(piece.flatten()) if zeros is None else zeros
        elif piece.ndim != (2 if kind == "sequence" else 1):
            return None
        elif kind == "sequence":  # the table's own padding row is summed as stored, and gets no gradient
            bags[field] = Bag(piece.shape[1])
        ids.append(piece)
    if not ids:
        return None
    embedded = gather_fields(ids, list(tables.values()), bags, values).dense()
    if not others:
        return embedded.flatten(1) if flatten_emb else embedded
    by_name = holder({name: X[name] for name in others})
    by_name.update(zip(tables, embedded.unbind(1), strict=True))
    return holder.dict2tensor(by_name, flatten_emb=flatten_emb)


def _interaction_obstacle(layer: Any) -> str | None:
    if layer._output_type not in ("product_sum", "bi_interaction", "inner_product"):
        return f"output={layer._output_type!r} keeps every product, so there is no sum to fuse"
    return None


@replaces(
    INNER_PRODUCT,
    "fm, bi_interaction or pairwise_dot",
    obstacle=_interaction_obstacle,
)
def _interaction(layer: Any, feature_emb: Tensor) -> Tensor | None:
    if layer._output_type != "inner_product":
        return pair_sum(feature_emb, layer._output_type == "product_sum")
    fields = feature_emb.shape[1]
    every_pair = feature_emb.ndim == 3 and layer.interaction_units == fields * (fields - 1) // 2
    return pairwise_dot(feature_emb) if every_pair else None


@replaces(f"{LAYERS}.interactions.bilinear_interaction.BilinearInteraction", "bilinear")
def _bilinear(layer: Any, feature_emb: Tensor) -> Tensor | None:
    return through_matrices(feature_emb, layer.bilinear_W, PER[layer.bilinear_type], "none")


@replaces(f"{LAYERS}.interactions.bilinear_interaction.BilinearInteractionV2", "bilinear")
def _indexed_bilinear(layer: Any, feature_emb: Tensor) -> Tensor | None:
    fields = feature_emb.shape[1]
    return _bilinear(layer, feature_emb) if layer.triu_index.shape[1] == fields * (fields - 1) // 2 else None


@replaces(
    f"{LAYERS}.interactions.compressed_interaction_net.CompressedInteractionNet",
    "cin",
    obstacle=lambda layer: convolutions_obstacle(layer.cin_layer),
)
def _compressed(layer: Any, feature_emb: Tensor) -> Tensor | None:
    pooled = compressed(feature_emb, layer.cin_layer)
    return None if pooled is None else layer.fc(pooled)


@replaces(FUXICTR_POOL, "kmax_pool")
def _kmax(layer: Any, X: Tensor) -> Tensor:
    return kmax_pool(X, layer.k, layer.dim, order="position")
