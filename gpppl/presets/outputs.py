"""Several outputs as one GP: a row per observed value, and a last input that names its output."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from gpppl.inputs.frames import Inputs, read_inputs, read_targets
from gpppl.inputs.levels import Levels, format_label, format_labels
from gpppl.kernels.algebra import Constant, Kernel, Sum
from gpppl.kernels.approximations import map_leaves
from gpppl.kernels.categorical import Coregion
from gpppl.presets.default_priors import choose_kernel_priors, choose_priors
from gpppl.presets.distributions import Prior
from gpppl.presets.identifiers import renumber_columns
from gpppl.presets.priors import ModelPriors, Reference
from gpppl.utils.types import Array, TableLike

OUTPUT_COLUMN = "output"
"""The name of the added input, and of the dimension of each per-output variable."""
OUTPUT_INDEX = "output_index"
"""The name of the `pm.Data` that holds each row's output."""
_MAX_DEFAULT_RANK = 2
_MIN_VALUE_COUNT = 2


def has_several_outputs(y: object) -> bool:
    """Return whether `y` is a DataFrame with more than one column."""
    return isinstance(y, pd.DataFrame) and y.shape[1] > 1


def stack_outputs(inputs: Inputs, Y: pd.DataFrame) -> tuple[Inputs, pd.Series]:
    """Return the inputs and the value of each cell of `Y` that is not missing, by output."""
    if len(Y) != len(inputs.values):
        raise ValueError(f"X has {len(inputs.values)} rows but y has {len(Y)}.")
    if not Y.columns.is_unique:
        raise ValueError(f"y has two columns named {Y.columns[Y.columns.duplicated()][0]!r}.")
    if OUTPUT_COLUMN in inputs.labels:
        raise ValueError(f"With several outputs, X can't have a column named {OUTPUT_COLUMN!r}.")
    points = []
    values = []
    for code, (name, column) in enumerate(Y.items()):
        is_observed = column.notna().to_numpy()
        observed = column[is_observed]
        numbers = read_targets(observed, len(observed), f"y column {name!r}")
        if len(np.unique(numbers)) < _MIN_VALUE_COUNT:
            raise ValueError(f"y column {name!r} needs at least two different values.")
        points.append(np.column_stack([inputs.values[is_observed], np.full(len(observed), code)]))
        values.append(pd.Series(numbers, observed.index))
    width = inputs.values.shape[1]
    stacked = Inputs(
        np.vstack(points),
        (*(inputs.column_names or inputs.labels), OUTPUT_COLUMN),
        (*inputs.is_date, False),
        (*inputs.time_zones, None),
        inputs.origins and (*inputs.origins, 0),
        levels=(*(inputs.levels or [None] * width), tuple(Y.columns)),
    )
    return stacked, pd.concat(values).rename(", ".join(map(str, Y.columns)))


def couple_outputs(kernel: Kernel, stacked: Inputs) -> Kernel:
    """Multiply each summand by a `Coregion` over the outputs, unless it already has one."""
    width = stacked.values.shape[1] - 1

    def exclude_output(leaf: Kernel) -> Kernel:
        if leaf.is_constant or leaf.active_dims or leaf.active_names:
            return leaf
        return leaf.replace(active_dims=tuple(range(width)))

    # A negative position would otherwise count from the output column.
    kernel = renumber_columns(kernel, list(range(width)), width)
    rank = min(stacked.count_levels(width) - 1, _MAX_DEFAULT_RANK)
    terms = [
        term
        if any(map(_is_output_coregion, term.iterate_leaves()))
        else term * Coregion(rank, active_dims=OUTPUT_COLUMN)
        for term in map_leaves(kernel, exclude_output).get_summands()
    ]
    return (terms[0] if len(terms) == 1 else Sum.from_operands(*terms)).align_to(stacked)


def _is_output_coregion(leaf: Kernel) -> bool:
    return isinstance(leaf, Coregion) and leaf.active_names == (OUTPUT_COLUMN,)


def add_output_index(stacked: Inputs) -> TensorVariable:
    """Add each row's output to the model in the context, as an index of per-output variables."""
    return pm.Data(OUTPUT_INDEX, stacked.values[:, -1].astype("int32"))


def get_outputs(stacked: Inputs) -> Levels:
    """Return the names of the outputs."""
    return stacked.get_levels(-1) or ()


def remove_output_column(stacked: Inputs) -> Inputs:
    """Return the user's own columns."""
    return stacked.select_columns(range(stacked.values.shape[1] - 1))


def choose_output_priors(stacked: Inputs, y: Array, kernel: Kernel, likelihood: str) -> ModelPriors:
    """Give each output the intercept, noise and scale that it would get by itself."""
    outputs = get_outputs(stacked)
    masks = [stacked.values[:, -1] == code for code in range(len(outputs))]
    separate = [choose_priors(stacked, y[mask], Constant(), likelihood).variables for mask in masks]

    def stack_priors(name: str) -> Prior:
        priors = [variables[name] for variables in separate]
        parameters = {
            key: np.array([prior.parameters[key] for prior in priors], dtype=float)
            for key in priors[0].parameters
        }
        return Prior(priors[0].distribution, parameters, (OUTPUT_COLUMN,))

    # A summand's amplitude has no units, and its `Coregion`'s sd has those of the outputs.
    kernel_priors = choose_kernel_priors(stacked, kernel)
    variables = dict(kernel_priors.variables)
    for term, bindings in zip(kernel.get_summands(), kernel_priors.terms, strict=True):
        keys = [(leaf, name) for leaf in term.iterate_leaves() for name in leaf.parameter_names]
        for (leaf, name), binding in zip(keys, bindings.parameters, strict=True):
            if name == "sd" and _is_output_coregion(leaf) and isinstance(binding, Reference):
                variables[binding.variable] = stack_priors("eta")
    variables |= {name: stack_priors(name) for name in separate[0] if name != "eta"}
    coords = {**kernel_priors.coords, OUTPUT_COLUMN: tuple(map(format_label, outputs))}
    return replace(kernel_priors, variables=variables, coords=coords)


def has_output_column(X: TableLike | Inputs) -> bool:
    """Return whether new inputs say which output each row is for."""
    return isinstance(X, Inputs) or (isinstance(X, pd.DataFrame | dict) and OUTPUT_COLUMN in X)


def read_output_inputs(X: TableLike | Inputs, stacked: Inputs, output: Hashable | None) -> Inputs:
    """Encode new inputs for one `output`, or for those that their own output column names."""
    outputs = get_outputs(stacked)
    choices = f"The outputs are {format_labels(outputs)}."
    width = stacked.values.shape[1] - 1
    if output is None:
        if not has_output_column(X):
            raise ValueError(f"Give output=, or a column {OUTPUT_COLUMN!r} in X_new. {choices}")
        inputs = read_inputs(X, like=stacked, label="X_new")
        if unknown := inputs.unseen_labels.get(width):
            raise ValueError(f"There is no output {unknown[0]!r}. {choices}")
        return inputs
    if output not in outputs:
        raise ValueError(f"There is no output {output!r}. {choices}")
    inputs = read_inputs(X, like=remove_output_column(stacked), label="X_new")
    codes = np.full(len(inputs.values), outputs.index(output))
    return replace(
        stacked,
        values=np.column_stack([inputs.values[:, :width], codes]),
        row_index=inputs.row_index,
        unseen_labels=inputs.unseen_labels,
    )
