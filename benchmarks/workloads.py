"""The shapes of published click models, and variations that nothing was tuned to."""

from dataclasses import dataclass, replace

import torch

from fastfm.selfcheck import workload
from fastfm.selfcheck.ids import CRITEO, Skew, random_ids
from fastfm.selfcheck.workload import CRITEO_FIELDS, DEVICE, sizes

ON_GPU = DEVICE.type == "cuda"

# BARS Avazu_x4 and Frappe_x1, and DLRM on unfiltered Criteo.
AVAZU_FIELDS = sizes("9 2556 10 11 434 6 70 173 62 33 400 6545 9 6 820509 2903322 7259 7 26 27 5461 4051 9 4")
FRAPPE_FIELDS = sizes("235 4 82 9 5 4 4084 956 11 9")
DLRM_FIELDS = sizes(
    "1460 583 10131227 2202608 305 24 12517 633 3 93145 5683 8351593 3194 27 14992 5461306 10 5652 2173 4 "
    "7046547 18 15 286181 105 142572"
)
AVAZU_SKEW = Skew(1.069, 0.911, 0.944)  # fitted as Criteo's is


@dataclass(frozen=True)
class Workload(workload.Workload):
    """With a choice of ids."""

    kind: str = "skewed"  # or "uniform" or "equal"
    skew: Skew = CRITEO
    id_dtype: torch.dtype = torch.int64

    def offsets(self):
        return super().offsets().to(self.id_dtype)

    def ids(self, seed=0):
        if self.kind == "equal":
            return torch.zeros(self.batch, self.fields, dtype=self.id_dtype, device=self.device)
        ids = random_ids(
            self.vocabulary, self.batch, self.kind, skew=self.skew, device=self.device, seed=seed
        )
        return ids.to(self.id_dtype)

    def batches(self, count=8):
        return [self.ids(seed) for seed in range(count)]


def cut_down(fields, total):
    """The same fields with `total` rows in all: the small ones whole, the rest about equal."""
    cut = list(fields)
    for done, field in enumerate(sorted(range(len(cut)), key=cut.__getitem__)):
        cut[field] = min(cut[field], total // (len(cut) - done))
        total -= cut[field]
    return tuple(cut)


_criteo = Workload("criteo4k", CRITEO_FIELDS, 16, 4096)
# Zeroing the dense gradient of a larger table can swamp an op.
TARGET = replace(_criteo, name="rows100k", vocabulary=cut_down(CRITEO_FIELDS, 100_000))
# Zeroing this table hides neither a call's fixed cost nor its growth.
TINY_TABLE = replace(_criteo, name="rows1k", vocabulary=cut_down(CRITEO_FIELDS, 1000))

UNTUNED = {
    "odd_dim": dict(dim=13, ffm_dim=3),
    "3_fields": dict(vocabulary=TARGET.vocabulary[:3]),
    "300_fields": dict(vocabulary=(CRITEO_FIELDS[-13:] * 24)[:300], batch=256),
    "int32": dict(id_dtype=torch.int32),
    "bfloat16": dict(dtype=torch.bfloat16),
    "tenfold": dict(batch=40_960),
}

# No name is part of another, so that `-k NAME` selects one.
WORKLOADS = {
    each.name: each
    for each in (
        TARGET,
        _criteo,
        replace(_criteo, name="sparse", sparse=True),
        replace(_criteo, name="criteo64k", batch=65_536),
        Workload("avazu", AVAZU_FIELDS, 40, 10_000, ffm_dim=8, skew=AVAZU_SKEW),
        Workload("frappe", FRAPPE_FIELDS, 10, 4096, ffm_dim=10),
        Workload("dlrm", DLRM_FIELDS, 128 if ON_GPU else 16, 16_384, sparse=True, first=True),
        replace(TARGET, name="small", batch=64),
        *(replace(TARGET, name=kind, kind=kind) for kind in ("uniform", "equal")),
        *(replace(TARGET, name=name, **change) for name, change in UNTUNED.items()),
    )
}


# The costliest ops have batches of their own, on a CPU and on a GPU. Wide CCPM's on a GPU is that of BARS.
BATCHES = {"ccpm_wide": (256, 10_000), "cin": (256, 4096), "afm": (1024, 4096)}


def sized_for(op, workload):
    return replace(workload, batch=BATCHES[op][ON_GPU]) if op in BATCHES else workload
