"""Noise as a hash, for dropout and stochastic rounding. Each kernel backend has its twin.

No generator is involved, so a backward pass, a replica and a resumed run all find the same noise again.
"""

from torch import Tensor

NOISE_BITS = 16
PLACE_FACTOR, SEED_FACTOR, MIXING_FACTOR = 0x2C1B3C6D, 0x61C88647, 0x297A2D39


def noise_of(places: Tensor, seed: Tensor) -> Tensor:
    """int32 from 0 to below `2**NOISE_BITS`. The arithmetic wraps at 32 bits."""
    noise = places.int() * PLACE_FACTOR + seed.int() * SEED_FACTOR
    for factor in (MIXING_FACTOR, PLACE_FACTOR):
        noise = (noise ^ (noise >> 15)) * factor
    return (noise >> 16) & 0xFFFF
