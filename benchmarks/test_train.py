"""From a raw DataFrame: hashing against a loop over cells, `fit` and `predict` against DeepCTR-Torch."""

import functools
import importlib.util
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.utils import murmurhash3_32

from benchmarks.workloads import CRITEO_FIELDS, DEVICE, ON_GPU
from fastfm.selfcheck.ids import random_ids
from fastfm.train import CTRClassifier, hash_features
from fastfm.train.cells import canonical
from zoo.libraries import require

BUCKETS = 1 << 20
EPOCHS = 4  # the shortest fit under default early stopping


@functools.cache
def click_log(rows):
    """26 columns of hexadecimal text and 13 of integers, typed by `read_csv`, and labels."""
    ids = random_ids(CRITEO_FIELDS, rows).numpy()
    columns = {}
    for field in range(ids.shape[1]):
        spell = (lambda n: f"{(n + 1) * 2_654_435_761 % 2**32:08x}") if field < 26 else str
        values, codes = np.unique(ids[:, field], return_inverse=True)
        columns[f"c{field}"] = np.array([spell(n) for n in values.tolist()], object)[codes]
    text = "\n".join(map(",".join, [columns, *zip(*columns.values(), strict=True)]))
    frame = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(list(columns)[:26], str))
    chance = 0.1 + 0.3 * (ids[:, 30] % 2)
    return frame, ids, (np.random.default_rng(0).random(rows) < chance).astype(np.float32)


def hash_cell_by_cell(frame, buckets):
    """The same buckets, for cells that are not missing."""
    result = []
    for name in frame:
        seed, column = murmurhash3_32(name, positive=True), []
        for cell in frame[name].tolist():
            value = canonical(cell)
            if isinstance(value, int) and value < 2**63:
                low = (value + 2**31) % 2**32 - 2**31
                value = murmurhash3_32(low, seed) ^ (value >> 32)
            elif not isinstance(value, str):
                value = repr(value)
            column.append(murmurhash3_32(value, seed, True) % buckets)
        result.append(column)
    return np.array(result).T


@pytest.mark.parametrize("cells", ["integers", "text", "categories"])
def test_hash_features(compare, cells):
    frame, ids, _ = click_log(131_072)
    frame = pd.DataFrame(ids[:, :4], columns=frame.columns[:4]) if cells == "integers" else frame.iloc[:, :4]
    frame = frame.astype("category") if cells == "categories" else frame
    compare(
        {
            "fastfm": lambda: hash_features(frame, BUCKETS),
            "loop": lambda: hash_cell_by_cell(frame, BUCKETS),
        },
        work="hash_features",
        workload=cells,
        mode="forward",
        check=np.testing.assert_array_equal,
        target=20,
        graphs=False,
        memory=False,
        rows=len(frame),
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


@pytest.mark.parametrize(("model", "batch"), [("fm", 512), ("fm", 4096), ("deepfm", 4096)])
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
        work=f"fit {model}",
        workload=f"raw criteo, batch {batch}",
        check=both_learn,
        target=10 if ON_GPU else 3,
        graphs=False,
        memory=False,
        rows=len(frame) * EPOCHS,
    )


@pytest.mark.parametrize("rows", [1, 256, 32_768])
def test_predict(compare, rows):
    """Ours starts from the raw frame here too."""
    frame, ids, labels = click_log(32_768)
    ours = CTRClassifier(epochs=1, patience=None, random_state=0, verbose=False).fit(frame, labels)
    some = frame.iloc[:rows]
    contenders = {"fastfm": lambda: ours.predict_proba(some)[:, 1]}
    if compare.wants("deepctr") and importlib.util.find_spec("deepctr_torch"):
        peer, encoded = deepctr("fm", frame, ids)
        given = {name: codes[:rows] for name, codes in encoded.items()}
        contenders["deepctr"] = lambda: peer.predict(given, 4096)[:, 0]

    def both_give_chances(*found):  # from different weights
        assert all(each.shape == (rows,) and ((each > 0) & (each < 1)).all() for each in found)

    compare(
        contenders,
        work="predict fm",
        workload=f"raw criteo, {rows:,} rows" if rows > 1 else "raw criteo, 1 row",
        mode="forward",
        check=both_give_chances,
        graphs=False,
        memory=False,
    )
