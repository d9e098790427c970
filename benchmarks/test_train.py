"""From a raw DataFrame: hashing against pandas, `fit` and `predict` against DeepCTR-Torch."""

import functools
import importlib.util

import numpy as np
import pandas as pd
import pytest

from benchmarks.clicks import click_log
from benchmarks.tables import TARGETS, WHOLE
from benchmarks.workloads import DEVICE, ON_GPU
from fastfm.train import CTRClassifier, hash_features
from zoo.libraries import require

BUCKETS = 1 << 20
EPOCHS = 4  # the shortest fit under default early stopping


def hash_with_pandas(frame, buckets):
    return np.stack([pd.util.hash_array(frame[name].values) % np.uint64(buckets) for name in frame]).T


def group_alike(ours, theirs):
    """The hashes differ, but each must give equal cells one bucket, and nearly all others their own."""
    for columns in zip(ours.T, theirs.T.astype(np.int64), strict=True):
        pairs = len(np.unique(columns[0] * BUCKETS + columns[1]))
        assert all(len(np.unique(column)) > 0.97 * pairs for column in columns)


@pytest.mark.parametrize("cells", ["integers", "text", "categories"])
def test_hash_features(compare, cells):
    frame, ids, _ = click_log(131_072)
    frame = pd.DataFrame(ids[:, :4], columns=frame.columns[:4]) if cells == "integers" else frame.iloc[:, :4]
    frame = frame.astype("category") if cells == "categories" else frame
    compare(
        {
            "fastfm": lambda: hash_features(frame, BUCKETS),
            "hash_array": lambda: hash_with_pandas(frame, BUCKETS),
        },
        section=WHOLE,
        work="hash_features",
        workload=f"{cells}, {len(frame):,} x 4",
        mode="forward",
        check=group_alike,
        graphs=False,
        memory=False,
    )


def deepctr(model, frame, ids):
    """Its model, with l2 off, and its input. Building the one and encoding the other are not timed."""
    inputs, models = require("deepctr_torch.inputs"), require("deepctr_torch.models")
    encoded = {name: pd.factorize(ids[:, field])[0] for field, name in enumerate(frame)}
    features = [inputs.SparseFeat(name, int(codes.max()) + 1, 16) for name, codes in encoded.items()]
    hidden = (256, 128) if model == "deepfm" else ()
    peer = models.DeepFM(
        features, features, dnn_hidden_units=hidden, l2_reg_linear=0, l2_reg_embedding=0, device=str(DEVICE)
    )
    peer.compile("adam", "binary_crossentropy")
    return peer, encoded


@pytest.mark.parametrize(
    ("model", "batch"), [("fm", 512), ("fm", 4096), pytest.param("deepfm", 4096, marks=pytest.mark.slow)]
)
def test_fit(compare, model, batch):
    """Ours starts from the raw frame, so its time includes encoding and building the model."""
    frame, ids, labels = click_log(16_384 if batch == 512 else 65_536 if ON_GPU else 32_768)
    ours = CTRClassifier(model, batch_size=batch, epochs=EPOCHS, patience=None, random_state=0, verbose=False)
    contenders = {"fastfm": lambda: ours.fit(frame, labels).history_[-1]["loss"]}
    if compare.wants("deepctr") and importlib.util.find_spec("deepctr_torch"):
        peer, encoded = deepctr(model, frame, ids)
        contenders["deepctr"] = lambda: peer.fit(encoded, labels, batch, EPOCHS, verbose=0).history["loss"][
            -1
        ]

    def both_learn(*losses):  # they start from different weights, so the losses need not match
        assert max(losses) < np.log(2), losses

    compare(
        contenders,
        section=WHOLE,
        work=f"fit {model}",
        workload=f"raw criteo, batch {batch}",
        mode=f"{EPOCHS} epochs of {len(frame):,} rows",
        check=both_learn,
        graphs=False,
        memory=False,
    )


@functools.cache
def fitted():
    frame, _, labels = click_log(32_768)
    return CTRClassifier(epochs=1, patience=None, random_state=0, verbose=False).fit(frame, labels)


@pytest.mark.target
@pytest.mark.skipif(ON_GPU, reason="the limit is for a CPU")
def test_predict_one_row(compare):
    ours, row = fitted(), click_log(32_768)[0].iloc[:1].to_dict("list")
    compare(
        {"fastfm": lambda: ours.predict_proba(row)},
        section=TARGETS,
        work="predict fm",
        workload="raw criteo, a dict of 1 row",
        mode="forward",
        time_limit=200e-6,
        memory=False,
    )


@pytest.mark.parametrize("rows", [256, 32_768])
def test_predict(compare, rows):
    """Ours starts from the raw frame here too."""
    frame, ids, _ = click_log(32_768)
    ours, some = fitted(), frame.iloc[:rows]
    contenders = {"fastfm": lambda: ours.predict_proba(some)[:, 1]}
    if compare.wants("deepctr") and importlib.util.find_spec("deepctr_torch"):
        peer, encoded = deepctr("fm", frame, ids)
        given = {name: codes[:rows] for name, codes in encoded.items()}
        contenders["deepctr"] = lambda: peer.predict(given, 4096)[:, 0]

    def both_give_chances(*found):  # from different weights
        assert all(each.shape == (rows,) and ((each > 0) & (each < 1)).all() for each in found)

    compare(
        contenders,
        section=WHOLE,
        work="predict fm",
        workload=f"raw criteo, {rows:,} rows",
        mode="forward",
        check=both_give_chances,
        graphs=False,
        memory=False,
    )
