"""`verify`'s test of f and its weights given the hyperparameters, by score identities."""

from typing import NamedTuple

import numpy as np

from gpppl.checks.series import Quantity, Series, list_elements
from gpppl.graph.affine import strip_identities
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.state import State
from gpppl.solvers.base import Factorization
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, Rng

_MAX_SITES = 200
_MAX_WEIGHTS = 60
_DITHER = 1e-3


class DrawTerms(NamedTuple):
    """One draw's terms at the tested sites, directions and weights, in that order."""

    value: Array
    mean: Array
    variance: Array
    shift: Array
    """Σg, in the notation of `LatentTest`."""
    paired: Array
    """A fresh draw of f − m. It is empty unless f is stored at too few rows to compute g."""


class LatentTest:
    """Tests f given each draw's θ.

    Let m and Σ be the Gaussian posterior's moments, and g the gradient of the log of the true
    likelihood over the Gaussian one. Then u = f − m − Σg is −Σ times the score, so that E[u] = 0
    and E[(f − m) uᵀ] = Σ. With Gaussian noise g = 0, and these are the conjugate mean and
    covariance themselves.
    """

    def __init__(self, fit: FittedModel, first_state: State, rng: Rng) -> None:
        self.fit = fit
        self.rng = rng
        latent_model = fit.latent_model
        gps = latent_model.gps
        is_single_gp = (
            len(gps) == 1 and strip_identities(latent_model.predictor.node) is gps[0].output
        )
        self.name = latent_model.get_block_name(gps[0]) if is_single_gp else "predictor"
        if latent_model.is_stacked:
            self.name = ", ".join(latent_model.list_function_names())
        self._subset_name = f"{self.name}_subset"
        self._has_subset = fit.has_variable(self._subset_name) and not latent_model.is_stacked
        if self._has_subset:
            stored_rows = fit.posterior[f"{self._subset_name}_row"].values
        else:
            stored_rows = latent_model.unique_inputs.first
        self._columns = select_spaced_indices(len(stored_rows), _MAX_SITES)
        self._rows = stored_rows[self._columns]
        self._sites = latent_model.unique_inputs.index[self._rows]
        direction_count = 4 if latent_model.solver.flops > 1e8 else 12
        self._directions = self._compute_directions(first_state.factorization, direction_count)
        self._weights: list[Quantity] = []
        self._select_weights(first_state.factorization)
        self._terms: list[DrawTerms] = []
        self._last_variances: tuple[Factorization, Array] | None = None
        self.has_draws = (
            self._has_subset
            or fit.compute_site_values(0) is not None
            or fit.compute_weights(0, first_state.factorization.operator) is not None
        )
        """False if the draws store neither f nor its weights."""

    def _select_weights(self, factorization: Factorization) -> None:
        """Choose the weights to test, if the model has a finite basis and the draws store them."""
        if factorization.feature_view is None:
            return
        if self.fit.compute_weights(0, factorization.operator) is None:
            return
        weights = [
            quantity
            for block in self.fit.latent_model.blocks
            if block.is_finite and block.rv is not None
            for quantity in list_elements(block.rv.name, "weight", np.arange(block.size))
        ]
        self._weight_indices = select_spaced_indices(len(weights), _MAX_WEIGHTS)
        self._weights = [weights[index] for index in self._weight_indices]
        self._weight_selector = np.eye(len(weights))[self._weight_indices]

    def _compute_directions(self, factorization: Factorization, count: int) -> Array:
        """Return principal directions of the posterior's correlation, by decreasing variance."""
        sites = self._sites
        units = ((np.arange(len(factorization.values)) == site) * 1.0 for site in sites)
        covariance = np.array(
            [factorization.multiply_posterior_covariance(unit)[0][sites] for unit in units]
        )
        sd = np.sqrt(np.maximum(covariance.diagonal(), 1e-12 * covariance.diagonal().max()))
        vectors = np.linalg.eigh(covariance / np.outer(sd, sd))[1].T[::-1]
        ranks = np.unique(np.round(np.geomspace(1, len(sites), count)).astype(int) - 1)
        return vectors[ranks] / sd if len(sites) > 1 else np.empty((0, 1))

    def add_terms(self, terms: DrawTerms) -> None:
        """Record the terms of the next draw."""
        self._terms.append(terms)

    def compute_terms(self, draw: int, state: State) -> DrawTerms:
        """Return the terms of `draw`. Requires `has_draws`."""
        fit = self.fit
        sites = self._sites
        factorization = state.factorization
        operator = factorization.operator
        offsets = fit.latent_model.compute_offsets(1, fit.get_hyperparameters(draw))[0]
        offset = np.broadcast_to(offsets, fit.latent_model.unique_inputs.index.shape)[self._rows]
        f = fit.compute_site_values(draw)
        weights = fit.compute_weights(draw, operator) if f is None or self._weights else None
        if f is None and weights is not None:
            f = operator.multiply_root(weights)
        if self._has_subset:
            sampled = fit.read_variable(self._subset_name)[draw, self._columns] - offset
        else:
            assert f is not None
            sampled = f[sites]

        shift = np.zeros(len(sites))
        solved = None
        paired = np.empty(0)
        if (likelihood := state.conditional.likelihood) is not None:
            if f is None:
                paired = self._append_projections(
                    (state.get_position().f - factorization.mean)[sites]
                )
            else:
                gradient = likelihood.compute_gradient(f) - factorization.compute_site_gradient(f)
                full_shift, solved = factorization.multiply_posterior_covariance(gradient)
                shift = full_shift[sites]
        value = self._append_projections(sampled + offset)
        mean = self._append_projections(factorization.mean[sites] + offset)
        shift = self._append_projections(shift)
        if self._weights and weights is not None:
            indices = operator.require_features().start + self._weight_indices
            value = np.append(value, weights[indices])
            mean = np.append(mean, factorization.mean_weights[indices])
            if solved is None:
                shift = np.append(shift, np.zeros(len(indices)))
            else:
                shift = np.append(shift, operator.multiply_root_transpose(solved)[indices])
        entry = self._last_variances
        if entry is None or entry[0] is not factorization:
            entry = self._last_variances = factorization, self._compute_variances(factorization)
        return DrawTerms(value, mean, entry[1], shift, paired)

    def _compute_variances(self, factorization: Factorization) -> Array:
        variances = [*factorization.compute_projected_variances(self._sites, self._directions)]
        if self._weights and (features := factorization.feature_view):
            variances.append(features.compute_quadratic_forms(self._weight_selector))
        return np.concatenate(variances)

    def _append_projections(self, site_values: Array) -> Array:
        return np.append(site_values, self._directions @ site_values)

    def build_series(self) -> Series:
        """Return the standardised statistics of the recorded draws."""
        values, means, variances, shifts, paired = map(np.array, zip(*self._terms, strict=True))
        site_count = len(self._sites)
        direction_count = len(self._directions)
        # Dither masks the rounding error in directions whose posterior variance is nearly zero.
        typical_variances = [
            np.full(site_count, variances[:, :site_count].mean()),
            np.ones(direction_count),
            variances[:, site_count + direction_count :].mean(axis=0),
        ]
        dither_sd = _DITHER * np.sqrt(np.concatenate(typical_variances))
        dither = dither_sd * self.rng.standard_normal(values.shape)
        sd = np.sqrt(np.maximum(variances, 0) + dither_sd**2)
        residual = (values - means + dither) / sd
        if paired.size:
            paired_residual = (paired + dither) / sd
            location = residual - paired_residual
            spread = residual**2 - paired_residual**2
        else:
            location = residual - shifts / sd
            spread = residual * location - 1
        if self.fit.latent_model.likelihood.is_gaussian:
            exact_mean = means.mean(axis=0)
            exact_variance = means.var(axis=0) + variances.mean(axis=0)
        else:
            exact_mean = (values - location * sd).mean(axis=0)
            exact_variance = values.var(axis=0) - (spread * sd**2).mean(axis=0)
        quantities = [
            *self._list_tested_elements(),
            *(Quantity(f"direction {rank + 1}", "joint") for rank in range(direction_count)),
            *self._weights,
        ]
        exact_sd = np.sqrt(np.maximum(exact_variance, 0))
        return Series(quantities, values, location, spread, exact_mean, exact_sd)

    def _list_tested_elements(self) -> list[Quantity]:
        if not self.fit.latent_model.is_stacked:
            return list_elements(self.name, "f", self._rows)
        functions, rows = np.divmod(self._rows, len(self.fit.y))
        return [
            quantity
            for index, name in enumerate(self.fit.latent_model.list_function_names())
            for quantity in list_elements(name, "f", rows[functions == index])
        ]

    def describe_method(self) -> str:
        """Return a sentence on what was tested, and how."""
        if self.fit.latent_model.likelihood.is_gaussian:
            method = "against the exact conjugate posterior, given each draw's hyperparameters"
        elif self._terms[0].paired.size:
            method = "against fresh draws given each draw's hyperparameters"
        else:
            method = (
                "by score identities, as there is no closed form: the score must have "
                "mean zero, and covariance −1 with f"
            )
        count = len(self._weights)
        weights = f", and {count} weight{'s' * (count > 1)}" if count else ""
        return (
            f"{self.name}: at {len(self._sites)} inputs and in {len(self._directions)} joint "
            f"directions{weights}, {method}."
        )
