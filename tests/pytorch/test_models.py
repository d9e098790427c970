"""The ready-made models trace as their ops do."""

import pytest
import torch
from torch import nn

import fastfm
from tests.pytorch.everything import DIM, SIZES, assert_agree, run, sample


class EveryModel(nn.ModuleDict):
    def __init__(self):
        super().__init__(
            {name: getattr(fastfm.models, name)(SIZES, DIM, std=0.5) for name in fastfm.models.__all__}
        )

    def forward(self, ids):
        return {name: model(ids) for name, model in self.items()}


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_models_trace_for_every_batch_size(tracer):
    model, ids = EveryModel(), sample(6)[0]
    if tracer == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        owner = model
    else:
        traced = owner = torch.export.export(
            model, (ids,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
        ).module()
    traced(ids)
    inputs = sample(9)[:1]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(run(traced, owner, inputs), run(model, model, inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_says_to_export():
    layers = fastfm.nn.KMaxPooling(2, 1), fastfm.nn.ConvTopK(1, 1, 2, 2), fastfm.nn.Conv2dSame(1, 1, 2)
    for module in (*EveryModel().values(), *layers):
        with pytest.raises(RuntimeError, match=r"use torch\.export"):
            torch.jit.script(nn.Sequential(module))
