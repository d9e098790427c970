"""From a ratings table to a saved model, a user's top ten, and the same scores from ONNX Runtime.

python examples/recommender.py ratings.csv --user 3 --folder out

The table has the columns user, item, tags (such as comedy|drama) and rating. Without one, ratings are
made up. Needs the `train` extra, onnxscript and onnxruntime.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

from fastfm.train import FMRegressor

TAGS = np.array(["action", "comedy", "drama", "horror", "romance", "western"])


def made_up_ratings(rows=10_000):
    """Each user likes some tags, and rates an item by those it has."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(rows // 50, size=rows), rng.integers(100, size=rows)
    tastes, has = rng.normal(size=(rows // 50, len(TAGS))), rng.random((100, len(TAGS))) < 0.35
    liking = (tastes[users] * has[items]).sum(1) / has[items].sum(1).clip(1)
    stars = (3 + liking + rng.normal(0, 0.3, rows)).round().clip(1, 5)
    tags = ["|".join(TAGS[own]) for own in has[items]]
    return pd.DataFrame({"user": users, "item": items, "tags": tags, "rating": stars})


def train(ratings, path):
    known, test = train_test_split(ratings, test_size=0.2, random_state=0)
    model = FMRegressor(categorical=["user", "item"], random_state=0)
    model.fit(known[["user", "item", "tags"]], known["rating"]).save(path)
    error = root_mean_squared_error(test["rating"], model.predict(test))
    print(f"RMSE on a fifth held out: {error:.3f}; of the mean rating: {test['rating'].std():.3f}")


def top_ten(model, ratings, user):
    items = ratings[["item", "tags"]].drop_duplicates("item")
    candidates = model.prepare_candidates(items)  # a server keeps these for every user
    items = items.assign(user=user, score=model.score_candidates({"user": [user]}, candidates)[0])
    return items[~items["item"].isin(ratings["item"][ratings["user"] == user])].nlargest(10, "score")


def export(model, rows, path):
    example = model.encode(rows)  # ids, values and offsets, whose lengths differ by request
    lengths = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    torch.onnx.export(model.model_, example, path, dynamic_shapes=lengths, verbose=False)


def served_scores(model, rows, path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = zip(session.get_inputs(), model.encode(rows), strict=True)
    return session.run(None, {slot.name: tensor.numpy() for slot, tensor in inputs})[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", nargs="?")
    parser.add_argument("--user", help="by default the first in the table")
    parser.add_argument("--folder", type=Path, default=".", help="for ratings.safetensors and ratings.onnx")
    options = parser.parse_args(arguments)

    ratings = pd.read_csv(options.path, dtype=str) if options.path else made_up_ratings().astype(str)
    if absent := {"user", "item", "tags", "rating"} - set(ratings):
        parser.error(f"the table lacks the columns {sorted(absent)}")
    ratings = ratings.assign(tags=ratings["tags"].str.split("|"), rating=ratings["rating"].astype(float))
    options.folder.mkdir(parents=True, exist_ok=True)
    saved, exported = options.folder / "ratings.safetensors", options.folder / "ratings.onnx"

    train(ratings, saved)
    model = FMRegressor.load(saved, device="cpu")
    top = top_ten(model, ratings, options.user or ratings["user"].iloc[0])
    export(model, ratings[:100], exported)
    top["onnx"] = served_scores(model, top, exported)
    print(top.to_string(index=False))
    return top


if __name__ == "__main__":
    main()
