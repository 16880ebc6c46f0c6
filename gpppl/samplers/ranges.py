"""The range of each hyperparameter that the prior allows and the inputs can resolve."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize.elementwise import find_root

from gpppl.utils.types import Array, BoolArray, IntArray

type BatchFunction = Callable[[Array], Array]
"""Maps θ of shape (point_count, parameter_count) to one row per θ."""

_BULK_RADIUS = 3.5
"""In prior standard deviations. The bulk is scanned whether or not the correlations change."""
_MAX_TAIL_STEPS = 30
"""With a log transform this reaches 10¹³ times beyond the bulk."""
_MIN_CORRELATION_CHANGE = 0.04
_MIN_CYCLES = 4096
_CYCLES_PER_GAP = 16
"""Irregular times have no Nyquist limit. The scan goes this far past one cycle per median gap."""
MAX_CYCLES = 2**17
_MAX_UNSCANNED_MASS = 0.01


@dataclass(frozen=True)
class FrequencyAxis:
    """A coordinate of θ that changes the frequency of a periodic term, in any parameterization."""

    axis: int
    times: Array
    """Each site's position along the periodic input, scaled to [0, 1]."""
    count_cycles: BatchFunction
    """The number of cycles between the first and the last site."""
    grid: Array
    """Values of the coordinate, close enough to bracket any frequency."""
    grid_cycles: Array
    grid_mass: Array
    """The prior probability of the interval around each grid value."""

    @property
    def max_cycles(self) -> float:
        """The highest frequency to scan, in cycles over the extent of the inputs."""
        median_gap = np.median(np.diff(np.unique(self.times)))
        order = np.argsort(-self.grid_cycles)
        is_bulk = np.cumsum(self.grid_mass[order]) > _MAX_UNSCANNED_MASS
        required_cycles = max(
            _MIN_CYCLES, _CYCLES_PER_GAP / median_gap, self.grid_cycles[order][is_bulk][0]
        )
        supported_cycles = self.grid_cycles.max() + 2
        return float(min(required_cycles, supported_cycles, max(MAX_CYCLES, len(self.times) / 2)))

    @property
    def is_covered(self) -> bool:
        """Whether a scan up to `max_cycles` covers the bulk of the prior."""
        return bool(self.grid_mass[self.grid_cycles > self.max_cycles].sum() <= _MAX_UNSCANNED_MASS)

    def compute_log_prior(self, cycles: Array) -> Array:
        """Return the approximate log prior density per unit of frequency, to rank candidates."""
        widths = np.abs(np.gradient(self.grid_cycles))
        order = np.argsort(self.grid_cycles)
        log_density = np.log(self.grid_mass + 1e-300) - np.log(widths + 1e-300)
        log_cycles = np.log(self.grid_cycles[order] + 1e-300)
        return np.interp(np.log(cycles), log_cycles, log_density[order], -np.inf, -np.inf)

    def solve_frequencies(self, template: Array, cycles: Array) -> tuple[Array, IntArray]:
        """Find every θ that differs from `template` only on this axis and has one of `cycles`.

        Returns the θ, and for each the index of its frequency in `cycles`.
        """

        def compute_log_ratio(values: Array, log_cycles: Array | float) -> Array:
            thetas = replace_coordinate(template, self.axis, values.ravel())
            return np.log(self.count_cycles(thetas) + 1e-300).reshape(values.shape) - log_cycles

        log_cycles = np.log(cycles)
        signs = np.sign(compute_log_ratio(self.grid, 0.0) - log_cycles[:, None] + 1e-300)
        indices, intervals = np.nonzero(signs[:, 1:] * signs[:, :-1] < 0)
        if not len(indices):
            return np.empty((0, len(template))), indices
        roots = find_root(
            compute_log_ratio,
            (self.grid[intervals], self.grid[intervals + 1]),
            args=(log_cycles[indices],),
            tolerances={"fatol": 1e-3 / max(cycles.max(), 1.0)},
            maxiter=30,
        )
        is_converged = np.isfinite(roots.x)
        return replace_coordinate(template, self.axis, roots.x[is_converged]), indices[is_converged]

    def compute_cycle_widths(self, thetas: Array) -> Array:
        """Return the change of the coordinate that adds one cycle over the extent, at each θ."""
        step = 1e-6 * np.diff(self.grid).min()
        shifted = thetas.copy()
        shifted[:, self.axis] += step
        return step / (np.abs(self.count_cycles(shifted) - self.count_cycles(thetas)) + 1e-300)


@dataclass(frozen=True)
class SearchRanges:
    """The ranges in which a mode can lie. They depend on the priors and the inputs, not on y."""

    center: Array
    scale: Array
    """The center and the standard deviation of each coordinate's prior."""
    grids: list[Array]
    """For each coordinate: its prior's bulk, and the tail values that change the correlations."""
    shape_axes: list[int]
    """The coordinates, other than frequencies, that change the correlations: lengthscales."""
    frequency_axes: list[FrequencyAxis]


def replace_coordinate(template: Array, axis: int, values: Array) -> Array:
    """Return one copy of `template` for each of `values`, with that value at `axis`."""
    thetas = np.tile(template, (len(values), 1))
    thetas[:, axis] = values
    return thetas


def estimate_prior_box(start: Array, log_prior: BatchFunction) -> tuple[Array, Array]:
    """Return each coordinate's center and scale, from where the log prior is 2 below its peak."""
    offsets = 2.0 ** np.arange(-60, 60.1, 0.5)
    offsets = np.concatenate([-offsets[::-1], [0.0], offsets])
    center = start.copy()
    scale = np.maximum(np.abs(start), 1.0)
    for axis, direction in enumerate(np.eye(len(start))):
        values = log_prior(start + offsets[:, None] * direction)
        values = np.where(np.isfinite(values), values, -np.inf)
        low, high = offsets[np.flatnonzero(values >= values.max() - 2.0)[[0, -1]]]
        # A flat or unbounded log prior defines no scale.
        if offsets[0] < low < high < offsets[-1]:
            center[axis] += (low + high) / 2
            scale[axis] = (high - low) / 3.5
    return center, scale


def build_search_ranges(
    start: Array,
    log_prior: BatchFunction,
    compute_correlations: BatchFunction,
    periodic_terms: list[tuple[int, Array, BatchFunction]],
) -> SearchRanges:
    """Compute the ranges from the prior, and from how the correlations depend on θ.

    `periodic_terms` holds the `axis`, `times` and `count_cycles` of each `FrequencyAxis`.
    """
    center, scale = estimate_prior_box(start, log_prior)
    frequency_axes = []
    for axis, times, count_cycles in periodic_terms:
        grid = center[axis] + _compute_offsets(scale[axis], subdivisions=3)
        thetas = replace_coordinate(start, axis, grid)
        cycles = count_cycles(thetas)
        log_mass = np.where(np.isfinite(cycles), log_prior(thetas), -np.inf)
        mass = np.exp(np.fmax(log_mass - np.nanmax(log_mass), -np.inf)) * np.gradient(grid)
        cycles = np.nan_to_num(cycles, posinf=0.0)
        frequency_axes.append(
            FrequencyAxis(axis, times, count_cycles, grid, cycles, mass / mass.sum())
        )

    grids = []
    shape_axes = []
    for axis in range(len(start)):
        offsets = _compute_offsets(scale[axis])
        is_included = np.abs(offsets) <= 1.001 * _BULK_RADIUS * scale[axis]
        if all(frequency.axis != axis for frequency in frequency_axes):
            thetas = replace_coordinate(start, axis, center[axis] + offsets)
            is_resolved = _find_resolved_points(thetas, compute_correlations)
            is_included |= is_resolved & np.isfinite(log_prior(thetas))
            shape_axes += [axis] * bool(is_resolved.any())
        grids.append(center[axis] + offsets[is_included])
    return SearchRanges(center, scale, grids, shape_axes, frequency_axes)


def _compute_offsets(scale: float, subdivisions: int = 1) -> Array:
    """Return a symmetric grid with steps of at most 1: a factor of e under a log transform.

    A prior whose `scale` exceeds 5 is assumed to be untransformed, and gets longer steps.
    """
    max_step = max(1.0, scale / 5)
    offsets = [0.0]
    while offsets[-1] < _BULK_RADIUS * scale * 0.999:
        offsets.append(offsets[-1] + min(0.7 * scale, max_step))
    for _ in range(_MAX_TAIL_STEPS):
        offsets.append(offsets[-1] + min(0.25 * offsets[-1], max_step))
    count = len(offsets)
    positive = np.interp(
        np.arange(1, (count - 1) * subdivisions + 1) / subdivisions, range(count), offsets
    )
    return np.concatenate([-positive[::-1], [0.0], positive])


def _find_resolved_points(thetas: Array, compute_correlations: BatchFunction) -> BoolArray:
    """Mark the points of a line between which the correlations change, by bisection."""
    is_resolved = np.zeros(len(thetas), dtype=bool)
    correlations: dict[int, Array] = {}
    middle = len(thetas) // 2
    intervals = [(0, middle), (middle, len(thetas) - 1)]
    while intervals:
        missing = sorted(
            {index for interval in intervals for index in interval} - set(correlations)
        )
        if missing:
            correlations.update(zip(missing, compute_correlations(thetas[missing]), strict=True))
        changing = [
            (low, high)
            for low, high in intervals
            if np.abs(correlations[low] - correlations[high]).max() > _MIN_CORRELATION_CHANGE
        ]
        intervals = []
        for low, high in changing:
            if high - low == 1:
                is_resolved[[low, high]] = True
            else:
                intervals += [(low, (low + high) // 2), ((low + high) // 2, high)]
    return is_resolved
