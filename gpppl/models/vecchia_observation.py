"""The observed variable of a Vecchia GP with Gaussian noise, in which f is integrated out."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from gpppl.graph.vecchia_density import ResponseDensity, ResponseDistribution
from gpppl.utils.types import Array, Rng


def observe_response(
    name: str,
    distribution: ResponseDistribution,
    arguments: Sequence[Variable],
    y: Array | Variable,
    dims: str | Sequence[str] | None,
) -> Variable:
    """Add y to the current model. `arguments` are its mean, σ, and the kernel's parameters."""
    density = ResponseDensity(distribution)
    core_dims = [
        "(n)",
        *(f"(k{index})" if x.ndim else "()" for index, x in enumerate(arguments[1:])),
    ]
    ndims = [x.ndim for x in arguments]

    def draw_rows(*values: Array, rng: Rng, size: tuple[int, ...] | None) -> Array:
        center, sigma, *parameters = (
            np.reshape(x, np.shape(x)[np.ndim(x) - ndim :])
            for x, ndim in zip(values, ndims, strict=True)
        )
        result = np.empty((*(size or ()), len(center)))
        for index in np.ndindex(result.shape[:-1]):
            result[index] = center + distribution.draw_residuals(sigma, parameters, rng)
        return result

    return pm.CustomDist(
        name,
        *arguments,
        logp=lambda value, center, *others: density(value - center, *others),
        random=draw_rows,
        support_point=lambda rv, size, center, *others: center,
        signature=f"{','.join(core_dims)}->(n)",
        observed=y,
        dims=dims,
    )
