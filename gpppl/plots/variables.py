"""Names and draws of the variables that the plots and the report display."""

from typing import NamedTuple

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.random.basic import BernoulliRV

from gpppl.analysis.builder import MAX_HYPERPARAMETERS
from gpppl.graph.interpreter import depends_on
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.utils.labels import format_element_labels
from gpppl.utils.types import Array

PRIOR_DRAW_COUNT = 20_000
_HIERARCHICAL_CALL_COUNT = 1000
MAX_PANELS = 24
"""The maximum number of hyperparameter panels in a figure."""


class HyperparameterDraws(NamedTuple):
    """The draws of one element of a variable, of shape (chain, draw)."""

    label: str
    variable_name: str
    element_index: tuple[int, ...]
    draws: Array


def get_target_name(fit: PosteriorDraws) -> str:
    """Return the name of the target column, or else of the observed variable."""
    return fit.specification.target if fit.specification else fit.observed_name


def is_binary(fit: PosteriorDraws) -> bool:
    """Return whether the observed variable is Bernoulli."""
    return fit.likelihood is not None and isinstance(fit.likelihood.owner.op, BernoulliRV)


def list_hyperparameter_names(fit: PosteriorDraws) -> list[str]:
    """Return the free variables' names, except GP weights and long vectors (group effects)."""
    if not isinstance(fit, FittedModel):
        names = [rv.name for rv in fit.list_other_variables()]
        return [name for name in names if fit.read_variable(name)[0].size <= MAX_HYPERPARAMETERS]
    linear_blocks = [
        block for block in fit.latent_model.blocks if not block.gp and block.size <= MAX_PANELS
    ]
    names = [
        block.rv.name
        for block in linear_blocks
        if block.rv is not None and fit.has_variable(block.rv.name)
    ]
    return fit.latent_model.hyper.names + names


def draw_priors(fit: PosteriorDraws, count: int = PRIOR_DRAW_COUNT) -> dict[str, Array]:
    """Return about `count` prior draws of each hyperparameter that has a proper prior."""
    draws = {}
    for rv in map(fit.model.__getitem__, list_hyperparameter_names(fit)):
        is_hierarchical = depends_on(rv.owner.inputs, fit.model.free_RVs)
        call_count = _HIERARCHICAL_CALL_COUNT if is_hierarchical else 2
        try:
            batch = change_dist_size(rv, count // call_count, expand=True)
            values = pm.draw(batch, call_count, random_seed=0, mode="FAST_COMPILE")
        except NotImplementedError, TypeError, ValueError:
            # An improper prior has no draws, and a custom one may not be resizable.
            continue
        draws[rv.name] = values.reshape(-1, *values.shape[2:])
    return draws


def list_hyperparameter_draws(fit: PosteriorDraws) -> list[HyperparameterDraws]:
    """Return the draws of each element of each hyperparameter, in C order."""
    return [x for name in list_hyperparameter_names(fit) for x in list_element_draws(fit, name)]


def list_element_draws(fit: PosteriorDraws, name: str) -> list[HyperparameterDraws]:
    """Return the draws of each element of one variable, in C order."""
    variable = fit.posterior[name].transpose("chain", "draw", ...)
    labels = format_element_labels(name, *(variable[dim].values for dim in variable.dims[2:]))
    return [
        HyperparameterDraws(label, name, index, variable.values[:, :, *index])
        for label, index in zip(labels, np.ndindex(variable.shape[2:]), strict=True)
    ]
