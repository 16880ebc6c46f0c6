"""The sections of the report on a set of fits: what was learned first, and the details last."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure
from pymc.printing import str_for_dist

from gpppl import plots
from gpppl.checks.residuals import count_classes
from gpppl.kernels.approximations import find_approximations
from gpppl.plots.overlay import plot_overlay
from gpppl.plots.quantities import list_class_labels
from gpppl.plots.residuals import plot_held_out
from gpppl.plots.variables import MAX_PANELS, get_target_name
from gpppl.posterior.covariates import split_outputs
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.reporting.assessment import ReportAssessment
from gpppl.reporting.findings import Findings, judge_computation, judge_fit
from gpppl.reporting.formula import format_model
from gpppl.reporting.page import Part, Section, encode_figure
from gpppl.reporting.parameters import describe_symbols
from gpppl.utils.progress import log_progress

_MAX_LISTED_CLASSES = 12


def build_summary(findings: Findings, notes: Sequence[str]) -> Section:
    """Return the opening section: the conclusion, the two verdicts, and what was left out."""
    parts = [Part(text=findings.conclusion)]
    parts += [
        Part(f"{answer.question}: {answer.word}", answer.reasons, answer.status)
        for answer in findings.answers
    ]
    parts.append(Part(text=findings.caveats, caption=" ".join([_describe_data(findings), *notes])))
    return Section("Summary", parts, "summary")


def iterate_sections(findings: Findings) -> Iterator[Section]:
    """Yield the sections after the summary."""
    leader = findings.leader
    if parts := list(_build_effect_parts(leader)):
        yield Section("What matters", parts)
    with log_progress("Plotting the fit"):
        yield Section("The fit", list(_build_fit_parts(leader)))
    if not leader.residual_note:
        yield Section("Does the model suit the data?", list(_build_residual_parts(leader)))
    if len(findings.assessments) > 1:
        with log_progress("Plotting the models"):
            yield Section("The models compared", list(_build_comparison_parts(findings)))
    for name in findings.comparison.index:
        assessment = findings.assessments[name]
        parts = list(_build_detail_parts(assessment, assessment is leader))
        yield Section(f"Formula, priors and sampler: {name}", parts, is_folded=True)


def _describe_data(findings: Findings) -> str:
    fit = findings.leader.fit
    if not len(fit.y):
        return "No observed variable depends on a GP."
    text = f"The data have {len(fit.y):,} rows. The target is {get_target_name(fit)}"
    if 0 < (class_count := count_classes(fit)) <= _MAX_LISTED_CLASSES:
        classes = enumerate(list_class_labels(fit, class_count))
        text += ": " + ", ".join(f"“{x}” in {(fit.y == i).sum():,}" for i, x in classes) + "."
    elif outputs := split_outputs(fit):
        text = "The data have " + ", ".join(f"{len(x):,} values of {k}" for k, x in outputs.items())
        text += "."
    else:
        values = fit.specification.y if fit.specification else fit.y
        text += f", which runs from {values.min():g} to {values.max():g}."
    if fit.specification or len(fit.gps) == 1:
        labels = fit.inputs.labels[: -1 if split_outputs(fit) else None]
        text += f" The input{'s are' if len(labels) > 1 else ' is'} {', '.join(labels)}."
    if fit.specification and fit.specification.duplicate_count:
        text += f" Left out {fit.specification.duplicate_count:,} exact copies of other rows."
    return text


def _build_figure_part(title: str, plot: Callable[[], Figure], caption: str) -> Part:
    """Return a part with the figure, or with the reason if `plot` raises `ValueError`.

    For example, a GP's mean may be undefined at new inputs.
    """
    try:
        return Part(title, image=encode_figure(plot()), caption=caption)
    except ValueError as error:
        return Part(title, caption=f"There is no plot: {error}")


def _build_effect_parts(assessment: ReportAssessment) -> Iterator[Part]:
    interval = f"Parentheses hold {assessment.ci_prob:.0%} intervals."
    if len(table := assessment.effect_table):
        caption = (
            "Importance is the share of the fit's variance that involves an input, so interactions "
            "can make the sum exceed 100%. A change is averaged over the other inputs, and spans "
            f"at most the input's 10th to 90th percentile. It is an association. {interval}"
        )
        yield Part(table=table, caption=caption)
    if len(table := assessment.coefficient_table):
        caption = f"The change in f per unit of an input, or for a level. {interval}"
        yield Part("Coefficients", table=table, caption=caption)


def _build_fit_parts(assessment: ReportAssessment) -> Iterator[Part]:
    fit = assessment.fit
    caption = "The intervals include the uncertainty of every parameter."
    yield _build_figure_part("", lambda: assessment.fit_figure, caption)
    # A classifier's or a multi-output model's terms have no single scale to plot them on.
    has_one_scale = not (len(fit.gps) > 1 and fit.labels) and not split_outputs(fit)
    for name, block in fit.gps.items():
        if has_one_scale and len(block.kernel.get_named_terms()) > 1:
            title = f"Components of {name}" if len(fit.gps) > 1 else "Components"
            caption = (
                "The fit is the sum of these terms and a constant. Each panel has its own scale."
            )
            yield _build_figure_part(title, partial(plots.plot_components, fit, gp=name), caption)


def _build_residual_parts(assessment: ReportAssessment) -> Iterator[Part]:
    caption = "Each row is predicted from the others, so the model has not seen it."
    if assessment.residuals.class_probabilities is not None:
        caption += " Of the rows given a probability near p, a share p should be in that class."
    yield _build_figure_part(
        "Observed against predicted", partial(plot_held_out, assessment), caption
    )
    caption = (
        "If the model suits the data, the residuals form an even band around zero against "
        "everything, with about 95% of them within ±2."
    )
    part = _build_figure_part("Residuals", partial(plots.plot_residuals, assessment), caption)
    if check := assessment.fit_check:
        part.text = [" ".join([*problems, advice]) for advice, problems in check.remedies.items()]
    yield part


def _build_comparison_parts(findings: Findings) -> Iterator[Part]:
    is_classifier = count_classes(findings.leader.fit) > 0
    error = "share of wrong classes" if is_classifier else "root mean square error"
    caption = (
        f"The held-out error is the {error} when each row is predicted from the others. The score "
        "(ELPD) is the log probability of those predictions, which also rewards honest intervals. "
        "The log evidence is the log probability of all the data; it depends on the priors. "
        "± gives one standard error."
    )
    text = list(findings.describe_ranking())
    yield Part(text=text, table=findings.formatted_comparison, caption=caption)

    def plot_models() -> Figure:
        views = {name: findings.assessments[name].views[0] for name in findings.comparison.index}
        return plot_overlay(views, findings.leader.input_order)

    yield _build_figure_part("", plot_models, "Each model's mean, at the same inputs.")


def _build_detail_parts(assessment: ReportAssessment, is_leader: bool) -> Iterator[Part]:
    fit = assessment.fit
    table = assessment.summary
    caption = (
        f"{describe_symbols(fit, list(table.index))} Where a posterior is as wide as its prior, "
        "the data say little about that parameter. ESS is the effective number of draws, and R-hat "
        "is near 1 if the chains agree."
    )
    yield Part(
        "Formula and priors",
        formula=format_model(fit)
        if isinstance(fit, FittedModel)
        else _format_unanalyzed_model(fit),
        table=table if len(table) else None,
        caption=caption.strip() if len(table) else "",
    )
    yield Part(text=_describe_score(assessment))
    if not is_leader:
        answer = judge_fit(assessment)
        yield Part(f"{answer.question}: {answer.word}", answer.reasons, answer.status)
    verdict = assessment.verdict
    answer = judge_computation(assessment)
    text = verdict.problems + verdict.methods
    yield Part(f"{answer.question}: {answer.word}", text, answer.status)
    yield from _build_basis_parts(assessment)
    # These plots show where the draws went wrong, and nothing of interest if they didn't.
    if verdict.status == "fail" and not fit.unsupported_reason:
        caption = "For correct draws, the points lie near the lines, and z-scores are within ±3."
        yield _build_figure_part("Exact against sampled", verdict.plot, caption)
    if verdict.status == "fail" and len(table):
        caption = (
            "Each line is a chain's ranks among all the draws. A p below α suggests that the "
            "chains differ."
        ) + f" The first {MAX_PANELS} are shown." * (len(table) > MAX_PANELS)
        yield _build_figure_part("Chains", partial(plots.plot_chains, fit), caption)


def _describe_score(assessment: ReportAssessment) -> list[str]:
    if (score := assessment.loo) is None:
        return []
    text = f"The leave-one-out score (ELPD) is {score.elpd:.1f} ± {score.se:.1f}"
    if assessment.note:
        return [f"{text}."]
    return [f"{text}, and the log evidence is {assessment.evidence.log_evidence:.1f}."]


def _format_unanalyzed_model(fit: PosteriorDraws) -> str:
    lines = [str_for_dist(rv) for rv in fit.observed_variables]
    for name, block in fit.gps.items():
        labels = ", ".join(fit.get_inputs(block).labels)
        lines.append(f"{name}({labels}) ~ GP(kernel: {block.kernel!r})")
    return "\n".join(lines)


def _build_basis_parts(assessment: ReportAssessment) -> Iterator[Part]:
    for error in assessment.basis_errors:
        yield Part(f"Basis error: {error.status}", str(error).splitlines()[1:], error.status)
    if assessment.basis_errors:
        return
    kernels = [gp.kernel for gp in assessment.fit.gps.values()]
    if any(map(find_approximations, kernels)):
        yield Part("Basis error", [f"It can't be measured: {assessment.fit.unsupported_reason}."])
    elif any(leaf.is_basis for kernel in kernels for leaf in kernel.iterate_leaves()):
        text = (
            "None: this finite basis is the model, and approximates no kernel. It is a strong "
            "assumption. Where its functions don't reach, it is sure of f whatever the data say."
        )
        yield Part("Basis error", [text])
