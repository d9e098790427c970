"""torchfm: one table for all fields, and ids that count from 0 in each."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastfm.common.torch_internals import children_of, weight_of
from fastfm.integrations.interactions import (
    ATTENTION,
    ATTENTION_DROPOUT,
    CROSS,
    NO_OP,
    attended,
    convolutions_obstacle,
    kernel_obstacle,
    linears_obstacle,
    outer_products,
    pair_dots,
    pair_sum,
    relu_cin,
)
from fastfm.integrations.offsets import dense_rows, field_sizes, gather_rule, keep_offsets, offset_lookup
from fastfm.integrations.rules import can_bypass, leaves, replaces
from fastfm.integrations.shared import tables_obstacle
from fastfm.lookups.lookup import Lookup
from fastfm.ops.ffm import ffm
from fastfm.ops.fm import fm

LINEAR = "torchfm.layer.FeaturesLinear"
EMBEDDING = "torchfm.layer.FeaturesEmbedding"
FM = "torchfm.layer.FactorizationMachine"
FFM = "torchfm.layer.FieldAwareFactorizationMachine"

leaves(CROSS, "torchfm.layer", "CrossNetwork")
leaves(ATTENTION, "torchfm.model", "afi.AutomaticFeatureInteractionModel")
leaves(NO_OP, "torchfm.model", "afn.LNN")


@gather_rule(LINEAR, "fc")
def _linear(layer: Any, x: Tensor) -> Tensor | None:
    rows = dense_rows(layer, x, "fc")
    return None if rows is None else rows.sum(1) + layer.bias


@gather_rule(EMBEDDING, "embedding")
def _embedding(layer: Any, x: Tensor) -> Tensor | None:
    return dense_rows(layer, x, "embedding")


def _partners(layer: Any, x: Tensor) -> Lookup | None:
    return offset_lookup(layer, x, list(layer.embeddings))


@replaces(
    FFM,
    "lookup and ffm",
    obstacle=lambda layer: tables_obstacle(children_of(layer.embeddings).items()),
    prepare=keep_offsets,
)
def _field_aware(layer: Any, x: Tensor) -> Tensor | None:
    rows = _partners(layer, x)
    return None if rows is None else ffm(rows, reduce="none")


@replaces(FM, "fm or bi_interaction")
def _machine(layer: Any, x: Tensor) -> Tensor | None:
    return pair_sum(x, layer.reduce_sum)


@replaces("torchfm.layer.InnerProductNetwork", "pairwise_dot")
def _inner_product(layer: Any, x: Tensor) -> Tensor | None:
    return pair_dots(x) if x.ndim == 3 else None


@replaces("torchfm.layer.OuterProductNetwork", "bilinear or pairwise_dot", obstacle=kernel_obstacle)
def _outer_product(layer: Any, x: Tensor) -> Tensor | None:
    return outer_products(x, layer.kernel)


replaces(
    "torchfm.layer.CompressedInteractionNetwork",
    "cin",
    obstacle=lambda layer: convolutions_obstacle(layer.conv_layers),
)(relu_cin)


def _attention_obstacle(layer: Any) -> str | None:
    if layer.dropouts[0]:  # torchfm applies both dropouts in evaluation too
        return ATTENTION_DROPOUT
    return linears_obstacle([layer.attention, layer.projection], bias=True)


@replaces("torchfm.layer.AttentionalFactorizationMachine", "afm", obstacle=_attention_obstacle)
def _attention(layer: Any, x: Tensor) -> Tensor | None:
    # The softmax cancels this bias. It stays in the graph, for weight decay and DDP.
    projection = layer.projection.weight + 0 * layer.projection.bias
    pooled = attended(x, layer.attention.weight, layer.attention.bias, projection)
    return None if pooled is None else layer.fc(nn.functional.dropout(pooled, layer.dropouts[1]))


def _model_rule(owner: str, op: str, **parts: str) -> Callable:
    """A rule that does the work of a model's `linear` and its other named parts in one op."""
    named_parts = [("linear", LINEAR), *parts.items()]

    def obstacle(model: Any) -> str | None:
        layers = children_of(model)
        for name, part in named_parts:
            if not can_bypass(layers.get(name), part):
                return f"its {name} was left, so its layers run one by one"
        width = weight_of(children_of(layers["linear"])["fc"]).shape[1]
        if width != 1 or ("fm" in parts and not layers["fm"].reduce_sum):
            return "its layers do not give one number per sample"
        return None

    return replaces(f"torchfm.model.{owner}", f"{op} with the first-order term", obstacle=obstacle)


def _logits(op: Callable[..., Tensor], model: Any, x: Tensor, rows: Tensor | Lookup | None) -> Tensor | None:
    linear = children_of(model)["linear"]
    weights = children_of(linear)["fc"]
    # Over the same fields the op takes the table itself, which spares the checks of a second lookup.
    if not (isinstance(rows, Lookup) and rows.layout.options.field_sizes == field_sizes(linear, weights)):
        weights = offset_lookup(linear, x, weights)
    return None if rows is None or weights is None else op(rows, weights) + linear.bias


@_model_rule("fm.FactorizationMachineModel", "fm from a lookup,", embedding=EMBEDDING, fm=FM)
def _fm_model(model: Any, x: Tensor) -> Tensor | None:
    layer = children_of(model)["embedding"]
    logits = _logits(fm, model, x, offset_lookup(layer, x, children_of(layer)["embedding"]))
    return None if logits is None else logits.sigmoid()


@_model_rule("ffm.FieldAwareFactorizationMachineModel", "ffm from a lookup,", ffm=FFM)
def _ffm_model(model: Any, x: Tensor) -> Tensor | None:
    logits = _logits(ffm, model, x, _partners(model.ffm, x))
    return None if logits is None else logits.sigmoid()


@_model_rule("dfm.DeepFactorizationMachineModel", "fm", embedding=EMBEDDING, fm=FM)
def _deepfm_model(model: Any, x: Tensor) -> Tensor | None:
    # Both halves read one dense tensor: two lookups would each fill a table-sized gradient.
    embedded = model.embedding(x)
    logits = _logits(fm, model, x, embedded)
    return None if logits is None else (logits + model.mlp(embedded.flatten(1)).squeeze(1)).sigmoid()
