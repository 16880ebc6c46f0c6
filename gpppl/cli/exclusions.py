"""Detect table content that is not data: totals, row identifiers and missing-value codes."""

import re

import numpy as np
import pandas as pd

from gpppl.cli.cells import infer_column_kind, parse_numbers_leniently

_TOTAL = r"(?:totals?|sum|summe|gesamt)"
_SUBTOTAL = r"\b(?:(?:sub|grand)[- ]?totals?|zwischensumme|sous-total)\b"
_SUMMARY = rf"(?:{_TOTAL}|average|mean)"
_IDENTIFIER = re.compile(
    r"(?i:(?:.*[ _.-])?(?:uu)?id|id[ _.-].*|row[ _.]?(?:names?|id)|unnamed: \d+)"
    r"|.*[a-z](?:ID|Id)|\.\.\.1|__index_level_\d+__"
)
_COUNTER = re.compile(
    r"#|(?:index|idx|level_0|no|nr|row|obs|observation|record|case|serial|sample|subject|patient"
    r"|participant|respondent)[ _.]*(?:no|nr|num|number|index|#)?\.?",
    re.IGNORECASE,
)
_FILL_VALUES = (32767, 32768, 1e20, 1e30, 9.96921e36)
"""Magnitudes that binary formats such as netCDF use for missing values."""
_MIN_REFERENCE_COUNT = 4


def find_summary_rows(cells: pd.DataFrame) -> pd.Index:
    """Return the rows that hold totals or means of other rows.

    "Total" may also be an ordinary label. In a text column it therefore counts only if it is
    unique, or if the numbers in its rows are sums of other rows.
    """
    flat_text = pd.Series(cells.to_numpy().ravel()).astype(str)
    is_candidate = flat_text.str.contains(rf"{_SUBTOTAL}|\b{_SUMMARY}\b", case=False)
    candidates = is_candidate.to_numpy().reshape(cells.shape)
    summary_rows = cells.index[:0]
    for column_index in np.flatnonzero(candidates.any(axis=0)):
        column = cells.iloc[:, column_index]
        mask = candidates[:, column_index]
        labels = column[mask].astype(str).str.strip(" :")
        is_summary = labels.str.contains(_SUBTOTAL, case=False)
        if (kind := infer_column_kind(column[~mask])) in ("numbers", "dates"):
            is_summary[:] = True
        elif kind == "empty":
            is_summary |= labels.str.fullmatch(_SUMMARY, case=False)
        is_unique = ~labels.duplicated(keep=False)
        is_summary |= is_unique & labels.str.fullmatch(_TOTAL, case=False)
        is_last = labels.index == cells.index[-1]
        is_summary |= is_unique & is_last & labels.str.fullmatch(_SUMMARY, case=False)
        is_total = ~is_summary & labels.str.contains(rf"\b{_TOTAL}\b", case=False)
        if is_total.any():
            is_summary |= labels.index.isin(_find_sums(cells, labels.index, labels.index[is_total]))
        summary_rows = summary_rows.union(labels.index[is_summary])
    return summary_rows


def _find_sums(cells: pd.DataFrame, boundary_rows: pd.Index, candidate_rows: pd.Index) -> pd.Index:
    """Return `candidate_rows` if, in some column, most equal a block's sum or the grand total."""
    is_boundary = cells.index.isin(boundary_rows)
    block_numbers = pd.Series(np.cumsum(is_boundary), cells.index)
    for _, column in cells.items():
        numbers = parse_numbers_leniently(column)
        sums = numbers[~is_boundary].groupby(block_numbers).sum(min_count=2)
        grand_total = numbers[~is_boundary].sum(min_count=2)
        totals = numbers[candidate_rows].to_numpy()
        candidate_blocks = block_numbers[candidate_rows]
        expected = [
            sums.reindex(candidate_blocks),
            sums.reindex(candidate_blocks - 1),
            np.full(len(candidate_blocks), grand_total),
        ]
        is_sum = np.isclose(expected, totals, rtol=1e-3, atol=0).any(axis=0) & (totals != 0)
        if is_sum.mean() > 0.5:
            return candidate_rows
    return candidate_rows[:0]


def is_row_identifier(column: pd.Series) -> bool:
    """Return whether the name marks an identifier. "index" and the like need unique integers."""
    name = str(column.name).strip()
    if infer_column_kind(column) != "numbers":
        return False
    if _IDENTIFIER.fullmatch(name):
        return True
    if not _COUNTER.fullmatch(name):
        return False
    numbers = parse_numbers_leniently(column).dropna()
    return numbers.is_unique and bool((numbers % 1 == 0).all())


def find_missing_value_code(numbers: pd.Series) -> float | None:
    """Return a conventional code such as -999.99 that is far outside the other values' range."""
    values = numbers.dropna()
    extremes = {values.min(), values.max()} if len(values) else set()
    codes = sorted(filter(_is_conventional_code, extremes))
    reference_values = values[~values.isin(codes)]
    if len(reference_values) < _MIN_REFERENCE_COUNT:
        return None
    low = reference_values.min()
    high = reference_values.max()
    for code in codes:
        if max(low - code, code - high) > high - low > 0 or (code < 0 <= low and code != -9):
            return float(code)
    # A column may have two codes at one end, such as -999 and -99.
    return find_missing_value_code(reference_values) if codes else None


def _is_conventional_code(value: float) -> bool:
    if re.fullmatch(r"-9|-0\.99+|-?(?:99+|9+\.9+)", f"{value:.12g}"):
        return True
    return bool(np.isclose(abs(value), _FILL_VALUES, rtol=1e-6).any())
