"""Train FM and CCPM on a Criteo click log with a plain PyTorch loop.

    python examples/criteo.py train.txt --rows 1000000

The file has tabs and no header: a label, 13 integers and 26 categories. The last fifth of its rows is the
test set, and the last tenth of the others decides when to stop.
"""

import argparse
import copy
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

import fastfm.models
import fastfm.optim

INTEGERS, CATEGORIES = range(1, 14), range(14, 40)
RARE = 10  # a value that training sees fewer times shares id 0 with the unseen ones

# Each model, with its batch size and learning rate.
MODELS = {
    "FM": (lambda sizes: fastfm.models.FM(sizes, 16, sparse=True), 512, 1e-3),
    "CCPM": (lambda sizes: fastfm.models.CCPM(sizes, 8, linear=False, sparse=True), 256, 3e-3),
}


class Rows(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor


def read(path, rows=None, device="cpu"):
    """The field sizes, and the training, validation and test rows."""
    frame = pd.read_csv(path, sep="\t", header=None, nrows=rows, dtype=dict.fromkeys(CATEGORIES, str))
    if frame.shape[1] != 40 or not frame[0].isin([0, 1]).all():
        raise ValueError(f"{path} must have no header and 40 columns between tabs, the first 0 or 1")
    test = len(frame) * 4 // 5
    validation = test * 9 // 10
    columns, sizes = [], []
    for name in (*INTEGERS, *CATEGORIES):
        values = frame[name]
        if name in INTEGERS:
            values = values.astype(float)
            values = values.mask(values > 2, np.floor(np.log(values.clip(lower=2)) ** 2))
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        common = np.bincount(codes[:validation], minlength=codes.max() + 1) >= RARE
        columns.append((common.cumsum() * common)[codes])
        sizes.append(int(common.sum()) + 1)
    ids = torch.tensor(np.stack(columns, 1), device=device)
    labels = torch.tensor(frame[0].to_numpy(np.float32), device=device)
    parts = slice(validation), slice(validation, test), slice(test, None)
    return sizes, *(Rows(ids[part], labels[part]) for part in parts)


@torch.no_grad()
def auc(model, rows):
    logits = torch.cat([model(ids) for ids in rows.ids.split(16_384)])
    return roc_auc_score(rows.labels.cpu(), logits.cpu())


def train(model, training, validation, batch_size, learning_rate, patience=3):
    """Leave `model` at its best epoch, and return that epoch's validation AUC."""
    optimizer = fastfm.optim.Adam(model.parameters(), learning_rate)
    scores = []
    while not scores or len(scores) - 1 - np.argmax(scores) < patience:
        for batch in torch.randperm(len(training.ids), device=training.ids.device).split(batch_size):
            logits = model(training.ids[batch])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, training.labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scores.append(auc(model, validation))
        if np.argmax(scores) == len(scores) - 1:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return max(scores)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--rows", type=int, help="read only this many")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        sizes, training, validation, test = read(options.path, options.rows, device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    means = {}
    for name, (build, batch_size, learning_rate) in MODELS.items():
        scores = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = build(sizes).to(device)
            best = train(model, training, validation, batch_size, learning_rate)
            scores.append(auc(model, test))
            print(f"{name} seed {seed}: validation AUC {best:.4f}, test AUC {scores[-1]:.4f}")
        means[name] = np.mean(scores)
        print(f"{name}: mean test AUC {means[name]:.4f}")
    return means


if __name__ == "__main__":
    main()
