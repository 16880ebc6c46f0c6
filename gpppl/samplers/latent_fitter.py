"""Fit the Gaussian sites of a non-Gaussian likelihood, as a function of θ, by EP."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpppl.likelihoods.site_likelihood import (
    SiteLikelihood,
    compute_expected_change,
    compute_site_shift,
)
from gpppl.samplers import tuning
from gpppl.samplers.ep import SiteEvaluation, evaluate_sites, run_expectation_propagation
from gpppl.samplers.latent_modes import LatentPartition
from gpppl.samplers.latent_search import LatentModeSearch, build_anchor
from gpppl.samplers.mixture import log_sum_exp
from gpppl.samplers.site_fit import ModeSites
from gpppl.samplers.sites import fit_site_approximation
from gpppl.samplers.space import LatentHint, LogDensity, Mode
from gpppl.samplers.state import ConditionalModel, GaussianApproximation, Sites, State
from gpppl.samplers.target import TargetFitter
from gpppl.utils.types import Array, Rng

_MIN_GROUP_SIZE = 6
_MAX_GROUP_COUNT = 4


class LatentFitter(TargetFitter):
    """Evaluates EP's evidence, and collects EP's results as anchors of the site regression."""

    _last_run: tuple[Sites, SiteLikelihood] | None = None
    """The result of the last run of EP, and the likelihood that it approximates."""

    @property
    def _modes(self) -> tuple[ModeSites, ...]:
        return self.target.site_fit.modes

    def _replace_mode(self, index: int, mode: ModeSites) -> None:
        modes = (*self._modes[:index], mode, *self._modes[index + 1 :])
        self.target.site_fit = replace(self.target.site_fit, modes=modes)

    def run_expectation_propagation(
        self,
        conditional: ConditionalModel,
        tolerance: float = tuning.EP_TOLERANCE,
        min_log_density: float = -np.inf,
        start: Sites | None = None,
    ) -> SiteEvaluation | None:
        """Run EP from `start` or a warm start, and on failure from the prior. None if both fail."""
        if not np.isfinite(conditional.log_weight):
            return None
        start = start or self._modes[conditional.latent_mode].initial_sites or self.warm_start
        if start and self._last_run and start is self._last_run[0]:
            shift = compute_site_shift(self._last_run[1], conditional.get_likelihood())
            start = Sites(start.values + shift, start.noise)
        for sites in [None] if start is None else [start, None]:
            try:
                result = run_expectation_propagation(
                    self.target.solver.build_operator(conditional.kernel),
                    conditional.get_likelihood(),
                    sites,
                    tolerance,
                    min_log_density - conditional.log_weight,
                )
            except np.linalg.LinAlgError as error:
                self._record_error(error)
                continue
            self.warm_start = result.sites
            self._last_run = self.warm_start, conditional.get_likelihood()
            return result
        return None

    def approximate_posterior(
        self, conditional: ConditionalModel, tolerance: float = tuning.EP_TOLERANCE
    ) -> GaussianApproximation | None:
        """Return EP's approximation of the posterior of f at one θ, or None on failure."""
        result = self.run_expectation_propagation(conditional, tolerance)
        return GaussianApproximation(result.factorization, result.mean) if result else None

    def compute_log_density(self, thetas: Array) -> Array:
        """Return the log prior plus EP's log evidence. Where the sites fit badly, improve them."""
        anchor_counts = [len(mode.anchors) for mode in self._modes]
        # Consecutive points are often close, so each group shares its warm starts.
        groups = np.array_split(thetas, min(len(thetas) // _MIN_GROUP_SIZE, _MAX_GROUP_COUNT) or 1)
        values = np.concatenate(
            self.map_tasks(
                LatentFitter._evaluate_points, groups if self.target.is_expensive else [thetas]
            )
        )
        for index, anchor_count in enumerate(anchor_counts):
            if len(self._modes[index].anchors) > anchor_count and not self.is_final:
                self._fit_regression(index)
        return np.fmax(values, -np.inf)

    def _evaluate_points(self, thetas: Array) -> Array:
        return np.fromiter(map(self._sum_over_modes, self.target.build_conditionals(thetas)), float)

    def _sum_over_modes(self, conditional: ConditionalModel) -> float:
        """Estimate the sum over all the modes of f from the two most probable."""
        if (log_probabilities := conditional.latent_log_probabilities) is None:
            return self._compute_mode_log_density(conditional)
        indices = np.argsort(-log_probabilities)[:2]
        indices = indices[log_probabilities[indices] > np.log(tuning.MIN_LATENT_MODE_PROBABILITY)]
        conditionals = (self.target.select_latent_mode(conditional, index) for index in indices)
        values = np.array(list(map(self._compute_mode_log_density, conditionals)))
        return float(log_sum_exp(values) - log_sum_exp(log_probabilities[indices]))

    def _compute_mode_log_density(self, conditional: ConditionalModel) -> float:
        if self._modes[conditional.latent_mode].approximation is None:
            result = self.run_expectation_propagation(conditional, tuning.SCREENING_EP_TOLERANCE)
        else:
            result = self._refine_sites(conditional)
        return conditional.log_weight + result.log_evidence if result else -np.inf

    def _refine_sites(self, conditional: ConditionalModel) -> SiteEvaluation | None:
        """Evaluate the regressed sites. If they are inaccurate, run EP and add an anchor."""
        evaluation = self._evaluate_regressed_sites(conditional)
        if evaluation and evaluation.mismatch < tuning.MAX_SITE_MISMATCH:
            return evaluation
        start = evaluation.compute_updated_sites() if evaluation else None
        result = self.run_expectation_propagation(
            conditional, tuning.REFINING_EP_TOLERANCE, self._min_anchor_density, start
        )
        if result and self._accepts_anchor(
            conditional, conditional.log_weight + result.log_evidence
        ):
            self._add_anchor(conditional, result)
        return result

    def _evaluate_regressed_sites(self, conditional: ConditionalModel) -> SiteEvaluation | None:
        state = self._factorize_state(conditional)
        return evaluate_sites(state.factorization, conditional.get_likelihood()) if state else None

    @property
    def _min_anchor_density(self) -> float:
        return self.target.site_fit.max_log_density - (tuning.MAX_ANCHOR_DROP + self.space.size)

    def _accepts_anchor(self, conditional: ConditionalModel, log_density: float) -> bool:
        anchor_count = len(self._modes[conditional.latent_mode].anchors)
        max_count = min(tuning.MAX_ANCHORS_PER_PARAMETER * self.space.size, tuning.MAX_ANCHORS)
        return anchor_count < max_count and log_density > self._min_anchor_density

    def _add_anchor(self, conditional: ConditionalModel, result: SiteEvaluation) -> None:
        """Add `result` as an anchor, unless EP has converged to another mode of f."""
        if not self.target.is_in_latent_mode(conditional, result.mean):
            return
        sites = result.compute_updated_sites(tuning.ANCHOR_DAMPING)
        anchor = replace(build_anchor(conditional, result), sites=sites)
        max_log_density = max(self.target.site_fit.max_log_density, anchor.log_density)
        self.target.site_fit = replace(self.target.site_fit, max_log_density=max_log_density)
        mode = self._modes[conditional.latent_mode]
        self._replace_mode(conditional.latent_mode, replace(mode, anchors=(*mode.anchors, anchor)))

    def evaluate_local_state(self, theta: Array) -> tuple[float, State | None]:
        """Run EP. Its evidence is stationary in the sites, so they count as constants."""
        conditional = self.target.build_conditional(theta)
        approximation = None if self.target.partition else self._modes[0].approximation
        result = self._evaluate_regressed_sites(conditional) if approximation else None
        # A warm-up tolerates the regression's error, but a search for modes does not.
        if result is None or self.is_final or not result.mismatch < tuning.MAX_SITE_MISMATCH:
            start = result.compute_updated_sites() if result else self.warm_start
            result = self.run_expectation_propagation(conditional, start=start)
        if result is None:
            return -np.inf, None
        log_density = conditional.log_weight + result.log_evidence
        if approximation and not self.is_final and self._accepts_anchor(conditional, log_density):
            self._add_anchor(conditional, result)
        return log_density, State(conditional, result.factorization, log_density)

    def build_local_log_density(self, theta: Array) -> LogDensity:
        """Hold the sites fixed. EP's evidence is stationary in them, so its gradient is exact."""
        center = self.target.build_conditional(theta)
        result = self.run_expectation_propagation(center, start=self.warm_start)

        def compute_log_density(conditional: ConditionalModel) -> float:
            if result is None:
                return -np.inf
            if np.array_equal(conditional.theta, theta):
                return conditional.log_weight + result.log_evidence
            values, noise = result.sites
            likelihood = conditional.get_likelihood()
            shift = compute_site_shift(center.get_likelihood(), likelihood)
            state = self._factorize_state(replace(conditional, values=values + shift, noise=noise))
            expected_change = compute_expected_change(result.tilted, likelihood, shift)
            correction = result.log_evidence - result.factorization.log_evidence + expected_change
            return state.log_density + correction if state else -np.inf

        return lambda thetas: np.array(
            list(map(compute_log_density, self.target.build_conditionals(thetas)))
        )

    def build_proxy(self, theta: Array) -> TargetFitter | None:
        """Fix EP's sites at `theta`. Those of a log-concave likelihood change little with θ."""
        if self.target.likelihood_axes:
            return None
        conditional = self.target.build_conditional(theta)
        if (result := self.run_expectation_propagation(conditional)) is None:
            return None
        prior_variance = result.factorization.operator.variance
        if not conditional.get_likelihood().is_log_concave(result.mean, prior_variance):
            return None
        proxy = self.target.fix_sites(result.sites)
        return proxy.create_fitter() if proxy else None

    def resolve_latent_modes(
        self, modes: list[Mode], rng: Rng, hints: Sequence[LatentHint] = ()
    ) -> list[Mode]:
        """Split these modes of θ into one for each mode of f, unless the likelihood has one."""
        self.target.site_fit = replace(self.target.site_fit, has_searched_modes=True)
        best = max(modes, key=lambda mode: mode.log_mass)
        conditional = self.target.build_conditional(best.theta)
        result = self.run_expectation_propagation(conditional, start=best.warm_start)
        if result is None or conditional.get_likelihood().is_log_concave(
            result.mean, result.factorization.operator.variance
        ):
            return modes
        self.clear_latent_modes()
        search = LatentModeSearch(self, self.run_expectation_propagation, rng)
        search.find_modes(modes, hints)
        if not search.modes:
            return modes
        anchors = [mode.anchor for mode in search.modes]
        self.target.site_fit = replace(
            self.target.site_fit,
            modes=tuple(ModeSites((anchor,), initial_sites=anchor.sites) for anchor in anchors),
            partition=LatentPartition(search.modes) if len(anchors) > 1 else None,
            has_all_modes=search.is_complete,
            max_log_density=max(anchor.log_density for anchor in anchors),
        )
        return [mode.hyperparameters for mode in search.modes]

    def clear_latent_modes(self) -> None:
        """Discard the modes of f and their sites, before a new search."""
        self.target.site_fit = replace(
            self.target.site_fit, modes=(ModeSites(),), partition=None, max_log_density=-np.inf
        )

    def fit_site_approximation(self, thetas: Array) -> None:
        """Run EP at `thetas`, or at as many points in each mode of f, and regress the sites."""
        # The sites affect only the proposals, so this generator need not be the caller's.
        rng = np.random.default_rng(0)
        if not self.space.size and not self.target.site_fit.has_searched_modes:
            self.resolve_latent_modes([Mode.create_fixed_mode()], rng)
        for index in range(len(self._modes)):
            if partition := self.target.partition:
                thetas = partition.mixture.get_component(index).draw_points(len(thetas), rng)
            for conditional in self.target.build_conditionals(_order_by_proximity(thetas)):
                conditional = replace(conditional, latent_mode=index)
                if result := self.run_expectation_propagation(conditional):
                    self._add_anchor(conditional, result)
            if not self._modes[index].anchors:
                self.require_solvable(thetas)
                raise ValueError(
                    "The likelihood is zero for every f that was tried. Check that each observed "
                    "value is in the likelihood's support."
                )
            self._fit_regression(index)

    def _fit_regression(self, index: int) -> None:
        solver = self.target.solver
        if self.is_final and solver.flops > tuning.MIN_EXPENSIVE_FLOPS:
            max_mismatch = tuning.MAX_SAMPLING_NOISE_MISMATCH
        else:
            max_mismatch = tuning.MAX_SHARED_NOISE_MISMATCH
        mode = self._modes[index]
        approximation = fit_site_approximation(mode.anchors, max_mismatch * solver.caches_gram)
        self._replace_mode(index, replace(mode, approximation=approximation))


def _order_by_proximity(thetas: Array) -> Array:
    """Order the points by greedy nearest neighbor, so that each is a warm start for the next."""
    scaled = thetas / (thetas.std(axis=0) + 1e-300)
    remaining = list(range(1, len(thetas)))
    path = [0]
    while remaining:
        squared_distances = ((scaled[remaining] - scaled[path[-1]]) ** 2).sum(axis=1)
        path.append(remaining.pop(squared_distances.argmin()))
    return thetas[path]
