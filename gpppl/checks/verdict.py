"""The result of `gpppl.verify`, and its text, HTML and figure."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Status = Literal["pass", "fail", "inconclusive"]

_DISPLAYED_COLUMNS = [
    *("exact_mean", "sampled_mean", "exact_sd", "sampled_sd"),
    *("z_mean", "z_spread", "ess", "r_hat"),
]


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `verify`.

    Parameters
    ----------
    status
        "pass", "fail" or "inconclusive".
    table
        A row per tested quantity: its exact and sampled mean and sd, the z-scores of both tests,
        its ESS and R-hat, and whether it passed.
    methods
        A sentence for each test that was run.
    problems
        A sentence for each failure, and for each reason that the result is inconclusive.

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2, 3], [0.1, 0.9, 0.8, 0.2], sigma=0.3)
    >>> idata = gpppl.sample(5, model=model, random_seed=0, progressbar=False)
    >>> verdict = gpppl.verify(idata)
    >>> verdict.status, verdict.problems
    ('inconclusive', ['5 draws a chain are too few to test.'])
    """

    status: Status
    table: pd.DataFrame
    methods: list[str]
    problems: list[str]

    @classmethod
    def from_problem(cls, status: Status, problem: str) -> Self:
        """Return a verdict with an empty table, for draws on which no test could be run."""
        table = pd.DataFrame(columns=["kind", "z_mean", "z_spread", "passed"])
        return cls(status, table, [], [problem])

    def plot(self) -> Figure:
        """Plot the exact against the sampled means and sds, and the z-score of every test.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with three panels.
        """
        from gpppl.checks.verdict_plot import plot_verdict_table

        if self.table.empty:
            raise ValueError(f"The verdict has no tests to plot. {' '.join(self.problems)}")
        return plot_verdict_table(self.table, self.status)

    def _select_displayed_rows(self) -> pd.DataFrame:
        """Return the hyperparameters and the three quantities with the largest z-scores."""
        table = self.table
        worst_labels = table[["z_mean", "z_spread"]].abs().max(axis=1).nlargest(3).index
        is_displayed = (table["kind"] == "hyperparameter") | table.index.isin(worst_labels)
        return table.loc[is_displayed, _DISPLAYED_COLUMNS]

    def __repr__(self) -> str:
        lines = [f"Verdict: {self.status}"]
        lines += [
            textwrap.fill(note, 96, initial_indent="  - ", subsequent_indent="    ")
            for note in self.problems + self.methods
        ]
        if len(self.table):
            text = self._select_displayed_rows().to_string(float_format=_format_number, na_rep="")
            lines.append(textwrap.indent(text, "  "))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.problems + self.methods)
        table = ""
        if len(self.table):
            table = self._select_displayed_rows().to_html(float_format=_format_number, na_rep="")
        return f"<p><b>Verdict: {self.status}</b></p><ul>{notes}</ul>{table}"


def _format_number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
