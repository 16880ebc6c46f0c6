"""The importance ratios that leave each row out, where a row has several latent values."""

import numpy as np

from gpppl.checks.heldout import OUTLYING_Z, Cavities, HeldOutTerms
from gpppl.likelihoods.cubature import get_normal_rule
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.hmc import compute_log_residual
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.state import State
from gpppl.solvers.stacked import StackedFactorization
from gpppl.utils.types import Array, BoolArray, IntArray

_MIN_RETAINED_PRECISION = 1e-8


def build_cavities(fit: FittedModel, state: State) -> Cavities | CellCavities:
    """Return the cavities of the sites, or of the cells if the model has several functions."""
    return CellCavities(fit, state) if fit.latent_model.is_stacked else Cavities(fit, state)


class CellCavities:
    """Like `Cavities`, with a cell in place of a site.

    Each cell has coordinates z in which its Gaussian posterior is standard normal, and its
    held-out marginal has independent axes. Arrays of them have shape (cell, function).
    """

    def __init__(self, fit: FittedModel, state: State) -> None:
        factorization = state.factorization
        assert isinstance(factorization, StackedFactorization)
        self.factorization = factorization
        self.likelihood = state.conditional.get_likelihood()
        self.position = state.get_position()
        self._cells = fit.latent_model.predictor.cells
        self.index = self._cells.index
        covariances = factorization.compute_cell_covariances()
        self._function_count = covariances.shape[1]
        jitter = 1e-10 * np.diag(covariances.mean(axis=0).diagonal())
        lower = np.linalg.cholesky(covariances + jitter)
        self._precisions, rotations = np.linalg.eigh(
            lower.mT @ factorization.compute_cell_precisions() @ lower
        )
        self._roots = lower @ rotations
        self._inverse_roots = np.linalg.inv(self._roots)
        gradient = self._convert_to_cells(factorization.compute_site_gradient(factorization.mean))
        self._slopes = np.vecmat(gradient, self._roots)
        fractions = 1 / np.bincount(self.index)[:, None]
        retained = np.maximum(1 - fractions * self._precisions, _MIN_RETAINED_PRECISION)
        self._held_mean = -fractions * self._slopes / retained
        self._held_sd = retained**-0.5
        deviations = self._convert_to_cells(self.position.f - factorization.mean)
        self._z = np.matvec(self._inverse_roots, deviations)

    def _convert_to_cells(self, sites: Array) -> Array:
        return sites.reshape(self._function_count, -1).T

    @property
    def is_outlying(self) -> BoolArray:
        """Whether each cell's f lies where its Gaussian has no mass, as in another mode."""
        return np.abs(self._z).max(axis=1) > OUTLYING_Z + 0.5

    @property
    def influence(self) -> Array:
        """How far leaving out one of its rows changes each cell's marginal."""
        return (np.abs(self._held_mean) + np.log(self._held_sd)).sum(axis=1)

    def _compute_shifts(self, cells: IntArray, changes: Array) -> Array:
        """Return the regression of f on a change of z in each of `cells`, of shape (..., site)."""
        vectors = np.zeros((len(cells), self._function_count, len(self._z)))
        vectors[np.arange(len(cells)), :, cells] = np.vecmat(changes, self._inverse_roots[cells])
        return self.factorization.multiply_posterior_covariance(vectors.reshape(len(cells), -1))[0]

    def compute_shifted_terms(self, corrected_cells: IntArray) -> HeldOutTerms:
        """Shift each cell from its posterior to its held-out marginal, and weight it exactly.

        For `corrected_cells`, the weight also includes the change in every other cell.
        """
        likelihood = self.likelihood
        f = self.position.f
        held_z = self._held_mean + self._held_sd * self._z
        steps = held_z - self._z
        squared_changes = held_z**2 - self._z**2
        held_f = f + np.matvec(self._roots, steps).T.ravel()
        log_fitted = likelihood.compute_row_log_densities(f)
        log_held = np.fmax(likelihood.compute_row_log_densities(held_f), -700)
        site_changes = self._slopes * steps - 0.5 * self._precisions * squared_changes
        change = self._cells.sum_by_input(log_held - log_fitted) - site_changes.sum(axis=1)
        shifted_f = f + self._compute_shifts(corrected_cells, steps[corrected_cells])
        log_residuals = compute_log_residual(self.factorization, likelihood, shifted_f)
        exact = log_residuals - self.position.log_residual
        change[corrected_cells] = np.where(np.isfinite(exact), exact, change[corrected_cells])
        change += (np.log(self._held_sd) - 0.5 * squared_changes).sum(axis=1)
        predictors = held_f[likelihood.unique_inputs.index] + likelihood.offset
        return HeldOutTerms(log_held - change[self.index], log_fitted, predictors)

    def integrate_rows(self, rows: IntArray) -> Array:
        """Return log p(row | the other rows, θ, and f except along its cell's directions)."""
        return np.array([self._integrate_row(row) for row in rows])

    def _integrate_row(self, row: int) -> float:
        """Combine one rule on the posterior with one on the held-out marginal."""
        cell = self.index[row]
        count = self._function_count
        normals, log_weights = get_normal_rule(count)
        mean = self._held_mean[cell]
        sd = self._held_sd[cell]
        nodes = np.vstack([normals, mean + sd * normals])
        log_posterior = -0.5 * np.vecdot(nodes, nodes)
        log_held = -0.5 * (((nodes - mean) / sd) ** 2).sum(axis=1) - np.log(sd).sum()
        directions = self._compute_shifts(np.full(count, cell), np.eye(count))
        shifted_f = self.position.f + (nodes - self._z[cell]) @ directions
        terms = np.fmax(self.likelihood.compute_row_log_densities(shifted_f), -1e6)
        log_others = np.delete(terms, row, axis=1).sum(axis=1)
        log_others -= self.factorization.compute_site_log_density(shifted_f)
        log_others += (
            log_posterior + np.tile(log_weights, 2) - np.logaddexp(log_posterior, log_held)
        )
        return float(log_sum_exp(log_others + terms[:, row]) - log_sum_exp(log_others))
