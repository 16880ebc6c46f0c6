"""Plots. Each returns a Matplotlib figure."""

from gpppl.plots.bases import plot_bases
from gpppl.plots.checks import (
    plot_calibration,
    plot_chains,
    plot_predictive,
    plot_priors,
    plot_verdict,
)
from gpppl.plots.components import plot_components
from gpppl.plots.fits import plot_fit
from gpppl.plots.residuals import plot_residuals

__all__ = [
    "plot_bases",
    "plot_calibration",
    "plot_chains",
    "plot_components",
    "plot_fit",
    "plot_predictive",
    "plot_priors",
    "plot_residuals",
    "plot_verdict",
]
