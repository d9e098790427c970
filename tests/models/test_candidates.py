"""`score_candidates` against the model's own logits on every joined row."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from fastfm import models, optim
from fastfm.models import candidates

SIZES = [5, 6, 7, 8, 9]


def draw(name, **options):
    model = getattr(models, name)(SIZES, 4, **options).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model, torch.randint(5, (9, model.embedding.num_columns))


def joined(model, context, items):
    rows = torch.cat([context.repeat_interleave(len(items), 0), items.repeat(len(context), 1)], 1)
    return model(rows).view(len(context), len(items)).detach()


@pytest.mark.parametrize("name", models.__all__)
@pytest.mark.parametrize("split", [1, 3])
def test_scores_are_those_of_the_joined_rows(name, split, monkeypatch):
    monkeypatch.setattr(candidates, "_PIECE", 100)
    monkeypatch.setattr(candidates, "_FEWEST_ROWS", 1)
    model, ids = draw(name)
    context, items = ids[:2, :split], ids[:, split:]
    kept = model.prepare_candidates(items)
    assert (kept.side is not None) == (name in ("FM", "FwFM", "FFM"))
    for given in (items, kept):
        assert_close(model.score_candidates(context, given), joined(model, context, items))
    assert model.score_candidates(context, items[:0]).shape == (2, 0)


@pytest.mark.parametrize("name", ["FM", "FwFM", "FFM"])
def test_bags_and_padding(name):
    model, ids = draw(name, bag_sizes=[2, 1, 3, 1, 1], pool="mean", padding_idx=1)
    assert_close(model.score_candidates(ids[:, :3], ids[:, 3:]), joined(model, ids[:, :3], ids[:, 3:]))
    with pytest.raises(ValueError, match="whole fields"):
        model.score_candidates(ids[:, :4], ids[:, 4:])


@pytest.mark.parametrize("options", [{}, dict(bag_sizes=[2, 1, 3, 1, 1], pool="mean", padding_idx=1)])
@pytest.mark.parametrize("name", ["FM", "FwFM", "FFM"])
def test_one_context_and_more_ids_than_rows(name, options):
    model, ids = draw(name, **options)
    context, items = ids[:1, :3], ids[:, 3:].repeat(4, 1)
    assert_close(model.score_candidates(context, items), joined(model, context, items))


def test_a_forward_of_ones_own_is_not_factored():
    class Squashed(models.FM):
        def forward(self, ids):
            return super().forward(ids).tanh()

    model, ids = Squashed(SIZES, 4, std=1), torch.randint(5, (4, 5))
    assert_close(model.score_candidates(ids[:, :2], ids[:, 2:]), joined(model, ids[:, :2], ids[:, 2:]))


@pytest.mark.parametrize("part", ["embedding.embedding", "linear"])
def test_a_hook_on_a_table_is_heard(part):
    model, ids = draw("FM")
    model.get_submodule(part).register_forward_hook(lambda module, given, rows: 2 * rows + 1)
    assert_close(model.score_candidates(ids[:, :2], ids[:, 2:]), joined(model, ids[:, :2], ids[:, 2:]))


def test_mistakes_are_named():
    model, ids = draw("FM")
    kept = model.prepare_candidates(ids[:, 2:])
    with pytest.raises(ValueError, match="5 columns between them, got 3 and 3"):
        model.score_candidates(ids[:, :3], kept)
    with pytest.raises(TypeError, match="context must be an integer tensor"):
        model.score_candidates(ids[:, :2].float(), kept)
    with pytest.raises(IndexError, match=r"in candidates, .* outside field 0"):
        model.prepare_candidates(ids[:, 2:] + 7)
    with torch.no_grad():
        model.embedding.weight.mul_(2)
    with pytest.raises(ValueError, match="prepared with other weights"):
        model.score_candidates(ids[:, :2], kept)


@pytest.mark.parametrize("optimizer", [optim.Adam, torch.optim.Adam, partial(torch.optim.Adam, fused=True)])
def test_candidates_are_stale_after_a_step_of_their_own_model(optimizer):
    (model, ids), (other, _) = draw("FM"), draw("FM")
    kept = model.prepare_candidates(ids[:, 2:])
    for each in (other, model):
        model.score_candidates(ids[:, :2], kept)
        each(ids).sum().backward()
        optimizer(each.parameters()).step()
    with pytest.raises(ValueError, match="prepared with other weights"):
        model.score_candidates(ids[:, :2], kept)
