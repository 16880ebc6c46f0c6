"""Ready-made models for a table of inputs and a target."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from gpppl.inputs.columns import format_rows
from gpppl.inputs.frames import (
    Inputs,
    convert_to_column,
    read_inputs,
    read_sigma,
    read_targets,
    require_aligned_rows,
)
from gpppl.kernels.algebra import Kernel, Sum, require_kernel
from gpppl.kernels.formulas import Matern52
from gpppl.kernels.parameters import is_symbolic
from gpppl.presets.custom_priors import read_priors
from gpppl.presets.duplicates import find_duplicate_rows
from gpppl.presets.identifiers import drop_identifiers, report_similar_levels
from gpppl.presets.labels import (
    choose_class_likelihood,
    read_binary_labels,
    read_class_labels,
    read_ordinal_labels,
)
from gpppl.presets.likelihoods import (
    LIKELIHOODS,
    PresetLikelihood,
    choose_regression_likelihood,
    get_likelihood,
)
from gpppl.presets.outputs import couple_outputs, has_several_outputs, stack_outputs
from gpppl.presets.row_values import RowValues, read_row_values, require_whole_trials
from gpppl.presets.selection import select_approximation
from gpppl.presets.specification import MeanFunction, ModelSpecification
from gpppl.utils.errors import log
from gpppl.utils.types import Array, ColumnLike, TableLike


def regression(
    X: TableLike,
    y: ColumnLike,
    kernel: Kernel | None = None,
    *,
    sigma: ColumnLike | Kernel | None = None,
    mean: float | MeanFunction | None = None,
    likelihood: str | None = None,
    exposure: ColumnLike | None = None,
    trials: ColumnLike | None = None,
    weights: ColumnLike | None = None,
    censored: ColumnLike | None = None,
    priors: Mapping[str, TensorVariable] | None = None,
) -> pm.Model:
    """Build a model with a latent `f` and an observed `y`, with priors scaled to the data.

    Parameters
    ----------
    X : array-like or table
        The inputs, with a row per observation. Columns hold numbers, dates or labels.
    y : array-like
        The target, of shape (row,). A DataFrame of several outputs, with NaN for gaps, gives a
        coregional model, with an intercept, a scale and a noise per output.
    kernel : Kernel, default Matern52()
        Parameters that it omits get default priors.
    sigma : float, array-like or Kernel, optional
        The known noise sd: one number, 0 included, or one per row. By default it is estimated.
        With a kernel, the noise varies with the inputs: `log_sigma` is a GP with that kernel.
    mean : float or callable, optional
        The mean of f: a number, or a function of the inputs. By default a constant is estimated.
    likelihood : str, optional
        "normal" or "student_t"; for counts "poisson", "negative_binomial", "zero_inflated_poisson",
        "zero_inflated_negative_binomial" or "binomial"; for positive values "gamma" or "weibull";
        for fractions "beta". The default is "binomial" with `trials`, "poisson" with `exposure`,
        and otherwise "normal".
    exposure : float or array-like, optional
        With a log link, the factor that multiplies exp(f) in each row.
    trials : int or array-like, optional
        The number of binomial trials in each row. The default is 1.
    weights : float or array-like, optional
        A row of weight w is the mean of w observations, so normal noise has sd `sigma` / √w.
    censored : array-like, optional
        −1 where the true value is at most y, 0 where it is y, and 1 where it is at least y.
    priors : mapping, optional
        Distributions that replace default priors, by the variable's name, such as
        `{"ls": pm.InverseGamma.dist(5, 20)}`. With a scalar prior, all inputs share one `ls`.

    Returns
    -------
    pymc.Model
        Its results carry its definition, so other functions need no `model=`, unless the kernel
        or the mean holds a Python function.

    Examples
    --------
    >>> X = np.linspace(0, 5, 10)
    >>> model = gpppl.regression(X, np.sin(X), gpppl.ExpQuad())
    >>> [rv.name for rv in model.free_RVs]
    ['ls', 'eta', 'intercept', 'sigma', 'f_weights']
    """
    given = {"exposure": exposure, "trials": trials, "weights": weights, "censored": censored}
    row_arguments = {name: x for name, x in given.items() if x is not None}
    if likelihood is None:
        likelihood = choose_regression_likelihood(row_arguments)
    preset = get_likelihood(likelihood, "regression")
    if has_several_outputs(y):
        if names := [
            x for x, v in {"sigma": sigma, "mean": mean, **given}.items() if v is not None
        ]:
            raise ValueError(f"{names[0]} is for one target, but y has several columns.")
        return _build_output_model(X, y, kernel, preset, priors)
    noise_kernel = None
    if isinstance(sigma, Kernel):
        if not preset.has_noise_scale:
            raise ValueError(
                f"The {likelihood} likelihood has no sigma, so it takes no noise kernel."
            )
        noise_kernel = sigma
        sigma = None
    inputs, kernel, noise_kernel = _read_inputs_and_kernels(X, y, kernel, noise_kernel)
    row_count = len(inputs.values)
    values = read_targets(y, row_count)
    for name, argument in {"sigma": sigma, "mean": mean, **row_arguments}.items():
        if is_symbolic(argument):
            raise TypeError(
                f"{name} must be numbers. For your own priors, use priors= or gpppl.GP."
            )
    for name, argument in {"sigma": sigma, **row_arguments}.items():
        require_aligned_rows(inputs, argument, name)
        require_aligned_rows(y, argument, name, reference_name="y")
    rows = _read_row_arguments(row_arguments, row_count, preset)
    noise = _read_noise(sigma, row_count, preset, rows)
    row_labels = convert_to_column(y, row_count).index
    _require_valid_target(values, row_labels, preset, rows)
    if preset.has_noise_scale and np.ptp(values) == 0 and (noise is None or not noise.any()):
        raise ValueError(f"y is {values[0]:g} in every row, so there is nothing to fit.")
    specification = ModelSpecification(
        inputs,
        values,
        kernel,
        likelihood,
        target=_get_target_name(y),
        sigma=noise,
        mean=_read_mean(mean),
        rows=rows,
        noise_kernel=noise_kernel,
        custom_priors=read_priors(priors),
    )
    if noise is None and preset.drops_duplicates:
        specification = _drop_duplicate_rows(specification, row_labels)
    return select_approximation(specification.assign_priors()).build_model()


def classification(
    X: TableLike,
    y: ColumnLike,
    kernel: Kernel | None = None,
    *,
    positive: Hashable | None = None,
    likelihood: str | None = None,
    priors: Mapping[str, TensorVariable] | None = None,
) -> pm.Model:
    """Build a model with y ~ Bernoulli(sigmoid(f)) for two labels, or a softmax for more.

    Parameters
    ----------
    X : array-like or table
        The inputs, with a row per observation. Columns hold numbers, dates or labels.
    y : array-like
        The labels, of shape (row,), with 2 to 30 distinct values. Ordinal labels are numbers, or
        an ordered `pd.Categorical`.
    kernel : Kernel, default Matern52()
        Parameters that it omits get default priors.
    positive : hashable, optional
        The label that is coded as 1. The default is the later one in sorted order, such as 1, True
        or "yes".
    likelihood : str, optional
        For two labels "logit", the default, or "probit". For more, "softmax", the default, or
        "ordinal", for cumulative logits.
    priors : mapping, optional
        Distributions that replace default priors, as in `regression`.

    Returns
    -------
    pymc.Model
        A model with a latent `f` and an observed `y`, as from `regression`. A softmax has `f_0`,
        `f_1`, … for the labels in sorted order.

    Examples
    --------
    >>> model = gpppl.classification([0, 1, 2, 3], ["no", "no", "yes", "yes"])
    >>> [rv.name for rv in model.free_RVs]
    ['ls', 'eta', 'intercept', 'f_weights']
    """
    inputs, kernel, _ = _read_inputs_and_kernels(X, y, kernel)
    column = convert_to_column(y, len(inputs.values))
    if likelihood is None:
        likelihood = choose_class_likelihood(column)
    get_likelihood(likelihood, "classification")
    if positive is not None and likelihood in ("softmax", "ordinal"):
        raise ValueError(f"positive is for two labels, not for the {likelihood} likelihood.")
    if likelihood == "softmax":
        values, labels = read_class_labels(column)
        log.info(f"The classes of f_0 to f_{len(labels) - 1} are {', '.join(map(repr, labels))}.")
    elif likelihood == "ordinal":
        values, labels = read_ordinal_labels(column)
        log.info(f"The labels are ordered as {' < '.join(map(repr, labels))}.")
    else:
        values, labels = read_binary_labels(column, positive)
        log.info(
            f"The positive class is {labels[1]!r} ({values.sum():.0f} of {len(values)} rows); "
            f"the other is {labels[0]!r}."
        )
    specification = ModelSpecification(
        inputs,
        values,
        kernel,
        likelihood,
        target=_get_target_name(y),
        labels=labels,
        custom_priors=read_priors(priors),
    )
    return select_approximation(specification.assign_priors()).build_model()


def _build_output_model(
    X: TableLike,
    Y: pd.DataFrame,
    kernel: Kernel | None,
    preset: PresetLikelihood,
    priors: Mapping[str, TensorVariable] | None,
) -> pm.Model:
    inputs, kernels = _select_inputs(X, Y, kernel)
    stacked, y = stack_outputs(inputs, Y)
    _require_valid_target(y.to_numpy(), y.index, preset, RowValues())
    specification = ModelSpecification(
        stacked,
        y.to_numpy(),
        couple_outputs(kernels[0], stacked),
        preset.name,
        target=str(y.name),
        custom_priors=read_priors(priors),
        has_outputs=True,
    )
    if preset.drops_duplicates:
        specification = _drop_duplicate_rows(specification, y.index)
    return select_approximation(specification.assign_priors()).build_model()


def _read_inputs_and_kernels(
    X: TableLike, y: ColumnLike, kernel: Kernel | None, noise_kernel: Kernel | None = None
) -> tuple[Inputs, Kernel, Kernel | None]:
    inputs, kernels = _select_inputs(X, y, kernel, noise_kernel)
    kernel, *others = (part.align_to(inputs) for part in kernels)
    return inputs, kernel, others[0] if others else None


def _select_inputs(
    X: TableLike, y: ColumnLike, kernel: Kernel | None, noise_kernel: Kernel | None = None
) -> tuple[Inputs, tuple[Kernel, ...]]:
    """Return the inputs without identifiers, and the kernels, which are not yet aligned to them."""
    kernel = Matern52() if kernel is None else require_kernel(kernel)
    # One sum of both kernels keeps the identifiers that either of them lists.
    combined = Sum((kernel,) if noise_kernel is None else (kernel, noise_kernel))
    if combined.is_symbolic:
        raise TypeError(
            "The kernel holds another model's variables. For your own priors, use priors= or "
            "gpppl.GP."
        )
    inputs = read_inputs(X)
    require_aligned_rows(inputs, y, "y")
    inputs, renumbered = drop_identifiers(inputs, combined)
    report_similar_levels(inputs)
    return inputs, cast(Sum, renumbered).parts


def _get_target_name(y: ColumnLike) -> str:
    name = y.columns[0] if isinstance(y, pd.DataFrame) else getattr(y, "name", None)
    return "y" if name is None else str(name)


def _read_mean(mean: float | MeanFunction | None) -> float | MeanFunction | None:
    if mean is None or callable(mean):
        return mean
    if np.ndim(mean):
        raise ValueError("mean must be one number or a function, so that it extends to new inputs.")
    return float(mean)


def _read_row_arguments(
    arguments: Mapping[str, ColumnLike], row_count: int, preset: PresetLikelihood
) -> RowValues:
    for name in arguments:
        if name not in preset.row_arguments:
            names = [x.name for x in LIKELIHOODS.values() if name in x.row_arguments]
            raise ValueError(
                f"The {preset.name} likelihood does not take {name}. These do: {', '.join(names)}."
            )
    rows = read_row_values(arguments, row_count)
    for code, side in ((-1, "left"), (1, "right")):
        count = np.count_nonzero(rows.censored == code)
        if count == row_count:
            raise ValueError(f"Every row is {side}-censored, so the data give f only a bound.")
        if count:
            log.info(f"{count:,} of {row_count:,} rows are {side}-censored.")
    return rows


def _read_noise(
    sigma: ColumnLike | None, row_count: int, preset: PresetLikelihood, rows: RowValues
) -> Array | None:
    if sigma is None:
        return None
    noise = read_sigma(sigma, row_count).copy()
    if not (preset.has_noise_scale and (preset.allows_zero_noise or noise.all())):
        raise ValueError(f"This sigma has no meaning with the {preset.name} likelihood.")
    if rows.arrays and not noise.all():
        raise ValueError(f"sigma must be positive with {' and '.join(rows.arrays)}.")
    return noise


def _require_valid_target(
    y: Array, row_labels: pd.Index, preset: PresetLikelihood, rows: RowValues
) -> None:
    observed = preset.compute_observed(y, rows)
    name = "y" if observed is y else "weights × y"
    if (invalid := preset.support.find_invalid_rows(observed)).size:
        raise ValueError(
            f"{name} must hold {preset.support.plural}, "
            f"but has {observed[invalid[0]]:g} in {format_rows(row_labels[invalid])}."
        )
    if "trials" not in preset.row_arguments:
        return
    trials = np.broadcast_to(rows.trials, len(y))
    require_whole_trials(trials * rows.weights, row_labels)
    if (invalid := np.flatnonzero(y > trials)).size:
        raise ValueError(
            f"y can't exceed trials, but is {y[invalid[0]]:g} of {trials[invalid[0]]:g} in "
            f"{format_rows(row_labels[invalid])}."
            + " Give each row's number of trials."
            * ("trials" not in rows.arrays)
        )


def _drop_duplicate_rows(
    specification: ModelSpecification, row_labels: pd.Index
) -> ModelSpecification:
    """A copy has the same per-row values too. Censored rows rightly tie at their limit."""
    y = specification.y
    rows = specification.rows
    candidates = np.arange(len(y)) if rows.censored is None else np.flatnonzero(rows.censored == 0)
    if not len(candidates):
        return specification
    keys = np.column_stack([specification.inputs.values, *rows.arrays.values()])
    # Each output has its own resolution and noise.
    outputs = specification.inputs.values[candidates, -1] * specification.has_outputs
    groups = (candidates[outputs == output] for output in np.unique(outputs))
    duplicates = np.concatenate([x[find_duplicate_rows(keys[x], y[x])] for x in groups])
    if not len(duplicates):
        return specification
    has_noise_scale = LIKELIHOODS[specification.likelihood].has_noise_scale
    log.warning(
        f"Dropped {len(duplicates):,} of {len(y):,} rows as exact copies of earlier rows, which "
        f"would drive {'sigma' if has_noise_scale else 'the noise'} towards zero: "
        f"{format_rows(row_labels[duplicates])}."
        + " To keep them, give the known noise as sigma=."
        * has_noise_scale
    )
    kept_rows = np.delete(np.arange(len(y)), duplicates)
    return replace(specification.select_rows(kept_rows), duplicate_count=len(duplicates))
