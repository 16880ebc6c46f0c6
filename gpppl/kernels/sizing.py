"""Choose and size a finite basis for a given error, relative to the kernel's variance."""

from collections.abc import Callable, Sequence

import numpy as np

from gpppl.inputs.frames import Inputs, read_inputs
from gpppl.kernels.algebra import Combination, Kernel
from gpppl.kernels.approximations import (
    MAX_FUNCTIONS,
    Approximation,
    Harmonics,
    Hilbert,
    Inducing,
    RandomFourier,
    require_radial,
)
from gpppl.kernels.domains import Domain, read_domain
from gpppl.kernels.formulas import Periodic, Radial
from gpppl.kernels.fourier_series import count_required_harmonics
from gpppl.kernels.pairs import Diagonal, Grid
from gpppl.kernels.validity import require_nonnegative_variance
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.types import Array, IntArray

_MAX_CANDIDATES = 8000
_MAX_INDUCING_POINTS = 4000
_MAX_DEFAULT_HILBERT_SIZE = 3000
_MAX_DEFAULT_HILBERT_INPUTS = 3
_SCALES = np.geomspace(1e-3, 1e7, 2000)
"""The grid of distances and of frequencies, at lengthscale 1."""


def approximate_kernel(
    kernel: Kernel,
    inputs: Inputs,
    tol: float,
    corners: Array | None,
    method: str | None,
    build_examples: Callable[[Kernel], Sequence[Kernel]],
) -> Kernel:
    """Replace each leaf that has no finite basis by an approximation.

    Parameters
    ----------
    kernel
        A kernel that is aligned to `inputs`.
    inputs
        The points at which the basis must be accurate.
    tol
        The largest error relative to the variance. The factors of a product divide it equally.
    corners
        The domain's lower and upper corners, with shape (2, width), or None for the default.
    method
        "hilbert", "inducing", or None to choose for each leaf.
    build_examples
        Returns a leaf with numeric parameters, once at each end of their ranges.
    """
    width = inputs.values.shape[1]
    if isinstance(kernel, Combination):
        factor_count = sum(not factor.is_constant for factor in kernel.get_factors())
        part_tol = tol / max(factor_count, 1)
        parts = (
            approximate_kernel(part, inputs, part_tol, corners, method, build_examples)
            for part in kernel.parts
        )
        return kernel.from_operands(*parts)
    if kernel.convert_to_basis(width):
        return kernel
    examples = build_examples(kernel)
    domain = None
    if corners is not None and isinstance(kernel, Radial):
        domain = kernel.select_inputs(corners)
    basis_class = _choose_basis_class(kernel, examples, inputs.values, tol, domain, method)
    basis = build_sized_basis(basis_class, kernel, examples, inputs, tol, domain)
    if "ls" not in kernel.parameter_names:
        return basis
    return basis.replace(ls_range=tuple(example.get_parameter("ls") for example in examples))


def _choose_basis_class(
    leaf: Kernel,
    examples: Sequence[Kernel],
    points: Array,
    tol: float,
    domain: Array | None,
    method: str | None,
) -> type[Approximation]:
    if isinstance(leaf, Periodic) and len(leaf.get_active_columns(points.shape[1])) == 1:
        return Harmonics
    if leaf.lonlat or leaf.get_level_columns(points.shape[1]):
        return Inducing
    if method is not None:
        return Hilbert if method == "hilbert" else Inducing
    if not isinstance(leaf, Radial) or not np.ptp(leaf.select_inputs(points), axis=0).all():
        return Inducing
    m = choose_hilbert_size(examples, points, domain, tol)[0]
    if len(m) <= _MAX_DEFAULT_HILBERT_INPUTS and m.prod(dtype=float) <= _MAX_DEFAULT_HILBERT_SIZE:
        return Hilbert
    return Inducing


def choose_hilbert_size(
    examples: Sequence[Kernel], points: Array, domain: Domain | None, tol: float
) -> tuple[IntArray, Array]:
    """Return Hilbert's `m` and `c` for each input, adequate for all numeric `examples` of a leaf.

    Half of `tol` goes to the kernel's reflection at the boundary, and half to the truncation of
    its spectrum.
    """
    inputs = examples[0].select_inputs(points)
    width = inputs.shape[1]
    half_width = np.zeros(width)
    max_frequency = np.zeros(width)
    for example in examples:
        kernel = require_radial(example, "Hilbert")
        unit = kernel.replace(ls=np.float64(1.0), active_dims=None, active_names=())
        correlations = unit.evaluate_pairs(Grid(np.zeros((1, 1)), _SCALES[:, None]))[0]
        density = np.exp(unit.compute_log_spectral_density(_SCALES[:, None]))
        tail_masses = np.cumsum((density * np.gradient(_SCALES) / np.pi)[::-1])[::-1]
        distance = _find_crossing(correlations, tol / width / 2.5)
        cutoff = _find_crossing(tail_masses, tol / width / 3)
        half_width = np.maximum(half_width, distance * kernel.ls / 2)
        max_frequency = np.maximum(max_frequency, cutoff / kernel.ls)
    center = (inputs.min(axis=0) + inputs.max(axis=0)) / 2
    half_width += np.abs(np.array(read_domain(inputs, domain)) - center).max(axis=0)
    m = np.ceil(2 * half_width * max_frequency / np.pi).astype(int)
    return m, half_width / np.maximum(np.ptp(inputs, axis=0) / 2, 1e-300)


def _find_crossing(decreasing: Array, threshold: float) -> float:
    """Return the first of `_SCALES` at which `decreasing` is at most `threshold`."""
    return _SCALES[min(int((decreasing > threshold).sum()), len(decreasing) - 1)]


def select_inducing_points(
    kernel: Kernel,
    points: Array,
    max_count: int,
    should_stop: Callable[[Array, int], bool | np.bool_],
    priorities: Array | None = None,
) -> Array | None:
    """Select points by a pivoted Cholesky factorization, until `should_stop(residuals, count)`.

    `residuals` are the candidates' unexplained variances. The result is None if more than
    `max_count` points are required. `priorities`, one per point, multiply the residuals in the
    choice of each pivot.
    """
    indices = select_spaced_indices(len(points), _MAX_CANDIDATES)
    candidates = points[indices]
    factors = 1.0 if priorities is None else priorities[indices]
    residuals = kernel.evaluate_pairs(Diagonal(candidates)) + np.zeros(len(candidates))
    min_residual = 1e-9 * residuals.max()
    rows = np.empty((min(max_count, len(candidates)), len(candidates)))
    pivots = []
    for count in range(len(rows)):
        pivot = (residuals * factors * (residuals > min_residual)).argmax()
        pivots.append(pivot)
        column = np.ravel(kernel.evaluate_pairs(Grid(candidates[pivot, None], candidates)))
        rows[count] = (column - rows[:count, pivot] @ rows[:count]) / np.sqrt(residuals[pivot])
        residuals -= rows[count] ** 2
        require_nonnegative_variance(kernel, candidates[pivots], candidates, residuals)
        residuals = np.maximum(residuals, 0.0)
        if residuals.max() <= min_residual or should_stop(residuals, count + 1):
            return candidates[pivots]
    return None


def build_sized_basis(
    basis_class: type[Approximation],
    kernel: Kernel,
    examples: Sequence[Kernel],
    X: Array | Inputs,
    tol: float,
    domain: Domain | None = None,
) -> Approximation:
    """Build a `basis_class` for `kernel` that is within `tol` of each of its numeric `examples`.

    The basis takes X's column names and origins. `domain` is encoded as X's values are.
    """
    inputs = read_inputs(X)
    points = inputs.values
    if basis_class is Hilbert:
        m, c = choose_hilbert_size(examples, points, domain, tol)
        corners = np.array(read_domain(kernel.select_inputs(points), domain))
        active = inputs.select_columns(kernel.get_active_columns(points.shape[1]))
        return Hilbert(kernel, inputs, m, c=c, domain=active.replace_values(corners))
    if basis_class is Harmonics:
        lengthscales = (np.min(example.get_parameter("ls")) for example in examples)
        return Harmonics(kernel, max(count_required_harmonics(ls, tol) for ls in lengthscales))
    if basis_class is RandomFourier:
        return RandomFourier(kernel, inputs, 2 * int(np.ceil(min(8 / tol**2, MAX_FUNCTIONS + 1))))
    distinct = np.unique(points, axis=0)
    point_sets = [_select_for_tolerance(kernel, example, distinct, tol) for example in examples]
    return Inducing(kernel, inputs.replace_values(max(point_sets, key=len)))


def _select_for_tolerance(kernel: Kernel, example: Kernel, points: Array, tol: float) -> Array:
    max_residual = tol * np.max(example.evaluate_pairs(Diagonal(points)))
    selected = select_inducing_points(
        example, points, _MAX_INDUCING_POINTS, lambda residuals, _: residuals.max() <= max_residual
    )
    if selected is None:
        raise ValueError(
            f"{kernel!r} needs over {_MAX_INDUCING_POINTS:,} inducing points for tol={tol:g}. "
            "Raise tol, or narrow ls_range."
        )
    return selected
