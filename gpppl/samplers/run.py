"""Run several chains, in threads, until their stored draws are nearly independent."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.chain import Chain, create_chain
from gpppl.samplers.diagnostics import MIN_ESS, compute_pareto_k
from gpppl.samplers.draws import Draws
from gpppl.samplers.monitoring import compute_efficiency, find_heaviest_proposals, generate_warnings
from gpppl.samplers.proposal import Proposal, ProposalFitError, fit_proposal, refine_proposal
from gpppl.samplers.target import Target
from gpppl.solvers.base import CovarianceOperator
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, Rng

type Progress = Callable[[str, int], None]
"""Called with the name of the stage and the number of draws so far."""

_MAX_BATCH_VALUES = 2**23
_MIN_DIAGNOSED_DRAWS = 50
_MONITORED_SITE_COUNT = 16


@dataclass
class Runner:
    """Fits a proposal, runs the chains, and thins or refits until they mix.

    Attributes
    ----------
    target : Target
        The posterior. A run replaces its `site_fit`, and adapts its step size.
    select_outputs : callable or None
        Maps the covariance operator, the weights and f to the arrays to store. If None, neither
        the weights nor f are drawn.
    cores : int
        The maximum number of threads.
    progress : callable
        See `Progress`.
    result : Draws
        The draws of the current run.
    proposal : Proposal or None
        The proposal of the current run, if it has one.
    """

    target: Target
    select_outputs: Callable[[CovarianceOperator, Array, Array], dict[str, Array]] | None
    cores: int
    progress: Progress
    result: Draws = field(init=False, repr=False)
    proposal: Proposal | None = field(init=False, default=None, repr=False)
    _stop_event: threading.Event = field(init=False, default_factory=threading.Event)

    def draw_samples(
        self, chains: int, draws: int, tune: int | None, rng: Rng, hints: Array | None = None
    ) -> Draws:
        """Sample the target. On KeyboardInterrupt, return the draws so far, if there are any.

        `tune` is the number of warm-up steps, or None for the target's default. `hints`, of shape
        (point, parameter), are extra initial points for the mode search.
        """
        self.result = Draws(chains, draws)
        self.target.cores = self.cores
        try:
            if self.target.space.size:
                self._sample_with_refits(tune, rng, hints)
            else:
                self._sample_at_fixed_theta(tune, rng)
        except KeyboardInterrupt:
            if not self.result.draw_counts.min():
                raise
            self.result.interrupted = True
        self.result.warnings = list(generate_warnings(self.target, self.result, self.proposal))
        return self.result

    def _sample_at_fixed_theta(self, tune: int | None, rng: Rng) -> None:
        target = self.target
        result = self.result
        target.fit_site_approximation(target.space.start[None])
        result.tune = target.warm_up_step_count // 4 if tune is None else tune
        state = target.warm_up_state(target.build_conditional(target.space.start), rng, result.tune)
        chain_count = result.chain_count
        value_count = max(state.factorization.normal_count, 1) * chain_count
        batch_size = max(_MAX_BATCH_VALUES // value_count, 2)
        while (count := min(result.capacity - int(result.draw_counts.min()), batch_size)) > 0:
            total_count = count * chain_count
            values = {"theta": np.empty((total_count, 0)), "accepted": np.ones(total_count)}
            if self.select_outputs:
                weights, f = target.draw_conditional(state, total_count, rng)
                values |= self.select_outputs(state.factorization.operator, weights, f)
                if target.partition:
                    modes = target.find_latent_modes(state.conditional, f)
                    values["latent_mode"] = modes.astype(float)
            result.extend_chains(
                {
                    name: value.reshape(chain_count, count, *value.shape[1:])
                    for name, value in values.items()
                }
            )
            self.progress("Sampling", int(result.draw_counts.sum()))

    def _sample_with_refits(self, tune: int | None, rng: Rng, hints: Array | None) -> None:
        proposal = None
        draw_count = self.result.chain_count * self.result.capacity
        for effort in tuning.EFFORT_LEVELS:
            can_refit = effort < tuning.EFFORT_LEVELS[-1]
            self.progress("Finding the modes", 0)
            if proposal and proposal.dynamics:
                thetas = self.result.arrays["theta"]
                proposal = refine_proposal(self.target, proposal, thetas, rng, effort)
            else:
                proposal = fit_proposal(
                    self.target, rng, effort, hints, is_for_chains=True, draw_count=draw_count
                )
            can_restart = can_refit and not proposal.dynamics
            if can_restart and proposal.autocorrelation > tuning.REFIT_AUTOCORRELATION_TIME:
                hints = proposal.core.means[: tuning.MAX_RESTART_HINTS]
                continue
            if not proposal.dynamics and proposal.autocorrelation > tuning.MAX_AUTOCORRELATION_TIME:
                raise ProposalFitError
            hints = self._sample_with_proposal(proposal, tune, rng, can_refit)
            if hints is None:
                return

    def _sample_with_proposal(
        self, proposal: Proposal, tune: int | None, rng: Rng, can_refit: bool
    ) -> Array | None:
        """Fill `result`. Return hints for a refit if the proposal proves inadequate, else None."""
        result = Draws(self.result.chain_count, self.result.capacity)
        is_step_costly = bool(proposal.dynamics) or _should_hold_theta(self.target)
        predicted_time = proposal.autocorrelation
        if proposal.dynamics:
            # That prediction is rough, and extending a run wastes no step.
            predicted_time **= 1 / 3
        thin = predicted_time * tuning.MIN_EFFICIENCY * 1.2
        total_count = result.chain_count * result.capacity
        min_thin = min(tuning.TARGET_ESS * predicted_time / total_count, 1.0)
        result.thin = max(thin, min_thin) if is_step_costly else int(np.ceil(thin))
        if not proposal.dynamics:
            result.pareto_k = compute_pareto_k(np.log(proposal.weights[proposal.weights > 0]))
        result.tune = self.target.warm_up_step_count if tune is None else tune
        chains = [
            create_chain(self.target, proposal, stream) for stream in rng.spawn(result.chain_count)
        ]
        for _ in range(result.tune):
            for chain in chains:
                chain.advance_state(is_warm_up=True)
        self.result = result
        self.proposal = proposal
        while True:
            self._fill_result(chains)
            if total_count < MIN_ESS or result.capacity < _MIN_DIAGNOSED_DRAWS:
                return None
            samples = [sample for chain in chains for sample in chain.importance_samples]
            heaviest_thetas = proposal.points[:0]
            if samples:
                # The fit is final, so this changes only the warm start and anchors of a refit.
                with self.target.update_sites() as fitter:
                    result.max_weight_fraction, heaviest_thetas = find_heaviest_proposals(
                        fitter, proposal, samples
                    )
            efficiency = compute_efficiency(self.target, result)
            is_efficient = efficiency >= tuning.MIN_EFFICIENCY
            if can_refit and self._is_proposal_inadequate(proposal, efficiency):
                return np.vstack([proposal.core.means[: tuning.MAX_RESTART_HINTS], heaviest_thetas])
            is_too_slow = result.thin > max(2, tuning.MAX_AUTOCORRELATION_TIME * efficiency)
            is_stuck = result.arrays["accepted"].mean() < 1 / tuning.MAX_AUTOCORRELATION_TIME
            if proposal.dynamics and (is_too_slow or is_stuck):
                raise ProposalFitError
            if is_efficient or result.thin >= tuning.MAX_THINNING:
                return None
            shortfall = 1.1 * tuning.MIN_EFFICIENCY / efficiency
            result.increase_thinning(min(max(1.15, shortfall), 2.0) if is_step_costly else 2)

    def _is_proposal_inadequate(self, proposal: Proposal, efficiency: float) -> bool:
        if proposal.dynamics:
            # Jumps between regions can be slow whatever the surrogate.
            first, *others = proposal.dynamics.regions
            can_improve = first.impulse_probability < tuning.MAX_REFINED_IMPULSES and not others
            measured_time = self.result.thin / efficiency
            is_slow = measured_time > tuning.MAX_TRAJECTORY_SHORTFALL * proposal.autocorrelation
            return is_slow and can_improve and efficiency < tuning.MIN_EFFICIENCY / 2
        if efficiency >= tuning.MIN_EFFICIENCY:
            return self.result.max_weight_fraction > tuning.MAX_WEIGHT_FRACTION
        if self.result.max_weight_fraction > tuning.MAX_INEFFICIENT_WEIGHT_FRACTION:
            return True
        # With f integrated out, the importance weights should predict the chains' mixing.
        max_thinning = tuning.MAX_THINNING_RATIO * proposal.autocorrelation
        return self.target.is_marginal_exact and self.result.thin >= max_thinning

    def _fill_result(self, chains: list[Chain]) -> None:
        max_thread_count = self.cores if self.target.is_expensive else 1
        thread_count = min(max_thread_count, len(chains))
        indexed_chains = list(enumerate(chains))
        if thread_count == 1:
            self._advance_chains(dict(indexed_chains))
            return
        groups = [dict(indexed_chains[first::thread_count]) for first in range(thread_count)]
        with ThreadPoolExecutor(thread_count) as pool:
            try:
                for future in [pool.submit(self._advance_chains, group) for group in groups]:
                    # On some platforms a wait without a timeout blocks KeyboardInterrupt.
                    while not future.done():
                        with suppress(TimeoutError):
                            future.result(0.2)
                    future.result()
            except BaseException:
                self._stop_event.set()
                raise

    def _advance_chains(self, chains: dict[int, Chain]) -> None:
        """Advance the chains round-robin, so that an interrupt leaves them with similar lengths."""
        result = self.result
        batch_size = int(np.clip(3e7 / self.target.solver.flops, 1, 25))
        with limit_blas_threads():
            while not self._stop_event.is_set() and any(
                result.draw_counts[index] < result.capacity for index in chains
            ):
                for index, chain in chains.items():
                    final_count = min(result.draw_counts[index] + batch_size, result.capacity)
                    while result.draw_counts[index] < final_count:
                        self._record_draws(index, chain)
                self.progress("Sampling", int(result.draw_counts.sum()))

    def _record_draws(self, index: int, chain: Chain) -> None:
        """Record the next draw, and as one batch any further exact draws of f at its θ."""
        count = self.result.count_held_draws(index) if self.target.is_marginal_exact else 1
        chain.advance_to_draw(self.result.count_steps(index))
        state = chain.state
        values: dict[str, Array | float] = {
            "accepted": chain.acceptance_rate,
            "theta": state.conditional.theta,
            "log_density": state.log_density,
        }
        if state.position:
            stride = max(len(state.position.f) // _MONITORED_SITE_COUNT, 1)
            values["monitored_f"] = state.position.f[::stride]
        if self.target.partition:
            values["latent_mode"] = state.conditional.latent_mode
        operator = state.factorization.operator
        batch = {}
        if self.select_outputs and count > 1:
            weights, f = self.target.draw_conditional(state, count, chain.rng)
            batch = self.select_outputs(operator, weights, f)
        elif self.select_outputs:
            weights, f = self.target.draw_latent_values(state, chain.rng)
            values |= self.select_outputs(operator, weights, f)
        for row in range(count):
            self.result.append_draw(index, values | {name: x[row] for name, x in batch.items()})


def _should_hold_theta(target: Target) -> bool:
    """Return whether a step costs enough that consecutive draws should share it."""
    if target.is_marginal_exact:
        return target.solver.flops > tuning.MIN_GAUSSIAN_HOLDING_FLOPS
    return target.solver.flops > tuning.MIN_HOLDING_FLOPS or target.has_many_sites
