"""The immutable result of fitting Gaussian sites to a likelihood, for every mode of f."""

from dataclasses import dataclass, replace

import numpy as np

from gpppl.samplers.latent_modes import LatentPartition
from gpppl.samplers.sites import Anchor, SiteApproximation
from gpppl.samplers.state import Sites


@dataclass(frozen=True)
class ModeSites:
    """The site approximation for one mode of f, and the EP results that it is regressed on."""

    anchors: tuple[Anchor, ...] = ()
    approximation: SiteApproximation | None = None
    initial_sites: Sites | None = None
    """The sites from which EP stays in this mode. None if the likelihood is log-concave."""


@dataclass(frozen=True)
class SiteFit:
    """The sites that a target uses, and the values from which a fitter resumes their fit."""

    modes: tuple[ModeSites, ...] = (ModeSites(),)
    partition: LatentPartition | None = None
    """None unless f has several modes."""
    has_all_modes: bool = True
    """False if f has more modes than the chains can move between."""
    has_searched_modes: bool = False
    max_log_density: float = -np.inf
    """The maximum over the anchors."""
    warm_start: Sites | None = None
    """The result of the last EP run."""
    is_final: bool = False
    """Whether the proposal is fitted. See `TargetFitter.is_final`."""

    def add_anchors(self, before: SiteFit, after: SiteFit) -> SiteFit:
        """Return a copy with the anchors that another fitter added between these two states."""
        modes = tuple(
            replace(mode, anchors=mode.anchors + new.anchors[len(old.anchors) :])
            for mode, old, new in zip(self.modes, before.modes, after.modes, strict=True)
        )
        return replace(
            self, modes=modes, max_log_density=max(self.max_log_density, after.max_log_density)
        )
