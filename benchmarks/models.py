"""A model of `fastfm.models`, and the same weights in plain PyTorch."""

import contextlib

import torch
import torch.nn.functional as F

from benchmarks.workloads import DEVICE
from fastfm import models
from fastfm.selfcheck import peers, ties
from fastfm.selfcheck.checker import exact_convolutions


def conv_layers(model):
    return [(layer.weight, layer.bias, layer.options["k"]) for layer in model.stack.layers]


def interaction(name, model, fields):
    """From `[B, F, D]` embeddings to the logits, less the bias and the first-order term."""
    pairs, mask = peers.pair_positions(fields, DEVICE), torch.ones(fields, fields, device=DEVICE).triu(1)
    return {
        "FM": peers.fm,
        "FFM": lambda x: peers.ffm(x.unflatten(2, (fields, -1)), mask),
        "FwFM": lambda x: peers.fwfm(x, pairs, model.pair_weight),
        "NFM": lambda x: model.mlp(peers.bi_interaction(x)),
        "DeepFM": lambda x: peers.fm(x) + model.mlp(x.flatten(1)),
        "PNN": lambda x: model.mlp(torch.cat([x.flatten(1), peers.pairwise_dot(x, pairs)], 1)),
        "CCPM": lambda x: model.mlp(peers.ccpm(x, conv_layers(model), "same", "value").flatten(1)),
    }[name]


class ModelTrial:
    def __init__(self, name, workload):
        dim = workload.ffm_dim if name == "FFM" else workload.dim
        self.name, self.model = name, getattr(models, name)(workload.vocabulary, dim, std=0.1, device=DEVICE)
        if name != "PNN":  # it starts at zero, which would leave the first-order term unchecked
            torch.nn.init.normal_(self.model.linear.weight, std=0.1)
        self.interact, self.offsets = interaction(name, self.model, workload.fields), workload.offsets()
        self.upstream = torch.rand(workload.batch, device=DEVICE)

    def plain(self, ids, embed=F.embedding):
        model, rows = self.model, ids + self.offsets
        logits = self.interact(embed(rows, model.embedding.weight)) + model.bias
        return logits if self.name == "PNN" else logits + embed(rows, model.linear.weight).sum((1, 2))

    def passes(self, forward):
        parameters = list(self.model.parameters())

        def both_passes(ids):
            logits = forward(ids)
            return logits.detach(), *torch.autograd.grad(logits, parameters, self.upstream)

        return both_passes

    @contextlib.contextmanager
    def conditions(self, ids):
        """A ReLU or a selection near its threshold may fall either way, so a check leaves its sample out."""
        whole = self.upstream
        with exact_convolutions():
            self.upstream = whole * self._settled(ids)
            assert self.upstream.any(), "no sample is left to check"
            yield
        self.upstream = whole

    @torch.no_grad()
    def _settled(self, ids):
        settled = torch.ones(len(ids), dtype=torch.bool, device=DEVICE)

        def note(relu, inputs):
            sizes = inputs[0].abs()
            settled.logical_and_(sizes.amin(1) > ties.MARGIN * sizes.amax(1))

        with contextlib.ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, torch.nn.ReLU):
                    hooks.enter_context(module.register_forward_pre_hook(note))
            self.plain(ids)
        if self.name == "CCPM":
            x = self.model.embedding.weight[ids + self.offsets]
            settled &= ties.untied_ccpm(x, conv_layers(self.model), "same", "value").flatten(1).all(1)
        return settled
