"""An op's operands as the flat list of tensors that autograd wants, and their gradients back."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from fastfm.gradients.tables import TableGradients
from fastfm.lookups.layout import Layout
from fastfm.lookups.lookup import Lookup

Operand: TypeAlias = Tensor | Lookup | None
Gradient: TypeAlias = Tensor | TableGradients | None
# Per operand: None if absent, True for a tensor, or a lookup's layout and whether it has values.
Structure: TypeAlias = list[tuple[Layout, bool] | bool | None]


def flatten(operands: Sequence[Operand]) -> tuple[list[Tensor], Structure]:
    """A lookup becomes its ids, its values if any, and its tables."""
    tensors: list[Tensor] = []
    structure: Structure = []
    for operand in operands:
        if operand is None:
            structure.append(None)
        elif isinstance(operand, Lookup):
            tensors.append(operand.ids)
            if operand.values is not None:
                tensors.append(operand.values)
            tensors.extend(operand.tables)
            structure.append((operand.layout, operand.values is not None))
        else:
            tensors.append(operand)
            structure.append(True)
    return tensors, structure


def unflatten(tensors: Sequence[Tensor], structure: Structure) -> list[Operand]:
    operands: list[Operand] = []
    at = 0
    for entry in structure:
        if isinstance(entry, tuple):
            layout, has_values = entry
            first = at + 1 + has_values
            end = first + len(layout.table_rows)
            values = tensors[at + 1] if has_values else None
            operands.append(Lookup(tensors[at], values, tuple(tensors[first:end]), layout))
            at = end
        else:
            operands.append(tensors[at] if entry else None)
            at += bool(entry)
    return operands


def wishes(operands: Sequence[Operand], needs: Sequence[bool]) -> list[tuple[bool, tuple[bool, ...]]]:
    """Per operand: whether it (or a lookup's values) needs a gradient, and which of its tables do."""
    result, at = [], 0
    for operand in operands:
        if isinstance(operand, Lookup):
            first = at + 1 + (operand.values is not None)
            at = first + len(operand.tables)
            result.append((needs[first - 1], tuple(needs[first:at])))
        else:
            result.append((operand is not None and needs[at], ()))
            at += operand is not None
    return result


def new_gradients(operands: Sequence[Operand], needs: Sequence[bool]) -> list[Gradient]:
    """What a backend fills: an uninitialised contiguous tensor, a `TableGradients`, or None."""
    gradients: list[Gradient] = []
    for operand, (wanted, tables) in zip(operands, wishes(operands, needs), strict=True):
        if isinstance(operand, Lookup) and (wanted or any(tables)):
            gradients.append(TableGradients(operand, wanted, tables))
        elif isinstance(operand, Tensor) and wanted:
            gradients.append(torch.empty_like(operand, memory_format=torch.contiguous_format))
        else:
            gradients.append(None)
    return gradients
