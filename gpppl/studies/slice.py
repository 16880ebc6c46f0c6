"""Elliptical slice sampling (Murray, Adams and MacKay 2010), as a PyMC step method."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.step_methods.compound import BlockedStep
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.basic import MvNormalRV, NormalRV

from gpppl.graph.interpreter import GraphFunction, depends_on, stabilize_log_density
from gpppl.graph.marker import find_gps
from gpppl.utils.types import Array, RandomSeed, Rng

_MIN_BRACKET_WIDTH = 1e-12


class EllipticalSlice(BlockedStep):
    """Move variables with normal priors along an ellipse through a draw from that prior.

    It needs no tuning and no gradient. With `pm.sample(step=EllipticalSlice())`, PyMC assigns its
    default samplers to the other variables.

    Parameters
    ----------
    vars
        Free Normal or MvNormal variables with no transform. The default is the weights of the
        model's GPs.
    model
        The default is the model of the enclosing `with` block.
    rng
        A seed or a random generator. `pm.sample` replaces it for each chain.
    **unused
        Further arguments that PyMC passes to every step method.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     f = gpppl.GP("f", [0, 1, 2], gpppl.ExpQuad(ls=1))
    ...     y = pm.Normal("y", f, 0.3, observed=[0.1, 0.9, 0.4])
    ...     step = gpppl.EllipticalSlice(rng=0)
    >>> point, stats = step.step({"f_weights": np.zeros(3)})
    >>> point["f_weights"].shape
    (3,)
    """

    name = "elliptical_slice"
    stats_dtypes_shapes: ClassVar[dict[str, tuple[type, list[int]]]] = {
        "evaluations": (np.int64, [])
    }

    def __init__(
        self,
        vars: Sequence[Variable] | Variable | None = None,
        *,
        model: pm.Model | None = None,
        rng: RandomSeed = None,
        **unused: object,
    ) -> None:
        model = pm.modelcontext(model)
        rvs = _read_variables(model, vars)
        self.vars = [model.rvs_to_values[rv] for rv in rvs]
        self.rng = np.random.default_rng(rng)
        others = [x for x in model.basic_RVs + model.potentials if x not in rvs]
        log_likelihood = stabilize_log_density(model.logp(others)) if others else pt.as_tensor(0.0)
        priors = model.replace_rvs_by_values([x for rv in rvs for x in _get_mean_and_root(rv)])
        if depends_on(priors, self.vars):
            raise ValueError("One variable's prior depends on another. Give each its own step.")
        # Subgraphs independent of `vars`, such as a Cholesky factor, are evaluated once a step.
        invariants = _find_invariants(log_likelihood, self.vars)
        self._data = [x for x in ancestors(priors + invariants) if isinstance(x, SharedVariable)]
        self._others = [x for x in model.value_vars if x not in self.vars]
        self._evaluate_invariants = GraphFunction(self._others + self._data, priors + invariants)
        self._log_likelihood = GraphFunction(self.vars + invariants, [log_likelihood])
        self._is_joint = [isinstance(rv.owner.op, MvNormalRV) for rv in rvs]

    def step(self, point: dict[str, Array]) -> tuple[dict[str, Array], list[dict[str, int]]]:
        """Make one transition.

        Parameters
        ----------
        point
            The current value of each of the model's value variables, by name.

        Returns
        -------
        tuple
            The new point, and a list with one dict that counts the likelihood's "evaluations".
        """
        data = [x.get_value(borrow=True) for x in self._data]
        outputs = iter(self._evaluate_invariants(*(point[x.name] for x in self._others), *data))
        ellipses = []
        for variable, is_joint in zip(self.vars, self._is_joint, strict=True):
            current = point[variable.name]
            mean = next(outputs)
            root = next(outputs)
            normals = self.rng.standard_normal(current.shape)
            ellipses.append(
                (mean, current - mean, np.matvec(root, normals) if is_joint else root * normals)
            )
        invariants = list(outputs)

        def compute_values(angle: float) -> list[Array]:
            cos = np.cos(angle)
            sin = np.sin(angle)
            return [
                np.asarray(mean + cos * current + sin * prior_draw)
                for mean, current, prior_draw in ellipses
            ]

        angle, count = _draw_angle(
            lambda angle: self._log_likelihood(*compute_values(angle), *invariants)[0], self.rng
        )
        updates = {
            x.name: value.astype(x.dtype)
            for x, value in zip(self.vars, compute_values(angle), strict=True)
        }
        return point | updates, [{"evaluations": count}]


def _draw_angle(log_likelihood: Callable[[float], Array], rng: Rng) -> tuple[float, int]:
    """Return an angle on the slice and the evaluation count. The bracket shrinks towards 0."""
    threshold = log_likelihood(0.0) - rng.standard_exponential()
    count = 1
    angle = high = rng.uniform(0, 2 * np.pi)
    low = high - 2 * np.pi
    while high - low > _MIN_BRACKET_WIDTH:
        count += 1
        if log_likelihood(angle) > threshold:
            return angle, count
        low, high = (angle, high) if angle < 0 else (low, angle)
        angle = rng.uniform(low, high)
    return 0.0, count


def _read_variables(
    model: pm.Model, variables: Sequence[Variable] | Variable | None
) -> list[Variable]:
    if variables is None:
        gps = find_gps(model.basic_RVs + model.deterministics + model.potentials)
        variables = [gp.randomness for gp in gps if not gp.definition.is_integrated]
        if not variables:
            raise ValueError("The model has no latent gpppl.GP, so name the variables in vars=.")
    listed = [variables] if isinstance(variables, Variable) else variables
    rvs = [model.values_to_rvs.get(x, x) for x in listed]
    for rv in rvs:
        is_normal = rv in model.free_RVs and isinstance(rv.owner.op, NormalRV | MvNormalRV)
        if not is_normal or model.rvs_to_transforms[rv] is not None:
            raise ValueError(
                f"Elliptical slice sampling needs a free Normal or MvNormal variable with no "
                f"transform, and {rv} is not one. For a gpppl.GP, give its weights."
            )
    return rvs


def _get_mean_and_root(rv: Variable) -> list[Variable]:
    mean, scale = rv.owner.op.dist_params(rv.owner)
    return [mean, pt.linalg.cholesky(scale) if isinstance(rv.owner.op, MvNormalRV) else scale]


def _find_invariants(output: Variable, variables: list[Variable]) -> list[Variable]:
    """Return the maximal subgraphs of `output` that don't depend on `variables`."""
    dependents = set(variables)
    invariants: dict[Variable, None] = {}
    for node in toposort([output]):
        if not dependents.isdisjoint(node.inputs):
            invariants |= {
                x: None for x in node.inputs if not (x in dependents or isinstance(x, Constant))
            }
            dependents.update(node.outputs)
    return list(invariants) if output in dependents else [output]
