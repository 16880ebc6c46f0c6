"""Convert one pandas column of numbers, dates, durations or labels to floats."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpppl.inputs.levels import Levels, encode_labels, format_labels, infer_levels, is_boolean
from gpppl.utils.types import Array, BoolArray

EPOCH = pd.Timestamp(0, unit="s")
DAY = pd.Timedelta(days=1)
NAIVE = "naive"
"""The time zone of a date column that has none."""
_MIXED_ZONES = "several time zones"
_MAX_ROUNDING = 1e-3
"""The float64 spacing, relative to a column's median gap, above which it gets an origin."""
_NAMED_OFFSET = re.compile(
    r"\s*(?<![a-z])(?:GMT|UTC|UT)(?:\s*([-+−])\s*(\d\d?)(?::?(\d\d))?)?(?:\s*\(.*\))?\s*$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ColumnEncoding:
    """How a column maps to floats. `time_zone` is None for numbers, or if it is unknown."""

    is_date: bool = False
    time_zone: str | None = None
    origin: int = 0
    levels: Levels | None = None
    """The labels of a categorical column. The value of a row is its label's index in them."""


def format_rows(rows: Iterable[Hashable]) -> str:
    """Return 'row 3' or 'rows 3, 5 and 20 more', for error messages."""
    rows = list(rows)
    listed = ", ".join(str(row) for row in rows[:5])
    remainder = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"row{'s' if len(rows) > 1 else ''} {listed}{remainder}"


def normalize_utc_offsets(text: pd.Series) -> pd.Series:
    """Rewrite a trailing 'GMT+2', 'UTC+02:00' or 'UTC' as an ISO 8601 offset.

    dateutil, and so pandas, gives 'GMT+2' the POSIX sign: two hours behind UTC.
    """

    def format_offset(match: re.Match[str]) -> str:
        sign, hours, minutes = match.groups(default="0")
        return f"{'-' if sign in '-−' else '+'}{int(hours):02}:{int(minutes):02}"

    return text.str.replace(_NAMED_OFFSET, format_offset, regex=True)


def encode_column(
    column: pd.Series, label: str, encoding: ColumnEncoding | None = None
) -> tuple[Array, ColumnEncoding]:
    """Convert `column` to finite floats, in `encoding` or else in one that is inferred."""
    column = _unwrap_ordered_numbers(column)
    kind = "floating" if column.dtype.kind in "fiu" else pd.api.types.infer_dtype(column)
    if encoding is None and (levels := infer_levels(column, kind, label)) is not None:
        encoding = ColumnEncoding(levels=levels)
    if encoding is not None and encoding.levels is not None:
        if kind == "categorical" or not is_boolean(encoding.levels):
            return _encode_categories(column, encoding.levels, label), encoding
    elif kind == "categorical":
        raise ValueError(
            f"{label} is categorical, but must hold numbers or dates. Use .astype(float) if its "
            "labels are measurements."
        )
    if kind == "period":
        column = column.astype(pd.array(column).dtype).dt.to_timestamp()
        kind = "datetime64"
    expects_date = encoding is not None and encoding.is_date
    is_date = kind.startswith("date") or (expects_date and kind == "string")
    if encoding is not None and is_date != expects_date and len(column):
        kinds = ("numbers", "dates")
        raise ValueError(f"{label} holds {kinds[is_date]}, but must hold {kinds[expects_date]}.")
    if column.dtype != np.float64:  # For floats, the later test covers NaN.
        _require_finite(column.notna().to_numpy(), column, label)

    time_zone = None
    ticks_per_unit = 1
    if is_date:
        dates, time_zone = _parse_dates(column, label, encoding.time_zone if encoding else None)
        _require_finite(dates.notna().to_numpy(), column, label)
        numbers = dates.astype("int64").to_numpy()
        ticks_per_unit = DAY // pd.Timedelta(1, unit=dates.dt.unit)
    else:
        numbers = _parse_numbers(column, kind, label)
        _require_finite(np.isfinite(numbers), column, label)
    if encoding is None:
        encoding = ColumnEncoding(
            is_date, time_zone, _choose_origin(numbers, ticks_per_unit, label)
        )
    return _subtract_origin(numbers, encoding.origin, ticks_per_unit), encoding


def _require_finite(is_finite: BoolArray, column: pd.Series, label: str) -> None:
    if not is_finite.all():
        raise ValueError(
            f"{label} is missing or infinite in {format_rows(column.index[~is_finite])}. "
            "Drop or fill those rows."
        )


def _unwrap_ordered_numbers(column: pd.Series) -> pd.Series:
    """Only ordered categories that are themselves numbers or dates have distances."""
    dtype = column.dtype
    is_ordered = isinstance(dtype, pd.CategoricalDtype) and dtype.ordered
    return (
        column.astype(object) if is_ordered and dtype.categories.dtype.kind in "fiuMm" else column
    )


def _encode_categories(column: pd.Series, levels: Levels, label: str) -> Array:
    _require_finite(column.notna().to_numpy(), column, label)
    has_text_levels = all(isinstance(level, str) for level in levels)
    if has_text_levels and len(column) and column.dtype.kind in "fiub":
        raise ValueError(
            f"{label} holds numbers, but must hold labels as text: {format_labels(levels)}."
        )
    index, labels = column.factorize()
    return encode_labels(labels.tolist(), levels)[index]


def _parse_numbers(column: pd.Series, kind: str, label: str) -> Array:
    """Integer columns stay integers, so that an origin can be subtracted exactly."""
    if kind == "complex":
        raise ValueError(f"{label} must hold real numbers, not complex ones.")
    numbers = column
    if kind.startswith("timedelta"):
        numbers = pd.to_timedelta(column) / DAY
    elif column.dtype.kind not in "fiub":
        numbers = pd.to_numeric(column, errors="coerce")
        if (is_invalid := numbers.isna()).any():
            raise ValueError(
                f"{label} must hold numbers or dates, but row {column.index[is_invalid][0]} "
                f"has {column[is_invalid].iloc[0]!r}. Correct it, or convert an input that holds "
                'labels with .astype("category").'
            )
    return numbers.to_numpy(dtype={"i": "int64", "u": "uint64"}.get(numbers.dtype.kind, "float64"))


def _parse_dates(column: pd.Series, label: str, expected_zone: str | None) -> tuple[pd.Series, str]:
    """Return naive dates in UTC, and the column's time zone."""
    if pd.api.types.infer_dtype(column) == "string":
        column = normalize_utc_offsets(column.astype(str))
    dates = pd.to_datetime(column, utc=True, format="ISO8601").dt.tz_localize(None)
    zone = _get_time_zone(column, label)
    if expected_zone is None or column.empty or (zone == NAIVE) == (expected_zone == NAIVE):
        return dates, zone
    if expected_zone == NAIVE:
        raise ValueError(
            f"{label} has a time zone ({zone}), but the fitted dates have none. "
            "Convert it to their local time, then call .tz_localize(None)."
        )
    try:
        return dates.dt.tz_localize(expected_zone).dt.tz_convert(None), zone
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"{label} has no time zone, and can't be localized to that of the fitted dates "
            f"({expected_zone}). Give it one with .tz_localize."
        ) from error


def _get_time_zone(column: pd.Series, label: str) -> str:
    if column.dtype.kind == "M":
        time_zones = [column.dt.tz]
    else:
        time_zones = [pd.Timestamp(value).tz for value in column.unique()]
    names = {NAIVE if zone is None else str(zone) for zone in time_zones}
    if NAIVE in names and len(names) > 1:
        raise ValueError(f"{label} mixes dates that have a time zone with dates that have none.")
    return names.pop() if len(names) == 1 else _MIXED_ZONES


def _choose_origin(numbers: Array, ticks_per_unit: int, label: str) -> int:
    """Return zero, unless rounding to float64 would distort the gaps between the values."""
    if numbers.dtype.kind == "f" or np.abs(numbers.astype(float)).max() < 2**52:
        return 0
    distinct = np.unique(numbers)
    if len(distinct) == 1:
        return 0
    rounded = distinct / ticks_per_unit
    gaps = np.diff(rounded)
    if gaps.all() and np.spacing(np.abs(rounded).max()) <= _MAX_ROUNDING * np.median(gaps):
        return 0
    origin = int(distinct[len(distinct) // 2]) // ticks_per_unit
    if not np.diff(_subtract_origin(distinct, origin, ticks_per_unit)).all():
        raise ValueError(
            f"{label} has distinct values that float64 can't distinguish over the column's range. "
            "Round them to a coarser unit."
        )
    return origin


def _subtract_origin(numbers: Array, origin: int, ticks_per_unit: int) -> Array:
    if origin and numbers.dtype.kind != "f":
        # Python integers neither overflow nor round.
        return (numbers.astype(object) - origin * ticks_per_unit).astype(float) / ticks_per_unit
    if not origin:
        return numbers / ticks_per_unit
    rounded_origin = float(origin)
    return numbers / ticks_per_unit - rounded_origin - (origin - int(rounded_origin))
