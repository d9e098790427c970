"""What a call may not be given, and which tensors must go through torch's dispatcher."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastfm.common.torch_internals import (
    count_dispatch_modes,
    is_jit_tracing,
    is_tracing_with_modes,
    is_transforming,
)
from fastfm.dispatch.operands import Operand
from fastfm.lookups.lookup import Lookup

Names: TypeAlias = tuple[str, ...]  # of an op's operands, for error messages

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SHARDED = (
    "{} is sharded or freed by FSDP, and fastfm needs it whole: "
    "shard the module that holds both the lookup and the op, not the embedding alone"
)


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """The quick test that nearly every call passes: plain tensors with memory, on one device, untraced."""
    if count_dispatch_modes() or is_transforming() or is_jit_tracing() or tensors[0].is_meta:
        return False
    device, strided = tensors[0].device, torch.strided
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or tensor.device != device
            or tensor.layout is not strided
            or tensor.is_neg()
            or not tensor.untyped_storage().nbytes()
        ):
            return False
    return True


def needs_dispatcher(tensors: Sequence[Any], operands: Sequence[Operand], names: Names) -> bool:
    """True for meta, fake, wrapper and lazy tensors, and under a tracer. Raises on unreadable ones."""
    if is_jit_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record fastfm's kernels; "
            "use torch.export.export, or torch.onnx.export with dynamo=True"
        )
    needed = tensors[0].is_meta or is_tracing_with_modes()
    for tensor in tensors:
        if tensor is None:
            continue
        if hasattr(tensor, "device_mesh"):
            raise ValueError(_SHARDED.format(_name_of(tensor, operands, names)))
        if tensor.layout != torch.strided:
            raise TypeError(f"{_name_of(tensor, operands, names)} must be strided, got {tensor.layout}")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_neg():
            needed = True
        else:
            refuse_freed([tensor], operands, names)
    return needed


def refuse_resized(operands: Sequence[Operand]) -> None:
    """Kernels trust the shapes and dtypes that a lookup was made with, which `.data =` can change."""
    for x in operands:
        if isinstance(x, Lookup):
            dtype = x.tables[0].dtype
            for table, shape in zip(x.tables, x.layout.table_shapes, strict=True):
                if table.dtype is not dtype:
                    raise TypeError(f"a lookup's tables must keep one dtype, got {dtype} and {table.dtype}")
                if table.shape != shape:
                    raise ValueError(
                        f"a table had shape {list(shape)} when its lookup was made, and now has "
                        f"{list(table.shape)}: make the lookup again. Or else {_SHARDED.format('it')}"
                    )
            shape, columns = x.ids.shape, (x.layout.columns,) if x.offsets is None else ()
            if shape[1:] != columns or (x.values is not None and x.values.shape != shape):
                raise ValueError("a lookup's ids or values have changed shape: make the lookup again")


def refuse_freed(tensors: Sequence[Any], operands: Sequence[Operand], names: Names) -> None:
    for tensor in tensors:
        if tensor is not None and not tensor.untyped_storage().nbytes() and tensor.numel():
            raise ValueError(_SHARDED.format(_name_of(tensor, operands, names)))


def check_devices(tensors: Sequence[Any], operands: Sequence[Operand], names: Names) -> None:
    device = tensors[0].device
    for tensor in tensors[1:]:
        if tensor is not None and tensor.device != device:
            raise ValueError(
                f"{_name_of(tensor, operands, names)} must be on {device} like "
                f"{_name_of(tensors[0], operands, names)}, got {tensor.device}"
            )


def _name_of(tensor: Tensor, operands: Sequence[Operand], names: Names) -> str:
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Lookup):
            parts = [("ids", operand.ids), ("values", operand.values), ("offsets", operand.offsets)]
            for part, held in parts + [("table", table) for table in operand.tables]:
                if held is tensor:
                    return f"{name}'s {part}"
        elif operand is tensor:
            break
    return name
