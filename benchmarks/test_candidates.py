"""One context against many candidates, beside the same model on the repeated context."""

from functools import partial

import pytest
import torch

from benchmarks.tables import WHOLE
from benchmarks.workloads import DEVICE
from fastfm import models
from fastfm.selfcheck.ids import random_ids

CONTEXT, ITEMS = (50_000, 24, 7, 200), (100_000, 5_000, 300, 20)  # field sizes


@pytest.mark.parametrize("kept", [False, True], ids=["fresh", "kept"])
@pytest.mark.parametrize("name", ["FM", "FwFM", "FFM"])
def test_score_candidates(compare, name, kept):
    model = getattr(models, name)(CONTEXT + ITEMS, std=0.1, device=DEVICE).eval().requires_grad_(False)
    context, items = random_ids(CONTEXT, 1).to(DEVICE), random_ids(ITEMS, 100_000).to(DEVICE)
    candidates = model.prepare_candidates(items) if kept else items
    compare(
        {
            "fastfm": lambda: model.score_candidates(context, candidates),
            "repeated": lambda: model(torch.cat([context.expand(len(items), -1), items], 1))[None],
        },
        section=WHOLE,
        work=f"{name}.score_candidates",
        workload=f"1 x {len(items):,}, 4 + 4 fields",
        mode="candidates kept" if kept else "forward",
        check=partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5),
        graphs=False,
        memory=False,
    )
