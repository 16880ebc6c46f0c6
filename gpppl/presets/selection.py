"""Choose inducing points or neighbors for a ready-made model that no exact solver can afford."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
from scipy.optimize import minimize

from gpppl.analysis.builder import build_latent_model
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.kernels.algebra import Kernel, Sum
from gpppl.kernels.approximations import Inducing, find_approximations, get_exact_kernel
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.kernels.sizing import select_inducing_points
from gpppl.kernels.vecchia import find_vecchia, remove_vecchia
from gpppl.presets.block_problem import BlockProblem, extract_gp_problem
from gpppl.presets.grouped_basis import (
    approximate_within_groups,
    is_costly_term,
    needs_grouped_basis,
)
from gpppl.presets.noise_function import complete_noise_kernel
from gpppl.presets.specification import ModelSpecification
from gpppl.presets.vecchia_selection import VecchiaSizer, scale_columns, supports_vecchia
from gpppl.samplers.modes import find_modes
from gpppl.samplers.optimization import add_mode
from gpppl.samplers.target import TargetFitter
from gpppl.solvers.approximation_error import (
    NEIGHBOR_COUNTS,
    SAFETY_FACTOR,
    measure_approximation_error,
)
from gpppl.solvers.grouped import has_group_terms, split_indicators
from gpppl.solvers.selection import choose_solver, find_cheapest_solver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.arrays import iterate_chunks, select_spaced_indices
from gpppl.utils.errors import log
from gpppl.utils.progress import log_progress
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, IntArray

MAX_EXACT_POINTS = 2000
"""With more distinct inputs than this, a basis replaces the dense solver."""
MAX_FALLBACK_POINTS = 4000
"""If no basis is accurate enough, the dense solver is used on up to this many distinct inputs."""
MAX_INDUCING_POINTS = 1500
_MIN_INDUCING_POINTS = 10
_MAX_CHEAP_INDUCING_POINTS = 64
"""A smaller basis costs little more than the rows do, so it gets a margin against a second fit."""
_MAX_INITIAL_INDUCING_POINTS = 300
_PILOT_ROW_COUNT = 350
_PILOT_CLUSTER_COUNT = 7
_PILOT_CLUSTER_SIZE = 20
_MIN_PILOT_ROWS_PER_CLASS = 50
_INITIAL_TOLERANCE = 0.04
"""The variance that the basis omits, as a fraction of what the data could resolve."""
_RESOLVED_TOLERANCE_FACTOR = 8.0
"""A posterior variance is far below the bound on it that `_INITIAL_TOLERANCE` is a fraction of."""
_SPACED_CANDIDATE_COUNT = 5000
_ISOLATED_CANDIDATE_COUNT = 2000
_ISOLATION_ANCHOR_COUNT = 500
_MAX_SCREENED_POINTS = 100_000
_DIFFERENCE_STEP = 1e-2
_MAX_MODE_DISTANCE = 0.5
"""In posterior sds. The mode only sizes a basis, which must also pass at the draws around it."""
_MAX_ATTEMPTS = 8
_THETA_TOLERANCE = 0.3
_INDUCING_POINTS_PER_NEIGHBOR = 20
"""At this ratio a fit and its checks cost about the same with either approximation."""
_CHEAP_NEIGHBORS = 30
"""So many are always tried, since a basis that has reached its initial limit usually grows."""
EXACT_FALLBACK_MESSAGE = (
    "No approximation is accurate enough, so gpppl is using the exact GP. This will be slow."
)


def select_approximation(specification: ModelSpecification) -> ModelSpecification:
    """Return `specification`, with a basis in its kernel if the exact GP would be slow."""
    points = UniqueInputs(specification.inputs.values).points
    has_zero_noise = specification.sigma is not None and not specification.sigma.all()
    if vecchia := find_vecchia(specification.kernel):
        if vecchia.has_reference or len(points) <= MAX_EXACT_POINTS or points.shape[1] == 1:
            return specification
        with limit_blas_threads(), log_progress("Scaling the inputs"):
            return scale_columns(specification, *_fit_pilot(specification))
    if specification.noise_kernel is not None and _has_dense_noise(specification, points):
        return specification
    is_grouped = has_group_terms(specification.kernel)
    max_exact_points = MAX_FALLBACK_POINTS if has_zero_noise else MAX_EXACT_POINTS
    if has_zero_noise if is_grouped else len(points) <= max_exact_points:
        return specification
    with pm.Model(model=None):
        kernel = specification.priors.complete_kernel(specification.kernel)
    if is_grouped:
        if not needs_grouped_basis(kernel, points, MAX_EXACT_POINTS):
            return specification
    elif _is_solver_affordable(specification, kernel, points):
        return specification
    log.info(
        f"The exact GP on {len(points):,} distinct inputs would be slow, "
        "so gpppl is choosing an approximation."
    )
    if find_approximations(specification.kernel):
        # The chosen basis replaces the user's approximations, which may hide several summands.
        specification = specification.remove_basis().assign_priors()
    with limit_blas_threads(), log_progress("Choosing an approximation"):
        pilot, theta = _fit_pilot(specification)
        if has_zero_noise:
            # No finite basis interpolates.
            sizer = VecchiaSizer(specification, pilot, theta, _INITIAL_TOLERANCE)
            return sizer.select_specification() or sizer.select_largest()
        return fit_basis(specification, pilot, theta, _INITIAL_TOLERANCE)


def _fit_pilot(specification: ModelSpecification) -> tuple[LatentGaussianModel, Array]:
    """Return the exact model of a few hundred rows, and its heaviest mode."""
    rows = _select_pilot_rows(specification)
    pilot = build_latent_model(replace(rows, kernel=remove_vecchia(rows.kernel)).build_model())
    if not pilot.space.size:
        return pilot, pilot.space.start
    modes = find_modes(pilot.build_target(), np.random.default_rng(0))
    return pilot, max(modes, key=lambda mode: mode.log_mass).theta


def _is_solver_affordable(specification: ModelSpecification, kernel: Kernel, points: Array) -> bool:
    solver = find_cheapest_solver(kernel, points)
    # A softmax couples the classes at every input, which is dense except in weight space.
    return (
        solver.is_finite_basis
        if specification.likelihood == "softmax"
        else not solver.has_cubic_cost
    )


def _has_dense_noise(specification: ModelSpecification, points: Array) -> bool:
    """Return whether the noise's GP needs the dense solver. Raise if that is unaffordable."""
    assert specification.noise_kernel is not None
    with pm.Model(model=None):
        kernel = complete_noise_kernel(specification.priors, specification.noise_kernel)
    is_dense = find_cheapest_solver(kernel, points).has_cubic_cost
    if is_dense and len(points) > MAX_FALLBACK_POINTS:
        raise ValueError(
            f"The noise kernel is exact on {len(points):,} distinct inputs, and the limit is "
            f"{MAX_FALLBACK_POINTS:,}. Give sigma a finite basis, such as gpppl.Inducing or "
            "gpppl.Hilbert, or restrict a Matérn kernel to one input."
        )
    return is_dense


def _select_pilot_rows(specification: ModelSpecification) -> ModelSpecification:
    """Keep evenly spaced rows of the sorted data, with a minimum count from each class.

    A few clusters of rows are added, without which roughness would look like noise.
    """
    y = specification.y
    columns = [*specification.rows.arrays.values(), y, *specification.inputs.values.T[::-1]]
    order = np.lexsort(columns)
    classes = y if specification.labels else np.zeros(len(y))
    selections = []
    for label in np.unique(classes):
        group = order[classes[order] == label]
        count = max(_PILOT_ROW_COUNT * len(group) // len(order), _MIN_PILOT_ROWS_PER_CLASS)
        selections.append(group[select_spaced_indices(len(group), count)])
    if len(order) > MAX_EXACT_POINTS and not has_group_terms(specification.kernel):
        points = specification.inputs.values[order]
        scaled = points / (points.std(axis=0) + 1e-300)
        for anchor in select_spaced_indices(len(order), _PILOT_CLUSTER_COUNT + 2)[1:-1]:
            distances = ((scaled - scaled[anchor]) ** 2).sum(axis=1).astype(np.float32)
            selections.append(order[np.argsort(distances, kind="stable")[:_PILOT_CLUSTER_SIZE]])
    return specification.select_rows(np.unique(np.concatenate(selections)))


def fit_basis(
    specification: ModelSpecification,
    latent_model: LatentGaussianModel,
    theta: Array,
    tolerance: float,
) -> ModelSpecification:
    """Alternate between sizing the basis for θ and finding θ's mode under that basis.

    `latent_model` and `theta` give the first kernel and noise; they may be of a subset of the rows.
    A Vecchia approximation is returned as soon as one passes that costs less than the basis. If
    nothing passes, the result is the exact GP or the largest Vecchia approximation.
    """
    points = UniqueInputs(specification.inputs.values).points
    exact = specification.remove_basis()
    max_count = min(MAX_INDUCING_POINTS, len(points) // 3)
    problem = extract_gp_problem(latent_model, theta)
    precision = np.sum(1 / problem.noise) * len(specification.y) / len(latent_model.y)
    root = None
    largest_count = 0
    for attempt in range(_MAX_ATTEMPTS):
        count_limit = max_count if attempt else min(max_count, _MAX_INITIAL_INDUCING_POINTS)
        is_large = largest_count >= _MAX_INITIAL_INDUCING_POINTS
        variances = _compute_resolved_variances(problem) if is_large else float(1 / precision)
        select_points = partial(
            _select_basis_points,
            points=points,
            max_count=count_limit,
            tolerance=tolerance,
            variances=variances,
        )
        kernel, largest_count = _build_inducing_kernel(exact, problem.kernel, points, select_points)
        is_costly = largest_count >= _MAX_INITIAL_INDUCING_POINTS
        if is_costly and supports_vecchia(exact) and not has_group_terms(exact.kernel):
            max_neighbors = max(largest_count // _INDUCING_POINTS_PER_NEIGHBOR, _CHEAP_NEIGHBORS)
            sizer = VecchiaSizer(exact, latent_model, theta, tolerance)
            if selected := sizer.select_specification(max_neighbors):
                return selected
        candidate = replace(exact, kernel=kernel, basis_tolerance=tolerance)
        latent_model = build_latent_model(candidate.build_model())
        previous_theta = theta
        target = latent_model.build_fastest_target()
        if root is not None:
            theta = _update_theta(target.create_fitter(), theta, root)
        elif modes := add_mode(target, theta, []):
            theta = modes[0].theta
            root = modes[0].root
        problem = extract_gp_problem(latent_model, theta)
        precision = np.sum(1 / problem.noise)
        is_stable = attempt and np.abs(theta - previous_theta).max() < _THETA_TOLERANCE
        if not is_stable and attempt + 1 < _MAX_ATTEMPTS:
            continue
        error = measure_approximation_error(*problem)
        if is_stable and error.scale_errors(SAFETY_FACTOR).is_within_limits:
            bases = find_approximations(kernel)
            count = sum(len(basis.points) for basis in bases if isinstance(basis, Inducing))
            log.info(f"Using {count} inducing points. gpppl.sample will check them.")
            return candidate
        if largest_count >= max_count:
            break
        # A factorization costs the cube of the count, so a large basis grows in small steps.
        tolerance /= 1.7 if is_large else 2.5
    is_exact_cheap = not find_cheapest_solver(
        get_exact_kernel(problem.kernel), points
    ).has_cubic_cost
    last_sizer = None
    if supports_vecchia(exact) and not is_exact_cheap:
        last_sizer = VecchiaSizer(exact, latent_model, theta, tolerance)
        if selected := last_sizer.select_specification():
            return selected
    if len(points) <= MAX_FALLBACK_POINTS or is_exact_cheap:
        log.warning(EXACT_FALLBACK_MESSAGE)
        return exact
    if last_sizer:
        if last_sizer.measure_error(NEIGHBOR_COUNTS[-1]).excess < error.excess:
            return last_sizer.select_largest()
        log.warning(
            f"No approximation passes its check. gpppl is using {largest_count:,} inducing points, "
            "which come closest. gpppl.basis_error gives their error."
        )
        return replace(candidate, basis_tolerance=None)
    raise ValueError(
        f"No basis of up to {max_count:,} inducing points is accurate enough for these "
        f"{len(points):,} inputs: it moves the posterior mean by {error.mean_shift:.2f} sd and the "
        f"sd by {error.sd_change:.0%}, with a kernel error of {error.kernel_error:.0%}. Use fewer "
        f"inputs, a smoother kernel such as ExpQuad, or at most {MAX_FALLBACK_POINTS:,} rows."
    )


def _update_theta(fitter: TargetFitter, start: Array, root: Array) -> Array:
    """Move near the mode, given a square `root` of the posterior covariance under another basis.

    A full search would take five times as many factorizations, and each basis is larger.
    """
    if not start.size:
        return start

    def compute_objective(position: Array) -> tuple[float, Array]:
        theta = start + root @ position
        points = np.vstack([theta, theta + _DIFFERENCE_STEP * root.T])
        values = -fitter.build_local_log_density(theta)(points)
        if not np.isfinite(values).all():
            return 1e300, np.zeros(len(start))
        return values[0], (values[1:] - values[0]) / _DIFFERENCE_STEP

    options = {"gtol": _MAX_MODE_DISTANCE, "ftol": 0.0, "maxfun": 20}
    origin = np.zeros(len(start))
    result = minimize(compute_objective, origin, jac=True, method="L-BFGS-B", options=options)
    return start + root @ result.x


def _select_candidates(kernel: Kernel, points: Array) -> tuple[IntArray, int]:
    """Return the indices of spaced points and then of isolated ones, and the count of the former.

    No basis from the spaced points alone is accurate at the outlying inputs of a large table.
    """
    if len(points) <= _SPACED_CANDIDATE_COUNT + _ISOLATED_CANDIDATE_COUNT:
        return np.arange(len(points)), len(points)
    spaced = select_spaced_indices(len(points), _SPACED_CANDIDATE_COUNT)
    others = np.setdiff1d(select_spaced_indices(len(points), _MAX_SCREENED_POINTS), spaced)
    anchors = points[select_spaced_indices(len(points), _ISOLATION_ANCHOR_COUNT)]
    anchor_variances = kernel.evaluate_pairs(Diagonal(anchors)) + 1e-300
    residuals = []
    for chunk in iterate_chunks(len(others), 256):
        block = points[others[chunk]]
        cross = kernel.evaluate_pairs(Grid(block, anchors)) + np.zeros((len(block), 1))
        explained = (cross**2 / anchor_variances).max(axis=1)
        residuals.append(kernel.evaluate_pairs(Diagonal(block)) - explained)
    isolated = others[np.argsort(-np.concatenate(residuals))[:_ISOLATED_CANDIDATE_COUNT]]
    return np.concatenate([spaced, isolated]), len(spaced)


def _compute_resolved_variances(problem: BlockProblem) -> Array:
    """Return the posterior variance at each point, under the basis of `problem`."""
    operator = choose_solver(problem.kernel, problem.points).build_operator(problem.kernel)
    variances = operator.factorize_covariance(problem.values, problem.noise).variance
    # A point that the basis does not reach has almost no variance.
    return np.maximum(variances, np.quantile(variances, 0.01) + 1e-300)


def _select_basis_points(
    kernel: Kernel, points: Array, max_count: int, tolerance: float, variances: Array | float
) -> Array:
    """Add points until the residual variances average `tolerance` of the posterior's.

    `variances` has the posterior variance at each point, so that dense data get more points.
    A scalar is instead the reciprocal of the data's total precision, which each point adds.
    """
    candidates, spaced_count = _select_candidates(kernel, points)
    priorities = 1 / variances[candidates] if isinstance(variances, np.ndarray) else None

    def should_stop(residuals: Array, count: int) -> bool:
        if priorities is None:
            error = residuals[:spaced_count].mean() / (variances * count)
        else:
            error = (residuals * priorities)[:spaced_count].mean() / _RESOLVED_TOLERANCE_FACTOR
        limit = tolerance * min(count / _MAX_CHEAP_INDUCING_POINTS, 1.0) ** 3
        return count >= max_count or bool(count >= _MIN_INDUCING_POINTS and error <= limit)

    selected = select_inducing_points(
        kernel, points[candidates], max_count, should_stop, priorities
    )
    assert selected is not None, "`should_stop` accepts `max_count` points."
    return selected


def _build_inducing_kernel(
    exact: ModelSpecification,
    bound_kernel: Kernel,
    points: Array,
    select_points: Callable[[Kernel], Array],
) -> tuple[Kernel, int]:
    """Approximate each summand that is not finite. Also return the largest count of points."""
    terms = []
    largest_count = 0
    width = points.shape[1]
    is_grouped = has_group_terms(exact.kernel)
    references = get_exact_kernel(bound_kernel).get_summands()
    for term, reference in zip(exact.kernel.get_summands(), references, strict=True):
        if reference.convert_to_basis(width) or (
            is_grouped and not is_costly_term(reference, points)
        ):
            terms.append(term)
            continue
        selected = exact.inputs.replace_values(select_points(split_indicators(reference, width)[1]))
        terms.append(approximate_within_groups(term, reference, selected))
        largest_count = max(largest_count, len(selected.values))
    return (Sum.from_operands(*terms) if len(terms) > 1 else terms[0]), largest_count
