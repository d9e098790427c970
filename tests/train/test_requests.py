"""A few rows given as dicts take a shorter way, which must end where a DataFrame's does."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfm.train import CTRClassifier
from fastfm.train.requests import encode_request

ODD = [
    None,
    np.nan,
    pd.NA,
    "",
    " a ",
    "NA",
    "?",
    "7",
    "7.0",
    "$2.50",
    True,
    np.float32(0.1),
    np.int8(3),
    Decimal("2.5"),
]
EXTREME = [2**31, -(2**31) - 1, 2**63, -(2**63), 10**400, 1e17, 1e39, float("inf"), ["a"], pd.Timestamp(0)]
CELLS = st.sampled_from(ODD + EXTREME) | st.integers(-5, 3000) | st.floats(-3, 3) | st.sampled_from("abcz")


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    income = rng.lognormal(6, 1, 3000).round() * (rng.random(3000) < 0.8)
    known = np.array([*"abc", *ODD, 2**31, -(2**31) - 1, 2**63, -(2**63)], object)
    frame = pd.DataFrame(
        {
            "site": rng.choice(known, 3000),
            "price": np.where(rng.random(3000) < 0.1, np.nan, rng.normal(size=3000)),
            "income": income.astype(int),
            "item": rng.integers(50, size=3000),
        }
    )
    estimator = CTRClassifier(epochs=1, categorical="site", random_state=0).fit(frame, income > 400)
    assert {column.kind for column in estimator._fitted.columns.values()} == {
        "text",
        "binned",
        "ranked",
        "whole",
    }
    return estimator


def outcome(estimator, X):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return estimator.encode(X)[0].tolist(), len(caught)
        except (TypeError, ValueError) as error:
            return str(error)


@settings(max_examples=300)
@given(
    column=st.sampled_from(["site", "price", "income", "item"]), cells=st.lists(CELLS, min_size=1, max_size=3)
)
def test_any_cell_is_read_as_in_a_frame(fitted, column, cells):
    rows = [
        {"site": "a", "price": 0.5, "income": 0, "item": 3, "extra": 1} | {column: cell} for cell in cells
    ]
    by_column = {name: [row[name] for row in rows] for name in rows[0]}
    assert (
        outcome(fitted, by_column)
        == outcome(fitted, rows)
        == outcome(fitted, pd.DataFrame(by_column, dtype=object))
    )


def test_usual_rows_take_the_short_way_and_unknown_ones_still_warn(fitted):
    row = {"site": "new", "price": None, "income": 777, "item": 3}
    assert encode_request(fitted._fitted.encoder, [row]).shape == (1, 4)
    with pytest.warns(UserWarning, match="training saw none"):
        fitted.predict_proba([row | {"income": None, "item": 999}])
    with pytest.raises(ValueError, match=r"missing the columns \['item'\]"):
        fitted.predict_proba({"site": ["a"], "price": [1], "income": [1]})


def test_a_dict_of_cells_is_one_row(fitted):
    row = {"site": "a", "price": None, "income": np.int64(500), "item": 3}
    assert outcome(fitted, row) == outcome(fitted, pd.DataFrame([row]))
    assert fitted.predict_proba(row).shape == (1, 2)
    assert fitted.predict_proba(row | {"item": [3, 4]}).shape == (2, 2)
    assert fitted.score_candidates({"site": "a", "price": 1.0, "income": 9}, {"item": [3, 4]}).shape == (1, 2)


def test_a_bag_in_a_dict_of_cells_is_one_cell():
    frame = pd.DataFrame({"user": ["ann", "bo"] * 50, "tags": [["a", "b"], ["c"]] * 50})
    estimator = CTRClassifier(epochs=1, random_state=0).fit(frame, [0, 1] * 50)
    chances = estimator.predict_proba({"user": "ann", "tags": ["a", "b"]})
    assert chances.tolist() == estimator.predict_proba(frame[:1]).tolist()
