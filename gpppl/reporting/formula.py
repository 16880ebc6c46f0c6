"""Format a fitted model and its priors as formula text."""

import re

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.printing import str_for_dist
from pytensor.graph import Variable, ancestors

from gpppl.graph.interpreter import depends_on, evaluate_graph
from gpppl.kernels.parameters import is_symbolic
from gpppl.plots.variables import list_hyperparameter_names
from gpppl.posterior.fitted_model import FittedModel
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.utils.types import ParameterLike


def format_model(fit: FittedModel) -> str:
    """Return the formulas of the likelihood and each GP. `format_prior` gives the priors."""
    latent_model = fit.latent_model
    model = fit.model
    specification = fit.specification
    if specification:
        formula = LIKELIHOODS[specification.likelihood].format_formula(specification.rows)
        lines = [f"{specification.target} ~ {formula}"]
        if specification.likelihood == "ordinal":
            lines[0] += f", with {' < '.join(map(repr, specification.labels or ()))}"
        elif specification.likelihood == "softmax":
            lines[0] += f", for {', '.join(map(repr, specification.labels or ()))}"
        elif specification.noise_kernel is not None:
            lines[0] += ", with sigma = exp(log_sigma)"
        elif specification.labels:
            lines[0] += (
                f", with 1 for {specification.labels[1]!r} and 0 for {specification.labels[0]!r}"
            )
        elif specification.sigma is not None:
            low = specification.sigma.min()
            high = specification.sigma.max()
            lines[0] += f", with sigma known: {low:g}" + f" to {high:g}" * bool(high > low)
    else:
        lines = list(map(str_for_dist, fit.observed_variables))
    for block in latent_model.blocks:
        if block.gp is None:
            if block.rv is not None and block.rv.name not in list_hyperparameter_names(fit):
                lines.append(str_for_dist(block.rv))
            continue
        placeholders = (
            _create_placeholder(value, model) for value in block.kernel.get_parameters()
        )
        inputs = block.gp.definition.inputs
        mean = _format_expression(block.gp.mean, model)
        name = "f" if specification and len(fit.gps) == 1 else latent_model.get_block_name(block)
        lines.append(f"{name}({', '.join(inputs.labels)}) ~ GP(mean: {mean}, kernel: k)")
        lines.append(f"k = {block.kernel.bind_parameters(placeholders).format_formula()}")
    return "\n".join(lines)


def _create_placeholder(value: ParameterLike, model: pm.Model) -> ParameterLike:
    """Replace a symbolic kernel parameter by a scalar whose name is its formula."""
    return pt.dscalar(_format_expression(value, model)) if is_symbolic(value) else value


def _format_expression(value: Variable, model: pm.Model) -> str:
    if value.name:
        return value.name
    if not depends_on([value], model.free_RVs):
        numbers = np.unique(evaluate_graph(value))
        return f"{numbers[0]:g}" if len(numbers) == 1 else "given"
    operation = getattr(value.owner.op, "scalar_op", None)
    base, *power = value.owner.inputs
    is_square = isinstance(operation, ps.Pow) and getattr(power[0], "data", None) == 2
    if base.name and (is_square or isinstance(operation, ps.Sqr)):
        return f"{base.name}²"
    dependencies = set(ancestors([value], model.free_RVs))
    return f"g({', '.join(rv.name for rv in model.free_RVs if rv in dependencies)})"


def format_prior(model: pm.Model, name: str, index: tuple[int, ...]) -> str:
    """Return PyMC's text for a prior, with "<constant>" replaced by the value at `index`."""
    rv = model[name]
    text = str_for_dist(rv).split(" ~ ", 1)[-1]
    if not (match := re.fullmatch(r"(\w+)\(([^()]*)\)", text)) or "<constant>" not in text:
        return text
    arguments = match[2].split(", ")
    op = rv.owner.op
    if op.ndim_supp or len(parameters := op.dist_params(rv.owner)) != len(arguments):
        return text
    for parameter_index, parameter in enumerate(parameters):
        if arguments[parameter_index] == "<constant>":
            values = evaluate_graph(parameter)
            broadcast_index = tuple(
                i % size
                for i, size in zip(index[len(index) - values.ndim :], values.shape, strict=False)
            )
            arguments[parameter_index] = f"{values[broadcast_index]:.3g}"
    return f"{match[1]}({', '.join(arguments)})"
