"""The leave-one-out densities of a few rows, as functions of θ with f integrated out."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from gpppl.checks import heldout
from gpppl.likelihoods.site_likelihood import compute_tilted_moments
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.ep import evaluate_sites, run_expectation_propagation
from gpppl.samplers.state import ConditionalModel, Sites, State
from gpppl.samplers.tuning import REFINING_EP_TOLERANCE
from gpppl.solvers.unique_inputs import compute_normal_log_density
from gpppl.utils.progress import log_iteration
from gpppl.utils.threads import map_in_threads
from gpppl.utils.types import Array, IntArray

_MAX_SITE_MISMATCH = 1.0


class RowDensities:
    """Exact with Gaussian noise. Otherwise they are EP's, and `rows` must be at distinct sites."""

    def __init__(self, fit: FittedModel, rows: IntArray) -> None:
        self.fit = fit
        self.rows = rows
        self.target = fit.build_target(fastest=fit.latent_model.likelihood.is_gaussian)
        self._sites = fit.latent_model.unique_inputs.index[rows]
        self._design_rows: Array | None = None
        """The rows' part of the design, if `target` has reduced the data to its statistics."""
        if self.target.solver is not fit.latent_model.solver:
            self._design_rows = fit.build_operator(0).require_features().design.matrix[self._sites]

    def evaluate_points(self, thetas: Array) -> tuple[Array, Array]:
        """Return log p(θ, y), and each row's log density given θ and the others, for each θ."""
        distinct_thetas, indices = np.unique(thetas, axis=0, return_inverse=True)
        conditionals = self.target.build_conditionals(distinct_thetas)
        calls = map_in_threads(self._evaluate_point, conditionals, self.fit.uses_threads)
        results = log_iteration(calls, "Leaving out influential rows", len(distinct_thetas))
        log_densities, log_predictive = map(np.array, zip(*results, strict=True))
        return log_densities[indices], log_predictive[indices]

    def measure_errors(self, row_index: int, thetas: Array) -> Array:
        """Return how far `evaluate_points` underestimates log p(θ, y without one of `rows`).

        Its sites were fitted with that row. This runs EP again without it, at each of `thetas`.
        """
        row_mask = np.arange(len(self.fit.y)) != self.rows[row_index]

        def measure_error(conditional: ConditionalModel) -> float:
            log_density, log_predictive = self._evaluate_point(conditional)
            try:
                result = run_expectation_propagation(
                    self.target.solver.build_operator(conditional.kernel),
                    replace(conditional.get_likelihood(), row_mask=row_mask),
                    Sites(conditional.values, conditional.noise),
                )
            except np.linalg.LinAlgError:
                return np.nan
            approximate = log_density - log_predictive[row_index]
            return conditional.log_weight + result.log_evidence - approximate

        conditionals = self.target.build_conditionals(thetas)
        return np.fromiter(
            map_in_threads(measure_error, conditionals, self.fit.uses_threads), float
        )

    def _evaluate_point(self, conditional: ConditionalModel) -> tuple[float, Array]:
        if state := self.target.factorize_state(conditional):
            if self.target.is_marginal_exact:
                return state.log_density, self._compute_exact_densities(state)
            with suppress(np.linalg.LinAlgError):
                return self._approximate_densities(state)
        return -np.inf, np.zeros(len(self.rows))

    def _compute_exact_densities(self, state: State) -> Array:
        if self._design_rows is None:
            return heldout.compute_gaussian_terms(self.fit, state).log_predictive[self.rows]
        view = state.factorization.feature_view
        assert view is not None
        features = view.operator.multiply_scales(self._design_rows, transpose=True)
        residuals, noise = heldout.compute_residuals_and_noise(self.fit, state)
        inflation = 1 / (1 - view.compute_quadratic_forms(features) / noise[self.rows])
        errors = inflation * (residuals[self.rows] - features @ view.mean_weights)
        return compute_normal_log_density(errors, inflation * noise[self.rows])

    def _approximate_densities(self, state: State) -> tuple[float, Array]:
        likelihood = state.conditional.get_likelihood()
        result = evaluate_sites(state.factorization, likelihood)
        if not result.mismatch < _MAX_SITE_MISMATCH:
            result = run_expectation_propagation(
                state.factorization.operator, likelihood, result.sites, REFINING_EP_TOLERANCE
            )
        log_predictive = result.tilted.log_mass[self._sites]
        if (np.bincount(likelihood.unique_inputs.index)[self._sites] > 1).any():
            others = replace(likelihood, row_mask=~np.isin(np.arange(len(self.fit.y)), self.rows))
            cavity = result.cavity_mean, result.cavity_variance
            tilted = compute_tilted_moments(others, *cavity, result.mean, np.sqrt(result.variance))
            log_predictive = log_predictive - tilted.log_mass[self._sites]
        return state.conditional.log_weight + result.log_evidence, log_predictive
