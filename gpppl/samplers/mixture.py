"""Mixtures of multivariate Student-t distributions, and their fit to weighted points."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from gpppl.utils.types import Array, Rng

_EM_STEP_COUNT = 8


def log_sum_exp(values: Array, axis: int = 0) -> Array:
    """Return log Σ exp(values). SciPy's argument checks cost more than a small chain step."""
    maximum = np.nan_to_num(values.max(axis=axis, keepdims=True), neginf=0.0)
    return np.log(np.exp(values - maximum).sum(axis=axis)) + maximum.squeeze(axis)


def normalize_log_weights(log_weights: Array) -> Array:
    """Return weights that sum to 1 along the first axis."""
    return np.exp(log_weights - log_sum_exp(log_weights))


def compute_effective_size(weights: Array) -> float:
    """Return Kish's effective sample size of a vector of importance weights."""
    return float(weights.sum() ** 2 / (weights @ weights))


def predict_autocorrelation(log_ratios: Array, weights: Array) -> float:
    """Return the posterior mean of (2 − a) / a, where a is a point's acceptance probability.

    `log_ratios` are those of the posterior to an independence proposal, at points with `weights`.
    """
    order = np.argsort(log_ratios)
    order = order[weights[order] > 1e-12]
    ratios = np.exp(np.maximum(log_ratios[order] - log_ratios.max(), -600))
    mass = weights[order]
    # With ratios r scaled so that the proposal's mass is 1, a(x) = E[min(1 / r(x), 1 / r(x'))].
    lower_terms = np.cumsum(mass) / ratios
    upper_terms = np.cumsum((mass / ratios)[::-1])[::-1] - mass / ratios
    acceptance_probabilities = (lower_terms + upper_terms) / np.sum(mass / ratios)
    return float(mass @ (2 / acceptance_probabilities - 1))


@dataclass(frozen=True)
class Mixture:
    """A mixture of Student-t distributions. Points have shape (point, parameter).

    Attributes
    ----------
    weights : ndarray of shape (component,)
        The components' probabilities.
    means : ndarray of shape (component, parameter)
        Their locations.
    roots : ndarray of shape (component, parameter, parameter)
        A square root of each one's scale matrix.
    dofs : ndarray of shape (component,)
        Their degrees of freedom.
    """

    weights: Array
    means: Array
    roots: Array
    dofs: Array

    @cached_property
    def _inverse_roots(self) -> Array:
        return np.linalg.inv(self.roots).mT

    @cached_property
    def _log_constants(self) -> Array:
        size = self.means.shape[1]
        dofs = self.dofs
        gammas = gammaln((dofs + size) / 2) - gammaln(dofs / 2) - size / 2 * np.log(dofs * np.pi)
        return np.log(self.weights) + gammas - np.linalg.slogdet(self.roots)[1]

    def draw_points(self, count: int, rng: Rng) -> Array:
        """Return `count` independent draws."""
        indices = np.searchsorted(np.cumsum(self.weights)[:-1], rng.random(count))
        variates = rng.standard_normal((count, self.means.shape[1]))
        variates *= np.sqrt(self.dofs[indices] / rng.chisquare(self.dofs[indices]))[:, None]
        return self.means[indices] + np.einsum("nij,nj->ni", self.roots[indices], variates)

    def compute_log_pdf(self, points: Array) -> Array:
        """Return the log density of each point."""
        return log_sum_exp(self.compute_components(points)[0])

    def compute_components(self, points: Array) -> tuple[Array, Array]:
        """Return the weighted log densities and squared distances, of shape (component, point)."""
        whitened = (points - self.means[:, None]) @ self._inverse_roots
        distances = np.einsum("kni,kni->kn", whitened, whitened)
        dofs = self.dofs[:, None]
        penalties = (dofs + points.shape[1]) / 2 * np.log1p(distances / dofs)
        return self._log_constants[:, None] - penalties, distances

    def get_component(self, index: int) -> Mixture:
        """Return the component at `index`, as a mixture of one."""
        return Mixture(np.ones(1), self.means[[index]], self.roots[[index]], self.dofs[[index]])

    def compute_marginal(self, axes: list[int]) -> Mixture:
        """Return the marginal distribution of the coordinates in `axes`."""
        roots = self.roots[:, axes]
        return replace(self, means=self.means[:, axes], roots=np.linalg.cholesky(roots @ roots.mT))

    def mix_with(self, other: Mixture, fraction: float) -> Mixture:
        """Return the mixture in which `other` has probability `fraction`."""
        return Mixture(
            np.concatenate([(1 - fraction) * self.weights, fraction * other.weights]),
            np.concatenate([self.means, other.means]),
            np.concatenate([self.roots, other.roots]),
            np.concatenate([self.dofs, other.dofs]),
        )

    def split_component(self) -> Mixture:
        """Split the heaviest component along the principal axis of its correlation matrix."""
        heaviest = int(self.weights.argmax())
        root = self.roots[heaviest]
        direction = np.linalg.svd(root / np.linalg.norm(root, axis=1)[:, None])[2][0]
        indices = np.append(np.arange(len(self.weights)), heaviest)
        weights = self.weights[indices]
        weights[[heaviest, -1]] /= 2
        means = self.means[indices]
        means[[heaviest, -1]] += np.outer([-0.6, 0.6], root @ direction)
        roots = self.roots[indices]
        roots[[heaviest, -1]] -= 0.2 * np.outer(root @ direction, direction)
        return Mixture(weights, means, roots, self.dofs[indices])

    def fit_points(self, points: Array, point_weights: Array) -> Mixture:
        """Refit by weighted EM, shrinking each component toward its current parameters."""
        size = points.shape[1]
        ess = compute_effective_size(point_weights)
        mass = point_weights * ess / point_weights.sum()
        prior_count = size + 2.0
        prior_scales = self.roots @ self.roots.mT
        dofs = self.dofs[:, None]
        mixture = self
        for _ in range(_EM_STEP_COUNT):
            log_terms, distances = mixture.compute_components(points)
            responsibilities = np.exp(log_terms - log_sum_exp(log_terms)) * mass
            counts = responsibilities.sum(axis=1)
            precisions = responsibilities * (dofs + size) / (dofs + distances)
            means = (precisions @ points + self.means) / (precisions.sum(axis=1) + 1.0)[:, None]
            centered = points - means[:, None]
            scatter = (centered * precisions[..., None]).mT @ centered + prior_count * prior_scales
            roots = np.linalg.cholesky(scatter / (counts + prior_count)[:, None, None])
            weights = counts + 0.01 * ess / len(counts)
            mixture = Mixture(weights / weights.sum(), means, roots, self.dofs)
        return mixture
