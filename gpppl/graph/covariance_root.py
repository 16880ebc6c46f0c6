"""f = Φω as a PyTensor Op that a solver computes, for GPs too large for an explicit graph."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from gpppl.graph.marker import OutputStorage
from gpppl.kernels.algebra import Kernel
from gpppl.solvers.base import CovarianceOperator, KernelSolver
from gpppl.utils.errors import SolverLimitError
from gpppl.utils.types import Array

_RELATIVE_STEP = 1e-4


class Root(Op):
    """Multiplies by a square root of the covariance. Inputs: ω, then the kernel's parameters."""

    def __init__(self, solver: KernelSolver, kernel: Kernel) -> None:
        self.solver = solver
        self.kernel = kernel

    def make_node(self, *inputs: Variable) -> Apply:
        output = pt.dvector(shape=(len(self.solver.points),))
        return Apply(self, [pt.as_tensor(x) for x in inputs], [output])

    def build_operator(self, parameters: Sequence[Array]) -> CovarianceOperator:
        """Return the covariance for these values of the kernel's parameters."""
        return self.solver.build_operator(self.kernel.bind_parameters(iter(parameters)))

    def compute_values(self, weights: Array, parameters: Sequence[Array]) -> Array:
        """Return Φω, or NaN if the covariance can't be factorized."""
        try:
            return self.build_operator(parameters).multiply_root(weights)
        except SolverLimitError:
            raise
        except np.linalg.LinAlgError:
            return np.full(len(self.solver.points), np.nan)

    def perform(self, node: Apply, inputs: list[Array], outputs: OutputStorage) -> None:
        outputs[0][0] = self.compute_values(inputs[0], inputs[1:])

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return RootPullback(self)(cotangents[0], *inputs, return_list=True)


class RootPullback(Op):
    """The vector-Jacobian product of `Root`: exact in ω, by central differences in the rest."""

    def __init__(self, root: Root) -> None:
        self.root = root

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [x.type() for x in inputs[1:]])

    def perform(self, node: Apply, inputs: list[Array], outputs: OutputStorage) -> None:
        cotangent, weights, *parameters = (np.array(x) for x in inputs)
        try:
            outputs[0][0] = self.root.build_operator(parameters).multiply_root_transpose(cotangent)
        except SolverLimitError:
            raise
        except np.linalg.LinAlgError:
            outputs[0][0] = np.full(len(weights), np.nan)
        for value, output in zip(parameters, outputs[1:], strict=True):
            gradient = np.zeros(value.shape)
            for index in np.ndindex(value.shape):
                center = value[index].item()
                step = _RELATIVE_STEP * (abs(center) or 1.0)
                projections = []
                for perturbed in (center + step, center - step):
                    value[index] = perturbed
                    f = self.root.compute_values(weights, [x.copy() for x in parameters])
                    projections.append(f @ cotangent)
                value[index] = center
                gradient[index] = (projections[0] - projections[1]) / (2 * step)
            output[0] = gradient
