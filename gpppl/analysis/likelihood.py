"""The interface of a likelihood: the distribution of y given the linear predictor and θ."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from pytensor.graph import Variable

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.observations import Observations, read_observations
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.interpreter import GraphFunction
from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers.space import ParameterSpace
from gpppl.samplers.target import Target
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, BoolArray, Rng

type Simulator = Callable[..., Array]


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """The distribution of each observed row, given its linear predictor and θ.

    Methods take `values`: for each hyperparameter, `count` constrained values along a first axis.
    `f` is the blocks' sum at the sites, of shape (..., site_count). `row_mask`, of shape
    (row_count,), is True in the rows to condition on; None selects all rows.
    """

    is_gaussian: ClassVar[bool]
    """Whether y is the predictor plus normal noise, so that f can be integrated out exactly."""

    observations: Observations
    predictor: LinearPredictor
    hyper: Hyperparameters
    known: dict[Variable, Array]
    """The value of each observed variable of the model."""

    @property
    def is_integrated(self) -> bool:
        """Whether the `pm.Model` itself has f integrated out, and so has no variable for it."""
        return self.predictor.node is None

    @property
    def observed_parts(self) -> list[Observations]:
        """Each observed variable that the predictor enters, in the order of the rows."""
        return [self.observations]

    @property
    def function_nodes(self) -> list[Variable | None]:
        """For each latent function, the model's node with its value in each row, if it has one."""
        return [self.predictor.node]

    @property
    def differenced_axes(self) -> list[int]:
        """The coordinates of θ in which the likelihood's gradient is a finite difference."""
        return []

    @abstractmethod
    def compute_row_log_densities(self, values: Sequence[Array], f: Array) -> Array:
        """Return log p(yᵢ | f, θ) for one θ, of shape (..., row_count)."""

    @abstractmethod
    def compute_site_gradient(self, values: Sequence[Array], f: Array) -> Array:
        """Return the gradient of log p(y | f, θ) for one θ and one `f`, of shape (site_count,)."""

    @abstractmethod
    def build_target(self, space: ParameterSpace, row_mask: BoolArray | None = None) -> Target:
        """Return the posterior given the rows in `row_mask`, for the samplers."""

    def build_fastest_target(self, space: ParameterSpace) -> Target:
        """Like `build_target`, with the same weights, but its f need not be that of the sites."""
        return self.build_target(space)

    @abstractmethod
    def describe_latent_sampler(self) -> str:
        """Return the clause about f that follows the sampler of θ in `gpppl.explain`."""

    def describe_distribution(self) -> str:
        """Return the variable's name, its distribution and its row counts."""
        observations = self.observations
        op = observations.distribution.owner.op
        family = getattr(op, "name", None) or type(op).__name__.removesuffix("RV")
        description = f"{observations.name}, {family}, {len(observations.y):,} observations"
        if observations.missing:
            description += f", {observations.missing.mask.sum():,} missing values imputed"
        return description

    def compute_residuals(self, count: int, values: Sequence[Array]) -> Array:
        """Return y minus the offset, of shape (count, row_count)."""
        return self.observations.y - self.predictor.compute_offsets(count, values)

    def compute_residuals_and_noise(
        self, count: int, values: Sequence[Array], row_mask: BoolArray | None = None
    ) -> tuple[Array, Array]:
        """Return each row's residual and noise variance. Requires `is_gaussian`."""
        raise TypeError(f"{self.observations.name} does not have Gaussian noise.")

    def bind_site_likelihoods(
        self, count: int, values: Sequence[Array], row_mask: BoolArray | None = None
    ) -> list[SiteLikelihood]:
        """Return the likelihood as a function of f, for each θ. Requires not `is_gaussian`."""
        raise TypeError(
            f"{self.observations.name} has Gaussian noise, and needs no site likelihood."
        )

    def replace_observed(self, y: Array) -> Self:
        """Return a copy for other values of y, on which nothing else in the model may depend."""
        old = self.observations
        observations = read_observations(old.variable, old.missing, y, len(old.y))
        return replace(self, observations=observations, known={old.variable: y})

    def build_simulator(
        self,
        rng: Rng,
        rows: Literal["observed", "missing"] = "observed",
        inputs: Sequence[Variable] | None = None,
    ) -> Simulator:
        """Return a function that draws new values of y, for one value of the predictor and of θ.

        Parameters
        ----------
        rng : numpy.random.Generator
            Each call of the function draws from it.
        rows : {"observed", "missing"}
            The rows to draw. Missing rows are drawn conditional on the observed rows.
        inputs : sequence of Variable, optional
            The graph nodes whose values the function takes. By default it takes the predictor
            (offset included), then each hyperparameter's value. That predictor covers the
            observed rows if `rows` is "observed", and all rows otherwise.

        Returns
        -------
        callable
            It returns a vector with an entry for each of `rows`. It raises `ValueError` if a
            parameter is outside its domain, and `UnsupportedModelError` (as this method may) if
            the distribution has no random draws.
        """
        missing = self.observations.missing
        nodes = [self.predictor.full_node, *self.hyper.rvs] if inputs is None else inputs
        if rows == "missing":
            assert missing is not None
            return self._build_graph_simulator(nodes, missing.conditional, rng)
        simulate = self._build_graph_simulator(nodes, self.observations.distribution, rng)
        if missing is None:
            return simulate
        indices = self.observations.row_indices
        if inputs is not None:
            return lambda *values: simulate(*values)[indices]

        def simulate_observed_rows(predictor: Array, *values: Array) -> Array:
            full_predictor = np.full(len(missing.mask), predictor[0], dtype=float)
            full_predictor[indices] = predictor
            return simulate(full_predictor, *values)[indices]

        return simulate_observed_rows

    def _build_graph_simulator(
        self, inputs: Sequence[Variable], output: Variable, rng: Rng
    ) -> Simulator:
        message = f"{self.observations.name}'s distribution has no random draws"
        known = {rv: value for rv, value in self.known.items() if rv is not output}
        try:
            function = GraphFunction(inputs, [output], known, rng)
        except NotImplementedError, UnsupportedModelError:
            raise UnsupportedModelError(message) from None

        def simulate_rows(*values: Array) -> Array:
            try:
                return function(*values)[0]
            except NotImplementedError:
                raise UnsupportedModelError(message) from None

        return simulate_rows
