"""Find the modes of the hyperparameters' posterior, over the range that the inputs resolve."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from gpppl.samplers import tuning
from gpppl.samplers.optimization import add_mode, find_optimum, insert_mode
from gpppl.samplers.periodogram import find_candidate_frequencies, find_peaks
from gpppl.samplers.ranges import FrequencyAxis, replace_coordinate
from gpppl.samplers.space import Mode
from gpppl.samplers.target import Target, TargetFitter, get_fitter
from gpppl.utils.types import Array, Rng

_FREQUENCY_RATIOS = np.array([1 / 2, 2, 1 / 3, 3, 1 / 4, 4, 1 / 5, 5, 1 / 6, 6, 2 / 3, 3 / 2])


def find_modes(
    target: Target | TargetFitter,
    rng: Rng,
    effort: int = 1,
    hints: Array | None = None,
    max_start_count: int | None = None,
    max_log_mass_gap: float = tuning.NEGLIGIBLE_LOG_MASS,
) -> list[Mode]:
    """Return the modes of θ with non-negligible mass, heaviest first.

    `effort` multiplies the number of points, and `hints` are extra initial points. With
    `max_start_count` the search is local. A `Target` is not modified.
    """
    fitter = get_fitter(target)
    search = ModeSearch(fitter, rng, effort)
    starts = [] if hints is None else list(hints)
    if max_start_count is not None or not search.search_with_proxy(starts):
        search.search_ranges(starts, max_start_count)
    if not search.modes:
        fitter.require_solvable(fitter.space.start[None])
        raise ValueError(
            "The log posterior is non-finite at every initial point. Check the priors, "
            "and that each observed value is in the likelihood's support."
        )
    return search.get_modes(max_log_mass_gap)


class ModeSearch:
    """Screens many points by their density, and optimizes from the best."""

    def __init__(self, fitter: TargetFitter, rng: Rng, effort: int) -> None:
        self.fitter = fitter
        self.rng = rng
        self.effort = effort
        self.ranges = fitter.space.ranges
        self.modes: list[Mode] = []

    def get_modes(self, max_log_mass_gap: float) -> list[Mode]:
        """Return the modes within `max_log_mass_gap` of the heaviest, heaviest first."""
        modes = sorted(self.modes, key=lambda mode: -mode.log_mass)
        return [mode for mode in modes if mode.log_mass > modes[0].log_mass - max_log_mass_gap]

    def search_ranges(self, hints: Iterable[Array], max_start_count: int | None = None) -> None:
        """Search the whole range, or with `max_start_count` the prior's bulk and `hints`."""
        is_global = max_start_count is None
        self.optimize_starts(self.select_prior_starts()[:max_start_count])
        self.optimize_starts(hints)
        if is_global:
            self.optimize_starts(self.select_range_starts())
            for frequency in self.ranges.frequency_axes:
                self.scan_frequencies(frequency, self.fitter.space.start)
        self.scan_modes(tuning.SCANNED_MODE_COUNT * self.effort if is_global else 1)

    def search_with_proxy(self, hints: Iterable[Array]) -> bool:
        """Search the fitter's proxy, and optimize from its modes. Return False if it has none.

        The proxy is accurate near the θ at which it is built, so each better mode gets a new one.
        """
        fitter = self.fitter
        start = fitter.space.start
        is_costly = fitter.target.is_expensive or fitter.target.has_many_sites
        if not is_costly or self.ranges.frequency_axes:
            return False
        if (proxy := fitter.build_proxy(start)) is None:
            return False
        self.optimize_starts([find_optimum(proxy, start)])
        self.optimize_starts(hints)
        for _ in range(tuning.MAX_PROXY_SEARCHES if self.modes else 0):
            best = self.get_modes(np.inf)[0]
            if (proxy := fitter.build_proxy(best.theta)) is None:
                return False
            search = ModeSearch(proxy, self.rng, self.effort)
            shift = proxy.compute_log_density(best.theta[None])[0] - best.log_density
            known = replace(best, log_density=best.log_density + shift)
            search.modes = [known]
            search.search_ranges(())
            thetas = [mode.theta for mode in search.get_modes(np.inf) if mode is not known]
            self.optimize_starts(thetas[: tuning.START_COUNT * self.effort])
            if self.get_modes(np.inf)[0].log_mass < best.log_mass + tuning.MIN_PROXY_GAIN:
                return True
        return False

    def optimize_starts(self, starts: Iterable[Array]) -> None:
        """Optimize from each of `starts`, and add the new modes."""
        pending = list(starts)
        while pending:
            # An optimization stops early at a known mode, so the first runs alone.
            is_batched = self.fitter.target.is_expensive and self.modes
            count = tuning.PARALLEL_START_COUNT if is_batched else 1
            known_modes = self.modes
            results = self.fitter.map_tasks(
                partial(add_mode, known_modes=known_modes), pending[:count]
            )
            del pending[:count]
            for mode in [modes[0] for modes in results if modes is not known_modes]:
                new_modes = [old for old in self.modes if not any(old is x for x in known_modes)]
                if not any(old.contains_point(mode.theta, mode.log_density) for old in new_modes):
                    self.modes = insert_mode(mode, self.modes)

    def select_prior_starts(self) -> list[Array]:
        """Return a Latin hypercube's best points: overall, and at each end of each coordinate."""
        size = self.fitter.space.size
        cube = 2 * self._draw_hypercube((16 + 4 * size) * self.effort) - 1
        points = self.ranges.center + 2.5 * self.ranges.scale * cube
        points = np.vstack([self.fitter.space.start, points])
        order = np.argsort(-self.fitter.compute_log_density(points), kind="stable")
        extreme_indices = [
            next((index for index in order if index and side * cube[index - 1, axis] > 0.4), 0)
            for axis in self.rng.permutation(size)
            for side in (-1, 1)
        ]
        selected = list(dict.fromkeys([order[0], 0, *extreme_indices, *order[1 : 3 * self.effort]]))
        return list(points[selected[: tuning.START_COUNT * self.effort]])

    def select_range_starts(self) -> list[Array]:
        """Return points across the resolved range, where several lengthscales differ at once."""
        shape_axes = self.ranges.shape_axes
        if not shape_axes:
            return []
        start = self.fitter.space.start
        # A mode with the noise near zero is visible only from a low noise.
        templates = [start]
        other_axes = [axis for axis in range(len(start)) if axis not in shape_axes]
        for axis in other_axes[: 3 * self.effort]:
            low = self.ranges.center[axis] - 2.5 * self.ranges.scale[axis]
            templates.append(replace_coordinate(start, axis, np.array([low]))[0])
        step_count = max(len(self.ranges.grids[axis]) for axis in shape_axes)
        diagonal = np.tile(np.linspace(0, 1, step_count)[:, None], len(start))
        starts = []
        for template in templates:
            line = self._map_to_ranges(template, diagonal)
            peaks = find_peaks(self.fitter.compute_log_density(line), 2 if template is start else 1)
            starts += [line[peak] for peak in peaks if not self._is_near_mode(line[peak])]
        if len(shape_axes) > 1:
            cube = self._draw_hypercube(24 * min(len(shape_axes), 4) * self.effort)
            points = self._map_to_ranges(start, cube)
            best = points[np.argsort(-self.fitter.compute_log_density(points))[: 2 * self.effort]]
            starts += [theta for theta in best if not self._is_near_mode(theta)]
        return starts

    def scan_modes(self, max_count: int) -> None:
        """Scan each axis through the heaviest modes, until no new one appears."""
        scanned: list[Mode] = []
        for _ in range(max_count):
            pending = [
                mode
                for mode in self.get_modes(tuning.MAX_SCANNED_LOG_MASS_GAP)
                if not any(old.contains_point(mode.theta, old.log_density) for old in scanned)
            ]
            if not pending:
                return
            mode = pending[0]
            scanned.append(mode)
            self.optimize_starts(self._find_axis_peaks(mode))
            for frequency in self.ranges.frequency_axes if max_count > 1 else ():
                self._scan_multiples(frequency, mode)
                if mode is self.get_modes(tuning.MAX_SCANNED_LOG_MASS_GAP)[0]:
                    self._add_alias_modes(
                        frequency, mode, *self.scan_frequencies(frequency, mode.theta)
                    )

    def scan_frequencies(self, frequency: FrequencyAxis, template: Array) -> tuple[Array, Array]:
        """Optimize from the periodogram's best peaks. Return all the peaks and their densities."""
        candidates = [
            find_candidate_frequencies(frequency, residuals, tuning.FREQUENCY_COUNT * self.effort)
            for residuals in self.fitter.compute_residuals(template)
        ]
        cycles = np.unique(np.concatenate([np.empty(0), *candidates]))
        cycles = cycles[np.diff(cycles, prepend=-1.0) > 0.2]
        thetas = frequency.solve_frequencies(template, cycles)[0]
        thetas = thetas[[not self._has_frequency(frequency, theta) for theta in thetas]]
        if not len(thetas):
            return thetas, np.empty(0)
        is_at_mode = template is not self.fitter.space.start
        if is_at_mode:
            thetas = self._refine_frequencies(frequency, thetas)
        values = self.fitter.compute_log_density(thetas)
        order = np.argsort(-values - np.log(frequency.compute_cycle_widths(thetas)))
        count = tuning.PEAK_COUNT
        if is_at_mode:
            # A side lobe has more noise at its own mode, so this template underestimates it.
            floor = self.get_modes(np.inf)[0].log_density - tuning.MAX_SIDE_LOBE_GAP
            count = int(np.clip((values > floor).sum(), count, tuning.MAX_SIDE_LOBE_COUNT))
        # The template underestimates a peak in the prior's tail, so rank by likelihood as well.
        likeliest = np.argsort(self.fitter.space.log_prior(thetas) - values)[: self.effort]
        self.optimize_starts(
            thetas[list(dict.fromkeys([*order[: count * self.effort], *likeliest]))]
        )
        return thetas[order], values[order]

    def _refine_frequencies(self, frequency: FrequencyAxis, thetas: Array) -> Array:
        """Move each θ to the exact density's peak, which can be narrower than the FFT's error."""
        steps = np.zeros(thetas.shape)
        steps[:, frequency.axis] = tuning.FREQUENCY_STEP * frequency.compute_cycle_widths(thetas)
        offsets = np.arange(-2, 3)
        values = np.array([self.fitter.compute_log_density(thetas + k * steps) for k in offsets])
        best = np.clip(values.argmax(axis=0), 1, len(offsets) - 2)
        left, middle, right = (values[best + k, np.arange(len(thetas))] for k in (-1, 0, 1))
        vertices = 0.5 * (right - left) / np.maximum(2 * middle - left - right, 1e-9)
        return thetas + (offsets[best] + np.clip(np.nan_to_num(vertices), -1, 1))[:, None] * steps

    def _scan_multiples(self, frequency: FrequencyAxis, mode: Mode) -> None:
        """Try multiples and fractions of the period, which can fit with another lengthscale."""
        cycles = frequency.count_cycles(mode.theta[None])[0] * _FREQUENCY_RATIOS
        thetas, indices = frequency.solve_frequencies(mode.theta, cycles + 1e-300)
        is_new = [not self._has_frequency(frequency, theta) for theta in thetas]
        thetas, indices = thetas[is_new], indices[is_new]
        if len(thetas):
            best = np.argsort(-self.fitter.compute_log_density(thetas))[: 2 * self.effort]
            self.optimize_starts(thetas[np.union1d(np.flatnonzero(indices < 2), best)])

    def _add_alias_modes(
        self, frequency: FrequencyAxis, mode: Mode, thetas: Array, values: Array
    ) -> None:
        """Add the many similar modes of aliases and weak signals, with the curvature of `mode`."""
        if not len(thetas):
            return
        widths = frequency.compute_cycle_widths(np.vstack([mode.theta, thetas]))
        cycle_sd = min(np.linalg.norm(mode.root[frequency.axis]) / widths[0], 0.3)
        for theta, value, width in list(zip(thetas, values, widths[1:], strict=True))[
            : tuning.MAX_COPIED_MODES
        ]:
            root = mode.root.copy()
            root[frequency.axis] *= cycle_sd * width / np.linalg.norm(root[frequency.axis])
            if np.isfinite(value) and not self._has_frequency(frequency, theta):
                self.modes.append(Mode(theta, float(value), root))

    def _find_axis_peaks(self, mode: Mode) -> list[Array]:
        """Return the peaks of line scans through `mode`, along each axis but the frequencies.

        Modes often differ in one lengthscale, and random starts rarely match in all the other
        coordinates. Peaks of the likelihood are included, since the prior's gradient can mask them.
        """
        frequency_axes = {frequency.axis for frequency in self.ranges.frequency_axes}
        peaks: list[tuple[float, Array]] = []
        for axis, grid in enumerate(self.ranges.grids):
            if axis in frequency_axes:
                continue
            mode_index = int(np.searchsorted(grid, mode.theta[axis]))
            line = replace_coordinate(
                mode.theta, axis, np.insert(grid, mode_index, mode.theta[axis])
            )
            values = np.insert(
                self.fitter.compute_log_density(np.delete(line, mode_index, 0)),
                mode_index,
                mode.log_density,
            )
            indices = set(find_peaks(values, len(values)))
            if axis in self.ranges.shape_axes:
                log_likelihood = np.fmax(values - self.fitter.space.log_prior(line), -np.inf)
                indices |= {
                    index
                    for index in find_peaks(log_likelihood, len(values))
                    if abs(index - mode_index) > 2
                    and _compute_prominence(log_likelihood, index, mode_index) > 0.5
                }
            peaks += [(values[index], line[index]) for index in sorted(indices - {mode_index})]
        peaks.sort(key=lambda peak: -peak[0])
        return [theta for _, theta in peaks[: tuning.PEAK_COUNT * self.effort]]

    def _has_frequency(self, frequency: FrequencyAxis, theta: Array) -> bool:
        """Return whether a known narrow mode lies on the same peak of this frequency."""
        width = frequency.compute_cycle_widths(theta[None])[0]
        return any(
            abs(mode.theta[frequency.axis] - theta[frequency.axis]) < 0.2 * width
            and np.linalg.norm(mode.root[frequency.axis]) < width
            and mode.log_mass
            > max(other.log_mass for other in self.modes) - tuning.NEGLIGIBLE_LOG_MASS
            for mode in self.modes
        )

    def _is_near_mode(self, theta: Array) -> bool:
        """Return whether a known mode has these lengthscales, to within the scan's step."""
        axes = self.ranges.shape_axes
        tolerance = np.minimum(0.5 * self.ranges.scale[axes], 0.5)
        return any((np.abs(mode.theta - theta)[axes] < tolerance).all() for mode in self.modes)

    def _map_to_ranges(self, template: Array, fractions: Array) -> Array:
        """Return copies of `template` whose shape axes lie at `fractions` of their grids."""
        thetas = np.tile(template, (len(fractions), 1))
        for axis in self.ranges.shape_axes:
            grid = self.ranges.grids[axis]
            thetas[:, axis] = np.interp(fractions[:, axis], np.linspace(0, 1, len(grid)), grid)
        return thetas

    def _draw_hypercube(self, count: int) -> Array:
        size = self.fitter.space.size
        strata = self.rng.permuted(np.tile(np.arange(count), (size, 1)), axis=1).T
        return (strata + self.rng.random((count, size))) / count


def _compute_prominence(values: Array, peak: int, reference: int) -> float:
    """Return the height of `peak` above the minimum between it and `reference`."""
    low, high = sorted((peak, reference))
    return float(values[peak] - values[low : high + 1].min())
