"""Generated clicks that depend on pairs of fields, which a linear model cannot learn."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastfm.selfcheck.ids import random_ids


class Clicks(NamedTuple):
    ids: Tensor  # [N, F] int64, counting from 0 in each field
    labels: Tensor  # [N] float32, 0 or 1
    logits: Tensor  # [N], which the labels were drawn from: the best that a model can do
    field_sizes: tuple[int, ...]


def planted_clicks(rows: int, num_fields: int = 8, field_size: int = 12, seed: int = 0) -> Clicks:
    """Each id has a hidden sign. Neighbouring fields whose signs agree make a click likelier.

    Half of each field's ids have each sign, so an id alone tells only its small first-order effect.
    Rows are independent: slice one result for a training and a test set.
    """
    field_sizes = (field_size,) * num_fields
    ids = random_ids(field_sizes, rows, "uniform", seed=seed)
    generator = torch.Generator().manual_seed(seed + 1)
    signs = torch.rand(field_size, num_fields, generator=generator).argsort(0) % 2 * 2.0 - 1
    effects = torch.randn(field_size, num_fields, generator=generator)
    hidden = signs.gather(0, ids)
    pairs = (hidden[:, 1:] * hidden[:, :-1]).sum(1)
    logits = (3 * pairs + 0.5 * effects.gather(0, ids).sum(1)) / num_fields**0.5
    return Clicks(ids, torch.bernoulli(logits.sigmoid(), generator=generator), logits, field_sizes)
