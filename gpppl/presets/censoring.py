"""Censored distributions whose log tail probabilities stay finite far from the mode.

PyMC takes the log of a CDF, or of its complement, which is −inf once that underflows. These
subclasses differ from their bases only in `logcdf` and `logccdf`.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import WeibullBetaRV
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import GammaRV, NegBinomialRV, PoissonRV, StudentTRV

from gpppl.utils.types import Array

_MIN_PROBABILITY = 1e-280
"""Below this, a tail is the first convergent of its continued fraction. That is over 35 sd from the
mean, where the convergent's relative error is under 1e-3."""
_MAX_LINEAR_Z = 1e-3


def _select_log_tail(
    tail: TensorVariable, log_numerator: TensorVariable, denominator: TensorVariable
) -> TensorVariable:
    """Return log(`tail`), or its asymptotic form where `tail` underflows."""
    is_far = tail < _MIN_PROBABILITY
    # The unselected branch gets a valid argument, since its NaN would reach the gradient.
    return pt.switch(
        is_far,
        log_numerator - pt.log(pt.switch(is_far, denominator, 1.0)),
        pt.log(pt.switch(is_far, 1.0, tail)),
    )


def _build_log_gamma_tail(a: TensorVariable, x: TensorVariable, is_upper: bool) -> TensorVariable:
    """Return the log of the regularized upper or lower incomplete gamma function."""
    log_numerator = a * pt.log(x) - x - pt.gammaln(a)
    if is_upper:
        return _select_log_tail(pt.gammaincc(a, x), log_numerator, x + 1 - a)
    return _select_log_tail(pt.gammainc(a, x), log_numerator, a * (1 - x / (a + 1)))


def _build_log_beta_tail(a: TensorVariable, b: TensorVariable, x: TensorVariable) -> TensorVariable:
    """Return the log of the regularized incomplete beta function."""
    log_beta = pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b)
    log_numerator = a * pt.log(x) + b * pt.log1p(-x) - log_beta
    return _select_log_tail(pt.betainc(a, b, x), log_numerator, a * (1 - (a + b) * x / (a + 1)))


def _build_student_log_cdf(z: TensorVariable, nu: TensorVariable) -> TensorVariable:
    # The incomplete beta function's derivative is infinite at z = 0, where the CDF is linear.
    is_central = abs(z) < _MAX_LINEAR_Z
    peak_density = pt.exp(pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2)) / pt.sqrt(nu * np.pi)
    log_central = pt.log(0.5 + peak_density * pt.switch(is_central, z, 0.0))
    x = nu / (nu + pt.switch(is_central, 1.0, z) ** 2)
    log_tail = _build_log_beta_tail(nu / 2, pt.as_tensor(0.5), x) - np.log(2)
    return pt.switch(
        is_central, log_central, pt.switch(z < 0, log_tail, pt.log1p(-pt.exp(log_tail)))
    )


class _StudentTRV(StudentTRV):
    pass


class _GammaRV(GammaRV):
    pass


class _WeibullRV(WeibullBetaRV):
    pass


class _PoissonRV(PoissonRV):
    pass


class _NegativeBinomialRV(NegBinomialRV):
    pass


# PyMC's metaclass registers `logcdf` and `logccdf`, and calls them without an instance.
class _StudentT(pm.StudentT):
    rv_op = _StudentTRV()
    logcdf = staticmethod(lambda y, nu, mu, sigma: _build_student_log_cdf((y - mu) / sigma, nu))
    logccdf = staticmethod(lambda y, nu, mu, sigma: _build_student_log_cdf((mu - y) / sigma, nu))


class _Gamma(pm.Gamma):
    rv_op = _GammaRV()
    logcdf = staticmethod(lambda y, shape, scale: _build_log_gamma_tail(shape, y / scale, False))
    logccdf = staticmethod(lambda y, shape, scale: _build_log_gamma_tail(shape, y / scale, True))


class _Weibull(pm.Weibull):
    rv_type = _WeibullRV
    rv_op = _WeibullRV.rv_op

    @staticmethod
    def logcdf(y: TensorVariable, shape: TensorVariable, scale: TensorVariable) -> TensorVariable:
        log_hazard = shape * (pt.log(y) - pt.log(scale))
        # Outside these limits the result is `log_hazard` or zero, to double precision.
        return pt.log1mexp(-pt.exp(pt.clip(log_hazard, -40, 6))) + pt.minimum(log_hazard + 40, 0)

    @staticmethod
    def logccdf(y: TensorVariable, shape: TensorVariable, scale: TensorVariable) -> TensorVariable:
        return -((y / scale) ** shape)


class _Poisson(pm.Poisson):
    rv_op = _PoissonRV()
    logcdf = staticmethod(lambda y, mu: _build_log_gamma_tail(y + 1.0, mu, True))
    logccdf = staticmethod(lambda y, mu: _build_log_gamma_tail(y + 1.0, mu, False))


class _NegativeBinomial(pm.NegativeBinomial):
    rv_op = _NegativeBinomialRV()
    logcdf = staticmethod(lambda y, n, p: _build_log_beta_tail(n, y + 1.0, p))
    logccdf = staticmethod(lambda y, n, p: _build_log_beta_tail(y + 1.0, n, 1 - p))


_DISTRIBUTIONS: Mapping[str, Callable[..., TensorVariable]] = {
    "Normal": pm.Normal.dist,
    "StudentT": _StudentT.dist,
    "Gamma": _Gamma.dist,
    "Weibull": _Weibull.dist,
    "Poisson": _Poisson.dist,
    "NegativeBinomial": _NegativeBinomial.dist,
}


def add_censored_variable(
    name: str, distribution: str, arguments: Mapping[str, object], y: Array, censored: Array
) -> None:
    """Add an observed `pm.Censored`, in which each censored row has its own `y` as its limit.

    `censored` is −1 where the value is at most `y`, and 1 where it is at least `y`.
    """
    lower = np.where(censored < 0, y, -np.inf) if (censored < 0).any() else None
    upper = np.where(censored > 0, y, np.inf) if (censored > 0).any() else None
    pm.Censored(name, _DISTRIBUTIONS[distribution](**arguments), lower, upper, observed=y)
