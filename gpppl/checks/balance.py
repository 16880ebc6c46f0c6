"""`verify`'s test of the hyperparameters, by invariance under an exact Metropolis step."""

from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from gpppl.checks.series import Quantity, Series, list_stored_elements
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.mixture import normalize_log_weights
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.regions import propose_move
from gpppl.samplers.state import ConditionalModel, State
from gpppl.samplers.target import Target
from gpppl.utils.types import Array, IntArray, Rng

_MIN_WEIGHT = 1e-9


class Step(NamedTuple):
    """A Metropolis step. Each pair holds the values at the draw and at the candidate."""

    log_densities: tuple[float, float]
    latent_modes: tuple[int, int]
    theta: Array
    """The candidate's θ."""
    log_ratio: float
    """The log Metropolis ratio, less the terms of an independence proposal."""


class BalanceTest:
    """Tests θ. If the draws are correct, a Metropolis step from them changes no expectation.

    The step's proposal covers the modes that both searches found, whether or not the draws do.
    With fixed hyperparameters there is no proposal, and the step is between the modes of f.
    """

    def __init__(
        self, fit: FittedModel, target: Target, proposal: Proposal | None, draws: IntArray, rng: Rng
    ) -> None:
        self.fit = fit
        self.target = target
        self.proposal = proposal
        self.thetas = fit.thetas[draws]
        self.has_trajectories = bool(proposal and proposal.dynamics)
        self._candidates = self.thetas
        self._log_proposed = self._log_current = np.zeros(len(draws))
        if proposal and not self.has_trajectories:
            self._candidates, self._log_proposed = proposal.draw_points(len(draws), rng)
            self._log_current = proposal.compute_log_pdf(self.thetas)
        self._steps: list[Step] = []

    def iterate_candidates(self) -> Iterator[ConditionalModel | None]:
        """Yield the model given each draw's proposed θ, or None where a trajectory proposes it."""
        if self.has_trajectories:
            return repeat(None)
        return self.target.build_conditionals(self._candidates)

    def compute_step(self, state: State, conditional: ConditionalModel | None, rng: Rng) -> Step:
        """Evaluate the step from a draw's `state`, given its item of `iterate_candidates`."""
        if conditional is None:
            assert self.proposal is not None and self.proposal.dynamics is not None
            candidate, log_ratio = propose_move(self.target, self.proposal.dynamics, state, rng)
            conditional = (candidate or state).conditional
        else:
            candidate = self.target.propose_state(conditional, rng, state)
            log_ratio = candidate.log_density - state.log_density if candidate else -np.inf
        return Step(
            (state.log_density, candidate.log_density if candidate else -np.inf),
            (state.conditional.latent_mode, (candidate or state).conditional.latent_mode),
            conditional.theta,
            log_ratio,
        )

    def add_step(self, step: Step) -> None:
        """Record the step from the next draw. Read the properties only after the last one."""
        self._steps.append(step)

    @cached_property
    def proposed(self) -> Array:
        """Each step's candidate θ."""
        return np.array([step.theta for step in self._steps])

    @property
    def latent_modes(self) -> IntArray:
        """The mode of f before and after each step, of shape (2, step)."""
        return np.transpose([step.latent_modes for step in self._steps])

    @property
    def log_densities(self) -> Array:
        """The log density at each draw and at its candidate, of shape (2, step)."""
        return np.transpose([step.log_densities for step in self._steps])

    @property
    def log_importance_ratios(self) -> Array:
        """The target's log density less the unnormalized proposal's, at the proposed θ."""
        return self.log_densities[1] - self._log_proposed

    @cached_property
    def acceptance(self) -> Array:
        """Each step's acceptance probability."""
        log_ratios = np.array([step.log_ratio for step in self._steps])
        return np.exp(np.minimum(log_ratios - self._log_proposed + self._log_current, 0.0))

    def _get_reference_sample(self, proposal: Proposal) -> tuple[Array, Array]:
        """Return weighted points for the table's exact moments. No test depends on them."""
        if self.has_trajectories:
            weights = np.concatenate([1 - self.acceptance, self.acceptance]) / len(self.thetas)
            return np.vstack([self.thetas, self.proposed]), weights
        if self.target.is_marginal_exact:
            return self.proposed, normalize_log_weights(self.log_importance_ratios)
        return proposal.points, proposal.weights

    def build_series(self) -> Series:
        """Return the expected change of each hyperparameter's moments under the step."""
        proposal = self.proposal
        assert proposal is not None
        old, new = self.log_densities
        center = proposal.weights @ proposal.points
        sd = np.sqrt(proposal.weights @ (proposal.points - center) ** 2)
        before, after = (np.clip((x - center) / sd, -4, 4) for x in (self.thetas, self.proposed))
        location, spread = (self.acceptance[:, None] * (before**k - after**k) for k in (1, 2))

        points, weights = self._get_reference_sample(proposal)
        exact_values = self._constrain_points(points[weights > _MIN_WEIGHT])
        weights = weights[weights > _MIN_WEIGHT]
        exact_mean = weights @ exact_values
        exact_sd = np.sqrt(weights @ (exact_values - exact_mean) ** 2)
        values = self._constrain_points(self.thetas)
        quantities = self._list_hyperparameters()
        if not self.target.is_marginal_exact:
            return Series(quantities, values, location, spread, exact_mean, exact_sd)
        # The log density detects a wrong dependence between hyperparameters with exact marginals.
        low, high = np.quantile(old, [0.002, 1.0]) + np.array([-1, 1])
        change = self.acceptance * (np.clip(old, low, high) - np.clip(new, low, high))
        return Series(
            [*quantities, Quantity("log density", "joint")],
            np.column_stack([values, old]),
            np.column_stack([location, change]),
            np.column_stack([spread, 0 * change]),
            np.append(exact_mean, np.nan),
            np.append(exact_sd, np.nan),
        )

    def _constrain_points(self, thetas: Array) -> Array:
        """Return the constrained values, with one column for each coordinate of θ."""
        hyper = self.fit.latent_model.hyper
        columns = [
            value.reshape(len(value), -1)[:, : len(hyper.get_coordinates(rv))]
            for rv, value in zip(hyper.rvs, hyper.evaluate_prior(thetas)[1], strict=True)
        ]
        return np.hstack(columns)

    def _list_hyperparameters(self) -> list[Quantity]:
        hyper = self.fit.latent_model.hyper
        quantities = []
        for rv in hyper.rvs:
            indices = np.arange(len(hyper.get_coordinates(rv)))
            quantities += list_stored_elements(self.fit, rv.name, "hyperparameter", indices)
        return quantities
