"""The prior of one variable as plain data. This module imports neither PyMC nor pandas."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpppl.utils.types import Array

type Numeric = float | Array


@dataclass(frozen=True, eq=False)
class Prior:
    """A distribution's key in the file format, its parameters, and the variable's dimensions."""

    distribution: str
    parameters: Mapping[str, Numeric]
    dims: tuple[str, ...] = ()
    scale_variable: str | None = None
    """For a log-normal prior: the variable that multiplies its median."""


def make_log_normal(median: Numeric, log_sd: Numeric, dims: tuple[str, ...] = ()) -> Prior:
    """Return the log-normal prior with this median, whose logarithm has sd `log_sd`."""
    return Prior("log_normal", {"mu": np.log(median), "sigma": log_sd}, dims)


@dataclass(frozen=True)
class PriorFamily:
    """A PyMC distribution that a saved fit can describe."""

    class_name: str
    parameter_names: tuple[str | None, ...]
    """The class's argument for each parameter of its Op, or None for a parameter that is fixed."""
    support: tuple[float, float] = (-np.inf, np.inf)


_POSITIVE = 0.0, np.inf
PRIOR_FAMILIES = {
    "normal": PriorFamily("Normal", ("mu", "sigma")),
    "student_t": PriorFamily("StudentT", ("nu", "mu", "sigma")),
    "cauchy": PriorFamily("Cauchy", ("alpha", "beta")),
    "laplace": PriorFamily("Laplace", ("mu", "b")),
    "logistic": PriorFamily("Logistic", ("mu", "s")),
    "truncated_normal": PriorFamily("TruncatedNormal", ("mu", "sigma", "lower", "upper")),
    "uniform": PriorFamily("Uniform", ("lower", "upper")),
    "log_normal": PriorFamily("LogNormal", ("mu", "sigma"), _POSITIVE),
    "half_normal": PriorFamily("HalfNormal", (None, "sigma"), _POSITIVE),
    "half_student_t": PriorFamily("HalfStudentT", ("nu", "sigma"), _POSITIVE),
    "half_cauchy": PriorFamily("HalfCauchy", ("beta",), _POSITIVE),
    "exponential": PriorFamily("Exponential", ("scale",), _POSITIVE),
    "gamma": PriorFamily("Gamma", ("alpha", "beta"), _POSITIVE),
    "inverse_gamma": PriorFamily("InverseGamma", ("alpha", "beta"), _POSITIVE),
    "weibull": PriorFamily("Weibull", ("alpha", "beta"), _POSITIVE),
    "pareto": PriorFamily("Pareto", ("alpha", "m"), _POSITIVE),
    "beta": PriorFamily("Beta", ("alpha", "beta"), (0.0, 1.0)),
}
"""The keys are part of the file format."""
