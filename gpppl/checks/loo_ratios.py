"""The importance ratios that leave out each row, at a selection of a fit's draws."""

from itertools import repeat

import numpy as np

from gpppl.checks import heldout
from gpppl.checks.row_densities import RowDensities
from gpppl.checks.stacked_heldout import build_cavities
from gpppl.posterior.components import select_representatives
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.state import State
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.progress import log_iteration
from gpppl.utils.types import Array, IntArray, Rng

_MAX_DRAWS = 1000
_MIN_SCREENING_DRAWS = 40
_SCREENING_VALUES = 1e6
"""Rows × draws. With many rows, most have almost no influence on θ, and need few draws."""
_SCREENING_FLOPS = 1e11
_MAX_CORRECTIONS = 2**18
"""The likelihood terms, per draw, that the correction for the other sites may evaluate."""
_MAX_COSTLY_CORRECTIONS = 2**15
"""The same limit for many sites, of which only the most influential disturb the others."""
_MAX_FULLY_CORRECTED_ROWS = 256


def select_loo_draws(fit: FittedModel) -> IntArray:
    """Return the draws for a row that needs them all. For a costly model they are `verify`'s."""
    if not fit.thetas.size and fit.latent_model.likelihood.is_gaussian:
        return fit.select_draws(1)
    if not fit.is_costly:
        return fit.select_draws(_MAX_DRAWS)
    draws = fit.select_tested_draws().ravel()
    return draws[select_spaced_indices(len(draws), _MAX_DRAWS)]


def _select_screening_draws(fit: FittedModel, draws: IntArray) -> IntArray:
    """Return as many of `draws` as are affordable for every row, and representative in θ."""
    row_count = len(fit.y)
    flops = row_count * fit.latent_model.solver.feature_count**2 + 1
    count = int(
        max(min(_SCREENING_VALUES / row_count, _SCREENING_FLOPS / flops), _MIN_SCREENING_DRAWS)
    )
    if 2 * count > len(draws):
        return draws
    if not fit.thetas.size:
        return draws[select_spaced_indices(len(draws), count)]
    return draws[np.unique(select_representatives(fit.thetas[draws], count))]


class HeldOutRatios:
    """Each row's terms at each of `draws`, in arrays of shape (draw_count, row_count).

    `observe_draw` takes the terms from states that another check has factorized, and
    `complete_draws` computes the rest. Read the arrays only after that.
    """

    def __init__(self, fit: FittedModel, rng: Rng, store_pit: bool = False) -> None:
        self.fit = fit
        self.rng = rng
        self.target = fit.build_target()
        self.is_gaussian = fit.latent_model.likelihood.is_gaussian
        self.all_draws = select_loo_draws(fit)
        self.draws = _select_screening_draws(fit, self.all_draws)
        self._indices = {draw: index for index, draw in enumerate(self.draws.tolist())}
        row_count = len(fit.y)
        shape = (len(self.draws), row_count)
        dtype = np.float64 if row_count < 10**5 else np.float32
        self.log_predictive = np.empty(shape, dtype)
        self.log_fitted = np.empty(shape, dtype)
        entry_count = len(fit.latent_model.unique_inputs.index)
        self.pit_terms = np.empty((len(self.draws), entry_count * store_pit), dtype)
        self.is_outlying = np.zeros(shape, dtype=bool)
        """Whether the row's f lies where its Gaussian has no mass, as in another mode."""
        self.log_densities = np.full(len(self.draws), np.nan)
        """The log density of each draw's state, or NaN until its terms are computed."""
        self._corrected_sites = None if self.is_gaussian else self._select_corrected_sites()

    def _select_corrected_sites(self) -> IntArray:
        """Return all the sites, or as many of the most influential as the limit allows."""
        state = self.fit.restore_state(self.target, 0, self.rng)
        influence = build_cavities(self.fit, state).influence
        row_count = len(self.fit.y)
        is_small = row_count <= _MAX_FULLY_CORRECTED_ROWS
        max_count = (_MAX_CORRECTIONS if is_small else _MAX_COSTLY_CORRECTIONS) // row_count
        return np.argsort(-influence)[: max(max_count, 1)]

    def observe_draw(self, draw: int, state: State) -> None:
        """Store the terms of `draw`, if it is one of `draws`. Calls may be concurrent."""
        if (index := self._indices.get(draw)) is None:
            return
        if self._corrected_sites is None:
            terms = heldout.compute_gaussian_terms(self.fit, state)
        else:
            cavities = build_cavities(self.fit, state)
            terms = cavities.compute_shifted_terms(self._corrected_sites)
            self.is_outlying[index] = cavities.is_outlying[cavities.index]
        self.log_predictive[index] = terms.log_predictive
        self.log_fitted[index] = terms.log_fitted
        if self.pit_terms.size:
            self.pit_terms[index] = terms.pit_terms
        self.log_densities[index] = state.log_density

    def complete_draws(self) -> None:
        """Factorize at the draws that were not observed."""
        draws = self.draws[np.isnan(self.log_densities)]
        calls = self.fit.map_states(
            lambda draw, state, *_: self.observe_draw(draw, state),
            self.target,
            draws,
            self.rng,
            repeat(None),
        )
        for _ in log_iteration(calls, "Leaving out each row", len(draws)):
            pass

    def evaluate_rows(self, rows: IntArray) -> tuple[Array, Array]:
        """Return the log densities, and the log predictive densities of `rows`, at `all_draws`."""
        if len(self.draws) == len(self.all_draws):
            return self.log_densities, self.log_predictive[:, rows]
        fit = self.fit
        if (corrected_sites := self._corrected_sites) is None:
            return RowDensities(fit, rows).evaluate_points(fit.thetas[self.all_draws])

        def evaluate_draw(draw: int, state: State, *_: object) -> tuple[float, Array]:
            terms = build_cavities(fit, state).compute_shifted_terms(corrected_sites)
            return state.log_density, terms.log_predictive[rows]

        calls = fit.map_states(evaluate_draw, self.target, self.all_draws, self.rng, repeat(None))
        results = log_iteration(calls, "Leaving out influential rows", len(self.all_draws))
        log_densities, log_predictive = map(np.array, zip(*results, strict=True))
        return log_densities, log_predictive
