"""Find priors whose density, as the samplers see it, does not integrate to 1."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.transforms import LogExpM1, _default_transform
from pymc.logprob.transforms import (
    ChainedTransform,
    CircularTransform,
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
    Transform,
)
from pytensor.graph import Variable, ancestors

from gpppl.graph.interpreter import (
    BatchedGraphFunction,
    depends_on,
    evaluate_graph,
    remove_parameter_checks,
)
from gpppl.models.initial_values import compute_initial_values
from gpppl.utils.errors import UnsupportedModelError

_ELEMENTWISE_TRANSFORMS = (LogTransform, LogExpM1, LogOddsTransform, IntervalTransform)
_MASS_TOLERANCE = 2e-3
_NODE_COUNT = 20_001
_MAX_QUADRATURE_SIZE = 100


@dataclass(frozen=True)
class UnnormalizedPrior:
    """A prior whose total mass is not 1, or is unknown, and the cause."""

    variable_names: tuple[str, ...]
    cause: Literal["improper", "potential", "transform", "circular", "custom"]
    """For "potential" and "transform", forward draws do not follow the model's density.

    For "circular" they do, but the density is periodic on the unconstrained scale.
    """
    description: str
    """A clause that names the variables and the cause."""


def find_unnormalized_priors(model: pm.Model) -> list[UnnormalizedPrior]:
    """Return the priors that are not normalised, or that can't be shown to be."""
    priors = [prior for rv in model.free_RVs if (prior := _check_prior(model, rv))]
    for potential in model.potentials:
        reached = set(ancestors([potential], model.basic_RVs))
        names = tuple(rv.name for rv in model.free_RVs if rv in reached)
        subject = f"the prior of {', '.join(names)}" if names else "the model's density"
        description = f"the pm.Potential {potential.name!r} changes the total mass of {subject}"
        priors.append(UnnormalizedPrior(names, "potential", description))
    return priors


def require_normalized_priors(model: pm.Model, purpose: str) -> None:
    """Raise `UnsupportedModelError` unless each prior is normalized. `purpose` is its subject."""
    if priors := find_unnormalized_priors(model):
        raise UnsupportedModelError(
            f"{purpose} needs priors that are proper and normalised, but {priors[0].description}. "
            "Use a normalised distribution, such as pm.Truncated, with its default transform."
        )


def _check_prior(model: pm.Model, rv: Variable) -> UnnormalizedPrior | None:
    op = rv.owner.op
    name = rv.name
    if isinstance(op, FlatRV | HalfFlatRV):
        return UnnormalizedPrior((name,), "improper", f"the prior of {name} is improper")
    if isinstance(op, ICARRV):
        return UnnormalizedPrior((name,), "custom", f"the ICAR density of {name} is not normalised")
    transform = model.rvs_to_transforms[rv]
    steps = _list_steps(transform)
    if any(isinstance(step, CircularTransform) for step in steps):
        description = f"the circular prior of {name} repeats on the unconstrained scale"
        return UnnormalizedPrior((name,), "circular", description)
    is_custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    is_default = transform is None or _is_default_transform(transform, rv)
    if is_default and not is_custom:
        return None
    is_elementwise = all(isinstance(step, _ELEMENTWISE_TRANSFORMS) for step in steps)
    with suppress(UnsupportedModelError, NotImplementedError):
        if is_elementwise and _has_unit_mass(model, rv, transform):
            return None
    if is_default:
        description = f"the CustomDist density of {name} is not known to integrate to 1"
        return UnnormalizedPrior((name,), "custom", description)
    labels = " and ".join(str(step.name) for step in steps)
    description = f"the {labels} transform of {name} leaves a prior whose mass is not 1"
    return UnnormalizedPrior((name,), "transform", description)


def _list_steps(transform: Transform | None) -> list[Transform]:
    if isinstance(transform, ChainedTransform):
        return [step for part in transform.transform_list for step in _list_steps(part)]
    return [] if transform is None else [transform]


def _is_default_transform(transform: Transform, rv: Variable) -> bool:
    default = _default_transform(rv.owner.op, rv)
    if type(default) is not type(transform):
        return False
    if not isinstance(transform, IntervalTransform):
        return True
    # PyMC builds a new closure for each variable, so only the code identifies the default bounds.
    codes = [getattr(x.args_fn, "__code__", x.args_fn) for x in (default, transform)]
    return codes[0] is codes[1] and type(transform.args_fn) is type(default.args_fn)


def _has_unit_mass(model: pm.Model, rv: Variable, transform: Transform | None) -> bool:
    """Integrate each element's density on the unconstrained scale, at the initial point."""
    rvs = [parent for parent in model.free_RVs if depends_on([rv], [parent])]
    known = dict(zip(rvs, compute_initial_values(model, rvs, {}, False), strict=True))
    start = np.asarray(known[rv])
    if getattr(rv.owner.op, "ndim_supp", 0) or start.size > _MAX_QUADRATURE_SIZE:
        return False
    coordinate = rv.type()
    if transform is None:
        center = start
        log_density = pm.logp(rv, coordinate, warn_rvs=False)
    else:
        inputs = rv.owner.inputs
        center = evaluate_graph(transform.forward(pt.as_tensor(start), *inputs), known)
        value = transform.backward(coordinate, *inputs)
        log_jacobian = transform.log_jac_det(coordinate, *inputs)
        log_density = pm.logp(rv, value, warn_rvs=False) + log_jacobian
    # The spacing is proportional to the distance from the centre, so any scale is resolved.
    offsets = 1e-6 * np.sinh(np.linspace(-45, 45, _NODE_COUNT))
    nodes = center + offsets.reshape(-1, *[1] * start.ndim)
    function = BatchedGraphFunction([coordinate], [remove_parameter_checks(log_density)], known)
    with np.errstate(over="ignore"):
        density = np.exp(np.fmax(function(_NODE_COUNT, nodes)[0], -np.inf))
    masses = np.trapezoid(np.where(np.isfinite(density), density, 0.0), offsets, axis=0)
    return bool(np.all(np.abs(masses - 1) < _MASS_TOLERANCE))
