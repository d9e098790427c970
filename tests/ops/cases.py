"""Seeded calls of every op on every kind of input, and their comparison with the float64 reference."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastfm
from fastfm import reference
from fastfm.dispatch import backends

OPS = (
    "dense",
    "fm",
    "bi_interaction",
    "pairwise_dot",
    "fwfm",
    "ffm",
    "hofm",
    "bilinear",
    "afm",
    "cin",
    "conv_topk",
)
SHAPE = (5, 5, 8)  # B, F, D. Shared wherever possible, since each new shape compiles kernels on a GPU.
# Half precision gets three roundings of the result, so its sums must run in float32.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 4e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


@dataclass(frozen=True)
class Kind:
    """How a lookup is set up."""

    tables: str = "stacked"  # or "shared", "per_field", "repeated", "by_partner"
    values: bool = False
    padding: int | str | None = None  # an id, or "per_field"
    frozen_rows: bool = False  # nn.Embeddings with a padding_idx
    frozen_tables: bool = False  # every other table needs no gradient
    bags: bool | str = False  # or "jagged"
    sparse: bool | str = False  # or "mixed"
    ids: torch.dtype = torch.int64


KINDS = {
    "tensor": None,
    "stacked": Kind(),
    "shared-padding": Kind("shared", padding=0, ids=torch.uint8),
    "values-padding": Kind(values=True, padding=-1, frozen_rows=True, ids=torch.int32),
    "per-field": Kind("per_field"),
    "partly-frozen": Kind("repeated", padding="per_field", frozen_rows=True, frozen_tables=True),
    "bags": Kind(values=True, padding="per_field", bags=True),
    "sparse": Kind(padding=-1, sparse=True),
    "everything": Kind("repeated", True, "per_field", frozen_rows=True, bags=True, sparse="mixed"),
    "jagged": Kind(values=True, padding="per_field", bags="jagged"),
    "jagged-everything": Kind("repeated", True, -1, True, bags="jagged", sparse="mixed", ids=torch.int32),
}
BAD_OFFSETS = [[1, 1, 2], [0, 1, 1], [0, 1, 3], [0, 2**40, 2], [0, -(2**40), 2]]  # for two ids
EVERY_OP = [(op, "stacked") for op in OPS] + [("kmax_pool", "tensor")]
ON_TENSORS = [(op, "tensor") for op in OPS[1:]]


class Inputs:
    """Draws the same numbers for any device and dtype, and keeps the tensors that need gradients.

    Args:
        rounded_to: a narrower dtype, whose numbers these are.
        coarse: numbers of a few bits. Convolutions of them are exact, so they tie or are well apart.
        view: lays each tensor out in memory.
    """

    def __init__(self, device, dtype=torch.float32, *, rounded_to=None, coarse=False, view=None, seed=0):
        self.device, self.dtype, self.rounded_to = device, dtype, rounded_to or dtype
        self.coarse, self.view = coarse, view or (lambda tensor: tensor)
        self.generator = torch.Generator().manual_seed(seed)
        self.leaves, self.sparse = {}, set()

    def normal(self, shape, scale=1.0, mean=0.0):
        numbers = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if self.coarse:
            numbers, scale = (numbers * 4).round() / 4, 2.0 ** round(math.log2(scale))
        return self.view((numbers * scale + mean).to(self.rounded_to).to(self.device, self.dtype))

    def leaf(self, name, *shape, scale=1.0, trained=True):
        tensor = nn.Parameter(self.normal(shape, scale), requires_grad=trained)
        if trained:
            self.leaves[name] = tensor
        return tensor

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)


def cycle(items, count):
    return [items[i % len(items)] for i in range(count)]


def _tables(t, name, kind, form, sizes, row):
    def table(slot, rows):
        weight = t.leaf(f"{name}{slot}", rows, *row, trained=not (kind.frozen_tables and slot % 2))
        sparse = kind.sparse is True or (kind.sparse == "mixed" and slot % 2 == 0)
        if sparse:
            t.sparse.add(f"{name}{slot}")
        if not (kind.frozen_rows or kind.sparse == "mixed"):
            return weight
        frozen = (
            (1 if form == "by_partner" else cycle((1, None, 0), slot + 1)[slot]) if kind.frozen_rows else None
        )
        module = nn.Embedding(rows, 1, padding_idx=frozen, sparse=sparse, device="meta")
        module.weight = weight
        return module

    if form in ("stacked", "shared"):
        return table(0, sum(sizes) if form == "stacked" else sizes[0])
    if form == "repeated":
        return cycle([table(slot, size) for slot, size in enumerate(sizes[:3])], len(sizes))
    return [table(slot, sum(sizes) if form == "by_partner" else size) for slot, size in enumerate(sizes)]


def draw_lookup(t, kind, batch, fields, row, name="table"):
    """A lookup, and a function that draws first-order tables to go with it."""
    sizes = cycle((7,) if kind.tables == "shared" else (4, 2, 9), fields)
    widths = cycle((1, 3, 2) if kind.bags else (1,), fields)
    paddings = cycle((0, -1, None, 1) if kind.padding == "per_field" else (kind.padding,), fields)
    jagged, bags = kind.bags == "jagged", []
    lengths = t.integers(4, fields, batch).square() if jagged else None  # 0, 1, 4 or 9
    for f, (size, width, padding) in enumerate(zip(sizes, widths, paddings, strict=True)):
        bag = t.integers(size, *([int(lengths[f].sum())] if jagged else [batch, width]))
        if padding is not None:
            bag[t.integers(4, *bag.shape) == 0] = padding
            bag[1:2] = padding  # a sample with as little in it as can be
        bags.append(bag)
    ids = t.view(torch.cat(bags, -1).to(t.device, kind.ids))
    x = fastfm.lookup(
        ids,
        _tables(t, name, kind, kind.tables, sizes, row),
        field_sizes=sizes if kind.tables in ("stacked", "by_partner") else None,
        values=t.leaf(f"{name}'s values", *ids.shape) if kind.values else None,
        padding_idx=paddings if kind.padding == "per_field" else kind.padding,
        bag_sizes=widths if kind.bags is True else None,
        offsets=t.view(F.pad(lengths.flatten().cumsum(0), (1, 0)).to(t.device)) if jagged else None,
        num_fields=fields if jagged else None,
        pool=cycle(("sum", "mean", "mean", "mean", "sum"), fields) if kind.bags else "sum",
        sparse=True if kind.sparse is True else None,
        by_partner=kind.tables == "by_partner",
    )
    form = "stacked" if kind.tables == "by_partner" else kind.tables
    return x, lambda: _tables(t, "linear", kind, form, sizes, () if kind.tables == "shared" else (1,))


class Call(NamedTuple):
    op: str
    arguments: dict

    def __call__(self, library=fastfm, **changes):
        function = (
            fastfm.Lookup.dense if (self.op, library) == ("dense", fastfm) else getattr(library, self.op)
        )
        arguments = self.arguments | changes
        return function(arguments.pop("x"), **arguments)


def case(op, kind="stacked", shape=SHAPE, **options):
    """A function from `Inputs` to a `Call`. Beyond the op's own options, these say what to draw:

    `linear`, `first` and `bias` (whether to), `flat` (ffm's rows), `channels`, `filters`, `height`,
    `outputs`, and `width` (of afm's attention, or of cin's hidden layer, which None leaves out).
    """
    kind = KINDS[kind] if isinstance(kind, str) else kind
    batch, fields, dim = shape

    def draw(t):
        given = dict(options)
        row, channels = (dim,), given.pop("channels", None)
        if op == "ffm" and not (kind and kind.tables == "by_partner"):
            row = (fields * dim,) if given.pop("flat", bool(kind)) else (fields, dim)
        if kind is None:
            x = t.leaf("x", batch, *([channels] if channels else []), fields, *row)
        else:
            x, draw_linear = draw_lookup(t, kind, batch, fields, row)
        if op in ("fm", "fwfm", "ffm") and given.pop("linear", given.get("reduce", "all") == "all"):
            given["linear"] = draw_linear() if kind else draw_lookup(t, Kind(), batch, 3, (), "linear")[0]
        if op == "pairwise_dot" and given.pop("first", True):
            given["first"] = t.leaf("first", batch, dim)
        if op == "fwfm":
            given["pair_weight"] = t.leaf("pair_weight", fields * (fields - 1) // 2)
        if op == "conv_topk":
            filters, window = given.pop("filters", 2), (channels or 1, given.pop("height", 3), 1)
            given["weight"] = t.leaf("weight", filters, *window, scale=0.5 * math.prod(window) ** -0.5)
            given["bias"] = t.leaf("bias", filters, scale=0.25) if given.pop("bias", True) else None
            given = {"k": min(3, fields), "activation": "tanh"} | given
        if op == "hofm":
            given = {"degree": 3} | given
        if op == "bilinear":
            count = {"pair": [math.comb(fields, 2)], "field": [fields], "all": []}[given.get("per", "pair")]
            given["weight"] = t.leaf("weight", *count, dim, dim)
        if op == "afm":
            width = given.pop("width", 6)
            given["weight"] = t.leaf("weight", width, dim, scale=0.5 * max(dim, 1) ** -0.5)
            given |= {name: t.leaf(name, width, scale=0.5) for name in ("bias", "projection")}
        if op == "cin":
            outputs, width = given.pop("outputs", 3), given.pop("width", 4)
            given["hidden"] = None if width is None else t.leaf("hidden", batch, width, dim)
            given["weight"] = t.leaf(
                "weight", outputs, fields, fields if width is None else width, scale=0.25
            )
            given["bias"] = t.leaf("bias", outputs) if given.pop("bias", True) else None
        if op == "kmax_pool":
            given = {"k": min(3, fields), "dim": 1} | given
        return Call(op, {"x": x} | given)

    return draw


class Poison(TorchDispatchMode):
    """Fills uninitialised floats with NaN, so that whatever an op fails to write shows."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in function.__name__ and result.is_floating_point() and not result.is_sparse:
            result.fill_(math.nan)
        return result


def differentiate(result, t, grad=None):
    """The result and each leaf's gradient, by name."""
    # Off centre, or a bias's gradient would be a sum that cancels, with no relative accuracy to ask for.
    grad = t.normal(result.shape, mean=0.5) if grad is None else grad
    gradients = torch.autograd.grad(result, list(t.leaves.values()), grad.to(result.dtype))
    return {"result": result.detach(), **dict(zip(t.leaves, gradients, strict=True))}


def assert_near(actual, expected, tolerance, name="result"):
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    actual, expected = (each.detach().cpu().to_dense().double() for each in (actual, expected))
    error, norm = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * norm, f"{name} is off by {error / norm:.2e} of its norm, above {tolerance}"


def assert_same(actual, expected):
    torch.testing.assert_close(
        actual.cpu().to_dense(), expected.cpu().to_dense(), rtol=0, atol=0, equal_nan=True
    )


def check(device, draw, dtype=torch.float32, *, tolerance=None, view=None, **numbers):
    """Compare the result and every gradient with the reference's, in float64 on the CPU."""
    ours = Inputs(device, dtype, view=view, **numbers)
    exact = Inputs("cpu", torch.float64, rounded_to=dtype, **numbers)
    call = draw(ours)
    with Poison():
        actual = differentiate(call(), ours)
    for name, expected in differentiate(draw(exact)(reference), exact).items():
        found = actual[name]
        assert (found.dtype, found.device.type) == (dtype, device.type), (
            f"{name}: {found.dtype}, {found.device}"
        )
        assert found.is_sparse == (name in ours.sparse), f"{name} is {found.layout}"
        assert_near(found, expected, tolerance or TOLERANCE[dtype], name)


def is_interpreted(device):
    return backends.is_interpreted(torch.empty(0, device=device))


def spare_compiling(device, redundant):
    """Skip, on a GPU, a case whose kernels only recombine code that other cases compile."""
    if redundant and device.type == "cuda" and backends.backend_for(torch.empty(0)) == "triton":
        pytest.skip("saves compiling; runs under the interpreter")


def label(value):
    """A readable pytest id."""
    if isinstance(value, dict):
        return ",".join(f"{name}={each}" for name, each in value.items()) or "default"
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value).removeprefix("torch.")
