import io
import struct
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastfm.train import cells, frames, hash_features

BUCKETS = 2**31 - 2


@pytest.fixture(autouse=True, params=["few rows", "many rows"])
def both_ways_of_reading_a_column(request, monkeypatch):
    if request.param == "many rows":
        monkeypatch.setattr(cells, "_FEW_ROWS", 0)


def hashed(values, dtype=None, name="c"):
    return hash_features(pd.DataFrame({name: pd.Series(values, dtype=dtype)}), BUCKETS)[:, 0].tolist()


def murmur(data, seed):
    """MurmurHash3_x86_32, so that the tests do not lean on the library that the product uses."""

    def rotated(word, bits):
        return (word << bits | word >> 32 - bits) % 2**32

    state = seed
    for at in range(0, len(data), 4):
        block = data[at : at + 4]
        state ^= rotated(int.from_bytes(block, "little") * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32
        if len(block) == 4:
            state = (rotated(state, 13) * 5 + 0xE6546B64) % 2**32
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state


def as_documented(name, value):
    seed = murmur(name.encode(), 0)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        low, high = struct.unpack("<II", struct.pack("<q", value))
        return murmur(struct.pack("<I", murmur(struct.pack("<I", low), seed) ^ high), seed) % BUCKETS
    return murmur(("" if value is None else str(value)).encode(), seed) % BUCKETS


# Users store buckets and models. These may never change.
PINNED = [
    ("site", "example", 1710457258),
    ("site", "Zürich 東京", 1724038145),
    ("site", None, 1051795494),
    ("app", "example", 1330636383),
    ("user", 0, 1832121327),
    ("user", 7, 680785187),
    ("user", -7, 1651192241),
    ("user", 9007199254740993, 1372278808),
    ("user", -9223372036854775808, 1196867176),
    ("user", 18446744073709551615, 1164329768),
    ("price", 0.1, 1507436876),
    ("price", -1.5e-07, 1466422328),
]


@pytest.mark.parametrize(("name", "value", "bucket"), PINNED)
def test_pinned_buckets(name, value, bucket):
    assert hashed([value], name=name) == hashed([value], object, name) == [bucket]
    assert as_documented(name, value) == bucket


@given(
    st.text(max_size=5).map("[{}]".format),
    st.lists(st.integers(-(2**65), 2**65) | st.text().map("<{}>".format) | st.none(), min_size=1),
)
def test_buckets_are_as_documented(name, values):
    assert hashed(values * 2, object, name) == [as_documented(name, value) for value in values * 2]


@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "uint8",
        "int32",
        "int64",
        "uint64",
        "float32",
        "float64",
        "Int16",
        "UInt64",
        "Float64",
    ],
)
@pytest.mark.parametrize("through", [None, object, "category", str, "string", "string[python]"])
def test_whole_numbers_in_any_dtype(dtype, through):
    numbers = [7, 0, 7, 3] * 20
    column = pd.Series(numbers, dtype=dtype)
    assert hashed(column, through) == [as_documented("c", number) for number in numbers]


def test_small_integers_over_their_whole_range():
    numbers = [-128, 127, 0] * 400
    assert hashed(numbers, "int8") == hashed(numbers, object)


@pytest.mark.parametrize(
    "spellings",
    [
        [7, 7.0, "7", "7.0", "007", "+7", " 7 ", "7e0", "7.", np.int8(7), np.float32(7), Decimal("7.00")],
        [0, -0.0, "-0", False, "False", "FALSE", np.False_],
        [1, True, "True", "true"],
        [0.1, "0.1", ".10", "1e-1", np.float32(0.1), Decimal("0.1")],
        [np.inf, "inf", "Infinity"],
        [2**53 + 1, "9007199254740993", "9007199254740993.0", np.uint64(2**53 + 1)],
        ["red", " red", "red\r", "red\xa0", "red\0", np.str_("red")],
        [
            None,
            np.nan,
            pd.NA,
            pd.NaT,
            np.float32("nan"),
            Decimal("NaN"),
            "",
            " ",
            "nan",
            "None",
            "<NA>",
            "NULL",
        ],
    ],
)
def test_spellings_of_one_value(spellings):
    assert len({*hashed(spellings, object), *(hashed([each])[0] for each in spellings)}) == 1


@pytest.mark.parametrize("dtype", ["float64", "Float32", "Int64", "boolean", "category", "string", object])
def test_missing_in_any_dtype(dtype):
    assert hashed([1, None, 0], dtype) == [as_documented("c", value) for value in (1, None, 0)]
    assert hashed([None, None], dtype) == [as_documented("c", None)] * 2


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow", None])
def test_however_a_file_is_read(backend):
    if backend == "pyarrow":
        pytest.importorskip("pyarrow")
    text = "id,price,flag,site,gap\n007,1.50,TRUE,a,\n12,,FALSE,N/A,\n,3,TRUE,b,\n"
    typed = pd.read_csv(io.StringIO(text), **({"dtype_backend": backend} if backend else {}))
    raw = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
    np.testing.assert_array_equal(hash_features(typed, 1000), hash_features(raw, 1000))


@pytest.mark.parametrize("dtype", ["uint64", "UInt64", "category", object, str])
def test_large_integers_stay_distinct(dtype):
    numbers = [2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
    buckets = hashed(pd.Series(numbers, dtype="uint64"), dtype)
    assert buckets == [as_documented("c", number) for number in numbers]
    assert len(set(buckets)) == len(numbers)


def test_large_integers_beside_a_gap():
    expected = [as_documented("0", value) for value in (2**53 + 1, None)]
    assert hashed([2**53 + 1, None], "Int64", "0") == expected
    assert hash_features([[2**53 + 1], [None]], BUCKETS)[:, 0].tolist() == expected
    for dtype, number in (("float64", 2**53 + 1), ("float32", 2**24 + 1)):
        with pytest.raises(ValueError, match=r"column 'c'.*digits are already lost"):
            hashed([number, None], dtype)


def test_different_values_differ():
    values = [
        "a",
        "A",
        "a\0b",
        "a\0c",
        "1234e567",
        "1235e567",
        np.inf,
        -np.inf,
        "1_0",
        10,
        "\u0661",
        1,
        -1,
        "-",
    ]
    assert len(set(hashed(values, object))) == len(values)


def test_columns_differ_by_name_and_not_by_position(monkeypatch):
    monkeypatch.setattr(frames, "_CELLS_FOR_THREADS", 0)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    frame = pd.DataFrame({"a": range(4000), "b": range(4000)})
    buckets = hash_features(frame, 10)
    assert buckets.dtype == np.int64
    np.testing.assert_array_equal(buckets[:, ::-1], hash_features(frame[["b", "a"]], 10))
    pairs = np.bincount(buckets @ [10, 1])
    assert len(pairs) == 100 and pairs.min() > 15 and pairs.max() < 70
    assert hash_features(frame[:0], 10).shape == (0, 2)


@pytest.mark.parametrize(
    ("frame", "buckets", "error", "message"),
    [
        ({"a": [1]}, 0, ValueError, "buckets must be at least 1"),
        ({"a": [1]}, 2**31, ValueError, "buckets must be at most"),
        ({"a": [1]}, 1e6, TypeError, "buckets must be an int"),
        (pd.DataFrame([[1, 2]], columns=[0, "0"]), 9, ValueError, r"duplicated columns: \['0'\]"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-02"])}), 9, TypeError, "column 'day'.*Timestamp"),
        ({"tags": [["a"], ["b"]]}, 9, TypeError, "column 'tags'.*list"),
        (pd.Series([1]), 9, ValueError, "DataFrame or a 2-D array"),
    ],
)
def test_bad_input(frame, buckets, error, message):
    with pytest.raises(error, match=message):
        hash_features(frame, buckets)


@pytest.mark.parametrize("extra", [[], [None], [pd.NA, 7]])
@pytest.mark.parametrize("shared", [False, True])
def test_text_that_differs_after_a_nul_stays_apart(extra, shared):
    words = ["ab", "ab\0c", "ab\0d"]
    cells = [word if shared else word.encode().decode() for word in words * 5] + extra
    assert hashed(cells, object)[:15] == [hashed([word], object)[0] for word in words] * 5


@pytest.mark.parametrize("dtype", [">f8", ">f4", ">i8", ">u2"])
def test_big_endian_columns(dtype):
    assert hashed(np.array([7, 300, 7], dtype)) == hashed([7, 300, 7])


def test_big_endian_ids_past_int64():
    assert hashed(np.array([2**63 + 5], ">u8")) == [as_documented("c", 2**63 + 5)]


def test_an_integer_past_float64_is_an_infinite_quantity():
    column = pd.Series([10**400, -(10**400), 2**53 + 2], dtype=object)
    assert cells.as_numbers(column).tolist() == [np.inf, -np.inf, 2.0**53 + 2]
