"""The tiling of elementwise backward kernels: many samples of one field, so that hot rows combine."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from fastfm.kernels.gpu.launch import block_size, cdiv
from fastfm.kernels.gpu.source import Spec

_ELEMENTS = 512  # per warp
_ROUNDS = 3
_TALL_ROUNDS = 5  # the more samples a tile holds, the more additions a missed hot row costs
# Rows of one number share a sector, and so a queue, with their neighbours. Their rounds are also cheap.
EXTRA_SCALAR_ROUNDS = tl.constexpr(3)
_WARPS = 1
_BUSY_PROGRAMS = 8192  # enough to fill a large GPU


class FieldTiles(NamedTuple):
    programs: int
    span: int  # fields that a program walks, reusing what it loaded per sample
    samples: int
    dims: int
    rounds: int
    warps: int


@functools.lru_cache(maxsize=1024)
def field_tiles(spec: Spec, batch: int) -> FieldTiles:
    dims = block_size(spec.dim, 32)
    samples = min(_ELEMENTS // dims, 128) * _WARPS
    tiles = cdiv(batch, samples) * spec.partners * max(cdiv(spec.dim, dims), 1)
    span = max(min(tiles * spec.fields // _BUSY_PROGRAMS, 8), 1)
    rounds = (_ROUNDS if samples < 128 else _TALL_ROUNDS) + (EXTRA_SCALAR_ROUNDS.value if dims == 1 else 0)
    return FieldTiles(tiles * max(cdiv(spec.fields, span), 1), span, samples, dims, rounds, _WARPS)


@triton.jit
def locate_tile(S: tl.constexpr, span: tl.tensor, SAMPLES: tl.constexpr, DIMS: tl.constexpr) -> tuple:
    """This program's samples `[SAMPLES, 1]`, first field, partner and d `[1, DIMS]`."""
    # Fields vary fastest, so that the programs in flight spread over all the hot rows.
    groups = tl.maximum(tl.cdiv(S.fields, span), 1)
    CHUNKS: tl.constexpr = max((S.dim + DIMS - 1) // DIMS, 1)
    tile = tl.program_id(0) // groups
    d = tile % CHUNKS * DIMS + tl.arange(0, DIMS)[None, :]
    sample = (tile // (CHUNKS * S.partners)).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    return sample, tl.program_id(0) % groups * span, tile // CHUNKS % S.partners, d
