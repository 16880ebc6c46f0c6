"""Compact regions of the inputs, which `kfold` leaves out whole."""

import numpy as np

from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.vecchia import compute_coordinates, compute_standard_weights
from gpppl.posterior.fitted_model import FittedModel
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, IntArray


def assign_spatial_blocks(fit: FittedModel, block_count: int) -> IntArray:
    """Return the block of each observed row, by the inputs of the model's first GP.

    The blocks depend on the inputs and the kernel's columns, but not on the posterior, so that
    models of the same columns are scored on the same blocks.
    """
    if not fit.latent_model.gps:
        raise ValueError("blocks= needs the inputs of a gpppl.GP. Pass your own as group_by=.")
    gp = fit.latent_model.gps[0]
    points = gp.solver.points
    kernel = get_exact_kernel(gp.kernel)
    weights = compute_standard_weights(kernel, points)
    locations = UniqueInputs(compute_coordinates(kernel, weights, points[gp.index[: len(fit.y)]]))
    if block_count > len(locations.points):
        raise ValueError(
            f"blocks={block_count:,} exceeds the {len(locations.points):,} distinct inputs."
        )
    return split_into_blocks(locations.points, block_count)[locations.index]


def split_into_blocks(coordinates: Array, block_count: int) -> IntArray:
    """Split the widest coordinate recursively, into blocks with nearly equal numbers of points."""
    labels = np.empty(len(coordinates), np.intp)
    pending = [(np.arange(len(coordinates)), 0, block_count)]
    while pending:
        indices, first_label, count = pending.pop()
        if count == 1:
            labels[indices] = first_label
            continue
        # Standardized columns tie in their spread, which rounding errors must not decide.
        spreads = coordinates[indices].std(axis=0)
        axis = np.argmax(spreads >= (1 - 1e-9) * spreads.max())
        ordered = indices[np.argsort(coordinates[indices, axis], kind="stable")]
        half = count // 2
        split = len(indices) * half // count
        pending.append((ordered[:split], first_label, half))
        pending.append((ordered[split:], first_label + half, count - half))
    return labels
