"""TorchRec's DLRM."""

from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import autocast_dtype
from fastfm.common.torch_internals import children_of
from fastfm.integrations.interactions import CROSS, NO_OP
from fastfm.integrations.rules import is_plain, leaves, replaces
from fastfm.integrations.shared import tables_obstacle
from fastfm.lookups.arguments import lookup
from fastfm.ops.pairwise import pairwise_dot

leaves(
    "it flattens the fields into one vector first, so it is not the standard FM",
    "torchrec.modules.deepfm",
    "FactorizationMachine",
)
leaves(
    CROSS,
    "torchrec.modules.crossnet",
    "CrossNet",
    "LowRankCrossNet",
    "VectorCrossNet",
    "LowRankMixtureCrossNet",
)
leaves(NO_OP, "torchrec.models.dlrm", "InteractionProjectionArch")


def _obstacle(arch: Any) -> str | None:
    collection = arch.embedding_bag_collection
    if not is_plain(collection, "torchrec.modules.embedding_modules.EmbeddingBagCollection"):
        return "its tables are sharded, quantised or hooked"
    tables = children_of(collection.embedding_bags)
    reason = tables_obstacle(tables.items(), nn.EmbeddingBag)
    modes = ("sum",) if collection.is_weighted() else ("sum", "mean")
    if reason is None and any(table.mode not in modes for table in tables.values()):
        return "a table pools by max, or by the mean of weighted rows"
    return reason


@replaces("torchrec.models.dlrm.SparseArch", "lookup", obstacle=_obstacle)
def _embedding(arch: Any, features: Any) -> Tensor | None:
    # A compiled graph cannot follow all of a batch's methods.
    if torch.compiler.is_compiling() or type(features).__name__ != "KeyedJaggedTensor":
        return None
    if features.variable_stride_per_key() or features.inverse_indices_or_none() is not None:
        return None
    collection, keys, names = arch.embedding_bag_collection, features.keys(), arch.sparse_feature_names
    if features.values().is_meta or len(set(names)) < len(names) or not set(names) <= set(keys):
        return None
    if keys != names:
        if collection.is_weighted() and features.weights().requires_grad:  # permuting would detach them
            return None
        features = features.permute([keys.index(name) for name in names])
    bags = zip(collection.embedding_bags.values(), collection._feature_names, strict=True)
    tables = [bag for bag, served in bags for _ in served]
    values = features.weights() if collection.is_weighted() else None
    return lookup(features.values(), tables, offsets=features.offsets(), values=values).dense().float()


@replaces("torchrec.models.dlrm.InteractionArch", "pairwise_dot")
def _interaction(arch: Any, dense_features: Tensor, sparse_features: Tensor) -> Tensor | None:
    fields, device = sparse_features.shape[1], dense_features.device
    every_pair = fields > 0 and arch.triu_indices.shape[1] == fields * (fields + 1) // 2
    if not every_pair or autocast_dtype(device, dense_features.dtype) != autocast_dtype(
        device, sparse_features.dtype
    ):
        return None
    return torch.cat([dense_features, pairwise_dot(sparse_features, first=dense_features)], 1)
