"""A small peer model beside its fused copy."""

import copy
from unittest import mock

import torch
from torch import nn

import fastfm
from fastfm.dispatch.op import Op
from zoo.models import build

SIZES, DIM = (5, 3, 7, 4), 8


def small(label, device="cpu", mixed=True, **options):
    """A model with weights large enough to matter, and a function that draws its arguments."""
    model, arguments = build(label, SIZES, DIM, (8,), mixed, **options)
    # Near-ties in float32 would send CCPM's gradients to different positions.
    dtype = torch.float64 if "CCPM" in label else torch.float32
    for parameter in model.parameters():
        if parameter.is_floating_point():
            nn.init.normal_(parameter, std=0.2)

    def draw(batch=16):
        return arguments(torch.stack([torch.randint(size, (batch,)) for size in SIZES], 1).to(device), dtype)

    return model.to(device, dtype), draw


def fused_copy(model):
    twin = copy.deepcopy(model)
    fastfm.fuse(twin)
    return twin


def outcome(model, arguments):
    """The output and each parameter's gradient, by name."""
    torch.manual_seed(1)  # for dropout
    output = model(*arguments)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)
    gradients = torch.autograd.grad(output, list(trained.values()), weights, allow_unused=True)
    return {"output": output, **dict(zip(trained, gradients, strict=True))}


def assert_same(fused, original, arguments):
    torch.testing.assert_close(outcome(fused, arguments), outcome(original, arguments))


def ops_of(model, *arguments, **options):
    """The fastfm ops that a call runs, and "Embedding" if it calls any of torch's tables."""
    seen = set()

    def noting(cls, method, name_of):
        original = getattr(cls, method)

        def note(self, *args, **kwargs):
            seen.add(name_of(self))
            return original(self, *args, **kwargs)

        return mock.patch.object(cls, method, note)

    with (
        noting(Op, "__call__", lambda op: op.definition.name.title().replace("_", "")),
        noting(nn.Embedding, "forward", lambda _: "Embedding"),
        noting(nn.EmbeddingBag, "forward", lambda _: "Embedding"),
    ):
        model(*arguments, **options)
    return seen
