"""Finite bases that approximate a kernel. The size of each is fixed when it is built."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.inputs.levels import ColumnLevels, convert_codes
from gpppl.kernels.algebra import Combination, Kernel, require_kernel
from gpppl.kernels.alignment import (
    match_columns,
    require_compatible_zones,
    require_same_column_types,
    select_origins,
    shift_locations,
)
from gpppl.kernels.bases import LOCATION_FIELDS, Basis, evaluate_harmonics, read_basis_size
from gpppl.kernels.domains import Domain, read_domain
from gpppl.kernels.formulas import Periodic, Radial
from gpppl.kernels.fourier_series import compute_harmonic_variances
from gpppl.kernels.pairs import Diagonal, Grid, SymbolicGrid
from gpppl.kernels.parameters import is_symbolic
from gpppl.kernels.validity import require_positive_semidefinite
from gpppl.utils.types import (
    Array,
    ArrayNamespace,
    IntArray,
    RandomSeed,
    TableLike,
    Tensor,
    Value,
)
from gpppl.utils.validation import read_count

MAX_FUNCTIONS = 10_000


class ApproximateKernel(Kernel):
    """A kernel whose GP approximates that of `exact`."""

    is_interpolant: ClassVar[bool] = False
    """Whether predictions add the variance of `exact` that the features do not explain."""
    exact: Kernel
    """The kernel that is approximated. Its parameters are this kernel's."""

    def iterate_leaves(self) -> Iterator[Kernel]:
        return self.exact.iterate_leaves()

    def bind_parameters(self, values: Iterator[Value]) -> Self:
        return self.replace(exact=self.exact.bind_parameters(values))

    def align_to(self, inputs: Inputs) -> Kernel:
        return self.replace(exact=self.exact.align_to(inputs))

    def check_input_count(self, width: int) -> None:
        self.exact.check_input_count(width)

    @abstractmethod
    def describe_size(self) -> str:
        """Return the class and its size parameters, as text for a report."""

    def remove_reference(self) -> Self:
        """Return the same features, with a design matrix that depends on `exact` alone."""
        return self


class Approximation(Basis, ApproximateKernel):
    """A finite basis whose kernel approximates `exact`."""

    saved_fields: ClassVar = {"kernel": "exact", "lengthscale_range": "ls_range"}
    ls_range: tuple[Value, ...] | None = None
    """The lengthscales for which `approximate` sized it."""

    def describe_size(self) -> str:
        return f"{type(self).__name__} with {self.count_functions(0):,} functions"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exact!r}, {self.count_functions(0)} functions)"


def replace_approximations(
    kernel: Kernel, transform: Callable[[ApproximateKernel], Kernel]
) -> Kernel:
    """Return `kernel` with `transform` applied to each approximation in it."""
    if isinstance(kernel, Combination):
        return kernel.from_operands(
            *(replace_approximations(part, transform) for part in kernel.parts)
        )
    return transform(kernel) if isinstance(kernel, ApproximateKernel) else kernel


def map_leaves(kernel: Kernel, transform: Callable[[Kernel], Kernel]) -> Kernel:
    """Return `kernel` with `transform` applied to each leaf, also inside approximations."""
    if isinstance(kernel, Combination):
        return type(kernel)(tuple(map_leaves(part, transform) for part in kernel.parts))
    if isinstance(kernel, Approximation):
        return kernel.replace(exact=map_leaves(kernel.exact, transform))
    return transform(kernel)


def get_exact_kernel(kernel: Kernel) -> Kernel:
    """Return `kernel` with each approximation replaced by its exact kernel."""
    return replace_approximations(kernel, lambda basis: get_exact_kernel(basis.exact))


def remove_inducing_points(kernel: Kernel) -> Kernel:
    """Replace each `Inducing` basis by its exact kernel, and keep other approximations."""
    return replace_approximations(
        kernel, lambda basis: basis.exact if basis.is_interpolant else basis
    )


def has_inducing_points(kernel: Kernel) -> bool:
    """Return whether any part of `kernel` is an `Inducing` basis."""
    return any(basis.is_interpolant for basis in find_approximations(kernel))


def has_residual_variance(kernel: Kernel) -> bool:
    """Return whether the features of a finite `kernel` can omit variance at new inputs.

    They do far from inducing points, and at an unseen level of a categorical column.
    """
    return has_inducing_points(kernel) or any(x.level_counts for x in kernel.iterate_leaves())


def find_approximations(kernel: Kernel) -> list[ApproximateKernel]:
    """Return the approximations in `kernel`, from left to right."""
    if isinstance(kernel, Combination):
        return [basis for part in kernel.parts for basis in find_approximations(part)]
    return [kernel] if isinstance(kernel, ApproximateKernel) else []


def require_radial(kernel: Kernel, basis_name: str) -> Radial:
    """Return `kernel`, or raise TypeError if it has no spectral density."""
    if not isinstance(kernel, Radial):
        raise TypeError(
            f"{basis_name} takes one ExpQuad, Matern or RatQuad kernel, not {kernel!r}. Put any "
            "amplitude outside it, or use gpppl.approximate for sums and products."
        )
    if kernel.lonlat:
        raise ValueError(f"{basis_name} does not take lonlat=True. Use Inducing or Vecchia.")
    return kernel


class Spectral(Approximation):
    """A basis of sinusoids, built from X. The kernel's parameters follow that X's columns."""

    exact: Radial
    location_names: ClassVar[tuple[str, ...]]
    """The attributes that hold one location per input."""

    @property
    @abstractmethod
    def input_count(self) -> int: ...

    def _read_inputs(self, X: TableLike | Inputs) -> Inputs:
        """Record the labels and origins of the columns that the kernel uses, and return those."""
        inputs = read_inputs(X)
        self.exact = self.exact.resolve_columns(inputs)
        self.origins = self.exact.get_input_origins(inputs)
        active = self._select_numeric_columns(self.exact, inputs)
        self.column_names = active.column_names
        self.time_zones = active.time_zones
        return active

    def _select_numeric_columns(self, exact: Kernel, inputs: Inputs) -> Inputs:
        active = inputs.select_columns(exact.get_active_columns(inputs.values.shape[1]))
        advice = "Choose its columns with the kernel's active_dims=, or use Inducing."
        active.require_numbers(type(self).__name__, advice)
        return active

    def align_to(self, inputs: Inputs) -> Kernel:
        width = inputs.values.shape[1]
        exact = self.exact
        self._require_width(width)
        indices = match_columns(self.column_names, inputs, type(self).__name__)
        if indices is not None and tuple(indices) != exact.get_active_columns(width):
            exact = exact.replace(active_dims=tuple(indices))
        origins = exact.get_input_origins(inputs)
        self._select_numeric_columns(exact, inputs)
        require_compatible_zones(
            self.time_zones, inputs, exact.get_active_columns(width), "the basis"
        )
        locations = {
            name: shift_locations(getattr(self, name), self.origins, origins)
            for name in self.location_names
        }
        return self.replace(exact=exact, origins=origins, **locations)

    def check_input_count(self, width: int) -> None:
        self._require_width(width)
        super().check_input_count(width)

    def _require_width(self, width: int) -> None:
        if len(self.exact.get_active_columns(width)) != self.input_count:
            raise ValueError(
                f"This {type(self).__name__} basis was built for {self.input_count} input(s), but "
                f"X has {width} column(s). Choose its columns with the kernel's active_dims=."
            )


class Hilbert(Spectral):
    """Sines that vanish on the boundary of a box, weighted by the kernel's spectral density.

    Parameters
    ----------
    kernel : Kernel
        One `ExpQuad`, Matérn or `RatQuad` kernel, without an amplitude.
    X : array_like or DataFrame
        The inputs, which determine the box.
    m : int or sequence of int
        The number of functions per input.
    c : float or sequence of float, default 2
        The width of the box, as a multiple of the range of `X`.
    domain : (low, high), optional
        The basis rejects inputs outside this range, since its variance falls to zero at the
        boundary. The default extends the range of `X` by at most a tenth at each end.

    Examples
    --------
    >>> basis = gpppl.Hilbert(gpppl.ExpQuad(ls=1), [0.0, 10.0], m=40)
    >>> basis([4.0], [5.0]).round(3).tolist()
    [[0.607]]
    """

    location_names = ("centre", "low", "high")
    saved_key = "hilbert"
    saved_fields: ClassVar = {
        "function_counts": "m",
        "boundary_factor": "c",
        "center": "centre",
        "half_width": "half_width",
        "lower": "low",
        "upper": "high",
        **Approximation.saved_fields,
        **LOCATION_FIELDS,
    }

    def __init__(
        self,
        kernel: Kernel,
        X: TableLike | Inputs,
        m: int | Sequence[int] | IntArray,
        *,
        c: float | Sequence[float] | Array = 2.0,
        domain: Domain | None = None,
    ) -> None:
        self.exact = require_radial(kernel, "Hilbert")
        inputs = self._read_inputs(X)
        points = inputs.values
        if np.min(c) <= 1 or not np.ptp(points, axis=0).all():
            raise ValueError("Hilbert needs c > 1, and inputs that vary.")
        if np.size(m) not in (1, points.shape[1]):
            raise ValueError(f"m has {np.size(m)} values for {points.shape[1]} input(s).")
        self.m = np.array([read_count(k, "m") for k in np.broadcast_to(m, points.shape[1])])
        if self.m.prod(dtype=float) > MAX_FUNCTIONS:
            raise ValueError(
                f"m={self.m.tolist()} makes {self.m.prod(dtype=float):,.0f} functions; the limit "
                f"is {MAX_FUNCTIONS:,}. For many inputs, use gpppl.Inducing."
            )
        self.centre = (points.min(axis=0) + points.max(axis=0)) / 2
        half_range = np.ptp(points, axis=0) / 2
        self.c = np.asarray(c) + 0.0 * half_range
        self.half_width = half_range * np.asarray(c)
        self.low, self.high = read_domain(inputs, domain)
        if domain is None:
            halfway = (half_range + self.half_width) / 2
            self.low = np.maximum(self.low, self.centre - halfway)
            self.high = np.minimum(self.high, self.centre + halfway)
        elif (np.abs([self.low, self.high] - self.centre) >= self.half_width).any():
            raise ValueError("domain reaches the Hilbert basis's box. Raise c.")

    @property
    def input_count(self) -> int:
        return len(self.m)

    def describe_size(self) -> str:
        return f"Hilbert with m={self.m.tolist()} and c={self.c.round(2).tolist()}"

    @property
    def frequencies(self) -> Array:
        orders = 1 + np.indices(self.m.tolist()).reshape(len(self.m), -1).T
        return orders * (np.pi / 2 / self.half_width)

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Array:
        inputs = self.exact.select_inputs(points)
        if (is_outside := ((inputs < self.low) | (inputs > self.high)).any(axis=1)).any():
            intervals = " × ".join(
                f"[{a:.10g}, {b:.10g}]" for a, b in zip(self.low, self.high, strict=True)
            )
            raise ValueError(
                f"The input {inputs[is_outside][0].tolist()} is outside the Hilbert basis's "
                f"domain, {intervals}. Build the basis with a wider domain=, and fit again."
            )
        result = np.ones((len(points), 1))
        for column, center, half_width, m in zip(
            inputs.T, self.centre, self.half_width, self.m, strict=True
        ):
            sines = np.sin(
                np.outer((column - center) / half_width + 1, np.arange(1, m + 1) * np.pi / 2)
            )
            shape = len(points), result.shape[1] * m
            result = (result[:, :, None] * sines[:, None, :]).reshape(shape)
        return result

    def get_design_parameters(self) -> list[Tensor]:
        return []

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        log_density = self.exact.compute_log_spectral_density(self.frequencies, xp)
        return xp.exp((log_density - np.log(self.half_width).sum()) / 2)

    def count_functions(self, width: int) -> int:
        return int(self.m.prod())


class Harmonics(Approximation):
    """A truncated Fourier series of a periodic kernel. It is valid at every input.

    Parameters
    ----------
    kernel : Periodic
        A kernel on one input, without an amplitude.
    harmonics : int
        The number of nonzero frequencies.

    Examples
    --------
    >>> gpppl.Harmonics(gpppl.Periodic(period=2, ls=1), 5)([0.0], [1.0]).round(3).tolist()
    [[0.607]]
    """

    saved_key = "harmonics"
    saved_fields: ClassVar = {"harmonic_count": "harmonics", **Approximation.saved_fields}
    exact: Periodic

    def __init__(self, kernel: Kernel, harmonics: int) -> None:
        if not isinstance(kernel, Periodic):
            raise TypeError(f"Harmonics takes one Periodic kernel, not {kernel!r}.")
        self.exact = kernel
        self.harmonics = read_basis_size(harmonics, "harmonics")

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        if len(self.exact.get_active_columns(width)) > 1:
            raise ValueError("Harmonics takes one input. Multiply one for each, with active_dims=.")

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        sinusoids = evaluate_harmonics(
            self.exact.select_inputs(points), self.exact.period, self.harmonics, xp
        )
        return xp.concatenate([np.ones((len(points), 1)), sinusoids], axis=1)

    def get_design_parameters(self) -> list[Tensor]:
        return [self.exact.period]

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        scales = xp.sqrt(compute_harmonic_variances(self.exact.ls, self.harmonics, xp) + 1e-300)
        return xp.concatenate([scales, scales[1:]])

    def count_functions(self, width: int) -> int:
        return 2 * self.harmonics + 1


class RandomFourier(Spectral):
    """Cosines and sines at m/2 random frequencies. The kernel's error is about 1/√m.

    Parameters
    ----------
    kernel : Kernel
        One `ExpQuad`, Matérn or `RatQuad` kernel, without an amplitude.
    X : array_like or DataFrame
        The inputs, which determine the origin of the phases.
    m : int
        The number of functions, which must be even.
    random_seed : int or Generator, default 0
        The seed of the frequencies.

    Examples
    --------
    >>> gpppl.RandomFourier(gpppl.ExpQuad(ls=1), [0.0, 10.0], m=100).features([5.0]).shape
    (1, 100)
    """

    location_names = ("centre",)
    saved_key = "random_fourier"
    saved_fields: ClassVar = {
        "center": "centre",
        "frequencies": "frequencies",
        **Approximation.saved_fields,
        **LOCATION_FIELDS,
    }

    def __init__(
        self, kernel: Kernel, X: TableLike | Inputs, m: int, *, random_seed: RandomSeed = 0
    ) -> None:
        self.exact = require_radial(kernel, "RandomFourier")
        for name in kernel.parameter_names:
            value = kernel.get_parameter(name)
            # The frequencies are drawn once, and only `ls` can rescale them afterwards.
            if name != "ls" and (value is None or is_symbolic(value)):
                raise ValueError(
                    f"RandomFourier needs {type(kernel).__name__}'s {name} to be a fixed number."
                )
        points = self._read_inputs(X).values
        rng = np.random.default_rng(random_seed)
        if read_count(m, "m", 2) % 2 or m > MAX_FUNCTIONS:
            raise ValueError(f"m must be even and at most {MAX_FUNCTIONS:,}, not {m}.")
        self.centre = (points.min(axis=0) + points.max(axis=0)) / 2
        self.frequencies = self.exact.draw_unit_frequencies(m // 2, points.shape[1], rng)

    @property
    def input_count(self) -> int:
        return self.frequencies.shape[1]

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        angles = (
            (self.exact.select_inputs(points) - self.centre) / self.exact.ls
        ) @ self.frequencies.T
        return xp.concatenate([xp.cos(angles), xp.sin(angles)], axis=1)

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return len(self.frequencies) ** -0.5

    def count_functions(self, width: int) -> int:
        return 2 * len(self.frequencies)


class Inducing(Approximation):
    """f interpolated from its values at inducing points, for any kernel and number of inputs.

    Parameters
    ----------
    kernel : Kernel
        The kernel to approximate.
    points : array_like or DataFrame
        A row per inducing point, with the columns of X.
    reference : Kernel, optional
        The same kernel with typical fixed parameters. If given, it determines the interpolation
        weights, which are then computed once and not for each value of the hyperparameters.

    Examples
    --------
    >>> gpppl.Inducing(gpppl.ExpQuad(ls=1), [0.0, 1.0])([0.0], [1.0]).round(3).tolist()
    [[0.607]]
    """

    saved_key = "inducing"
    saved_fields: ClassVar = {
        "points": "points",
        "reference": "reference",
        **Approximation.saved_fields,
        **LOCATION_FIELDS,
    }
    is_interpolant = True
    levels: ColumnLevels = ()
    """The `Inputs.levels` of the codes in `points`."""

    def __init__(
        self, kernel: Kernel, points: TableLike | Inputs, *, reference: Kernel | None = None
    ) -> None:
        self.exact = require_kernel(kernel)
        self.reference = reference
        table = read_inputs(points, None, "points")
        self.points = np.unique(table.values, axis=0)
        self.column_names = table.column_names
        self.origins = table.origins
        self.time_zones = table.time_zones
        self.levels = table.levels
        if len(self.points) > MAX_FUNCTIONS:
            raise ValueError(f"Inducing takes at most {MAX_FUNCTIONS:,} points.")
        if reference is not None and require_kernel(reference).is_symbolic:
            raise ValueError("Inducing's reference must have fixed numbers for its parameters.")

    def align_to(self, inputs: Inputs) -> Kernel:
        width = inputs.values.shape[1]
        self._require_width(width)
        aligned = self
        indices = match_columns(self.column_names, inputs, "the inducing points")
        require_compatible_zones(
            self.time_zones, inputs, indices or range(width), "the inducing points"
        )
        if indices is not None and indices != list(range(width)):
            aligned = self._move_columns(indices).replace(
                column_names=inputs.column_names, time_zones=inputs.time_zones
            )
        if inputs.levels or inputs.column_names is not None:
            require_same_column_types(aligned.levels, inputs, "the inducing points")
            points = convert_codes(aligned.points, aligned.levels, inputs.levels)
            aligned = aligned.replace(points=points, levels=inputs.levels)
        return aligned.replace(
            points=shift_locations(aligned.points, aligned.origins, inputs.origins),
            origins=inputs.origins,
            exact=aligned.exact.align_to(inputs),
            reference=self.reference and self.reference.align_to(inputs),
        )

    def remove_reference(self) -> Self:
        return self.replace(reference=None)

    def _move_columns(self, indices: list[int]) -> Self:
        """Move column i of the points to `indices[i]`."""
        order = tuple(np.argsort(indices).tolist())
        exact = self.exact
        if self.ls_range is not None:
            # `approximate` chose the points for this kernel on these columns, so it moves too.
            columns = exact.get_active_columns(len(indices))
            exact = exact.replace(active_dims=tuple(indices[column] for column in columns))
        origins = select_origins(self.origins, order)
        levels = self.levels and tuple(self.levels[column] for column in order)
        points = self.points[:, order]
        return self.replace(points=points, origins=origins, levels=levels, exact=exact)

    def check_input_count(self, width: int) -> None:
        super().check_input_count(width)
        self._require_width(width)

    def _require_width(self, width: int) -> None:
        if width != self.points.shape[1]:
            raise ValueError(
                f"The inducing points have {self.points.shape[1]} column(s) but X has {width}."
            )

    def compute_root(self, kernel: Kernel, xp: ArrayNamespace = np) -> Tensor:
        """Return the Cholesky factor of `kernel` at the inducing points, with its nugget."""
        if xp is not np:
            return xp.linalg.cholesky(
                kernel.evaluate_with_nugget(SymbolicGrid(self.points, self.points))
            )
        matrix = kernel.evaluate_pairs(Grid(self.points, self.points)) + np.zeros(
            (len(self.points),) * 2
        )
        matrix[np.diag_indices(len(matrix))] += kernel.compute_nugget(Diagonal(self.points))
        try:
            return cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            require_positive_semidefinite(kernel, self.points)
            raise

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        if self.reference is not None:
            cross = self.reference.evaluate_pairs(Grid(self.points, points))
            return cho_solve((self.compute_root(self.reference), True), cross, check_finite=False).T
        cross = self.exact.evaluate_pairs((Grid if xp is np else SymbolicGrid)(self.points, points))
        solve = solve_triangular if xp is np else xp.linalg.solve_triangular
        return solve(self.compute_root(self.exact, xp), cross, lower=True, check_finite=False).T

    def get_design_parameters(self) -> list[Tensor]:
        return self.get_parameters() if self.reference is None else []

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return 1.0 if self.reference is None else self.compute_root(self.exact, xp)

    def count_functions(self, width: int) -> int:
        return len(self.points)
