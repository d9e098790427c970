import pytest
import torch


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
