"""Kernel ridge regression, as a cheap surrogate for an expensive function of θ."""

from dataclasses import dataclass

import numpy as np

from gpppl.solvers import lapack
from gpppl.utils.types import Array


@dataclass(frozen=True)
class Smoother:
    """A fitted regression. Far from its anchors, the training points, it returns their mean."""

    origin: Array
    whitening_matrix: Array
    anchors: Array
    coefficients: Array
    mean: Array

    def __call__(self, thetas: Array) -> Array:
        """Return one prediction for each row of `thetas`, of shape (point, parameter)."""
        points = (thetas - self.origin) @ self.whitening_matrix
        return self.mean + _evaluate_kernel(points, self.anchors) @ self.coefficients


def _evaluate_kernel(left: Array, right: Array) -> Array:
    """Evaluate the inverse multiquadric, whose heavy tail extrapolates better than a Gaussian."""
    values = left @ (-2 * right.T)
    values += np.einsum("ij,ij->i", left, left)[:, None] + 1.0
    values += np.einsum("ij,ij->i", right, right)
    return np.reciprocal(np.sqrt(values, out=values), out=values)


def fit_smoother(
    thetas: Array, values: Array, root: Array, choices: tuple[tuple[float, float], ...]
) -> tuple[Smoother, Array]:
    """Select among (width, ridge) `choices` by leave-one-out error.

    `root` is a square root of the covariance of θ, and widths are in units of the typical radius
    of whitened θ. Returns the smoother and its leave-one-out predictions of `values`.
    """
    origin = thetas.mean(axis=0)
    mean = values.mean(axis=0)
    fits = []
    for width, ridge in choices:
        whitening_matrix = np.linalg.inv(root).T / (width * np.sqrt(thetas.shape[1]))
        anchors = (thetas - origin) @ whitening_matrix
        matrix = _evaluate_kernel(anchors, anchors).T
        matrix[np.diag_indices(len(anchors))] += ridge
        inverse = lapack.invert_triangular(lapack.factorize_in_place(matrix))
        coefficients = inverse.T @ (inverse @ (values - mean))
        errors = (coefficients.T / np.einsum("ij,ij->j", inverse, inverse)).T
        smoother = Smoother(origin, whitening_matrix, anchors, coefficients, mean)
        fits.append((np.abs(errors).mean(), smoother, values - errors))
    return min(fits, key=lambda fit: fit[0])[1:]
