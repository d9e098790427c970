"""Weights as tiles for tensor cores. A plan has `Arithmetic`'s fields, `inner` and `columns`."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fastfm.kernels.gpu.gather import load_rows
from fastfm.kernels.gpu.launch import Kernel, cdiv
from fastfm.kernels.gpu.source import Source, source_of
from fastfm.kernels.gpu.tensor_cores import split

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


@Kernel
def _pack(packed: tl.tensor, weight: Source, columns: tl.int64, P: tl.constexpr) -> None:
    S: tl.constexpr = weight.spec
    DEPTHS: tl.constexpr = (S.dim + P.inner - 1) // P.inner
    tile = tl.program_id(0)
    column, k = tl.arange(0, P.columns)[:, None], tl.arange(0, P.inner)[None, :]
    left, top = tile // (S.fields * DEPTHS) * P.columns, tile // S.fields % DEPTHS * P.inner
    parts = split(load_rows(weight, columns, left + column, tile % S.fields, 0, top + k), P)
    for part in tl.static_range(P.parts):
        tl.store(
            packed + ((tile.to(tl.int64) * P.parts + part) * P.columns + column) * P.inner + k, parts[part]
        )


def pack(weight: Tensor, plan: Any) -> Tensor:
    """`weight` `[columns, taps, inner]` as padded, split tiles: taps vary fastest, and columns slowest."""
    columns, taps, inner = weight.shape
    tiles = cdiv(columns, plan.columns) * cdiv(inner, plan.inner) * taps
    stored = torch.bfloat16 if plan.parts > 1 else _DTYPES[plan.operand.name]
    packed = weight.new_empty(tiles, plan.parts, plan.columns, plan.inner, dtype=stored)
    _pack(tiles, packed=packed, weight=source_of(weight)[0], columns=columns, P=plan)
    return packed
