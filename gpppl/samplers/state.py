"""The values that a chain passes between transitions. A site is one distinct input."""

from dataclasses import dataclass
from typing import NamedTuple

from gpppl.kernels.algebra import Kernel
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.solvers.base import Factorization
from gpppl.utils.types import Array


class Sites(NamedTuple):
    """Gaussian observations of f: their values and noise variances, each of shape (..., site)."""

    values: Array
    noise: Array


@dataclass(slots=True)
class ConditionalModel:
    """The model given one θ: the kernels, and Gaussian observations of f at the sites.

    Attributes
    ----------
    theta : ndarray of shape (parameter,)
        The unconstrained hyperparameters.
    log_weight : float
        The log prior, plus the part of the log likelihood that the observations omit.
    kernel : list of Kernel
        The numeric kernel of each block.
    values, noise : ndarray of shape (site,)
        The observations and their variances. Under a non-Gaussian likelihood they are
        placeholders until the target's site approximation is fitted.
    likelihood : SiteLikelihood or None
        The exact likelihood, if the observations only approximate it.
    latent_mode : int
        The index of the mode of f that the observations approximate.
    latent_log_probabilities : ndarray of shape (mode,) or None
        Each mode's approximate log probability at this θ. None if f has one mode.
    """

    theta: Array
    log_weight: float
    kernel: list[Kernel]
    values: Array
    noise: Array
    likelihood: SiteLikelihood | None = None
    latent_mode: int = 0
    latent_log_probabilities: Array | None = None

    def get_likelihood(self) -> SiteLikelihood:
        """Return `likelihood`, which must not be None."""
        if self.likelihood is None:
            raise TypeError("`likelihood` is None, because the Gaussian observations are exact.")
        return self.likelihood

    @property
    def log_selection_probability(self) -> float:
        """The log probability with which `Target.propose_state` selects `latent_mode`."""
        log_probabilities = self.latent_log_probabilities
        return 0.0 if log_probabilities is None else float(log_probabilities[self.latent_mode])


@dataclass(slots=True)
class Position:
    """One value of the latent function, or several stacked along a first axis.

    Attributes
    ----------
    weights : ndarray of shape (..., weight)
        The whitened coordinates of f, whose prior is standard normal.
    f : ndarray of shape (..., site)
        The function's values, less its prior mean.
    log_residual : ndarray of shape (...)
        The log ratio of the exact likelihood to that of the Gaussian observations.
    """

    weights: Array
    f: Array
    log_residual: Array


@dataclass(slots=True)
class State:
    """The state of a chain. A transition returns a new state, and never modifies its argument.

    Attributes
    ----------
    conditional : ConditionalModel
        The model given this state's θ.
    factorization : Factorization
        The posterior of f under the Gaussian observations of `conditional`.
    log_density : float
        The unnormalized log density that Metropolis steps compare.
    position : Position or None
        The weights and f. None where they are integrated out.
    """

    conditional: ConditionalModel
    factorization: Factorization
    log_density: float
    position: Position | None = None

    def get_position(self) -> Position:
        """Return `position`, which must not be None."""
        if self.position is None:
            raise TypeError("`position` is None, because f is integrated out of this state.")
        return self.position


@dataclass(frozen=True)
class GaussianApproximation:
    """A Gaussian posterior of f at one θ, with its `mean` of shape (site,)."""

    factorization: Factorization
    mean: Array

    @property
    def sites(self) -> Sites:
        """The Gaussian observations that give this posterior."""
        return Sites(self.factorization.values, self.factorization.noise)
