"""The distribution of a new observation given f: its moments, quantiles and random draws.

Parameter values have a row per posterior draw, and a column per input or one for all inputs.
A summary of one input is a deterministic function of that input's parameters alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import WeibullBetaRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pytensor.graph import Op, Variable
from scipy.special import betainc, gammaincinv, ndtr, pdtr, pdtrc

from gpppl.graph.affine import strip_broadcasts
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, Rng

if TYPE_CHECKING:
    from scipy.stats import rv_continuous, rv_discrete

_RATE_STRATUM_COUNT = 96
_MAX_BISECTIONS = 64
_SYMMETRIC_FAMILIES = ("normal", "t", "cauchy", "laplace", "logistic")


class ScipyForm(NamedTuple):
    """A `scipy.stats` distribution, and the indexes of its arguments among an Op's parameters."""

    name: str
    shapes: tuple[int, ...]
    location: int | None = None
    scale: int | None = None


_SCIPY_FORMS = {
    "normal": ScipyForm("norm", (), 0, 1),
    "t": ScipyForm("t", (0,), 1, 2),
    "skewstudentt": ScipyForm("jf_skew_t", (0, 1), 2, 3),
    "cauchy": ScipyForm("cauchy", (), 0, 1),
    "laplace": ScipyForm("laplace", (), 0, 1),
    "logistic": ScipyForm("logistic", (), 0, 1),
    "gumbel": ScipyForm("gumbel_r", (), 0, 1),
    "moyal": ScipyForm("moyal", (), 0, 1),
    "halfnormal": ScipyForm("halfnorm", (), 0, 1),
    "lognormal": ScipyForm("lognorm", (1,), None, 0),
    "exponential": ScipyForm("expon", (), None, 0),
    "gamma": ScipyForm("gamma", (0,), None, 1),
    "invgamma": ScipyForm("invgamma", (0,), None, 1),
    "weibull": ScipyForm("weibull_min", (0,), None, 1),
    "pareto": ScipyForm("pareto", (0,), None, 1),
    "beta": ScipyForm("beta", (0, 1)),
    "bernoulli": ScipyForm("bernoulli", (0,)),
    "binomial": ScipyForm("binom", (0, 1)),
    "beta_binomial": ScipyForm("betabinom", (0, 1, 2)),
    "geometric": ScipyForm("geom", (0,)),
}


def make_uniforms(count: int, seed: int) -> Array:
    """Return a column of stratified uniforms, in an order that `seed` fixes."""
    return (np.random.default_rng(seed).permutation(count)[:, None] + 0.5) / count


def compute_sample_interval(draws: Array, tail: float) -> tuple[Array, Array]:
    """Return the quantiles `tail` and 1 - `tail` of each column of `draws`."""
    ordered = np.sort(np.ascontiguousarray(draws.T), axis=1)
    edge = int(tail * len(draws))
    return ordered[:, edge], ordered[:, -1 - edge]


class Observation(ABC):
    """The distribution of y, as a function of its parameters."""

    parameters: list[Variable]
    """Scalars, or vectors with an entry per row. Each method takes their values."""
    has_exact_moments = True
    """Whether `compute_moments` gives each draw's own mean, and not a random value of y."""

    @property
    def center(self) -> Variable | None:
        """The parameter about which y is symmetric, if there is one."""
        return None

    @abstractmethod
    def simulate_values(self, values: Sequence[Array], shape: tuple[int, ...], rng: Rng) -> Array:
        """Return independent draws of y, with this `shape`."""

    @abstractmethod
    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        """Return the mean and variance given each draw; NaN or inf where they don't exist."""

    @abstractmethod
    def draw_with_common_seed(self, values: Sequence[Array], seed: int) -> Array:
        """Return a value for each draw, using the same random numbers at every input."""

    def compute_interval(self, values: Sequence[Array], tail: float) -> tuple[Array, Array]:
        """Return the quantiles `tail` and 1 - `tail` of y at each input."""
        return compute_sample_interval(self.draw_with_common_seed(values, seed=1), tail)

    @abstractmethod
    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        """Return P(y > `threshold`) given each draw, or raise `UnsupportedModelError`."""


class Family(Observation):
    """Any Op that NumPy can draw from. Its moments are those of draws with a fixed seed."""

    has_exact_moments = False

    def __init__(self, op: Op, parameters: list[Variable]) -> None:
        self.op = op
        self.parameters = parameters

    def simulate_values(self, values: Sequence[Array], shape: tuple[int, ...], rng: Rng) -> Array:
        return self.op.rng_fn(rng, *values, shape)

    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        draws = self.draw_with_common_seed(values, seed=1)
        return draws, np.zeros((1, 1))

    def draw_with_common_seed(self, values: Sequence[Array], seed: int) -> Array:
        columns = [x.T for x in np.broadcast_arrays(*values)]
        draws = [
            self.simulate_values(
                parameter_values, parameter_values[0].shape, np.random.default_rng(seed)
            )
            for parameter_values in zip(*columns, strict=True)
        ]
        return np.array(draws).T

    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        raise UnsupportedModelError(
            f"survival_at needs y's CDF, which gpppl lacks for the {self.op.name} distribution. "
            "Count the draws of y from gpppl.draw instead."
        )


class ScipyFamily(Family):
    """A family with moments in closed form."""

    has_exact_moments = True

    def __init__(self, op: Op, parameters: list[Variable]) -> None:
        super().__init__(op, parameters)
        self.form = _SCIPY_FORMS[op.name]

    @property
    def center(self) -> Variable | None:
        if self.op.name not in _SYMMETRIC_FAMILIES or self.form.location is None:
            return None
        return self.parameters[self.form.location]

    def simulate_values(self, values: Sequence[Array], shape: tuple[int, ...], rng: Rng) -> Array:
        if hasattr(self.op, "rng_fn"):
            return super().simulate_values(values, shape, rng)
        distribution, shapes, location, scale = self._split_arguments(values)
        return location + scale * distribution.rvs(*shapes, size=shape, random_state=rng)

    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        distribution, shapes, location, scale = self._split_arguments(values)
        return distribution.sf((threshold - location) / scale, *shapes)

    def _split_arguments(
        self, values: Sequence[Array]
    ) -> tuple[rv_continuous | rv_discrete, list[Array], Array | float, Array | float]:
        # scipy.stats is slow to import, and exact Gaussian predictions don't need it.
        from scipy import stats

        form = self.form
        location = 0.0 if form.location is None else values[form.location]
        scale = 1.0 if form.scale is None else values[form.scale]
        if form.name == "lognorm":
            scale = np.exp(scale)
        return getattr(stats, form.name), [values[i] for i in form.shapes], location, scale

    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        distribution, shapes, location, scale = self._split_arguments(values)
        mean, variance = distribution.stats(*shapes, moments="mv")
        if self.form.name == "t":
            mean = np.where(shapes[0] > 1, mean, np.nan)
        return location + scale * mean, scale**2 * variance

    def draw_with_common_seed(self, values: Sequence[Array], seed: int) -> Array:
        # A quantile function is too slow to evaluate for each pair of a draw and an input.
        if not all(all(self.parameters[i].type.broadcastable) for i in self.form.shapes):
            return super().draw_with_common_seed(values, seed)
        distribution, shapes, location, scale = self._split_arguments(values)
        return location + scale * distribution.ppf(make_uniforms(len(values[0]), seed), *shapes)


class CountFamily(Family):
    """The Poisson, and the negative binomial, which is a gamma mixture of Poissons."""

    has_exact_moments = True

    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        if threshold < 0:
            return np.ones((1, 1))
        if len(values) == 1:
            return pdtrc(np.floor(threshold), values[0])
        size, probability = values
        return betainc(np.floor(threshold) + 1, size, 1 - probability)

    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        if len(values) == 1:
            return values[0], values[0]
        size, probability = values
        mean = size * (1 - probability) / probability
        return mean, mean / probability

    def compute_interval(self, values: Sequence[Array], tail: float) -> tuple[Array, Array]:
        rates = values[0]
        if len(values) == 2:
            size, probability = values
            gammas = gammaincinv(size, make_uniforms(len(size), seed=1))
            rates = gammas * (1 - probability) / probability
        ordered = np.sort(np.ascontiguousarray(rates.T), axis=1)
        # The strata are narrowest in the tails, where the interval ends.
        levels = ndtr(np.linspace(-4.5, 4.5, _RATE_STRATUM_COUNT + 1))
        edges = np.unique(np.rint(levels * len(rates)).astype(int))
        nodes = ordered[:, (edges[:-1] + edges[1:] - 1) // 2]
        weights = np.diff(edges) / len(rates)
        return (
            _find_poisson_quantile(nodes, weights, tail),
            _find_poisson_quantile(nodes, weights, 1 - tail),
        )


def _find_poisson_quantile(rates: Array, weights: Array, level: float) -> Array:
    """Bisect the CDF of a mixture of Poissons, with a row of sorted `rates` per input."""
    rates = np.minimum(rates, 2.0**60)
    # Quantiles of the rate and tail bounds of the Poisson bracket the mixture's quantile.
    cumulative = np.cumsum(weights)
    low_rate = rates[:, np.searchsorted(cumulative, 0.5 * level)]
    high_rate = rates[:, np.searchsorted(cumulative[:-1], 0.5 + 0.5 * level)]
    exponent = -2 * np.log(0.5 * min(level, 1 - level))
    low = np.maximum(np.floor(low_rate - np.sqrt(exponent * low_rate)) - 1, -1)
    high = np.ceil(high_rate + np.sqrt(exponent * high_rate) + exponent)
    for _ in range(_MAX_BISECTIONS):
        if not (rows := np.flatnonzero(high - low > 1)).size:
            break
        middle = np.floor((low[rows] + high[rows]) / 2)
        is_reached = pdtr(middle[:, None], rates[rows]) @ weights >= level
        high[rows[is_reached]] = middle[is_reached]
        low[rows[~is_reached]] = middle[~is_reached]
    return high.astype(np.int64) if np.isfinite(high).all() else high


class PointMass(Observation):
    """A distribution with one possible value."""

    def __init__(self, value: Variable) -> None:
        self.parameters = [value]

    def simulate_values(self, values: Sequence[Array], shape: tuple[int, ...], rng: Rng) -> Array:
        return np.broadcast_to(values[0], shape)

    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        return values[0], np.zeros((1, 1))

    def draw_with_common_seed(self, values: Sequence[Array], seed: int) -> Array:
        return values[0]

    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        return (values[0] > threshold).astype(float)


class Mixture(Observation):
    """A finite mixture. Zero-inflated and categorical distributions have point masses."""

    def __init__(self, weights: Variable, components: list[Observation]) -> None:
        self.components = components
        self.has_exact_moments = all(component.has_exact_moments for component in components)
        self.parameters = [weights[..., index] for index in range(len(components))]
        self.parameters += [x for component in components for x in component.parameters]

    def _split_values(
        self, values: Sequence[Array]
    ) -> Iterator[tuple[Array, Observation, Sequence[Array]]]:
        start = len(self.components)
        for weight, component in zip(values[:start], self.components, strict=True):
            yield weight, component, values[start : start + len(component.parameters)]
            start += len(component.parameters)

    def _select_draws(
        self,
        values: Sequence[Array],
        uniforms: Array,
        draw: Callable[[Observation, Sequence[Array]], Array],
    ) -> Array:
        draws = np.zeros((1, 1), dtype=int)
        cumulative = np.zeros((1, 1))
        for weight, component, parameter_values in self._split_values(values):
            draws = np.where(uniforms >= cumulative, draw(component, parameter_values), draws)
            cumulative = cumulative + weight
        return draws

    def simulate_values(self, values: Sequence[Array], shape: tuple[int, ...], rng: Rng) -> Array:
        return self._select_draws(
            values,
            rng.random(shape),
            lambda component, parameter_values: component.simulate_values(
                parameter_values, shape, rng
            ),
        )

    def draw_with_common_seed(self, values: Sequence[Array], seed: int) -> Array:
        uniforms = make_uniforms(len(values[0]), seed)
        return self._select_draws(
            values,
            uniforms,
            lambda component, parameter_values: component.draw_with_common_seed(
                parameter_values, seed + 1
            ),
        )

    def compute_moments(self, values: Sequence[Array]) -> tuple[Array, Array]:
        terms = [
            (w, *part.compute_moments(parameter_values))
            for w, part, parameter_values in self._split_values(values)
        ]
        total_mean = sum(weight * mean for weight, mean, _ in terms)
        total_variance = sum(
            weight * (variance + (mean - total_mean) ** 2) for weight, mean, variance in terms
        )
        return np.asarray(total_mean), np.asarray(total_variance)

    def compute_survival(self, values: Sequence[Array], threshold: float) -> Array:
        terms = (
            weight * component.compute_survival(parameter_values, threshold)
            for weight, component, parameter_values in self._split_values(values)
        )
        return np.asarray(sum(terms))


class Categorical(Mixture):
    """The indices from 0 to `label_count` − 1. The first parameters are their probabilities."""

    def __init__(self, probabilities: Variable, label_count: int) -> None:
        indices = [pt.as_tensor(index, dtype="int64") for index in range(label_count)]
        super().__init__(probabilities, [PointMass(index) for index in indices])
        self.label_count = label_count


def make_normal(mean: Variable, sd: Variable) -> Observation:
    """Return the normal distribution with these parameter nodes."""
    return ScipyFamily(pt.random.basic.normal, [mean, sd])


def read_observation(
    rv: Variable, count_entries: Callable[[Variable], int], component: int | None = None
) -> Observation:
    """Describe `rv`'s distribution, or raise `UnsupportedModelError`.

    `count_entries` gives the length of a tensor's last axis. `component` selects one entry of
    `rv`'s last axis, where that axis holds a mixture's components.
    """
    op = rv.owner.op
    if isinstance(op, MixtureRV) and component is None:
        _, weights, *parts = rv.owner.inputs
        if len(parts) > 1:
            return Mixture(weights, [read_observation(part, count_entries) for part in parts])
        indices = range(count_entries(weights))
        return Mixture(weights, [read_observation(parts[0], count_entries, i) for i in indices])
    if not isinstance(op, DiracDeltaRV | WeibullBetaRV) and not hasattr(op, "rng_fn"):
        raise UnsupportedModelError("y's distribution can't be drawn from without compiling")
    parameters = [strip_broadcasts(x) for x in op.dist_params(rv.owner)]
    if op.name == "categorical" and component is None:
        return Categorical(parameters[0], count_entries(parameters[0]))
    if op.ndim_supp or any(op.ndims_params):
        raise UnsupportedModelError("y's distribution is multivariate, or has vector parameters")
    if component is not None:
        parameters = [x[..., component % x.shape[-1]] if x.ndim else x for x in parameters]
    if isinstance(op, DiracDeltaRV):
        return PointMass(parameters[0])
    if op.name in ("poisson", "negative_binomial"):
        return CountFamily(op, parameters)
    return (ScipyFamily if op.name in _SCIPY_FORMS else Family)(op, parameters)
