"""Matrix products that keep float32's precision unless torch's flags allow TF32.

`P` is a kernel's plan, with the fields of `Arithmetic`.
"""

# Tuples of registers grow in compile-time loops, where mypy fixes their length.
# mypy: disable-error-code="assignment"

import functools
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.launch import INTERPRETED, architecture
from fastfm.kernels.gpu.source import Source, Spec, batch_major, source_of
from fastfm.lookups.lookup import Lookup


@dataclass(frozen=True, eq=False)
class Arithmetic:
    operand: tl.dtype  # what the tensor cores are given
    total: tl.dtype
    precision: str
    parts: int  # that `split` makes of an operand


def arithmetic(dtype: torch.dtype, tf32: bool) -> tuple[tl.dtype, tl.dtype, str, int]:
    """The fields of `Arithmetic`, for products as precise as `dtype`."""
    total = tl.float64 if dtype == torch.float64 else tl.float32
    operand = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}.get(dtype, total)
    if INTERPRETED:
        return total, total, "ieee", 1
    if operand != tl.float32 or not has_tf32():  # with no tensor cores for them, parts only add work
        return operand, total, "ieee", 1
    # Six products of three bfloat16 parts keep all 24 bits of a float32.
    return (operand, total, "tf32", 1) if tf32 else (operand, total, "bf16x6", 3)


@functools.cache
def has_tf32() -> bool:
    """Whether the GPU's tensor cores take TF32, and with it the bfloat16 parts of a float32."""
    if INTERPRETED:
        return True
    chip = architecture()
    return chip >= 80 if isinstance(chip, int) else chip == "gfx942"


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def convolutions_allow_tf32() -> bool:
    """The flag that torch hands to cuDNN. Unlike the matmul flag, it is on by default."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def operand_source(x: Tensor | Lookup) -> tuple[Source, Spec]:
    """The source of rows that go into a matrix product."""
    if x.dtype == torch.float64 and isinstance(x, Lookup):
        # Triton fails to compile a float64 product that depends on a load of under 32 bits.
        x = replace(x, ids=x.ids.long(), values=None if x.values is None else x.values.double())
    return source_of(batch_major(x))


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`total + a @ b`."""
    return tl.dot(a.to(P.operand), b.to(P.operand), total, input_precision=P.precision, out_dtype=P.total)


@triton.jit
def unbiased(a: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Tensor cores cut an operand down to TF32. This adds what it loses on average: under one step."""
    if P.precision == "tf32":
        a *= 1 + 0.7 * 2**-11
    return a


@triton.jit
def as_part(a: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The largest part of `a`."""
    if P.parts > 1:  # its high bits: a rounding conversion runs at an eighth of the rate
        part = (a.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        part = a.to(P.operand)
    return part


@triton.jit
def split(a: tl.tensor, P: tl.constexpr) -> tuple:
    """The parts that sum to `a`, largest first. An operand of many products is best split once."""
    parts = (as_part(a, P),)
    for _ in tl.static_range(P.parts - 1):
        a -= (a.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        parts += (as_part(a, P),)
    return parts


@triton.jit
def multiply_parts(a: tl.tuple, b: tl.tuple, P: tl.constexpr, INFINITIES: tl.constexpr = False) -> tl.tensor:
    """`a @ b`, each given as its parts. One part will do for an operand that it holds exactly.

    The lesser parts of an infinity are NaN. So is the result, unless `INFINITIES` are to be kept.
    """
    PRECISION: tl.constexpr = "ieee" if P.parts > 1 else P.precision
    # Tensor cores truncate their sums: so start from zero, and with the smallest terms.
    total = tl.zeros((a[0].shape[0], b[0].shape[1]), P.total)
    for order in tl.static_range(P.parts - 1, -1, -1):
        if INFINITIES and order == 0:
            total = tl.where(total == total, total, 0.0)
        for i in tl.static_range(len(a)):
            if i <= order and order - i < len(b):
                total = tl.dot(a[i], b[order - i], total, input_precision=PRECISION, out_dtype=P.total)
    return total


@triton.jit
def add_product(a: tl.tuple, b: tl.tuple, total: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, each given as its parts, with infinities kept."""
    if P.parts > 1:
        total += multiply_parts(a, b, P, True)
    else:
        total = multiply(a[0], b[0], total, P)
    return total
