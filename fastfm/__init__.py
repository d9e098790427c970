"""Fused feature interactions for PyTorch."""

import importlib
import sys
from types import ModuleType

from fastfm import distributed, models, nn, optim, reference
from fastfm.dispatch.backends import backend
from fastfm.integrations import fuse
from fastfm.lookups.arguments import lookup
from fastfm.lookups.lookup import Lookup
from fastfm.ops import dense as _dense  # noqa: F401 (supplies Lookup.dense)
from fastfm.ops.afm import afm
from fastfm.ops.bilinear import bilinear
from fastfm.ops.cin import cin
from fastfm.ops.conv_topk import conv_topk
from fastfm.ops.ffm import ffm
from fastfm.ops.fm import bi_interaction, fm
from fastfm.ops.hofm import hofm
from fastfm.ops.kmax_pool import kmax_pool, kmax_schedule
from fastfm.ops.pairwise import fwfm, pairwise_dot

__version__ = "0.1.0"

__all__ = [
    "Lookup",
    "afm",
    "backend",
    "bi_interaction",
    "bilinear",
    "cin",
    "conv_topk",
    "distributed",
    "ffm",
    "fm",
    "fuse",
    "fwfm",
    "hofm",
    "kmax_pool",
    "kmax_schedule",
    "lookup",
    "models",
    "nn",
    "optim",
    "pairwise_dot",
    "reference",
]

# Stored pickles of optimizers and of lookups name the modules on the left.
sys.modules["fastfm.optim.rules"] = sys.modules["fastfm.optim.optimizers"]
sys.modules["fastfm.gather"] = sys.modules["fastfm.lookups.lookup"]
sys.modules["fastfm.planning"] = sys.modules["fastfm.lookups.planning"]


def __getattr__(name: str) -> ModuleType:
    if name == "train":  # on first use, because it needs pandas and scikit-learn
        return importlib.import_module("fastfm.train")
    raise AttributeError(f"module 'fastfm' has no attribute {name!r}")
