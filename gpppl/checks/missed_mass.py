"""Points at which `verify` looks for posterior mass, found without the sampler's search."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.checks.exploration import anneal_weights, build_inflated_prior, explore_density
from gpppl.checks.phase_dispersion import find_folded_frequencies
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import remove_inducing_points
from gpppl.kernels.pairs import Grid
from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.ranges import BatchFunction, SearchRanges
from gpppl.samplers.space import LatentHint
from gpppl.samplers.state import ConditionalModel, Sites
from gpppl.samplers.target import Target, TargetFitter
from gpppl.solvers import lapack
from gpppl.solvers.contrasts import ContrastSolver
from gpppl.utils.types import Array, IntArray, Rng

_MAX_SITES = 96
"""The annealing uses this many sites, since its cost is cubic in them."""
_MIN_CELLS = 24
_SHIFT_VARIANCE = 1e6
"""Approximates the flat prior of a softmax's common shift."""
_ANCHOR_COUNT = 8
_SCREENED_COUNT = 48
_FREQUENCY_START_COUNT = 4
_NOISE_FACTOR_RANGE = 2.0
"""The sd of the log of a factor on the sites' noise, explored if the likelihood is not Gaussian."""


@dataclass
class SearchHints:
    """Starting points in θ and in the weights of f, for the search for modes."""

    thetas: list[Array] = field(default_factory=list)
    latent: list[LatentHint] = field(default_factory=list)
    uncovered_ranges: list[str] = field(default_factory=list)
    """A sentence for each part of the range that could not be searched."""


def search_independently(fit: FittedModel, rng: Rng) -> SearchHints:
    """Search for modes of f, of the hyperparameters and of any periods."""
    hints = SearchHints()
    target = fit.latent_model.build_target()
    fitter = target.create_fitter()
    distances = np.abs(fit.thetas - np.median(fit.thetas, axis=0)).sum(axis=1)
    central_theta = fit.thetas[distances.argmin()]
    conditional = target.build_conditional(central_theta)
    sites = None
    if not target.is_marginal_exact:
        if (approximation := fitter.approximate_posterior(conditional)) is None:
            hints.uncovered_ranges.append("The likelihood has no Gaussian approximation to search.")
            return hints
        sites = approximation.sites
        operator = approximation.factorization.operator
        likelihood = conditional.get_likelihood()
        if not likelihood.is_log_concave(approximation.mean, operator.variance):
            annealed = anneal_weights(operator, likelihood, len(fit.y), rng)
            hints.latent += [LatentHint(central_theta, weights) for weights in annealed]
    if target.space.size:
        _search_hyperparameters(fit, target, sites, hints, rng)
        _search_frequencies(fit, fitter, (sites or conditional).values, central_theta, hints, rng)
    return hints


def _search_hyperparameters(
    fit: FittedModel, target: Target, sites: Sites | None, hints: SearchHints, rng: Rng
) -> None:
    """With `sites`, a last coordinate scales their noise, which a wrong mode may have inflated."""
    size = target.space.size
    ranges = target.space.ranges if sites is None else _add_noise_axis(target.space.ranges)

    def build_log_density(
        compute_log_evidence: Callable[[ConditionalModel], float],
    ) -> BatchFunction:
        def compute_log_density(points: Array) -> Array:
            values = []
            for conditional, point in zip(
                target.build_conditionals(points[:, :size]), points, strict=True
            ):
                if sites is not None:
                    log_weight = (
                        conditional.log_weight - 0.5 * (point[-1] / _NOISE_FACTOR_RANGE) ** 2
                    )
                    noise = sites.noise * np.exp(point[-1])
                    conditional = replace(
                        conditional, log_weight=log_weight, values=sites.values, noise=noise
                    )
                is_supported = np.isfinite(conditional.log_weight)
                values.append(compute_log_evidence(conditional) if is_supported else -np.inf)
            return np.array(values)

        return compute_log_density

    selected = _select_sites(fit.latent_model, rng)
    log_density = build_log_density(_build_subset_evidence(fit.latent_model, selected))
    exploration = explore_density(log_density, build_inflated_prior(ranges, fit.thetas), rng)
    if not exploration.is_complete:
        hints.uncovered_ranges.append("The annealed search did not reach the posterior.")
    hints.thetas += list(exploration.basins[:, :size])
    if len(selected) < len(fit.latent_model.predictor.cells.points):
        # Rank the points that the subset could not distinguish by the density given all sites.
        points = exploration.tempered_points[:_SCREENED_COUNT]
        values = build_log_density(partial(_compute_full_density, target))(points)
        hints.thetas += list(points[np.argsort(-values)[:2], :size])


def _compute_full_density(target: Target, conditional: ConditionalModel) -> float:
    state = target.factorize_state(conditional)
    return state.log_density if state else -np.inf


def _add_noise_axis(ranges: SearchRanges) -> SearchRanges:
    return replace(
        ranges,
        center=np.append(ranges.center, 0.0),
        scale=np.append(ranges.scale, _NOISE_FACTOR_RANGE),
        grids=[*ranges.grids, np.zeros(1)],
    )


def _search_frequencies(
    fit: FittedModel,
    fitter: TargetFitter,
    values: Array,
    central_theta: Array,
    hints: SearchHints,
    rng: Rng,
) -> None:
    hyper = fit.latent_model.hyper
    target = fitter.target
    for frequency in target.space.ranges.frequency_axes:
        if not frequency.is_covered:
            name = next(rv.name for rv in hyper.rvs if frequency.axis in hyper.get_coordinates(rv))
            hints.uncovered_ranges.append(
                f"The prior of {name} allows more than {frequency.max_cycles:,.0f} cycles over "
                "the data, which is the most that is searched. Bound that prior."
            )
        cycles = find_folded_frequencies(frequency, values, rng)
        for template in (target.space.start, central_theta) if len(cycles) else ():
            thetas = frequency.solve_frequencies(template, cycles)[0]
            if len(thetas):
                densities = fitter.compute_log_density(thetas)
                log_masses = densities + np.log(frequency.compute_cycle_widths(thetas))
                log_likelihoods = densities - target.space.log_prior(thetas)
                best = np.argsort(-log_masses)[:_FREQUENCY_START_COUNT]
                hints.thetas += list(thetas[np.union1d(best, np.argsort(-log_likelihoods)[:1])])


def _select_sites(latent_model: LatentGaussianModel, rng: Rng) -> IntArray:
    """Select random anchor cells, and their neighbours at geometrically growing ranks."""
    cells = latent_model.predictor.cells
    count = len(cells.points)
    max_count = max(_MAX_SITES * 2 // (1 + latent_model.predictor.function_count), _MIN_CELLS)
    if count <= max_count:
        return np.arange(count)
    block = latent_model.blocks[0]
    points = block.solver.points[cells.points[:, 0].astype(int)]
    # Ranks make the inputs' units and outliers irrelevant.
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in points.T], axis=1)
    neighbor_ranks = np.geomspace(1, count, max_count // _ANCHOR_COUNT + 1).astype(int) - 1
    selected = [
        np.argsort(np.abs(ranks - ranks[anchor]).sum(axis=1))[neighbor_ranks[:-1]]
        for anchor in rng.choice(count, _ANCHOR_COUNT, replace=False)
    ]
    candidates = np.concatenate([*selected, rng.choice(count, max_count, replace=False)])
    return np.sort(list(dict.fromkeys(candidates))[:max_count])


def _build_subset_evidence(
    latent_model: LatentGaussianModel, selected: IntArray
) -> Callable[[ConditionalModel], float]:
    """Return the log posterior given the `selected` cells, computed without gpppl's solvers."""
    predictor = latent_model.predictor
    indices = predictor.cells.points[selected].T
    builders = list(map(_build_covariance_function, latent_model.blocks, indices, strict=True))
    functions = np.arange(predictor.function_count)
    sites = (selected + len(predictor.cells.points) * functions[:, None]).ravel()
    count = len(selected)
    spans = [slice(count * index, count * (index + 1)) for index in predictor.block_functions]
    shift_variance = _SHIFT_VARIANCE * isinstance(predictor.solver, ContrastSolver)
    shift_covariance = np.tile(shift_variance * np.eye(count), (len(functions),) * 2)
    diagonal = np.diag_indices(len(sites))

    def compute_log_density(conditional: ConditionalModel) -> float:
        matrix = shift_covariance.copy()
        try:
            for build, kernel, span in zip(builders, conditional.kernel, spans, strict=True):
                matrix[span, span] += build(kernel)
            matrix[diagonal] = matrix[diagonal] * (1 + 1e-10) + conditional.noise[sites]
            lower = lapack.factorize_in_place(matrix.T)
        except np.linalg.LinAlgError:
            return -np.inf
        whitened = lapack.solve_triangular(lower, conditional.values[sites])
        return conditional.log_weight - 0.5 * whitened @ whitened - np.log(lower.diagonal()).sum()

    return compute_log_density


def _build_covariance_function(block: Block, indices: IntArray) -> Callable[[Kernel], Array]:
    points = block.solver.points[indices]
    pairs = Grid(points, points)

    def evaluate_design(kernel: Kernel) -> Array:
        basis = kernel.convert_to_basis(points.shape[1])
        assert basis is not None
        features = basis.build_design(points)[indices] * basis.compute_scales()
        return features @ features.T

    def evaluate_kernel(kernel: Kernel) -> Array:
        # On so few sites, the exact kernel is cheaper than its inducing-point approximation.
        if block.is_finite:
            kernel = remove_inducing_points(kernel)
        return kernel.evaluate_pairs(pairs)

    evaluate = evaluate_design if block.is_design else evaluate_kernel
    mask = np.outer(indices >= 0, indices >= 0)
    if layout := block.solver.group_layout:
        mask &= np.equal.outer(layout.labels[indices], layout.labels[indices])
    return evaluate if mask.all() else lambda kernel: mask * evaluate(kernel)
