"""Test that each mode of the posterior has a fraction of the draws equal to its mass."""

from dataclasses import dataclass

import numpy as np

from gpppl.checks.balance import BalanceTest
from gpppl.checks.series import Quantity, Series
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.proposal import build_mode_mixture
from gpppl.samplers.space import Mode, compute_mode_masses
from gpppl.utils.types import Array, IntArray

_MIN_MASS = 0.01
_MAX_TESTED_MODES = 12
_MIN_UNVISITED_MASS = 0.03
"""An unvisited mode with more mass prevents a pass, even if few steps into it are accepted."""
_MAX_DESCRIBED_VALUES = 6
_MAX_SQUARED_DISTANCE = 12.0
"""For each dimension, in units of the Laplace approximation's variance."""


@dataclass(frozen=True)
class ModeTest:
    """The net flow out of each tested mode, whose mean is zero for correct draws."""

    series: Series
    descriptions: list[str]
    """The location of each tested mode, in the model's constrained variables."""

    def describe_largest_deficit(self) -> str:
        fractions = self.series.values.mean(axis=0)
        index = int((self.series.exact_mean - fractions).argmax())
        return (
            f"The mode at {self.descriptions[index]} has about {self.series.exact_mean[index]:.0%} "
            f"of the posterior mass, and {fractions[index]:.0%} of the draws."
        )

    @property
    def has_unvisited_mode(self) -> bool:
        is_unvisited = ~self.series.values.any(axis=0)
        return bool((self.series.exact_mean[is_unvisited] > _MIN_UNVISITED_MASS).any())


def build_mode_test(fit: FittedModel, balance: BalanceTest) -> ModeTest | None:
    """Test that the Metropolis steps of `balance` enter each mode as often as they leave it.

    Return None if the posterior has one mode and the draws lie in it.
    """
    if partition := balance.target.partition:
        thetas = partition.mixture.means
        masses = partition.masses
        before, after = balance.latent_modes
    elif balance.proposal:
        proposal = balance.proposal
        thetas = np.array([mode.theta for mode in proposal.modes])
        before, after, weighted = (
            _assign_modes(proposal.modes, points)
            for points in (balance.thetas, balance.proposed, proposal.points)
        )
        masses = np.bincount(weighted, proposal.weights, len(thetas) + 1)[:-1]
        if balance.has_trajectories:
            # `proposal.points` are then a short chain, which can itself have missed a mode.
            masses = compute_mode_masses(proposal.modes)
    else:
        return None

    tested = np.argsort(-masses)[:_MAX_TESTED_MODES]
    tested = tested[masses[tested] >= _MIN_MASS]
    is_inside = (before[:, None] == tested).astype(float)
    # The other tests cover a single mode, unless the draws lie elsewhere.
    if not len(tested) or (len(tested) == 1 and is_inside.mean() > masses[tested[0]] - 0.2):
        return None
    flow = balance.acceptance[:, None] * (is_inside - (after[:, None] == tested))
    descriptions = []
    for index in tested:
        parts = _describe_hyperparameters(fit, thetas[index])
        if partition:
            anchors = [mode.anchor for mode in partition.modes]
            parts.append(
                _describe_latent_value(
                    fit, [anchor.mean for anchor in anchors], index, thetas[index]
                )
            )
        descriptions.append(", ".join(parts))
    masses = masses[tested]
    quantities = [Quantity(f"mode {rank + 1}", "mode") for rank in range(len(tested))]
    sd = np.sqrt(masses * np.abs(1 - masses))
    series = Series(quantities, is_inside, flow, 0 * flow, masses, sd)
    return ModeTest(series, descriptions)


def _assign_modes(modes: list[Mode], thetas: Array) -> IntArray:
    """Return the index of each θ's mode, or `len(modes)` if it is far from all of them."""
    log_densities, squared_distances = build_mode_mixture(modes).compute_components(thetas)
    is_near = squared_distances.min(axis=0) < _MAX_SQUARED_DISTANCE * (2 + thetas.shape[1])
    return np.where(is_near, log_densities.argmax(axis=0), len(modes))


def _describe_hyperparameters(fit: FittedModel, theta: Array) -> list[str]:
    hyper = fit.latent_model.hyper
    parts = []
    for name, (value,) in zip(hyper.names, hyper.evaluate_prior(theta[None])[1], strict=True):
        text = ", ".join(f"{x:.4g}" for x in np.ravel(value)[:_MAX_DESCRIBED_VALUES])
        text += ", …" * (np.size(value) > _MAX_DESCRIBED_VALUES)
        parts.append(f"{name} = [{text}]" if np.ndim(value) else f"{name} = {text}")
    return parts


def _describe_latent_value(fit: FittedModel, means: list[Array], index: int, theta: Array) -> str:
    """Describe f at the site where this mode differs most from the others."""
    site = int(np.abs(means[index] - np.mean(means, axis=0)).argmax())
    unique_inputs = fit.latent_model.unique_inputs
    entry = unique_inputs.first[site]
    hyperparameters = fit.latent_model.hyper.evaluate_prior(theta[None])[1]
    offsets = fit.latent_model.compute_offsets(1, hyperparameters)[0]
    value = means[index][site] + np.broadcast_to(offsets, unique_inputs.index.shape)[entry]
    return f"a latent value of {value:.3g} in row {entry % len(fit.y)}"
