"""Every op and module in one model, so that one compilation or export covers them all."""

import torch
from torch import nn

import fastfm

SIZES, FIELDS, DIM = (5, 3, 7, 4), 4, 8
BAGS = (1, 3, 1, 2)


def sample(batch, device="cpu"):
    """The model's inputs: ids, bags of ids padded with -1, the bags' values, and embeddings."""
    ids = torch.stack([torch.randint(size, (batch,)) for size in SIZES], 1)
    bags = torch.cat([torch.randint(-1, n, (batch, width)) for n, width in zip(SIZES, BAGS, strict=True)], 1)
    values, x = torch.randn(bags.shape), torch.randn(batch, FIELDS, DIM)
    return ids.to(device), bags.to(device), *(each.to(device).requires_grad_() for each in (values, x))


def tables(rows, dim):
    return nn.ModuleList(nn.Embedding(count, dim, padding_idx=1) for count in rows)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = fastfm.nn.FieldEmbedding(SIZES, DIM, std=0.5)
        self.linear = nn.Parameter(torch.randn(sum(SIZES)))
        self.per_field = tables(SIZES, DIM)
        self.partners = tables([sum(SIZES)] * FIELDS, DIM)
        self.wide = nn.Parameter(torch.randn(sum(SIZES), FIELDS * DIM))
        self.pair_weight = nn.Parameter(torch.randn(FIELDS * (FIELDS - 1) // 2))
        self.pair_matrices = nn.Parameter(torch.randn(len(self.pair_weight), DIM, DIM) / DIM)
        self.attention = nn.ParameterList([torch.randn(3, DIM), torch.randn(3), torch.randn(3)])
        self.compression = nn.Parameter(torch.randn(2, FIELDS, FIELDS))
        self.machine = fastfm.nn.FactorizationMachine(SIZES, DIM, std=0.5)
        self.stack = fastfm.nn.CCPMStack(FIELDS, (2, 2), (3, 2), k=(3, 2))
        self.conv = fastfm.nn.ConvTopK(1, 2, 3, k=3, padding="full", order="position")
        self.pool = fastfm.nn.KMaxPooling(2, 1)
        self.same = fastfm.nn.Conv2dSame(1, 2, (2, 3), stride=2)

    def forward(self, ids, bags, values, x):
        fields = self.embedding(ids)
        pooled = fastfm.lookup(
            bags,
            self.per_field,
            values=values,
            padding_idx=-1,
            bag_sizes=BAGS,
            pool=["sum", "mean", "sum", "sum"],
        )
        by_partner = fastfm.lookup(ids, self.partners, field_sizes=SIZES, by_partner=True)
        return {
            "dense": pooled.dense(),
            "fm": fastfm.fm(fields, self.linear),
            "bi_interaction": fastfm.bi_interaction(x),
            "pairwise_dot": fastfm.pairwise_dot(fields, first=x[:, 0], order="tril"),
            "fwfm": fastfm.fwfm(x, self.pair_weight),
            "ffm": fastfm.ffm(fastfm.lookup(ids, self.wide, field_sizes=list(SIZES)), self.linear),
            "ffm by partner": fastfm.ffm(by_partner, reduce="none"),
            "hofm": fastfm.hofm(fields, 3),
            "bilinear": fastfm.bilinear(fields, self.pair_matrices),
            "afm": fastfm.afm(fields, *self.attention),
            "cin": fastfm.cin(fields, x, self.compression),
            "FactorizationMachine": self.machine(ids),
            "CCPMStack": self.stack(fields),
            "ConvTopK": self.conv(x),
            "KMaxPooling": self.pool(x),
            "Conv2dSame": self.same(x[:, None]),
        }


def gradients(outputs, module, inputs):
    """By name, for every parameter and float input, under fixed and uneven output gradients."""
    leaves = dict(module.named_parameters())
    leaves |= {f"input {i}": each for i, each in enumerate(inputs) if each.requires_grad}
    results = list(outputs.values())
    weights = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in results]
    return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), weights), strict=True))


def run(function, module, inputs):
    """Outputs and gradients, copied out of any memory that a replay overwrites."""
    outputs = function(*inputs)
    return {name: y.detach().clone() for name, y in (outputs | gradients(outputs, module, inputs)).items()}


def assert_agree(actual, expected):
    """Equal but for the order of float32 sums."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
