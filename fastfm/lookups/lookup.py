"""The lookup: a gather that has not run yet."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import pytree
from fastfm.lookups.layout import Layout
from fastfm.lookups.planning import cached_layout, plan_layout


@dataclass(eq=False)
class Lookup:
    """A gather that has not run yet, made by `fastfm.lookup`. It stands for `[B, F, D]` embeddings.

    Pass it to an op, or call `dense()` for the tensor. Each of those reads the tables as they are at that
    moment. `shape`, `dtype` and `device` are those of `dense()`.

    Example:
        >>> table = torch.ones(10, 4)
        >>> x = fastfm.lookup(torch.tensor([[1, 2], [3, 4], [5, 6]]), table)
        >>> x.shape
        (3, 2, 4)
        >>> table *= 2  # the op sees this
        >>> fastfm.fm(x)
        tensor([16., 16., 16.])
    """

    ids: Tensor
    values: Tensor | None
    tables: tuple[Tensor, ...]
    layout: Layout
    offsets: Tensor | None = None  # of jagged bags

    dense: ClassVar[Callable[["Lookup"], Tensor]]  # an op, so `fastfm.ops.dense` supplies it

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `dense()`."""
        if self.offsets is None:
            return (self.ids.shape[0], *self.layout.shape)
        return ((self.offsets.shape[0] - 1) // self.layout.shape[0], *self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tables[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tables[0].device

    def tensors(self) -> tuple[Tensor | None, ...]:
        """The one flat form, for autograd and torch.library alike."""
        return (self.ids, self.values, self.offsets, *self.tables)

    def __repr__(self) -> str:
        return f"Lookup(shape={list(self.shape)}, dtype={self.dtype}, tables={len(self.tables)})"


@dataclass(eq=False, repr=False, kw_only=True)
class ModuleLookup(Lookup):
    """A lookup with tables whose rows are not simply their weights, as when they have hooks."""

    modules: dict[int, nn.Embedding]  # to be called, by their position in `tables`


Embeddings: TypeAlias = Tensor | Lookup
FIRST_TABLE = 3  # in `Lookup.tensors()`


def _flatten_with_keys(x: Lookup) -> tuple[list, tuple]:
    names = ("ids", "values", "tables", "offsets")[: 3 + (x.offsets is not None)]
    parts = [(pytree.GetAttrKey(name), getattr(x, name)) for name in names]
    return parts, (x.layout.recipe, x.modules) if isinstance(x, ModuleLookup) else x.layout.recipe


def _flatten(x: Lookup) -> tuple[list, tuple]:
    parts, context = _flatten_with_keys(x)
    return [part for _, part in parts], context


def _unflatten(parts: Iterable, recipe: tuple) -> Lookup:
    ids, values, tables, *offsets = parts
    plan = plan_layout if torch.compiler.is_compiling() else cached_layout
    return Lookup(ids, values, tables, plan(*recipe), *offsets)


def _unflatten_with_modules(parts: Iterable, context: tuple) -> ModuleLookup:
    x = _unflatten(parts, context[0])
    return ModuleLookup(x.ids, x.values, x.tables, x.layout, x.offsets, modules=context[1])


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
pytree.register_pytree_node(
    ModuleLookup, _flatten, _unflatten_with_modules, flatten_with_keys_fn=_flatten_with_keys
)
