"""The twin of `fastfm.common.noise`."""

from typing import Any

from numba import int32

from fastfm.common.noise import MIXING_FACTOR, PLACE_FACTOR, SEED_FACTOR
from fastfm.kernels.cpu.compiling import inlined
from fastfm.kernels.cpu.vectors import lane_numbers


@inlined
def noise_from(first_place: int, seed: int) -> Any:
    """A vector for neighbouring places."""
    noise = (lane_numbers(int32) + first_place) * PLACE_FACTOR + seed * SEED_FACTOR
    noise = (noise ^ (noise >> 15)) * MIXING_FACTOR
    noise = (noise ^ (noise >> 15)) * PLACE_FACTOR
    return (noise >> 16) & 0xFFFF
