"""The twin of `fastfm.common.noise`."""

import triton
import triton.language as tl

from fastfm.common import noise

_PLACE, _SEED, _MIXING = map(tl.constexpr, (noise.PLACE_FACTOR, noise.SEED_FACTOR, noise.MIXING_FACTOR))


@triton.jit
def noise_of(place: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """int32 from 0 to below 2**16."""
    bits = (place * _PLACE + seed * _SEED).to(tl.int32)
    bits = (bits ^ (bits >> 15)) * _MIXING
    bits = (bits ^ (bits >> 15)) * _PLACE
    return (bits >> 16) & 0xFFFF
