"""A multivariate normal log density with a cheap gradient, on every backend."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from scipy.linalg.lapack import dpotri

from gpppl.solvers.unique_inputs import LOG_2PI
from gpppl.utils.types import Array


def build_normal_log_density(
    residual: Variable, covariance: Variable, diagonal: Variable
) -> Variable:
    """Return log N(`residual` | 0, `covariance` + diag(`diagonal`)), or −inf where that is NaN."""
    value = _build_normal_op()(*(x.astype("float64") for x in (residual, covariance, diagonal)))[0]
    return pt.switch(pt.isnan(value), -np.inf, value)


class Normal(OpFromGraph):
    """The gradient in the covariance is (ααᵀ − K⁻¹)/2: no factorisation is differentiated.

    It is never inlined, since samplers rewrite a graph before they take its gradient.
    """

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, False]] * 3

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        inverse = _build_inverse_op()(outputs[1])
        scale = cotangents[0]
        alpha = inverse @ inputs[0]
        return [
            -scale * alpha,
            0.5 * scale * (alpha[:, None] * alpha - inverse),
            0.5 * scale * (alpha**2 - pt.diagonal(inverse)),
        ]


@cache
def _build_normal_op() -> Normal:
    residual = pt.dvector()
    covariance = pt.dmatrix()
    diagonal = pt.dvector()
    rows = pt.arange(diagonal.size)
    lower = pt.linalg.cholesky(covariance[rows, rows].inc(diagonal))
    whitened = pt.linalg.solve_triangular(lower, residual, lower=True, check_finite=False)
    value = -0.5 * pt.sum(whitened**2 + LOG_2PI) - pt.log(pt.diagonal(lower)).sum()
    return Normal([residual, covariance, diagonal], [value, lower], inline=False)


class Inverse(OpFromGraph):
    """K⁻¹ from its Cholesky factor. Numba calls LAPACK's `potri`; other backends run the graph."""


def _invert_from_cholesky(lower: Array) -> Array:
    triangle = dpotri(lower, lower=1)[0]
    inverse = np.ascontiguousarray(triangle + triangle.T)
    inverse.flat[:: len(triangle) + 1] = triangle.diagonal()
    return inverse


@cache
def _build_inverse_op() -> Inverse:
    import numba
    from pytensor.link.numba.dispatch import basic

    @basic.register_funcify_and_cache_key(Inverse)
    def build_numba_function(
        op: Inverse, **options: object
    ) -> tuple[Callable[[Array], Array], str]:
        @basic.numba_njit
        def invert_covariance(lower: Array) -> Array:
            with numba.objmode(inverse="float64[:, ::1]"):
                inverse = _invert_from_cholesky(lower)
            return inverse

        return invert_covariance, "gpppl_potri_1"

    lower = pt.dmatrix()
    root = pt.linalg.solve_triangular(lower, pt.eye(lower.shape[0]), lower=True, check_finite=False)
    return Inverse([lower], [root.T @ root], inline=False)
