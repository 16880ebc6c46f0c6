"""Default priors, scaled to the data so that its units and origin change no answer.

A saved fit stores its priors, so a change to these formulas alters no earlier fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.inputs.levels import format_label
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.categorical import Coregion
from gpppl.kernels.parameters import ParameterRole
from gpppl.kernels.sphere import measure_spread
from gpppl.presets.distributions import Numeric, Prior, make_log_normal
from gpppl.presets.labels import Label
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.presets.priors import (
    Binding,
    ModelPriors,
    PriorBuilder,
    Reference,
    expand_to_inputs,
)
from gpppl.presets.row_values import RowValues
from gpppl.presets.scales import InputScales, compute_sd, find_inliers, measure_input
from gpppl.presets.target_scales import TargetData
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, BoolArray

MAX_INDEPENDENT_LENGTHSCALES = 16
"""With more inputs than this, the lengthscales' priors share a random scale."""
_HIERARCHICAL_LOG_SD = 1.5
_MAX_VARIANCE_POINTS = 5000
_MIN_SPHERE_EXTENT = 1e-9
"""In kilometres. A smaller extent is the rounding error of the conversion from degrees."""
_MAX_FEATURE = 1e5
"""The square of a larger feature would leave too few digits for the prior's unit precision."""
_LEVEL_SCALES = InputScales(
    center=0.5,
    sd=0.5,
    max_deviation=0.5,
    extent=8.0,
    occupied_length=0.25,
    distinct_count=2,
    sampling_interval=1.0,
)
"""Every categorical column is scaled like a balanced column of zeros and ones, whatever its codes.

Its lengthscales run from `occupied_length`, where levels are independent, to twice `extent`.
"""
_LOADING_SD = 3.0
"""Two levels with loadings of this size have a correlation of 0.9."""
_LEVEL_SCALE_LOG_SD = 0.5


def choose_priors(
    inputs: Inputs,
    y: Array,
    kernel: Kernel,
    likelihood: str,
    sigma: Array | None = None,
    has_fixed_mean: bool = False,
    rows: RowValues | None = None,
    labels: Sequence[Label] = (),
) -> ModelPriors:
    """Return the priors of a ready-made model's hyperparameters. `sigma` is known noise."""
    rows = rows or RowValues()
    preset = LIKELIHOODS[likelihood]
    target = preset.measure_target(TargetData(y, sigma, rows, len(labels)))
    builder = _DefaultPriorBuilder(
        inputs, amplitude=target.amplitude, amplitude_log_sd=target.amplitude_log_sd
    )
    variables = builder.variables
    if not has_fixed_mean:
        parameters = {"mu": target.intercept_mean, "sigma": target.intercept_sd}
        variables["intercept"] = Prior("normal", parameters)
    if sigma is None and preset.has_noise_scale:
        median = 0.3 * target.amplitude * np.sqrt(rows.typical_weight)
        variables["sigma"] = make_log_normal(median, 1.5)
    for name, prior in preset.parameter_priors.items():
        variables[name] = prior or target.parameter_priors[name]
    if likelihood == "ordinal":
        builder.coords["inner_label"] = tuple(map(str, labels[1:-1]))
        builder.coords["edge"] = tuple(f"{low}|{high}" for low, high in pairwise(labels))
    return builder.build_priors(kernel)


def choose_kernel_priors(
    inputs: Inputs,
    kernel: Kernel,
    prefix: str = "",
    amplitude: float = 1.0,
    amplitude_log_sd: float = 1.0,
) -> ModelPriors:
    """Return the priors of the kernel's omitted parameters, with names that start with `prefix`."""
    builder = _DefaultPriorBuilder(
        inputs, prefix=prefix, amplitude=amplitude, amplitude_log_sd=amplitude_log_sd
    )
    return builder.build_priors(kernel)


@dataclass(eq=False)
class _DefaultPriorBuilder(PriorBuilder):
    amplitude: float = 1.0
    amplitude_log_sd: float = 1.0

    @cached_property
    def input_scales(self) -> list[InputScales | None]:
        """None for a constant input."""
        scales: list[InputScales | None] = []
        for column, values in enumerate(self.inputs.values.T):
            if compute_sd(values) == 0:
                scales.append(None)
            else:
                is_categorical = self.inputs.get_levels(column) is not None
                scales.append(_LEVEL_SCALES if is_categorical else measure_input(values))
        return scales

    @cached_property
    def distinct_points(self) -> Array:
        return UniqueInputs(self.inputs.values).points

    @cached_property
    def typical_inputs(self) -> Inputs:
        """Distinct points without gross outliers, at which a summand's variance is averaged."""
        points = self.distinct_points
        points = points[:: 1 + len(points) // _MAX_VARIANCE_POINTS]
        is_inlier = np.ones(len(points), dtype=bool)
        for column, values in enumerate(points.T):
            if self.inputs.get_levels(column) is None:
                is_inlier &= find_inliers(values)
        return self.inputs.replace_values(points[is_inlier] if is_inlier.any() else points)

    def choose_amplitude(self, typical_term: Kernel) -> Prior:
        variance = typical_term.diag(self.typical_inputs).mean() or 1.0
        return make_log_normal(self.amplitude / np.sqrt(variance), self.amplitude_log_sd)

    def choose_parameter(self, leaf: Kernel, parameter: str, name: str) -> tuple[Binding, Numeric]:
        role = leaf.parameter_roles.get(parameter)
        if role is ParameterRole.SHAPE:
            return self.add_scalar(name, 2.0, 1.0)
        if role is ParameterRole.RELATIVE_LENGTHSCALE:
            return self.add_scalar(name, 0.7, 0.7)
        if role is None:
            raise ValueError(f"There is no default prior for {type(leaf).__name__}'s {parameter}.")
        if isinstance(leaf, Coregion):
            return self._add_coregion_parameter(leaf, role, name)

        if leaf.lonlat:
            return self._add_sphere_lengthscale(leaf, name)

        first_point = leaf.select_inputs(self.inputs.values[:1])[0]
        all_scales = [
            self.input_scales[c] for c in leaf.get_active_columns(self.inputs.values.shape[1])
        ]
        is_varying = np.array([x is not None for x in all_scales])
        scales = [x for x in all_scales if x is not None]
        if not scales:
            raise ValueError(
                f"The inputs of {type(leaf).__name__} have the same value in every row."
            )
        sds = np.array([x.sd for x in scales])
        if role in (ParameterRole.CENTER, ParameterRole.INPUT_SCALE):
            centers = first_point.copy()
            centers[is_varying] = [x.center for x in scales]
            divisors = np.maximum(sds, _compute_min_divisors(leaf, scales))
            value = (
                centers if role is ParameterRole.CENTER else expand_to_inputs(divisors, is_varying)
            )
            return value, value

        points_per_axis = self._count_points_per_axis(leaf, scales)
        if role is ParameterRole.PERIOD:
            median, log_sd = _choose_period(scales, points_per_axis)
        else:
            lows, highs = _compute_lengthscale_range(role, scales, points_per_axis)
            medians, log_sds = _compute_log_normal_parameters(lows, highs)
            if len(scales) > MAX_INDEPENDENT_LENGTHSCALES:
                return self._add_hierarchy(name, leaf, is_varying, medians)
            if len(is_varying) > 1:
                return self.add_per_input(name, leaf, is_varying, medians, log_sds)
            median, log_sd = _compute_log_normal_parameters(lows[0] / sds[0], highs[0] / sds[0])
        if len(is_varying) == 1:
            return self.add_scalar(name, median * sds[0], log_sd)
        return self.add_scalar(name, median, log_sd, expand_to_inputs(sds, is_varying))

    def _add_sphere_lengthscale(self, leaf: Kernel, name: str) -> tuple[Binding, Numeric]:
        """In kilometres: from the spacing of the locations to beyond their diameter."""
        locations = UniqueInputs(leaf.select_inputs(self.distinct_points)).points
        if (extent := np.sqrt(12) * measure_spread(locations)) < _MIN_SPHERE_EXTENT:
            raise ValueError(f"The inputs of {type(leaf).__name__} are one location in every row.")
        low = extent / np.sqrt(len(locations))
        return self.add_scalar(name, *_compute_log_normal_parameters(low, 2 * np.sqrt(2) * extent))

    def _add_hierarchy(
        self, name: str, leaf: Kernel, is_varying: BoolArray, medians: Array
    ) -> tuple[Binding, Numeric]:
        """A large shared scale switches most inputs off, and the wide prior exempts the others."""
        scale_name = f"{name}_scale"
        self.add_scalar(scale_name, 1.0, _HIERARCHICAL_LOG_SD)
        choice = self.add_per_input(name, leaf, is_varying, medians, _HIERARCHICAL_LOG_SD)
        self.variables[name] = replace(self.variables[name], scale_variable=scale_name)
        return choice

    def _add_coregion_parameter(
        self, leaf: Coregion, role: ParameterRole, name: str
    ) -> tuple[Binding, Numeric]:
        """Give VVᵀ the distribution that independent normal entries would give it.

        That distribution does not depend on the order of the levels (Leung and Drton 2016).
        """
        if (rank := leaf.pivot_count) < 1:
            raise ValueError("The column of Coregion has the same level in every row.")
        labels = tuple(map(format_label, leaf.labels))
        variance = _LOADING_SD**2 / rank
        dims = (f"{name}_level",)
        if role is ParameterRole.SQUARED_PIVOTS:
            degrees_of_freedom = rank - np.arange(rank)
            parameters: dict[str, Numeric] = {
                "alpha": degrees_of_freedom / 2,
                "beta": 0.5 / variance,
            }
            prior = Prior("gamma", parameters, dims)
            labels = labels[:rank]
        elif role is ParameterRole.LOADINGS:
            entries = np.argwhere(leaf.index_triangle() >= rank)
            labels = tuple(labels[row] + f" {column + 1}" * (rank > 1) for row, column in entries)
            prior = Prior("normal", {"mu": 0.0, "sigma": np.sqrt(variance)}, dims)
        else:
            prior = make_log_normal(1.0, _LEVEL_SCALE_LOG_SD, dims)
        self.variables[name] = prior
        self.coords[dims[0]] = labels
        return Reference(name), np.ones(len(labels))

    def _count_points_per_axis(self, leaf: Kernel, scales: list[InputScales]) -> float:
        """The side of a grid with as many points as the leaf's numeric inputs have."""
        if leaf.center_count is not None:
            return leaf.center_count ** (1 / len(scales))
        numeric_scales = [x for x in scales if x is not _LEVEL_SCALES]
        if len(numeric_scales) <= 1:
            return (numeric_scales or scales)[0].distinct_count
        columns = leaf.get_active_columns(self.inputs.values.shape[1])
        numeric_columns = [x for x in columns if self.inputs.get_levels(x) is None]
        point_count = len(UniqueInputs(self.distinct_points[:, numeric_columns]).points)
        return point_count ** (1 / len(numeric_scales))


def _compute_min_divisors(leaf: Kernel, scales: list[InputScales]) -> Array:
    """The smallest scales at which the features of the farthest row can be factorised."""
    # The Cholesky factorisation's first pivot absorbs the highest power without cancellation.
    power = max(leaf.polynomial_degree - 1, 1)
    return np.array([x.max_deviation for x in scales]) / _MAX_FEATURE ** (1 / power)


def _compute_lengthscale_range(
    role: ParameterRole, scales: list[InputScales], points_per_axis: float
) -> tuple[Array, Array]:
    """Per input: from the spacing of neighbouring points to beyond the diameter of the data."""
    divisors = [1.0 if x is _LEVEL_SCALES else points_per_axis for x in scales]
    lows = np.array([x.occupied_length for x in scales]) / divisors
    extents = np.array([x.extent for x in scales])
    if role is ParameterRole.FEATURE_WIDTH:
        return lows, 4 * extents / points_per_axis
    return lows, 2 * extents * np.sqrt(len(scales))


def _compute_log_normal_parameters[T: (float, Array)](low: T, high: T) -> tuple[T, T]:
    """The median and log sd of a log-normal that has this range within ±2 sd."""
    return np.sqrt(low) * np.sqrt(high), np.maximum(np.log(high / low) / 4, 1.0)


def _choose_period(scales: list[InputScales], points_per_axis: float) -> tuple[float, float]:
    """The median, in units of each input's sd, and the log sd.

    The shortest resolvable period is at −3 sd, since the aliases below it fit the data equally
    well, and only the prior can reject them. The extent is at +2 sd.
    """
    shortest = np.max(
        [
            2 * x.sampling_interval * max(x.distinct_count / points_per_axis, 1) / x.sd
            for x in scales
        ]
    )
    longest = np.median([x.extent / x.sd for x in scales])
    log_sd = np.maximum(np.log(longest / shortest) / 5, 0.4)
    return shortest * np.exp(3 * log_sd), log_sd
