"""`fuse(model, sparse=True)` and `fastfm.optim`, in each library's own training loop.

Plain SGD takes the same steps on sparse gradients as on dense ones, so the unfused model is the yardstick.
"""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastfm
from tests.integrations.twins import small
from zoo.libraries import require
from zoo.models import Settings

pytestmark = pytest.mark.filterwarnings("error:fuse")


def assert_trains_alike(original, train):
    """`train(model, optimizer_class)` runs the library's loop."""
    fused, start = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    assert fastfm.fuse(fused, sparse=True).fused[0].detail.startswith("sparse gradients for")
    train(fused, fastfm.optim.SGD)
    train(original, torch.optim.SGD)
    tables = [each for each in fused.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))]
    assert all(table.weight.grad.is_sparse for table in tables)
    torch.testing.assert_close(fused.state_dict(), original.state_dict())
    assert not all(torch.equal(start[name], value) for name, value in fused.state_dict().items())


def labels(count=16):
    return (torch.arange(count) % 2).float()


@pytest.mark.parametrize("label", ["torchfm-DeepFM", "torchfm-FFM", "torchrec-DLRM"])
def test_a_plain_loop(label):
    original, draw = small(label)
    batches = [draw() for _ in range(30)]

    def train(model, optimizer_class):
        optimizer = optimizer_class(model.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            (model(*batch).flatten() - labels()).square().mean().backward()
            optimizer.step()

    assert_trains_alike(original, train)


def test_deepctr_fit():
    original, draw = small("deepctr-DeepFM", l2_reg_embedding=0, l2_reg_linear=0)
    (X,) = draw(64)
    named = {name: X[:, start:end].numpy() for name, (start, end) in original.feature_index.items()}

    def train(model, optimizer_class):
        model.compile(optimizer_class(model.parameters(), lr=0.1), "binary_crossentropy")
        model.fit(named, np.arange(64) % 2, batch_size=16, epochs=2, verbose=0, shuffle=False)

    assert_trains_alike(original, train)


def test_fuxictr_train_step_which_clips():
    wrapper, draw = small("fuxictr-FmFM")
    batches = [dict(draw()[0], click=labels()) for _ in range(30)]

    def train(model, optimizer_class):
        model.compile("SGD", "binary_crossentropy", 0.1)
        model.optimizer = optimizer_class(model.parameters(), lr=0.1)
        model.feature_map.labels, model._max_gradient_norm = ["click"], 0.05
        for batch in batches:
            model.train_step(batch)

    assert_trains_alike(wrapper.model, train)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_recbole_trainer():
    original, draw = small("recbole-DeepFM")
    interaction = require("recbole.data.interaction").Interaction
    batches = [interaction(dict(draw()[0], label=labels())) for _ in range(30)]

    def train(model, optimizer_class):
        # Its constructor makes folders and log files, and an epoch needs none of them.
        trainer = object.__new__(require("recbole.trainer").Trainer)
        vars(trainer).update(model=model, config=Settings(single_spec=True), device=torch.device("cpu"))
        vars(trainer).update(enable_amp=False, enable_scaler=False, clip_grad_norm=None, gpu_available=False)
        trainer.optimizer = optimizer_class(model.parameters(), lr=0.1)
        trainer._train_epoch(batches, 0)

    assert_trains_alike(original, train)


def test_rechub_trainer():
    original, draw = small("rechub-DeepFM")
    batches = [(*draw(), labels()) for _ in range(30)]

    def train(model, optimizer_class):
        trainer = require("torch_rechub.trainers").CTRTrainer(model, optimizer_class, dict(lr=0.1))
        trainer.train_one_epoch(batches)

    assert_trains_alike(original, train)


@pytest.mark.parametrize(
    ("label", "options", "advice", "dense"),
    [
        ("deepctr-DeepFM", {}, "l2_reg_embedding=0", ""),
        ("deepctr-DeepFM", dict(l2_reg_embedding=0), "l2_reg_linear=0", "linear_model"),
        ("fuxictr-FmFM", dict(embedding_regularizer=0.1), "without embedding_regularizer", ""),
        ("recbole-xDeepFM", {}, "first-order tables", "first_order_linear"),
    ],
)
def test_regularised_tables_stay_dense_with_a_warning(label, options, advice, dense):
    model, _ = small(label, mixed=False, **options)
    with pytest.warns(UserWarning, match=advice):
        assert advice in fastfm.fuse(model, sparse=True).left[0].detail
    for name, table in model.named_modules():
        assert not isinstance(table, nn.Embedding) or table.sparse != name.startswith(dense), name


def test_tables_that_torch_cannot_make_sparse():
    tables = nn.ModuleList([nn.Embedding(3, 2, scale_grad_by_freq=True), nn.EmbeddingBag(3, 2, mode="max")])
    with pytest.warns(UserWarning, match="dense gradients for 2 tables"):
        assert not fastfm.fuse(tables, sparse=True).fused
    assert not any(table.sparse for table in tables)
