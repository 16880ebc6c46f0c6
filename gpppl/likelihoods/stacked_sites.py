"""A row-wise likelihood of several latent functions, as a function of one vector of sites."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from scipy.special import gammaln, xlogy

from gpppl.likelihoods.cubature import compute_joint_moments
from gpppl.likelihoods.site_likelihood import (
    SiteLikelihood,
    TiltedMoments,
    compute_tilted_moments,
    has_decreasing_slope,
)
from gpppl.solvers.unique_inputs import LOG_2PI, UniqueInputs
from gpppl.utils.types import Array, IntArray

_MAX_TESTED_PAIRS = 6
_MIN_RATE = 1e-15
"""A rate is the difference of two numbers near 1, and rounding can make it zero or negative."""


@dataclass(slots=True)
class StackedSiteLikelihood(SiteLikelihood):
    """`pointwise` maps the predictors, of shape (..., function · row), to shape (..., row).

    `unique_inputs` and `offset` cover those function · row entries, and `cells` covers the rows.
    """

    cells: UniqueInputs = field(kw_only=True)

    @property
    def function_count(self) -> int:
        """The number of latent functions."""
        return len(self.unique_inputs.index) // len(self.cells.index)

    @property
    def site_offset(self) -> Array:
        """The offset at each site. A noise function makes sites too sensitive to hold in f."""
        return self.offset[self.unique_inputs.first]

    def compute_cell_log_densities(self, f: Array) -> Array:
        """Return the sum of the rows' log densities in each cell, of shape (..., cell)."""
        return self.cells.sum_by_input(self.compute_row_log_densities(f))

    def compute_site_log_densities(self, f: Array) -> Array:
        """Return each cell's log density, divided equally among its sites."""
        count = self.function_count
        return np.tile(self.compute_cell_log_densities(f) / count, count)

    def compute_gradient(self, f: Array) -> Array:
        """Return the gradient of the log likelihood, of shape (..., site)."""
        predictor = f.take(self.unique_inputs.index, axis=-1) + self.offset
        (derivatives,) = self.derivative(predictor, *self.parameters)
        if self.row_mask is not None:
            derivatives = np.where(np.tile(self.row_mask, self.function_count), derivatives, 0.0)
        return self.unique_inputs.sum_by_input(derivatives)

    def integrate_tilted(
        self, mean: Array, variance: Array, center: Array, sd: Array
    ) -> TiltedMoments:
        """Integrate over each cell's sites jointly."""
        arguments = (x.reshape(self.function_count, -1) for x in (mean, variance, center, sd))
        return compute_joint_moments(self.compute_cell_log_densities, *arguments)

    def is_log_concave(self, center: Array, prior_variance: Array) -> bool:
        """Test lines along each function, and along the sums and differences of pairs of them."""
        axes = np.eye(self.function_count)
        pairs = list(combinations(axes, 2))[:_MAX_TESTED_PAIRS]
        directions = [*axes, *(x + sign * y for x, y in pairs for sign in (1, -1))]
        prior_sd = np.sqrt(prior_variance).reshape(len(axes), -1)
        for direction in directions:
            step = direction[:, None] * prior_sd

            def compute_slope(offset: float, step: Array = step) -> Array:
                gradient = self.compute_gradient(center + offset * step.ravel())
                return (gradient.reshape(step.shape) * step).sum(axis=0)

            if not has_decreasing_slope(compute_slope):
                return False
        return True


@dataclass(slots=True)
class SoftmaxSiteLikelihood(StackedSiteLikelihood):
    """A likelihood of the form Σ countⱼ · log softmax(predictor)ⱼ, for `solvers.contrasts`.

    It is the integral, over a common shift u, of independent Poisson terms in g = f + u. The
    methods for sites take g, and so need only one-dimensional quadrature, for any class count.
    """

    counts: Array = field(kw_only=True)
    """Shape (function, row)."""
    _terms: tuple[Array, Array, Array, IntArray] | None = field(default=None, init=False)

    def compute_site_log_densities(self, f: Array) -> Array:
        """Return each site's Poisson term. A cell's terms integrate over u to its likelihood."""
        counts, rates, constants, empty_cells = self._get_poisson_terms()
        terms = counts * f - rates * np.exp(np.minimum(f, 600.0)) + constants
        # Without a term that fixes its shift, the integral would diverge in a cell with no rows.
        terms[..., empty_cells] -= 0.5 * (f[..., empty_cells] ** 2 + LOG_2PI)
        return terms

    def _get_poisson_terms(self) -> tuple[Array, Array, Array, IntArray]:
        if self._terms is None:
            row_counts = self.counts if self.row_mask is None else self.counts * self.row_mask
            counts = self.cells.sum_by_input(row_counts)
            totals = counts.sum(axis=0)
            zeros = np.zeros(counts.size)
            rates = counts.ravel() - self.compute_gradient(zeros)
            rates = np.maximum(rates, np.tile(_MIN_RATE * totals, len(counts)))
            constants = xlogy(totals, totals) - gammaln(np.where(totals > 0, totals, 1.0))
            constants = (constants + self.compute_cell_log_densities(zeros)) / len(counts)
            empty_cells = np.flatnonzero(totals == 0)
            self._terms = counts.ravel(), rates, np.tile(constants, len(counts)), empty_cells
        return self._terms

    def integrate_tilted(
        self, mean: Array, variance: Array, center: Array, sd: Array
    ) -> TiltedMoments:
        """Integrate each site's Poisson term."""
        return compute_tilted_moments(self, mean, variance, center, sd)

    def is_log_concave(self, center: Array, prior_variance: Array) -> bool:
        """A softmax is log-concave."""
        return True
