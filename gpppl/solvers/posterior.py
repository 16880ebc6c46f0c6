"""The exact posterior of a GP with fixed hyperparameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MethodType

import numpy as np

from gpppl.inputs.frames import Inputs, read_inputs, read_sigma, read_targets, require_aligned_rows
from gpppl.inputs.levels import convert_codes
from gpppl.kernels.algebra import Kernel, require_kernel
from gpppl.kernels.alignment import (
    match_columns,
    require_compatible_zones,
    require_same_column_types,
    shift_locations,
)
from gpppl.kernels.categorical import report_unseen_levels
from gpppl.kernels.derivatives import ColumnKey, read_direction
from gpppl.kernels.feature_derivatives import Direction
from gpppl.kernels.pairs import Diagonal, Grid, Pairs
from gpppl.kernels.parameters import is_symbolic
from gpppl.kernels.validity import require_positive_semidefinite
from gpppl.solvers.base import KernelFactorization, KernelSolver
from gpppl.solvers.derivatives import build_query, predict_marginals
from gpppl.solvers.joint import draw_normal, require_joint_memory
from gpppl.solvers.selection import choose_solver, find_cheapest_solver
from gpppl.solvers.unique_inputs import UniqueInputs, compute_normal_log_density
from gpppl.utils.arrays import iterate_chunks, remove_broadcast
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.types import (
    Array,
    ColumnLike,
    RandomSeed,
    TableLike,
    Tensor,
    Value,
)

type Mean = float | Callable[[Array], ColumnLike | Tensor]


def condition(
    kernel: Kernel, X: TableLike | Inputs, y: ColumnLike, *, sigma: ColumnLike, mean: Mean = 0.0
) -> Posterior:
    """Compute the exact posterior of f ~ GP(mean, kernel), given y = f(X) + normal noise.

    Parameters
    ----------
    kernel : Kernel
        A kernel with fixed parameters.
    X : array_like or DataFrame
        A row per observation and a column per input.
    y : array_like
        One value per row of `X`.
    sigma : float or array_like
        The noise's standard deviation, or one per row. It may be 0.
    mean : float or callable, default 0
        A constant, or a function of an array of shape (point_count, input_count).

    Returns
    -------
    Posterior
        The posterior GP.

    Examples
    --------
    >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
    >>> posterior.mean([0.0]).round(3).tolist()
    [1.0]
    """
    if require_kernel(kernel).is_symbolic or is_symbolic(sigma) or is_symbolic(mean):
        raise TypeError(
            "condition takes fixed numbers. For random hyperparameters, put gpppl.GP in a "
            "pm.Model and call gpppl.sample."
        )
    inputs = read_inputs(X)
    require_aligned_rows(inputs, y, "y")
    require_aligned_rows(inputs, sigma, "sigma")
    require_aligned_rows(y, sigma, "sigma", reference_name="y")
    if callable(mean):
        inputs.require_zero_origins("The mean function")
    mean = align_posterior_mean(mean, inputs)
    kernel = kernel.prepare_for(inputs)
    row_count = len(inputs.values)
    targets = read_targets(y, row_count)
    noise = np.broadcast_to(remove_broadcast(read_sigma(sigma, row_count)) ** 2, row_count)
    return Posterior(kernel, mean, inputs, targets, noise)


def align_posterior_mean[T](mean: T, inputs: Inputs) -> T | Callable[[Array], Array]:
    """Make a `Posterior.mean` accept arrays that are encoded as `inputs` is. Keep other means."""
    if not (isinstance(mean, MethodType) and isinstance(posterior := mean.__self__, Posterior)):
        return mean
    # It will receive an unlabelled array, so the columns are checked here.
    posterior.kernel.prepare_for(inputs)
    fitted = posterior._inputs
    if not fitted.levels:
        return mean
    return lambda points: posterior.mean(
        fitted.replace_values(convert_codes(points, inputs.levels, fitted.levels))
    )


def evaluate_mean(mean: Mean, points: Array) -> Array:
    """Return the mean at each row of `points`. For a scalar, it is a read-only broadcast."""
    values: Tensor = mean(points) if callable(mean) else mean
    if is_symbolic(values):
        values = values.eval(mode="FAST_COMPILE")
    if np.ndim(values) == 0:
        return np.broadcast_to(read_targets(np.full(1, values), 1, "mean"), len(points))
    if not callable(mean):
        raise ValueError("mean must be one number or a function, so that it extends to new inputs.")
    return read_targets(values, len(points), "mean")


class Posterior:
    """An exact GP posterior. Its `mean` and `kernel` can be passed to `GP` or `condition`.

    Attributes
    ----------
    log_evidence : float
        log p(y).
    kernel : Kernel
        The posterior covariance function.

    Examples
    --------
    >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
    >>> round(posterior.log_evidence, 3)
    -2.266
    """

    def __init__(self, kernel: Kernel, mean: Mean, inputs: Inputs, y: Array, noise: Array) -> None:
        self._prior_kernel = kernel
        self._prior_mean = mean
        self._inputs = inputs
        self._unique_inputs = unique_inputs = UniqueInputs(inputs.values)
        if unique_inputs.any:
            unique_inputs.require_agreement(y, noise == 0)
        means = remove_broadcast(evaluate_mean(mean, inputs.values))
        self._residual = y - means if means.any() else y
        self._noise = noise
        values, merged_noise, omitted_log_density = unique_inputs.merge_observations(
            self._residual, noise
        )
        self._solver, self._factorization = _factorize_with_min_nugget(
            kernel, unique_inputs.points, values, merged_noise
        )
        self._require_fit(y)
        self.log_evidence: float = self._factorization.log_evidence + float(omitted_log_density)
        """log p(y)."""
        self.kernel: Kernel = Conditioned(self._factorization, kernel, inputs)
        """The posterior covariance function."""

    @property
    def alpha(self) -> Array:
        """(K + σ²I)⁻¹(y − μ), so that the mean is μ(x) + Σ αᵢ k(x, xᵢ)."""
        unique_inputs = self._unique_inputs
        is_exact = self._noise == 0
        input_alpha = self._factorization.alpha[unique_inputs.index]
        if not unique_inputs.any:
            return input_alpha
        fitted = self._factorization.mean[unique_inputs.index]
        row_alpha = np.divide(
            self._residual - fitted, self._noise, np.zeros(len(is_exact)), where=~is_exact
        )
        # Noise-free repeats divide equally the remainder of their input's coefficient.
        remainder = input_alpha - unique_inputs.sum_by_input(row_alpha)[unique_inputs.index]
        count = unique_inputs.sum_by_input(is_exact.astype(float))[unique_inputs.index]
        return np.where(is_exact, remainder / np.maximum(count, 1.0), row_alpha)

    @property
    def weights(self) -> tuple[Array, Array]:
        """The mean and covariance of ω, for a finite basis."""
        basis = self._prior_kernel.convert_to_basis(self._unique_inputs.points.shape[1])
        if basis is None:
            raise AttributeError(f"{self._prior_kernel!r} is not a finite basis.")
        factorization = self._factorization
        if view := factorization.feature_view:
            return view.mean_weights, view.multiply_weight_covariance(np.eye(view.operator.size))
        features = basis.evaluate_features(self._unique_inputs.points).T
        return features @ factorization.alpha, np.eye(len(features)) - factorization.compute_gram(
            features
        )

    def mean(self, X: TableLike | Inputs, *, derivative: ColumnKey | None = None) -> Array:
        """Compute the posterior mean of f.

        Parameters
        ----------
        X : array_like or DataFrame
            New inputs, with the columns of the fitted ones.
        derivative : str or int, optional
            An input's name or position. The result is then that of ∂f/∂x.

        Returns
        -------
        ndarray
            Shape (len(X),).

        Examples
        --------
        >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
        >>> posterior.mean([0.0, 1.0]).round(3).tolist()
        [1.0, 0.607]
        """
        points = self._read_points(X)
        compute_prior_mean = partial(evaluate_mean, self._prior_mean)
        if derivative is None:
            return compute_prior_mean(points) + self._predict_marginals(points)[0]
        direction = read_direction(derivative, self._inputs, self._prior_kernel)
        prior_slopes = direction.compute_difference(compute_prior_mean, points)
        return prior_slopes + self._predict_marginals(points, direction)[0]

    def var(self, X: TableLike | Inputs, *, derivative: ColumnKey | None = None) -> Array:
        """Compute the posterior variance of f. Add σ² for that of a new y.

        Parameters
        ----------
        X : array_like or DataFrame
            New inputs, with the columns of the fitted ones.
        derivative : str or int, optional
            An input's name or position. The result is then that of ∂f/∂x.

        Returns
        -------
        ndarray
            Shape (len(X),).

        Examples
        --------
        >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
        >>> posterior.var([0.0, 10.0]).round(3).tolist()
        [0.5, 1.0]
        """
        direction = None
        if derivative is not None:
            direction = read_direction(derivative, self._inputs, self._prior_kernel)
        return self._predict_marginals(self._read_points(X), direction)[1]

    def cov(self, X: TableLike | Inputs) -> Array:
        """Compute the posterior covariance of f.

        Parameters
        ----------
        X : array_like or DataFrame
            New inputs, with the columns of the fitted ones.

        Returns
        -------
        ndarray
            Shape (len(X), len(X)).

        Examples
        --------
        >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
        >>> posterior.cov([0.0, 1.0]).round(3).tolist()
        [[0.5, 0.303], [0.303, 0.816]]
        """
        points = self._read_points(X)
        require_joint_memory(len(points))
        self._require_valid_kernel(points)
        covariance = self.kernel(self._inputs.replace_values(points))
        np.fill_diagonal(covariance, self._predict_marginals(points)[1])
        return covariance

    def draw(self, X: TableLike | Inputs, draws: int = 1, random_seed: RandomSeed = None) -> Array:
        """Draw f jointly at new inputs.

        Parameters
        ----------
        X : array_like or DataFrame
            New inputs, with the columns of the fitted ones.
        draws : int, default 1
            The number of draws.
        random_seed : int or Generator, optional
            The seed.

        Returns
        -------
        ndarray
            Shape (draws, len(X)).

        Examples
        --------
        >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
        >>> posterior.draw([0.0, 1.0], draws=3, random_seed=0).shape
        (3, 2)
        """
        points = self._read_points(X)
        unique_inputs = UniqueInputs(points)
        require_joint_memory(len(unique_inputs.points), draws)
        self._require_valid_kernel(unique_inputs.points)
        mean, variance = self._predict_marginals(unique_inputs.points)
        random_points = unique_inputs.points[variance > 0]
        normals = np.random.default_rng(random_seed).standard_normal((draws, len(random_points)))
        values = np.tile(mean, (draws, 1))
        values[:, variance > 0] = draw_normal(
            mean[variance > 0],
            self.kernel.evaluate_pairs(Grid(random_points, random_points))
            + np.zeros((len(random_points),) * 2),
            self.kernel.compute_rounding_scale(Diagonal(random_points)),
            normals,
        )
        return evaluate_mean(self._prior_mean, points) + values[:, unique_inputs.index]

    def loo(self) -> Array:
        """Compute the exact leave-one-out log predictive densities.

        Returns
        -------
        ndarray
            log p(yᵢ given all the other rows), for each row i.

        Examples
        --------
        >>> posterior = gpppl.condition(gpppl.ExpQuad(ls=1), [0.0], [2.0], sigma=1)
        >>> posterior.loo().round(3).tolist()
        [-2.266]
        """
        mean, variance = self._unique_inputs.compute_leave_one_out(
            self._residual, self._noise, *self._factorization.compute_cavity()
        )
        return compute_normal_log_density(self._residual - mean, variance)

    def __repr__(self) -> str:
        return (
            f"Posterior({self._prior_kernel!r} given {len(self._noise)} rows, "
            f"log evidence {self.log_evidence:.6g})"
        )

    def _read_points(self, X: TableLike | Inputs) -> Array:
        # As another GP's mean function, this is called with dates already turned into days.
        like = self._inputs
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype == float:
            like = replace(like, is_date=(False,) * len(like.is_date))
        inputs = read_inputs(X, like=like)
        report_unseen_levels(self._prior_kernel, self._inputs, inputs)
        return inputs.values

    def _require_valid_kernel(self, points: Array) -> None:
        if self._solver.has_cubic_cost:
            all_points = np.vstack([self._unique_inputs.points, points])
            require_positive_semidefinite(self._prior_kernel, all_points)

    def _predict_marginals(self, points: Array, direction: Direction | None = None) -> Array:
        fitted = self._unique_inputs.points
        parts = iterate_chunks(len(points), self._solver.chunk_size)
        queries = (build_query(points[part], fitted, direction) for part in parts)
        return np.hstack([predict_marginals(self._factorization, query) for query in queries])

    def _require_fit(self, y: Array) -> None:
        """Raise if the nugget, which only absorbs rounding errors, explains part of the data."""
        factorization = self._factorization
        if np.max(factorization.operator.nugget) < 1e-280:
            return  # It is only the floor that avoids a zero pivot.
        errors = np.abs(factorization.operator.nugget * factorization.alpha)
        scale = max(np.abs(self._residual).max(), np.ptp(y), 1e-6 * np.abs(y).max())
        if (errors > np.maximum(1e-3 * scale, np.sqrt(factorization.noise))).any():
            raise ValueError(
                f"No function from {self._prior_kernel!r} passes through these data: row "
                f"{self._unique_inputs.first[errors.argmax()]} is missed by {errors.max():.3g}. "
                "Allow for more noise with sigma, or use a rougher kernel or a shorter lengthscale."
            )


def _factorize_with_min_nugget(
    kernel: Kernel, points: Array, values: Array, noise: Array
) -> tuple[KernelSolver, KernelFactorization]:
    """Use the smallest nugget that works, which is none when the noise is well above rounding."""
    rounding_scale = kernel.compute_rounding_scale(Diagonal(points))
    is_noisy = bool((remove_broadcast(noise) > 1e-9 * rounding_scale).all())
    for attempt, nugget in enumerate([0.0] * is_noisy + list(10.0 ** np.arange(-15, -7))):
        # The checks of `choose_solver` don't depend on the nugget.
        create_solver = find_cheapest_solver if attempt else choose_solver
        solver = create_solver(
            kernel, points, nugget, is_noisy, once=True
        ).integrate_latent_values()
        try:
            return solver, solver.build_operator(kernel).factorize_covariance(values, noise)
        except SolverLimitError:
            raise
        except np.linalg.LinAlgError:
            continue
    raise ValueError(f"{kernel!r} overflows on these inputs. Rescale them or its parameters.")


class Conditioned(Kernel):
    """The posterior covariance function."""

    def __init__(self, factor: KernelFactorization, prior: Kernel, inputs: Inputs) -> None:
        self.factor = factor
        self.prior = prior
        self.width = inputs.values.shape[1]
        self.column_names = inputs.column_names
        self.time_zones = inputs.time_zones
        self.is_builtin = not prior.is_user_defined
        self.origins = self.fitted_origins = inputs.origins
        self.levels = self.fitted_levels = inputs.levels

    def align_to(self, inputs: Inputs) -> Kernel:
        self.check_input_count(inputs.values.shape[1])
        columns = list(range(self.width))
        if match_columns(self.column_names, inputs, "the posterior") not in (None, columns):
            raise ValueError(
                f"X has the columns {inputs.labels}, but the posterior's kernel and mean take "
                f"them in the order {list(self.column_names or ())}."
            )
        require_compatible_zones(self.time_zones, inputs, columns, "the posterior's inputs")
        require_same_column_types(self.fitted_levels, inputs, "the posterior's inputs")
        return self.replace(origins=inputs.origins, levels=inputs.levels)

    def evaluate_pairs(self, pairs: Pairs) -> Array:
        return self.factor.compute_covariance(self._shift_pairs(pairs))

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        return self.prior.compute_rounding_scale(self._shift_pairs(pairs))

    def _shift_pairs(self, pairs: Pairs) -> Pairs:
        if self.levels != self.fitted_levels:
            pairs = pairs.map_points(lambda x: convert_codes(x, self.levels, self.fitted_levels))
        if self.origins == self.fitted_origins:
            return pairs
        return pairs.map_points(lambda x: shift_locations(x, self.origins, self.fitted_origins))

    def check_input_count(self, width: int) -> None:
        if width != self.width:
            raise ValueError(
                f"X has {width} column(s) but the posterior has {self.width} input(s)."
            )

    def __repr__(self) -> str:
        return f"Conditioned({self.prior!r})"
