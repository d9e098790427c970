"""What the first release pickled: every model, an optimizer after one step, and a lookup."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close


@pytest.fixture
def stored():
    return torch.load(Path(__file__).with_name("version1.pt"), weights_only=False)


def test_models_and_lookups_give_what_they_gave(stored):
    assert_close({name: model(stored["ids"]) for name, model in stored["models"].items()}, stored["logits"])
    assert_close(stored["lookup"].dense(), stored["rows"])


def test_an_optimizer_goes_on_as_it_would_have(stored):
    model = stored["models"]["FM"]
    model(stored["ids"]).square().sum().backward()
    stored["optimizer"].step()
    assert_close(model(stored["ids"]), stored["after_a_step"])
