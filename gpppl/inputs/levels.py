"""Convert a categorical column to level codes.

A fitted level's code is its index in the column's levels. Any other label gets a negative code
that depends on the label alone, so two unseen labels differ, and each has one code in every call.
"""

import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from gpppl.utils.types import Array

type Levels = tuple[Hashable, ...]
type ColumnLevels = tuple[Levels | None, ...]
"""Per column: its levels, or None unless it is categorical. Empty if no column is categorical."""

BOOLEAN_LEVELS = (False, True)
_MIN_IDENTIFIER_FRACTION = 0.9
"""Above this ratio of levels to rows, a column is an identifier, with a few repeated labels."""


def infer_levels(column: pd.Series, kind: str, label: str) -> Levels | None:
    """Return the levels of a column whose `infer_dtype` is `kind`; None for numbers and dates.

    They are in the order of a `category` column's categories, and otherwise sorted.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return tuple(column.cat.remove_unused_categories().cat.categories.tolist())
    if kind == "boolean":
        return BOOLEAN_LEVELS
    if kind != "string":
        return None
    labels = pd.Series(column.dropna().unique(), dtype=str)
    if labels.str.match(r"\d{4}-\d\d-\d\d").all():
        raise ValueError(
            f"{label} must hold numbers or dates, but holds dates as text. Convert it with "
            'pd.to_datetime, or with .astype("category") if its values are labels.'
        )
    # Digit strings are labels, such as subject numbers. Other numeric text is a measurement.
    is_number = pd.to_numeric(labels, errors="coerce").notna()
    if is_number.mean() > 0.5 and not labels.str.fullmatch(r"\d+").all():
        return None
    return tuple(sorted(labels))


def is_boolean(levels: Levels | None) -> bool:
    """Return whether these are the levels of a boolean column, whose codes are also its values."""
    return levels == BOOLEAN_LEVELS and all(isinstance(level, bool) for level in levels)


def is_identifier(level_count: int, row_count: int) -> bool:
    """Return whether a column of labels identifies rows, instead of grouping them."""
    return level_count > _MIN_IDENTIFIER_FRACTION * row_count


def encode_labels(labels: Sequence[Hashable], levels: Levels) -> Array:
    """Return the code of each of `labels`."""
    codes = dict(zip(levels, range(len(levels)), strict=True))
    pairs = zip(labels, _compute_unseen_codes(labels), strict=True)
    return np.array([codes.get(label, unseen_code) for label, unseen_code in pairs], dtype=float)


def convert_codes(points: Array, old: ColumnLevels, new: ColumnLevels) -> Array:
    """Convert the categorical columns of `points` from codes of `old` levels to codes of `new`."""
    if old == new:
        return points
    converted = points.copy()
    for column, (old_levels, new_levels) in enumerate(zip(old, new, strict=False)):
        if old_levels is not None and new_levels is not None:
            labels = [*old_levels, *new_levels]
            codes = dict(
                zip(
                    encode_labels(labels, old_levels),
                    encode_labels(labels, new_levels),
                    strict=True,
                )
            )
            converted[:, column] = [codes.get(code, code) for code in points[:, column]]
    return converted


def normalize_label(label: Hashable) -> str:
    """Return a label as text, without differences of case, spacing, Unicode or a final dot."""
    text = " ".join(unicodedata.normalize("NFKC", format_label(label)).split()).casefold()
    return text.removesuffix(".") or text


def format_label(label: Hashable) -> str:
    """Return a label as text. The float 3.0 is the label 3."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def format_labels(labels: Iterable[Hashable]) -> str:
    """Return "'a', 'b' and 20 more", for messages."""
    labels = list(labels)
    remainder = f" and {len(labels) - 5} more" if len(labels) > 5 else ""
    return ", ".join(map(repr, labels[:5])) + remainder


def _compute_unseen_codes(labels: Sequence[Hashable]) -> Array:
    """Return 48-bit hashes as negative integers, which float64 holds exactly."""
    text = np.array([format_label(label) for label in labels], dtype=object)
    return -1.0 - (pd.util.hash_array(text) >> np.uint64(16)).astype(float)
