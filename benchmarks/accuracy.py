"""Default settings beside one-hot logistic regression: `python -m benchmarks.accuracy [SET ...]`.

The public sets are read from the folder `FASTFM_DATA`, and left out where it is absent.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from fastfm.train import CTRClassifier
from zoo.tables import GENERATED, PUBLIC, logistic_scores, scores


def main():
    folder = Path(os.environ.get("FASTFM_DATA", "../shared/data"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*(PUBLIC if folder.is_dir() else ()), *GENERATED])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print(
        "| data | AUC | LR's AUC | log loss | LR's log loss | seeds won: AUC, log loss |\n" + "|---" * 6 + "|"
    )
    for name in options.sets:
        ours, theirs = [], []
        for seed in options.seeds:
            data = PUBLIC[name](folder) if name in PUBLIC else GENERATED[name](seed)
            ours.append(scores(CTRClassifier(random_state=seed, verbose=False), *data))
            theirs.append(theirs[0] if theirs and name in PUBLIC else logistic_scores(*data))
        means = " | ".join(f"{mean:.4f}" for mean in np.mean([ours, theirs], 1).T.ravel())
        wins = (np.subtract(ours, theirs) * [1, -1] > 0).sum(0)
        print(f"| {name} | {means} | {wins[0]}, {wins[1]} |", flush=True)


if __name__ == "__main__":
    main()
