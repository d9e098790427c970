"""The shapes of published click models, and variations that nothing was tuned to."""

from dataclasses import replace

import torch

from fastfm.selfcheck.ids import AVAZU
from fastfm.selfcheck.workload import CRITEO_FIELDS, DEVICE, Workload, sizes

ON_GPU = DEVICE.type == "cuda"

# BARS Avazu_x4 and Frappe_x1, and DLRM on unfiltered Criteo.
AVAZU_FIELDS = sizes("9 2556 10 11 434 6 70 173 62 33 400 6545 9 6 820509 2903322 7259 7 26 27 5461 4051 9 4")
FRAPPE_FIELDS = sizes("235 4 82 9 5 4 4084 956 11 9")
DLRM_FIELDS = sizes(
    "1460 583 10131227 2202608 305 24 12517 633 3 93145 5683 8351593 3194 27 14992 5461306 10 5652 2173 4 "
    "7046547 18 15 286181 105 142572"
)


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
        Workload("dlrm", DLRM_FIELDS, 128 if ON_GPU else 16, 16_384, sparse=True, first=True),
    )
}

CCPM_WIDE = replace(_criteo, name="bars", batch=10_000 if ON_GPU else 256)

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
