"""An op's operands as the flat list of tensors that autograd wants, and their gradients back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fastfm.gradients.tables import TableGradients
from fastfm.lookups.layout import Layout
from fastfm.lookups.lookup import FIRST_TABLE, Lookup

Operand: TypeAlias = Tensor | Lookup | None
Gradient: TypeAlias = Tensor | TableGradients | None
Layouts: TypeAlias = Sequence[Layout | None]  # for each operand, if it is a lookup


def flatten(operands: Sequence[Operand]) -> tuple[list[Any], list[Layout | None]]:
    """The tensors, with None for those that are absent; the first never is."""
    tensors: list[Any] = []
    layouts: list[Layout | None] = []
    for operand in operands:
        if isinstance(operand, Lookup):
            tensors += operand.tensors()
            layouts.append(operand.layout)
        else:
            tensors.append(operand)
            layouts.append(None)
    return tensors, layouts


def unflatten(tensors: Sequence[Any], layouts: Layouts) -> list[Operand]:
    operands: list[Operand] = []
    at = 0
    for layout in layouts:
        if layout is None:
            operands.append(tensors[at])
            at += 1
        else:
            end = at + FIRST_TABLE + len(layout.table_rows)
            ids, values, offsets, *tables = tensors[at:end]
            operands.append(Lookup(ids, values, tuple(tables), layout, offsets))
            at = end
    return operands


def new_gradients(operands: Sequence[Operand], needs: Sequence[bool]) -> list[Gradient]:
    """What a backend fills: an uninitialised contiguous tensor, a `TableGradients`, or None."""
    gradients: list[Gradient] = []
    at = 0
    for operand in operands:
        if isinstance(operand, Lookup):
            own = needs[at : at + FIRST_TABLE + len(operand.tables)]
            gradients.append(TableGradients(operand, own) if any(own) else None)
            at += len(own)
        else:
            wanted = operand is not None and needs[at]
            gradients.append(operand.new_empty(operand.shape) if wanted else None)  # type: ignore[union-attr]
            at += 1
    return gradients


def flatten_gradients(operands: Sequence[Operand], gradients: Sequence[Gradient]) -> list[Tensor | None]:
    flat: list[Tensor | None] = []
    for operand, gradient in zip(operands, gradients, strict=True):
        if isinstance(gradient, TableGradients):
            flat += gradient.finish()
        else:
            flat += [gradient] * (FIRST_TABLE + len(operand.tables) if isinstance(operand, Lookup) else 1)
    return flat
