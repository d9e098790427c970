"""torchfm: one table for all fields, and ids that count from 0 in each."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastfm.common.torch_internals import children_of
from fastfm.integrations.rules import can_bypass, replaces
from fastfm.integrations.shared import pair_dots, pair_sum, tables_obstacle
from fastfm.lookups.arguments import lookup
from fastfm.lookups.lookup import Lookup
from fastfm.ops.ffm import ffm
from fastfm.ops.fm import fm

LINEAR = "torchfm.layer.FeaturesLinear"
EMBEDDING = "torchfm.layer.FeaturesEmbedding"
FM = "torchfm.layer.FactorizationMachine"
FFM = "torchfm.layer.FieldAwareFactorizationMachine"


def _keep_offsets(layer: Any) -> None:
    layer._fastfm_offsets = tuple(layer.offsets.tolist())  # torch.compile cannot read a numpy array's values


def _lookup(layer: Any, x: Tensor, table: Any, by_partner: bool = False) -> Lookup | None:
    offsets = layer._fastfm_offsets if torch.compiler.is_compiling() else layer.offsets.tolist()
    rows = (table[0] if by_partner else table).weight.shape[0]
    sizes = [end - start for start, end in pairwise([*offsets, rows])]
    if x.ndim != 2 or x.shape[1] != len(sizes) or offsets[0] != 0 or min(sizes) < 1:
        return None
    return lookup(x, table, field_sizes=sizes, by_partner=by_partner)


def _gather_rule(owner: str, op: str, tables: Callable[[Any], Any]) -> Callable:
    return replaces(owner, op, obstacle=lambda layer: tables_obstacle(tables(layer)), prepare=_keep_offsets)


@_gather_rule(LINEAR, "lookup", lambda layer: [("fc", layer.fc)])
def _linear(layer: Any, x: Tensor) -> Tensor | None:
    rows = _lookup(layer, x, layer.fc)
    return None if rows is None else rows.dense().sum(1) + layer.bias


@_gather_rule(EMBEDDING, "lookup", lambda layer: [("embedding", layer.embedding)])
def _embedding(layer: Any, x: Tensor) -> Tensor | None:
    rows = _lookup(layer, x, layer.embedding)
    return None if rows is None else rows.dense()


@_gather_rule(FFM, "lookup and ffm", lambda layer: children_of(layer.embeddings).items())
def _field_aware(layer: Any, x: Tensor) -> Tensor | None:
    rows = _lookup(layer, x, layer.embeddings, by_partner=True)
    return None if rows is None else ffm(rows, reduce="none")


@replaces(FM, "fm or bi_interaction")
def _machine(layer: Any, x: Tensor) -> Tensor | None:
    return pair_sum(x, layer.reduce_sum)


@replaces("torchfm.layer.InnerProductNetwork", "pairwise_dot")
def _inner_product(layer: Any, x: Tensor) -> Tensor | None:
    return pair_dots(x) if x.ndim == 3 else None


def _model_rule(owner: str, op: str, **parts: str) -> Callable:
    """A rule that does the work of a model's `linear` and its other named parts in one op."""

    def obstacle(model: Any) -> str | None:
        for name, part in [("linear", LINEAR), *parts.items()]:
            if not can_bypass(getattr(model, name), part):
                return f"its {name} was left, so its layers run one by one"
        if model.linear.fc.weight.shape[1] != 1 or ("fm" in parts and not model.fm.reduce_sum):
            return "its layers do not give one number per sample"
        return None

    return replaces(f"torchfm.model.{owner}", f"{op} with the first-order term", obstacle=obstacle)


def _logits(op: Callable[..., Tensor], model: Any, x: Tensor, rows: Tensor | Lookup | None) -> Tensor | None:
    linear = model.linear
    weights = _lookup(linear, x, linear.fc)
    return None if rows is None or weights is None else op(rows, weights) + linear.bias


@_model_rule("fm.FactorizationMachineModel", "fm from a lookup,", embedding=EMBEDDING, fm=FM)
def _fm_model(model: Any, x: Tensor) -> Tensor | None:
    logits = _logits(fm, model, x, _lookup(model.embedding, x, model.embedding.embedding))
    return None if logits is None else logits.sigmoid()


@_model_rule("ffm.FieldAwareFactorizationMachineModel", "ffm from a lookup,", ffm=FFM)
def _ffm_model(model: Any, x: Tensor) -> Tensor | None:
    logits = _logits(ffm, model, x, _lookup(model.ffm, x, model.ffm.embeddings, by_partner=True))
    return None if logits is None else logits.sigmoid()


@_model_rule("dfm.DeepFactorizationMachineModel", "fm", embedding=EMBEDDING, fm=FM)
def _deepfm_model(model: Any, x: Tensor) -> Tensor | None:
    # Both halves read one dense tensor: two lookups would each fill a table-sized gradient.
    embedded = model.embedding(x)
    logits = _logits(fm, model, x, embedded)
    return None if logits is None else (logits + model.mlp(embedded.flatten(1)).squeeze(1)).sigmoid()
