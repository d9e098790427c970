"""Each op with its weights, through fastfm and through plain PyTorch, and the arithmetic it cannot avoid."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastfm
from fastfm.lookups.lookup import Embeddings
from fastfm.selfcheck import peers
from fastfm.selfcheck.workload import Workload


class Task(NamedTuple):
    run: Callable[[Any, Any], Tensor]  # takes `fastfm` or `fastfm.reference`, and x
    peer: Callable[[Tensor], Tensor]
    row: tuple[int, ...]  # x is [B, F, *row]
    flops: tuple[int, int] = (0, 0)  # a sample, forward and backward
    weights: tuple[Tensor, ...] = ()
    naive_size: int = 0  # numbers a sample, in the largest temporaries of the reference
    selects: bool = False  # near-ties may fall either way


def _summed(name: str, w: Workload) -> Task:
    numbers = w.fields * w.dim
    return Task(
        lambda ops, x: getattr(ops, name)(x),
        getattr(peers, name),
        (w.dim,),
        (3 * numbers, 2 * numbers),
        naive_size=w.fields * numbers,
    )


def _pair_flops(fields: int, dim: int) -> tuple[int, int]:
    return fields * (fields - 1) * dim, 2 * fields * (fields - 1) * dim


def _pairwise_dot(w: Workload) -> Task:
    first = w.normal(w.batch, w.dim) if w.first else None
    fields = w.fields + w.first
    pairs = peers.pair_positions(fields, w.device)
    return Task(
        lambda ops, x: ops.pairwise_dot(x, first=first),
        lambda x: peers.pairwise_dot(x, pairs, first),
        (w.dim,),
        _pair_flops(fields, w.dim),
        () if first is None else (first,),
        fields**2 * w.dim,
    )


def _fwfm(w: Workload) -> Task:
    pairs = peers.pair_positions(w.fields, w.device)
    weight = w.normal(len(pairs), std=1.0)
    return Task(
        lambda ops, x: ops.fwfm(x, weight),
        lambda x: peers.fwfm(x, pairs, weight),
        (w.dim,),
        _pair_flops(w.fields, w.dim),
        (weight,),
        w.fields**2 * w.dim,
    )


def _ffm(w: Workload) -> Task:
    mask = torch.ones(w.fields, w.fields, dtype=w.dtype, device=w.device).triu(1)
    forward, _ = _pair_flops(w.fields, w.ffm_dim)
    return Task(
        lambda ops, x: ops.ffm(x),
        lambda x: peers.ffm(x, mask),
        (w.fields, w.ffm_dim),
        (forward, forward),
        naive_size=2 * w.fields**2 * w.ffm_dim,
    )


def _ccpm(channels: tuple[int, ...], heights: tuple[int, ...], padding: str, order: str, w: Workload) -> Task:
    layers = []
    forward = backward = largest = 0
    before, size = 1, w.fields
    for filters, height, k in zip(channels, heights, fastfm.kmax_schedule(size, len(channels)), strict=True):
        layers.append(
            (w.normal(filters, before, height, 1, std=(before * height) ** -0.5), w.normal(filters), k)
        )
        per_position = 2 * filters * before * height * w.dim
        forward += per_position * size
        backward += 2 * per_position * k  # only the selected positions have a gradient
        largest = max(largest, filters * (size + height) * w.dim)
        before, size = filters, k

    def run(ops: Any, x: Embeddings) -> Any:
        for weight, bias, k in layers:
            x = ops.conv_topk(x, weight, bias, k=k, activation="tanh", padding=padding, order=order)
        return x

    weights = tuple(tensor for layer in layers for tensor in layer[:2])
    return Task(
        run,
        lambda x: peers.ccpm(x, layers, padding, order),
        (w.dim,),
        (forward, backward),
        weights,
        3 * largest,
        True,
    )


def _kmax_pool(w: Workload) -> Task:
    """As many columns as the first layer of ccpm_narrow selects from, and its k."""
    k = fastfm.kmax_schedule(w.fields, 2)[0]
    return Task(
        lambda ops, x: ops.kmax_pool(x, k, 1),
        lambda x: peers.kmax_pool(x, k, 1, "value"),
        (4 * w.dim,),
        naive_size=12 * w.fields * w.dim,
        selects=True,
    )


def _per_field(w: Workload) -> Task:
    return Task(lambda ops, x: x.dense() if ops is fastfm else ops.dense(x), lambda x: x, (w.dim,))


TASKS: dict[str, Callable[[Workload], Task]] = {
    "fm": partial(_summed, "fm"),
    "bi_interaction": partial(_summed, "bi_interaction"),
    "pairwise_dot": _pairwise_dot,
    "fwfm": _fwfm,
    "ffm": _ffm,
    "ccpm_narrow": partial(_ccpm, (4, 4), (6, 5), "same", "value"),  # DeepCTR's defaults
    "ccpm_wide": partial(_ccpm, (64, 128, 256), (7, 5, 3), "full", "position"),  # BARS on Criteo
    "kmax_pool": _kmax_pool,
    "per_field": _per_field,  # a lookup over a table per field, then dense()
}
