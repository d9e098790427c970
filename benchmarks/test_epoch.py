"""An epoch of `CTRClassifier` beside one of xLearn, whose `xlearn_train` must be on the PATH.

Both read the same rows, with the same width and threads. An epoch is a third of the difference between runs
of four and of one, which leaves out reading and encoding. Encoding is then timed against two epochs.
"""

import os
import shutil
import statistics
import subprocess
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.clicks import click_log
from benchmarks.tables import TARGETS
from benchmarks.verdict import OURS
from benchmarks.workloads import ON_GPU
from fastfm.selfcheck.trial import time_call
from fastfm.train import CTRClassifier

ROWS, ROUNDS = 262_144, 7
XLEARN_MODELS = {"fm": "1", "ffm": "2"}


def write_for_xlearn(path, ids, labels, field_aware):
    fields = (f"{f}:" * field_aware for f in range(ids.shape[1]))
    np.savetxt(
        path, np.column_stack([labels.astype(int), ids]), " ".join(["%d", *(f"{f}%d:1" for f in fields)])
    )


@pytest.mark.target
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
@pytest.mark.parametrize(
    ("model", "dim", "rows"), [("fm", 16, ROWS), ("ffm", 4, ROWS), ("ffm", 4, ROWS // 4)]
)
def test_epoch(compare, tmp_path, model, dim, rows):
    if not compare.timing:
        pytest.skip("fills no cache that lasts")
    frame, _, labels = click_log(rows)

    def ours(epochs):
        estimator = CTRClassifier(model, dim=dim, epochs=epochs, patience=None, random_state=0, verbose=False)
        return estimator.fit(frame, labels)

    def xlearn(epochs):
        options = [
            "-s",
            XLEARN_MODELS[model],
            "-k",
            str(dim),
            "-e",
            str(epochs),
            "-nthread",
            str(torch.get_num_threads()),
        ]
        command = ["xlearn_train", "rows.txt", *options, "-m", "none", "-l", "log", "--dis-es", "--quiet"]
        subprocess.run(
            command, cwd=tmp_path, env={"USER": "fastfm"} | os.environ, check=True, capture_output=True
        )

    fitted, trainers = ours(1), {OURS: ours}
    if shutil.which("xlearn_train"):
        write_for_xlearn(tmp_path / "rows.txt", fitted.encode(frame)[0].cpu().numpy(), labels, model == "ffm")
        xlearn(1)  # it keeps a binary copy of the rows
        trainers["xLearn"] = xlearn
    epochs = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, train in trainers.items():
            epochs[name].append((time_call(partial(train, 4)) - time_call(partial(train, 1))) / 3)
    figures = {name: {"call": statistics.median(times)} for name, times in epochs.items()}
    labels_of_row = dict(section=TARGETS, workload=f"raw criteo, {rows:,} rows")
    compare.record(figures, work=f"epoch {model}", mode="step", target=10 if ON_GPU else 2, **labels_of_row)
    if model == "fm":
        encoding = statistics.median(time_call(partial(fitted.encode, frame)) for _ in range(ROUNDS))
        limit = 2 * figures[OURS]["call"]
        compare.record(
            {OURS: {"call": encoding}}, work="encode", mode="forward", time_limit=limit, **labels_of_row
        )
