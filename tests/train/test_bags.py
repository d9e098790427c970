"""Cells that hold several values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fastfm.train import CTRClassifier, hash_features
from fastfm.train.network import MODELS
from tests.train.clicks import assert_same_predictions, quick, tagged

(X, y), TEST = tagged(), tagged(seed=1)


@pytest.fixture(scope="module")
def fitted():
    return quick(epochs=8).fit(X, y)


def as_arrow(frame):
    return pytest.importorskip("pyarrow").Table.from_pandas(frame)


SPELLINGS = {
    "tuples": lambda frame: frame.assign(tags=frame.tags.map(tuple)),
    "categories": lambda frame: frame.assign(tags=frame.tags.map(tuple).astype("category")),
    "sets": lambda frame: frame.assign(tags=frame.tags.map(set)),
    "arrays": lambda frame: frame.assign(tags=frame.tags.map(np.array)),
    "split text": lambda frame: frame.assign(tags=frame.tags.str.join("|").str.split("|")),
    "lone values": lambda frame: frame.assign(
        tags=[bag if bag[1:] else (*bag, None)[0] for bag in frame.tags]
    ),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
    "arrow": as_arrow,
    "arrow dtypes": lambda frame: as_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
}


def test_learns_from_the_values_in_a_bag(fitted):
    truth = roc_auc_score(TEST[1], [("t0" in bag) - ("t1" in bag) for bag in TEST[0].tags])
    model = quick(epochs=8).fit(X[["tags"]], y)
    assert roc_auc_score(TEST[1], model.decision_function(TEST[0])) > truth - 0.02
    assert fitted.predict_proba(X[:0]).shape == (0, 2)


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_is_the_same_bag(fitted, spell):
    np.testing.assert_allclose(fitted.predict_proba(spell(X)), fitted.predict_proba(X), atol=1e-6)
    assert quick(epochs=1).fit(spell(X[:80]), y[:80])._fitted.columns["tags"].kind == "bag"


def test_a_bag_reads_the_mean_of_its_values(fitted):
    first, second, both, diluted, empty, missing = fitted.embeddings(
        "tags", ["t0", "t1", ["t0", "t1"], ["t0", "new"], [], None]
    )
    np.testing.assert_allclose([both, diluted, empty], [(first + second) / 2, first / 2, missing], atol=1e-7)


@pytest.mark.parametrize("model", MODELS)
def test_bags_of_one_train_as_plain_cells_do(model):
    plain = X[:100].drop(columns="tags")
    wrapped = plain.assign(site=[[site] for site in plain.site])
    first, second = (
        quick(model, epochs=1, optimizer="sgd").fit(frame, y[:100]) for frame in (plain, wrapped)
    )
    np.testing.assert_allclose(first.predict_proba(plain), second.predict_proba(wrapped), atol=1e-5)


def test_bags_may_arrive_in_a_later_chunk_and_are_saved(tmp_path):
    model = quick(optimizer="sgd").partial_fit(X.assign(tags="t0"), y)
    row = model.encode(X[:1].assign(tags="t0"))[0][0, 3]
    with pytest.raises(TypeError, match="column 'tags' has a cell of several values"):
        model.predict(X)
    model.partial_fit(X, y).save(tmp_path / "model")
    assert model.encode(X[:1].assign(tags="t0"))[0][3] == row
    assert_same_predictions(
        CTRClassifier.load(tmp_path / "model").partial_fit(X, y), model.partial_fit(X, y), X
    )


def test_bags_of_unseen_values_are_named(fitted):
    with pytest.warns(UserWarning, match=r"saw none of X's values in the columns \['tags'\]"):
        fitted.predict(X.assign(tags=[[tag.upper() for tag in bag] for bag in X.tags]))


def test_what_is_no_bag_of_categories_is_refused():
    with pytest.raises(ValueError, match="column 'tags': its cells hold fractions"):
        quick().fit(X.assign(tags=list(np.random.default_rng(0).random((600, 3)))), y)
    with pytest.raises(ValueError, match=r"column 'tags'.*one of quantities"):
        quick(numeric="tags").fit(X, y)
    with pytest.raises(TypeError, match="column 'tags': a cell holds a list"):
        quick().fit(X.assign(tags=[[bag] for bag in X.tags]), y)
    with pytest.raises(TypeError, match="column 'tags': a cell holds a dict"):
        quick().fit(X.assign(tags=[{"t0": 2}] * 600), y)
    with pytest.raises(TypeError, match="column 'tags' has a cell of several values"):
        hash_features(X, 10)
