"""The lookup: a gather that has not run yet. Only this module and `planning` check its arguments."""

import ast
import operator
from collections.abc import Iterable, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fastfm.common.checks import as_int, check_choice, check_float_tensor, describe
from fastfm.lookups.layout import Layout
from fastfm.lookups.planning import cached_layout, plan_layout

Table: TypeAlias = Tensor | nn.Embedding
Tables: TypeAlias = Table | Sequence[Table] | ValuesView | nn.ModuleList | nn.ParameterList

_ID_DTYPES = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
_PLAIN_TYPES = {int, str, type(None)}


@dataclass(frozen=True, eq=False)
class Lookup:
    """Made by `fastfm.lookup`. Each op that takes it reads the tables as they are at that moment."""

    ids: Tensor
    values: Tensor | None
    tables: tuple[Tensor, ...]
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `dense()`."""
        return (self.ids.shape[0], *self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tables[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tables[0].device

    def dense(self) -> Tensor:
        """Run the gather: the `[B, F, D]` embeddings, differentiable."""
        from fastfm.ops.dense import dense  # ops import this module

        return dense(self)

    def __repr__(self) -> str:
        return f"Lookup(shape={list(self.shape)}, dtype={self.dtype}, tables={len(self.tables)})"


Embeddings: TypeAlias = Tensor | Lookup


def _flatten(x: Lookup) -> tuple[list, tuple]:
    return [x.ids, x.values, x.tables], x.layout.recipe


def _flatten_with_keys(x: Lookup) -> tuple[list, tuple]:
    return [
        (pytree.GetAttrKey(name), getattr(x, name)) for name in ("ids", "values", "tables")
    ], x.layout.recipe


def _unflatten(parts: Iterable, recipe: tuple) -> Lookup:
    ids, values, tables = parts
    return Lookup(
        ids, values, tables, (plan_layout if torch.compiler.is_compiling() else cached_layout)(*recipe)
    )


# So that torch.export, DDP, FSDP and checkpointing find the tensors in a lookup.
pytree.register_pytree_node(
    Lookup,
    _flatten,
    _unflatten,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="fastfm.Lookup",
    to_dumpable_context=repr,
    from_dumpable_context=ast.literal_eval,
)


def lookup(
    ids: Tensor,
    table: Tables,
    *,
    field_sizes: Iterable[int] | None = None,
    values: Tensor | None = None,
    padding_idx: int | Iterable[int | None] | None = None,
    bag_sizes: Iterable[int] | None = None,
    pool: str | Iterable[str] = "sum",
    sparse: bool | None = None,
    by_partner: bool = False,
) -> Lookup:
    """Describe a gather, for an op to fuse into its kernel.

    Args:
        ids: `[B, F]` integers, or `[B, sum(bag_sizes)]`.
        table: a `[V, D]` tensor or `nn.Embedding`, or one per field.
        field_sizes: the table holds the fields one after another, and ids count from 0 in each.
        values: floats shaped like `ids`, multiplied onto the rows.
        padding_idx: the id that means "absent": a zero row and no gradient. One, or one per field.
        bag_sizes: how many columns of `ids` pool into each field.
        pool: "sum", or "mean" over the ids that are not padding. One, or one per field.
        sparse: whether table gradients are sparse. By default an `nn.Embedding` decides, else dense.
        by_partner: for `ffm`: table j of F holds what every id shows to field j.
    """
    if not isinstance(ids, Tensor) or ids.dtype not in _ID_DTYPES:
        raise TypeError(f"ids must be an integer tensor (floats lose digits above 2^24), got {describe(ids)}")
    if ids.ndim != 2:
        raise ValueError(f"ids must be [B, F], got shape {list(ids.shape)}")
    if values is not None:
        check_float_tensor("values", values)
        if values.shape != ids.shape:
            raise ValueError(f"values must have ids' shape, {list(ids.shape)}, got {list(values.shape)}")
    if sparse is not None or by_partner is not False:
        check_choice("sparse", sparse, (None, False, True))
        check_choice("by_partner", by_partner, (False, True))
    options = (
        None if field_sizes is None else _plain("field_sizes", field_sizes),
        None if padding_idx is None else _plain("padding_idx", padding_idx),
        None if bag_sizes is None else _plain("bag_sizes", bag_sizes),
        _plain("pool", pool),
        sparse,
        by_partner,
    )
    return _bind("table", ids, values, table, options)


def check_embeddings(x: Any, ndims: tuple[int, ...] = (3,), form: str = "[B, F, D]") -> tuple[int, ...]:
    """Check an op's `x` and return its shape."""
    if not isinstance(x, Lookup):
        check_float_tensor("x", x)
    shape = x.shape
    if len(shape) not in ndims:
        raise ValueError(f"x must be {form}, got shape {list(shape)}")
    return shape


def first_order(x: Embeddings, linear: Tables | Lookup | None) -> Lookup | None:
    """An op's `linear` argument as a lookup with one number per row."""
    if linear is None:
        return None
    if isinstance(linear, Lookup):
        if linear.ids.shape[0] != x.shape[0]:
            raise ValueError(f"linear must have x's {x.shape[0]} samples, got {linear.ids.shape[0]}")
    elif isinstance(x, Lookup):
        linear = _bind("linear", x.ids, x.values, linear, (*x.layout.options[:-1], False))
        per_field = len(x.tables) > 1 and not x.layout.options.by_partner
        if per_field and linear.layout.table_rows == (sum(x.layout.table_rows),):
            raise ValueError(
                "linear is as long as x's tables together, but x's ids count from 0 in each table; "
                "pass one per field, or fastfm.lookup(ids, linear, field_sizes=...)"
            )
    else:
        raise TypeError(
            f"linear must be a fastfm.lookup beside a dense x, which has no ids; got {describe(linear)}"
        )
    if linear.layout.shape[1:] != (1,):
        raise ValueError(f"linear must be [V] or [V, 1], got shape {list(linear.tables[0].shape)}")
    return linear


def _plain(name: str, option: Any) -> Any:
    """An option as Python values or a tuple of them, fit for a cache key: there 1, 1.0 and True are one."""
    if type(option) in _PLAIN_TYPES:
        return option
    if not isinstance(option, (tuple, list)):
        if isinstance(option, (set, frozenset, Mapping)):
            raise TypeError(f"{name} must list the fields in order, got a {type(option).__name__}")
        option = option.tolist() if hasattr(option, "tolist") else option
        if isinstance(option, str) or not isinstance(option, Iterable):
            return _plain_entry(name, option)
    entries = tuple(option)
    if set(map(type, entries)) <= _PLAIN_TYPES:
        return entries
    return tuple(_plain_entry(f"each of {name}", entry) for entry in entries)


def _plain_entry(name: str, entry: Any) -> Any:
    if entry is None:
        return None
    return str(entry) if isinstance(entry, str) or name.endswith("pool") else as_int(name, entry)


def _bind(name: str, ids: Tensor, values: Tensor | None, table: Any, options: tuple) -> Lookup:
    slots, compiling = None, torch.compiler.is_compiling()
    if isinstance(table, (nn.Embedding, Tensor)):
        weights, specs = _open_tables(name, (table,))
    elif isinstance(table, (list, tuple, nn.ModuleList, nn.ParameterList, ValuesView)):
        weights, specs = _open_tables(name, table)
        slots = tuple(range(len(weights)))
        if not options[-1] and (compiling or len(set(map(id, weights))) < len(weights)):
            weights, specs, slots = _without_repeats(weights, specs)
    else:
        raise TypeError(
            f"{name} must be a tensor, an nn.Embedding or a sequence of them, got {describe(table)}"
        )
    if compiling:
        # Table sizes and the column count are part of the model: pin them, should they be symbolic.
        specs = [(tuple(operator.index(n) for n in shape), *rest) for shape, *rest in specs]
        layout = plan_layout(name, operator.index(ids.shape[1]), tuple(specs), slots, options)
    else:
        layout = cached_layout(name, ids.shape[1], tuple(specs), slots, options)
    return Lookup(ids, values, tuple(weights), layout)


def _open_tables(name: str, tables: Iterable[Any]) -> tuple[list[Tensor], list[tuple]]:
    """Each table's tensor, and its (shape, frozen row, sparse). This loop is most of a lookup's cost."""
    weights: list[Tensor] = []
    specs = []
    dtype = None
    for table in tables:
        weight, frozen, sparse = table, None, False
        if isinstance(table, nn.Embedding):
            if table.max_norm is not None or table.scale_grad_by_freq:
                raise ValueError(
                    f"{name} must be an nn.Embedding without max_norm or scale_grad_by_freq, got {table}"
                )
            if type(table) is not nn.Embedding and type(table).forward is not nn.Embedding.forward:
                raise ValueError(
                    f"{name} is a {type(table).__name__} with its own forward, which a lookup does not run; "
                    "pass its weight to read the rows as they are stored"
                )
            # `table.weight` alone takes as long as the rest of the loop.
            weight, frozen, sparse = table._parameters.get("weight"), table.padding_idx, table.sparse
            if weight is None:
                weight = _computed_weight(name, table)
        if dtype is None or getattr(weight, "dtype", None) != dtype:
            check_float_tensor(name, weight)
            if dtype is not None:
                raise TypeError(f"every {name} must have one dtype, got {dtype} and {weight.dtype}")
            dtype = weight.dtype
        weights.append(weight)
        specs.append((weight.shape, frozen, sparse))
    return weights, specs


def _computed_weight(name: str, table: nn.Embedding) -> Tensor:
    if table._forward_pre_hooks:
        raise ValueError(
            f"{name}'s weight is computed by a forward hook, as in torch.nn.utils.prune, which a lookup "
            "does not run; use torch.nn.utils.parametrize, or pass the computed tensor"
        )
    return table.weight


def _without_repeats(weights: list[Tensor], specs: list[tuple]) -> tuple[list, list, tuple[int, ...]]:
    """The distinct tables, their specs, and which of them each entry is."""
    places = {weight: at for at, weight in enumerate(weights)}  # torch 2.11 cannot trace id(tensor)
    keys = [(places[weight], *spec[1:]) for weight, spec in zip(weights, specs, strict=True)]
    slots: dict[tuple, int] = {}
    firsts: list[int] = []
    for position, key in enumerate(keys):
        if key not in slots:
            slots[key] = len(firsts)
            firsts.append(position)
    return [weights[at] for at in firsts], [specs[at] for at in firsts], tuple(slots[key] for key in keys)
