"""The proposal and sites that `sample` fitted, kept so that the checks need not fit them again."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.samplers.proposal import Proposal
from gpppl.samplers.target import Target
from gpppl.samplers.tuning import MIN_FLOPS_PER_THREAD

_MAX_CHEAP_PARAMETER_COUNT = 5
_MAX_CHEAP_ROW_COUNT = 2000
_MAX_LOG_DENSITY_CHANGE = 1e-3


def is_costly_model(latent_model: LatentGaussianModel) -> bool:
    """Return whether fitting a proposal takes long enough that it should not be repeated."""
    has_many_parameters = latent_model.space.size > _MAX_CHEAP_PARAMETER_COUNT
    has_many_rows = len(latent_model.y) > _MAX_CHEAP_ROW_COUNT
    return has_many_parameters or has_many_rows or latent_model.solver.flops >= MIN_FLOPS_PER_THREAD


@dataclass(frozen=True)
class SamplerFit:
    """A proposal for θ, and the target whose sites were fitted with it.

    Neither depends on any draws, and both only propose, so they can serve in a test of the draws.
    """

    target: Target
    proposal: Proposal

    def transfer_to_model(self, latent_model: LatentGaussianModel) -> SamplerFit | None:
        """Return this fit with the target of `latent_model`; None if that is another posterior."""
        target = latent_model.build_fastest_target()
        old = self.target
        if (
            type(target) is not type(old)
            or target.space.size != old.space.size
            or not np.array_equal(target.solver.points, old.solver.points)
        ):
            return None
        target.site_fit = old.site_fit
        target.adaptation = copy(old.adaptation)
        theta = self.proposal.modes[0].theta[None]
        change = target.compute_log_density(theta) - old.compute_log_density(theta)
        if not abs(change[0]) < _MAX_LOG_DENSITY_CHANGE:
            return None
        return SamplerFit(target, self.proposal)
