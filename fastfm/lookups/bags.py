"""Bags as other code stores them: offsets, TorchRec's `KeyedJaggedTensor`, and `nn.EmbeddingBag`."""

import itertools
import operator
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.common.checks import as_int, describe
from fastfm.common.torch_internals import has_own_hooks
from fastfm.lookups.layout import Options
from fastfm.lookups.planning import per_field


def is_keyed(ids: Any) -> bool:
    return hasattr(ids, "weights_or_none")


def open_keyed(batch: Any, table: Any) -> tuple[Tensor, Tensor, Tensor | None, int, Any]:
    """The ids, offsets, weights and number of fields of a `KeyedJaggedTensor`, and its tables in order."""
    if batch.variable_stride_per_key():
        raise ValueError("every key of a KeyedJaggedTensor must have the same number of samples")
    keys = batch.keys()
    if isinstance(table, (Mapping, nn.ModuleDict, nn.ParameterDict)):
        if absent := [key for key in keys if key not in table]:
            raise ValueError(f"there is no table for the keys {absent}")
        table = [table[key] for key in keys]
    return batch.values(), batch.offsets(), batch.weights_or_none(), len(keys), table


def count_fields(ids: Tensor, offsets: Any, table: Any, field_sizes: Any, num_fields: Any) -> int:
    """Check the shapes of jagged bags, and return F."""
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be an int32 or int64 tensor, got {describe(offsets)}")
    if ids.ndim != 1 or offsets.ndim != 1:
        raise ValueError(
            f"with offsets, both must have one axis; got {list(ids.shape)} and {list(offsets.shape)}"
        )
    if num_fields is None:
        listed = field_sizes if isinstance(table, Tensor) or not isinstance(table, Sized) else table
        if not isinstance(listed, Sized):
            raise ValueError("with offsets and one table, give field_sizes or num_fields")
        num_fields = len(listed)
    fields = operator.index(as_int("num_fields", num_fields, 1))
    if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % fields:
        raise ValueError(
            f"offsets must have F * B + 1 entries for F = {fields} fields, got {offsets.shape[0]}; "
            "the last is the number of ids"
        )
    return fields


def with_bag_options(name: str, given: tuple, tables: list[Any], fields: int) -> tuple:
    """A lookup's options, with the mode and padding of each `nn.EmbeddingBag` among one table or F."""
    options = Options(*given)
    if len(tables) not in (1, fields):
        return given  # which planning refuses
    pools, paddings = (list(per_field(key, getattr(options, key), fields)) for key in ("pool", "padding_idx"))
    sizes = options.field_sizes if len(tables) == 1 or options.by_partner else None
    starts = [0, *itertools.accumulate(sizes)] if isinstance(sizes, tuple) and len(sizes) == fields else None
    for f, table in enumerate(tables * (fields // len(tables))):
        if not isinstance(table, nn.EmbeddingBag):
            continue
        _check_bag(name, table)
        if name == "table" and pools[f] not in ("sum", table.mode):
            raise ValueError(
                f'pool is "{pools[f]}", but the nn.EmbeddingBag of field {f} has mode "{table.mode}"'
            )
        pools[f], row = table.mode, table.padding_idx
        if row is not None and (starts is None or starts[f] <= row < starts[f + 1]):
            padding = row if starts is None else row - starts[f]
            if paddings[f] not in (None, padding):
                raise ValueError(
                    f"field {f} has two padding ids: {paddings[f]}, and its nn.EmbeddingBag's {padding}"
                )
            paddings[f] = padding
    return tuple(options._replace(pool=tuple(pools), padding_idx=tuple(paddings)))


def _check_bag(name: str, table: nn.EmbeddingBag) -> None:
    is_altered = has_own_hooks(table) or type(table).forward is not nn.EmbeddingBag.forward
    if is_altered or table.mode == "max" or table.max_norm is not None or table.scale_grad_by_freq:
        raise ValueError(
            f'an nn.EmbeddingBag as {name} needs mode "sum" or "mean", and no hook, forward of its own, '
            f"max_norm or scale_grad_by_freq; got {table}. Call it yourself, and pass on its output"
        )
