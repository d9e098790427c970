"""A whole training step of a library's own model, before and after `fastfm.fuse`.

"advised" gives the fused model sparse tables and `fastfm.optim.Adam`, and the unfused one the faster of
torch's dense and sparse Adam. "same" gives both `torch.optim.Adam(fused=True)` over dense gradients,
and there DeepCTR's models pay for their default regulariser, as they do in `fit`.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastfm
from benchmarks.contenders import peer_forms, rotating
from benchmarks.tables import TARGETS, WHOLE
from benchmarks.verdict import OURS
from benchmarks.workloads import DEVICE, ON_GPU, WORKLOADS
from fastfm.selfcheck.checker import assert_agree, exact_convolutions
from fastfm.selfcheck.peers import index_select_embedding
from zoo.models import build

HIDDEN = (256, 128)
LR = 1e-12  # all contenders share the weights, and each must find them as the others did
TARGETED = ("torchfm-FM", "fuxictr-FM", "torchfm-FFM", "deepctr-CCPM")
# With sparse tables Inductor fails on the others, after which dynamo runs their dense forms eagerly too.
COMPILES_SPARSE = ("torchfm-FM", "deepctr-CCPM")
DEEP = ("torchfm-DeepFM", "deepctr-DeepFM", "fuxictr-DeepFM", "rechub-DeepFM", "torchrec-DLRM")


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
    dim = workload.ffm_dim if label.endswith("FFM") else workload.dim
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
    criterion = F.binary_cross_entropy_with_logits if label.endswith("DLRM") else F.binary_cross_entropy
    regulariser = getattr(original, "get_regularization_loss", None)

    def loss_of(output, labels):
        return criterion(output, labels) + regulariser() if regulariser else criterion(output, labels)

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
