"""Integrals over the several latent values of a cell, against a normal distribution."""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
from scipy.special import ndtri

from gpppl.likelihoods.site_likelihood import TiltedMoments
from gpppl.utils.types import Array

_NODES_PER_AXIS = {1: 16, 2: 8, 3: 5, 4: 4}
_SOBOL_NODE_COUNT = 256
_MAX_UPDATES = 12
_MAX_FAR_UPDATES = 6
_MAX_FAR_FRACTION = 0.25
"""If more cells have their mass beyond the rule after those updates, the sites are unusable."""
_MAX_SHIFT = 1.0
"""In the rule's sds. With `_VARIANCE_RANGE`, the region in which its moments are accurate."""
_VARIANCE_RANGE = (0.4, 1.8)
_MIN_VARIANCE_RATIO = 0.1
"""A rule that puts all the weight on one node shows only that the mass is narrower than this."""


@cache
def get_normal_rule(dimension: int) -> tuple[Array, Array]:
    """Return nodes of shape (node, dimension) and log weights, for the standard normal.

    The rule is Gauss-Hermite in few dimensions, and otherwise quasi-random with exact moments.
    """
    if dimension in _NODES_PER_AXIS:
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_PER_AXIS[dimension])
        indices = np.array(list(product(range(len(nodes)), repeat=dimension)))
        return nodes[indices], np.log(weights / weights.sum())[indices].sum(axis=1)
    from scipy.stats import qmc

    count = max(_SOBOL_NODE_COUNT // 2, 1 << (4 * dimension).bit_length())
    half = ndtri(qmc.Sobol(dimension, rng=0).random(count))
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / count), half.T).T
    return np.vstack([half, -half]), np.full(2 * count, -np.log(2 * count))


@np.errstate(all="ignore")
def compute_joint_moments(
    log_likelihood: Callable[[Array], Array], mean: Array, variance: Array, center: Array, sd: Array
) -> TiltedMoments:
    """Integrate N(`mean`, `variance`) times the likelihood, jointly over each cell's sites.

    The arguments have shape (function, cell). `log_likelihood` maps (node, site) to (node, cell).
    Each rule starts at `center` and `sd`, and is moved and reshaped until it resolves the mass.
    In the result, a cell's log likelihood and log mass are divided equally among its sites.
    On failure the means are NaN and the mass is zero, which ends a run of EP.
    """
    function_count = len(mean)
    normals, log_weights = get_normal_rule(function_count)
    log_weights = log_weights + 0.5 * np.vecdot(normals, normals)
    outer = (normals[:, :, None] * normals[:, None, :]).reshape(len(normals), -1)
    identity = np.eye(function_count)
    roots = sd.T[:, :, None] * identity
    for update in range(_MAX_UPDATES):
        deviations = normals @ roots.transpose(2, 1, 0).reshape(function_count, -1)
        nodes = center.ravel() + deviations
        terms = np.fmax(log_likelihood(nodes), -1e300)
        squares = (nodes - mean.ravel()) ** 2 * (0.5 / variance.ravel())
        log_terms = terms + log_weights[:, None] - squares.reshape(-1, *mean.shape).sum(axis=1)
        max_log_term = log_terms.max(axis=0)
        weights = np.exp(log_terms - max_log_term)
        total = weights.sum(axis=0)
        weights /= total
        log_ratios = np.log(roots.diagonal(axis1=1, axis2=2)).T - 0.5 * np.log(variance)
        log_mass = max_log_term + np.log(total) + log_ratios.sum(axis=0)
        shifts = weights.T @ normals
        covariances = (weights.T @ outer).reshape(roots.shape)
        covariances -= shifts[:, :, None] * shifts[:, None, :]
        is_beyond_rule = np.abs(shifts) > 2 * _MAX_SHIFT
        is_far = (
            update >= _MAX_FAR_UPDATES and is_beyond_rule.any(axis=1).mean() > _MAX_FAR_FRACTION
        )
        if is_far or not np.isfinite(covariances).all():
            center = np.full(mean.shape, np.nan)
            log_mass = np.full(len(total), -np.inf)
            break
        center = center + np.matvec(roots, shifts).T
        is_moving = np.abs(shifts).max(axis=1) > _MAX_SHIFT
        # The pivots of the Cholesky factor are the conditional variances.
        lower = np.linalg.cholesky(covariances + 1e-12 * identity)
        pivots = lower.diagonal(axis1=1, axis2=2) ** 2
        is_resolved = ((pivots > _VARIANCE_RANGE[0]) & (pivots < _VARIANCE_RANGE[1])).all(axis=1)
        is_resolved &= ~is_moving
        if is_resolved.all():
            roots = roots @ lower
            break
        # Mass at the rule's edge looks narrow, so a rule that still moves must not contract.
        floors = np.where(is_beyond_rule, 1.0, _MIN_VARIANCE_RATIO)
        floors[is_resolved] = 0.0
        roots = roots @ np.linalg.cholesky(covariances + floors[:, :, None] * identity)
    return TiltedMoments(
        nodes,
        np.tile(terms / function_count, function_count),
        np.tile(weights, function_count),
        np.tile(log_mass / function_count, function_count),
        center.ravel(),
        np.vecdot(roots, roots).T.ravel(),
    )
