"""The posterior of one GP as a mixture of normal distributions, for `predict`."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from gpppl.analysis.blocks import Block
from gpppl.posterior.component import Component
from gpppl.posterior.exact_components import iterate_components, reduce_draws
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.gp_draws import GPDraws, iterate_gp_draws, select_gp_draws
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.result_cache import MixtureKey
from gpppl.solvers.base import TermIndex
from gpppl.solvers.derivatives import AnyQuery, predict_from_weights
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, IntArray

REPRESENTATIVE_COUNT = 100
DRAW_COUNT = 4000
"""The number of draws of f in the mixture, where f can't be integrated out."""
_MIN_STORED_DRAWS = 1000
_MIN_REDUCED_DRAWS = 1000
"""Fewer draws are not reduced to a weighted subset, since their representatives are noisy."""
_MAX_STORED_FLOPS = 4e10
_MAX_CANDIDATES = 4000
_MAX_CACHED_BYTES = 2**28


type ComponentSource = Callable[[], Iterator[Component]]
"""Each call yields the same components."""


def select_representatives(points: Array, count: int) -> IntArray:
    """Return indices of `count` rows that greedily minimize the energy distance to all rows."""
    if not points.size:
        return np.zeros(1, dtype=int)
    if len(points) <= count:
        return np.arange(len(points))
    candidates = select_spaced_indices(len(points), _MAX_CANDIDATES)
    scaled = ((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-300))[candidates]
    attraction = np.concatenate(
        [cdist(part, scaled).mean(axis=1) for part in np.array_split(scaled, 16)]
    )
    repulsion = np.zeros(len(candidates))
    selected = []
    for selected_count in range(count):
        selected.append((attraction - repulsion / (selected_count + 1)).argmin())
        repulsion += cdist(scaled, scaled[selected[-1:]])[:, 0]
    return candidates[selected]


def is_exact(fit: PosteriorDraws, block: Block) -> bool:
    """Return whether f can be integrated out, given θ and at most two linear coefficients."""
    if not isinstance(fit, FittedModel) or not fit.latent_model.likelihood.is_gaussian:
        return False
    others = [other for other in fit.latent_model.blocks if other is not block]
    is_small = all(
        b.is_finite and not b.gp and fit.has_variable(b.require_rv().name) for b in others
    )
    return is_small and sum(other.size for other in others) <= 2


def prepare_components(
    fit: PosteriorDraws, block: Block, term: TermIndex, is_derivative: bool = False
) -> ComponentSource:
    """Return the mixture. A small one is cached, so that later calls factorize nothing."""
    if not isinstance(fit, FittedModel):
        return _prepare_stored_components(fit, block)
    # `reduce_draws` probes a kernel's only term as f, and so not without f's prior mean.
    is_probed = term is None or len(block.kernel.get_named_terms()) > 1
    is_probed = is_probed and not is_derivative
    is_reduced = is_probed and fit.count >= _MIN_REDUCED_DRAWS and is_exact(fit, block)
    key = hash_used_draws(fit), block, is_reduced
    if (cached := fit.cache.components) is not None and cached[0] == key:
        return partial(iter, cached[1])
    source: ComponentSource | None
    operator_count = REPRESENTATIVE_COUNT
    if is_exact(fit, block):
        draws, weights = (
            _select_weighted_draws(fit, block, key)
            if is_reduced
            else (_select_exact_draws(fit, block), None)
        )
        source = partial(iterate_components, fit, block, draws, weights)
        operator_count = len(draws)
    elif (source := _prepare_sampled_components(fit, block)) is None:
        source = _prepare_stored_components(fit, block)
        operator_count = min(fit.count, DRAW_COUNT)
    if not _is_cacheable(fit, operator_count):
        return source
    components = list(source())
    fit.cache.components = key, components
    return partial(iter, components)


def _is_cacheable(fit: FittedModel, operator_count: int) -> bool:
    return (
        operator_count if fit.thetas.size else 1
    ) * fit.latent_model.solver.nbytes <= _MAX_CACHED_BYTES


def hash_used_draws(fit: FittedModel) -> bytes:
    """Hash every number that the components depend on. With Gaussian noise, f is not one."""
    names = [rv.name for rv in fit.list_other_variables()]
    if not fit.latent_model.likelihood.is_gaussian:
        names += [*fit.gps, *(gp.require_rv().name for gp in fit.gps.values())]
    digest = hashlib.sha256()
    for name in filter(fit.has_variable, names):
        digest.update(f"{name} {fit.read_variable(name).shape}".encode())
        digest.update(np.ascontiguousarray(fit.read_variable(name)).data)
    return digest.digest()


def _select_exact_draws(fit: FittedModel, block: Block) -> IntArray:
    """Return representatives of θ and of the other blocks' coefficients."""
    names = [other.require_rv().name for other in fit.latent_model.blocks if other is not block]
    coefficients = [fit.read_variable(name).reshape(fit.count, -1) for name in names]
    count = round(fit.mixture_fraction * REPRESENTATIVE_COUNT)
    return select_representatives(np.hstack([fit.thetas, *coefficients]), count)


def _select_weighted_draws(
    fit: FittedModel, block: Block, key: MixtureKey
) -> tuple[IntArray, Array | None]:
    """Return `reduce_draws` of the representatives, which is cached under `key`."""
    if (cached := fit.cache.weighted_draws) is None or cached[0] != key:
        reduced = reduce_draws(fit, block, _select_exact_draws(fit, block))
        cached = fit.cache.weighted_draws = key, reduced
    return cached[1]


def _make_component(draws: GPDraws) -> Component:
    return Component(partial(predict_from_weights, draws.operator, draws.weights), draws.given)


def _prepare_stored_components(fit: PosteriorDraws, block: Block) -> ComponentSource:
    """Condition on each draw's own f and θ."""
    affordable_count = _MAX_STORED_FLOPS / block.solver.flops
    draws = fit.select_draws(int(np.clip(affordable_count, _MIN_STORED_DRAWS, DRAW_COUNT)))
    return lambda: map(
        _make_component, iterate_gp_draws(fit, block, draws, np.random.default_rng(0))
    )


def _prepare_sampled_components(fit: FittedModel, block: Block) -> ComponentSource | None:
    """Redraw f at representative θ, so that one factorization serves many draws.

    Return None where the stored draws are the better choice.
    """
    latent_model = fit.latent_model
    selected = select_representatives(
        fit.thetas, round(fit.mixture_fraction * REPRESENTATIVE_COUNT)
    )
    needs_mixing_check = (
        not latent_model.likelihood.is_gaussian and fit.count > len(selected) and fit.has_weights
    )
    if needs_mixing_check and not fit.thetas.size and fit.count >= _MIN_STORED_DRAWS:
        return None
    needs_mixing_check = needs_mixing_check and not is_log_concave(fit, selected[0])

    def iterate_draws() -> Iterator[tuple[GPDraws, Array]]:
        rng = np.random.default_rng(0)
        target = fit.build_target()
        for draw in selected:
            state = fit.restore_state(target, draw, rng)
            count = round(fit.mixture_fraction * DRAW_COUNT) // len(selected)
            weights, f = target.draw_conditional(state, count, rng)
            yield select_gp_draws(fit, block, draw, state.factorization.operator, weights), f

    if not needs_mixing_check:
        return lambda: (_make_component(draws) for draws, _ in iterate_draws())

    components = []
    means = []
    variances = []
    for draw, (draws, f) in zip(selected, iterate_draws(), strict=True):
        if _is_cacheable(fit, REPRESENTATIVE_COUNT):
            components.append(_make_component(draws))
        else:
            moments = partial(_predict_with_new_operator, fit, block, draw, draws.weights)
            components.append(Component(moments, draws.given))
        means.append(f.mean(axis=0) + fit.compute_site_offsets(draw))
        variances.append(f.var(axis=0))
    has_mixed = have_chains_mixed(fit, fit.thetas[selected], np.array(means), np.array(variances))
    return partial(iter, components) if has_mixed else None


@np.errstate(invalid="ignore")
def is_log_concave(fit: FittedModel, draw: int) -> bool:
    """Test the likelihood on a grid over f's prior. If it passes, f has one mode given θ."""
    variance = fit.build_operator(draw).variance
    likelihood = fit.latent_model.likelihood.bind_site_likelihoods(
        1, fit.get_hyperparameters(draw)
    )[0]
    return likelihood.is_log_concave(np.zeros(len(variance)), variance)


def _predict_with_new_operator(
    fit: FittedModel, block: Block, draw: int, weights: Array, query: AnyQuery, term: TermIndex
) -> tuple[Array, Array]:
    operator = block.solver.build_operator(fit.bind_kernel(block, draw))
    return predict_from_weights(operator, weights, query, term)


def have_chains_mixed(fit: FittedModel, thetas: Array, means: Array, variances: Array) -> bool:
    """Test short chains, given a row of site moments for each, against all the stored draws."""
    between = means.var(axis=0)
    within = variances.mean(axis=0)
    # The differences between chains that θ explains are no sign of poor mixing.
    design = np.column_stack([np.ones(len(thetas)), thetas])
    residuals = means - design @ np.linalg.lstsq(design, means)[0]
    unexplained = (residuals**2).sum(axis=0) / max(len(design) - design.shape[1], 1)
    if (unexplained > within).any():
        return False
    draws = fit.select_draws(min(DRAW_COUNT, max(2**23 // len(fit.y), 200)))
    if (stored := fit.evaluate_node(fit.latent_model.predictor.node, draws)) is None:
        stored = _recompute_sites(fit, draws[:: max(len(draws) // _MIN_STORED_DRAWS, 1)])
    else:
        stored = stored[:, fit.latent_model.unique_inputs.first]
    tolerance = (0.25 + 4 / np.sqrt(len(stored))) * np.sqrt(between + within)
    is_shifted = np.abs(stored.mean(axis=0) - means.mean(axis=0)) > tolerance
    is_narrow = stored.std(axis=0) - np.sqrt(between + within) > tolerance
    return not (is_shifted | is_narrow).any()


def _recompute_sites(fit: FittedModel, draws: IntArray) -> Array:
    """Return the predictor at each site, from the stored weights."""
    rows = []
    for draw in draws:
        operator = fit.build_operator(draw)
        weights = fit.compute_weights(draw, operator)
        assert weights is not None
        rows.append(operator.multiply_root(weights) + fit.compute_site_offsets(draw))
    return np.array(rows)
