"""The shapes of published click models, and generated inputs for them."""

from dataclasses import dataclass, replace

import torch

from fastfm.selfcheck.ids import AVAZU, CRITEO, Skew, field_offsets, random_ids

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def _sizes(text):
    return tuple(map(int, text.split()))


# BARS Criteo_x4, Avazu_x4 and Frappe_x1, and DLRM on unfiltered Criteo.
CRITEO_FIELDS = _sizes(
    "1446 39530 5131 156656 3176 28 11043 148913 12 4560 2003 554 5 154564 18 17 53031 82 40955 157339 "
    "117822 306 18 11882 630 5 44 6 27 37 72 99 122 41 220 112 80 69 92"
)
AVAZU_FIELDS = _sizes(
    "9 2556 10 11 434 6 70 173 62 33 400 6545 9 6 820509 2903322 7259 7 26 27 5461 4051 9 4"
)
FRAPPE_FIELDS = _sizes("235 4 82 9 5 4 4084 956 11 9")
DLRM_FIELDS = _sizes(
    "1460 583 10131227 2202608 305 24 12517 633 3 93145 5683 8351593 3194 27 14992 5461306 10 5652 2173 4 "
    "7046547 18 15 286181 105 142572"
)


@dataclass(frozen=True)
class Workload:
    name: str
    vocabulary: tuple[int, ...]  # the ids in each field, before any hashing
    dim: int
    batch: int
    ffm_dim: int = 4
    buckets: int | None = None  # all fields are hashed into one table of this many rows
    sparse: bool = False  # table gradients
    kind: str = "skewed"  # or "uniform" or "equal"
    skew: Skew = CRITEO
    dtype: torch.dtype = torch.float32
    id_dtype: torch.dtype = torch.int64

    @property
    def fields(self):
        return len(self.vocabulary)

    @property
    def field_sizes(self):
        """`fastfm.lookup`'s argument: None where the fields share a hashed table."""
        return None if self.buckets else self.vocabulary

    @property
    def rows(self):
        return self.buckets or sum(self.vocabulary)

    def offsets(self):
        """`[F]`: add to `ids()` for table rows."""
        return field_offsets(self.field_sizes or (0,) * self.fields, DEVICE).to(self.id_dtype)

    def ids(self, seed=0):
        """One batch, `[B, F]`, made on the device."""
        ids = random_ids(self.vocabulary, self.batch, self.kind, skew=self.skew, device=DEVICE, seed=seed)
        if self.buckets:
            ids = (ids + field_offsets(self.vocabulary, DEVICE)) * 7919 % self.buckets
        return ids.to(self.id_dtype)

    def batches(self, count=8):
        return [self.ids(seed) for seed in range(count)]

    def normal(self, *shape, std=0.1):
        """A leaf that requires a gradient, filled in place on the device."""
        return torch.empty(shape, dtype=self.dtype, device=DEVICE).normal_(std=std).requires_grad_()


_criteo = Workload("criteo4k", CRITEO_FIELDS, 16, 4096)

# No name is part of another, so that `-k NAME` selects one.
WORKLOADS = {
    workload.name: workload
    for workload in (
        replace(_criteo, name="small", batch=64, buckets=100_000),
        _criteo,
        replace(_criteo, name="criteo64k", batch=65_536),
        Workload("avazu", AVAZU_FIELDS, 40, 10_000, ffm_dim=8, skew=AVAZU),
        Workload("frappe", FRAPPE_FIELDS, 10, 4096, ffm_dim=10),
        Workload("dlrm", DLRM_FIELDS, 128 if ON_GPU else 16, 16_384, sparse=True),
    )
}

# criteo4k with one thing changed.
EXTREME_IDS = {kind: replace(_criteo, name=kind, kind=kind) for kind in ("uniform", "equal")}
UNTUNED = {
    name: replace(_criteo, name=name, **change)
    for name, change in {
        "odd_dim": dict(dim=13, ffm_dim=3),
        "3_fields": dict(vocabulary=CRITEO_FIELDS[:3]),
        "300_fields": dict(vocabulary=(CRITEO_FIELDS[-13:] * 24)[:300], batch=256),
        "one_sample": dict(batch=1),
        "int32": dict(id_dtype=torch.int32),
        "bfloat16": dict(dtype=torch.bfloat16),
        "tenfold": dict(batch=40_960),
    }.items()
}
