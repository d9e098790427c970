"""A fitted model outside `predict`: its inputs, its vectors and pairs, and ranking."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from fastfm.train.network import MODELS
from tests.train.clicks import quick, quick_regressor, tagged
from zoo.libraries import require

BAGS, y = tagged(200)
X = BAGS.drop(columns="tags")
FORMS = {"cells": X, "bags": BAGS, "matrix": scipy.sparse.random_array((200, 9), density=0.3, rng=0).tocsr()}


def rough(model="fm", X=X, make=quick):
    """Barely trained, with pairs that matter."""
    return make(model, epochs=1, init_scale=0.3, patience=None, device="cpu").fit(X, y)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_exported_model_takes_what_encode_returns(form):
    model = rough(X=form, make=quick_regressor)
    example = model.encode(form[:5])
    sizes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    exported = torch.export.export(model.model_, example, dynamic_shapes=sizes).module()
    np.testing.assert_allclose(exported(*model.encode(form)).detach(), model.predict(form), atol=1e-5)


def test_embeddings_are_the_rows_that_cells_read():
    model = rough()
    rows = model.model_.embedding(*model.encode(X)).dense().detach()
    for field, name in enumerate(sorted(X)):
        np.testing.assert_array_equal(model.embeddings(name, X[name]), rows[:, field])
    assert model.embeddings("user", ["3", 3.0, "nobody"]).any(1).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="no column 'age'"):
        model.embeddings("age", [1])
    with pytest.raises(TypeError, match="values must be a list"):
        model.embeddings("site", "site 1")


@pytest.mark.filterwarnings("ignore:training saw none")
@pytest.mark.parametrize("name", ["fm", "ffm", "fwfm", "fmfm", "hofm"])
def test_a_pairs_importance_is_what_neither_column_gives_alone(name):
    # With two columns HOFM has no third degree.
    model, rows = rough(name, X[["site", "user"]] if name == "hofm" else X, quick_regressor), X[:50]
    both, site, user, neither = (
        model.predict(rows.assign(**dict.fromkeys(blank, "?")))
        for blank in ([], ["user"], ["site"], ["site", "user"])
    )
    table = model.pair_importance(rows)
    assert table.loc["site", "user"] == pytest.approx(np.abs(both - site - user + neither).mean(), rel=1e-4)
    assert list(table) == list(table.index) == model.feature_names_in_.tolist()
    assert table.equals(table.T) and not np.diag(table).any()
    if name == "ffm":
        products = model.embeddings("site", rows.site)[:, 1] * model.embeddings("user", rows.user)[:, 0]
        np.testing.assert_allclose(
            products.sum(1) * model.model_.unit, both - site - user + neither, atol=1e-5
        )


def test_the_pairs_of_afm_add_up_to_its_output():
    model = rough("afm")
    with torch.no_grad():
        for weight in (model.model_.embedding.weight, model.model_.output):
            weight.abs_()
        model.model_.linear.weight.zero_()
    total = model.decision_function(X).mean() - model.model_.bias.item()
    assert model.pair_importance(X).to_numpy().sum() / 2 == pytest.approx(total, rel=1e-4)
    with pytest.raises(ValueError, match="'nfm' mixes its pairs"):
        rough("nfm").pair_importance(X)


@pytest.mark.parametrize(
    ("name", "frame"), [*((name, BAGS) for name in MODELS), ("fm", X), ("fwfm", X), ("deepfm", X)]
)
def test_candidates_score_as_their_joined_rows_do(name, frame):
    model = rough(name, frame, quick_regressor)
    users, items = frame[["user", "hour"]][:3], frame.drop(columns=["user", "hour"])[:7].assign(title="other")
    expected = model.predict(users.merge(items, how="cross")).reshape(3, 7)
    np.testing.assert_allclose(model.score_candidates(users, items), expected, atol=1e-5)
    kept = model.prepare_candidates(users)
    np.testing.assert_allclose(model.score_candidates(items, kept), expected.T, atol=1e-5)
    assert model.score_candidates(items[:0], kept).shape == (0, 3)


def test_sides_that_do_not_fit_are_named():
    model = rough()
    users, items = X[["user"]], X.drop(columns="user")
    with pytest.raises(ValueError, match=r"both have the columns \['site'\]"):
        model.score_candidates(X[["user", "site"]], items)
    with pytest.raises(ValueError, match=r"neither context nor candidates has the columns \['price'\]"):
        model.score_candidates(users, items.drop(columns="price"))
    with pytest.raises(ValueError, match="context must name some of the model's columns"):
        model.score_candidates(users.to_numpy(), items)
    kept = model.prepare_candidates(items)
    with pytest.raises(ValueError, match="prepared by another fit"):
        model.partial_fit(X, y).score_candidates(users, kept)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_example(tmp_path, capsys):
    require("onnxruntime")
    require("onnxscript")
    from examples import recommender

    recommender.made_up_ratings(1500).to_csv(tmp_path / "ratings.csv", index=False)
    top = recommender.main([str(tmp_path / "ratings.csv"), "--user", "3", "--folder", str(tmp_path)])
    rated = pd.read_csv(tmp_path / "ratings.csv", dtype=str).query("user == '3'").item
    assert len(top) == 10 and top.score.is_monotonic_decreasing and not top.item.isin(rated).any()
    np.testing.assert_allclose(top.onnx, top.score, atol=1e-4)
    assert "RMSE" in capsys.readouterr().out
