"""`fm` over jagged bags with long-tailed lengths, beside `nn.EmbeddingBag`'s function and FBGEMM's."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fastfm
from benchmarks.contenders import compiled, rotating
from benchmarks.tables import SHAPES, TARGETS
from benchmarks.verdict import OURS
from benchmarks.workloads import DEVICE, TARGET
from fastfm.selfcheck import peers
from fastfm.selfcheck.checker import assert_agree
from fastfm.selfcheck.ids import random_ids

WORKLOAD = replace(TARGET, batch=1024)


def draw_bags(seed, mean):
    """Ids, the same as table rows, and offsets. Lengths are log-normal."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.empty(WORKLOAD.fields, WORKLOAD.batch).log_normal_(0, 1, generator=generator)
    lengths = (lengths * mean / lengths.mean()).round().long()
    counts = lengths.sum(1).tolist()
    drawn = random_ids(WORKLOAD.vocabulary, max(counts), device=DEVICE, seed=seed)
    ids, rows = (
        torch.cat([each[:count, f] for f, count in enumerate(counts)])
        for each in (drawn, drawn + WORKLOAD.offsets())
    )
    return ids, rows, F.pad(lengths.flatten().cumsum(0), (1, 0)).to(DEVICE)


@pytest.mark.parametrize(
    ("mean", "sparse", "backward"),
    [
        pytest.param(12, False, True, marks=pytest.mark.target),
        (12, True, True),
        (2, False, True),
        (12, False, False),
    ],
)
def test_bags(compare, mean, sparse, backward):
    table, upstream = WORKLOAD.normal(WORKLOAD.rows, WORKLOAD.dim), torch.rand(WORKLOAD.batch, device=DEVICE)
    batches = [draw_bags(seed, mean) for seed in range(4)]

    def ours(ids, rows, offsets):
        return fastfm.fm(
            fastfm.lookup(ids, table, offsets=offsets, field_sizes=WORKLOAD.vocabulary, sparse=sparse)
        )

    def interact(pooled):
        return peers.fm(pooled.view(WORKLOAD.fields, WORKLOAD.batch, -1).transpose(0, 1))

    def through_bags(after):
        options = dict(mode="sum", sparse=sparse, include_last_offset=True)
        return lambda ids, rows, offsets: after(F.embedding_bag(rows, table, offsets, **options))

    def passes(forward):
        def run(batch):
            with torch.set_grad_enabled(backward):
                result = forward(*batch)
            return result.detach(), *(torch.autograd.grad(result, table, upstream) if backward else ())

        return rotating(run, batches)

    forwards = {
        OURS: ours,
        "EmbeddingBag": through_bags(interact),
        "compiled": through_bags(compiled(interact)),
    }
    if not sparse and (pooled := fbgemm_bags(table)):
        forwards["FBGEMM"] = lambda ids, rows, offsets: peers.fm(pooled(ids, offsets))
    has_target = (mean, sparse, backward) == (12, False, True)
    compare(
        {name: passes(forward) for name, forward in forwards.items()},
        check=assert_agree,
        graphs=not sparse,
        section=TARGETS if has_target else SHAPES,
        work="fm over bags",
        workload=f"mean length {mean}" + ", sparse" * sparse,
        mode="forward + backward" if backward else "forward",
        target=2 if has_target else None,
    )


def fbgemm_bags(table):
    """Its batched bags over the same table, with a dense gradient; None where it is not installed."""
    try:
        from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
            DenseTableBatchedEmbeddingBagsCodegen,
        )
    except ImportError:
        return None
    specs = [(size, WORKLOAD.dim) for size in WORKLOAD.vocabulary]
    bags = DenseTableBatchedEmbeddingBagsCodegen(specs, use_cpu=table.is_cpu)

    def pooled(ids, offsets):
        flat = torch.func.functional_call(bags, {"weights": table.flatten()}, (ids, offsets))
        return flat.view(WORKLOAD.batch, WORKLOAD.fields, WORKLOAD.dim)

    return pooled
