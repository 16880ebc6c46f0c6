"""`gpppl.check_fit`: whether a model suits the data, from its leave-one-out residuals."""

import html
import textwrap
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import pymc as pm

from gpppl.checks.compare import Assessment
from gpppl.checks.misfit_advice import Advisor, describe_misfit
from gpppl.checks.misfits import ResidualTest, run_residual_tests
from gpppl.posterior.covariates import list_covariates
from gpppl.posterior.posterior_draws import Result

DEFAULT_LEVEL = 0.01
_COLUMNS = ["test", "against", "effect", "p_value", "passed", "problem", "advice"]


@dataclass(frozen=True, repr=False)
class FitCheck:
    """The result of `check_fit`."""

    table: pd.DataFrame
    """A row per test. `p_value` is adjusted for all the tests, so each is compared to `level`."""
    level: float
    """The probability with which a correct model fails any test, at most."""

    @property
    def status(self) -> Literal["pass", "fail"]:
        """Whether every test passed."""
        return "pass" if self.table["passed"].all() else "fail"

    @property
    def remedies(self) -> dict[str, list[str]]:
        """Each recommended change with the problems that it addresses, the first to try first."""
        failures = self.table[~self.table["passed"]]
        groups = failures.groupby("advice", sort=False)["problem"]
        return {str(advice): list(problems) for advice, problems in groups}

    @property
    def advice(self) -> str:
        """A line per recommended change. It is empty if the check passed."""
        return "\n".join(self.remedies)

    def _list_notes(self) -> list[str]:
        notes = [" ".join([*problems, advice]) for advice, problems in self.remedies.items()]
        return notes or [f"None of {len(self.table)} tests of the residuals found a misfit."]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(
                note, 96, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
            )
            for note in self._list_notes()
        ]
        return "\n".join([f"Fit check: {self.status}", *lines])

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self._list_notes())
        return f"<p><b>Fit check: {self.status}</b></p><ul>{notes}</ul>"


def check_fit(
    idata: Result | Assessment, *, level: float = DEFAULT_LEVEL, model: pm.Model | None = None
) -> FitCheck:
    """Test whether the model suits the data, from each row's prediction by the other rows.

    The residuals are tested against each input, the fitted value, time and their neighbours, for
    leftover structure, changing spread, heavy tails, skewness, overdispersion, excess zeros and
    miscalibrated probabilities. `verify` tests something else: that the draws are correct.

    Parameters
    ----------
    idata
        The result of any sampler.
    level
        The significance level that all the tests share.
    model
        The model, if `idata` does not carry it.

    Returns
    -------
    FitCheck
        `status` is "pass" or "fail", `table` has a row per test, and `advice` names the options
        that address the failures.

    Examples
    --------
    >>> x = np.linspace(-3, 3, 40)
    >>> y = x**2 + np.random.default_rng(0).normal(0, 0.5, 40)
    >>> model = gpppl.regression(x, y, 1.0 * gpppl.Linear(c=0), sigma=3, mean=3)
    >>> idata = gpppl.sample(20, model=model, random_seed=0, progressbar=False)
    >>> check = gpppl.check_fit(idata)
    >>> check.status, check.advice.splitlines()[0]
    ('fail', 'Add a term to the kernel: + Matern52().')
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}.")
    assessment = idata if isinstance(idata, Assessment) else Assessment(idata, model)
    residuals = assessment.residuals
    results = run_residual_tests(residuals, list_covariates(assessment.fit))
    advisor = Advisor(assessment.fit, residuals, [x for x in results if x.is_failed(level)])
    rows = []
    for result in results:
        is_failed = result.is_failed(level)
        rows.append(
            (
                result.kind,
                _get_subject(result),
                float(result.outcome.effect),
                float(result.outcome.p_value),
                not is_failed,
                describe_misfit(result, residuals) if is_failed else "",
                advisor.recommend_option(result) if is_failed else "",
            )
        )
    return FitCheck(pd.DataFrame(rows, columns=_COLUMNS).astype({"passed": bool}), level)


def _get_subject(test: ResidualTest) -> str:
    if test.covariate is not None:
        return test.covariate.label
    if test.kind in ("structure", "spread", "calibration"):
        return "fitted value"
    return "all inputs" if test.kind == "neighbors" else ""
