"""A cheap, smooth approximation of the log density of θ, fitted to its exact gradients.

In standardized coordinates z it is

    Σᵢ gᵢ(zᵢ) − uᵀAu / 2 + Σₕ cₕ √(1 + (uᵀBₕ + bₕ)²),    with uᵢ = zᵢ + wᵢ(zᵢ),

where g and w are splines. A lengthscale stops mattering as it grows: w represents that, and the
last sum represents inputs that can replace each other.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from scipy.optimize import minimize

from gpppl.samplers import tuning
from gpppl.utils.types import Array, Rng

if TYPE_CHECKING:
    from gpppl.samplers.surrogate_loops import Network

_KNOTS = np.linspace(-2.0, 2.0, 5)
_SLOPE_SCALE = 0.3
"""The optimizer's unit for w, A and B, to which the loss is more sensitive than to the others."""
_ROBUST_VARIANCE = 0.1
"""A point's loss is quadratic up to this mean squared error, and linear beyond it."""


class Weights(NamedTuple):
    """The coefficients of g and w, of shape (parameter, knot + 1); and A, B, b and c."""

    additive: Array
    warp: Array
    coupling: Array
    hidden: Array
    bias: Array
    output: Array


class _Activations(NamedTuple):
    warped: Array
    warp_slopes: Array
    norms: Array
    hidden_slopes: Array
    warped_gradients: Array
    gradients: Array


def _compute_basis(z: Array) -> tuple[Array, Array]:
    """Return the splines' basis and its derivative, of shape (..., parameter, knot + 1)."""
    offsets = z[..., None] - _KNOTS
    norms = np.sqrt(offsets * offsets + 1.0)
    basis = np.empty((2, *z.shape, len(_KNOTS) + 1))
    basis[0, ..., 0] = z
    basis[1, ..., 0] = 1.0
    np.subtract(norms, np.sqrt(_KNOTS**2 + 1.0), out=basis[0, ..., 1:])
    np.divide(offsets, norms, out=basis[1, ..., 1:])
    return basis[0], basis[1]


def _compute_activations(weights: Weights, basis: Array, slopes: Array) -> _Activations:
    warped = basis[..., 0] + np.einsum("...ik,ik->...i", basis, weights.warp)
    warp_slopes = 1.0 + np.einsum("...ik,ik->...i", slopes, weights.warp)
    inputs = warped @ weights.hidden + weights.bias
    norms = np.sqrt(inputs * inputs + 1.0)
    hidden_slopes = inputs / norms
    warped_gradients = (hidden_slopes * weights.output) @ weights.hidden.T
    warped_gradients -= warped @ weights.coupling
    gradients = np.einsum("...ik,ik->...i", slopes, weights.additive)
    gradients += warp_slopes * warped_gradients
    return _Activations(warped, warp_slopes, norms, hidden_slopes, warped_gradients, gradients)


@dataclass(frozen=True)
class Surrogate:
    """The log density up to a constant."""

    center: Array
    scale: Array
    weights: Weights

    @classmethod
    def create_gaussian(cls, center: Array, root: Array, rng: Rng) -> Surrogate:
        """Return the normal log density whose covariance has this square `root`."""
        size = len(center)
        scale = np.linalg.norm(root, axis=1)
        inverse_root = np.linalg.inv(root / scale[:, None])
        unit_count = tuning.SURROGATE_UNIT_COUNT
        weights = Weights(
            np.zeros((size, len(_KNOTS) + 1)),
            np.zeros((size, len(_KNOTS) + 1)),
            inverse_root.T @ inverse_root,
            rng.normal(0.0, 0.6 / np.sqrt(size), (size, unit_count)),
            rng.standard_normal(unit_count),
            np.zeros(unit_count),
        )
        return cls(center, scale, weights)

    @cached_property
    def _network(self) -> Network:
        arrays = (self.center, self.scale, _KNOTS, *self.weights)
        return cast("Network", tuple(np.array(x, dtype=float, order="C") for x in arrays))

    def evaluate_point(self, theta: Array) -> tuple[float, Array]:
        """Return the log density at `theta`, and its gradient."""
        from gpppl.samplers.surrogate_loops import evaluate_network

        return evaluate_network(self._network, np.array(theta))

    def run_leapfrog(
        self, root: Array, theta: Array, momentum: Array, step_size: float, step_count: int
    ) -> tuple[Array, Array]:
        """Return the final θ and momentum. `root` maps the momentum to θ's velocity."""
        from gpppl.samplers.surrogate_loops import run_leapfrog

        arrays = np.ascontiguousarray(root), np.array(theta), momentum
        return run_leapfrog(self._network, *arrays, step_size, step_count)

    def fit_gradients(self, thetas: Array, gradients: Array, iteration_count: int) -> Surrogate:
        """Minimize a robust, penalized error in `gradients` by L-BFGS, starting from `weights`."""
        basis, slopes = _compute_basis((thetas - self.center) / self.scale)
        targets = gradients * self.scale
        # The interquartile range resists the very steep gradients in a few tails.
        precisions = 1.35 / (np.subtract(*np.quantile(targets, [0.75, 0.25], axis=0)) + 0.1)
        shapes = [np.shape(x) for x in self.weights]
        sizes = [np.size(x) for x in self.weights]
        units = np.repeat([1.0, *[_SLOPE_SCALE] * 3, 1.0, 1.0], sizes)
        initial = _flatten_weights(self.weights) / units
        # A is shrunk toward its initial value, and everything else toward zero.
        is_coupling = np.repeat(np.arange(len(sizes)) == 2, sizes)
        penalties = np.where(is_coupling, tuning.SURROGATE_COUPLING_RIDGE, tuning.SURROGATE_RIDGE)

        def build_weights(vector: Array) -> Weights:
            parts = np.split(vector * units, np.cumsum(sizes)[:-1])
            return Weights(*map(np.reshape, parts, shapes, strict=True))

        def compute_objective(vector: Array) -> tuple[float, Array]:
            loss, gradient = _compute_loss(
                build_weights(vector), basis, slopes, targets, precisions
            )
            offsets = vector - is_coupling * initial
            penalty = 0.5 * (penalties * offsets) @ offsets
            return loss + penalty, _flatten_weights(gradient) * units + penalties * offsets

        options = {"maxiter": iteration_count, "maxcor": 8}
        result = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", options=options)
        return replace(self, weights=build_weights(result.x))


def _flatten_weights(weights: Weights) -> Array:
    return np.concatenate([x.ravel() for x in weights])


def _compute_loss(
    weights: Weights, basis: Array, slopes: Array, targets: Array, precisions: Array
) -> tuple[float, Weights]:
    """Return the pseudo-Huber loss of the surrogate's gradients, and its gradient in `weights`."""
    layers = _compute_activations(weights, basis, slopes)
    errors = layers.gradients - targets
    robust_norms = np.sqrt(1.0 + errors**2 @ precisions / (len(precisions) * _ROBUST_VARIANCE))
    cotangents = errors * precisions / robust_norms[:, None]
    warped_cotangents = cotangents * layers.warp_slopes
    projected = warped_cotangents @ weights.hidden
    input_cotangents = projected * weights.output / (layers.norms * layers.norms**2)
    value_cotangents = input_cotangents @ weights.hidden.T - warped_cotangents @ weights.coupling
    coupling = layers.warped.T @ warped_cotangents
    gradient = Weights(
        _contract_points(cotangents, slopes),
        _contract_points(cotangents * layers.warped_gradients, slopes)
        + _contract_points(value_cotangents, basis),
        -0.5 * (coupling + coupling.T),
        warped_cotangents.T @ (layers.hidden_slopes * weights.output)
        + layers.warped.T @ input_cotangents,
        input_cotangents.sum(axis=0),
        (projected * layers.hidden_slopes).sum(axis=0),
    )
    return _ROBUST_VARIANCE * len(precisions) * robust_norms.sum(), gradient


def _contract_points(cotangents: Array, basis: Array) -> Array:
    return (cotangents.T[:, None] @ basis.transpose(1, 0, 2))[:, 0]
