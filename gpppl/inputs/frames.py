"""Turn users' arrays, tables and dates into validated float arrays, aligned by label."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from gpppl.inputs.columns import EPOCH, ColumnEncoding, encode_column, format_rows
from gpppl.inputs.levels import ColumnLevels, Levels, is_boolean
from gpppl.utils.types import Array, ColumnLike, TableLike

type ColumnNames = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Inputs:
    """Validated inputs, and the encoding of their columns."""

    values: Array
    """Shape (point_count, input_count). Dates are days since 1970, in UTC. Labels are codes."""
    names: ColumnNames | None
    is_date: tuple[bool, ...]
    time_zones: tuple[str | None, ...] = ()
    """Per column: a zone's name, "naive", or None for numbers. Empty if unknown."""
    origins: tuple[int, ...] = ()
    """Per column: the integer that was subtracted to give `values`. Empty if all are zero.

    It is nonzero only where float64 can't resolve the column, as with int64 values near 1.7e18.
    """
    has_default_names: bool = False
    """Whether X was a DataFrame with pandas' default column labels, 0, 1, …"""
    row_index: pd.Index | None = None
    """X's pandas index. It is dropped when `values` is replaced by another number of rows."""
    levels: ColumnLevels = ()
    """Per column: its labels in the order of their codes, or None. Empty if all are None."""
    unseen_labels: Mapping[int, Levels] = field(default_factory=dict)
    """By column: the labels that are not among its levels. Their codes are negative."""

    def __post_init__(self) -> None:
        if self.row_index is not None and len(self.row_index) != len(self.values):
            object.__setattr__(self, "row_index", None)

    @property
    def labels(self) -> list[str]:
        if self.names is not None:
            return [str(name) for name in self.names]
        width = self.values.shape[1]
        return ["x"] if width == 1 else [f"x{column}" for column in range(width)]

    @property
    def column_names(self) -> ColumnNames | None:
        """The labels by which columns are matched: `names`, or pandas' default ones."""
        return tuple(range(len(self.is_date))) if self.has_default_names else self.names

    def get_encoding(self, column: int) -> ColumnEncoding:
        time_zone = self.time_zones[column] if self.time_zones else None
        origin = self.origins[column] if self.origins else 0
        return ColumnEncoding(self.is_date[column], time_zone, origin, self.get_levels(column))

    def get_levels(self, column: int) -> Levels | None:
        """Return the levels of a text, boolean or `category` column, and otherwise None."""
        return self.levels[column] if self.levels else None

    def count_levels(self, column: int) -> int:
        """Return the number of levels, or 0 if the column's values are valid as numbers.

        Those of a boolean column are, since its two levels are at distance 1.
        """
        levels = self.get_levels(column)
        return 0 if levels is None or is_boolean(levels) else len(levels)

    def decode_labels(self, column: int, values: Array) -> Levels:
        """Return the label of each value of a fitted column, which may be a numeric identifier."""
        encoding = self.get_encoding(column)
        if encoding.levels is not None and np.isin(values, range(len(encoding.levels))).all():
            return tuple(encoding.levels[int(code)] for code in values)
        if encoding.is_date:
            return tuple(map(str, convert_to_dates(values + encoding.origin).astype(str)))
        numbers = (int(x) if x.is_integer() else x for x in values.tolist())
        return tuple(number + encoding.origin for number in numbers)

    def require_numbers(self, consumer: str, advice: str = "") -> None:
        """Raise if `consumer`, which needs numbers or dates, would receive level codes."""
        for column, label in enumerate(self.labels):
            if self.count_levels(column):
                raise ValueError(
                    f"{consumer} needs numbers or dates, but column {label!r} is categorical. "
                    f"{advice}".rstrip()
                )

    def replace_values(self, values: Array) -> Self:
        """Return other points, which are already encoded as `self.values` is."""
        return replace(self, values=values, row_index=None, unseen_labels={})

    def select_columns(self, columns: Sequence[int]) -> Inputs:
        def select_fields[T](fields: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(fields[column] for column in columns) if fields else ()

        origins = select_fields(self.origins)
        levels = select_fields(self.levels)
        return Inputs(
            self.values[:, columns],
            self.column_names and select_fields(self.column_names),
            select_fields(self.is_date),
            select_fields(self.time_zones),
            origins if any(origins) else (),
            row_index=self.row_index,
            levels=levels if any(levels) else (),
        )

    def require_zero_origins(self, consumer: str) -> None:
        """Raise if `consumer`, a user's function of X, would see rounded or shifted inputs."""
        # `origins` is empty if all are zero.
        for label, origin in zip(self.labels, self.origins, strict=False):
            if origin:
                raise ValueError(
                    f"{consumer} receives float64 inputs, which can't resolve the values of "
                    f"column {label!r}. Subtract the column's minimum from it first."
                )


def read_inputs(X: TableLike | Inputs, like: Inputs | None = None, label: str = "X") -> Inputs:
    """Validate and encode X, with the columns, time zones and origins of `like` if it is given."""
    if isinstance(X, Inputs):
        return X
    table, names = _convert_to_table(X, label)
    has_default_names = isinstance(X, pd.DataFrame) and names is None
    if like is not None:
        table = _match_columns(table, tuple(table) if has_default_names else names, like, label)
    elif 0 in table.shape:
        raise ValueError(f"{label} is empty.")

    values = np.empty(table.shape)
    encodings = []
    unseen_labels = {}
    for index, (name, column) in enumerate(table.items()):
        column_label = (
            label if names is None and table.shape[1] == 1 else f"{label} column {name!r}"
        )
        expected = None if like is None else like.get_encoding(index)
        values[:, index], encoding = encode_column(column, column_label, expected)
        encodings.append(encoding)
        if like is not None and like.count_levels(index):
            unseen_labels[index] = tuple(column[values[:, index] < 0].drop_duplicates().tolist())
    if like is not None:
        return replace(
            like, values=values, row_index=_get_row_index(X), unseen_labels=unseen_labels
        )
    origins = tuple(encoding.origin for encoding in encodings)
    levels = tuple(encoding.levels for encoding in encodings)
    return Inputs(
        values,
        names,
        is_date=tuple(encoding.is_date for encoding in encodings),
        time_zones=tuple(encoding.time_zone for encoding in encodings),
        origins=origins if any(origins) else (),
        has_default_names=has_default_names,
        row_index=_get_row_index(X),
        levels=levels if any(levels) else (),
    )


def require_aligned_rows(
    reference: object, other: object, name: str, reference_name: str = "X"
) -> None:
    """Raise if two arguments that are paired row by row have different pandas indexes.

    Parameters
    ----------
    reference
        The raw X or its `Inputs`.
    other
        The argument that is paired with it. If either has no index, they pair by position.
    name, reference_name
        The names of `other` and `reference` in the error message.
    """
    expected = _get_row_index(reference)
    actual = _get_row_index(other)
    if expected is None or actual is None or expected.equals(actual):
        return
    expected = expected.to_flat_index()
    actual = actual.to_flat_index()
    differences = [
        f"only {owner} has {format_rows(labels)}"
        for owner, labels in (
            (reference_name, expected.difference(actual, sort=False)),
            (name, actual.difference(expected, sort=False)),
        )
        if len(labels)
    ]
    if differences:
        problem = f"have different row labels: {'; '.join(differences)}"
    elif len(expected) != len(actual):
        problem = f"have {len(expected)} and {len(actual)} rows"
    else:
        problem = "have their rows in different orders"
    raise ValueError(
        f"{reference_name} and {name} {problem}. Align them, as with "
        f"{name}.loc[{reference_name}.index], or pass {name}.to_numpy() to pair rows by position."
    )


def find_columns(required: ColumnNames, available: ColumnNames, label: str) -> list[int] | None:
    """Return the index in `available` of each `required` column. `what` names the table.

    None means that they pair by position: one side has pandas' default labels, 0, 1, …, and the
    other has none of those.
    """
    indices = {name: index for index, name in enumerate(available)}
    missing = [name for name in required if name not in indices]
    if not missing:
        return [indices[name] for name in required]
    if len(missing) == len(required) and (_is_range(required) or _is_range(available)):
        return None
    raise ValueError(f"{label} lacks the input columns {missing}; it has {list(available)}.")


def convert_to_column(y: ColumnLike, row_count: int, label: str = "y") -> pd.Series:
    """Return a vector or a one-column table as a Series, which must have `row_count` entries."""
    table, _ = _convert_to_table(y, label)
    if table.shape[1] != 1:
        raise ValueError(f"{label} must be one column, but has shape {table.shape}.")
    if len(table) != row_count:
        raise ValueError(f"X has {row_count} rows but {label} has {len(table)}.")
    return table.iloc[:, 0]


def read_targets(y: ColumnLike, row_count: int, label: str = "y") -> Array:
    """Validate and encode a numeric column that has `row_count` entries."""
    return encode_column(convert_to_column(y, row_count, label), label, ColumnEncoding())[0]


def read_sigma(sigma: ColumnLike, row_count: int) -> Array:
    """Return a noise standard deviation per row. For a scalar, it is a read-only broadcast."""
    is_scalar = np.asarray(sigma).ndim == 0
    count = 1 if is_scalar else row_count
    values = read_targets(np.full(1, sigma) if is_scalar else sigma, count, "sigma")
    if (values < 0).any():
        raise ValueError(f"sigma is a standard deviation and can't be negative: {values.min():g}.")
    return np.broadcast_to(values, row_count) if is_scalar else values


def convert_to_dates(days: Array) -> pd.DatetimeIndex:
    """Convert days since 1970 to naive dates in UTC, rounded to microseconds."""
    return EPOCH + pd.to_timedelta(np.round(days * 86_400e6), unit="us")


def _get_row_index(data: object) -> pd.Index | None:
    if isinstance(data, Inputs):
        return data.row_index
    if isinstance(data, dict) and any(isinstance(value, pd.Series) for value in data.values()):
        data = pd.DataFrame(data)
    return data.index if isinstance(data, pd.Series | pd.DataFrame) else None


def _is_range(names: Sequence[Hashable]) -> bool:
    return list(names) == list(range(len(names)))


def _convert_to_table(X: TableLike, label: str) -> tuple[pd.DataFrame, ColumnNames | None]:
    if isinstance(X, pd.api.extensions.ExtensionArray):
        X = pd.Series(X)
    if isinstance(X, pd.Series | pd.Index):
        return pd.Series(X).to_frame(), None if X.name is None else (X.name,)
    if isinstance(X, dict):
        X = pd.DataFrame(X)
    if isinstance(X, pd.DataFrame):
        if not X.columns.is_unique:
            raise ValueError(
                f"{label} has two columns named {X.columns[X.columns.duplicated()][0]!r}."
            )
        is_default = isinstance(X.columns, pd.RangeIndex) and _is_range(X.columns)
        return X, None if is_default else tuple(X.columns)
    array = X if isinstance(X, np.ma.MaskedArray) else np.atleast_1d(np.asanyarray(X))
    if array.dtype.kind == "U" and isinstance(X, list | tuple):
        # NumPy would turn the numbers in rows such as [1.5, "a"] into text.
        array = np.array(X, dtype=object)
    if array.ndim > 2:
        raise ValueError(f"{label} must have a row per point, but has shape {array.shape}.")
    return pd.DataFrame(array, copy=False), None


def _match_columns(
    table: pd.DataFrame, names: ColumnNames | None, like: Inputs, label: str
) -> pd.DataFrame:
    if names is not None and like.column_names is not None:
        if (indices := find_columns(like.column_names, names, label)) is not None:
            return table.iloc[:, indices]
    elif names is not None and set(names) == set(range(len(names))) and not _is_range(names):
        raise ValueError(
            f"{label} has the reordered columns {list(names)}, but the fitted inputs have no "
            f"column labels to match. Pass {label}.to_numpy(), with columns in the fitted order."
        )
    if table.shape[1] != len(like.is_date):
        raise ValueError(
            f"{label} has {table.shape[1]} column(s) but the GP has {len(like.is_date)} input(s). "
            "Give a row per point and a column per input."
        )
    return table
