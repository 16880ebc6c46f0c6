"""A sampler's draws together with the analysis of their model."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import cached_property
from itertools import groupby

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.blocks import Block
from gpppl.analysis.variables import VariableMap
from gpppl.kernels.algebra import Kernel
from gpppl.posterior.model_lookup import find_model
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.result_cache import ResultCache, get_result_cache
from gpppl.posterior.sampler_fit import SamplerFit, is_costly_model
from gpppl.samplers.state import State
from gpppl.samplers.target import Target
from gpppl.samplers.tuning import MIN_FLOPS_PER_THREAD
from gpppl.solvers.base import CovarianceOperator
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.threads import map_in_threads
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)

_WARM_UP_STEPS = 15
_MIN_TESTED_DRAWS = 600
_MAX_TESTED_DRAWS = 2000
_TESTED_FLOPS = 8e9


class FittedModel(PosteriorDraws):
    """Draws of a model whose hyperparameters, Gaussian blocks and likelihood are analyzed.

    `read_posterior` builds one, and public functions accept it in place of the result. It caches
    its fitted targets. The analysis and the predictive components are in the result's `cache`.
    """

    mixture_fraction = 1.0
    """The fraction of its usual number of draws that `predict` uses."""

    def __init__(self, idata: xr.DataTree, model: pm.Model | None = None) -> None:
        model = find_model(idata, model)
        try:
            self.latent_model = get_result_cache(idata).analyze_model(model)
        except UnsupportedModelError as reason:
            raise UnsupportedModelError(f"gpppl can't use this model: {reason}.") from None
        self.known = dict(self.latent_model.known)
        self.blocks = self.latent_model.blocks
        self._targets: dict[bool, Target] = {}
        self.observed_variables = [x.variable for x in self.latent_model.likelihood.observed_parts]
        self.y = self.latent_model.y
        super().__init__(idata, model)
        # Cached predictions keep views of these, which must not change if the draws are edited.
        self.values = [self.read_variable(name).copy() for name in self.latent_model.hyper.names]
        """Draws of each hyperparameter, in its own units."""
        for rv, start in self.latent_model.start.items():
            if not self.has_variable(rv.name):
                continue
            if (shape := self.read_variable(rv.name).shape[1:]) != np.shape(start):
                raise ValueError(
                    f"These draws are of another model: {rv.name} has shape {shape} "
                    f"in them, and {np.shape(start)} in the model."
                )

    @property
    def has_weights(self) -> bool:
        """Whether the draws determine every block's weights."""
        return all(self._get_weight_source(block) for block in self.blocks)

    @property
    def is_costly(self) -> bool:
        """Whether the checks economize on factorizations, by sharing them and the proposal."""
        return is_costly_model(self.latent_model)

    @property
    def uses_threads(self) -> bool:
        """Whether a factorization is long enough for threads to outweigh the GIL."""
        return self.latent_model.solver.flops > MIN_FLOPS_PER_THREAD

    def get_name(self, block: Block) -> str:
        """Return the name under which a block's values are in the model."""
        return self.latent_model.get_block_name(block)

    def bind_kernels(self, draw: int) -> list[Kernel]:
        """Return each block's kernel with the parameters of one draw."""
        return self.latent_model.bind_kernels(1, self.get_hyperparameters(draw))[0]

    def bind_kernel(self, block: Block, draw: int) -> Kernel:
        """Return one block's kernel with the parameters of one draw."""
        return self.bind_kernels(draw)[self.blocks.index(block)]

    def build_operator(self, draw: int) -> CovarianceOperator:
        """Return the prior covariance of the blocks' sum at one draw."""
        return self.latent_model.solver.build_operator(self.bind_kernels(draw))

    def compute_site_offsets(self, draw: int) -> Array:
        """Return the linear predictor's offset at one draw, of shape (site,)."""
        offsets = self.latent_model.compute_offsets(1, self.get_hyperparameters(draw))[0]
        unique_inputs = self.latent_model.unique_inputs
        return np.broadcast_to(offsets, unique_inputs.index.shape)[unique_inputs.first]

    @cached_property
    def thetas(self) -> Array:
        """The unconstrained hyperparameters, of shape (draw, parameter)."""
        return self.latent_model.hyper.unconstrain_values(self.count, self.values)

    @cached_property
    def variables(self) -> VariableMap:
        """The map between the blocks' weights and the model's variables."""
        return VariableMap(self.latent_model)

    def get_hyperparameters(self, draw: int) -> list[Array]:
        """Return the hyperparameters of one draw, each with a first axis of length one."""
        return [value[draw : draw + 1] for value in self.values]

    def compute_site_values(self, draw: int) -> Array | None:
        """Return the blocks' sum at each site, from the stored f; None if f is not stored."""
        site = self.latent_model.predictor.node
        if site is None or (predictor := self.compute_node(site, draw)) is None:
            return None
        return predictor[self.latent_model.unique_inputs.first] - self.compute_site_offsets(draw)

    def compute_weights(self, draw: int, operator: CovarianceOperator) -> Array | None:
        """Return all the blocks' standard normal weights; None unless they or f are stored."""
        weights = []
        for block, part in zip(self.blocks, operator.parts, strict=True):
            if (name := self._get_weight_source(block)) is None:
                return None
            stored = self.read_variable(name)[draw : draw + 1]
            if name == block.require_rv().name:
                weights.append(
                    self.variables.compute_weights(
                        block, self.get_hyperparameters(draw), stored, part
                    )
                )
            else:
                assert block.gp is not None
                values = stored[0] - self.require_node(block.gp.mean, draw)
                weights.append(part.whiten_values(values[block.gp.definition.unique_inputs.first]))
        return np.concatenate(weights)

    def _get_weight_source(self, block: Block) -> str | None:
        """Return the name of the stored variable that determines a block's weights."""
        if block.rv is None:
            return None
        if self.has_variable(block.rv.name):
            return block.rv.name
        if (
            block.gp is None
            or block.is_finite
            or not self.has_variable(name := self.get_name(block))
        ):
            return None
        return None if self.compute_node(block.gp.mean, 0) is None else name

    def select_tested_draws(self) -> IntArray:
        """Return the draws at which `verify` factorizes, with a row per chain."""
        count = _MAX_TESTED_DRAWS
        if self.is_costly:
            affordable_count = _TESTED_FLOPS / self.latent_model.solver.flops
            count = int(np.clip(affordable_count, _MIN_TESTED_DRAWS, _MAX_TESTED_DRAWS))
        return self.select_spaced_draws(count)

    def iterate_states(
        self, target: Target, draws: IntArray, rng: Rng
    ) -> Iterator[tuple[int, State]]:
        """Yield each draw with its state. Consecutive draws at one θ share a factorization."""
        state = None
        for draw in draws:
            if state is not None and not np.array_equal(state.conditional.theta, self.thetas[draw]):
                state = None
            state = self.restore_state(target, draw, rng, state)
            yield draw, state

    def map_states[A, R](
        self,
        function: Callable[[int, State, Rng, A], R],
        target: Target,
        draws: IntArray,
        rng: Rng,
        arguments: Iterable[A],
    ) -> Iterator[R]:
        """Yield `function(draw, state, rng, argument)` for each draw and argument, in order.

        If `uses_threads`, the calls are concurrent, and each run of draws at one θ has its own
        generator, so that the results do not depend on the number of cores.
        """
        if not (self.uses_threads and self.thetas.size):
            states = self.iterate_states(target, draws, rng)
            for (draw, state), argument in zip(states, arguments, strict=False):
                yield function(draw, state, rng, argument)
            return

        def evaluate_run(task: tuple[list[tuple[int, A]], Rng]) -> list[R]:
            run, run_rng = task
            run_draws, run_arguments = zip(*run, strict=True)
            # A warm-up adapts its target's step size.
            states = self.iterate_states(copy(target), np.array(run_draws), run_rng)
            pairs = zip(states, run_arguments, strict=True)
            return [function(draw, state, run_rng, argument) for (draw, state), argument in pairs]

        items = zip(draws, arguments, strict=False)
        runs = groupby(items, lambda item: self.thetas[item[0]].tobytes())
        tasks = ((list(run), rng.spawn(1)[0]) for _, run in runs)
        for results in map_in_threads(evaluate_run, tasks):
            yield from results

    def restore_state(
        self, target: Target, draw: int, rng: Rng, factorized: State | None = None
    ) -> State:
        """Return the sampler's state at a draw. If f was not stored, it is drawn given θ."""
        conditional = (
            factorized.conditional if factorized else target.build_conditional(self.thetas[draw])
        )
        state = factorized or target.factorize_state(conditional)
        if state and not self.latent_model.likelihood.is_gaussian:
            weights = self.compute_weights(draw, state.factorization.operator)
            state = (
                target.warm_up_state(conditional, rng, _WARM_UP_STEPS)
                if weights is None
                else target.restore_state(state, weights)
            )
        if state is None:
            raise ValueError(
                f"The model gives draw {draw} zero density. The draws are of another model."
            )
        return state

    def reduce_mixture(self, fraction: float) -> FittedModel:
        """Return a copy whose predictions are faster and noisier, and are cached separately."""
        reduced = copy(self)
        reduced.mixture_fraction = fraction
        reduced.cache = ResultCache()
        return reduced

    def find_sampler_fit(self) -> SamplerFit | None:
        """Return the sampler's proposal and sites, if the result has them for this posterior."""
        cached = get_result_cache(self.idata).sampler_fit
        return cached.transfer_to_model(self.latent_model) if cached else None

    def adopt_sites(self, target: Target) -> None:
        """Make `build_target` use the sites that are already fitted in `target`."""
        if not target.is_marginal_exact:
            self._targets = dict.fromkeys((False, True), copy(target))
            # Predictions redraw f through the sites, so other calls on the result can't share them.
            self.cache = ResultCache()

    def build_target(self, fastest: bool = False) -> Target:
        """Return the posterior, with its site approximation fitted at these draws.

        The approximation is fitted once. Each call returns a copy, which the caller may tune.
        """
        if fastest not in self._targets:
            latent_model = self.latent_model
            target = latent_model.build_fastest_target() if fastest else latent_model.build_target()
            size = self.thetas.shape[1]
            draws = self.select_spaced_draws(24 + 8 * size).ravel() if size else np.array([0])
            target.fit_site_approximation(self.thetas[draws])
            self._targets[fastest] = target
        return copy(self._targets[fastest])
