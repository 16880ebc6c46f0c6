"""Replace default priors by the user's, which `priors=` gives as PyMC distributions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pymc as pm
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable

from gpppl.graph.affine import strip_broadcasts
from gpppl.graph.interpreter import evaluate_graph
from gpppl.presets.distributions import PRIOR_FAMILIES, Numeric, Prior
from gpppl.presets.priors import IGNORED_INPUT_SCALE, Binding, ModelPriors, Reference
from gpppl.utils.errors import UnsupportedModelError, log

_BOUND_NAMES = ("lower", "upper")


class UnknownPriorError(ValueError):
    """`priors` has a name that is not a variable of the model."""

    def __init__(self, unknown_names: list[str], variable_names: list[str]) -> None:
        super().__init__(unknown_names, variable_names)
        self.unknown_names = unknown_names
        self.variable_names = variable_names

    def __str__(self) -> str:
        return (
            f"A prior is given for {', '.join(map(repr, self.unknown_names))}, but the model's "
            f"variables are: {', '.join(self.variable_names) or 'none'}."
        )


def read_priors(priors: Mapping[str, Variable] | None) -> dict[str, Prior]:
    """Convert unnamed PyMC distributions to plain data. Parameters get the variable's shape."""
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError('priors must be a dict, such as {"ls": pm.InverseGamma.dist(5, 20)}.')
    return {name: _read_prior(name, distribution) for name, distribution in (priors or {}).items()}


def _read_prior(name: str, distribution: object) -> Prior:
    node = distribution.owner if isinstance(distribution, Variable) else None
    if node is None or not hasattr(node.op, "dist_params"):
        raise TypeError(
            f"The prior of {name!r} must be a distribution such as pm.Gamma.dist(2, 1), "
            f"not {distribution!r}."
        )
    op = node.op
    parameter_nodes = node.inputs
    bounds = {}
    if isinstance(op, TruncatedRV):
        # A rejection sampler adds its generators after the bounds.
        tensors = [x for x in node.inputs if hasattr(x.type, "dtype")]
        bounds = dict(zip(_BOUND_NAMES, tensors[-2:], strict=True))
        op = op.base_rv_op
        parameter_nodes = tensors[:-2]
    key = next((key for key in PRIOR_FAMILIES if isinstance(op, _get_op_type(key))), None)
    if key is None or (bounds and "lower" in PRIOR_FAMILIES[key].parameter_names):
        names = ", ".join(family.class_name for family in PRIOR_FAMILIES.values())
        raise ValueError(
            f"The prior of {name!r} must be one of {names}, or a pm.Truncated one. "
            "For any other, write the model with gpppl.GP."
        )
    parameter_names = PRIOR_FAMILIES[key].parameter_names
    pairs = zip(parameter_names, parameter_nodes[-len(parameter_names) :], strict=True)
    nodes = {parameter: x for parameter, x in pairs if parameter} | bounds
    try:
        values = {
            key: evaluate_graph(strip_broadcasts(x)).astype(float) for key, x in nodes.items()
        }
    except UnsupportedModelError:
        raise ValueError(
            f"The parameters of the prior of {name!r} must be numbers. For a hierarchical prior, "
            "write the model with gpppl.GP."
        ) from None
    except ParameterValueError as error:
        raise ValueError(f"The prior of {name!r} has an invalid parameter: {error}.") from None
    if key == "gamma":
        # The Op's parameter is the scale.
        with np.errstate(divide="ignore"):
            values["beta"] = 1 / values["beta"]
    shape = np.broadcast_shapes(
        tuple(size or 1 for size in node.default_output().type.shape),
        *(x.shape for x in values.values()),
    )
    parameters: dict[str, Numeric] = {
        key: np.broadcast_to(x, shape).copy()[()]
        for key, x in values.items()
        if not (key in _BOUND_NAMES and np.isinf(x).all())
    }
    prior = Prior(key, parameters)
    _require_valid_parameters(name, prior)
    return prior


def _get_op_type(key: str) -> type:
    return getattr(pm, PRIOR_FAMILIES[key].class_name).rv_type


def _require_valid_parameters(name: str, prior: Prior) -> None:
    """Each parameter is finite, and positive unless it is a location or a bound."""
    class_name = PRIOR_FAMILIES[prior.distribution].class_name
    locations = ("mu", *_BOUND_NAMES, *["alpha"] * (prior.distribution == "cauchy"))
    for key, values in prior.parameters.items():
        is_valid = np.isfinite(values) & ((values > 0) | (key in locations))
        if not is_valid.all():
            requirement = "finite" if key in locations else "positive and finite"
            raise ValueError(f"In the {class_name} prior of {name!r}, {key} must be {requirement}.")
    lower, upper = _get_support(prior)
    is_unbounded = prior.distribution == "uniform" and len(prior.parameters) < 2
    if is_unbounded or np.any(lower >= upper):
        raise ValueError(f"The {class_name} prior of {name!r} needs finite lower < upper.")


def _get_support(prior: Prior) -> tuple[Numeric, Numeric]:
    lower, upper = PRIOR_FAMILIES[prior.distribution].support
    return (
        np.maximum(prior.parameters.get("lower", lower), lower),
        np.minimum(prior.parameters.get("upper", upper), upper),
    )


def replace_priors(defaults: ModelPriors, custom_priors: Mapping[str, Prior]) -> ModelPriors:
    """Return `defaults` with `custom_priors`, after checking their names, supports and shapes."""
    if unknown_names := [name for name in custom_priors if name not in defaults.variables]:
        raise UnknownPriorError(unknown_names, list(defaults.variables))
    variables = dict(defaults.variables)
    scalar_names = set()
    for name, prior in custom_priors.items():
        default = defaults.variables[name]
        _require_support(name, prior, default)
        dims = _choose_dims(name, prior, defaults)
        variables[name] = replace(prior, dims=dims)
        scalar_names |= set() if dims else {name}
    for name in custom_priors:
        if (scale_name := defaults.variables[name].scale_variable) is None:
            continue
        if scale_name in custom_priors:
            raise ValueError(
                f"{scale_name!r} belongs to the default prior of {name!r}. Give only one of them."
            )
        del variables[scale_name]

    def rebind_parameter(binding: Binding) -> Binding:
        """Give every input the scalar itself, so that its prior is in the inputs' units."""
        if not isinstance(binding, Reference) or binding.variable not in scalar_names:
            return binding
        is_ignored = np.zeros(1, dtype=bool)
        if binding.indices is not None:
            is_ignored = binding.indices < 0
        elif binding.scales is not None:
            is_ignored = binding.scales == IGNORED_INPUT_SCALE
        scales = np.where(is_ignored, IGNORED_INPUT_SCALE, 1.0) if is_ignored.any() else None
        return Reference(binding.variable, scales)

    terms = tuple(
        replace(term, parameters=tuple(map(rebind_parameter, term.parameters)))
        for term in defaults.terms
    )
    return replace(defaults, variables=variables, terms=terms)


def _require_support(name: str, prior: Prior, default: Prior) -> None:
    lower, upper = _get_support(prior)
    min_value, max_value = PRIOR_FAMILIES[default.distribution].support
    if np.any(lower < min_value) or np.any(upper > max_value):
        domain = "positive" if np.isinf(max_value) else f"between {min_value:g} and {max_value:g}"
        example = "LogNormal or HalfNormal" if np.isinf(max_value) else "Beta"
        raise ValueError(
            f"{name!r} must be {domain}, but its {PRIOR_FAMILIES[prior.distribution].class_name} "
            f"prior runs from {np.min(lower):g} to {np.max(upper):g}. Use one such as {example}."
        )


def _choose_dims(name: str, prior: Prior, defaults: ModelPriors) -> tuple[str, ...]:
    """A scalar prior makes a per-input variable a scalar, and applies to each element of others."""
    dims = defaults.variables[name].dims
    expected_shape = tuple(len(defaults.coords[dim]) for dim in dims)
    shape = np.shape(next(iter(prior.parameters.values())))
    if not shape and dims in (("input",), (f"{name}_input",)):
        if expected_shape[0] > 1:
            log.info(
                f"{name!r} has a scalar prior, so its {expected_shape[0]} inputs share one value. "
                f"For a value per input, give the prior shape={expected_shape[0]}."
            )
        return ()
    if shape and shape != expected_shape:
        elements = "; ".join(", ".join(map(str, defaults.coords[dim][:20])) for dim in dims)
        expected = f"has shape {expected_shape}, for {elements}" if dims else "is a scalar"
        raise ValueError(f"The prior of {name!r} has shape {shape}, but the variable {expected}.")
    return dims
