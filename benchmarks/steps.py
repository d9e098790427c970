"""A factorization machine's training step, through fastfm and through torch's optimizers.

All contenders train the same tables with the same moments, as a second copy of DLRM's would not fit.
"""

from functools import partial

import torch
import torch.nn.functional as F

import fastfm
from benchmarks.contenders import peer_forms, rotating
from benchmarks.workloads import DEVICE, ON_GPU
from fastfm import optim
from fastfm.selfcheck import peers

LR = 1e-4
MOMENTS = {"SGD": (), "Adagrad": ("sum",), "Adam": ("exp_avg", "exp_avg_sq")}
# From zero moments a step is only the gradient's sign, which hides its size and flips with rounding.
STARTS = {"sum": 1.0, "exp_avg": 0.0, "exp_avg_sq": 1e-3}


def loss_of(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def peer_loss(x, first_order, bias, labels):
    return loss_of(peers.fm(x) + first_order.sum((1, 2)) + bias, labels)


class Training:
    def __init__(self, workload, rule, batches=None):
        self.workload, self.rule, self.offsets = workload, rule, workload.offsets()
        self.tables = [workload.normal(workload.rows, width, std=0.01) for width in (workload.dim, 1)]
        self.bias = workload.normal(1, std=0.01)
        self.params = [*self.tables, self.bias]
        self.moments = {p: {name: torch.zeros_like(p) for name in MOMENTS[rule]} for p in self.params}
        self.labels = (torch.rand(workload.batch, device=DEVICE) < 0.25).float()
        self.batches = batches or workload.batches(4)
        # The rows that the first batch touches, and their starting values.
        touched = (self.batches[0] + self.offsets).unique()
        self.rows = [touched, touched, touched.new_zeros(1)]
        self.starts = [param.detach()[rows] for param, rows in zip(self.params, self.rows, strict=True)]

    def ours(self):
        table, linear = self.tables

        def loss(ids):
            x = fastfm.lookup(ids, table, field_sizes=self.workload.vocabulary, sparse=True)
            return loss_of(fastfm.fm(x, linear) + self.bias, self.labels)

        return self._contender(loss, [self._sharing(getattr(optim, self.rule)(self.params, LR), DEVICE)])

    def dense_peers(self):
        def loss(ids, embed=F.embedding):
            rows = ids + self.offsets
            return peer_loss(*[embed(rows, table) for table in self.tables], self.bias, self.labels)

        forms = peer_forms(loss, partial(loss, embed=peers.index_select_embedding))
        return {name: self._contender(form, [self._fused(self.params)]) for name, form in forms.items()}

    def sparse_peers(self):
        """Inductor gives no sparse gradient, so only what follows the gather is compiled."""
        return {f"{name} sparse": self._sparse(form) for name, form in peer_forms(peer_loss).items()}

    def _sparse(self, interact):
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
                for name, moment in self.moments[param].items():
                    moment[rows] = STARTS[name]
            step(ids)
            return [param.detach()[rows] - start for param, rows, start in places]

        return rotating(checked_step, self.batches)
