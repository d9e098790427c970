"""A whole training step of a library's own model, before and after `fastfm.fuse`.

"advised" gives the fused model sparse tables and `fastfm.optim.Adam`, and the unfused one the faster of
torch's dense and sparse Adam. "same" gives both `torch.optim.Adam(fused=True)` over dense gradients,
and there DeepCTR's models pay for their default regulariser, as they do in `fit`.
`-k every_model` is "same" for all of zoo/'s models, eager only; `-k library_layer` times a layer alone.
"""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastfm
from benchmarks.contenders import peer_forms, rotating
from benchmarks.tables import TARGETS, WHOLE
from benchmarks.verdict import OURS
from benchmarks.workloads import DEVICE, ON_GPU, TARGET, WORKLOADS
from fastfm.selfcheck.checker import assert_agree, exact_convolutions
from fastfm.selfcheck.peers import index_select_embedding
from zoo.models import LABELS, build

HIDDEN = (256, 128)
LR = 1e-12  # all contenders share the weights, and each must find them as the others did
TARGETED = ("torchfm-FM", "fuxictr-FM", "torchfm-FFM", "deepctr-CCPM")
# With sparse tables Inductor fails on the others, after which dynamo runs their dense forms eagerly too.
COMPILES_SPARSE = ("torchfm-FM", "deepctr-CCPM")
DEEP = ("torchfm-DeepFM", "deepctr-DeepFM", "fuxictr-DeepFM", "rechub-DeepFM", "torchrec-DLRM")

BATCH_1K = replace(TARGET, name="batch1k", batch=1024)
# FuxiCTR's HOFM would hold over 2 GB of triples.
SMALLER = {"fuxictr-HOFM": replace(TARGET, name="batch256", batch=256)}


class IndexSelectEmbedding(nn.Embedding):
    def forward(self, ids):
        return index_select_embedding(ids, self.weight)


def tables(model):
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def variant(model, **attributes):
    """A copy over the same parameters, whose tables have these attributes."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for table in tables(twin):
        for name, value in attributes.items():
            setattr(table, name, value)
    return twin


def torch_adam(model):
    sparse = {table.weight for table in tables(model) if table.sparse}
    dense = torch.optim.Adam([each for each in model.parameters() if each not in sparse], LR, fused=True)
    return [dense, torch.optim.SparseAdam(list(sparse), LR)] if sparse else [dense]


def loss_for(label, model):
    """Log loss, plus the regulariser that DeepCTR has by default."""
    gives_logits = label.startswith(("torchrec", "recbole"))
    criterion = F.binary_cross_entropy_with_logits if gives_logits else F.binary_cross_entropy
    regulariser = getattr(model, "get_regularization_loss", None)

    def loss_of(output, labels):
        return criterion(output, labels) + regulariser() if regulariser else criterion(output, labels)

    return loss_of


def trainer(model, optimizers, loss_of):
    def step(batch):
        arguments, labels = batch
        output = model(*arguments).flatten()
        loss_of(output, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return (output.detach(),)

    return step


def library_model(label, workload, regularised):
    options = dict(device=str(DEVICE)) if label.startswith("deepctr") else {}
    if options and not regularised:  # it would make every table's gradient dense
        options |= dict(l2_reg_linear=0, l2_reg_embedding=0)
    dim = workload.ffm_dim if label.endswith(("FFM", "FNFM", "ONN")) else workload.dim
    model, arguments = build(label, workload.vocabulary, dim, HIDDEN, **options)
    for table in tables(model.to(DEVICE)):  # the libraries start them too near zero to check anything
        nn.init.normal_(table.weight, std=0.05)
    return model, [(arguments(ids, torch.float32), (ids[:, 0] % 2).float()) for ids in workload.batches(4)]


@pytest.mark.parametrize(
    ("label", "optimizer"),
    [
        *(pytest.param(label, "advised", marks=pytest.mark.target) for label in TARGETED),
        *((label, "same") for label in (*TARGETED, DEEP[0])),
        *(pytest.param(label, "same", marks=pytest.mark.slow) for label in DEEP[1:]),
    ],
)
def test_fuse(compare, label, optimizer):
    workload, advised = WORKLOADS["criteo4k"], optimizer == "advised"
    original, batches = library_model(label, workload, regularised=not advised)
    loss_of = loss_for(label, original)
    fused, dense_adam = variant(original, sparse=advised), torch_adam(original)
    assert not fastfm.fuse(fused).left
    steps = {OURS: (fused, [fastfm.optim.Adam(fused.parameters(), LR)] if advised else dense_adam)}
    index_select = variant(original, __class__=IndexSelectEmbedding) if tables(original) else None
    steps |= {name: (form, dense_adam) for name, form in peer_forms(original, index_select, False).items()}
    if advised:
        sparse = variant(original, sparse=True)
        sparse_adam = torch_adam(sparse)
        forms = peer_forms(sparse, fullgraph=False) if label in COMPILES_SPARSE else {"eager": sparse}
        steps |= {f"{name} sparse": (form, sparse_adam) for name, form in forms.items()}
    facts = dict(section=TARGETS, target=5 if ON_GPU else 4) if advised else dict(section=WHOLE)
    compare(
        {name: rotating(trainer(*each, loss_of), batches) for name, each in steps.items()},
        work=f"fuse {label.replace('-', ' ')}",
        workload=workload.name,
        mode=f"step, {optimizer} optimizer",
        check=assert_agree,
        checking=exact_convolutions if ON_GPU else None,
        graphs=False,  # the peers copy from the host, or wait for it, in every step
        **facts,
    )


@pytest.mark.parametrize("label", LABELS)
def test_every_model(compare, label):
    workload = SMALLER.get(label, BATCH_1K)
    original, batches = library_model(label, workload, regularised=True)
    fused, adam, loss_of = variant(original), torch_adam(original), loss_for(label, original)
    assert fastfm.fuse(fused).fused
    compare(
        {
            name: rotating(trainer(model, adam, loss_of), batches)
            for name, model in {OURS: fused, "eager": original}.items()
        },
        section=WHOLE,
        work=f"fuse {label.replace('-', ' ')}",
        workload=workload.name,
        mode="step, against eager only",
        check=assert_agree,
        checking=exact_convolutions if ON_GPU else None,
        graphs=False,
        memory=False,
    )


class NoFirstOrder(nn.Module):
    def forward(self, x):
        return 0


def library_layer(label, workload):
    """A module with the interaction's weights alone, and a function of it and `[B, F, D]` embeddings."""
    model, _ = build(label, [2] * workload.fields, workload.dim, HIDDEN)
    if label == "torchfm-OPNN":
        return model.pn.to(DEVICE), lambda layer, x: layer(x)
    model = model.model.to(DEVICE)
    model.lr_layer = NoFirstOrder()
    if label == "fuxictr-HOFM":
        del model.embedding_layers
        return model, lambda layer, x: layer.high_order_interaction(x, 3)
    # FmFM's interaction is part of its forward, so the rest of that is made to do nothing.
    model.embedding_layer, model.output_activation, model.get_inputs = (
        nn.Identity(),
        nn.Identity(),
        lambda x: x,
    )
    return model, lambda layer, x: layer(x)["y_pred"]


@pytest.mark.target
@pytest.mark.parametrize("label", ["fuxictr-FmFM", "torchfm-OPNN", "fuxictr-HOFM"])
def test_library_layer(compare, label):
    workload = SMALLER.get(label, BATCH_1K)
    original, call = library_layer(label, workload)
    fused, weights = variant(original), [each for each in original.parameters() if each.requires_grad]
    assert not fastfm.fuse(fused).left
    shape = workload.batch, workload.fields, workload.dim
    inputs = [torch.randn(shape, device=DEVICE).requires_grad_() for _ in range(4)]

    def passes(forward):
        def both_passes(x):
            output = forward(x)
            return output.detach(), *torch.autograd.grad(output, [x, *weights], torch.ones_like(output))

        return rotating(both_passes, inputs)

    forwards = {OURS: lambda x: call(fused, x), **peer_forms(lambda x: call(original, x))}
    compare(
        {name: passes(forward) for name, forward in forwards.items()},
        section=TARGETS,
        target=20,
        work=f"fuse {label.replace('-', ' ')} layer",
        workload=workload.name,
        mode="forward + backward",
        check=assert_agree,
        graphs=False,  # the peers copy their lists of pairs from the host
    )
