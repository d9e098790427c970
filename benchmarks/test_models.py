"""The modules of `fastfm.models` and `fastfm.nn`, beside the same weights in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import rotating
from benchmarks.verdict import OURS
from benchmarks.workloads import DEVICE, ON_GPU, WORKLOADS
from fastfm import models
from fastfm.selfcheck import peers
from fastfm.selfcheck.trial import exact_convolutions, relative_error


def interaction(name, model, fields):
    """From `[B, F, D]` embeddings to the logits, less the bias and the first-order term."""
    pairs, mask = peers.pair_positions(fields, DEVICE), torch.ones(fields, fields, device=DEVICE).triu(1)

    def convolved(x):
        layers = [(layer.weight, layer.bias, layer.options["k"]) for layer in model.stack.layers]
        return peers.ccpm(x, layers, "same", "value").flatten(1)

    return {
        "FM": peers.fm,
        "FFM": lambda x: peers.ffm(x.unflatten(2, (fields, -1)), mask),
        "FwFM": lambda x: peers.fwfm(x, pairs, model.pair_weight),
        "NFM": lambda x: model.mlp(peers.bi_interaction(x)),
        "DeepFM": lambda x: peers.fm(x) + model.mlp(x.flatten(1)),
        "PNN": lambda x: model.mlp(torch.cat([x.flatten(1), peers.pairwise_dot(x, pairs)], 1)),
        "CCPM": lambda x: model.mlp(convolved(x)),
    }[name]


def plain(name, model, workload, embed):
    interact, offsets = interaction(name, model, workload.fields), workload.offsets()

    def forward(ids):
        rows = ids if workload.buckets else ids + offsets
        logits = interact(embed(rows, model.embedding.weight)) + model.bias
        return logits if name == "PNN" else logits + embed(rows, model.linear.weight).sum((1, 2))

    return forward


def agree(ours, theirs):
    assert relative_error(ours[0], theirs[0]) < 1e-4
    # A ReLU or a selection near its threshold may fall either way, and take its gradient along.
    assert max(map(relative_error, ours, theirs)) < 3e-2


@pytest.mark.parametrize("workload", ["small", "criteo4k"])
@pytest.mark.parametrize("name", models.__all__)
def test_model(compare, name, workload):
    w = WORKLOADS[workload]
    shared = dict(num_embeddings=w.buckets, num_fields=w.fields) if w.buckets else {}
    dim = w.ffm_dim if name == "FFM" else w.dim
    model = getattr(models, name)(w.field_sizes, dim, std=0.1, device=DEVICE, **shared)
    parameters, batches, upstream = list(model.parameters()), w.batches(), torch.rand(w.batch, device=DEVICE)

    def both_passes(forward):
        def run(ids):
            logits = forward(ids)
            return logits.detach(), *torch.autograd.grad(logits, parameters, upstream)

        return rotating(run, batches)

    forwards = {
        OURS: model,
        "eager": plain(name, model, w, F.embedding),
        "index_select": plain(name, model, w, peers.index_select_embedding),
    }
    if ON_GPU:
        forwards["compiled"] = torch.compile(forwards["eager"], fullgraph=True, dynamic=False)
    compare(
        {contender: both_passes(forward) for contender, forward in forwards.items()},
        work="models",
        workload=workload,
        mode=f"{name}, forward + backward",
        check=agree,
        checking=exact_convolutions if ON_GPU else None,
    )
