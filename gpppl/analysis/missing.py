"""Recover the likelihood of an observed variable that has missing values.

PyMC replaces such a variable `y` by an observed `y_observed`, a free `y_unobserved`, and a
deterministic `y` that joins them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.transforms import _default_transform
from pytensor.graph import Variable
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from gpppl.graph.affine import strip_identities
from gpppl.graph.interpreter import evaluate_graph
from gpppl.utils.types import BoolArray


@dataclass(frozen=True, eq=False)
class MissingValues:
    """The variables into which PyMC splits the observed variable `name`."""

    name: str
    observed: Variable
    unobserved: Variable
    distribution: Variable
    """The random variable on all rows, observed or not."""
    mask: BoolArray
    """True in the rows that are missing."""

    @property
    def is_multivariate(self) -> bool:
        return isinstance(self.distribution.owner.op, MvNormalRV)

    @cached_property
    def conditional(self) -> Variable:
        """The distribution of the missing rows given the observed rows and the parameters."""
        if not self.is_multivariate:
            return self.unobserved
        node = self.distribution.owner
        mean, covariance = node.op.dist_params(node)
        mean = pt.broadcast_to(mean, self.mask.shape)
        missing = np.flatnonzero(self.mask)
        observed = np.flatnonzero(~self.mask)
        lower = pt.linalg.cholesky(covariance[observed][:, observed])
        cross = pt.linalg.solve_triangular(lower, covariance[observed][:, missing], lower=True)
        whitened = pt.linalg.solve_triangular(lower, self.observed - mean[observed], lower=True)
        return pm.MvNormal.dist(
            mean[missing] + whitened @ cross, covariance[missing][:, missing] - cross.T @ cross
        )


def find_missing_values(model: pm.Model) -> list[MissingValues]:
    """Return the model's observed vectors that have missing values."""
    results = []
    for joined in model.deterministics:
        outer = strip_identities(joined).owner
        if joined.ndim != 1 or not (outer and isinstance(outer.op, AdvancedIncSubtensor)):
            continue
        inner = outer.inputs[0].owner
        if not (inner and isinstance(inner.op, AdvancedIncSubtensor)):
            continue
        observed = strip_identities(outer.inputs[1])
        unobserved = strip_identities(inner.inputs[1])
        is_pair = (
            observed in model.observed_RVs
            and unobserved in model.free_RVs
            and observed.name == f"{joined.name}_observed"
            and unobserved.name == f"{joined.name}_unobserved"
        )
        if is_pair:
            mask = evaluate_graph(inner.inputs[2]).astype(bool, copy=False)
            distribution = _remove_mask(observed, len(mask))
            results.append(MissingValues(joined.name, observed, unobserved, distribution, mask))
    return results


def has_default_transform(model: pm.Model, rv: Variable) -> bool:
    """Return whether `rv` has no custom transform, which could restrict its support."""
    transform = model.rvs_to_transforms[rv]
    return transform is None or type(transform) is type(_default_transform(rv.owner.op, rv))


def _remove_mask(observed: Variable, row_count: int) -> Variable:
    node = observed.owner
    if isinstance(node.op, PartialObservedRV):
        return node.inputs[0]
    # PyMC has applied the mask to each parameter that is not constant over rows.
    parameters = [
        x.owner.inputs[0] if x.owner and isinstance(x.owner.op, AdvancedSubtensor) else x
        for x in node.op.dist_params(node)
    ]
    return node.op.make_node(node.inputs[0], (row_count,), *parameters).outputs[1]
