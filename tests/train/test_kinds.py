"""Quantities are binned and ids are not, however they are written; what is misspelled is named."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fastfm.train import CTRClassifier
from tests.train.clicks import assert_same_predictions, clicks_at, incomes, quick

INCOME, CLICKS = incomes(6000)
SITE = np.arange(6000) % 2


def fitted_auc(values, y=CLICKS):
    X = pd.DataFrame({"value": values, "site": SITE})
    model = CTRClassifier(epochs=20, random_state=0).fit(X[:4000], y[:4000])
    return roc_auc_score(y[4000:], model.decision_function(X[4000:]))


def with_word(numbers, word):
    return [word if row % 50 == 0 else str(number) for row, number in enumerate(numbers)]


QUANTITIES = {
    "whole": INCOME.astype(int),
    "repeating": INCOME.astype(int) // 100,
    "evenly spread": INCOME.argsort().argsort(),
    "whole with ?": with_word(INCOME.astype(int), "?"),
    "fractional with a word": with_word(INCOME.round(2), "unknown"),
}


@pytest.mark.parametrize("values", QUANTITIES.values(), ids=QUANTITIES)
def test_quantities_are_found(values):
    assert fitted_auc(values) > 0.83


def test_a_quantity_that_only_interacts_is_found():
    assert fitted_auc(INCOME.astype(int), CLICKS ^ SITE) > 0.83


def test_frequent_numbers_and_words_keep_their_rows_beside_the_quantiles():
    values = pd.Series(INCOME.astype(int), dtype=object)
    values[:300], values[300:600] = 36_000, "?"
    model = quick(epochs=1).fit({"value": values}, CLICKS)
    asked = pd.DataFrame({"value": [36_000, "?", 36_001, 36_002, 10**9, "new"]})
    frequent, word, rare, neighbour, beyond, new = model._fitted.encoder.encode(asked)[:, 0]
    assert rare == neighbour and new == 0 and len({frequent, word, rare, beyond, new}) == 5
    assert model.numeric_columns_ == ["value"]
    with pytest.raises(ValueError, match=r"column 'value': '36,315' \(row 1\) is not a number"):
        model.predict({"value": [1, "36,315"]})


@pytest.mark.parametrize(
    ("users", "effect", "trend"), [(30_000, 1.5, 0), (4000, 1.5, 0), (1000, 1.5, 2), (1000, 0, 0)]
)
def test_whole_number_ids_lose_nothing(users, effect, trend):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"user": rng.integers(users, size=6000), "site": SITE})
    y = clicks_at(effect * rng.normal(size=users)[X.user] + trend * (X.user / users - 0.5), rng)
    found, told = (quick(epochs=1, batch_size=512, categorical=name).fit(X, y) for name in (None, "user"))
    assert found.numeric_columns_ == []
    assert_same_predictions(found, told, X)


def test_ids_that_passed_for_a_quantity_get_their_rows_once_they_repeat():
    rng = np.random.default_rng(0)
    logits, model = 1.5 * rng.normal(size=20_000) + np.linspace(-1, 1, 20_000), quick(batch_size=512)
    for users, pooled in ((rng.permutation(20_000)[:5000], ["user"]), (rng.integers(1000, size=5000), [])):
        assert model.partial_fit({"user": users}, clicks_at(logits[users], rng)).numeric_columns_ == pooled


def test_a_category_dtype_is_never_binned():
    rng = np.random.default_rng(0)
    number = rng.integers(200, size=6000)
    codes = pd.Categorical([f"{250 + each / 10:.1f}" for each in number])
    y = clicks_at(2.5 * rng.normal(size=200)[number], rng)
    assert fitted_auc(codes, y) > 0.83
    assert quick(epochs=1, numeric="code").fit({"code": codes}, y).numeric_columns_ == ["code"]


def grouped(thousands, decimal, digits=2):
    return lambda x: f"{x:,.{digits}f}".translate(str.maketrans(",.", thousands + decimal))


def timed(pattern):
    return lambda x: pd.Timestamp(1.6e9 + 1000 * int(x), unit="s").strftime(pattern)


AMOUNTS = [
    *(grouped(*marks) for marks in (".,", " ,", "\u202f,", ",.", "'.", " .")),
    *(grouped(mark, ".", 0) for mark in ", "),
    *(each.format for each in ("USD {:.2f}", "{:.0f} EUR", "${:.0f}", "R$ {:.2f}", "{:.1f}%", "{:.0f} kg")),
    lambda x: f"{x:.2f}".replace(".", ","),
    lambda x: "".join(chr(0xFF10 + int(digit)) for digit in f"{x:.0f}"),  # full-width digits
]
TIMES = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%H:%M:%S"]


@pytest.mark.parametrize(
    ("spell", "cause"),
    [*((spell, "is not a number") for spell in AMOUNTS), *((timed(each), "is a date") for each in TIMES)],
)
def test_quantities_and_times_as_text_are_named(spell, cause):
    X, y = {"value": list(map(spell, INCOME[:500]))}, CLICKS[:500]
    message = rf"column 'value': .+ \(row \d+\) {cause}.*`categorical`"
    with pytest.raises(ValueError, match=message):
        quick().fit(X, y)
    with pytest.raises(ValueError, match=message):
        quick().partial_fit({"value": X["value"][:1]}, y[:1], classes=[0, 1]).partial_fit(X, y)
    assert quick(epochs=1, categorical="value").fit(X, y).numeric_columns_ == []


CODES = {
    "zip": lambda n: f"{n:05}" if n % 9 else "unknown",
    "zip+4": lambda n: f"{n:05}-{n % 9973:04}",
    "spaced postcode": lambda n: f"{100 + n % 900} {n % 997:03}",
    "Dutch postcode": lambda n: f"{1000 + n % 9000} AB",
    "phone": lambda n: f"555 {n % 991:03} {n % 997:03}",
    "letter": "A{}".format,
    "prefix": "SKU {}".format,
    "seat": "{}B".format,
    "hexadecimal": lambda n: f"{n * 2_654_435_761 % 2**32:08x}",
    "version": lambda n: f"{n % 12 + 1}.{n % 11 + 1}.{n % 29}",
    "calendar version": lambda n: f"{2000 + n % 25}.{n % 12 + 1}.{n % 7 + 1}",
    "system": lambda n: f"IOS {n % 17}.{n % 19}",
    "address": lambda n: f"192.168.{100 + n % 150}.{100 + n % 149}",
    "free text": "paid 3.50 on 2024-01-05 for order {}".format,
    "price points": lambda n: f"${n % 20}",
    "a few days": lambda n: f"2024-01-{n % 20 + 1:02}",
}


@pytest.mark.parametrize("spell", CODES.values(), ids=CODES)
def test_codes_and_free_text_stay_categories(spell):
    X = {"value": list(map(spell, np.random.default_rng(0).integers(100_000, size=2000).tolist()))}
    assert quick(epochs=1, batch_size=2000).fit(X, CLICKS[:2000]).numeric_columns_ == []
