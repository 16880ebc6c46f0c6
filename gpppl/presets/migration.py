"""Convert a format-1 model definition to format 2.

Format 1 stored no priors, and rebuilt them from the data. The formulas and names here are those
of gpppl 0.1.0, so that a fit keeps the priors that it was sampled under. They must never change.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.parameters import ParameterRole
from gpppl.kernels.saved_form import decode_kernel
from gpppl.presets.distributions import Numeric, Prior, make_log_normal
from gpppl.presets.priors import (
    IGNORED_INPUT_SCALE,
    Binding,
    ModelPriors,
    PriorBuilder,
)
from gpppl.presets.saved_form import decode_inputs, encode_priors
from gpppl.utils.json_values import Json, encode_value
from gpppl.utils.types import Array

FORMAT_1_LIKELIHOODS = ("normal", "student_t", "poisson", "negative_binomial", "logit", "probit")

_TYPE_KEYS = {
    "Sum": "sum",
    "Product": "product",
    "Constant": "constant",
    "ExpQuad": "exp_quad",
    "Matern12": "matern12",
    "Matern32": "matern32",
    "Matern52": "matern52",
    "RatQuad": "rational_quadratic",
    "Periodic": "periodic",
    "Linear": "linear",
    "Polynomials": "polynomials",
    "Fourier": "fourier",
    "Bumps": "bumps",
    "Hilbert": "hilbert",
    "Harmonics": "harmonics",
    "RandomFourier": "random_fourier",
    "Inducing": "inducing",
}
_FIELD_KEYS = {
    "parts": "operands",
    "active_dims": "columns",
    "ls": "lengthscale",
    "harmonics": "harmonic_count",
    "exact": "kernel",
    "ls_range": "lengthscale_range",
    "m": "function_counts",
    "centre": "center",
    "low": "lower",
    "high": "upper",
}
_FIELD_KEYS_BY_TYPE = {
    "Constant": {"c": "variance"},
    "Linear": {"c": "center", "ls": "scale"},
    "Polynomials": {"c": "center", "ls": "scale"},
    "Hilbert": {"c": "boundary_factor"},
}


def migrate_settings(saved: Json, X: Array, y: Array, sigma: Array | None) -> Json:
    """Convert the `settings` attribute from format 1 to 2, given the definition's arrays."""
    old = _convert_value(saved)
    metadata = {
        "names": old["names"] and [encode_value(_convert_label(name)) for name in old["names"]],
        "has_default_names": False,
        "is_date": old["is_date"],
        "time_zones": [],
        "origins": [],
    }
    inputs = decode_inputs(X, metadata)
    kernel = decode_kernel(old["kernel"])
    priors = rebuild_priors(inputs, y, kernel, old["likelihood"], sigma, old["mean"] is not None)
    return {
        "inputs": metadata,
        "kernel": old["kernel"],
        "priors": encode_priors(priors),
        "likelihood": old["likelihood"],
        "target": old["target"],
        "mean": old["mean"],
        "labels": old["labels"],
        "basis_tolerance": old["basis_tolerance"],
        "duplicate_count": 0,
    }


def _convert_value(value: Json) -> Json:
    if isinstance(value, list):
        return [_convert_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return value["array"]
    if "kernel" in value:
        keys = _FIELD_KEYS | _FIELD_KEYS_BY_TYPE.get(value["kernel"], {})
        fields = {keys.get(name, name): x for name, x in _convert_value(value["fields"]).items()}
        return {"type": _TYPE_KEYS[value["kernel"]], **fields}
    return {key: _convert_value(item) for key, item in value["items"].items()}


def _convert_label(name: Json) -> Hashable:
    return tuple(map(_convert_label, name)) if isinstance(name, list) else name


def rebuild_priors(
    inputs: Inputs,
    y: Array,
    kernel: Kernel,
    likelihood: str,
    sigma: Array | None,
    has_fixed_mean: bool,
) -> ModelPriors:
    """Return the default priors that gpppl 0.1.0 derived from these data."""
    if likelihood in ("logit", "probit"):
        unit = 1.0 if likelihood == "logit" else 1 / 1.7
        center = unit * np.log((y.sum() + 1) / ((1 - y).sum() + 1))
        intercept_sd = 2 * unit
        amplitude = np.exp(0.5) * unit
    elif likelihood in ("poisson", "negative_binomial"):
        center = np.log((y.sum() + 0.5) / len(y))
        intercept_sd = 2.0
        amplitude = 0.7
    else:
        amplitude = np.sqrt(y.var() + (0 if sigma is None else np.mean(sigma**2)))
        center = y.mean()
        intercept_sd = 2 * amplitude

    builder = _Format1PriorBuilder(inputs, amplitude=amplitude)
    if not has_fixed_mean:
        builder.variables["intercept"] = Prior("normal", {"mu": center, "sigma": intercept_sd})
    if sigma is None and likelihood in ("normal", "student_t"):
        builder.variables["sigma"] = make_log_normal(0.3 * amplitude, 1.5)
    if likelihood == "student_t":
        builder.variables["nu"] = Prior("gamma", {"alpha": 2.0, "beta": 0.1})
    if likelihood == "negative_binomial":
        builder.variables["dispersion"] = make_log_normal(5.0, 1.5)
    return builder.build_priors(kernel)


@dataclass(eq=False)
class _Format1PriorBuilder(PriorBuilder):
    amplitude: float = 1.0

    def choose_amplitude(self, typical_term: Kernel) -> Prior:
        points = self.inputs.values
        if len(points) < 5000:
            points = np.unique(points, axis=0)
        else:
            points = points[np.lexsort(points.T)[:: len(points) // 1000]]
        variance = typical_term.diag(self.inputs.replace_values(points)).mean() or 1.0
        return make_log_normal(self.amplitude / np.sqrt(variance), 1.0)

    def choose_parameter(self, leaf: Kernel, parameter: str, name: str) -> tuple[Binding, Numeric]:
        role = leaf.parameter_roles.get(parameter)
        if role is ParameterRole.SHAPE:
            return self.add_scalar(name, 2.0, 1.0)
        if role is ParameterRole.RELATIVE_LENGTHSCALE:
            return self.add_scalar(name, 0.7, 0.7)
        points = leaf.select_inputs(self.inputs.values)
        is_varying = np.ptp(points, axis=0) > 0
        sds = np.where(is_varying, (points - points[0]).std(axis=0), IGNORED_INPUT_SCALE)
        if role in (ParameterRole.CENTER, ParameterRole.INPUT_SCALE):
            value = points.mean(axis=0) if role is ParameterRole.CENTER else sds
            return value, value

        input_count = int(is_varying.sum())
        extent = np.sqrt(12)
        point_count = leaf.center_count or len(points)
        low, high = extent / point_count ** (1 / input_count), 2 * extent * np.sqrt(input_count)
        if role is ParameterRole.PERIOD:
            low, high = 2 * low, max(extent / 2, 4 * low)
        if role is ParameterRole.FEATURE_WIDTH:
            high = 4 * low
        median = np.sqrt(low * high)
        log_sd = max(np.log(high / low) / 4, 1.0)
        if len(sds) == 1:
            return self.add_scalar(name, median * sds[0], log_sd)
        if input_count > 16 or role is ParameterRole.PERIOD:
            return self.add_scalar(name, median, log_sd, sds)
        return self.add_per_input(name, leaf, is_varying, median * sds[is_varying], log_sd)
