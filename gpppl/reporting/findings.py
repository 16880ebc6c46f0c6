"""Tables and conclusions about a set of fits, shared by the terminal output and the report."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from gpppl.checks.compare import DECISIVE_EVIDENCE, assess_fits, compare
from gpppl.plots.variables import get_target_name
from gpppl.reporting.accuracy import beats_constant, describe_accuracy, format_error
from gpppl.reporting.assessment import ReportAssessment

COMPUTED = "Computed correctly"
SUITED = "Suits the data"
MIN_CHECKED_ROWS = 20
"""With fewer rows, the residual tests have almost no power, and their pass is not reported."""
_MAX_REMEDIES = 3
_ANSWERS = {"pass": "yes", "fail": "no", "inconclusive": "unknown"}
_RANK_PHRASES = {
    "worse": "is clearly worse",
    "worse by evidence": "is worse by the evidence, which decides where the scores are close",
    "too close to call": "is too close to call",
}


class Answer(NamedTuple):
    """One of the two questions about a fit. `status` is "pass", "fail" or "inconclusive"."""

    question: str
    status: str
    reasons: list[str]

    @property
    def word(self) -> str:
        return _ANSWERS[self.status]


def judge_computation(assessment: ReportAssessment) -> Answer:
    """Answer whether the draws are those of the model's posterior."""
    verdict = assessment.verdict
    if verdict.status == "fail":
        return Answer(COMPUTED, "fail", ["The draws fail the test against the exact posterior."])
    if any(error.status != "pass" for error in assessment.basis_errors):
        return Answer(COMPUTED, "fail", ["The basis is too poor to stand in for its kernel."])
    if verdict.status != "pass":
        return Answer(COMPUTED, verdict.status, verdict.problems[:1])
    return Answer(COMPUTED, "pass", ["The sampler's draws match this model's exact posterior."])


def judge_fit(assessment: ReportAssessment) -> Answer:
    """Answer whether the model's held-out residuals look as it expects."""
    if (check := assessment.fit_check) is None:
        return Answer(SUITED, "inconclusive", [assessment.residual_note])
    if check.status == "pass" and len(assessment.fit.y) < MIN_CHECKED_ROWS:
        return Answer(SUITED, "inconclusive", ["There are too few rows to find a misfit."])
    reasons = [f"{problems[0]} {advice}" for advice, problems in check.remedies.items()]
    passed = f"None of {len(check.table)} tests of its held-out residuals finds a misfit."
    return Answer(SUITED, check.status, reasons[:_MAX_REMEDIES] or [passed])


class Findings:
    """The `assessments` of named fits, their `comparison`, and the name of the `best` one."""

    def __init__(
        self,
        fits: Mapping[str, xr.DataTree],
        model: pm.Model | Mapping[str, pm.Model] | None = None,
    ) -> None:
        models = dict.fromkeys(fits, model) if isinstance(model, pm.Model) else model
        self.assessments = {
            name: ReportAssessment(assessment.fit)
            for name, assessment in assess_fits(fits, models).items()
        }
        self.comparison = compare(self.assessments)
        self.best: str = self.comparison.index[0]
        self.leader = self.assessments[self.best]

    @property
    def answers(self) -> list[Answer]:
        """Whether the best model was computed correctly, and whether it suits the data."""
        return [judge_computation(self.leader), judge_fit(self.leader)]

    @property
    def formatted_comparison(self) -> pd.DataFrame:
        """The comparison table as strings, for display."""
        table = self.comparison
        assessments = [self.assessments[name] for name in table.index]

        def format_with_error(value: str, error: str) -> list[str]:
            pairs = zip(table[value], table[error], strict=True)
            return [
                f"{x:.1f} ± {e:.{1 if e >= 0.1 else 2}f}" if np.isfinite(x) else "–"
                for x, e in pairs
            ]

        differences = format_with_error("elpd_diff", "dse")
        columns = {
            "Rank": table["conclusion"],
            "Held-out error": [
                "–" if x.residual_note else format_error(x.fit, x.residuals) for x in assessments
            ],
            "Score against best": np.where(table["dse"] > 0, differences, "–"),
            "Log evidence": format_with_error("log_evidence", "evidence_mcse"),
            SUITED: [judge_fit(x).word for x in assessments],
            COMPUTED: [judge_computation(x).word for x in assessments],
        }
        return pd.DataFrame(columns, table.index).rename_axis("Model")

    @property
    def conclusion(self) -> list[str]:
        """The summary sentences, starting with any problem that invalidates the best model."""
        leader = self.leader
        computation = judge_computation(leader)
        warnings = []
        if computation.status == "fail":
            warnings.append(f"Don't rely on “{self.best}”: it was not computed correctly.")
        accuracy = []
        if not leader.residual_note:
            accuracy = [describe_accuracy(leader.fit, leader.residuals, leader.ci_prob)]
        inputs = leader.describe_inputs()
        if accuracy and not beats_constant(leader.fit, leader.residuals):
            inputs = ["The inputs don't improve its predictions, so their effects may be noise."]
        return [*warnings, self._describe_best(), *accuracy, *inputs]

    @property
    def caveats(self) -> list[str]:
        """The reasons why any model's scores are uncertain or missing."""
        sentences = []
        for name, assessment in self.assessments.items():
            answer = judge_computation(assessment)
            if assessment is not self.leader and answer.status == "fail":
                sentences.append(f"Don't rely on “{name}” or its rank. {answer.reasons[0]}")
            if assessment.loo is not None and assessment.loo.warning:
                cause = "some rows sway the fit too much to be left out"
                if assessment.loo.pareto_k.isnull().any():
                    cause = "there are too few draws to check it"
                sentences.append(f"The score of “{name}” is uncertain: {cause}.")
            is_stated = assessment is self.leader and assessment.fit.unsupported_reason
            if assessment.note and not is_stated:
                sentences.append(f"“{name}”: {assessment.note}")
        return sentences

    @property
    def _scored(self) -> pd.DataFrame:
        return self.comparison[self.comparison["conclusion"] != "not scored"]

    def _describe_best(self) -> str:
        fit = self.leader.fit
        target = get_target_name(fit)
        table = self._scored
        other_rows = table[1:]
        if len(self.assessments) > 1 and other_rows.empty:
            return f"{len(self.assessments)} models of {target} were fitted. They can't be ranked."
        if other_rows.empty:
            return f"One model of {target}, “{self.best}”, was fitted to {len(fit.y):,} rows."
        if other_rows["conclusion"].str.startswith("worse").all():
            return f"Of {len(table)} models of {target}, “{self.best}” is the best."
        return f"“{self.best}” leads the {len(table)} models of {target}, but not clearly."

    def describe_ranking(self) -> Iterator[str]:
        """Yield sentences that compare each other model with the best."""
        best = self.comparison.iloc[0]
        for name, row in self._scored[1:].iterrows():
            rank_phrase = _RANK_PHRASES[row["conclusion"]]
            score = row["elpd"] - best["elpd"]
            evidence = row["log_evidence"] - best["log_evidence"]
            yield (
                f"“{name}” {rank_phrase}. At predicting each row from the others it scores "
                f"{abs(score):.1f} ± {row['dse']:.1f} {_format_direction(score)}"
            ) + (
                f", and its log evidence is {abs(evidence):.1f} {_format_direction(evidence)}."
                if np.isfinite(evidence)
                else "."
            )
            if score * evidence < 0 and abs(evidence) > DECISIVE_EVIDENCE:
                yield (
                    "The two measures disagree. The first rewards filling small gaps between rows. "
                    "The evidence also counts forecasts from few rows, and depends on the priors."
                )


def _format_direction(difference: float) -> str:
    return "lower" if difference <= 0 else "higher"
