"""Finite bases: f = φ(x)ᵀω with ω ~ N(0, I), which is a GP with kernel φ(x)ᵀφ(x′)."""

from collections.abc import Callable
from math import comb
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.alignment import match_columns, require_compatible_zones, shift_locations
from gpppl.kernels.feature_maps import FeatureMap
from gpppl.kernels.formulas import Centered, InputKernel
from gpppl.kernels.pairs import Grid, SymbolicGrid
from gpppl.kernels.parameters import ActiveDims, ParameterRole, is_symbolic
from gpppl.utils.types import (
    Array,
    ArrayNamespace,
    ParameterLike,
    TableLike,
    Tensor,
    Value,
)
from gpppl.utils.validation import read_count

LOCATION_FIELDS = {name: name for name in ("column_names", "origins", "time_zones")}
"""The saved fields of every kernel that stores input locations."""
MAX_COUNT = 100_000
"""The limit on a basis's size parameter, and on the number of monomials."""


class Basis(FeatureMap, Kernel):
    """A kernel that is defined by its own feature map."""

    is_builtin = True
    is_basis = True

    def get_design_parameters(self) -> list[Tensor]:
        return self.get_parameters()

    def convert_to_basis(self, width: int) -> FeatureMap:
        return self


def read_basis_size(value: object, label: str, minimum: int = 1) -> int:
    """Validate an integer from `minimum` to `MAX_COUNT`."""
    if (size := read_count(value, label, minimum)) > MAX_COUNT:
        raise ValueError(f"{label}={size:,} exceeds the limit of {MAX_COUNT:,}.")
    return size


class Bumps(InputKernel, Basis):
    """Gaussian basis functions exp(−‖x − center‖² / width²).

    Far from all centers, the prior variance of f is zero.

    Parameters
    ----------
    centers : array_like or DataFrame
        A row per function and a column per input.
    width : float, array_like or TensorVariable, optional
        The width, or one per input. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Bumps([0.0, 1.0], width=1).features([0.0]).round(3).tolist()
    [[1.0, 0.368]]
    """

    parameter_names = ("width",)
    parameter_roles: ClassVar = {"width": ParameterRole.FEATURE_WIDTH}
    saved_key = "bumps"
    saved_fields: ClassVar = {
        "centers": "centers",
        "width": "width",
        "height": "height",
        "columns": "active_dims",
        **LOCATION_FIELDS,
    }
    feature_support = "local"
    width: Tensor

    def __init__(
        self,
        centers: TableLike | Inputs,
        width: ParameterLike | None = None,
        *,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(active_dims, width=width)
        table = read_inputs(centers, None, "centers")
        table.require_numbers("Bumps")
        self.centers = table.values
        self.height = 1.0
        self.column_names = table.column_names
        self.origins = table.origins
        self.time_zones = table.time_zones

    @property
    def center_count(self) -> int:
        return len(self.centers)

    def align_to(self, inputs: Inputs) -> Self:
        width = inputs.values.shape[1]
        aligned = super().align_to(inputs)
        aligned._require_width(width)
        columns = aligned.get_active_columns(width)
        indices = match_columns(self.column_names, inputs, "Bumps' centers")
        if indices is not None and tuple(indices) != columns:
            if set(indices) != {column % width for column in columns}:
                raise ValueError(
                    f"Bumps' centers are X's columns {indices} by name, "
                    f"but active_dims={list(columns)}."
                )
            aligned = aligned.replace(active_dims=tuple(indices))
        origins = aligned.get_input_origins(inputs)
        require_compatible_zones(
            self.time_zones, inputs, aligned.get_active_columns(width), "Bumps' centers"
        )
        centers = shift_locations(self.centers, self.origins, origins)
        return aligned.replace(centers=centers, origins=origins)

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        self._require_width(width)

    def _require_width(self, width: int) -> None:
        if (active_count := len(self.get_active_columns(width))) != self.centers.shape[1]:
            raise ValueError(
                f"Bumps' centers have {self.centers.shape[1]} column(s) for {active_count} "
                "input(s)."
            )

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        pairs = (Grid if xp is np else SymbolicGrid)(self.select_inputs(points), self.centers)
        return xp.exp(pairs.scale_squares(tuple(range(pairs.width)), -1.0, self.width))

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return self.height

    def count_functions(self, width: int) -> int:
        return len(self.centers)


def scaled_bumps(n: int) -> Bumps:
    """Build n + 1 bumps that are 1/√n apart and scaled by n^(−1/4).

    As n grows they cover the real line, and the kernel tends to √(π/2) · ExpQuad(ls=1).

    Parameters
    ----------
    n : int
        The number of intervals between the centers.

    Returns
    -------
    Bumps
        A basis of width 1 on one input.

    Examples
    --------
    >>> gpppl.scaled_bumps(100).diag([0.0]).round(3).tolist()
    [1.253]
    """
    n = read_basis_size(n, "n")
    return Bumps((np.arange(n + 1) - n / 2) / np.sqrt(n), 1.0).replace(height=n**-0.25)


class Polynomials(Centered, Basis):
    """The monomials of (x − c) / ls up to a total degree, including the constant.

    Parameters
    ----------
    degree : int
        The highest total degree.
    c, ls : float, array_like or TensorVariable, optional
        The center and scale, or one per input. Only a ready-made model can omit them.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Polynomials(3, c=1, ls=1).features([3.0]).tolist()
    [[1.0, 2.0, 4.0, 8.0]]
    """

    saved_key = "polynomials"
    saved_fields: ClassVar = {"degree": "degree", **Centered.saved_fields}

    def __init__(
        self,
        degree: int,
        *,
        c: ParameterLike | None = None,
        ls: ParameterLike | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(active_dims, c=c, ls=ls)
        self.degree = read_basis_size(degree, "degree", minimum=0)

    @property
    def polynomial_degree(self) -> int:
        return self.degree

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        self.count_functions(width)

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        scaled = (self.select_inputs(points) - self.c) / self.ls
        columns = [scaled[:, i] for i in range(len(self.get_active_columns(points.shape[1])))]
        # Each monomial of the current degree, with the index of its last factor.
        level = [(np.ones(len(points)), 0)]
        monomials = [level[0][0]]
        for _ in range(self.degree):
            level = [(x * columns[i], i) for x, last in level for i in range(last, len(columns))]
            monomials += [monomial for monomial, _ in level]
        return xp.stack(monomials, axis=1)

    def count_functions(self, width: int) -> int:
        input_count = len(self.get_active_columns(width))
        if (count := comb(self.degree + input_count, input_count)) > MAX_COUNT + 1:
            raise ValueError(
                f"Polynomials of degree {self.degree:,} on {input_count:,} inputs exceed the limit "
                f"of {MAX_COUNT:,} monomials. Lower the degree, or set active_dims=."
            )
        return count


class Fourier(InputKernel, Basis):
    """cos(2πjx / period) and sin(2πjx / period) for j = 1 … harmonics, on one input.

    Parameters
    ----------
    harmonics : int
        The number of frequencies.
    period : float, timedelta or TensorVariable, optional
        On dates, a number is in days. Only a ready-made model allows it to be omitted.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Fourier(2, period=12).features([0.0]).tolist()
    [[1.0, 1.0, 0.0, 0.0]]
    """

    parameter_names = ("period",)
    parameter_roles: ClassVar = {"period": ParameterRole.PERIOD}
    saved_key = "fourier"
    saved_fields: ClassVar = {
        "harmonic_count": "harmonics",
        "period": "period",
        "columns": "active_dims",
    }
    period: Tensor

    def __init__(
        self, harmonics: int, *, period: ParameterLike | None = None, active_dims: ActiveDims = None
    ) -> None:
        super().__init__(active_dims, period=period)
        self.harmonics = read_basis_size(harmonics, "harmonics")

    def get_period(self) -> Tensor | None:
        return self.period

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        if len(self.get_active_columns(width)) > 1:
            raise ValueError("Fourier takes one input. Choose it with active_dims=.")

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        return evaluate_harmonics(self.select_inputs(points), self.period, self.harmonics, xp)

    def count_functions(self, width: int) -> int:
        return 2 * self.harmonics


def evaluate_harmonics(column: Array, period: Value, harmonics: int, xp: ArrayNamespace) -> Tensor:
    """Return the cosines, then the sines. Reducing modulo `period` keeps large inputs accurate."""
    angles = xp.mod(column, period) / period * (2 * np.pi * np.arange(1, harmonics + 1))
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)


class Features(InputKernel, Basis):
    """A user-defined basis.

    Parameters
    ----------
    fn : callable
        Maps an array of shape (point_count, input_count) to one of shape
        (point_count, function_count). Each row of the result must depend on that point alone.
    active_dims : int, str or sequence of them, optional
        The columns to use, by position or name. The default is all of them.

    Examples
    --------
    >>> gpppl.Features(lambda X: np.hstack([X, X**2])).features([3.0]).tolist()
    [[3.0, 9.0]]
    """

    feature_support = "unknown"

    def __init__(self, fn: Callable[[Array], ArrayLike], *, active_dims: ActiveDims = None) -> None:
        if not callable(fn):
            raise TypeError("Features takes a function of X, so that it extends to new inputs.")
        super().__init__(active_dims)
        self.fn = fn
        # Caches the function count, in a list that the copies from `replace` share.
        self._count: list[int] = []

    def align_to(self, inputs: Inputs) -> Self:
        aligned = super().align_to(inputs)
        if aligned.get_input_origins(inputs):
            inputs.require_zero_origins("Features' function")
        return aligned

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        inputs = self.select_inputs(points)
        values = self._evaluate_function(inputs)
        # A function that standardizes its argument would define a different basis at each call.
        if len(points) > 1 and not np.allclose(
            self._evaluate_function(inputs[-1:]), values[-1:], atol=1e-9 * np.abs(values).max()
        ):
            raise ValueError(
                "Features' fn must be row-wise, but fn(X[-1:]) differs from fn(X)[-1:]. "
                "Use constant centering and scaling."
            )
        return values

    def _evaluate_function(self, inputs: Array) -> Array:
        values = self.fn(inputs.copy())
        if is_symbolic(values):
            raise TypeError(
                "Features' function must return numbers. For random features, write "
                "`Phi @ w` in the model: gpppl.sample recognises it."
            )
        values = np.asarray(values, dtype=float)
        if values.shape[:1] != inputs.shape[:1] or values.ndim > 2:
            raise ValueError(
                f"Features' function gave shape {values.shape} for {len(inputs)} point(s). "
                "It must return one row per point."
            )
        if not np.isfinite(values).all():
            raise ValueError("Features' function gave a value that is missing or infinite.")
        return values[:, None] if values.ndim == 1 else values

    def count_functions(self, width: int) -> int:
        if not self._count:
            with np.errstate(all="ignore"):
                self._count.append(np.size(self.fn(self.select_inputs(np.ones((1, width))))))
        return self._count[0]
