"""A factorization machine's whole training step, against torch's dense (fused) and sparse optimizers.

All contenders train the same tables with the same moments, as a second copy of DLRM's would not fit.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fastfm
from benchmarks.harness import rotating
from benchmarks.verdict import OURS
from benchmarks.workloads import DEVICE, ON_GPU, WORKLOADS
from fastfm import optim
from fastfm.selfcheck import peers

LR = 1e-4
MOMENTS = {"SGD": (), "Adagrad": ("sum",), "Adam": ("exp_avg", "exp_avg_sq")}


def loss_of(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def peer_loss(x, first_order, bias, labels):
    return loss_of(peers.fm(x) + first_order.sum((1, 2)) + bias, labels)


class Training:
    def __init__(self, workload, rule):
        self.workload, self.rule, self.offsets = workload, rule, workload.offsets()
        self.tables = [workload.normal(workload.rows, width, std=0.01) for width in (workload.dim, 1)]
        self.bias = workload.normal(1)
        self.params = [*self.tables, self.bias]
        self.moments = {p: {name: torch.zeros_like(p) for name in MOMENTS[rule]} for p in self.params}
        self.labels = (torch.rand(workload.batch, device=DEVICE) < 0.25).float()
        self.batches = workload.batches(4)
        # The rows that the first batch touches, and their starting values.
        touched = (self.batches[0] + self.offsets).unique()
        self.rows = [touched, touched, touched.new_zeros(1)]
        self.starts = [param.detach()[rows] for param, rows in zip(self.params, self.rows, strict=True)]

    def ours(self):
        table, linear = self.tables

        def loss(ids):
            x = fastfm.lookup(ids, table, field_sizes=self.workload.field_sizes, sparse=True)
            return loss_of(fastfm.fm(x, linear) + self.bias, self.labels)

        return self._contender(loss, [self._sharing(getattr(optim, self.rule)(self.params, LR), DEVICE)])

    def dense(self, embed=F.embedding, compiled=False):
        def loss(ids):
            rows = ids + self.offsets
            return peer_loss(*[embed(rows, table) for table in self.tables], self.bias, self.labels)

        return self._contender(torch.compile(loss) if compiled else loss, [self._fused(self.params)])

    def sparse(self, compiled=False):
        interact = torch.compile(peer_loss) if compiled else peer_loss  # Inductor takes no sparse gradients

        def loss(ids):
            if self.rule != "SGD" and ON_GPU and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("coalescing a sparse gradient waits for the device")
            rows = ids + self.offsets
            return interact(
                *[F.embedding(rows, table, sparse=True) for table in self.tables], self.bias, self.labels
            )

        rule = torch.optim.SparseAdam if self.rule == "Adam" else getattr(torch.optim, self.rule)
        return self._contender(loss, [self._sharing(rule(self.tables, LR), "cpu"), self._fused([self.bias])])

    def _fused(self, params):
        options = dict(fused=True, capturable=ON_GPU) if self.rule == "Adam" else dict(fused=True)
        optimizer = getattr(torch.optim, self.rule)(params, LR, **options)
        optimizer._need_device_dtype_check_for_fused = False  # torch 2.11 overlooks its GPU Adagrad kernel
        return self._sharing(optimizer, DEVICE)

    def _sharing(self, optimizer, step_device):
        for param in optimizer.param_groups[0]["params"]:
            step = 0 if type(optimizer) is torch.optim.SparseAdam else torch.zeros((), device=step_device)
            optimizer.state[param] = dict(self.moments[param], step=step)
        return optimizer

    def _contender(self, loss, optimizers):
        """Its first call starts from untrained rows and returns how far they moved, for the check."""
        checked = False

        def step(ids):
            loss(ids).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        def checked_step(ids):
            nonlocal checked
            if checked:
                return step(ids)
            checked, places = True, list(zip(self.params, self.rows, self.starts, strict=True))
            for param, rows, start in places:
                param.grad, param.detach()[rows] = None, start
                for moment in self.moments[param].values():
                    moment[rows] = 0
            step(ids)
            return [param.detach()[rows] - start for param, rows, start in places]

        return rotating(checked_step, self.batches)


def same_updates(ours, theirs):
    # A first Adam or Adagrad step is the gradient's sign, which rounding flips where that is near 0.
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < 0.01 * other.norm()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *(("criteo4k", rule) for rule in MOMENTS),
        ("criteo64k", "Adam"),
        *(pytest.param("dlrm", rule, marks=pytest.mark.xdist_group("dlrm")) for rule in ("Adagrad", "Adam")),
    ],
)
def test_step(compare, name, rule):
    if name == "criteo64k" and not ON_GPU:
        pytest.skip("a GPU's batch")
    training = Training(WORKLOADS[name], rule)
    contenders = {OURS: training.ours(), "sparse": training.sparse()}
    if (name, rule) != ("dlrm", "Adam"):  # whose dense gradient does not fit beside two moments
        contenders["dense"] = training.dense(peers.index_select_embedding)
    if name != "dlrm":
        contenders["dense embedding"] = training.dense()
    if ON_GPU:
        contenders["sparse compiled"] = training.sparse(compiled=True)
        if name != "dlrm":
            contenders["dense compiled"] = training.dense(compiled=True)
    compare(contenders, work=f"FM step, {rule}", workload=name, check=same_updates, target=5 if ON_GPU else 2)


@pytest.mark.xdist_group("dlrm")
@pytest.mark.parametrize("millions", [1, 8, 33])
def test_step_by_table_size(compare, millions):
    """Criteo's batches hashed into ever larger tables, so that the touched rows stay about as many."""
    workload = replace(WORKLOADS["criteo4k"], buckets=millions * 10**6)
    training = Training(workload, "Adam")
    contenders = {
        OURS: training.ours(),
        "sparse": training.sparse(),
        "dense": training.dense(peers.index_select_embedding),
    }
    results = compare(
        contenders, work="FM step by table size", workload=f"{millions}M rows", check=same_updates
    )
    if "peak" in results.get(OURS, {}):
        assert results[OURS]["peak"] < 6 * workload.batch * workload.fields * workload.dim * 4
