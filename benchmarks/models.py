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


def attention_scores(model, x):
    """The products `[B, P, D]`, and the attention network's `[B, P, A]` before its ReLU."""
    i, j = torch.triu_indices(x.shape[1], x.shape[1], 1, device=x.device)
    products = x.index_select(1, i) * x.index_select(1, j)
    return products, F.linear(products, model.attention_weight, model.attention_bias)


def afm(model, x):
    products, scores = attention_scores(model, x)
    return torch.bmm((scores.relu() @ model.projection).softmax(1)[:, None], products)[:, 0] @ model.output


def xdeepfm(model, x):
    maps = [x]
    for weight in model.cin:
        maps.append(F.conv1d((x[:, :, None] * maps[-1][:, None]).flatten(1, 2), weight.flatten(1)[..., None]))
    return torch.cat(maps[1:], 1).sum(2) @ model.output + model.mlp(x.flatten(1))


def fmfm(model, x):
    _, fields, dim = x.shape
    pairs = tuple(torch.triu_indices(fields, fields, 1, device=x.device))
    blocks = x.new_zeros(fields, fields, dim, dim).index_put(pairs, model.pair_weight)
    return ((x.flatten(1) @ blocks.transpose(1, 2).reshape(fields * dim, -1)) * x.flatten(1)).sum(1)


def hofm(model, x):
    """Degrees 2 and 3, from power sums."""
    one, two, three = x.sum(1), x.square().sum(1), x.pow(3).sum(1)
    pairs, triples = (one.square() - two) / 2, (one.pow(3) - 3 * one * two + 2 * three) / 6
    return torch.stack([pairs.sum(1), triples.sum(1)], 1) @ model.output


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
        "xDeepFM": lambda x: xdeepfm(model, x),
        "AFM": lambda x: afm(model, x),
        "FmFM": lambda x: fmfm(model, x),
        "HOFM": lambda x: hofm(model, x),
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
        x = self.model.embedding.weight[ids + self.offsets]
        if self.name == "AFM":  # among a sample's thousands of ReLUs, only the nearest few can be spared
            settled &= attention_scores(self.model, x)[1].abs().amin((1, 2)) > 1e-7
        if self.name == "CCPM":
            settled &= ties.untied_ccpm(x, conv_layers(self.model), "same", "value").flatten(1).all(1)
        return settled
