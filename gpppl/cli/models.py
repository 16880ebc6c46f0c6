"""Turn the options and the columns of `gpppl fit` into ready-made models."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

import gpppl
from gpppl.cli.cells import parse_numbers_leniently
from gpppl.cli.tables import Table
from gpppl.kernels.algebra import Kernel
from gpppl.presets.custom_priors import UnknownPriorError
from gpppl.presets.labels import format_labels
from gpppl.presets.likelihoods import LIKELIHOODS, choose_regression_likelihood
from gpppl.presets.row_values import ROW_ARGUMENT_NAMES

type ModelBuilder = Callable[..., pm.Model]
"""It takes `X`, `kernel=` and `priors=`."""


def get_row_columns(options: Namespace) -> dict[str, str]:
    """Return the column that each of --exposure, --trials, --weights and --censored names."""
    names = {argument: getattr(options, argument) for argument in ROW_ARGUMENT_NAMES}
    return {argument: name for argument, name in names.items() if name is not None}


def read_row_column(table: Table, argument: str, name: str) -> pd.Series:
    """Return the column `name`, for the per-row `argument`. Censoring may be in words."""
    has_words = argument == "censored" and table.infer_kind(name) == "text"
    return table.read_column(name, "text" if has_words else "numbers")


def read_target(table: Table, name: str, options: Namespace) -> pd.Series:
    """Return the target column as numbers or as labels."""
    kind = table.infer_kind(name)
    labels = table.read_column(name, "text")
    has_two_labels = labels.nunique() == 2
    has_classes = options.order or options.likelihood == "softmax"
    if kind == "booleans" or (has_classes and kind != "numbers"):
        return labels
    if kind == "text" and not has_two_labels and parse_numbers_leniently(labels).count():
        # The error then names the first cell that is not a number.
        return table.read_column(name, "numbers")
    try:
        return table.read_column(name)
    except ValueError:
        # Two labels may look like numbers, as "<=50K" and ">50K" do.
        if not has_two_labels:
            raise
        return labels


def choose_model_builder(
    y: pd.Series | pd.DataFrame, row_arguments: Mapping[str, pd.Series], options: Namespace
) -> tuple[ModelBuilder, str]:
    """Validate `y`. Return a function that builds a model, and the likelihood's name."""
    if y.ndim == 1 and pd.api.types.infer_dtype(y).startswith("date"):
        raise ValueError(f"The target {y.name!r} holds dates. It must hold numbers or labels.")
    likelihood = options.likelihood or _choose_likelihood(y, row_arguments, options)
    is_regression = LIKELIHOODS[likelihood].task == "regression"
    if y.ndim > 1 and not is_regression:
        raise ValueError(f"The {likelihood} likelihood takes one --target.")
    is_ordinal = likelihood == "ordinal"
    if options.positive is not None and likelihood not in ("logit", "probit"):
        raise ValueError(
            f"--positive is for classification with two labels, not the {likelihood} likelihood."
        )
    if options.order and not is_ordinal:
        raise ValueError(f"--order is for the ordinal likelihood, not for {likelihood}.")
    if options.noise_kernel is not None and not LIKELIHOODS[likelihood].has_noise_scale:
        raise ValueError(f"--noise-kernel is for normal or student_t noise, not for {likelihood}.")
    if is_regression:
        for _, column in pd.DataFrame(y).items():
            _require_support(column.dropna(), likelihood, has_weights="weights" in row_arguments)
        arguments = {"likelihood": likelihood, "mean": options.mean, **row_arguments}
        return partial(gpppl.regression, y=y, **arguments), likelihood
    if names := [*row_arguments, *["mean"] * (options.mean is not None)]:
        advice = " For zeros and ones, give --likelihood binomial." * (y.nunique() == 2)
        raise ValueError(
            f"--{names[0]} is for regression, not the {likelihood} likelihood.{advice}"
        )
    if y.dtype.kind == "f" and (y % 1 == 0).all():
        y = y.astype(int)
    if is_ordinal or likelihood == "softmax":
        y = _order_labels(y, options.order) if is_ordinal else y
        return partial(gpppl.classification, y=y, likelihood=likelihood), likelihood
    labels = y.unique().tolist()
    if len(labels) != 2:
        label_list = ", ".join(map(str, labels[:5])) + ", …" * (len(labels) > 5)
        raise ValueError(
            f"The {likelihood} likelihood needs two labels, but {y.name!r} has {len(labels)}: "
            f"{label_list}."
        )
    labels_by_key = {str(label).casefold(): label for label in labels}
    positive = options.positive and labels_by_key.get(options.positive.casefold(), options.positive)
    return partial(gpppl.classification, y=y, likelihood=likelihood, positive=positive), likelihood


def _choose_likelihood(
    y: pd.Series, row_arguments: Mapping[str, pd.Series], options: Namespace
) -> str:
    if options.order:
        return "ordinal"
    if y.ndim > 1:
        return "normal"
    if y.dtype.kind != "f" and y.nunique() > 2:
        return "softmax"
    is_binary = y.nunique() == 2 and not row_arguments.keys() - {"weights"}
    return (
        "logit" if is_binary or y.dtype.kind != "f" else choose_regression_likelihood(row_arguments)
    )


def _require_support(y: pd.Series, likelihood: str, has_weights: bool) -> None:
    if y.dtype.kind != "f":
        raise ValueError(f"The {likelihood} likelihood needs numbers, but {y.name!r} holds text.")
    support = LIKELIHOODS[likelihood].support
    # A weighted count is a mean, and `regression` checks its total.
    if support.is_count and has_weights:
        return
    if len(invalid := y.iloc[support.find_invalid_rows(y.to_numpy())]):
        raise ValueError(
            f"Row {invalid.index[0]}, column {y.name!r}: {invalid.iloc[0]:g} is not "
            f"{support.singular}."
        )


def _order_labels(y: pd.Series, order: list[str] | None) -> pd.Series:
    """Return `y` as numbers or as an ordered categorical. `order` matches in any letter case."""
    labels = y.unique().tolist()
    if not order:
        if y.dtype.kind in "fi":
            return y
        raise ValueError(
            f"Give the labels of {y.name!r} from the lowest to the highest, as --order A B C. "
            f"They are {format_labels(labels)}."
        )
    labels_by_key = {str(label).casefold(): label for label in labels}
    categories = [labels_by_key.get(text.strip().casefold(), text) for text in order]
    if missing := [label for label in labels if label not in categories]:
        raise ValueError(f"--order lacks these labels of {y.name!r}: {format_labels(missing)}.")
    if len(set(categories)) < len(categories):
        raise ValueError("--order names a label twice.")
    return y.astype(pd.CategoricalDtype(categories, ordered=True))


def build_models(
    build_model: ModelBuilder,
    X: pd.DataFrame,
    kernels: Mapping[str, Kernel],
    priors: Mapping[str, TensorVariable],
) -> dict[str, pm.Model]:
    """Build a model per kernel. Each prior goes to those that have its variable, and one must."""
    models = {}
    errors = {}
    for name, kernel in kernels.items():
        try:
            models[name] = build_model(X, kernel=kernel, priors=priors)
        except UnknownPriorError as error:
            errors[name] = error
    unused_names = [x for x in priors if all(x in e.unknown_names for e in errors.values())]
    if unused_names and not models:
        variable_names = [x for error in errors.values() for x in error.variable_names]
        raise UnknownPriorError(unused_names, list(dict.fromkeys(variable_names)))
    for name in errors:
        unknown_names = errors[name].unknown_names
        known_priors = {x: prior for x, prior in priors.items() if x not in unknown_names}
        print(f"{name} has no {', '.join(unknown_names)}, so --prior does not set it there.")
        models[name] = build_model(X, kernel=kernels[name], priors=known_priors)
    return {name: models[name] for name in kernels}
