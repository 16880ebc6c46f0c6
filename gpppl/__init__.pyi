"""The public names. Editors read this file, and `lazy_loader` imports each on first use."""

from .analysis.explain import explain
from .analysis.marginal import marginalize
from .checks.basis import basis_error
from .checks.compare import compare
from .checks.evidence import evidence
from .checks.fit_check import check_fit
from .checks.future import leave_future_out
from .checks.loo import loo, loo_pit
from .checks.refits import kfold
from .checks.verify import verify
from .inputs.datasets import load_dataset
from .kernels.algebra import Constant, Kernel
from .kernels.approximations import Harmonics, Hilbert, Inducing, RandomFourier
from .kernels.bases import Bumps, Features, Fourier, Polynomials, scaled_bumps
from .kernels.categorical import Coregion, Indicator
from .kernels.custom import Custom
from .kernels.formulas import ExpQuad, Linear, Matern12, Matern32, Matern52, Periodic, RatQuad
from .kernels.vecchia import Vecchia
from .models.gp import GP
from .plots import (
    plot_bases,
    plot_calibration,
    plot_chains,
    plot_components,
    plot_fit,
    plot_predictive,
    plot_priors,
    plot_residuals,
    plot_verdict,
)
from .posterior.draws import draw
from .posterior.functions import draw_functions
from .posterior.importance import compute_importance
from .posterior.prediction import predict
from .posterior.sampling import sample
from .posterior.storage import load, save
from .presets.approximate import approximate
from .presets.constructors import classification, regression
from .reporting.report import report
from .solvers.posterior import condition
from .studies.calibration import calibrate
from .studies.slice import EllipticalSlice
from .studies.study import study
from .utils.errors import ConvergenceWarning

__version__: str
__all__ = [
    "GP",
    "Bumps",
    "Constant",
    "ConvergenceWarning",
    "Coregion",
    "Custom",
    "EllipticalSlice",
    "ExpQuad",
    "Features",
    "Fourier",
    "Harmonics",
    "Hilbert",
    "Indicator",
    "Inducing",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "Polynomials",
    "RandomFourier",
    "RatQuad",
    "Vecchia",
    "approximate",
    "basis_error",
    "calibrate",
    "check_fit",
    "classification",
    "compare",
    "compute_importance",
    "condition",
    "draw",
    "draw_functions",
    "evidence",
    "explain",
    "kfold",
    "leave_future_out",
    "load",
    "load_dataset",
    "loo",
    "loo_pit",
    "marginalize",
    "plot_bases",
    "plot_calibration",
    "plot_chains",
    "plot_components",
    "plot_fit",
    "plot_predictive",
    "plot_priors",
    "plot_residuals",
    "plot_verdict",
    "predict",
    "regression",
    "report",
    "sample",
    "save",
    "scaled_bumps",
    "study",
    "verify",
]
