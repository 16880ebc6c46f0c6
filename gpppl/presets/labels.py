"""Encode the labels of a classification target as indices."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from gpppl.inputs.columns import format_rows
from gpppl.utils.types import Array

type Label = int | float | str

MAX_CLASSES = 30
"""Each class adds a GP, with its own factorization and stored draws."""
MAX_ORDINAL_LABELS = 50
"""Each label adds a cutpoint, and the sampler takes finite differences in each of those."""


def choose_class_likelihood(column: pd.Series) -> str:
    """Return the name of the default likelihood for these labels."""
    labels = list_labels(column)
    if len(labels) <= 2:
        return "logit"
    if any(isinstance(label, float) and label % 1 for label in labels):
        raise ValueError(
            f"y has {len(labels):,} values with fractions ({format_labels(labels)}). "
            'Use regression for a measurement, or likelihood="softmax" if they are labels.'
        )
    return "softmax"


def read_binary_labels(
    column: pd.Series, positive: Hashable | None
) -> tuple[Array, tuple[Label, ...]]:
    """Return y as zeros and ones, and the negative and positive labels."""
    labels = list_labels(column)
    if len(labels) != 2:
        raise ValueError(f"y must hold two labels, but has {len(labels)}: {format_labels(labels)}.")
    if positive is not None:
        if positive not in labels:
            raise ValueError(f"positive={positive!r} is not one of y's labels, {labels}.")
        labels.sort(key=lambda label: label == positive)
    return encode_labels(column, labels)


def read_class_labels(column: pd.Series) -> tuple[Array, tuple[Label, ...]]:
    """Return each row's index among the labels that occur, and those labels."""
    labels = list_labels(column)
    if len(labels) == 1:
        raise ValueError(f"y is {labels[0]!r} in every row, so there is nothing to fit.")
    if len(labels) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(labels):,} labels ({format_labels(labels)}), and the limit is "
            f"{MAX_CLASSES}. Merge the rare labels, or use regression if y is a measurement."
        )
    return encode_labels(column, labels)


def read_ordinal_labels(column: pd.Series) -> tuple[Array, tuple[Label, ...]]:
    """Return each row's index among the labels, and the labels from the lowest to the highest."""
    labels = list_labels(column)
    if len(labels) == 1:
        raise ValueError(f"y is {labels[0]!r} in every row, so there is nothing to fit.")
    if _is_ordered(column):
        labels = column.cat.categories.tolist()
    elif not all(isinstance(label, int | float) for label in labels):
        raise ValueError(
            f"The ordinal likelihood needs the order of y's labels ({format_labels(labels)}). "
            "Give y as numbers, or as pd.Categorical(y, categories=[lowest, …], ordered=True)."
        )
    elif not (np.array(labels, dtype=float) % 1).any():
        labels = np.array(labels).astype(int).tolist()
    if not 3 <= len(labels) <= MAX_ORDINAL_LABELS:
        advice = (
            "Use the logit likelihood" if len(labels) < 3 else "Merge labels, or use regression"
        )
        raise ValueError(
            f"The ordinal likelihood needs 3 to {MAX_ORDINAL_LABELS} labels, "
            f"but y has {len(labels):,}. {advice}."
        )
    return encode_labels(column, labels)


def list_labels(column: pd.Series) -> list[Hashable]:
    """Return the labels that occur: in the order of an ordered categorical, or else sorted."""
    if column.isna().any():
        raise ValueError(
            f"y is missing in {format_rows(column.index[column.isna()])}. Drop those rows."
        )
    labels = [x.item() if isinstance(x, np.generic) else x for x in column.unique()]
    return sorted(
        labels,
        key=column.cat.categories.tolist().index if _is_ordered(column) else _compute_sort_key,
    )


def encode_labels(column: pd.Series, labels: list[Hashable]) -> tuple[Array, tuple[Label, ...]]:
    """Return each row's index in `labels`, and `labels` in a form that JSON can store."""
    indices = np.zeros(len(column))
    for index, label in enumerate(labels[1:], 1):
        indices[(column == label).to_numpy(dtype=bool)] = index
    return indices, tuple(x if isinstance(x, int | float | str) else str(x) for x in labels)


def format_labels(labels: list[Hashable]) -> str:
    """Return the first few labels, for a message."""
    return ", ".join(map(repr, labels[:5])) + ", …" * (len(labels) > 5)


def _is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)


def _compute_sort_key(label: Hashable) -> tuple[int, float, str]:
    """Sort numbers before text, and text without regard to case."""
    if isinstance(label, int | float):
        return 0, label, ""
    return 1, 0, str(label).casefold() + str(label)
