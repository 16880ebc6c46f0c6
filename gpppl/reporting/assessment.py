"""Everything that the report says about one fit. Each part is computed on first access."""

from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpppl.checks.basis import BasisError, basis_error
from gpppl.checks.compare import Assessment
from gpppl.checks.fit_check import FitCheck, check_fit
from gpppl.kernels.approximations import find_approximations
from gpppl.plots.fits import build_fit_figure, list_views
from gpppl.plots.slices import FitView
from gpppl.posterior.importance import Sensitivity, measure_sensitivity
from gpppl.posterior.prediction import read_ci_prob
from gpppl.reporting.effects import describe_importance, tabulate_coefficients, tabulate_effects
from gpppl.reporting.parameters import summarize_parameters
from gpppl.utils.progress import log_progress

_MAX_OUTPUTS = 4
_DRAW_COUNT = 36
_EFFORT = 0.12
"""The report's importances are those of `compute_importance`, from fewer points and draws."""


class ReportAssessment(Assessment):
    """An `Assessment` with the tables and figures that the report and the terminal share."""

    @property
    def ci_prob(self) -> float:
        return read_ci_prob(None)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row of text per hyperparameter element."""
        return summarize_parameters(self.fit, self.ci_prob)

    @cached_property
    def residual_note(self) -> str:
        """The reason that the fit has no `residuals`, or an empty string if it has them."""
        try:
            self.residuals  # noqa: B018
        except ValueError as reason:
            return str(reason)
        return ""

    @cached_property
    def fit_check(self) -> FitCheck | None:
        """The result of `check_fit`, or None for the reason in `residual_note`."""
        return None if self.residual_note else check_fit(self)

    @cached_property
    def views(self) -> list[FitView]:
        """What the plots of this fit share. Raises ValueError if it has no `gpppl.GP`."""
        return list_views(self.fit, self.ci_prob)

    @cached_property
    def sensitivities(self) -> dict[str, Sensitivity]:
        """By output, or under "" for a single one. Empty unless one GP has several inputs."""
        rng = np.random.default_rng(0)
        try:
            views = [x for x in self.views if x.output or len(self.views) == 1]
            with log_progress("Measuring each input's importance"):
                return {
                    view.output: measure_sensitivity(
                        self.fit,
                        view.gp,
                        view.all_rows.rows,
                        _DRAW_COUNT,
                        rng,
                        _EFFORT / len(views),
                    )
                    for view in views[:_MAX_OUTPUTS]
                    if len(view.covariates) > 1
                }
        except ValueError:
            # The report gives the same reason in place of the plot of the fit.
            return {}

    @cached_property
    def effect_table(self) -> pd.DataFrame:
        """A row of text per input of each of `sensitivities`, the most important first."""
        tables = [
            tabulate_effects(self.fit, sensitivity, self.ci_prob, output)
            for output, sensitivity in self.sensitivities.items()
        ]
        return pd.concat(tables) if tables else pd.DataFrame()

    @cached_property
    def coefficient_table(self) -> pd.DataFrame:
        """A row of text per linear coefficient."""
        return tabulate_coefficients(self.fit, self.ci_prob)

    @property
    def input_order(self) -> list[str] | None:
        """The inputs' labels, the most important first."""
        sensitivity = self.sensitivities.get("")
        return list(sensitivity.summarize_indices(self.ci_prob).index) if sensitivity else None

    def describe_inputs(self) -> list[str]:
        """Return a sentence on the inputs that matter, for each of `sensitivities`."""
        return [
            describe_importance(sensitivity.summarize_indices(self.ci_prob), output)
            for output, sensitivity in self.sensitivities.items()
        ]

    @cached_property
    def fit_figure(self) -> Figure:
        """The result of `plot_fit`, which the report and the command's PNG file share."""
        return build_fit_figure(self.views, self.input_order)

    @cached_property
    def basis_errors(self) -> list[BasisError]:
        """The basis error of each GP that approximates its kernel."""
        if self.fit.unsupported_reason:
            return []
        names = [name for name, gp in self.fit.gps.items() if find_approximations(gp.kernel)]
        return [basis_error(self.fit, gp=name) for name in names]
