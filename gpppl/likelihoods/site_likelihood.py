"""A likelihood that factorizes over rows, and one-dimensional integrals against it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpppl.solvers.unique_inputs import LOG_2PI, UniqueInputs
from gpppl.utils.types import Array, BoolArray

type RowFunction = Callable[..., list[Array]]
"""Maps the predictor, of shape (..., row), and the parameters to a list of one such array."""

_GRID_RADIUS = 5.5
"""In standard deviations. A normal distribution has 4e-8 of its mass outside."""
_NODE_COUNT = 24
_MAX_GRID_UPDATES = 30
_MIN_WEAK_SITE_COUNT = 1000
_MAX_WEAK_GAIN = 0.03
"""With a smaller mean share of its own site in f's precision, the likelihood is nearly linear."""
_WEAK_SITE_RULE = np.polynomial.hermite_e.hermegauss(5)
_MIN_VALLEY_DEPTH = 3.0
"""In log density. A Gaussian that spans a deeper valley would hide that f has two modes."""


@dataclass(slots=True)
class SiteLikelihood:
    """The likelihood at one θ. Its methods take f less its prior mean, of shape (..., site).

    Attributes
    ----------
    pointwise, derivative : RowFunction
        Each row's log density, and its derivative with respect to the predictor.
    unique_inputs : UniqueInputs
        Maps the rows to the sites, which are the distinct inputs.
    offset : ndarray of shape (row,)
        The prior mean of the predictor.
    parameters : tuple of ndarray
        The remaining arguments of `pointwise` and `derivative`.
    row_mask : ndarray of shape (row,), optional
        The rows to include. By default, all of them.
    """

    pointwise: RowFunction
    derivative: RowFunction
    unique_inputs: UniqueInputs
    offset: Array
    parameters: tuple[Array, ...]
    row_mask: BoolArray | None = None

    @property
    def site_offset(self) -> Array | None:
        """The offset at each site, if sites are carried between θ in terms of the predictor."""
        return None

    def compute_row_log_densities(self, f: Array) -> Array:
        """Return each row's log density, of shape (..., row)."""
        return self._evaluate_rows(self.pointwise, f)

    def compute_site_log_densities(self, f: Array) -> Array:
        """Return the sum of the rows' log densities at each site, of shape (..., site)."""
        return self.unique_inputs.sum_by_input(self.compute_row_log_densities(f))

    def compute_gradient(self, f: Array) -> Array:
        """Return the gradient of the log likelihood, of shape (..., site)."""
        return self.unique_inputs.sum_by_input(self._evaluate_rows(self.derivative, f))

    def integrate_tilted(
        self, mean: Array, variance: Array, center: Array, sd: Array
    ) -> TiltedMoments:
        """Integrate N(`mean`, `variance`) times the likelihood, starting at `center` and `sd`."""
        return compute_tilted_moments(self, mean, variance, center, sd)

    def is_log_concave(self, center: Array, prior_variance: Array) -> bool:
        """Return whether each site's gradient decreases in f, within 5 prior sds of `center`."""
        prior_sd = np.sqrt(prior_variance)
        return has_decreasing_slope(
            lambda offset: self.compute_gradient(center + offset * prior_sd) * prior_sd
        )

    def _evaluate_rows(self, function: RowFunction, f: Array) -> Array:
        predictor = f.take(self.unique_inputs.index, axis=-1) + self.offset
        values = function(predictor, *self.parameters)[0]
        return values if self.row_mask is None else np.where(self.row_mask, values, 0.0)


def has_decreasing_slope(compute_slope: Callable[[float], Array]) -> bool:
    """Return whether every entry of `compute_slope` decreases in its argument, from -5 to 5."""
    radii = np.geomspace(1e-3, 5, 10)
    previous_slope: Array | float = np.nan
    for offset in [*-radii[::-1], 0.0, *radii]:
        slope = compute_slope(offset)
        # Rounding in a saturated link causes a relative error in the gradient.
        if (slope - previous_slope > 1e-2 + 0.05 * np.abs(slope)).any():
            return False
        previous_slope = slope
    return True


@dataclass(slots=True)
class TiltedMoments:
    """The quadrature of each site's tilted distribution: a normal density times its likelihood.

    Attributes
    ----------
    nodes, log_likelihood, weights : ndarray of shape (node, site)
        The grid, the log likelihood on it, and the normalized quadrature weights.
    log_mass, mean, variance : ndarray of shape (site,)
        The log normalizing constant and the moments.
    """

    nodes: Array
    log_likelihood: Array
    weights: Array
    log_mass: Array
    mean: Array
    variance: Array


def compute_tilted_moments(
    likelihood: SiteLikelihood, mean: Array, variance: Array, center: Array, sd: Array
) -> TiltedMoments:
    """Integrate N(`mean`, `variance`) times the likelihood at each site, by the trapezoid rule.

    Each grid starts at `center` ± 5.5 `sd`, and is shifted and rescaled until it resolves the mass.
    Mass beyond a deep valley belongs to another mode of f, and is left out.
    """
    is_weak = len(mean) > _MIN_WEAK_SITE_COUNT and np.mean(1 - sd**2 / variance) < _MAX_WEAK_GAIN
    if is_weak and (tilted := _integrate_weak_sites(likelihood, mean, variance, center, sd)):
        return tilted
    grid = np.linspace(-_GRID_RADIUS, _GRID_RADIUS, _NODE_COUNT)[:, None]
    spacing = 2 * _GRID_RADIUS / (_NODE_COUNT - 1)
    initial_center = center
    initial_sd = sd
    for _ in range(_MAX_GRID_UPDATES):
        nodes = center + sd * grid
        log_likelihood = np.fmax(likelihood.compute_site_log_densities(nodes), -1e300)
        log_terms = log_likelihood - (nodes - mean) ** 2 * (0.5 / variance)
        if _has_valley(log_terms):
            log_terms = _mask_other_modes(log_terms, np.abs(nodes - initial_center) / initial_sd)
        max_log_term = log_terms.max(axis=0)
        weights = np.exp(log_terms - max_log_term)
        total = weights.sum(axis=0)
        weights /= total
        grid_mean = grid[:, 0] @ weights
        grid_sd = np.sqrt(np.maximum(grid[:, 0] ** 2 @ weights - grid_mean**2, 0.0))
        is_truncated = np.maximum(weights[0], weights[-1]) > 2e-3 * spacing
        is_coarse = grid_sd < 0.7 * spacing
        log_mass = max_log_term + np.log(total * spacing * sd) - 0.5 * (np.log(variance) + LOG_2PI)
        center = center + sd * grid_mean
        tilted_sd = sd * np.maximum(grid_sd, 0.2 * spacing)
        if not (is_truncated | is_coarse).any():
            break
        sd = np.where(is_truncated, 1.7 * sd, np.where(is_coarse, tilted_sd, sd))
    return TiltedMoments(nodes, log_likelihood, weights, log_mass, center, tilted_sd**2)


def _integrate_weak_sites(
    likelihood: SiteLikelihood, mean: Array, variance: Array, center: Array, sd: Array
) -> TiltedMoments | None:
    """Use a short Gauss-Hermite rule. Return None unless the mass is near N(`center`, `sd`²)."""
    grid, rule_weights = _WEAK_SITE_RULE
    nodes = center + sd * grid[:, None]
    log_likelihood = np.fmax(likelihood.compute_site_log_densities(nodes), -1e300)
    log_terms = log_likelihood - (nodes - mean) ** 2 * (0.5 / variance)
    log_terms += (np.log(rule_weights) + 0.5 * grid**2)[:, None]
    max_log_term = log_terms.max(axis=0)
    weights = np.exp(log_terms - max_log_term)
    total = weights.sum(axis=0)
    weights /= total
    grid_mean = grid @ weights
    grid_variance = grid**2 @ weights - grid_mean**2
    if not ((np.abs(grid_mean) < 1) & (np.abs(grid_variance - 1) < 0.6)).all():
        return None
    log_mass = max_log_term + np.log(total * sd) - 0.5 * (np.log(variance) + LOG_2PI)
    return TiltedMoments(
        nodes, log_likelihood, weights, log_mass, center + sd * grid_mean, sd**2 * grid_variance
    )


def compute_site_shift(old: SiteLikelihood, new: SiteLikelihood) -> Array | float:
    """Return the change of f that keeps the predictor fixed, or zero without a `site_offset`."""
    old_offset = old.site_offset
    new_offset = new.site_offset
    return 0.0 if old_offset is None or new_offset is None else old_offset - new_offset


def compute_expected_change(
    tilted: TiltedMoments, likelihood: SiteLikelihood, shift: Array | float = 0.0
) -> float:
    """Return the expected log ratio of `likelihood`, at f + `shift`, to that of `tilted`."""
    log_likelihood = likelihood.compute_site_log_densities(tilted.nodes + shift)
    change = np.fmax(log_likelihood, -1e300) - tilted.log_likelihood
    return np.where(tilted.weights > 1e-12, tilted.weights * change, 0.0).sum()


def _has_valley(log_terms: Array) -> bool:
    is_rising = log_terms[1:] > log_terms[:-1]
    return bool((is_rising[1:] > is_rising[:-1]).any())


def _mask_other_modes(log_terms: Array, distances: Array) -> Array:
    """Set to -inf the nodes that a valley separates from the peak nearest the initial center.

    Both arrays have shape (node, site). `distances` are from that center, in initial sds.
    """
    is_near = distances <= np.maximum(distances.min(axis=0), 2.5)
    peaks = np.where(is_near, log_terms, -np.inf).argmax(axis=0)
    indices = np.arange(len(log_terms))[:, None]
    is_masked = np.zeros(log_terms.shape, dtype=bool)
    for direction in (1, -1):
        is_outward = (direction * (indices - peaks) >= 0)[::direction]
        terms = log_terms[::direction]
        heights = np.maximum.accumulate(np.where(is_outward, terms, -np.inf))
        is_past_valley = np.logical_or.accumulate(terms < heights - _MIN_VALLEY_DEPTH)
        floors = np.minimum.accumulate(np.where(is_past_valley, terms, np.inf))
        is_masked |= np.logical_or.accumulate(terms > floors + 1.0)[::direction]
    return np.where(is_masked, -np.inf, log_terms)
