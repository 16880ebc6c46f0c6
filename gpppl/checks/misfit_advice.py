"""For each failed residual test: what is wrong, in the data's terms, and the option to change."""

import numpy as np

from gpppl.checks.misfits import Kind, ResidualTest
from gpppl.posterior.covariates import Covariate
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.posterior.residuals import Residuals

_DISTRIBUTIONS = {
    "student_t": "StudentT",
    "negative_binomial": "NegativeBinomial",
    "zero_inflated_poisson": "ZeroInflatedPoisson",
    "zero_inflated_negative_binomial": "ZeroInflatedNegativeBinomial",
    "gamma": "Gamma",
}
_SYMPTOMS: dict[Kind, tuple[Kind, ...]] = {
    "neighbors": ("structure", "period"),
    "calibration": ("structure", "period"),
    "tails": ("zeros", "spread"),
    "skewness": ("zeros", "tails"),
    "dispersion": ("tails",),
}
"""For a kind of misfit, the other kinds that cause it, and whose remedy it shares."""


def describe_misfit(test: ResidualTest, residuals: Residuals) -> str:
    """Return one sentence on what a failed test found."""
    outcome = test.outcome
    effect = outcome.effect
    covariate = test.covariate
    match test.kind:
        case "structure":
            subject = covariate.label if covariate else "the fitted value"
            return f"The residuals have a pattern in {subject}{_locate_rows(test, 'largest')}."
        case "spread":
            subject = covariate.label if covariate else "the fitted value"
            location = _locate_rows(test, "widest")
            return f"The residuals' spread changes {effect:.1f}-fold with {subject}{location}."
        case "period":
            assert covariate is not None
            unit = " days" * covariate.is_date
            return f"The residuals repeat every {outcome.period:.10g}{unit} in {covariate.label}."
        case "neighbors":
            return f"Neighbouring rows have similar residuals, with correlation {effect:.2f}."
        case "calibration":
            return "The predicted probabilities differ from the observed frequencies."
        case "zeros":
            count = int((residuals.y == 0).sum())
            expected = count - effect * len(residuals.y)
            return f"There are {count:,} zeros, where the model expects {expected:,.0f}."
        case "dispersion":
            return f"The residuals' sd is {effect:.2g} times what the model expects."
        case "tails":
            largest = np.abs(residuals.scores).max()
            return f"The residuals have heavy tails: the largest is {largest:.1f} sd or more."
        case "skewness":
            return f"The residuals are skewed to the {'right' if effect > 0 else 'left'}."


def _locate_rows(test: ResidualTest, adjective: str) -> str:
    if (covariate := test.covariate) is None or test.outcome.rows is None:
        return ""
    values = covariate.values[test.outcome.rows]
    low, high = (covariate.format_value(x) for x in (values.min(), values.max()))
    return f", {adjective} at {low}" if low == high else f", {adjective} from {low} to {high}"


class Advisor:
    """Recommends an option for each of one fit's `failures`."""

    def __init__(
        self, fit: PosteriorDraws, residuals: Residuals, failures: list[ResidualTest]
    ) -> None:
        self.specification = fit.specification
        self.residuals = residuals
        self.failures = failures
        op = None if fit.likelihood is None else fit.likelihood.owner.op
        op_name = getattr(op, "name", None) or ""
        self.family = self.specification.likelihood if self.specification else op_name
        self.is_count = residuals.zero_probabilities is not None
        self.has_noise_scale = self.family in ("normal", "student_t", "t")

    def recommend_option(self, test: ResidualTest) -> str:
        """Return one sentence with the change that addresses `test`."""
        is_kernel = test.kind in ("structure", "period", "neighbors", "calibration")
        for cause in self.failures:
            if cause.kind in _SYMPTOMS.get(test.kind, ()) and (is_kernel or not self.is_count):
                return self.recommend_option(cause)
        if is_kernel:
            return self._recommend_kernel(test)
        if self.is_count:
            return self._recommend_count_likelihood(test)
        if test.kind == "spread" and self.has_noise_scale:
            if self.specification is None:
                return "Let the noise vary: make its log a second gpppl.GP."
            return "Let the noise vary: sigma=gpppl.Matern52(), or --noise-kernel Matern52."
        if test.kind == "tails" and self.family == "normal":
            return f"Allow for outliers: {self._format_likelihood('student_t')}."
        if test.kind == "dispersion" and self.has_noise_scale:
            sigma = self.specification.sigma if self.specification else None
            if sigma is not None and not sigma.any() and test.outcome.effect < 1:
                return "Use a smoother kernel, such as ExpQuad(), with no fixed parameters."
            if sigma is not None:
                return "Estimate the noise: leave out sigma=."
            return "Widen the noise's prior, or try a kernel of another smoothness."
        is_positive = self.residuals.y.min() > 0
        is_right_skewed = test.kind == "skewness" and test.outcome.effect > 0
        if is_right_skewed and is_positive and self.family != "gamma":
            return f"Model the target's logarithm, or use {self._format_likelihood('gamma')}."
        return "Transform the target, such as by its logarithm, or choose another likelihood."

    def _recommend_kernel(self, test: ResidualTest) -> str:
        covariate = test.covariate
        if test.kind == "period":
            assert covariate is not None
            term = _format_term("Periodic", covariate, f"period={test.outcome.period:.10g}")
            return f"Add a term to the kernel: + {term}."
        if covariate is not None:
            term = _format_term("Indicator" if covariate.is_categorical else "Matern52", covariate)
            return f"Add a term to the kernel: + {term}."
        if test.kind == "neighbors":
            return "Add a rough term on all inputs to the kernel: + Matern12()."
        return "Add a term on all inputs, with no fixed parameters, to the kernel: + Matern52()."

    def _recommend_count_likelihood(self, test: ResidualTest) -> str:
        kinds = {failure.kind: failure.outcome.effect for failure in self.failures}
        is_inflated = "zero_inflated" in self.family
        is_dispersed = "negative_binomial" in self.family
        if self.family == "binomial":
            return "Add a random effect for each row: + Indicator() on a column of row labels."
        if "zeros" in kinds and not is_inflated:
            name = "zero_inflated_" + ("negative_binomial" if is_dispersed else "poisson")
            if kinds.get("dispersion", 1.0) > 1 and not is_dispersed:
                names = "zero_inflated_negative_binomial", name
                name = names[test.kind == "zeros"]
            return f"Allow for extra zeros: {self._format_likelihood(name)}."
        if kinds.get("dispersion", 1.0) < 1:
            return 'For counts with a maximum, use likelihood="binomial" with trials=.'
        if not is_dispersed:
            name = "zero_inflated_" * is_inflated + "negative_binomial"
            return f"Allow for overdispersion: {self._format_likelihood(name)}."
        return "Let the dispersion vary, as a second gpppl.GP, or add the inputs that it follows."

    def _format_likelihood(self, name: str) -> str:
        if self.specification is None:
            return f"pm.{_DISTRIBUTIONS[name]}"
        return f'likelihood="{name}", or --likelihood {name}'


def _format_term(name: str, covariate: Covariate, *arguments: str) -> str:
    inputs = covariate.inputs
    if inputs.values.shape[1] > 1:
        column = covariate.label if inputs.names else covariate.column
        arguments = (*arguments, f"active_dims={column!r}")
    return f"{name}({', '.join(arguments)})"
