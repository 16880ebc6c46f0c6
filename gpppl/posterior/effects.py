"""Add coefficients, group effects and correlations between levels to a result's posterior.

They are not variables of the model, so each is drawn given the stored draw of f and θ.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.blocks import Block
from gpppl.analysis.fingerprint import list_gps
from gpppl.inputs.levels import format_label
from gpppl.kernels.algebra import Kernel, Sum
from gpppl.kernels.approximations import Inducing, find_approximations, get_exact_kernel
from gpppl.kernels.categorical import Coregion
from gpppl.posterior.effect_terms import EffectLayout, EffectPrior, has_coefficients
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.solvers.dense import DenseSolver
from gpppl.solvers.lapack import solve_triangular
from gpppl.solvers.selection import find_cheapest_solver
from gpppl.utils.errors import log
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, RandomSeed, Rng
from gpppl.utils.validation import read_seed

EFFECT_ATTRIBUTE = "gpppl_term"
"""The attribute of each added variable. It holds the name of its term."""
_RELATIVE_NOISE = 1e-9
"""f is conditioned on with this fraction of its variance as noise, since K may be singular."""

type Coordinates = Mapping[str, Sequence[Hashable]]
type Runs = list[tuple[slice, Kernel]]
"""Consecutive draws that share the kernel's parameters, with the kernel bound to those."""


def attach_effects(idata: xr.DataTree, model: pm.Model, random_seed: RandomSeed) -> None:
    """Add a labeled variable to the posterior group for each term that has coefficients."""
    if not any(_has_effects(gp.definition.kernel) for gp in list_gps(model)):
        return
    posterior = PosteriorDraws(idata, model)
    # The second entry separates this stream from the sampler's.
    rng = np.random.default_rng([int(read_seed(random_seed).integers(2**63)), 1])
    for gp_name, block in posterior.gps.items():
        if not _has_effects(block.kernel) or (runs := _bind_kernels(posterior, block)) is None:
            continue
        with limit_blas_threads():
            variables = [*_draw_effects(posterior, block, runs, rng), *_list_correlations(runs)]
        for term_name, suffix, coordinates, draws in variables:
            name = f"{gp_name}_" * (len(posterior.gps) > 1) + f"{term_name}_{suffix}"
            if name not in model.named_vars:
                coords = {f"{name}_{axis}": labels for axis, labels in coordinates.items()}
                values = draws.reshape(*posterior.shape, *map(len, coords.values()))
                idata["posterior"][name] = xr.DataArray(
                    values, coords, ["chain", "draw", *coords], attrs={EFFECT_ATTRIBUTE: term_name}
                )


def list_effect_names(posterior: xr.Dataset) -> list[str]:
    """Return the names of the variables that `attach_effects` added."""
    return [str(name) for name, x in posterior.data_vars.items() if EFFECT_ATTRIBUTE in x.attrs]


def _has_effects(kernel: Kernel) -> bool:
    has_coregion = any(isinstance(leaf, Coregion) for leaf in kernel.iterate_leaves())
    return has_coregion or any(map(has_coefficients, kernel.get_summands()))


def _bind_kernels(posterior: PosteriorDraws, block: Block) -> Runs | None:
    """Return None if the draws do not determine the kernel's parameters."""
    count = posterior.count
    values = [posterior.evaluate_node(x, np.arange(count)) for x in block.parameters]
    parameters = [x for x in values if x is not None]
    if len(parameters) < len(values):
        return None
    is_new = np.arange(count) == 0
    for value in parameters:
        is_new[1:] |= (value[1:] != value[:-1]).reshape(count - 1, value[0].size).any(axis=1)
    run_length = max(2**20 // len(block.solver.points), 1)
    is_new[::run_length] = True
    starts = np.flatnonzero(is_new)
    return [
        (slice(start, stop), block.kernel.bind_parameters(x[start] for x in parameters))
        for start, stop in zip(starts, [*starts[1:], count], strict=True)
    ]


def _list_correlations(runs: Runs) -> Iterator[tuple[str, str, Coordinates, Array]]:
    """Yield the correlation of each pair of levels, for each `Coregion` that is random."""

    def list_leaves(kernel: Kernel) -> list[Kernel]:
        return [leaf for term in kernel.get_summands() for leaf in term.iterate_leaves()]

    first_kernel = runs[0][1]
    for index, leaf in enumerate(list_leaves(first_kernel)):
        if not isinstance(leaf, Coregion):
            continue
        pairs = [", ".join(map(format_label, pair)) for pair in combinations(leaf.labels, 2)]
        upper = np.triu_indices(len(leaf.labels), 1)
        draws = np.empty((runs[-1][0].stop, len(pairs)))
        for rows, kernel in runs:
            bound = list_leaves(kernel)[index]
            assert isinstance(bound, Coregion)
            covariance = bound.compute_level_covariance()
            sds = np.sqrt(covariance.diagonal())
            draws[rows] = (covariance / np.outer(sds, sds))[upper]
        if np.ptp(draws, axis=0).any():
            yield first_kernel.get_leaf_names()[index], "correlation", {"pair": pairs}, draws


def _draw_effects(
    posterior: PosteriorDraws, block: Block, runs: Runs, rng: Rng
) -> Iterator[tuple[str, str, Coordinates, Array]]:
    """Yield each term's name, the variable's suffix, its coordinates and its draws."""
    assert block.gp is not None
    terms = block.kernel.get_named_terms()
    inputs = posterior.get_inputs(block)
    layouts = {
        index: EffectLayout(get_exact_kernel(term), inputs, block.solver.points)
        for index, term in enumerate(terms.values())
        if has_coefficients(term)
    }
    if not layouts:
        return
    name = posterior.get_name(block)
    means = None
    if block.rv is not None and posterior.has_variable(name):
        means = posterior.evaluate_node(block.gp.mean, np.arange(posterior.count))
    if block.rv is not None and block.is_finite and posterior.has_variable(block.rv.name):
        weights = posterior.read_variable(block.rv.name)
        coefficients = _convert_basis_weights(block, layouts, runs, weights, rng)
    elif means is not None:
        means = means.reshape(posterior.count, -1)
        coefficients = _condition_on_values(
            block, layouts, runs, posterior.read_variable(name), means, rng
        )
    else:
        log.info(
            f"The result has no coefficients, because it lacks the values of {name}. "
            "gpppl.draw with term= gives each term at any inputs."
        )
        return
    for index, draws in coefficients.items():
        layout = layouts[index]
        effects = layout.convert_to_effects(draws)
        yield list(terms)[index], layout.suffix, layout.list_coordinates(), effects


def _condition_on_values(
    block: Block, layouts: dict[int, EffectLayout], runs: Runs, f: Array, means: Array, rng: Rng
) -> dict[int, Array]:
    """Draw all the terms' coefficients jointly given f, by Matheron's rule."""
    assert block.gp is not None
    points = block.solver.points
    first_rows = block.gp.definition.unique_inputs.first
    memberships = {index: layout.build_membership(points) for index, layout in layouts.items()}

    def add_other_terms(kernel: Kernel) -> Kernel | None:
        others = [term for index, term in enumerate(kernel.get_summands()) if index not in layouts]
        return Sum.from_operands(*others) if others else None

    remainder = add_other_terms(block.kernel)
    remainder_solver = remainder and find_cheapest_solver(remainder, points)
    parts: dict[int, list[Array]] = {index: [] for index in layouts}
    for rows, kernel in runs:
        count = rows.stop - rows.start
        terms = kernel.get_summands()
        priors = {
            index: EffectPrior.from_term(get_exact_kernel(terms[index]), points, membership)
            for index, membership in memberships.items()
        }
        weights = {index: prior.draw_weights(count, rng) for index, prior in priors.items()}
        residuals = (f[rows] - means[rows])[:, first_rows]
        for index, prior in priors.items():
            residuals -= prior.compute_values(weights[index])
        if remainder_solver and (remainder := add_other_terms(kernel)):
            others = remainder_solver.build_operator(remainder)
            residuals -= others.multiply_root(rng.standard_normal((count, others.size)))
        operator = block.solver.build_operator(kernel)
        noise = _RELATIVE_NOISE * operator.variance + 1e-290
        alpha = operator.factorize_covariance(residuals[0], noise).solve(residuals)
        for index, prior in priors.items():
            updated = weights[index] + prior.multiply_transpose(alpha)
            parts[index].append(prior.compute_coefficients(updated))
    return {index: np.concatenate(arrays) for index, arrays in parts.items()}


def _convert_basis_weights(
    block: Block, layouts: dict[int, EffectLayout], runs: Runs, weights: Array, rng: Rng
) -> dict[int, Array]:
    """Return the coefficients of each term that is `Linear`, or is one `Inducing` basis."""
    width = block.solver.points.shape[1]
    coefficients = {}
    stop = 0
    for index, term in enumerate(block.kernel.get_summands()):
        basis = term.convert_to_basis(width)
        assert basis is not None
        start, stop = stop, stop + basis.count_functions(width)
        if index not in layouts:
            continue
        term_runs = [(rows, kernel.get_summands()[index]) for rows, kernel in runs]
        term_weights = weights[:, start:stop]
        match find_approximations(term):
            case []:
                parts = [
                    term_weights[rows, None] * _compute_scales(bound, width)
                    for rows, bound in term_runs
                ]
            case [Inducing(points=anchors)] if len(anchors) == stop - start:
                parts = list(
                    _iterate_inducing_coefficients(
                        layouts[index], anchors, term_runs, term_weights, rng
                    )
                )
            case _:
                continue
        coefficients[index] = np.concatenate(parts)
    return coefficients


def _compute_scales(term: Kernel, width: int) -> Array | float:
    basis = term.convert_to_basis(width)
    assert basis is not None
    return basis.compute_scales()


def _iterate_inducing_coefficients(
    layout: EffectLayout, anchors: Array, runs: Runs, weights: Array, rng: Rng
) -> Iterator[Array]:
    """Yield coefficients given a term's values at its inducing points, which are L `weights`."""
    membership = layout.build_membership(anchors)
    solver = DenseSolver(anchors)
    for rows, term in runs:
        exact = get_exact_kernel(term)
        prior = EffectPrior.from_term(exact, anchors, membership)
        prior_weights = prior.draw_weights(rows.stop - rows.start, rng)
        operator = solver.build_operator(exact)
        residuals = weights[rows] - operator.whiten_values(prior.compute_values(prior_weights))
        alpha = solve_triangular(operator.root, residuals, transpose=True)
        yield prior.compute_coefficients(prior_weights + prior.multiply_transpose(alpha))
