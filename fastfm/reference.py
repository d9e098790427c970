"""Every op, written naively: the specification that every backend is tested against."""

import itertools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastfm.lookups.arguments import Tables, first_order, lookup
from fastfm.lookups.layout import NO_PADDING
from fastfm.lookups.lookup import Embeddings, Lookup, ModuleLookup
from fastfm.ops.afm import draw_seeds, dropout_options, kept_pairs
from fastfm.ops.kmax_pool import check_selection, kmax_schedule

__all__ = [
    "afm",
    "bi_interaction",
    "bilinear",
    "cin",
    "conv_topk",
    "dense",
    "ffm",
    "fm",
    "fwfm",
    "hofm",
    "kmax_pool",
    "kmax_schedule",
    "lookup",
    "pairwise_dot",
]


def dense(x: Embeddings) -> Tensor:
    """The naive twin of `fastfm.Lookup.dense`. Table gradients are always dense here."""
    if not isinstance(x, Lookup):
        return x
    if x.offsets is not None:
        return _jagged(x, x.offsets.tolist())
    layout = x.layout
    columns = [field for field in layout.fields for _ in range(field.width)]

    def per_column(name: str) -> Tensor:
        return torch.tensor([getattr(field, name) for field in columns], dtype=torch.int64, device=x.device)

    ids = x.ids.long()
    present = (ids != per_column("padding")) | (per_column("padding") == NO_PADDING)
    if (present & ((ids < 0) | (ids >= per_column("size")))).any():
        raise IndexError("an id is outside its field")
    rows = torch.where(present, ids, 0) + per_column("offset")

    tables = [table.reshape(len(table), math.prod(table.shape[1:])) for table in x.tables]
    modules = x.modules if isinstance(x, ModuleLookup) else {}

    def embed(rows: Tensor, slot: int) -> Tensor:
        return modules[slot](rows) if slot in modules else F.embedding(rows, tables[slot])

    if layout.options.by_partner or len(tables) == 1:
        embedded = torch.cat([embed(rows, slot) for slot in range(len(tables))], 2)
    else:
        embedded = torch.cat([embed(rows[:, [c]], field.table) for c, field in enumerate(columns)], 1)
    if layout.has_frozen:
        embedded = torch.where((rows == per_column("frozen"))[..., None], embedded.detach(), embedded)
    if layout.has_padding:
        embedded = torch.where(present[..., None], embedded, 0)
    if x.values is not None:
        embedded = embedded * torch.where(present, x.values, 0)[..., None].to(x.dtype)
    if layout.has_bags:
        bags = []
        for field in layout.fields:
            bag = slice(field.start, field.start + field.width)
            count = present[:, bag].sum(1, keepdim=True).clamp(min=1) if field.mean else 1
            bags.append(embedded[:, bag].sum(1) / count)
        embedded = torch.stack(bags, 1)
    return embedded.reshape(x.shape)


def _jagged(x: Lookup, offsets: list[int]) -> Tensor:
    """Each sample as a lookup of its own with fixed bags, which one id of padding keeps from being empty."""
    (batch, fields), layout, samples = x.shape[:2], x.layout, []
    for sample in range(max(batch, 1)):
        bags = [range(*offsets[f * batch + sample :][:2]) if batch else range(0) for f in range(fields)]
        ids: list[Tensor] = []
        values, described = [], []
        for bag, field in zip(bags, layout.fields, strict=True):
            padding = -1 if field.padding == NO_PADDING else field.padding
            described.append(field._replace(start=sum(map(len, ids)), width=len(bag) + 1, padding=padding))
            ids.append(F.pad(x.ids[bag.start : bag.stop].long(), (0, 1), value=padding))
            values += [] if x.values is None else [F.pad(x.values[bag.start : bag.stop], (0, 1))]
        fixed = replace(layout, fields=tuple(described), has_padding=True)
        scales = torch.cat(values)[None] if values else None
        samples.append(dense(replace(x, ids=torch.cat(ids)[None], values=scales, layout=fixed, offsets=None)))
    return torch.cat(samples)[:batch]


def _with_first_order(result: Tensor, x: Embeddings, linear: Tables | Lookup | None) -> Tensor:
    weights = first_order(x, linear)
    return result if weights is None else result + dense(weights).sum((1, 2)).to(result.dtype)


def _products(x: Tensor) -> Tensor:
    return x[:, :, None] * x[:, None]  # [B, F, F, D]


def _masked_sum(products: Tensor) -> Tensor:
    fields = products.shape[1]
    above_diagonal = torch.ones(fields, fields, dtype=torch.bool, device=products.device).triu(1)
    return torch.where(above_diagonal[:, :, None], products, 0).sum((1, 2))


def bi_interaction(x: Embeddings) -> Tensor:
    """The naive twin of `fastfm.bi_interaction`, with the same arguments and result."""
    return _masked_sum(_products(dense(x)))


def fm(x: Embeddings, linear: Tables | Lookup | None = None) -> Tensor:
    """The naive twin of `fastfm.fm`, with the same arguments and result."""
    return _with_first_order(bi_interaction(x).sum(1), x, linear)


def pairwise_dot(
    x: Embeddings, *, first: Tensor | None = None, order: str = "triu", diagonal: bool = False
) -> Tensor:
    """The naive twin of `fastfm.pairwise_dot`, with the same arguments and result."""
    embedded = dense(x) if first is None else torch.cat([first[:, None], dense(x)], 1)
    fields = embedded.shape[1]
    indices, offset = {"triu": (torch.triu_indices, 1), "tril": (torch.tril_indices, -1)}[order]
    i, j = indices(fields, fields, 0 if diagonal else offset, device=embedded.device)
    return _products(embedded).sum(3)[:, i, j]


def fwfm(x: Embeddings, pair_weight: Tensor, linear: Tables | Lookup | None = None) -> Tensor:
    """The naive twin of `fastfm.fwfm`, with the same arguments and result."""
    return _with_first_order(pairwise_dot(x) @ pair_weight, x, linear)


def ffm(x: Embeddings, linear: Tables | Lookup | None = None, *, reduce: str = "all") -> Tensor:
    """The naive twin of `fastfm.ffm`, with the same arguments and result."""
    embedded = dense(x)
    fields = embedded.shape[1]
    if embedded.ndim == 3:
        embedded = embedded.unflatten(2, (fields, embedded.shape[2] // max(fields, 1)))
    products = embedded * embedded.transpose(1, 2)
    if reduce == "all":
        return _with_first_order(_masked_sum(products).sum(1), x, linear)
    i, j = torch.triu_indices(fields, fields, 1, device=products.device)
    return {"pair": products.sum(3), "none": products}[reduce][:, i, j]


def hofm(x: Embeddings, degree: int) -> Tensor:
    """The naive twin of `fastfm.hofm`, with the same arguments and result."""
    embedded = dense(x)
    sets = list(itertools.combinations(range(embedded.shape[1]), degree))
    members = torch.tensor(sets, dtype=torch.int64, device=embedded.device).view(len(sets), degree)
    return embedded[:, members].prod(2).sum((1, 2))


def _pairs(embedded: Tensor) -> Tensor:
    return torch.triu_indices(embedded.shape[1], embedded.shape[1], 1, device=embedded.device)


def bilinear(x: Embeddings, weight: Tensor, *, per: str = "pair", reduce: str = "all") -> Tensor:
    """The naive twin of `fastfm.bilinear`, with the same arguments and result."""
    embedded = dense(x)
    i, j = _pairs(embedded)
    matrices = weight[i] if per == "field" else weight.expand(len(i), -1, -1)
    products = (embedded[:, i, :, None] * matrices).sum(2) * embedded[:, j]
    return {"all": products.sum((1, 2)), "pair": products.sum(2), "none": products}[reduce]


def afm(x: Embeddings, weight: Tensor, bias: Tensor, projection: Tensor, *, dropout: float = 0.0) -> Tensor:
    """The naive twin of `fastfm.afm`, with the same arguments and result."""
    embedded, options = dense(x), dropout_options(dropout)
    i, j = _pairs(embedded)
    products = _products(embedded)[:, i, j]
    attention = (torch.relu(products @ weight.t() + bias) @ projection).softmax(1)
    if options.threshold:
        attention = (
            attention * kept_pairs(draw_seeds(len(embedded), x.device), len(i), options) * options.scale
        )
    return (attention[..., None] * products).sum(1)


def cin(x: Embeddings, hidden: Tensor | None, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The naive twin of `fastfm.cin`, with the same arguments and result."""
    embedded = dense(x)
    products = embedded[:, :, None] * (embedded if hidden is None else hidden)[:, None]  # [B, F, H, D]
    sums = torch.einsum("ofh,bfhd->bod", weight, products)
    return sums if bias is None else sums + bias[:, None]


def kmax_pool(x: Embeddings, k: int, dim: int, *, order: str = "value") -> Tensor:
    """The naive twin of `fastfm.kmax_pool`, with the same arguments and result."""
    x = dense(x)
    k, by_position = check_selection(k, x.shape[dim], order)
    # On a GPU, sort orders floats by their bits: make both zeros, and all NaNs, the same.
    keys = torch.where(x.isnan(), math.nan, x + 0.0) if x.is_floating_point() else x
    positions = keys.sort(dim=dim, descending=True, stable=True).indices.narrow(dim, 0, k)
    return x.gather(dim, positions.sort(dim).values if by_position else positions)


def conv_topk(
    x: Embeddings,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    k: int,
    activation: str | None = None,
    padding: str | int = "same",
    stride: int = 1,
    dilation: int = 1,
    order: str = "value",
) -> Tensor:
    """The naive twin of `fastfm.conv_topk`, with the same arguments and result."""
    image = dense(x)
    image = image[:, None] if image.ndim == 3 else image
    size, reach = image.shape[2], (weight.shape[2] - 1) * dilation
    if isinstance(padding, str):
        same = max((math.ceil(size / stride) - 1) * stride + reach + 1 - size, 0)
        zeros = {"same": same, "valid": 0, "full": 2 * reach}[padding]
    else:
        zeros = 2 * padding
    padded = F.pad(image, (0, 0, zeros // 2, zeros - zeros // 2))
    convolved = F.conv2d(padded, weight, bias, stride=(stride, 1), dilation=(dilation, 1))
    selected = kmax_pool(convolved, k, 2, order=order)
    return selected if activation is None else {"relu": torch.relu, "tanh": torch.tanh}[activation](selected)
