"""A whole training step of a peer's own model, before and after `fastfm.fuse`.

Both sides use the same loss and `torch.optim.Adam(fused=True)` over dense gradients, and DeepCTR's
models pay for their default regulariser, as they do in `fit`.
"""

import copy

import pytest
import torch
import torch.nn.functional as F

import fastfm
from benchmarks.harness import rotating
from benchmarks.workloads import DEVICE, ON_GPU, WORKLOADS
from zoo.models import build

HIDDEN = (256, 128)
# On a GPU, and on a CPU.
TARGETS = {
    "torchfm-FM": (2, 1),
    "torchfm-DeepFM": (2, 1),
    "torchfm-FFM": (20, 2),
    "deepctr-DeepFM": (2, 1),
    "deepctr-CCPM": (5, 2),
    "fuxictr-FM": (2, 1),
    "fuxictr-DeepFM": (2, 1),
    "rechub-DeepFM": (2, 1),
    "torchrec-DLRM": (None, None),
}


def trainer(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    regulariser = getattr(model, "get_regularization_loss", None)

    def step(batch):
        arguments, labels = batch
        optimizer.zero_grad()
        output = model(*arguments).flatten()
        loss = loss_of(output, labels)
        (loss if regulariser is None else loss + regulariser()).backward()
        optimizer.step()
        return output.detach()

    return step


def agree(ours, theirs):
    # cuDNN convolves in TF32 by default.
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("label", TARGETS)
def test_fuse(compare, label):
    workload = WORKLOADS["criteo4k"]
    dim = workload.ffm_dim if label.endswith("FFM") else workload.dim
    options = dict(device=str(DEVICE)) if label.startswith("deepctr") else {}
    original, arguments = build(label, workload.vocabulary, dim, HIDDEN, **options)
    for module in original.to(DEVICE).modules():
        if isinstance(module, torch.nn.Embedding):  # the libraries start them too near zero to check anything
            torch.nn.init.normal_(module.weight, std=0.05)
    fused = copy.deepcopy(original)
    assert not fastfm.fuse(fused).left

    batches = [(arguments(ids, torch.float32), (ids[:, 0] % 2).float()) for ids in workload.batches(4)]
    loss_of = F.binary_cross_entropy_with_logits if label.endswith("DLRM") else F.binary_cross_entropy
    compare(
        {
            name: rotating(trainer(model, loss_of), batches)
            for name, model in dict(fastfm=fused, unfused=original).items()
        },
        work=f"fuse {label.replace('-', ' ')}",
        workload=workload.name,
        target=TARGETS[label][not ON_GPU],
        check=agree,
        graphs=False,  # the peers copy from the host, or wait for it, in every step
        memory=False,
    )
