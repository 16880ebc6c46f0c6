"""Generate random PyMC models, and compare gpppl's analysis of each with PyMC's own density.

    python benchmarks/model_grammar.py 2000

A model must either take the fast path with PyMC's log density and gradient, or fall back to PyMC.
The reference is `pytensor.function` with the Python linker, which shares no code with gpppl's
graph interpreter.
"""

import argparse
import gc
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import scipy.linalg
import scipy.sparse
from pymc.distributions import transforms
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable

import gpppl
from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.crosscheck import compute_analyzed_log_density, compute_weight_gradient
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.analysis.variables import VariableMap
from gpppl.posterior.trace import Trace
from gpppl.solvers.base import CovarianceOperator
from gpppl.utils.errors import AnalysisError, UnsupportedModelError
from gpppl.utils.types import Array

type Status = Literal["fast path", "hand-over", "crash", "mismatch"]

ROW_COUNT = 6
TOLERANCE = 1e-4
DIFFERENCE_STEP = 1e-4
cov = pm.gp.cov
sigmoid = pt.sigmoid


class ModelBuilder:
    """The random choices and the data of one model."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.choices: list[str] = []
        self.X = (np.arange(ROW_COUNT) + rng.uniform(0, 0.5, ROW_COUNT))[:, None]
        self.covariates = rng.normal(0, 0.3, (ROW_COUNT, 2))
        self.groups = rng.integers(0, 3, ROW_COUNT)
        self.has_missing_value = rng.random() < 0.2
        self.observations = {
            "real": rng.normal(size=ROW_COUNT),
            "positive": rng.uniform(0.5, 2.0, ROW_COUNT),
            "unit": rng.uniform(0.1, 0.9, ROW_COUNT),
            "binary": rng.integers(0, 2, ROW_COUNT),
            "count": rng.integers(0, 3, ROW_COUNT),
            "positive count": rng.integers(1, 4, ROW_COUNT),
            "nonnegative": np.maximum(rng.normal(0.5, 1, ROW_COUNT), 0.0),
        }

    def choose_rule[T](self, rules: Mapping[str, T]) -> T:
        self.choices.append(key := list(rules)[self.rng.integers(len(rules))])
        return rules[key]

    def create_name(self) -> str:
        self.choices.append(name := f"v{len(self.choices)}")
        return name

    def create_positive(self) -> Variable | float:
        if self.rng.random() < 0.55:
            return self.rng.uniform(0.6, 1.2)
        return self.choose_rule(POSITIVE_PRIORS)(self, self.create_name())

    def create_real(self) -> Variable:
        return self.choose_rule(REAL_PRIORS)(self.create_name())

    def create_probability(self) -> Variable | float:
        return pm.Beta(self.create_name(), 3, 2) if self.rng.random() < 0.5 else 0.7

    def create_cutpoints(self) -> Variable:
        return pm.Normal(self.create_name(), [-1.0, 1.0], transform=transforms.ordered)

    def create_pymc_kernel(self) -> cov.Covariance:
        return self.choose_rule(PYMC_KERNELS)(self, self.create_positive())

    def create_gp(self) -> Variable:
        return self.choose_rule(PROCESSES)(self, self.create_name())

    def get_observations(self, support: str) -> Array:
        is_missing = self.has_missing_value & (np.arange(ROW_COUNT) == 2)
        values = self.observations[support]
        return np.ma.masked_array(values, is_missing) if self.has_missing_value else values


POSITIVE_PRIORS: dict[str, Callable[[ModelBuilder, str], Variable]] = {
    "LogNormal": lambda b, name: pm.LogNormal(name, 0, 0.4),
    "HalfNormal": lambda b, name: pm.HalfNormal(name),
    "Gamma": lambda b, name: pm.Gamma(name, 4, 4),
    "InverseGamma": lambda b, name: pm.InverseGamma(name, 5, 4),
    "HalfFlat": lambda b, name: pm.HalfFlat(name),
    "Uniform": lambda b, name: pm.Uniform(name, 0.5, 1.5),
    "TruncatedNormal": lambda b, name: pm.TruncatedNormal(name, 1, 0.5, lower=0.2, upper=1.8),
    "Truncated": lambda b, name: pm.Truncated(name, pm.Exponential.dist(1), lower=0.3, upper=2),
    "Interpolated": lambda b, name: pm.Interpolated(name, np.arange(1, 4) / 2, np.arange(1.0, 4)),
    "no transform": lambda b, name: pm.Exponential(name, 1, default_transform=None),
    "log transform": lambda b, name: pm.Normal(name, 1, 0.5, transform=transforms.log),
    "softplus": lambda b, name: pm.HalfNormal(name, default_transform=transforms.log_exp_m1),
    "simplex": lambda b, name: 2 * pm.Dirichlet(name, [3.0, 3.0])[0],
    "hierarchy": lambda b, name: pm.LogNormal(name, 0.2 * b.create_real(), 0.3),
    "random bound": lambda b, name: pm.Uniform(name, 0.4, 1 + pm.HalfNormal(b.create_name())),
    "Deterministic": lambda b, name: pm.Deterministic(name, pt.exp(0.2 * b.create_real())),
    "Data": lambda b, name: pm.Data(name, 0.9),
}
REAL_PRIORS: dict[str, Callable[[str], Variable]] = {
    "Normal": lambda name: pm.Normal(name, 0.1, 0.5),
    "StudentT": lambda name: pm.StudentT(name, nu=4, sigma=0.5),
    "Laplace": lambda name: pm.Laplace(name, 0, 0.5),
    "Flat": pm.Flat,
    "VonMises": lambda name: pm.VonMises(name, 0, 2),
    "ZeroSumNormal": lambda name: pm.ZeroSumNormal(name, shape=3)[0],
    "NormalMixture": lambda name: pm.NormalMixture(name, [0.5, 0.5], [-0.2, 0.3], 0.5),
}
PYMC_KERNELS: dict[str, Callable[[ModelBuilder, Variable | float], cov.Covariance]] = {
    "cov.ExpQuad": lambda b, ls: cov.ExpQuad(1, ls),
    "cov.Matern12": lambda b, ls: cov.Matern12(1, ls),
    "cov.Matern32": lambda b, ls: cov.Matern32(1, ls_inv=ls),
    "cov.Matern52": lambda b, ls: b.create_positive() ** 2 * cov.Matern52(1, ls),
    "cov.Exponential": lambda b, ls: cov.Exponential(1, ls),
    "cov.RatQuad": lambda b, ls: cov.RatQuad(1, b.create_positive(), ls),
    "cov.Periodic": lambda b, ls: cov.Periodic(1, period=7 + b.create_positive(), ls=0.5 * ls),
    "cov.Cosine": lambda b, ls: cov.Cosine(1, 4 * ls) * cov.Matern32(1, 1.0),
    "cov.Linear": lambda b, ls: 0.1 * cov.Linear(1, c=3.0) + cov.Matern32(1, ls),
    "cov.Polynomial": lambda b, ls: 0.01 * cov.Polynomial(1, 3.0, 2, ls) + cov.Matern32(1, 1.0),
    "cov.Constant": lambda b, ls: cov.Matern52(1, ls) + cov.Constant(b.create_positive()),
    "cov.Gibbs": lambda b, ls: cov.Gibbs(1, lambda x, a: a + 0.02 * x, args=ls),
    "cov.WarpedInput": lambda b, ls: cov.WarpedInput(
        1, cov.Matern32(1, 1.0), lambda x, a: x + a * pt.tanh(x), args=ls
    ),
    "cov.ScaledCov": lambda b, ls: cov.ScaledCov(
        1, cov.Matern32(1, 1.0), lambda x, a: a + 0.02 * x, args=ls
    ),
    "cov.WrappedPeriodic": lambda b, ls: cov.WrappedPeriodic(cov.Matern32(1, ls), period=8.0),
    "cov.Circular": lambda b, ls: cov.Circular(1, period=8.0, tau=4 + ls),
    "cov.Coregion": lambda b, ls: cov.Coregion(
        1, W=np.full((ROW_COUNT, 1), 0.5), kappa=ls * np.ones(ROW_COUNT)
    ),
    "cov.Exponentiated": lambda b, ls: cov.Matern52(1, ls) ** 2,
}
GPPPL_KERNELS: dict[str, Callable[[ModelBuilder, Variable | float], object]] = {
    "ExpQuad": lambda b, ls: b.create_positive() ** 2 * gpppl.ExpQuad(ls=ls),
    "sum": lambda b, ls: gpppl.Matern12(ls=ls) + 0.1 * gpppl.Linear(c=3.0),
    "product": lambda b, ls: gpppl.Matern32(ls=ls) * gpppl.Periodic(period=3.0, ls=1.0),
    "Hilbert": lambda b, ls: gpppl.Hilbert(gpppl.Matern52(ls=ls), b.X, 4),
    "Bumps": lambda b, ls: gpppl.Bumps([1.0, 3.0, 5.0], ls),
    "Inducing": lambda b, ls: gpppl.Inducing(gpppl.Matern52(ls=ls), [1.0, 3.0, 5.0]),
    "Custom": lambda b, ls: gpppl.Custom(lambda x, z, ls: np.exp(-np.abs(x - z.T) / ls), ls=ls),
}
PROCESSES: dict[str, Callable[[ModelBuilder, str], Variable]] = {
    "GP": lambda b, name: gpppl.GP(name, b.X, b.choose_rule(GPPPL_KERNELS)(b, b.create_positive())),
    "GP of pm.gp.cov": lambda b, name: gpppl.GP(name, b.X, b.create_pymc_kernel()),
    "GP with a mean": lambda b, name: gpppl.GP(
        name, b.X.round(), b.create_pymc_kernel(), mean=b.create_real() * b.covariates[:, 0]
    ),
    "GP with ties": lambda b, name: gpppl.GP(
        name, b.groups, gpppl.Matern32(ls=b.create_positive())
    ),
    "Latent": lambda b, name: pm.gp.Latent(cov_func=b.create_pymc_kernel()).prior(name, b.X),
    "centred Latent": lambda b, name: pm.gp.Latent(
        cov_func=b.create_pymc_kernel() + cov.WhiteNoise(0.1)
    ).prior(name, b.X, reparameterize=False),
    "HSGP": lambda b, name: pm.gp.HSGP(
        m=[4], c=2.0, cov_func=cov.Matern52(1, b.create_positive())
    ).prior(name, b.X),
    "weights": lambda b, name: b.covariates @ pm.Normal(name, 0.1, b.create_positive(), shape=2),
}


def add_potential(builder: ModelBuilder, f: Variable) -> Variable:
    pm.Potential(builder.create_name(), -(builder.create_real() ** 2))
    return f


def add_conditional_offset(builder: ModelBuilder, f: Variable) -> Variable:
    offset = builder.create_real()
    return f + pytensor.ifelse(offset > 0, offset, 2 * offset)


def add_sparse_effects(builder: ModelBuilder, f: Variable) -> Variable:
    design = pytensor.sparse.as_sparse(scipy.sparse.csr_matrix(np.eye(3)[builder.groups]))
    return f + pytensor.sparse.dot(design, pm.Normal(builder.create_name(), shape=3))


PREDICTORS: dict[str, Callable[[ModelBuilder, Variable], Variable]] = {
    "f": lambda b, f: f,
    "intercept": lambda b, f: b.create_real() + f,
    "slopes": lambda b, f: f - b.covariates @ pm.Normal(b.create_name(), shape=2),
    "group effects": lambda b, f: (
        f + b.create_positive() * pm.Normal(b.create_name(), shape=3)[b.groups]
    ),
    "exposure": lambda b, f: f + pm.Data(b.create_name(), b.covariates[:, 1]),
    "indexed": lambda b, f: f[b.groups],
    "reversed": lambda b, f: f[::-1],
    "scaled": lambda b, f: f / b.create_positive(),
    "varying slope": lambda b, f: f * b.covariates[:, 0],
    "link": lambda b, f: pt.tanh(f) + b.create_real(),
    "two GPs": lambda b, f: f + b.create_gp(),
    "potential": add_potential,
    "ifelse": add_conditional_offset,
    "sparse design": add_sparse_effects,
    "cumulative sum": lambda b, f: 0.5 * pt.cumsum(f),
    "product of GPs": lambda b, f: f * b.create_gp(),
    "discrete offset": lambda b, f: f + 0.1 * pm.Bernoulli(b.create_name(), 0.5),
}

# Each entry gives the support of y, and the distribution's parameters for the predictor f.
type ParameterRule = Callable[[ModelBuilder, Variable], dict[str, object]]


def make_location_rule(location: str, scale: str, **constants: object) -> ParameterRule:
    return lambda b, f: {location: f, scale: b.create_positive(), **constants}


def make_scale_rule(scale: str, *random_parameters: str, **constants: object) -> ParameterRule:
    return lambda b, f: {
        scale: pt.exp(f),
        **{x: b.create_positive() for x in random_parameters},
        **constants,
    }


def add_zero_inflation(rule: ParameterRule) -> ParameterRule:
    return lambda b, f: {"psi": b.create_probability(), **rule(b, f)}


def evaluate_custom_logp(value: Variable, f: Variable) -> Variable:
    return -pt.sqrt(1 + (value - f) ** 2)


LIKELIHOODS: dict[str, tuple[str, ParameterRule]] = {
    "AsymmetricLaplace": ("real", make_location_rule("mu", "b", kappa=1.5)),
    "Beta": ("unit", lambda b, f: {"mu": sigmoid(f), "nu": 2 + b.create_positive()}),
    "Cauchy": ("real", make_location_rule("alpha", "beta")),
    "ChiSquared": ("positive", make_scale_rule("nu")),
    "ExGaussian": ("real", make_location_rule("mu", "sigma", nu=0.8)),
    "Exponential": ("positive", make_scale_rule("lam")),
    "Gamma": ("positive", make_scale_rule("mu", "sigma")),
    "Gumbel": ("real", make_location_rule("mu", "beta")),
    "HalfCauchy": ("positive", make_scale_rule("beta")),
    "HalfNormal": ("positive", make_scale_rule("sigma")),
    "HalfStudentT": ("positive", make_scale_rule("sigma", "nu")),
    "InverseGamma": ("positive", make_scale_rule("beta", "alpha")),
    "Kumaraswamy": ("unit", make_scale_rule("a", "b")),
    "Laplace": ("real", make_location_rule("mu", "b")),
    "LogNormal": ("positive", make_location_rule("mu", "sigma")),
    "Logistic": ("real", make_location_rule("mu", "s")),
    "LogitNormal": ("unit", make_location_rule("mu", "sigma")),
    "Moyal": ("real", make_location_rule("mu", "sigma")),
    "Normal": ("real", make_location_rule("mu", "sigma")),
    "Normal by precision": ("real", make_location_rule("mu", "tau")),
    "Normal with noise per row": (
        "real",
        lambda b, f: {"mu": f, "sigma": b.create_positive() * np.exp(b.covariates[:, 0])},
    ),
    "Normal with f in the noise": ("real", lambda b, f: {"mu": f, "sigma": pt.exp(0.3 * f)}),
    "Pareto": ("positive", make_scale_rule("alpha", m=0.4)),
    "Rice": ("positive", make_scale_rule("nu", "sigma")),
    "SkewNormal": ("real", make_location_rule("mu", "sigma", alpha=2.0)),
    "SkewStudentT": ("real", make_location_rule("mu", "sigma", a=3.0, b=2.0)),
    "StudentT": ("real", make_location_rule("mu", "sigma", nu=4.0)),
    "Triangular": ("unit", lambda b, f: {"lower": 0.0, "upper": 1.0, "c": sigmoid(f)}),
    "TruncatedNormal": ("real", make_location_rule("mu", "sigma", lower=-40.0)),
    "TruncatedNormal on an interval": (
        "unit",
        make_location_rule("mu", "sigma", lower=0.0, upper=1.0),
    ),
    "Uniform": ("unit", lambda b, f: {"lower": 0.0, "upper": 1 + pt.exp(f)}),
    "VonMises": ("unit", make_location_rule("mu", "kappa")),
    "Wald": ("positive", make_scale_rule("mu", "lam")),
    "Weibull": ("positive", make_scale_rule("beta", "alpha")),
    "Bernoulli": ("binary", lambda b, f: {"logit_p": f}),
    "Bernoulli with a probit link": ("binary", lambda b, f: {"p": pm.math.invprobit(f)}),
    "BetaBinomial": ("count", make_scale_rule("alpha", "beta", n=4)),
    "Binomial": ("count", lambda b, f: {"n": 2 + b.groups, "p": sigmoid(f)}),
    "Categorical": ("count", lambda b, f: {"logit_p": f[:, None] * np.arange(3)}),
    "DiscreteUniform": ("count", lambda b, f: {"lower": 0, "upper": 3 + pt.floor(pt.exp(f))}),
    "DiscreteWeibull": ("count", lambda b, f: {"q": sigmoid(f), "beta": b.create_positive()}),
    "Geometric": ("positive count", lambda b, f: {"p": sigmoid(f)}),
    "HyperGeometric": ("count", lambda b, f: {"N": 20, "k": 5 + pt.floor(5 * sigmoid(f)), "n": 4}),
    "NegativeBinomial": ("count", make_scale_rule("mu", "alpha")),
    "OrderedLogistic": ("count", lambda b, f: {"eta": f, "cutpoints": b.create_cutpoints()}),
    "OrderedProbit": ("count", lambda b, f: {"eta": f, "cutpoints": b.create_cutpoints()}),
    "Poisson": ("count", make_scale_rule("mu")),
    "HurdleGamma": ("nonnegative", add_zero_inflation(make_scale_rule("beta", "alpha"))),
    "HurdleLogNormal": ("nonnegative", add_zero_inflation(make_location_rule("mu", "sigma"))),
    "HurdleNegativeBinomial": ("count", add_zero_inflation(make_scale_rule("mu", alpha=2.0))),
    "HurdlePoisson": ("count", add_zero_inflation(make_scale_rule("mu"))),
    "Mixture": (
        "real",
        lambda b, f: {
            "w": pm.Dirichlet(b.create_name(), [3.0, 1.0]),
            "comp_dists": [pm.Normal.dist(f, 0.5), pm.Laplace.dist(f, b.create_positive())],
        },
    ),
    "NormalMixture": ("real", lambda b, f: {"w": [0.8, 0.2], "mu": f[:, None], "sigma": [0.5, 2]}),
    "ZeroInflatedBinomial": ("count", add_zero_inflation(lambda b, f: {"n": 4, "p": sigmoid(f)})),
    "ZeroInflatedNegativeBinomial": ("count", add_zero_inflation(make_scale_rule("mu", "alpha"))),
    "ZeroInflatedPoisson": ("count", add_zero_inflation(make_scale_rule("mu"))),
    "ZeroInflatedPoisson with f in psi": ("count", lambda b, f: {"psi": sigmoid(f), "mu": 1.5}),
    "Censored": (
        "nonnegative",
        lambda b, f: {"dist": pm.Normal.dist(f, b.create_positive()), "lower": 0, "upper": None},
    ),
    "Truncated": ("positive", lambda b, f: {"dist": pm.Logistic.dist(f, 1.0), "lower": 0.1}),
}
SPECIAL_LIKELIHOODS = ["CustomDist", "pm.gp.Marginal", "noise-free GP"]
LIKELIHOOD_NAMES = [*LIKELIHOODS, *SPECIAL_LIKELIHOODS]


def build_model(seed: int, drop_missing_rows: bool = False) -> tuple[pm.Model, list[str]]:
    """Return the model for `seed` and its rule names. Consecutive seeds cycle the likelihood.

    `drop_missing_rows` applies to `pm.gp.Marginal`, whose density PyMC can't split by row.
    """
    builder = ModelBuilder(seed)
    likelihood = LIKELIHOOD_NAMES[seed % len(LIKELIHOOD_NAMES)]
    with pm.Model() as model:
        if likelihood == "pm.gp.Marginal":
            y = builder.get_observations("real")
            rows = ~np.ma.getmaskarray(y) | (not drop_missing_rows)
            mean = pm.gp.mean.Constant(builder.create_real())
            process = pm.gp.Marginal(mean_func=mean, cov_func=builder.create_pymc_kernel())
            y = np.ma.filled(y[rows], np.nan)
            process.marginal_likelihood("y", builder.X[rows], y, sigma=builder.create_positive())
        elif likelihood == "noise-free GP":
            kernel = builder.create_pymc_kernel()
            y = builder.observations["real"]
            gpppl.GP("y", builder.X, kernel, mean=builder.create_real(), observed=y)
        else:
            f = builder.choose_rule(PREDICTORS)(builder, builder.create_gp())
            if likelihood == "CustomDist":
                y = builder.observations["real"]
                pm.CustomDist("y", f, logp=evaluate_custom_logp, observed=y)
            else:
                support, rule = LIKELIHOODS[likelihood]
                distribution = getattr(pm, likelihood.split()[0])
                distribution("y", **rule(builder, f), observed=builder.get_observations(support))
    return model, [likelihood, *(x for x in builder.choices if not re.fullmatch(r"v\d+", x))]


class ReferenceDensity:
    """PyMC's log density, without the terms of missing values, and its gradient."""

    def __init__(self, model: pm.Model) -> None:
        self._inputs = model.value_vars
        variables = model.basic_RVs + model.potentials
        terms = zip(variables, model.logp(variables, sum=False), strict=True)
        total = pt.add(*(term.sum() for x, term in terms if x.name != "y_unobserved"))
        self._names = [x.name for x in self._inputs if not x.name.startswith("y_unobserved")]
        differentiated = [x for x in self._inputs if x.name in self._names]
        gradients = pytensor.grad(total, differentiated, disconnected_inputs="ignore")
        mode = pytensor.compile.Mode(linker="py", optimizer=None)
        self._function = pytensor.function(
            self._inputs, [total, *gradients], mode=mode, on_unused_input="ignore"
        )

    def evaluate_density(self, point: Mapping[str, Array]) -> tuple[float, dict[str, Array]]:
        try:
            value, *gradients = self._function(*(point[x.name] for x in self._inputs))
        except ParameterValueError:
            return -np.inf, {}
        return float(value), dict(zip(self._names, gradients, strict=True))


class AnalyzedDensity:
    """gpppl's log density, as a function of PyMC's value variables."""

    def __init__(self, latent_model: LatentGaussianModel) -> None:
        self.latent_model = latent_model
        self._variables = VariableMap(latent_model)
        value_variables = latent_model.model.rvs_to_values
        self.hyperparameter_names = [value_variables[rv].name for rv in latent_model.hyper.rvs]
        self.latent_names = [value_variables[b.rv].name for b in self._variables.blocks]

    def draw_point(self, rng: np.random.Generator) -> dict[str, Array]:
        latent_model = self.latent_model
        hyper = self.latent_model.hyper
        theta = hyper.start + rng.normal(0, 0.15, len(hyper.start))
        values = [x[0] for x in hyper.split_vector(theta[None])]
        values += [
            rng.normal(0, 0.3, np.shape(latent_model.start[b.rv])) for b in self._variables.blocks
        ]
        point = dict(zip(self.hyperparameter_names + self.latent_names, values, strict=True))
        return point | {
            latent_model.model.rvs_to_values[x].name: latent_model.start[x]
            for x in latent_model.imputed
        }

    def evaluate_density(self, point: Mapping[str, Array]) -> tuple[float, Array]:
        """Return the log density, and the gradient in the flattened latent variables."""
        theta, operator, weights, jacobian = self._transform_point(point)
        value = compute_analyzed_log_density(self.latent_model, theta, operator, weights)
        if not self.latent_names:
            return value, np.empty(0)
        gradient = compute_weight_gradient(self.latent_model, theta, operator, weights)
        return value + np.linalg.slogdet(jacobian)[1], jacobian @ gradient

    def build_draw(self, point: Mapping[str, Array]) -> dict[str, Array]:
        """Return the posterior variables that `sample` would store for `point`."""
        theta, operator, weights, _ = self._transform_point(point)
        trace = Trace(self.latent_model, None, 1)
        arrays = {"theta": theta}
        if self.latent_names:
            arrays |= trace.record_draws(operator, weights, operator.multiply_root(weights))
        arrays = {name: x[None, None] for name, x in arrays.items()}
        return trace.compute_posterior(arrays, np.random.default_rng(0))

    def _transform_point(
        self, point: Mapping[str, Array]
    ) -> tuple[Array, CovarianceOperator, Array, Array]:
        latent_model = self.latent_model
        theta = np.concatenate([[], *(np.ravel(point[x]) for x in self.hyperparameter_names)])
        values = latent_model.hyper.evaluate_prior(theta[None])[1]
        operator = latent_model.solver.build_operator(latent_model.bind_kernels(1, values)[0])
        weights = [np.empty(0)]
        jacobians = []
        for block, part, name in zip(
            self._variables.blocks, operator.parts, self.latent_names, strict=False
        ):
            steps = np.vstack([np.zeros(part.size), np.eye(part.size)])
            shifted = point[name] + steps.reshape(-1, *point[name].shape)
            mapped = np.array(
                [self._variables.compute_weights(block, values, x[None], part) for x in shifted]
            )
            weights.append(mapped[0])
            jacobians.append(mapped[1:] - mapped[0])
        return theta, operator, np.concatenate(weights), scipy.linalg.block_diag(*jacobians)


def compute_directional_derivative(
    function: Callable[[Mapping[str, Array]], tuple[float, object]],
    point: Mapping[str, Array],
    direction: Mapping[str, Array],
) -> float:
    above, below = (
        function(
            {
                name: x + step * direction[name] if name in direction else x
                for name, x in point.items()
            }
        )[0]
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    return (above - below) / (2 * DIFFERENCE_STEP)


def find_mismatch(
    latent_model: LatentGaussianModel, reference_model: pm.Model, seed: int
) -> str | None:
    """Compare the values, and the derivatives along a random direction of θ and of the weights."""
    rng = np.random.default_rng(seed)
    analyzed = AnalyzedDensity(latent_model)
    reference = ReferenceDensity(reference_model)
    point = analyzed.draw_point(rng)
    actual, latent_gradient = analyzed.evaluate_density(point)
    expected, gradients = reference.evaluate_density(point)
    if not np.isclose(actual, expected, rtol=TOLERANCE / 10, atol=TOLERANCE) or np.isinf(expected):
        return f"log density {actual}; PyMC gives {expected}"
    for names in filter(None, (analyzed.hyperparameter_names, analyzed.latent_names)):
        direction = {name: rng.normal(0, 0.3, point[name].shape) for name in names}
        if names is analyzed.latent_names:
            actual = latent_gradient @ np.concatenate([x.ravel() for x in direction.values()])
        else:
            actual = compute_directional_derivative(analyzed.evaluate_density, point, direction)
        expected = sum(np.sum(gradients[name] * direction[name]) for name in names)
        if not np.isfinite(expected):
            expected = compute_directional_derivative(reference.evaluate_density, point, direction)
        if not np.isclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
            return f"derivative in {names} {actual}; PyMC gives {expected}"
    stored = analyzed.build_draw(point)
    if set(stored) != {x.name for x in latent_model.model.unobserved_RVs}:
        return f"a draw holds {sorted(stored)}"
    return None


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str
    rules: list[str]


def check_model(seed: int) -> Outcome:
    # Inner graphs take the default mode, which would compile them with Numba.
    with (
        pytensor.config.change_flags(mode="FAST_COMPILE"),
        warnings.catch_warnings(action="ignore"),
    ):
        model, rules = build_model(seed)
        is_joint = rules[0] == "pm.gp.Marginal"
        reference_model = build_model(seed, drop_missing_rows=True)[0] if is_joint else model
        try:
            mismatch = find_mismatch(analyze_model(model), reference_model, seed)
        except AnalysisError as error:
            return Outcome("crash", repr(error.__cause__), rules)
        except UnsupportedModelError as reason:
            return Outcome("hand-over", summarize_reason(str(reason)), rules)
        except Exception as error:
            return Outcome("crash", repr(error), rules)
    return Outcome("mismatch", mismatch, rules) if mismatch else Outcome("fast path", "", rules)


def summarize_reason(reason: str) -> str:
    """Return the first sentence, without generated variable names."""
    sentence = reason.partition(". ")[0].replace("y_observed", "y")
    return re.sub(r"v\d+\w*( and v\d+\w*)*", "NAME", sentence)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check gpppl's analysis of random PyMC models.")
    parser.add_argument("model_count", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    # Building graphs allocates many objects, which would trigger frequent garbage collection.
    gc.set_threshold(200_000)
    statuses = Counter[str]()
    reasons = Counter[str]()
    try:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.model_count):
            outcome = check_model(seed)
            statuses[outcome.status] += 1
            if outcome.status == "hand-over":
                reasons[outcome.detail] += 1
            elif outcome.status != "fast path":
                print(f"seed {seed}: {outcome}", flush=True)
    finally:
        for status in ("fast path", "crash", "mismatch", "hand-over"):
            print(f"{statuses[status]:6} {status}")
        for reason, count in reasons.most_common():
            print(f"{count:10} {reason}")
    raise SystemExit(bool(statuses["crash"] or statuses["mismatch"]))


if __name__ == "__main__":
    main()
