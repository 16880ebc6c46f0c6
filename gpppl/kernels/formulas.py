"""The closed-form kernels. Each has the formula of the `pm.gp.cov` class of the same name."""

from abc import abstractmethod
from collections.abc import Callable
from math import lgamma
from typing import ClassVar, Self

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.alignment import select_origins, shift_locations
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.fourier_series import compute_harmonic_variances, count_required_harmonics
from gpppl.kernels.level_normals import LevelNormals
from gpppl.kernels.pairs import (
    MAX_SCALE,
    MIN_SCALE,
    ColumnIndices,
    DecayProfile,
    Pairs,
    is_extreme_scale,
)
from gpppl.kernels.parameters import (
    ActiveDims,
    ParameterRole,
    get_static_shape,
    read_parameter,
    sum_to_shape,
)
from gpppl.kernels.sphere import SPACE_COLUMNS, order_sphere_columns, project_pairs
from gpppl.utils.types import Array, ArrayNamespace, ParameterLike, Rng, Tensor, Value

SELECTION_ADVICE = "Choose its columns with active_dims=."
_LOG_PRECISIONS = np.linspace(-14.0, 5.0, 191)
"""The quadrature nodes of RatQuad's spectral density."""


class InputKernel(Kernel):
    """A built-in kernel on all of X's columns, or on those of `active_dims`."""

    is_builtin = True
    has_opaque_formula = False
    accepts_categories: ClassVar[bool] = False

    def __init__(self, active_dims: ActiveDims, **parameters: ParameterLike | None) -> None:
        for name, value in parameters.items():
            label = f"{type(self).__name__}'s {name}"
            is_positive = self.parameter_roles.get(name) is not ParameterRole.CENTER
            setattr(self, name, read_parameter(value, label, positive=is_positive))
        self.set_active_dims(active_dims)

    def align_to(self, inputs: Inputs) -> Self:
        aligned = self.resolve_columns(inputs)
        if not inputs.levels and (not self.level_counts or inputs.column_names is None):
            # An unlabeled array holds the codes of the inputs that the kernel was aligned to.
            return aligned
        aligned.select_inputs(inputs.values[:0])
        columns = aligned.get_active_columns(inputs.values.shape[1])
        counts = tuple(map(inputs.count_levels, columns))
        if not any(counts):
            return aligned.replace(level_counts=()) if self.level_counts else aligned
        if not self.accepts_categories:
            inputs.select_columns(columns).require_numbers(type(self).__name__, SELECTION_ADVICE)
        return aligned.replace(level_counts=counts, state_space_order=0)

    def get_input_origins(self, inputs: Inputs) -> tuple[int, ...]:
        """Return the origins of the active columns, or () if all are zero."""
        self.select_inputs(inputs.values[:0])
        return select_origins(inputs.origins, self.get_active_columns(inputs.values.shape[1]))

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        active_count = self.select_inputs(np.empty((0, width))).shape[1]
        for name in self.parameter_names:
            shape = get_static_shape(self.get_parameter(name))
            if shape not in ((), (1,), (None,), (active_count,)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has {shape[0]} values for {active_count} "
                    "input(s)."
                )


class Stationary(InputKernel):
    """A function of x − x′, with unit variance."""

    parameter_names: tuple[str, ...] = ("ls",)
    parameter_roles: ClassVar = {"ls": ParameterRole.LENGTHSCALE}
    saved_fields: ClassVar = {"lengthscale": "ls", "columns": "active_dims"}
    ls: Tensor

    def __init__(self, *, ls: ParameterLike | None = None, active_dims: ActiveDims = None) -> None:
        super().__init__(active_dims, ls=ls)

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        return 1.0


class Radial(Stationary):
    """A function of r² = Σ ((x − x′) / ls)² that has a spectral density.

    Two different levels of a categorical column are at distance 1.
    """

    accepts_categories = True

    def __init__(
        self,
        *,
        ls: ParameterLike | None = None,
        active_dims: ActiveDims = None,
        lonlat: bool = False,
    ) -> None:
        super().__init__(ls=ls, active_dims=active_dims)
        self._set_lonlat(lonlat)

    def _set_lonlat(self, lonlat: bool) -> None:
        if not isinstance(lonlat, bool | np.bool_):
            raise TypeError(f"lonlat must be True or False, not {lonlat!r}.")
        if not lonlat:
            return
        if self.ls is not None and get_static_shape(self.ls) not in ((), (1,)):
            raise ValueError("With lonlat=True, ls is one number, in kilometres.")
        self.lonlat = True

    def align_to(self, inputs: Inputs) -> Self:
        aligned = super().align_to(inputs)
        if not self.lonlat:
            return aligned
        aligned.select_inputs(inputs.values[:0])
        columns = aligned.get_active_columns(inputs.values.shape[1])
        ordered = order_sphere_columns(columns, inputs, type(self).__name__)
        return aligned if ordered == columns else aligned.replace(active_dims=ordered)

    def format_active_dims(self) -> list[str]:
        return super().format_active_dims() + ["lonlat=True"] * self.lonlat

    def prepare_pairs(self, pairs: Pairs) -> tuple[Pairs, ColumnIndices]:
        """Return pairs that have this kernel's distance, and the columns that it is measured in."""
        columns = self.get_active_columns(pairs.width)
        if self.lonlat:
            return project_pairs(pairs, columns), SPACE_COLUMNS
        return pairs.mark_level_columns(self.get_level_columns(pairs.width)), columns

    def compute_log_spectral_density(self, frequencies: Array, xp: ArrayNamespace = np) -> Tensor:
        """Return log S(ω) at each row of `frequencies`, where k(τ) = ∫ S(ω) cos(ωᵀτ) dω/(2π)^D."""
        width = frequencies.shape[1]
        squares = ((frequencies * self.ls) ** 2).sum(axis=1)
        log_volume = xp.log(self.ls * np.ones(width)).sum() + width / 2 * np.log(2 * np.pi)
        return self._add_log_profile(log_volume, squares, width, xp)

    @abstractmethod
    def _add_log_profile(
        self, log_volume: Tensor, squares: Tensor, width: int, xp: ArrayNamespace
    ) -> Tensor:
        """Add to `log_volume` the part of log S that depends on `squares`, which is ‖ls · ω‖²."""

    @abstractmethod
    def scale_normals(self, normals: Array, rng: Rng) -> Array:
        """Multiply each row of `normals` by a random scale: frequencies at lengthscale 1."""

    def draw_unit_frequencies(self, count: int, width: int, rng: Rng) -> Array:
        """Draw angular frequencies at lengthscale 1, with shape (count, width)."""
        return self.scale_normals(rng.standard_normal((count, width)), rng)

    def draw_level_paths(self, count: int, origin: Array, rng: Rng) -> Callable[[Array], Array]:
        # Levels at distance 1 are the points eᵢ/√2, so each level has a frequency of its own.
        is_level = np.array(self.level_counts) > 0
        scales = self.scale_normals(np.ones((count, len(is_level))), rng) / self.ls
        frequencies = scales * rng.standard_normal(scales.shape) * ~is_level
        level_normals = {i: LevelNormals(count, rng) for i in np.flatnonzero(is_level)}
        offsets = rng.uniform(0, 2 * np.pi, count)

        def evaluate_paths(points: Array) -> Array:
            phases = self.select_inputs(points - origin) @ frequencies.T + offsets
            codes = self.select_inputs(points)
            for i, normals in level_normals.items():
                phases += normals.evaluate(codes[:, [i]]) * scales[:, i] / np.sqrt(2)
            return np.sqrt(2) * np.cos(phases)

        return evaluate_paths

    def draw_frequencies(self, count: int, width: int, rng: Rng) -> Array:
        if self.lonlat:
            return Kernel.draw_frequencies(self, count, width, rng)
        columns = self.get_active_columns(width)
        frequencies = np.zeros((count, width))
        frequencies[:, columns] = self.draw_unit_frequencies(count, len(columns), rng) / self.ls
        return frequencies


class DecayingRadial(Radial):
    """`profile` at `square_factor` · r², which compiled loops evaluate and differentiate."""

    square_factor: ClassVar[float]
    profile: ClassVar[DecayProfile]

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        pairs, columns = self.prepare_pairs(pairs)
        return pairs.evaluate_profile(columns, self.square_factor, self.ls, self.profile)

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        pairs, columns = self.prepare_pairs(pairs)
        gradient = pairs.differentiate_profile(
            columns, self.square_factor, self.ls, self.profile, cotangents
        )
        return sum_to_shape(gradient, self.ls)


class ExpQuad(DecayingRadial):
    """exp(−r²/2) with r = ‖(x − x′) / ls‖: infinitely differentiable functions.

    Parameters
    ----------
    ls : float, array_like or TensorVariable, optional
        The lengthscale, or one per input. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.
    lonlat : bool, default False
        Whether the columns are longitude and latitude in degrees. `ls` is then in kilometres.

    Examples
    --------
    >>> gpppl.ExpQuad(ls=1)([0.0], [1.0]).round(3).tolist()
    [[0.607]]
    """

    saved_key = "exp_quad"
    square_factor = 0.5
    profile = DecayProfile(takes_root=False)

    def _add_log_profile(
        self, log_volume: Tensor, squares: Tensor, width: int, xp: ArrayNamespace
    ) -> Tensor:
        return log_volume - squares / 2

    def scale_normals(self, normals: Array, rng: Rng) -> Array:
        return normals


class Matern(DecayingRadial):
    """The Matérn family, whose spectrum is a Student-t distribution."""

    smoothness: ClassVar[float]

    def _add_log_profile(
        self, log_volume: Tensor, squares: Tensor, width: int, xp: ArrayNamespace
    ) -> Tensor:
        nu = self.smoothness
        constant = lgamma(nu + width / 2) - lgamma(nu) - width / 2 * np.log(nu)
        return log_volume + constant - (nu + width / 2) * xp.log1p(squares / (2 * nu))

    def scale_normals(self, normals: Array, rng: Rng) -> Array:
        return normals / np.sqrt(rng.gamma(self.smoothness, 1 / self.smoothness, (len(normals), 1)))


class Matern12(Matern):
    """exp(−r) with r = ‖(x − x′) / ls‖: continuous functions with no derivative.

    Parameters
    ----------
    ls : float, array_like or TensorVariable, optional
        The lengthscale, or one per input. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.
    lonlat : bool, default False
        Whether the columns are longitude and latitude in degrees. `ls` is then in kilometres.

    Examples
    --------
    >>> gpppl.Matern12(ls=1)([0.0], [1.0]).round(3).tolist()
    [[0.368]]
    """

    saved_key = "matern12"
    smoothness = 0.5
    state_space_order = 1
    square_factor = 1.0
    profile = DecayProfile(takes_root=True)


class Matern32(Matern):
    """(1 + √3 r) exp(−√3 r) with r = ‖(x − x′) / ls‖: once differentiable functions.

    Parameters
    ----------
    ls : float, array_like or TensorVariable, optional
        The lengthscale, or one per input. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.
    lonlat : bool, default False
        Whether the columns are longitude and latitude in degrees. `ls` is then in kilometres.

    Examples
    --------
    >>> gpppl.Matern32(ls=1)([0.0], [1.0]).round(3).tolist()
    [[0.483]]
    """

    saved_key = "matern32"
    smoothness = 1.5
    state_space_order = 2
    square_factor = 3.0
    profile = DecayProfile(takes_root=True, linear=1.0)


class Matern52(Matern):
    """(1 + √5 r + 5r²/3) exp(−√5 r) with r = ‖(x − x′) / ls‖: twice differentiable functions.

    Parameters
    ----------
    ls : float, array_like or TensorVariable, optional
        The lengthscale, or one per input. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.
    lonlat : bool, default False
        Whether the columns are longitude and latitude in degrees. `ls` is then in kilometres.

    Examples
    --------
    >>> gpppl.Matern52(ls=1)([0.0], [1.0]).round(3).tolist()
    [[0.524]]
    """

    saved_key = "matern52"
    smoothness = 2.5
    state_space_order = 3
    square_factor = 5.0
    profile = DecayProfile(takes_root=True, linear=1.0, quadratic=1 / 3)


class RatQuad(Radial):
    """(1 + r²/(2 alpha))^(−alpha) with r = ‖(x − x′) / ls‖: a scale mixture of `ExpQuad`.

    Parameters
    ----------
    ls : float, array_like or TensorVariable, optional
        The lengthscale, or one per input. Only a ready-made model allows it to be omitted.
    alpha : float or TensorVariable, optional
        The mixture's shape. As it grows, the kernel tends to `ExpQuad`.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.
    lonlat : bool, default False
        Whether the columns are longitude and latitude in degrees. `ls` is then in kilometres.

    Examples
    --------
    >>> gpppl.RatQuad(ls=1, alpha=1)([0.0], [1.0]).round(3).tolist()
    [[0.667]]
    """

    parameter_names = ("ls", "alpha")
    parameter_roles: ClassVar = {**Radial.parameter_roles, "alpha": ParameterRole.SHAPE}
    saved_key = "rational_quadratic"
    saved_fields: ClassVar = {"alpha": "alpha", **Radial.saved_fields}
    alpha: Tensor

    def __init__(
        self,
        *,
        ls: ParameterLike | None = None,
        alpha: ParameterLike | None = None,
        active_dims: ActiveDims = None,
        lonlat: bool = False,
    ) -> None:
        InputKernel.__init__(self, active_dims, ls=ls, alpha=alpha)
        self._set_lonlat(lonlat)
        if self.alpha is not None and self.alpha.ndim:
            raise ValueError("RatQuad's alpha must be one number.")

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return pairs.xp.exp(pairs.xp.log1p(self._scale_squares(pairs)) * -self.alpha)

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        squares = self._scale_squares(pairs)
        weighted = cotangents * self.evaluate_pairs(pairs)
        if self.parameter_names[index] == "alpha":
            return np.vdot(weighted, squares / (1 + squares) - np.log1p(squares))
        pairs, columns = self.prepare_pairs(pairs)
        sums = pairs.sum_column_squares(columns, weighted / (1 + squares))
        return sum_to_shape(sums / self.ls**2 / self.ls, self.ls)

    def _scale_squares(self, pairs: Pairs) -> Tensor:
        pairs, columns = self.prepare_pairs(pairs)
        return pairs.scale_squares(columns, 0.5 / self.alpha, self.ls)

    def _add_log_profile(
        self, log_volume: Tensor, squares: Tensor, width: int, xp: ArrayNamespace
    ) -> Tensor:
        # A gamma mixture of squared exponentials, by the trapezoid rule in the log precision.
        precisions = np.exp(_LOG_PRECISIONS)
        weights = xp.exp(self.alpha * (_LOG_PRECISIONS - precisions + 1))
        components = xp.exp(-squares[:, None] / (2 * precisions)) * precisions ** (-width / 2)
        return log_volume + xp.log(components @ weights / weights.sum() + 1e-300)

    def scale_normals(self, normals: Array, rng: Rng) -> Array:
        return normals * np.sqrt(rng.gamma(self.alpha, 1 / self.alpha, (len(normals), 1)))


class Periodic(Stationary):
    """exp(−Σ sin²(π (x − x′) / period) / (2 ls²)): exactly periodic functions.

    Parameters
    ----------
    period : float, timedelta, array_like or TensorVariable, optional
        The period, or one per input. On dates, a number is in days.
    ls : float, array_like or TensorVariable, optional
        The lengthscale, which has no units. As in PyMC, it is half the lengthscale of Rasmussen &
        Williams and of scikit-learn's `ExpSineSquared`.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Periodic(period=2, ls=1)([0.0], [1.0]).round(3).tolist()
    [[0.607]]
    """

    parameter_names = ("period", "ls")
    parameter_roles: ClassVar = {
        "period": ParameterRole.PERIOD,
        "ls": ParameterRole.RELATIVE_LENGTHSCALE,
    }
    saved_key = "periodic"
    saved_fields: ClassVar = {"period": "period", **Stationary.saved_fields}
    period: Tensor

    def __init__(
        self,
        *,
        period: ParameterLike | None = None,
        ls: ParameterLike | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        InputKernel.__init__(self, active_dims, period=period, ls=ls)

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        columns = self.get_active_columns(pairs.width)
        ones = np.ones(len(columns))
        ls = np.clip(self.ls, MIN_SCALE, MAX_SCALE) if is_extreme_scale(self.ls) else self.ls
        periods = self.period * ones
        weights = -0.5 / ls**2 * ones
        return pairs.xp.exp(
            sum(
                weights[i] * pairs.compute_squared_sine(column, periods[i])
                for i, column in enumerate(columns)
            )
        )

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        weighted = cotangents * self.evaluate_pairs(pairs)
        name = self.parameter_names[index]
        gradient = []
        columns = self.get_active_columns(pairs.width)
        for column, period, ls in np.broadcast(columns, self.period, self.ls):
            if name == "ls":
                gradient.append(
                    np.vdot(weighted, pairs.compute_squared_sine(column, period)) / ls**3
                )
            else:
                angles = pairs.compute_differences(column) * (2 * np.pi / period)
                gradient.append(np.vdot(weighted, angles * np.sin(angles)) / (4 * period * ls**2))
        return sum_to_shape(np.array(gradient), self.get_parameter(name))

    def get_period(self) -> Tensor | None:
        return self.period

    def draw_frequencies(self, count: int, width: int, rng: Rng) -> Array:
        columns = self.get_active_columns(width)
        frequencies = np.zeros((count, width))
        for column, period, ls in np.broadcast(columns, self.period, self.ls):
            variances = compute_harmonic_variances(ls, count_required_harmonics(ls, 1e-9))
            orders = rng.choice(len(variances), count, p=variances / variances.sum())
            signed_orders = orders * rng.choice([-1, 1], count)
            frequencies[:, column] = 2 * np.pi * signed_orders / period
        return frequencies


class Centered(InputKernel):
    """A kernel of (x − c) / ls."""

    parameter_names = ("c", "ls")
    parameter_roles: ClassVar = {"c": ParameterRole.CENTER, "ls": ParameterRole.INPUT_SCALE}
    saved_fields: ClassVar = {
        "center": "c",
        "scale": "ls",
        "origins": "origins",
        "columns": "active_dims",
    }
    c: Tensor
    ls: Tensor

    def align_to(self, inputs: Inputs) -> Self:
        aligned = super().align_to(inputs)
        origins = aligned.get_input_origins(inputs)
        if origins == self.origins:
            return aligned
        center = None if self.c is None else shift_locations(self.c, self.origins, origins)
        return aligned.replace(c=center, origins=origins)


class Linear(Centered):
    """Σ (x − c)(x′ − c) / ls²: linear functions that are zero at c.

    A categorical column adds an effect per level. These sum to zero, and the difference of any two
    has the standard deviation 1 / `ls`. `c` does not apply to such a column.

    Parameters
    ----------
    c : float, array_like or TensorVariable, optional
        The center, or one per input. Only a ready-made model allows it to be omitted.
    ls : float, array_like or TensorVariable, default 1
        The scale, or one per input. Each slope has the standard deviation 1 / `ls`.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Linear(c=-1)([0.0], [1.0]).round(3).tolist()
    [[2.0]]
    """

    saved_key = "linear"
    accepts_categories = True

    def __init__(
        self,
        *,
        c: ParameterLike | None = None,
        ls: ParameterLike | None = 1.0,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(active_dims, c=c, ls=ls)

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        if not self.level_counts:
            return pairs.compute_inner_products(
                lambda points: (self.select_inputs(points) - self.c) / self.ls
            )
        is_numeric = np.array(self.level_counts) == 0
        covariance = pairs.compute_inner_products(
            lambda points: (self.select_inputs(points) - self.c) * is_numeric / self.ls
        )
        variances = 0.5 / self.ls**2 * np.ones(len(is_numeric))
        columns = self.get_active_columns(pairs.width)
        for i in np.flatnonzero(~is_numeric):
            contrasts = _compute_contrast_covariance(pairs, columns[i], self.level_counts[i])
            covariance = covariance + variances[i] * contrasts
        return covariance

    def draw_level_paths(self, count: int, origin: Array, rng: Rng) -> Callable[[Array], Array]:
        level_counts = np.array(self.level_counts)
        scales = np.ones(len(level_counts)) / self.ls
        slopes = rng.standard_normal((count, len(scales))) * scales * (level_counts == 0)
        level_normals = {i: LevelNormals(count, rng) for i in np.flatnonzero(level_counts)}
        means = {
            i: normals.evaluate(np.arange(level_counts[i])[:, None]).mean(axis=0)
            for i, normals in level_normals.items()
        }

        def evaluate_paths(points: Array) -> Array:
            inputs = self.select_inputs(points)
            values = (inputs - self.c) @ slopes.T
            for i, normals in level_normals.items():
                values += (normals.evaluate(inputs[:, [i]]) - means[i]) * scales[i] / np.sqrt(2)
            return values

        return evaluate_paths

    def is_parameter_omitted(self, name: str) -> bool:
        # `ls` defaults to 1, and not to None.
        value = self.get_parameter(name)
        return value is None or (self.c is None and bool(np.all(value == 1)))

    def convert_to_basis(self, width: int) -> FeatureMap:
        return LinearBasis(self)


def _compute_contrast_covariance(pairs: Pairs, column: int, level_count: int) -> Tensor:
    """Return the covariance of a standard normal per level, minus its mean over fitted levels."""

    def mark_fitted(points: Array) -> Array:
        return np.isin(points[:, [column]], np.arange(level_count)).astype(float)

    def compute_covariance() -> Tensor:
        are_fitted = pairs.compute_inner_products(mark_fitted)
        are_unseen = pairs.compute_inner_products(lambda points: 1 - mark_fitted(points))
        return pairs.compute_equality((column,)) + (are_unseen - are_fitted) / level_count

    return pairs.get_or_compute(("contrasts", column, level_count), compute_covariance)


class LinearBasis(FeatureMap):
    """The feature map of a `Linear` kernel. The features of an unseen level are zero."""

    def __init__(self, linear: Linear) -> None:
        self.linear = linear

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        inputs = self.linear.select_inputs(points)
        centered = inputs - self.linear.c
        if not self.linear.level_counts:
            return centered
        blocks = []
        for i, level_count in enumerate(self.linear.level_counts):
            if not level_count:
                blocks.append(centered[:, i : i + 1])
                continue
            one_hot = inputs[:, [i]] == np.arange(level_count)
            blocks.append((one_hot - one_hot.mean(axis=1, keepdims=True)) / np.sqrt(2))
        return xp.concatenate(blocks, axis=1)

    def get_design_parameters(self) -> list[Tensor]:
        return [self.linear.c]

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        if not (counts := self.linear.level_counts):
            return 1 / self.linear.ls
        input_indices = np.repeat(np.arange(len(counts)), np.maximum(counts, 1))
        return (1 / self.linear.ls * np.ones(len(counts)))[input_indices]

    def count_functions(self, width: int) -> int:
        added_count = sum(count - 1 for count in self.linear.level_counts if count)
        return len(self.linear.get_active_columns(width)) + added_count
