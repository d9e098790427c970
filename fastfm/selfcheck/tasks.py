"""Each op with its weights, through fastfm and through plain PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastfm
from fastfm.lookups.lookup import Embeddings
from fastfm.selfcheck import peers, ties
from fastfm.selfcheck.workload import Workload


class Task(NamedTuple):
    run: Callable[[Any, Any], Tensor]  # takes `fastfm` or `fastfm.reference`, and x
    peer: Callable[[Tensor], Tensor]
    row: tuple[int, ...]  # x is [B, F, *row]
    weights: tuple[Tensor, ...] = ()
    untied: Callable[[Tensor], Tensor] | None = None  # from x, a mask of the results that no near-tie decides


def _summed(name: str, w: Workload) -> Task:
    return Task(lambda ops, x: getattr(ops, name)(x), getattr(peers, name), (w.dim,))


def _pairwise_dot(w: Workload) -> Task:
    first = w.normal(w.batch, w.dim) if w.first else None
    pairs = peers.pair_positions(w.fields + w.first, w.device)
    return Task(
        lambda ops, x: ops.pairwise_dot(x, first=first),
        lambda x: peers.pairwise_dot(x, pairs, first),
        (w.dim,),
        () if first is None else (first,),
    )


def _fwfm(w: Workload) -> Task:
    pairs = peers.pair_positions(w.fields, w.device)
    weight = w.normal(len(pairs), std=1.0)
    return Task(
        lambda ops, x: ops.fwfm(x, weight), lambda x: peers.fwfm(x, pairs, weight), (w.dim,), (weight,)
    )


def _ffm(w: Workload) -> Task:
    mask = torch.ones(w.fields, w.fields, dtype=w.dtype, device=w.device).triu(1)
    return Task(lambda ops, x: ops.ffm(x), lambda x: peers.ffm(x, mask), (w.fields, w.ffm_dim))


def _ccpm(channels: tuple[int, ...], heights: tuple[int, ...], padding: str, order: str, w: Workload) -> Task:
    schedule = fastfm.kmax_schedule(w.fields, len(channels))
    layers = [
        (w.normal(filters, before, height, 1, std=(before * height) ** -0.5), w.normal(filters), k)
        for (before, filters), height, k in zip(pairwise((1, *channels)), heights, schedule, strict=True)
    ]

    def run(ops: Any, x: Embeddings) -> Any:
        for weight, bias, k in layers:
            x = ops.conv_topk(x, weight, bias, k=k, activation="tanh", padding=padding, order=order)
        return x

    return Task(
        run,
        lambda x: peers.ccpm(x, layers, padding, order),
        (w.dim,),
        tuple(tensor for layer in layers for tensor in layer[:2]),
        lambda x: ties.untied_ccpm(x, layers, padding, order),
    )


def _kmax_pool(w: Workload) -> Task:
    """As many columns as the first layer of ccpm_narrow selects from, and its k."""
    k = fastfm.kmax_schedule(w.fields, 2)[0]
    return Task(
        lambda ops, x: ops.kmax_pool(x, k, 1),
        lambda x: peers.kmax_pool(x, k, 1, "value"),
        (4 * w.dim,),
        untied=lambda x: ties.untied(x, k, 1, "value"),
    )


def _hofm(w: Workload) -> Task:
    return Task(lambda ops, x: ops.hofm(x, 3), peers.triples, (w.dim,))


def _afm(w: Workload) -> Task:
    """An attention network of width 16."""
    network = w.normal(16, w.dim, std=40 * w.dim**-0.5), w.normal(16), w.normal(16, std=0.5)
    i, j = torch.triu_indices(w.fields, w.fields, 1, device=w.device)

    def untied(x: Tensor) -> Tensor:
        """A unit at the relu's corner may fall either way, and take its gradient along."""
        units = torch.nn.functional.linear(peers.pair_products(x, i, j), *network[:2])
        return units.abs().amin((1, 2))[:, None] > 1e-6

    return Task(
        lambda ops, x: ops.afm(x, *network), lambda x: peers.afm(x, i, j, *network), (w.dim,), network, untied
    )


def _cin(w: Workload) -> Task:
    """The second layer of DeepCTR's xDeepFM."""
    weights = w.normal(w.batch, 128, w.dim), w.normal(128, w.fields, 128), w.normal(128)
    return Task(lambda ops, x: ops.cin(x, *weights), lambda x: peers.cin(x, *weights), (w.dim,), weights)


def _per_field(w: Workload) -> Task:
    return Task(lambda ops, x: x.dense() if ops is fastfm else ops.dense(x), lambda x: x, (w.dim,))


TASKS: dict[str, Callable[[Workload], Task]] = {
    "fm": partial(_summed, "fm"),
    "bi_interaction": partial(_summed, "bi_interaction"),
    "pairwise_dot": _pairwise_dot,
    "fwfm": _fwfm,
    "ffm": _ffm,
    "hofm": _hofm,
    "afm": _afm,
    "cin": _cin,
    "ccpm_narrow": partial(_ccpm, (4, 4), (6, 5), "same", "value"),  # DeepCTR's defaults
    "ccpm_wide": partial(_ccpm, (64, 128, 256), (7, 5, 3), "full", "position"),  # BARS on Criteo
    "kmax_pool": _kmax_pool,
    "per_field": _per_field,  # a lookup over a table per field, then dense()
}
