"""Argument checks and dtype rules that every op shares."""

import operator
from typing import Any

import torch
from torch import Tensor

from fastfm.common.torch_internals import is_any_autocast_enabled

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_PAIR_FIELDS = 2**14  # a sample's F x F products then take 1 GiB, and their positions fit 32 bits


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return type(value).__name__


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def as_int(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as a Python int; numpy integers count, floats and bools do not."""
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, got {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def check_pair_fields(fields: int) -> None:
    if fields > MAX_PAIR_FIELDS:
        raise ValueError(
            f"x may have at most {MAX_PAIR_FIELDS:,} fields in an op on pairs, got {fields:,}, "
            f"which makes {fields * (fields - 1) // 2:,} pairs for each sample"
        )


def check_sparse_rows(rows: Tensor, table_rows: int) -> None:
    first, last = map(int, rows.aminmax()) if len(rows) else (0, -1)
    if first < 0 or last >= table_rows:
        raise IndexError(f"a sparse gradient names rows {first} to {last}, but its table has {table_rows}")


def check_float_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be a float32, float16, bfloat16 or float64 tensor, got {describe(value)}"
        )


def check_companion(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Check a weight or other tensor that goes with an `x` of `dtype`."""
    check_float_tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if value.dtype != dtype and autocast_dtype(value.device, value.dtype) != autocast_dtype(
        value.device, dtype
    ):
        raise TypeError(f"{name} must have x's dtype, {dtype}, got {value.dtype}")


def is_autocasting(device: torch.device) -> bool:
    # The first test costs a tenth of the others.
    return is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type)


def autocast_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """What a matrix product of `dtype` inputs returns here."""
    if dtype != torch.float64 and is_autocasting(device):
        return torch.get_autocast_dtype(device.type)
    return dtype


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` run in."""
    return torch.float64 if dtype == torch.float64 else torch.float32
