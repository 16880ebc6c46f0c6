"""Each ready-made likelihood against quadrature on two inputs, with SciPy's densities."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytest
from conftest import assert_mean, sample_model
from scipy import stats
from scipy.special import expit, roots_hermitenorm, roots_legendre

import gpppl

X = np.array([0.0, 0.0, 0.0, 1.0, 1.0, 1.0])
KERNEL = 0.8**2 * gpppl.ExpQuad(ls=1.0)
COVARIANCE = 0.8**2 * np.exp(-0.5 * np.array([[0.0, 1.0], [1.0, 0.0]]))
EXPOSURE = np.array([0.5, 2.0, 3.0, 1.0, 4.0, 0.7])
WEIGHTS = np.array([1.0, 2.0, 1.0, 3.0, 1.0, 2.0])
TRIALS = np.array([3, 8, 5, 1, 12, 6])
CENSORED = np.array([0, 1, -1, 1, 0, 0])
COUNTS = np.array([0, 5, 2, 0, 3, 0])
POSITIVE = np.array([0.9, 3.1, 2.2, 0.4, 1.3, 0.6])
LOG_MEDIAN = 0.7
LOG_SD = 0.4


@dataclass
class Case:
    likelihood: str
    y: np.ndarray
    build_distribution: Callable
    """Maps f, of shape (node, row), and the parameters to a frozen SciPy distribution."""
    parameter_names: tuple[str, ...] = ()
    arguments: dict = field(default_factory=dict)


@dataclass
class ZeroInflated:
    probability: float
    base: object

    def pmf(self, y):
        return self.probability * (y == 0) + (1 - self.probability) * self.base.pmf(y)

    def mean(self):
        return (1 - self.probability) * self.base.mean()


@dataclass
class Ordinal:
    f: np.ndarray
    width: float

    def pmf(self, y):
        cutpoints = np.array([-np.inf, -self.width / 2, self.width / 2, np.inf])
        return expit(cutpoints[y + 1] - self.f) - expit(cutpoints[y] - self.f)


def build_negative_binomial(mean, dispersion):
    return stats.nbinom(dispersion, dispersion / (dispersion + mean))


CASES = {
    "binomial": Case(
        "binomial",
        np.array([3, 6, 2, 0, 4, 1]),
        lambda f: stats.binom(TRIALS, expit(f)),
        arguments={"trials": TRIALS},
    ),
    "zero_inflated_poisson": Case(
        "zero_inflated_poisson",
        COUNTS,
        lambda f, p: ZeroInflated(p, stats.poisson(EXPOSURE * np.exp(f))),
        ("zero_probability",),
        {"exposure": EXPOSURE},
    ),
    "zero_inflated_negative_binomial": Case(
        "zero_inflated_negative_binomial",
        COUNTS,
        lambda f, k, p: ZeroInflated(p, build_negative_binomial(EXPOSURE * np.exp(f), k)),
        ("dispersion", "zero_probability"),
        {"exposure": EXPOSURE},
    ),
    "gamma": Case(
        "gamma",
        POSITIVE,
        lambda f, k: stats.gamma(k * WEIGHTS, scale=np.exp(f) / (k * WEIGHTS)),
        ("shape",),
        {"weights": WEIGHTS, "censored": CENSORED},
    ),
    "beta": Case(
        "beta",
        POSITIVE / 3.5,
        lambda f, k: stats.beta(k * WEIGHTS * expit(f), k * WEIGHTS * expit(-f)),
        ("precision",),
        {"weights": WEIGHTS},
    ),
    "weibull": Case(
        "weibull",
        POSITIVE,
        lambda f, k: stats.weibull_min(k, scale=np.exp(f)),
        ("shape",),
        {"censored": CENSORED},
    ),
    "ordinal": Case("ordinal", np.array([2, 2, 1, 0, 1, 0]), Ordinal, ("width",)),
    "weighted normal": Case(
        "normal",
        POSITIVE,
        lambda f, sigma: stats.norm(f, sigma / np.sqrt(WEIGHTS)),
        ("sigma",),
        {"weights": WEIGHTS},
    ),
    "censored poisson": Case(
        "poisson",
        COUNTS + 1,
        lambda f: stats.poisson(EXPOSURE * np.exp(f)),
        arguments={"exposure": EXPOSURE, "censored": CENSORED},
    ),
}


LOO_CASE_NAMES = ("binomial", "weighted normal", "censored poisson")
"""The others need costly refits, since six rows say little about their parameters."""


def build_prior_nodes(name):
    """Return the PyMC prior of a parameter, and its quadrature nodes and weights."""
    if name == "zero_probability":
        nodes, weights = roots_legendre(10)
        return pm.Beta.dist(1, 1), (nodes + 1) / 2, weights / 2
    nodes, weights = roots_hermitenorm(12)
    prior = pm.LogNormal.dist(LOG_MEDIAN, LOG_SD)
    return prior, np.exp(LOG_MEDIAN + LOG_SD * nodes), weights / weights.sum()


def compute_row_likelihoods(case, distribution):
    is_discrete = hasattr(distribution, "pmf")
    exact = distribution.pmf(case.y) if is_discrete else distribution.pdf(case.y)
    if "censored" not in case.arguments:
        return exact
    tails = [distribution.cdf(case.y), distribution.sf(case.y - is_discrete)]
    return np.select([CENSORED < 0, CENSORED > 0], tails, exact)


def integrate_posterior(case, covariance):
    """Return the nodes of f and θ, the joint mass (θ, f₀, f₁), and that without the first row."""
    f = np.linspace(-5.5, 5.5, 111)
    grid = np.stack(np.meshgrid(f, f, indexing="ij"), axis=-1)
    prior = stats.multivariate_normal(cov=covariance).pdf(grid) * (f[1] - f[0]) ** 2
    axes = [build_prior_nodes(name)[1:] for name in case.parameter_names]
    thetas = []
    masses = []
    for index in np.ndindex(*(len(nodes) for nodes, _ in axes)):
        thetas.append([nodes[i] for i, (nodes, _) in zip(index, axes, strict=True)])
        weight = np.prod([weights[i] for i, (_, weights) in zip(index, axes, strict=True)])
        rows = compute_row_likelihoods(case, case.build_distribution(f[:, None], *thetas[-1]))
        others = weight * prior * np.outer(rows[:, 1:3].prod(axis=1), rows[:, 3:].prod(axis=1))
        masses.append([others * rows[:, :1], others])
    joint, without_first_row = np.swapaxes(masses, 0, 1)
    return f, np.array(thetas), joint, without_first_row


@pytest.mark.parametrize("name", CASES)
def test_posterior_scores_and_predictions_match_quadrature(name):
    case = CASES[name]
    priors = {x: build_prior_nodes(x)[0] for x in case.parameter_names}
    if case.likelihood == "ordinal":
        priors["intercept"] = pm.Normal.dist(0, 0.5)
        model = gpppl.classification(X, case.y, KERNEL, likelihood="ordinal", priors=priors)
        covariance = COVARIANCE + 0.5**2
    else:
        model = gpppl.regression(
            X, case.y, KERNEL, mean=0, likelihood=case.likelihood, priors=priors, **case.arguments
        )
        covariance = COVARIANCE
    idata = sample_model(model, draws=300, chains=2, cores=1)
    f, thetas, joint, without_first_row = integrate_posterior(case, covariance)
    posterior = joint / joint.sum()

    for row, marginal in ((0, posterior.sum(axis=(0, 2))), (3, posterior.sum(axis=(0, 1)))):
        draws = idata.posterior["f"].values[..., row]
        assert_mean(draws, marginal @ f)
        assert_mean((draws - marginal @ f) ** 2, marginal @ (f - marginal @ f) ** 2)
    for parameter, nodes in zip(case.parameter_names, thetas.T, strict=True):
        assert_mean(idata.posterior[parameter].values, posterior.sum(axis=(1, 2)) @ nodes)

    evidence = gpppl.evidence(idata)
    assert evidence.log_evidence == pytest.approx(np.log(joint.sum()), abs=4 * evidence.mcse + 1e-3)
    if name in LOO_CASE_NAMES:
        # `loo` refines a row until its Monte Carlo error is 0.05.
        expected_elpd = np.log(joint.sum() / without_first_row.sum())
        assert gpppl.loo(idata).elpd_i.values[0] == pytest.approx(expected_elpd, abs=0.15)

    data = {x: values[0] for x, values in case.arguments.items() if x != "censored"}
    table = gpppl.predict(idata, [0.0], data=data)
    distributions = [case.build_distribution(f[:, None], *theta) for theta in thetas]
    if case.likelihood == "ordinal":
        column = "p[2]"
        values = np.array([x.pmf(2)[:, 0] for x in distributions])
    else:
        column = "f_mean" if case.likelihood == "normal" else "mu_mean"
        values = np.array([x.mean()[:, 0] for x in distributions])
    marginal = posterior.sum(axis=2)
    mean = np.sum(marginal * values)
    sd = np.sqrt(np.sum(marginal * (values - mean) ** 2))
    # The mixture has an effective size above 400.
    assert table[column].item() == pytest.approx(mean, abs=4 * sd / np.sqrt(400))
