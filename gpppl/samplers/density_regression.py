"""A Gaussian-process regression of a log posterior on θ, from a few hundred evaluations.

Many rows fix some directions of θ tightly, and the log likelihood is quadratic in those. Its
coefficients vary with the other directions. So the covariance is that of a quadratic, times a
squared exponential that has a lengthscale for each coordinate.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from gpppl.samplers.space import LogDensity
from gpppl.solvers import lapack
from gpppl.utils.types import Array

_DROP_LIMIT_MARGIN = 5.0
"""Plus the dimension: the drop from the maximum log density within which accuracy matters."""
_MAX_RELATIVE_DROP = 6.0
_MAX_POINTS = 900
_MAX_TUNING_POINTS = 400
_MAX_TUNING_STEPS = 20
_TREND_VARIANCE = 1e3
"""Of the global quadratic, relative to the squared dimension. It is nearly unconstrained."""
_MIN_ERROR = 0.02
_ERROR_AT_LIMIT = 0.25
"""The tolerated error grows with the square of the drop, and has this value at the limit."""


@dataclass(frozen=True)
class Emulator:
    """The exact log prior plus the regression, bounded far from the points of high density."""

    log_prior: LogDensity
    center: Array
    scale: Array
    whitening_matrix: Array
    parameters: Array
    """The logs of the amplitude, and of each lengthscale in units of `scale`."""
    anchors: Array
    coefficients: Array
    level: float
    good_points: Array
    max_value: float

    def __call__(self, thetas: Array) -> Array:
        """Return the estimated log posterior at `thetas`, of shape (point, parameter)."""
        trend, varying = self.compute_covariances(thetas, self.anchors)
        values = self.log_prior(thetas) + self.level + (trend + varying) @ self.coefficients
        # An extrapolation must fall off, or its large volume would attract the whole proposal.
        gaps = cdist(*map(self._whiten_points, (thetas, self.good_points)), "sqeuclidean")
        envelope = self.max_value + (thetas.shape[1] + 4 - gaps.min(axis=1)) / 2
        return np.fmax(np.minimum(values, envelope), -np.inf)

    def _whiten_points(self, thetas: Array) -> Array:
        return (thetas - self.center) @ self.whitening_matrix

    def compute_covariances(self, left: Array, right: Array) -> tuple[Array, Array]:
        """Return the covariance of the global quadratic, and that of the varying one."""
        size = left.shape[1]
        quadratic = (1 + self._whiten_points(left) @ self._whiten_points(right).T / size) ** 2
        lengthscales = self.scale * np.exp(self.parameters[1:])
        squares = cdist(left / lengthscales, right / lengthscales, "sqeuclidean")
        decay = np.exp(2 * self.parameters[0] - np.minimum(squares, 200.0) / 2)
        return _TREND_VARIANCE * size**2 * quadratic, decay * quadratic


def fit_emulator(
    log_prior: LogDensity, thetas: Array, log_densities: Array, previous: Emulator | None = None
) -> Emulator:
    """Regress `log_densities` on `thetas`. The tuning starts from that of `previous`."""
    size = thetas.shape[1]
    limit = size + _DROP_LIMIT_MARGIN
    drops = (log_densities.max() - log_densities) / limit
    count = max((drops < _MAX_RELATIVE_DROP).sum(), (size + 1) * (size + 2))
    indices = np.sort(np.argsort(drops)[: min(count, np.isfinite(drops).sum())])[-_MAX_POINTS:]
    anchors = thetas[indices]
    drops = drops[indices]
    weights = (1 + drops) ** -4.0
    covariance = np.atleast_2d(np.cov(anchors.T, aweights=weights))
    values = log_densities[indices] - log_prior(anchors)
    level = float(np.average(values, weights=weights))
    noise = (_MIN_ERROR + _ERROR_AT_LIMIT * drops**2) ** 2
    emulator = Emulator(
        log_prior,
        np.average(anchors, axis=0, weights=weights),
        np.sqrt(covariance.diagonal()),
        np.linalg.inv(np.linalg.cholesky(covariance)).T,
        previous.parameters if previous else np.full(size + 1, np.log(2 * np.sqrt(size))),
        anchors,
        np.empty(0),
        level,
        anchors[drops <= max(drops.min(), 1.0)],
        float(log_densities.max()),
    )
    recent = slice(-_MAX_TUNING_POINTS, None)
    emulator = _tune_parameters(emulator, anchors[recent], (values - level)[recent], noise[recent])
    lower = _factorize_covariance(*emulator.compute_covariances(anchors, anchors), noise)
    whitened = lapack.solve_triangular(lower, values - level)
    return replace(emulator, coefficients=lapack.solve_triangular(lower, whitened, transpose=True))


def _factorize_covariance(trend: Array, varying: Array, noise: Array) -> Array:
    matrix = trend + varying
    matrix[np.diag_indices(len(noise))] = matrix.diagonal() * (1 + 1e-12) + noise
    return lapack.factorize_in_place(matrix.T)


def _tune_parameters(emulator: Emulator, thetas: Array, values: Array, noise: Array) -> Emulator:
    """Maximize the regression's own marginal likelihood."""
    scores = (thetas - emulator.center) / emulator.scale

    def compute_objective(parameters: Array) -> tuple[float, Array]:
        trend, varying = replace(emulator, parameters=parameters).compute_covariances(
            thetas, thetas
        )
        lower = _factorize_covariance(trend, varying, noise)
        inverse = lapack.mirror_lower_triangle(lapack.invert_factorized(lower))
        alpha = inverse @ values
        weighted = (inverse - np.outer(alpha, alpha)) * varying
        sums = weighted.sum(axis=1)
        squares = sums @ scores**2 - np.einsum("ij,ij->j", scores, weighted @ scores)
        gradient = np.append(sums.sum(), squares * np.exp(-2 * parameters[1:]))
        return 0.5 * alpha @ values + np.log(lower.diagonal()).sum(), gradient

    result = minimize(
        compute_objective,
        emulator.parameters,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-3.0, 6.0)] + [(-0.5, 5.0)] * thetas.shape[1],
        options={"maxfun": _MAX_TUNING_STEPS, "gtol": 0.5, "ftol": 1e-3},
    )
    return replace(emulator, parameters=result.x)
