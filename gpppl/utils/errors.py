"""The package's own warnings, exceptions and log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from numpy.linalg import LinAlgError

log = logging.getLogger("gpppl")
# As in PyMC, messages are shown unless the user has set up logging.
if not logging.root.handlers:
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())


class ConvergenceWarning(UserWarning):
    """The draws are too few or too correlated to be trusted.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=gpppl.ConvergenceWarning):
    ...     gpppl.sample(20, model=gpppl.regression([0, 1, 2], [1, 3, 2]), progressbar=False)
    Traceback (most recent call last):
    gpppl.utils.errors.ConvergenceWarning: ...
    """


class UnsupportedModelError(ValueError):
    """The model has a structure that gpppl can't use. `sample` hands such models to NUTS."""


class AnalysisError(UnsupportedModelError):
    """An unexpected exception was raised while a model's graph was analysed."""


class MismatchError(UnsupportedModelError):
    """The analysed log density or gradient differs from the model's own."""


class InvalidModelError(ValueError):
    """The model or its data contain a mistake, so no sampler would give a meaningful result."""


class SolverLimitError(LinAlgError):
    """The prior allows these hyperparameters, but no solver can compute their density.

    Unlike other `LinAlgError`s, it does not mean that the density is zero.
    """


class InvalidKernelError(SolverLimitError):
    """A user-defined kernel is not positive semidefinite at these inputs and hyperparameters."""


@contextmanager
def convert_analysis_errors() -> Iterator[None]:
    """Raise `AnalysisError` for any unexpected exception: a graph may contain arbitrary Ops."""
    try:
        yield
    except UnsupportedModelError, InvalidModelError, MemoryError:
        raise
    except Exception as error:
        summary = str(error).partition("\n")[0]
        raise AnalysisError(
            f"gpppl's analysis of its graph raised {type(error).__name__} ({summary}). "
            "For the fast path, build the model from dense tensors and standard operations"
        ) from error
