"""Importing the other libraries."""

import importlib
import os
import sys
import types

import pytest

PEERS = ("deepctr_torch", "fuxictr", "onnxruntime", "recbole", "torch_rechub", "torchfm", "torchrec")


def require(name):
    """Import a module. Without it a test is skipped, or fails where CI=true."""
    if name.partition(".")[0] == "deepctr_torch":
        # The real module holds nothing but a version check, which goes online on import.
        silent = types.ModuleType("deepctr_torch.utils")
        silent.check_version = lambda version: None
        sys.modules.setdefault(silent.__name__, silent)
    if os.environ.get("CI") == "true":
        return importlib.import_module(name)
    return pytest.importorskip(name)
