"""Quantities and times written as text, which would pass for categories that never repeat."""

import re

import pandas as pd

_CODES = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KRW|MXN|MYR|NGN|NOK|NZD|"
    "PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$£¥\u20a0-\u20bf]|(?:{_CODES}|Rs\.?|kr\.?|zł)(?!\d))"
_GROUPED = r"\d{1,3}(?:[\s.,'\u2019]\d{2,3})*[\s.,'\u2019]\d{3}"
_AMOUNT = rf"(?:{_GROUPED}|\d+)(?:[.,]\d+)?"
_QUANTITY = re.compile(
    rf"""\W?{_CURRENCY}\s?\W?{_AMOUNT}[kKMB)]?  # USD 363.15
    | \W?{_AMOUNT}\s?(?:{_CURRENCY}|%)  # 363 €
    | \W{{0,2}}(?:
        \d*[.,]\d+  # 1,5
        | \d{{1,3}}(?:[,'\u2019]\d{{2,3}})*[,'\u2019]\d{{3}}(?:\.\d+)?  # 36,315.15
        | \d{{1,3}}(?:[\s.]\d{{3}})+,\d+  # 36.315,15
        | \d{{1,3}}(?:\s\d{{3}})+\.\d+  # 36 315.15
    )\D{{0,5}}  # perhaps a unit""",
    re.VERBOSE,
)
# "36 315", "12 kg" and digits of other scripts. Postcodes and phone numbers look so too, but have one length.
_QUANTITY_OR_CODE = re.compile(r"-?\d{1,3}(?:[\s.]\d{3}){1,2}|-?\d+(?:\s[a-z]{1,5}|kg|km|cm|mm|ms)|[^\D0-9]+")
# pandas would also read versions such as 1.2.10 as dates.
_TIME_MARK = re.compile(
    r"\d:\d\d|\d[-/]\d\d?[-/]\d|\b\d\d?\.\d\d?\.(?:19|20)\d\d\b|\d{8}T\d{4}"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec).*\d",
    re.IGNORECASE,
)

QUANTITY_ADVICE = (
    "write numbers as 1234.5, with no unit or grouping (pandas.read_csv has `decimal` and `thousands`), "
    "or name the column in `categorical`"
)
TIME_ADVICE = "derive columns such as the hour and the weekday, or name the column in `categorical`"


def is_quantity(text: str) -> bool:
    """Whether `text`, in a column that is known to hold quantities, is one too."""
    return bool(_QUANTITY.fullmatch(text) or _QUANTITY_OR_CODE.fullmatch(text))


def quantities(texts: list[str]) -> list[str]:
    """Those of a column's `texts` that are numbers with a unit, a currency, grouping or a decimal comma."""
    doubtful = list(filter(_QUANTITY_OR_CODE.fullmatch, texts))
    return list(filter(_QUANTITY.fullmatch, texts)) + (doubtful if len(set(map(len, doubtful))) > 1 else [])


def times(texts: list[str]) -> list[str]:
    """Those of `texts` that are dates or times of day."""
    marked = pd.Index(list(filter(_TIME_MARK.search, texts)), dtype=object)
    if not len(marked):
        return []
    return marked[pd.to_datetime(marked, format="mixed", errors="coerce", utc=True).notna()].tolist()
