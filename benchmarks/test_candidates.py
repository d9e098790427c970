"""One context against many candidates, beside the same model on the repeated context."""

from functools import partial

import pytest
import torch

from benchmarks.tables import TARGETS, WHOLE
from benchmarks.workloads import DEVICE
from fastfm import models
from fastfm.selfcheck.ids import random_ids
from fastfm.selfcheck.workload import CRITEO_FIELDS

CONTEXT, ITEMS = CRITEO_FIELDS[:34], (100_000, 5_000, 300, 20, 7)  # field sizes


@pytest.mark.parametrize("kept", [False, True], ids=["fresh", "kept"])
@pytest.mark.parametrize("name", [pytest.param("FM", marks=pytest.mark.target), "FwFM", "FFM"])
def test_score_candidates(compare, name, kept):
    model = getattr(models, name)(CONTEXT + ITEMS, std=0.1, device=DEVICE).eval().requires_grad_(False)
    context, items = random_ids(CONTEXT, 1).to(DEVICE), random_ids(ITEMS, 100_000).to(DEVICE)
    candidates = model.prepare_candidates(items) if kept else items
    compare(
        {
            "fastfm": lambda: model.score_candidates(context, candidates),
            "repeated": lambda: model(torch.cat([context.expand(len(items), -1), items], 1))[None],
        },
        **(dict(section=TARGETS, target=50 if kept else 3) if name == "FM" else dict(section=WHOLE)),
        work=f"{name}.score_candidates",
        workload=f"1 x {len(items):,}, 34 + 5 fields",
        mode="candidates kept" if kept else "forward",
        check=partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5),
        graphs=False,
        memory=False,
    )
