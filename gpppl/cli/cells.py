"""Parse a table column as numbers, dates or labels. Ambiguous cells raise `ValueError`."""

import datetime
import re
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import pandas as pd

from gpppl.inputs.columns import normalize_utc_offsets
from gpppl.inputs.levels import format_label, normalize_label

MISSING_LABEL_MARKERS = ("", "na", "n/a", "nan", "null", "#n/a")
MISSING_VALUE_MARKERS = (
    *MISSING_LABEL_MARKERS,
    *("none", "nat", "n.a.", "missing", "-", "--", "–", "—", "?", ".", "..", "...", "…", ":"),
    *("*" * count for count in range(1, 17)),
)
_BOOLEANS = {"true": "1", "false": "0"}

_TIME_OF_DAY = r"(?:[T ,]+\d{1,2}:\d\d.*)?"
_YEAR_FIRST = rf"\d{{4}}(?:[-/.]\d\d?[-/.]\d\d?{_TIME_OF_DAY}|[-/]\d\d?|-?Q[1-4])"
_YEAR_LAST = rf"(\d\d?)([-/.])(\d\d?)[-/.](\d{{4}}|\d\d)({_TIME_OF_DAY})"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MONTH_NAMED = rf"(?:[a-z]+day,? )?(?:\d+(?:st|nd|rd|th)?[-/. ]+)?{_MONTH}[-/., ]+\d.*"
_DATE = rf"{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAMED}|\d\d?/\d{{4}}"
_UTC_OFFSET = r"\d:\d\d.*?(?:(Z)|([-+])(\d\d?):?(\d\d)?)$"
# "12 kg" and "5%" match, so that they are reported as unreadable. "5th Avenue" does not.
_NUMBER_WITH_UNIT = r"[-+−(<>=~$€£ ]*[.,]?\d[-+\d.,'’ ]*[^\s]{0,6}"


def get_text_cells(column: pd.Series) -> pd.Series:
    """Return the string cells, stripped and NFKC-normalized, without missing-value markers."""
    if column.dtype == object:
        column = column[[isinstance(cell, str) for cell in column]]
    elif not pd.api.types.is_string_dtype(column.dtype):
        column = column[:0]
    text = column.dropna().astype(str).str.strip()
    return text[~text.str.lower().isin(MISSING_VALUE_MARKERS)].str.normalize("NFKC")


def _get_typed_cells(column: pd.Series) -> pd.Series:
    """Return the non-string cells, which Excel or Parquet stored with a type."""
    if column.dtype == object:
        return column[[not isinstance(cell, str) for cell in column]].dropna()
    return column[:0].astype(object) if pd.api.types.is_string_dtype(column) else column.dropna()


def _is_date_cell(typed: pd.Series) -> pd.Series:
    if typed.dtype != object:
        is_date = typed.dtype.kind == "M" or isinstance(typed.dtype, pd.PeriodDtype)
        return pd.Series(is_date, typed.index)
    return typed.map(lambda cell: isinstance(cell, datetime.date)).astype(bool)


def infer_column_kind(column: pd.Series) -> str:
    """Return the majority cell type: 'numbers', 'dates', 'booleans', 'text' or 'empty'."""
    for start in range(0, len(column), 2000):
        sample = column.iloc[start : start + 2000]
        text = get_text_cells(sample)
        typed = _get_typed_cells(sample)
        if len(text) or len(typed):
            break
    else:
        return "empty"
    if len(text) and text.str.lower().isin(_BOOLEANS).all():
        return "booleans"
    is_date = text.str.fullmatch(_DATE, case=False)
    typed_date_count = _is_date_cell(typed).sum()
    date_count = typed_date_count + is_date.sum()
    number_count = len(typed) - typed_date_count
    number_count += text[~is_date].str.fullmatch(_NUMBER_WITH_UNIT).sum()
    if 2 * (date_count + number_count) < len(text) + len(typed):
        return "text"
    return "dates" if date_count > number_count or _has_compact_dates(text, typed) else "numbers"


def _has_compact_dates(text: pd.Series, typed: pd.Series) -> bool:
    digits = pd.concat([text, typed.astype(str)]).astype(str)
    return bool(digits.str.fullmatch(r"(?:1[89]|20)\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])").all())


def convert_serial_dates(numbers: pd.Series) -> pd.Series | None:
    """Convert spreadsheet serial numbers to dates, if the column's name and range indicate them."""
    has_date_name = re.search(r"(?<![a-z])dat(e|um|etime)(?![a-z])", str(numbers.name).lower())
    if not (has_date_name and numbers.count() and numbers.dropna().between(10_000, 80_000).all()):
        return None
    return pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("ms").dt.as_unit("us")


def _raise_cell_error(column: pd.Series, rows: pd.Index, problem: str) -> NoReturn:
    count_suffix = f" ({len(rows) - 1} more like it)" if len(rows) > 1 else ""
    cell = str(column[rows.min()]).strip()
    truncated_cell = cell if len(cell) <= 40 else cell[:40] + "…"
    raise ValueError(
        f"Row {rows.min()}, column {column.name!r}{count_suffix}: {truncated_cell!r} {problem}"
    )


def _parse_numbers(text: pd.Series, decimal: str) -> pd.Series:
    mark = re.escape(decimal)
    group = "[ '’" + ("," if decimal == "." else ".") + "]"
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    text = text.str.replace("−", "-").str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)
    is_valid = text.str.fullmatch(
        rf"[-+]?(?:{integer_part}(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
    )
    normalized = text[is_valid].str.replace(group, "", regex=True).str.replace(decimal, ".")
    return normalized.astype(float).reindex(text.index)


def detect_decimal_marks(column: pd.Series) -> set[str]:
    """Return the decimal marks that maximize the count of cells parsed as numbers."""
    text = get_text_cells(column)
    text = text[text.str.contains("[.,]")]
    counts = {mark: _parse_numbers(text, mark).count() for mark in ".,"}
    return {mark for mark, count in counts.items() if count == max(counts.values())}


def parse_numbers_leniently(column: pd.Series) -> pd.Series:
    """Parse with the decimal mark that fits more cells. Unparsable cells become NaN."""
    text = get_text_cells(column.astype(str))
    point = _parse_numbers(text, ".")
    comma = _parse_numbers(text, ",")
    return (comma if comma.count() > point.count() else point).reindex(column.index)


def read_numbers(column: pd.Series, resolve_decimal_mark: Callable[[str], str | None]) -> pd.Series:
    """Parse `column` as floats, with NaN for missing values.

    `resolve_decimal_mark` returns the mark for an ambiguous cell such as 1,234, or None. It is
    called only if the column's other cells do not determine the mark.
    """
    text = get_text_cells(column)
    typed = _get_typed_cells(column)
    if text.str.lower().isin(_BOOLEANS).all():
        text = text.str.lower().replace(_BOOLEANS)
    point = _parse_numbers(text, ".")
    comma = _parse_numbers(text, ",")
    parsed = comma if comma.count() > point.count() else point
    ambiguous_rows = text.index[(point - comma).abs() > 0]
    if len(ambiguous_rows) and point.count() == comma.count():
        if (mark := resolve_decimal_mark(text[ambiguous_rows[0]])) is None:
            interpretations = f"{point[ambiguous_rows[0]]:g} or {comma[ambiguous_rows[0]]:g}"
            _raise_cell_error(
                column,
                ambiguous_rows[:1],
                f"could be {interpretations}. Give --decimal point or comma.",
            )
        parsed = point if mark == "." else comma
    if typed.dtype.kind == "m":
        typed = typed / pd.Timedelta(days=1)
    typed = pd.to_numeric(typed.astype(object).mask(_is_date_cell(typed)), errors="coerce")
    numbers = pd.concat([parsed, typed.astype(float)])
    if len(invalid_rows := numbers.index[~np.isfinite(numbers)]):
        _raise_cell_error(
            column, invalid_rows, "is not a finite number. Correct the cell, or empty it."
        )
    return numbers.reindex(column.index).rename(column.name)


def read_dates(column: pd.Series, day_first: bool | None) -> pd.Series:
    """Parse `column` as dates, keeping time zones. `day_first` is None if the order is unknown."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    text = get_text_cells(column)
    typed = _get_typed_cells(column)
    if not _is_date_cell(typed).all() or typed.dtype == object:
        text = pd.concat([text, typed.astype(str)]).astype(str)
        typed = typed[:0]
    is_date = text.str.fullmatch(rf"{_DATE}|\d{{8}}", case=False)
    if len(two_digit_year_rows := text.index[is_date & ~text.str.contains(r"\d{4}")]):
        _raise_cell_error(
            column, two_digit_year_rows, "doesn't give the century. Write years with four digits."
        )
    text = normalize_utc_offsets(_convert_to_year_first(column, text, day_first)).where(is_date)
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    # Only non-ISO formats go to the lenient parser, which would read 2024-13-01 as January 13.
    non_iso_text = text[dates.isna() & ~text.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)", na=True)]
    dates = dates.fillna(pd.to_datetime(non_iso_text, format="mixed", utc=True, errors="coerce"))
    if len(invalid_rows := dates.index[dates.isna()]):
        _raise_cell_error(
            column, invalid_rows, "is not a date such as 2024-01-31. Correct the cell, or empty it."
        )
    if len(typed):
        dates = pd.to_datetime(typed).dt.as_unit("us")
    else:
        dates = _restore_time_zones(column, text, dates.dt.as_unit("us"))
    return dates.reindex(column.index).rename(column.name)


def _restore_time_zones(column: pd.Series, text: pd.Series, utc_dates: pd.Series) -> pd.Series:
    parts = text.str.extract(_UTC_OFFSET)
    has_zone = parts.notna().any(axis=1)
    if text.empty or not has_zone.all():
        is_local_time = ~has_zone & text.str.contains(":")
        if has_zone.any() and is_local_time.any():
            _raise_cell_error(
                column, text.index[is_local_time], "has no time zone, unlike other rows."
            )
        return utc_dates.dt.tz_localize(None)
    magnitudes = parts[[2, 3]].astype(float).fillna(0) @ [60, 1]
    offsets = magnitudes.mask(parts[1] == "-", -magnitudes)
    groups = [
        group.dt.tz_convert(datetime.timezone(datetime.timedelta(minutes=offset)))
        for offset, group in utc_dates.groupby(offsets)
    ]
    return groups[0] if len(groups) == 1 else pd.concat(group.astype(object) for group in groups)


def detect_day_first(column: pd.Series) -> bool | None:
    """Return whether dates such as 01/02/2024 are day-first, or None if all are ambiguous."""
    parts = get_text_cells(column).str.extract(f"^{_YEAR_LAST}$").dropna(subset=0)
    day_first_count, month_first_count = ((parts[i].astype(int) > 12).sum() for i in (0, 2))
    # Dot-separated dates are day-first by convention.
    if day_first_count > month_first_count or (len(parts) and (parts[1] == ".").all()):
        return True
    return False if month_first_count else None


def _convert_to_year_first(column: pd.Series, text: pd.Series, day_first: bool | None) -> pd.Series:
    parts = text.str.extract(f"^{_YEAR_LAST}$").dropna(subset=0)
    if parts.empty:
        return text
    ambiguous_rows = parts.index[parts[0].astype(int) != parts[2].astype(int)]
    if day_first is None and len(ambiguous_rows):
        advice = "could have the day or the month first. Give --dates day-first or month-first."
        _raise_cell_error(column, ambiguous_rows[:1], advice)
    day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
    iso = parts[3] + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4].fillna("")
    return iso.reindex(text.index).fillna(text)


def read_labels(column: pd.Series) -> pd.Series:
    """Parse `column` as labels. Differences of case, spacing or a final dot are ignored."""
    text = column.dropna().map(lambda cell: " ".join(format_label(cell).split())).astype(str)
    text = text[~text.str.lower().isin(MISSING_LABEL_MARKERS)]
    return text.groupby(text.map(normalize_label)).transform("first").reindex(column.index)
