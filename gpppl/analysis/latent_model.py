"""The result of analyzing a `pm.Model`: its hyperprior, linear predictor and likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import is_

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors

from gpppl.analysis.blocks import Block
from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.likelihood import Likelihood
from gpppl.analysis.missing import MissingValues
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.affine import strip_identities
from gpppl.kernels.algebra import Kernel
from gpppl.samplers.space import ParameterSpace
from gpppl.samplers.target import Target
from gpppl.solvers.stacked import StackedSolver
from gpppl.solvers.sums import SumSolver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array, BoolArray


def list_model_contents(model: pm.Model) -> list[object]:
    """Return the variables and data arrays whose identities determine `model`'s analysis."""
    variables = list(model.named_vars.values())
    nodes = ancestors([*variables, *model.rvs_to_values.values()])
    data = [x.get_value(borrow=True) for x in nodes if isinstance(x, SharedVariable)]
    return [*variables, *(x for x in data if isinstance(x, np.ndarray))]


@dataclass(frozen=True, eq=False)
class LatentGaussianModel:
    """θ ~ `hyper`; the blocks of `predictor` are Gaussian given θ; y ~ `likelihood`.

    `analyze_model` returns one. Methods take `values`: for each hyperparameter, `count`
    constrained values along a first axis, as `hyper.evaluate_prior` returns them.
    """

    model: pm.Model
    """A shallow copy of the analyzed model, with the same variables."""
    hyper: Hyperparameters
    predictor: LinearPredictor
    likelihood: Likelihood
    space: ParameterSpace
    """The hyperprior and the search ranges, in the form that the samplers take."""
    start: dict[Variable, Array]
    """An initial value for each free variable."""
    contents: list[object]
    """The result of `list_model_contents` at the time of the analysis."""

    @property
    def blocks(self) -> list[Block]:
        """The predictor's Gaussian blocks."""
        return self.predictor.blocks

    @property
    def gps(self) -> list[Block]:
        """The blocks that are a `gpppl.GP`."""
        return [block for block in self.blocks if block.gp]

    @property
    def solver(self) -> SumSolver | StackedSolver:
        """The solver for the blocks' sum at the sites."""
        return self.predictor.solver

    @property
    def unique_inputs(self) -> UniqueInputs:
        """The map from rows to sites."""
        return self.predictor.unique_inputs

    @property
    def is_stacked(self) -> bool:
        """Whether the model has several latent functions, or several observed variables."""
        return self.predictor.stacked_cells is not None

    @property
    def observed(self) -> Variable:
        """The observed variable that the predictor enters."""
        return self.likelihood.observations.variable

    @property
    def y(self) -> Array:
        """The observed values, of shape (row_count,)."""
        return self.likelihood.observations.y

    @property
    def missing(self) -> MissingValues | None:
        """The missing values of `observed`, if it has any."""
        return self.likelihood.observations.missing

    @property
    def imputed(self) -> list[Variable]:
        """The free variables for missing values, which are drawn after sampling."""
        return [self.missing.unobserved] if self.missing else []

    @property
    def known(self) -> dict[Variable, Array]:
        """The value of each observed variable."""
        return self.likelihood.known

    def is_current(self, model: pm.Model) -> bool:
        """Return whether `model` has the variables and data arrays that were analyzed."""
        contents = list_model_contents(model)
        return len(contents) == len(self.contents) and all(
            map(is_, contents, self.contents, strict=True)
        )

    def get_block_name(self, block: Block) -> str:
        """Return the name of the model variable that holds `block`'s values."""
        names = (x.name for x in self.model.deterministics if strip_identities(x) is block.output)
        return next(names, (self.observed if block.rv is None else block.rv).name)

    def list_function_names(self) -> list[str]:
        """Return the name of each latent function: that of a variable equal to it, if any."""
        names = {strip_identities(x): x.name for x in reversed(self.model.deterministics)}
        return [
            names.get(None if node is None else strip_identities(node), f"predictor {number}")
            for number, node in enumerate(self.likelihood.function_nodes, 1)
        ]

    def bind_kernels(self, count: int, values: Sequence[Array]) -> list[list[Kernel]]:
        """Return each block's kernel, for each of `count` values of θ."""
        return self.predictor.bind_kernels(count, values)

    def compute_offsets(self, count: int, values: Sequence[Array]) -> Array:
        """Return an array of shape (count, row_count), or (count, 1) for a scalar offset."""
        return self.predictor.compute_offsets(count, values)

    def build_target(self, row_mask: BoolArray | None = None) -> Target:
        """Return the posterior given all rows, or those where `row_mask` is True."""
        return self.likelihood.build_target(self.space, row_mask)

    def build_fastest_target(self) -> Target:
        """Like `build_target`, with the same weights, but its f need not be that of the sites."""
        return self.likelihood.build_fastest_target(self.space)

    def replace_observed(self, y: Array) -> LatentGaussianModel:
        """Return a copy for the model's new observed values `y`, on which nothing else depends."""
        likelihood = self.likelihood.replace_observed(y)
        return replace(self, likelihood=likelihood, contents=list_model_contents(self.model))
