"""Search for the modes of f nearby_modes each mode of the hyperparameters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.ep import SiteEvaluation
from gpppl.samplers.latent_modes import (
    LatentMode,
    compute_laplace_sites,
    generate_joint_starts,
    generate_site_starts,
    is_same_mode,
    maximize_latent_density,
)
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.optimization import add_mode
from gpppl.samplers.sites import Anchor
from gpppl.samplers.space import LatentHint, Mode
from gpppl.samplers.state import ConditionalModel, Sites
from gpppl.samplers.target import TargetFitter
from gpppl.utils.types import Array, Rng


class PropagateFunction(Protocol):
    """The signature of `LatentFitter.run_expectation_propagation`."""

    def __call__(
        self,
        conditional: ConditionalModel,
        tolerance: float,
        min_log_density: float,
        start: Sites | None,
    ) -> SiteEvaluation | None:
        """Run EP at one θ. Return None on failure."""


def build_anchor(conditional: ConditionalModel, result: SiteEvaluation) -> Anchor:
    """Return EP's `result` at the θ of `conditional` as an anchor."""
    log_density = conditional.log_weight + result.log_evidence
    offset = conditional.get_likelihood().site_offset
    return Anchor(
        conditional.theta, result.sites, result.mean, result.variance, log_density, offset
    )


@dataclass
class LatentModeSearch:
    """Runs EP from many initial sites, and collects its distinct fixed points in `modes`."""

    fitter: TargetFitter
    propagate: PropagateFunction
    rng: Rng
    modes: list[LatentMode] = field(default_factory=list)
    is_complete: bool = True
    """False if there are more modes than the limit, and those dropped have over 1% of the mass."""
    _required_count: int = 0

    def find_modes(self, parents: list[Mode], hints: Sequence[LatentHint]) -> None:
        """Search from each mode of θ in `parents` and from `hints`, and set `modes`."""
        self._add_hints([hint for hint in hints if hint.is_required], np.inf)
        self._required_count = len(self.modes)
        for rank, parent in enumerate(sorted(parents, key=lambda mode: -mode.log_mass)):
            conditional = self.fitter.target.build_conditional(parent.theta)
            result = self.propagate(conditional, tuning.EP_TOLERANCE, -np.inf, parent.warm_start)
            if result is None:
                continue
            starts = generate_joint_starts(conditional.get_likelihood(), result, self.rng)
            if rank >= tuning.MAX_JOINT_SEARCHES:
                starts = iter([result.factorization.mean_weights])
            self._add_modes(
                conditional,
                chain.from_iterable(
                    self._find_local_sites(conditional, weights) for weights in starts
                ),
            )
        max_drop = tuning.MAX_DROP_AT_PARENT + self.fitter.space.size
        self._add_hints([hint for hint in hints if not hint.is_required], max_drop)
        self._expand_modes()
        modes = self._get_significant_modes()
        if len(modes) > tuning.MAX_LATENT_MODES:
            log_masses = np.array([mode.hyperparameters.log_mass for mode in modes])
            log_dropped = log_sum_exp(log_masses[tuning.MAX_LATENT_MODES :]) - log_sum_exp(
                log_masses
            )
            self.is_complete = bool(log_dropped < np.log(0.01))
        retained = [*modes[: tuning.MAX_LATENT_MODES], *self.modes[: self._required_count]]
        self.modes = list({id(mode): mode for mode in retained}.values())

    def _add_hints(self, hints: list[LatentHint], max_drop: float) -> None:
        for hint in hints:
            conditional = self.fitter.target.build_conditional(hint.theta)
            self._add_modes(
                conditional, self._find_local_sites(conditional, hint.weights), max_drop
            )

    def _expand_modes(self) -> None:
        """From each mode, heaviest first, move one site at a time."""
        expanded: set[int] = set()
        for _ in range(tuning.MAX_LATENT_MODES):
            pending = [mode for mode in self._get_significant_modes() if id(mode) not in expanded]
            if not pending or len(self._get_significant_modes()) > 2 * tuning.MAX_LATENT_MODES:
                return
            expanded.add(id(pending[0]))
            conditional = self.fitter.target.build_conditional(pending[0].anchor.theta)
            if result := self.propagate(
                conditional, tuning.EP_TOLERANCE, -np.inf, pending[0].anchor.sites
            ):
                self._add_modes(
                    conditional, generate_site_starts(conditional.get_likelihood(), result)
                )

    def _get_significant_modes(self) -> list[LatentMode]:
        modes = sorted(self.modes, key=lambda mode: -mode.hyperparameters.log_mass)
        min_log_mass = (
            modes[0].hyperparameters.log_mass - tuning.NEGLIGIBLE_LATENT_LOG_MASS if modes else 0.0
        )
        return [mode for mode in modes if mode.hyperparameters.log_mass > min_log_mass]

    def _find_local_sites(self, conditional: ConditionalModel, weights: Array) -> list[Sites]:
        """Return the sites at the mode that optimization reaches from `weights`, if any."""
        try:
            operator = self.fitter.target.solver.build_operator(conditional.kernel)
            # Symmetric data put EP's mean on a saddle, which an optimizer would not leave.
            weights = weights + 1e-2 * self.rng.standard_normal(len(weights))
            f = operator.multiply_root(
                maximize_latent_density(operator, conditional.get_likelihood(), weights)
            )
        except np.linalg.LinAlgError:
            return []
        return [compute_laplace_sites(operator, conditional.get_likelihood(), f)]

    def _add_modes(
        self,
        conditional: ConditionalModel,
        starts: Iterable[Sites],
        max_drop: float = tuning.MAX_DROP_AT_PARENT,
    ) -> None:
        max_log_density = max((mode.anchor.log_density for mode in self.modes), default=-np.inf)
        candidates: list[Anchor] = []
        for start in starts:
            result = self.propagate(
                conditional, tuning.REFINING_EP_TOLERANCE, max_log_density - max_drop, start
            )
            if result is None:
                continue
            anchor = build_anchor(conditional, result)
            max_log_density = max(max_log_density, anchor.log_density)
            nearby_anchors = [
                mode.anchor for mode in self.modes if _is_near(mode, conditional.theta)
            ]
            if not any(is_same_mode(anchor, other) for other in nearby_anchors + candidates):
                candidates.append(anchor)
        for anchor in candidates:
            if anchor.log_density > max_log_density - max_drop and (
                mode := self._optimize_theta(anchor)
            ):
                nearby_modes = [old for old in self.modes if _is_near(old, mode.anchor.theta)]
                if not any(is_same_mode(mode.anchor, old.anchor) for old in nearby_modes):
                    self.modes.append(mode)

    def _optimize_theta(self, anchor: Anchor) -> LatentMode | None:
        """Optimize θ while EP tracks the mode of f at `anchor`."""
        if not len(anchor.theta):
            return LatentMode(Mode.create_fixed_mode(anchor.log_density), anchor)
        for mode in add_mode(self.fitter, anchor.theta, [], anchor.sites):
            conditional = self.fitter.target.build_conditional(mode.theta)
            if result := self.propagate(conditional, tuning.EP_TOLERANCE, -np.inf, mode.warm_start):
                return LatentMode(mode, build_anchor(conditional, result))
        return None


def _is_near(mode: LatentMode, theta: Array) -> bool:
    return mode.hyperparameters.compute_squared_distance(theta) <= 4 + 2 * len(theta)
