"""The posterior given a subset of the rows, and its predictions of the others."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import solve_triangular

from gpppl.checks import heldout
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.run import Runner
from gpppl.samplers.state import State
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, BoolArray, IntArray, Rng

REFIT_DRAWS = 400
_LATENT_DRAW_COUNT = 16


def require_separable_rows(fit: FittedModel) -> None:
    """Raise `UnsupportedModelError` if the likelihood is one multivariate normal with no GP."""
    if fit.latent_model.likelihood.is_integrated and not fit.gps:
        raise UnsupportedModelError("Rows can't be left out of a covariance matrix. Use gpppl.loo.")


def compute_fitted_log_likelihood(fit: FittedModel, rng: Rng) -> Array:
    """Return each row's log density given all the rows, with a row per draw."""
    likelihood = fit.latent_model.likelihood
    terms = []
    for draw, state in fit.iterate_states(fit.build_target(), fit.select_draws(REFIT_DRAWS), rng):
        if likelihood.is_gaussian:
            terms.append(heldout.compute_gaussian_terms(fit, state).log_fitted)
        else:
            values = fit.get_hyperparameters(draw)
            terms.append(likelihood.compute_row_log_densities(values, state.get_position().f))
    return np.array(terms)


class Refit:
    """Draws from the posterior given only the rows that `is_training` marks."""

    def __init__(self, fit: FittedModel, is_training: BoolArray, rng: Rng) -> None:
        self.fit = fit
        self.rng = rng
        self.target = fit.latent_model.build_target(is_training)
        is_gaussian = fit.latent_model.likelihood.is_gaussian
        record_draw = None if is_gaussian else lambda operator, weights, f: {"weights": weights}
        runner = Runner(self.target, record_draw, 1, lambda stage, completed: None)
        result = runner.draw_samples(1, REFIT_DRAWS, None, rng, fit.thetas[:1])
        if result.interrupted:
            raise KeyboardInterrupt
        self._draws = {name: values[0] for name, values in result.get_finished_arrays().items()}
        self.thetas: Array = self._draws["theta"]

    def compute_log_likelihood(self, rows: IntArray) -> Array:
        """Return each held-out row's log density given the training rows, with a row per draw."""
        latent_model = self.fit.latent_model
        terms = []
        for index, (state, values) in enumerate(self._iterate_states()):
            if latent_model.likelihood.is_gaussian:
                residuals, noise = self._compute_residuals(state, values, rows)
                variance = (
                    state.factorization.variance[latent_model.unique_inputs.index[rows]] + noise
                )
                terms.append(compute_normal_log_density(residuals, variance))
            else:
                restored = self.target.restore_state(state, self._draws["weights"][index])
                assert restored is not None
                f = self.target.draw_conditional(restored, _LATENT_DRAW_COUNT, self.rng)[1]
                terms.append(latent_model.likelihood.compute_row_log_densities(values, f)[:, rows])
        return np.vstack(terms)

    def factorize_residuals(self, rows: IntArray) -> Iterator[tuple[Array, Array]]:
        """Yield the held-out rows' Cholesky factor and whitened residuals, for Gaussian noise."""
        sites = self.fit.latent_model.unique_inputs.index[rows]
        for state, values in self._iterate_states():
            residuals, noise = self._compute_residuals(state, values, rows)
            # `target` gives held-out rows a huge noise, so this conditions on the training rows.
            units = np.equal.outer(sites, np.arange(len(state.factorization.values))) * 1.0
            covariance = state.factorization.multiply_posterior_covariance(units)[0][:, sites]
            min_noise = 1e-7 * np.mean(
                self.fit.latent_model.likelihood.compute_residuals_and_noise(1, values)[0] ** 2
            )
            lower = np.linalg.cholesky(covariance + np.diag(np.maximum(noise, min_noise)))
            yield lower, solve_triangular(lower, residuals, lower=True)

    def _iterate_states(self) -> Iterator[tuple[State, list[Array]]]:
        for theta in self.thetas:
            state = self.target.factorize_state(self.target.build_conditional(theta))
            assert state is not None
            yield state, self.fit.latent_model.hyper.evaluate_prior(theta[None])[1]

    def _compute_residuals(
        self, state: State, values: list[Array], rows: IntArray
    ) -> tuple[Array, Array]:
        """Return these rows' differences from their predicted means, and their noise variances."""
        latent_model = self.fit.latent_model
        residuals, noise = (
            x[0, rows] for x in latent_model.likelihood.compute_residuals_and_noise(1, values)
        )
        return residuals - state.factorization.mean[latent_model.unique_inputs.index[rows]], noise
