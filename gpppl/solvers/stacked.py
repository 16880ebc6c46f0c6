"""Several independent latent functions, as one vector of sites with a block-diagonal covariance.

A cell is one distinct combination of inputs. Each function has one site in each cell, and the
vector lists all the sites of the first function, then those of the second, and so on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from gpppl.kernels.algebra import Kernel
from gpppl.solvers.base import CovarianceOperator, Factorization, KernelOperator, Solver
from gpppl.solvers.sums import SumSolver, split_weights
from gpppl.utils.types import Array, Rng


def split_functions(vectors: Array, function_count: int) -> list[Array]:
    """Split shape (..., site) into one view of shape (..., cell) for each function."""
    size = vectors.shape[-1] // function_count
    return [vectors[..., start : start + size] for start in range(0, vectors.shape[-1], size)]


class StackedSolver(Solver[list[Kernel]]):
    """One `SumSolver` for each function, all on the same cells."""

    display_name = "stacked"

    def __init__(self, solvers: Sequence[SumSolver], prior_indices: Sequence[int]) -> None:
        """`prior_indices` has, for each function, the first one with the same prior at every θ."""
        self.solvers = solvers
        self.prior_indices = prior_indices
        self.indexes = [index for solver in solvers for index in solver.indexes]
        """For each block, the map from the cells to its points."""
        self.cell_count = len(solvers[0].points)
        self.points = np.arange(len(solvers) * self.cell_count, dtype=float)[:, None]
        self.is_finite_basis = all(solver.is_finite_basis for solver in solvers)
        self.caches_gram = all(solver.caches_gram for solver in solvers)
        self.has_cubic_cost = any(solver.has_cubic_cost for solver in solvers)
        self.supports_gradient = all(solver.supports_gradient for solver in solvers)
        self.feature_count = sum(solver.feature_count for solver in solvers)
        ends = accumulate((len(solver.indexes) for solver in solvers), initial=0)
        self.block_slices = [slice(start, end) for start, end in pairwise(ends)]
        """For each function, the range of its blocks."""

    def build_operator(self, kernels: list[Kernel]) -> StackedOperator:
        return StackedOperator(self.build_function_operators(kernels))

    def build_function_operators(self, kernels: list[Kernel]) -> list[CovarianceOperator]:
        """Return each function's prior. Equal priors are one object, which is factorized once."""
        operators = {
            index: self.solvers[index].build_operator(kernels[self.block_slices[index]])
            for index in set(self.prior_indices)
        }
        return [operators[index] for index in self.prior_indices]

    @property
    def weight_count(self) -> int:
        return sum(solver.weight_count for solver in self.solvers)

    @property
    def flops(self) -> float:
        return sum(solver.flops for solver in self.solvers)

    @property
    def nbytes(self) -> int:
        return sum(solver.nbytes for solver in self.solvers)


class StackedOperator(CovarianceOperator):
    """The prior of independent `functions`. ω is the concatenation of their weights."""

    def __init__(self, functions: list[CovarianceOperator]) -> None:
        self.functions = functions
        self.size = sum(function.size for function in functions)
        self._has_one_prior = all(function is functions[0] for function in functions)

    @property
    def parts(self) -> list[KernelOperator]:
        return [part for function in self.functions for part in function.parts]

    @property
    def variance(self) -> Array:
        return np.concatenate([function.variance for function in self.functions])

    def multiply_root(self, weights: Array) -> Array:
        if self._has_one_prior:
            return self._multiply_batch(self.functions[0].multiply_root, weights)
        pairs = zip(self.functions, split_weights(self.functions, weights), strict=True)
        return np.concatenate([function.multiply_root(x) for function, x in pairs], axis=-1)

    def multiply_root_transpose(self, vectors: Array) -> Array:
        if self._has_one_prior:
            return self._multiply_batch(self.functions[0].multiply_root_transpose, vectors)
        pairs = zip(self.functions, split_functions(vectors, len(self.functions)), strict=True)
        products = [function.multiply_root_transpose(x) for function, x in pairs]
        return np.concatenate(products, axis=-1)

    def _multiply_batch(self, multiply: Callable[[Array], Array], vectors: Array) -> Array:
        rows = vectors.reshape(-1, vectors.shape[-1] // len(self.functions))
        return multiply(rows).reshape(*vectors.shape[:-1], -1)

    def factorize_functions(self, values: Array, noise: Array) -> list[Factorization]:
        """Condition each function on its own sites."""
        count = len(self.functions)
        sites = zip(split_functions(values, count), split_functions(noise, count), strict=True)
        pairs = zip(self.functions, sites, strict=True)
        return [function.factorize_covariance(*arguments) for function, arguments in pairs]

    def factorize_covariance(self, values: Array, noise: Array) -> StackedFactorization:
        return IndependentFactorization(self, values, noise)


class StackedFactorization(Factorization):
    """The posterior of several functions."""

    operator: StackedOperator
    functions: list[Factorization]
    """For each function, what `EvidenceGradient` needs to differentiate with respect to its K."""

    def compute_cell_covariances(self) -> Array:
        """Return the posterior covariance within each cell, of shape (cell, function, function)."""
        return build_diagonal_matrices(self.variance, len(self.operator.functions))

    def compute_cell_precisions(self) -> Array:
        """Return the precision that each cell's sites add, of shape (cell, function, function)."""
        return build_diagonal_matrices(1 / self.noise, len(self.operator.functions))


def build_diagonal_matrices(diagonals: Array, function_count: int) -> Array:
    """Convert shape (site,) to one diagonal matrix per cell."""
    return diagonals.reshape(function_count, -1).T[:, :, None] * np.eye(function_count)


class IndependentFactorization(StackedFactorization):
    """Each site observes one function, so the functions stay independent."""

    def __init__(self, operator: StackedOperator, values: Array, noise: Array) -> None:
        self.operator = operator
        self.values = values
        self.noise = noise
        self.functions = operator.factorize_functions(values, noise)
        self.log_evidence = sum(function.log_evidence for function in self.functions)

    def _pair_functions(self, vectors: Array) -> Iterator[tuple[Factorization, Array]]:
        return zip(self.functions, split_functions(vectors, len(self.functions)), strict=True)

    def solve(self, vectors: Array) -> Array:
        return np.concatenate([x.solve(part) for x, part in self._pair_functions(vectors)], axis=-1)

    def compute_inverse_diagonal(self) -> Array:
        return np.concatenate([function.inverse_diagonal for function in self.functions])

    @cached_property
    def mean(self) -> Array:
        return np.concatenate([function.mean for function in self.functions])

    @cached_property
    def mean_weights(self) -> Array:
        return np.concatenate([function.mean_weights for function in self.functions])

    def compute_cavity(self) -> tuple[Array, Array]:
        return _join_pairs([function.compute_cavity() for function in self.functions])

    def multiply_posterior_covariance(self, vectors: Array) -> tuple[Array, Array]:
        pairs = self._pair_functions(vectors)
        return _join_pairs([x.multiply_posterior_covariance(part) for x, part in pairs])

    @property
    def normal_count(self) -> int:
        return sum(function.normal_count for function in self.functions)

    def transform_standard_normals(self, normals: Array) -> tuple[Array, Array]:
        ends = accumulate((function.normal_count for function in self.functions), initial=0)
        pairs = zip(self.functions, pairwise(ends), strict=True)
        return _join_pairs(
            [x.transform_standard_normals(normals[..., start:end]) for x, (start, end) in pairs]
        )

    def draw_standard_normals(self, weights: Array, f: Array, rng: Rng) -> Array:
        pairs = zip(
            self._pair_functions(f), split_weights(self.operator.functions, weights), strict=True
        )
        return np.concatenate([x.draw_standard_normals(w, part, rng) for (x, part), w in pairs])


def _join_pairs(pairs: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    firsts, seconds = zip(*pairs, strict=True)
    return np.concatenate(firsts, axis=-1), np.concatenate(seconds, axis=-1)
