"""What goes in: columns, labels and weights as users have them, scikit-learn's tools, and bad input."""

import copy
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from examples import classifier as example
from fastfm.train import CTRClassifier, hash_features
from tests.train.clicks import assert_same_predictions, click_log, quick

X, y = click_log()


@pytest.fixture(scope="module")
def fitted():
    return quick().fit(X, y)


def test_learns_from_raw_columns(fitted):
    test, labels = click_log(seed=1)
    chances = fitted.predict_proba(test)
    assert roc_auc_score(labels, chances[:, 1]) > 0.87
    np.testing.assert_allclose(chances.sum(1), 1)
    np.testing.assert_array_equal(fitted.predict(test), chances.argmax(1))
    assert fitted.numeric_columns_ == ["price"]
    assert fitted.feature_names_in_.tolist() == list(X)
    assert fitted.model_.bias.is_cuda == torch.cuda.is_available()
    assert fitted.predict_proba(test[:0]).shape == (0, 2)


RETYPED = {
    "text": lambda frame: frame.astype(str),
    "objects": lambda frame: frame.astype(object),
    "categories": lambda frame: frame.astype(dict.fromkeys(["site", "user", "hour"], "category")),
    "nullable": lambda frame: frame.convert_dtypes(),
    "float32": lambda frame: frame.astype({"user": "float32", "price": "float32", "hour": "float32"}),
    "reordered": lambda frame: frame.iloc[:, ::-1].set_axis(frame.index[::-1]),
    "padded names": lambda frame: frame.rename(columns=" {} ".format),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
}


@pytest.mark.parametrize("retype", RETYPED.values(), ids=RETYPED)
def test_typing_and_column_order_change_nothing(fitted, retype):
    np.testing.assert_array_equal(fitted.predict_proba(retype(X)), fitted.predict_proba(X))
    assert_same_predictions(quick().fit(retype(X), y), fitted, X)


def test_other_columns_are_ignored_and_input_is_untouched(fitted):
    wider = X.assign(day=pd.Timestamp(0)).rename(columns={"day": 0})
    before = wider.copy()
    np.testing.assert_array_equal(fitted.predict_proba(wider), fitted.predict_proba(X))
    pd.testing.assert_frame_equal(wider, before)


def test_arrays_go_by_position():
    model = quick().fit(X.to_numpy(), y)
    assert model.score(X.to_numpy().tolist(), y) > 0.75
    with pytest.raises(ValueError, match="5 unnamed columns"):
        model.predict(np.column_stack([y, X.to_numpy()]))


@pytest.mark.parametrize("names", [[3, 1, 0, 2], [1, 2, 3, 4], list(X)])
def test_an_array_takes_the_order_of_the_fitted_frame(names):
    frame = X.set_axis(names, axis=1)
    model = quick().fit(frame, y, eval_set=(frame.to_numpy(), y))
    expected = model.predict_proba(frame)
    for same in (frame.values, frame.values.tolist(), frame[sorted(names)], frame.to_dict("records")):
        np.testing.assert_array_equal(model.predict_proba(same), expected)
    assert_same_predictions(
        copy.deepcopy(model).partial_fit(frame.values, y), model.partial_fit(frame, y), frame
    )


def test_a_frame_with_no_known_value_is_named():
    ids = X[["site", "user"]]
    model, renamed = quick().fit(ids, y), ids.assign(site=X.site.str.upper(), user=X.user.map("u{}".format))
    with pytest.raises(ValueError, match=r"saw none of X's values in the columns \['site', 'user'\].*'SITE "):
        model.predict_proba(renamed)
    with pytest.raises(ValueError, match="saw none of eval_set's values"):
        quick().fit(ids, y, eval_set=(renamed, y))
    newcomers = renamed.dropna()[:3]
    with pytest.warns(UserWarning, match="saw none"):
        assert model.decision_function(newcomers).tolist() == [model.model_.bias.item()] * 3
    with warnings.catch_warnings(action="error"):
        model.predict(ids.dropna()[:1].assign(user=-1))
        model.predict(ids.assign(site=None, user=""))


@pytest.mark.parametrize(("library", "table"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_long_ids_beside_a_null_keep_their_digits(library, table):
    pytest.importorskip("pyarrow")
    columns = {"user": [None if user == 0 else 2**60 + user for user in X.user]}
    given = getattr(pytest.importorskip(library), table)(columns)
    np.testing.assert_array_equal(hash_features(given, 10**9), hash_features(columns, 10**9))
    assert_same_predictions(quick().fit(given, y), quick().fit(columns, y), given)


@pytest.mark.parametrize("buckets", [5, 1 << 20])
def test_an_unseen_value_adds_nothing(buckets):
    model = quick(buckets=buckets, l2=1e-3).fit(X, y)
    assert len(model.model_.embedding.weight) <= buckets + 1
    strangers = X.iloc[[0] * 500].assign(site=[f"new {n}" for n in range(500)], user=np.arange(500) + 99)
    known = model._fitted.encoder.encode(X[:1])[0, :2]  # hour and price
    rows, weights = model.model_.embedding.weight[known.tolist()], model.model_.linear.weight[known.tolist()]
    expected = (rows[0] @ rows[1] + weights.sum() + model.model_.bias).item()
    with pytest.warns(UserWarning, match=r"saw none of X's values in the columns \['site', 'user'\]"):
        np.testing.assert_allclose(model.decision_function(strangers), expected, atol=1e-6)


def test_values_only_in_the_held_out_rows_are_unseen():
    model = quick(epochs=1).fit(X.assign(user=range(len(X))), y)
    rows = model._fitted.encoder.encode(X.assign(user=range(len(X))))[:, 3]
    assert (rows == 0).sum() == sum(count // 10 for count in np.bincount(y))
    assert len(set(rows[rows > 0])) == (rows > 0).sum()


def test_a_full_table_is_shared_by_hash():
    frame = X.assign(user=range(len(X)))
    rows = quick(epochs=1, buckets=50, patience=None).fit(frame, y)._fitted.encoder.encode(frame)
    small = [set(column) for column in rows[:, :3].T]
    assert len(set.union(*small)) == sum(map(len, small))
    assert (rows[:, 3] == hash_features(frame[["user"]], 50)[:, 0] + 1).sum() >= len(X) - 50


def test_numeric_columns_are_binned_by_quantile():
    frame = X.assign(user=np.arange(600) ** 3, hour=np.where(np.arange(600) < 400, 0, np.arange(600) / 7))
    model = quick(numeric=["user"], bins=6, epochs=1).fit(frame, y)
    assert model.numeric_columns_ == ["user", "price", "hour"]
    encode = model._fitted.encoder.encode
    hours, users = encode(frame)[:, 0], encode(frame)[:, 3]
    assert np.unique(users, return_counts=True)[1].tolist() == [100] * 6
    assert sorted(np.unique(hours, return_counts=True)[1]) == [100, 100, 400]
    beyond = encode(frame[:4].assign(user=[-np.inf, -5, 1e300, np.nan]))[:, 3]
    assert beyond.tolist() == [users[0], users[0], users[-1], 0]
    with pytest.raises(ValueError, match=r"column 'user': '1,5' \(row 1\) is not a number"):
        model.predict(frame[:2].assign(user=["1", "1,5"]))


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize("classes", [(-1, 1), (False, True), ("None", "click"), (0.0, 1.0), (0, "yes")])
@pytest.mark.parametrize("wrap", [list, pd.Categorical, pd.DataFrame])
def test_any_two_labels(fitted, classes, wrap):
    model = quick().fit(X, wrap([classes[label] for label in y]))
    assert [(each, type(each)) for each in model.classes_.tolist()] == [
        (each, type(each)) for each in classes
    ]
    assert model.predict(X).tolist() == [classes[best] for best in model.predict_proba(X).argmax(1)]
    assert_same_predictions(model, fitted, X)


def test_sample_weights(fitted):
    assert_same_predictions(quick().fit(X, y, sample_weight=np.full(len(y), 1e-9)), fitted, X)
    junk = pd.concat([X, X.assign(site="junk")]), np.r_[y, 1 - y]
    assert_same_predictions(quick().fit(*junk, sample_weight=[1] * 600 + [0] * 600), fitted, junk[0])
    constant = X.assign(site="a", user=1, price=1, hour=1)
    weighted = quick(patience=None, batch_size=600, epochs=20).fit(constant, y, sample_weight=1 + 3 * y)
    assert weighted.predict_proba(constant)[0, 1] == pytest.approx(np.average(y, weights=1 + 3 * y), abs=0.02)


def test_scikit_learn_tools(fitted):
    assert is_classifier(fitted)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    assert_same_predictions(clone(fitted).fit(X, y), fitted, X)
    assert_same_predictions(pickle.loads(pickle.dumps(fitted)), fitted, X)
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame.assign(user=frame.user % 3)), quick())
    search = GridSearchCV(pipeline, {"ctrclassifier__learning_rate": [1e-9, 0.02]}, scoring="roc_auc", cv=2)
    assert search.fit(X, y).best_params_ == {"ctrclassifier__learning_rate": 0.02}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(X=X[:0], y=y[:0]), "X is empty"),
        (dict(X=X[[]]), "X is empty"),
        (dict(X=X.user), "DataFrame or a 2-D array"),
        (dict(eval_set=(scipy.sparse.eye(600), y)), "not a sparse"),
        (dict(X=pd.concat([X, X.user], axis=1)), r"duplicated columns: \['user'\]"),
        (dict(y=None), "y is required"),
        (dict(y=y * 0), "only one class"),
        (dict(y=X.user), "two classes, got 20"),
        (dict(y=y[1:]), "same length, got 600 and 599"),
        (dict(y=np.c_[y, y]), "one value per row"),
        (dict(y=[1, None, *y[2:]]), "1 missing labels, the first at position 1"),
        (dict(y=np.where(y, "yes", "")), "missing labels"),
        (dict(y=np.where(y, 1, np.nan)), "missing labels"),
        (dict(sample_weight=y), "only one class"),
        (dict(sample_weight=y - 0.5), "finite and not negative"),
        (dict(sample_weight=y[1:]), "same length"),
        (dict(sample_weight=y * 0), "zero for every row"),
        (dict(eval_set=X), r"eval_set must be one \(X, y\)"),
        (dict(eval_set=[(X, y), (X, y)]), r"eval_set must be one \(X, y\)"),
        (dict(eval_set=(X.drop(columns="site"), y)), r"eval_set's X is missing the columns \['site'\]"),
        (dict(eval_set=(X, y + 1)), r"eval_set's y has labels \[2\]"),
        (dict(eval_set=(X, y * 0)), "eval_set's y has only one class"),
    ],
)
def test_bad_data_is_named_and_keeps_the_earlier_fit(fitted, arguments, message):
    before = fitted.predict_proba(X)
    with pytest.raises((TypeError, ValueError), match=message):
        fitted.fit(**dict(X=X, y=y) | arguments)
    np.testing.assert_array_equal(fitted.predict_proba(X), before)


def test_a_missing_column_is_named(fitted):
    with pytest.raises(ValueError, match=r"missing the columns \['price'\]"):
        fitted.predict(X.drop(columns="price"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *dict(model="svm", optimizer="lbfgs", metric="f1", init="zeros", dim=0, buckets=0, bins=1).items(),
        *dict(batch_size=0.5, epochs=0, eval_every=0, patience="never", learning_rate=0, l2=-1).items(),
        *dict(
            init_scale=np.nan, validation_fraction=1, numeric=["age"], model_options={"hidden": [2]}
        ).items(),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        quick().set_params(**{name: value}).fit(X, y)


@pytest.mark.parametrize(("sep", "decimal"), [",.", ";,"])
def test_example(sep, decimal, tmp_path, capsys):
    X.assign(click=y, id=range(len(y))).to_csv(tmp_path / "log.csv", index=False, sep=sep, decimal=decimal)
    options = ["--drop", "id", "--sep", sep, "--decimal", decimal, "--save", str(tmp_path / "model")]
    example.main([str(tmp_path / "log.csv"), *options])
    assert float(capsys.readouterr().out.split()[-1]) > 0.8
    assert CTRClassifier.load(tmp_path / "model").numeric_columns_ == ["price"]


def test_mistyped_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="hidden must list a width"):
        quick("deepfm", model_options={"hidden": 64}).fit(X, y)
    with pytest.raises(ValueError, match=r"sample_weight: 'heavy' \(row 0\) is not a number"):
        quick().fit(X, y, sample_weight=["heavy"] * len(y))
    with pytest.raises(ValueError, match="numeric names the column '9'"):
        quick(numeric=np.int64(9)).fit(X, y)
    with pytest.raises(OSError, match=tmp_path.name):
        CTRClassifier.load(tmp_path)


def test_class_weights_multiply_the_sample_weights(tmp_path):
    own = np.arange(600) % 3 + 1
    model = quick(class_weight={1: 4}).fit(X, y, (X, y), own)
    assert_same_predictions(model, quick().fit(X, y, (X, y, 1 + 3 * y), own * (1 + 3 * y)), X)
    model.save(tmp_path / "model")
    assert CTRClassifier.load(tmp_path / "model").class_weight == {1: 4}
    rare = (y == 1) & (X.user < 5)
    balanced = quick().fit(X, rare, sample_weight=np.where(rare, 1 / rare.mean(), 1 / (1 - rare.mean())))
    assert_same_predictions(quick(class_weight="balanced").fit(X, rare), balanced, X)
    with pytest.raises(ValueError, match='"balanced" needs all the rows'):
        quick(class_weight="balanced").partial_fit(X, y)


@pytest.mark.parametrize("given", ["even", {2: 1}, {0: 0}, {1: np.inf}, pd.Series([1, 2])])
def test_bad_class_weights_are_named(given):
    with pytest.raises(ValueError, match=r"^class_weight "):
        quick(class_weight=given).fit(X, y)
