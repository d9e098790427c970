"""Fused feature interactions for PyTorch."""

from fastfm import nn, reference
from fastfm.backends import backend
from fastfm.gather import Lookup, lookup
from fastfm.ops.conv_topk import conv_topk
from fastfm.ops.ffm import ffm
from fastfm.ops.fm import bi_interaction, fm
from fastfm.ops.kmax_pool import kmax_pool, kmax_schedule
from fastfm.ops.pairwise import fwfm, pairwise_dot

__version__ = "0.1.0"

__all__ = [
    "Lookup",
    "backend",
    "bi_interaction",
    "conv_topk",
    "ffm",
    "fm",
    "fwfm",
    "kmax_pool",
    "kmax_schedule",
    "lookup",
    "nn",
    "pairwise_dot",
    "reference",
]
