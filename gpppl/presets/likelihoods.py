"""The table of ready-made likelihoods. To add one, add an entry to `LIKELIHOODS`.

A row of weight w is the mean of w observations. For counts, the model observes their total.

`gpppl --help` lists the names, so importing this module imports neither PyMC nor pandas.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, Literal

import numpy as np

from gpppl.presets import target_scales
from gpppl.presets.distributions import Numeric, Prior, make_log_normal
from gpppl.presets.target_scales import TargetData, TargetScales
from gpppl.utils.types import Array, BoolArray, IntArray

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

    from gpppl.presets.row_values import RowValues

type Task = Literal["regression", "classification"]
type Variables = Mapping[str, TensorVariable | Numeric]
"""By name: the likelihood's own variables, and whichever of exposure, trials and weights exist."""

_WHOLE_NUMBER_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Support:
    """The values that y may take. The two descriptions are for error messages."""

    singular: str
    plural: str
    contains: Callable[[Array], BoolArray]
    is_count: bool = False

    def find_invalid_rows(self, y: Array) -> IntArray:
        """Return the indices of the values of `y` that are outside the support."""
        return np.flatnonzero(~self.contains(y))


@dataclass(frozen=True, eq=False)
class PresetLikelihood:
    """A likelihood that `regression` or `classification` accepts by name."""

    name: str
    """The value of `likelihood=`. It is stored in saved fits, so it must never change."""
    task: Task
    formula: str
    """The distribution as a report prints it. `{exposure}` marks where an exposure enters."""
    distribution: str
    """The name of the PyMC distribution."""
    build_arguments: Callable[[ModuleType, TensorVariable, Variables], Variables]
    """Maps `pytensor.tensor`, f and the other variables to the distribution's arguments."""
    measure_target: Callable[[TargetData], TargetScales]
    support: Support
    parameter_priors: Mapping[str, Prior | None] = field(default_factory=dict)
    """The default priors of its own variables, except `sigma`. `measure_target` supplies a None."""
    row_arguments: tuple[str, ...] = ()
    """Which of exposure, trials, weights and censored it accepts."""
    has_noise_scale: bool = False
    """Whether the distribution takes `sigma`, which is known or has a default prior."""
    allows_zero_noise: bool = False
    drops_duplicates: bool = False
    """Whether copied rows would drive its estimated noise to zero."""

    def compute_observed(self, y: Array, rows: RowValues) -> Array:
        """Return the values that the model observes: `y`, or for weighted counts their totals."""
        if not self.support.is_count or "weights" not in rows.arrays:
            return y
        totals = y * rows.weights
        is_whole = np.isclose(totals, totals.round(), rtol=_WHOLE_NUMBER_TOLERANCE, atol=0.0)
        return np.where(is_whole, totals.round(), totals)

    def add_observed_variable(
        self, f: TensorVariable, parameters: Variables, y: Array, rows: RowValues
    ) -> None:
        """Add the per-row data and the observed variable "y" to the model in the context."""
        pm = import_module("pymc")
        data = {name: pm.Data(name, x) for name, x in rows.arrays.items() if name != "censored"}
        arguments = self.build_arguments(
            import_module("pytensor.tensor"), f, {**parameters, **data}
        )
        observed = self.compute_observed(y, rows)
        if rows.censored is None:
            getattr(pm, self.distribution)("y", **arguments, observed=observed)
            return
        from gpppl.presets.censoring import add_censored_variable

        add_censored_variable("y", self.distribution, arguments, observed, rows.censored)

    def format_formula(self, rows: RowValues) -> str:
        """Return `formula`, with the per-row values that the model has."""
        names = {name: rows.column_names.get(name, name) for name in ("exposure", "trials")}
        text = self.formula.format(
            exposure=f"{names['exposure']} × " if "exposure" in rows.arrays else "",
            trials=names["trials"] if "trials" in rows.arrays else 1,
        )
        if "weights" in rows.arrays:
            text += f", weighted by {rows.column_names.get('weights', 'row')}"
        if rows.censored is not None:
            text += f", censored in {np.count_nonzero(rows.censored):,} rows"
        return text


def _apply_weights(value: TensorVariable, variables: Variables) -> TensorVariable:
    return value * variables["weights"] if "weights" in variables else value


def _build_rate(pt: ModuleType, f: TensorVariable, variables: Variables) -> TensorVariable:
    return pt.exp(f + pt.log(variables["exposure"]) if "exposure" in variables else f)


def _build_location_scale(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    arguments = {"mu": f} | {name: x for name, x in variables.items() if name != "weights"}
    if "weights" in variables:
        arguments["sigma"] = variables["sigma"] / pt.sqrt(variables["weights"])
    return arguments


def _build_counts(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    arguments = {"mu": _apply_weights(_build_rate(pt, f, variables), variables)}
    if "dispersion" in variables:
        arguments["alpha"] = _apply_weights(variables["dispersion"], variables)
    if "zero_probability" in variables:
        arguments["psi"] = 1 - variables["zero_probability"]
    return arguments


def _build_binomial(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    trials = _apply_weights(pt.as_tensor(variables.get("trials", 1.0)), variables)
    return {"n": pt.round(trials).astype("int64"), "logit_p": f}


def _build_gamma(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    shape = _apply_weights(variables["shape"], variables)
    return {"alpha": shape, "beta": shape / _build_rate(pt, f, variables)}


def _build_weibull(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    return {"alpha": variables["shape"], "beta": _build_rate(pt, f, variables)}


def _build_beta(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    precision = _apply_weights(variables["precision"], variables)
    return {"alpha": precision * pt.sigmoid(f), "beta": precision * pt.sigmoid(-f)}


def _build_ordinal(pt: ModuleType, f: TensorVariable, variables: Variables) -> Variables:
    """Each probability is a product. As a difference of two sigmoids, it would round to zero."""
    widths = pt.as_tensor(variables["width"])
    edges = pt.concatenate([[0.0], pt.cumsum(widths)])
    cutpoints = import_module("pymc").Deterministic("cutpoint", edges - edges.mean(), dims="edge")
    above = pt.sigmoid(f[:, None] - cutpoints)
    below = pt.sigmoid(cutpoints - f[:, None])
    inner = above[:, :-1] * below[:, 1:] * -pt.expm1(-widths)
    return {"p": pt.concatenate([below[:, :1], inner, above[:, -1:]], axis=1)}


_REALS = Support("a finite number", "finite numbers", np.isfinite)
_POSITIVE = Support("positive", "positive numbers", lambda y: y > 0)
_FRACTIONS = Support(
    "strictly between 0 and 1", "numbers strictly between 0 and 1", lambda y: (y > 0) & (y < 1)
)
_COUNTS = Support("a count", "counts", lambda y: (y >= 0) & (y % 1 == 0), is_count=True)
_BINARY = Support("0 or 1", "zeros and ones", lambda y: (y == 0) | (y == 1))
_DISPERSION_PRIOR = {"dispersion": make_log_normal(5.0, 1.5)}
_ZERO_PRIOR = {"zero_probability": Prior("beta", {"alpha": 1.0, "beta": 1.0})}

_ENTRIES = (
    PresetLikelihood(
        name="normal",
        task="regression",
        formula="Normal(f, sigma)",
        distribution="Normal",
        build_arguments=_build_location_scale,
        measure_target=target_scales.measure_real_target,
        support=_REALS,
        row_arguments=("weights", "censored"),
        has_noise_scale=True,
        allows_zero_noise=True,
        drops_duplicates=True,
    ),
    PresetLikelihood(
        name="student_t",
        task="regression",
        formula="StudentT(nu, f, sigma)",
        distribution="StudentT",
        build_arguments=_build_location_scale,
        measure_target=partial(target_scales.measure_real_target, is_robust=True),
        support=_REALS,
        parameter_priors={"nu": Prior("gamma", {"alpha": 2.0, "beta": 0.1})},
        row_arguments=("weights", "censored"),
        has_noise_scale=True,
        drops_duplicates=True,
    ),
    PresetLikelihood(
        name="poisson",
        task="regression",
        formula="Poisson({exposure}exp(f))",
        distribution="Poisson",
        build_arguments=_build_counts,
        measure_target=target_scales.measure_count_target,
        support=_COUNTS,
        row_arguments=("exposure", "weights", "censored"),
    ),
    PresetLikelihood(
        name="negative_binomial",
        task="regression",
        formula="NegativeBinomial({exposure}exp(f), dispersion)",
        distribution="NegativeBinomial",
        build_arguments=_build_counts,
        measure_target=target_scales.measure_count_target,
        support=_COUNTS,
        parameter_priors=_DISPERSION_PRIOR,
        row_arguments=("exposure", "weights", "censored"),
    ),
    PresetLikelihood(
        name="zero_inflated_poisson",
        task="regression",
        formula="0 with zero_probability, or else Poisson({exposure}exp(f))",
        distribution="ZeroInflatedPoisson",
        build_arguments=_build_counts,
        measure_target=target_scales.measure_count_target,
        support=_COUNTS,
        parameter_priors=_ZERO_PRIOR,
        row_arguments=("exposure",),
    ),
    PresetLikelihood(
        name="zero_inflated_negative_binomial",
        task="regression",
        formula="0 with zero_probability, or else NegativeBinomial({exposure}exp(f), dispersion)",
        distribution="ZeroInflatedNegativeBinomial",
        build_arguments=_build_counts,
        measure_target=target_scales.measure_count_target,
        support=_COUNTS,
        parameter_priors=_DISPERSION_PRIOR | _ZERO_PRIOR,
        row_arguments=("exposure",),
    ),
    PresetLikelihood(
        name="binomial",
        task="regression",
        formula="Binomial({trials}, sigmoid(f))",
        distribution="Binomial",
        build_arguments=_build_binomial,
        measure_target=target_scales.measure_binomial_target,
        support=_COUNTS,
        row_arguments=("trials", "weights"),
    ),
    PresetLikelihood(
        name="gamma",
        task="regression",
        formula="Gamma(mean: {exposure}exp(f), shape)",
        distribution="Gamma",
        build_arguments=_build_gamma,
        measure_target=target_scales.measure_gamma_target,
        support=_POSITIVE,
        parameter_priors={"shape": None},
        row_arguments=("exposure", "weights", "censored"),
        drops_duplicates=True,
    ),
    PresetLikelihood(
        name="weibull",
        task="regression",
        formula="Weibull(shape, scale: {exposure}exp(f))",
        distribution="Weibull",
        build_arguments=_build_weibull,
        measure_target=target_scales.measure_weibull_target,
        support=_POSITIVE,
        parameter_priors={"shape": None},
        row_arguments=("exposure", "censored"),
    ),
    PresetLikelihood(
        name="beta",
        task="regression",
        formula="Beta(mean: sigmoid(f), precision)",
        distribution="Beta",
        build_arguments=_build_beta,
        measure_target=target_scales.measure_beta_target,
        support=_FRACTIONS,
        parameter_priors={"precision": None},
        row_arguments=("weights",),
        drops_duplicates=True,
    ),
    PresetLikelihood(
        name="logit",
        task="classification",
        formula="Bernoulli(sigmoid(f))",
        distribution="Bernoulli",
        build_arguments=lambda pt, f, variables: {"logit_p": f},
        measure_target=target_scales.measure_binomial_target,
        support=_BINARY,
    ),
    PresetLikelihood(
        name="probit",
        task="classification",
        formula="Bernoulli(Φ(f))",
        distribution="Bernoulli",
        build_arguments=lambda pt, f, variables: {"p": import_module("pymc").math.invprobit(f)},
        measure_target=partial(target_scales.measure_binomial_target, unit=1 / 1.7),
        support=_BINARY,
    ),
    PresetLikelihood(
        name="softmax",
        task="classification",
        formula="Categorical(softmax(f_0, f_1, …))",
        distribution="Categorical",
        build_arguments=lambda pt, f, variables: {"logit_p": f},
        measure_target=target_scales.measure_class_target,
        support=_COUNTS,
    ),
    PresetLikelihood(
        name="ordinal",
        task="classification",
        formula="OrderedLogistic(f, cutpoint)",
        distribution="Categorical",
        build_arguments=_build_ordinal,
        measure_target=target_scales.measure_ordinal_target,
        support=_COUNTS,
        parameter_priors={"width": None},
    ),
)
LIKELIHOODS: Mapping[str, PresetLikelihood] = MappingProxyType({x.name: x for x in _ENTRIES})


def list_likelihood_names(task: Task) -> tuple[str, ...]:
    """Return the names of the likelihoods for `task`, in the table's order."""
    return tuple(name for name, likelihood in LIKELIHOODS.items() if likelihood.task == task)


def get_likelihood(name: str, task: Task) -> PresetLikelihood:
    """Return the table's entry, or raise `ValueError` unless `name` is a likelihood for `task`."""
    if name not in (names := list_likelihood_names(task)):
        raise ValueError(f"likelihood must be one of {names}, not {name!r}.")
    return LIKELIHOODS[name]


def choose_regression_likelihood(row_arguments: Mapping[str, object]) -> str:
    """Return the name of the default likelihood, given the per-row arguments that are present."""
    if "trials" in row_arguments:
        return "binomial"
    return "poisson" if "exposure" in row_arguments else "normal"
