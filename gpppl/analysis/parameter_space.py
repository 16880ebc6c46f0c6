"""Describe the hyperparameters to the samplers: their prior, and what the inputs can resolve."""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpppl.analysis.blocks import Block
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.periodic_terms import find_periodic_terms
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import KnownValues
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.samplers.ranges import SearchRanges, build_search_ranges
from gpppl.samplers.space import ParameterSpace
from gpppl.utils.types import Array, IntArray

_ANCHOR_COUNT = 12
_NEIGHBOR_COUNT = 4
_SPACED_POINT_COUNT = 32


def build_parameter_space(
    hyper: Hyperparameters, predictor: LinearPredictor, known: KnownValues
) -> ParameterSpace:
    """Return the hyperprior for the samplers. The search ranges are computed on first use."""
    blocks = predictor.blocks

    def compute_log_prior(thetas: Array) -> Array:
        return hyper.evaluate_prior(thetas)[0]

    @cache
    @np.errstate(all="ignore")
    def get_ranges() -> SearchRanges:
        probes = [_build_probe(block) for block in blocks]

        def compute_correlations(thetas: Array) -> Array:
            rows = []
            for theta in thetas:
                (kernels,) = predictor.bind_kernels(1, hyper.evaluate_prior(theta[None])[1])
                pairs = zip(probes, kernels, strict=True)
                rows.append(np.concatenate([probe(kernel).ravel() for probe, kernel in pairs]))
            return np.nan_to_num(np.array(rows), posinf=0.0, neginf=0.0)

        terms = find_periodic_terms(hyper, predictor, known)
        return build_search_ranges(hyper.start, compute_log_prior, compute_correlations, terms)

    matrix_entries = sum(block.matrix_entry_count for block in blocks)
    return ParameterSpace(
        hyper.start, compute_log_prior, get_ranges, len(blocks[0].index) + matrix_entries
    )


def _build_probe(block: Block) -> Callable[[Kernel], Array]:
    """Return a function that samples `block`'s correlations, at pairs of every distance."""
    if block.gp is None:
        return _normalize_parameters
    points = block.solver.points
    anchors = points[_select_indices(len(points), _ANCHOR_COUNT)]
    # Ranks would hide clusters, and a standard deviation would follow one far input.
    scale = np.subtract(*np.quantile(points, [0.75, 0.25], axis=0))
    scale = np.where(scale > 0, scale, np.ptp(points, axis=0) + 1e-300)
    indices = [_select_indices(len(points), _SPACED_POINT_COUNT)]
    neighbor_count = min(_NEIGHBOR_COUNT, len(points) - 1)
    for anchor in anchors:
        distances = np.abs((points - anchor) / scale).sum(axis=1)
        indices.append(np.argpartition(distances, neighbor_count)[: neighbor_count + 1])
    others = points[np.unique(np.concatenate(indices))]
    pairs = Grid(anchors, others)
    diagonal = Diagonal(anchors)

    def compute_correlations(kernel: Kernel) -> Array:
        kernel = get_exact_kernel(kernel)
        covariance = kernel.evaluate_pairs(pairs) + np.zeros((len(anchors), len(others)))
        return covariance / np.mean(kernel.evaluate_pairs(diagonal))

    return compute_correlations


def _normalize_parameters(kernel: Kernel) -> Array:
    """Return rows of a covariance or design matrix, divided by their largest magnitude."""
    parts = []
    for value in map(np.atleast_1d, kernel.get_parameters()):
        rows = value[_select_indices(len(value), _ANCHOR_COUNT)] if value.ndim > 1 else value
        parts.append(rows.ravel() / np.abs(rows).max())
    return np.concatenate(parts)


def _select_indices(count: int, max_count: int) -> IntArray:
    """Like `select_spaced_indices`, but rounded to the nearest index."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)
