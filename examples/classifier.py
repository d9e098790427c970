"""From a CSV file with a header to a saved click model.

python examples/classifier.py clicks.csv --label click --drop id --save clicks.safetensors
"""

import argparse

import pandas as pd
from sklearn.metrics import roc_auc_score

from fastfm.train import CTRClassifier


def run(options):
    frame = pd.read_csv(
        options.path,
        sep=options.sep,
        decimal=options.decimal,
        thousands=options.thousands,
        encoding=options.encoding,
        index_col=False,
        low_memory=False,
        dtype_backend="numpy_nullable",  # so that no long id beside a gap is rounded to a float
    )
    frame = frame.rename(columns=str.strip).dropna(how="all").dropna(how="all", axis=1)
    absent = [name for name in (options.label, *options.drop) if name not in frame]
    if absent:
        raise ValueError(
            f"no values under {absent}; check --label and --sep. The columns are {list(frame)[:10]}"
        )
    X, y = (
        frame.drop(columns=[options.label, *options.drop]),
        frame[options.label].astype("string").str.strip(),
    )
    if y.isna().any() or y.nunique() != 2:
        raise ValueError(
            f"every row needs one of two labels in {options.label!r}, got {list(y.unique()[:5])}"
        )
    cut = len(X) * 4 // 5

    classifier = CTRClassifier(
        options.model, numeric=options.numeric, categorical=options.categorical, random_state=0
    )
    classifier.fit(X[:cut], y[:cut])
    if options.save:
        classifier.save(options.save)
        classifier = CTRClassifier.load(options.save)

    print(f"{len(X)} rows, {X.shape[1]} columns, of which binned: {sorted(classifier.numeric_columns_)}")
    print(f"AUC on the last fifth: {roc_auc_score(y[cut:], classifier.predict_proba(X[cut:])[:, 1]):.4f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("--label", default="click")
    parser.add_argument("--drop", nargs="*", default=[], help="columns to leave out, such as a row id")
    parser.add_argument("--numeric", nargs="*", default=[], help="columns to bin")
    parser.add_argument("--categorical", nargs="*", default=[], help="columns never to bin")
    parser.add_argument("--sep", default=",")
    parser.add_argument("--decimal", default=".")
    parser.add_argument("--thousands")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--model", default="fm")
    parser.add_argument("--save", help="the model file to write")
    try:
        run(parser.parse_args(arguments))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
