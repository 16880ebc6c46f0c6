"""Kernels that gpppl has no formula for: a user's function, or matrices from a model's graph."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.bases import Basis
from gpppl.kernels.feature_maps import contract_design
from gpppl.kernels.formulas import SELECTION_ADVICE
from gpppl.kernels.pairs import Pairs
from gpppl.kernels.parameters import (
    ActiveDims,
    ParameterRole,
    read_parameter,
    sum_to_shape,
)
from gpppl.kernels.validity import PSD_TOLERANCE
from gpppl.utils.errors import InvalidKernelError
from gpppl.utils.types import (
    Array,
    ArrayNamespace,
    ParameterLike,
    Tensor,
    Value,
)

_SYMMETRY_SAMPLE_SIZE = 16


class Custom(Kernel):
    """A user-defined kernel.

    Parameters
    ----------
    fn : callable
        `fn(X, X2, **parameters)` returns the matrix of shape (len(X), len(X2)). It must be
        symmetric and positive semidefinite. With random parameters, it must use operations that
        work on both NumPy arrays and PyTensor variables: arithmetic, and NumPy's elementwise
        functions.
    active_dims : int, str or sequence of them, optional
        The columns that `fn` receives, by position or name. The default is all of them. A
        categorical column must be listed here, and `fn` receives a number for each level.
    **parameters : float, array_like or TensorVariable
        The keyword arguments of `fn`.

    Examples
    --------
    >>> brownian = gpppl.Custom(lambda X, X2, rate: rate * np.minimum(X, X2.T), rate=2.0)
    >>> brownian([1.0, 3.0]).tolist()
    [[2.0, 2.0], [2.0, 6.0]]
    """

    parameter_roles: ClassVar = {"alpha": ParameterRole.SHAPE}

    def __init__(
        self,
        fn: Callable[..., Tensor],
        *,
        active_dims: ActiveDims = None,
        **parameters: ParameterLike | None,
    ) -> None:
        if reserved := [name for name in parameters if name == "fn" or hasattr(self, name)]:
            raise ValueError(f"Custom can't have a parameter named {reserved[0]!r}.")
        self.fn = fn
        self.set_active_dims(active_dims)
        self.parameter_names = tuple(parameters)
        for name, value in parameters.items():
            setattr(self, name, read_parameter(value, name, positive=False))

    def align_to(self, inputs: Inputs) -> Kernel:
        aligned = self.resolve_columns(inputs)
        aligned._select_columns(inputs.values[:0])
        if not aligned.active_dims:
            inputs.require_numbers("A Custom kernel on all columns", SELECTION_ADVICE)
        active = inputs.select_columns(aligned.active_dims) if aligned.active_dims else inputs
        active.require_zero_origins("A Custom kernel's function")
        return aligned

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        values = {name: self.get_parameter(name) for name in self.parameter_names}

        def compute_matrix(left: Array, right: Array) -> Tensor:
            matrix = self.fn(self._select_columns(left), self._select_columns(right), **values)
            if pairs.xp is not np:
                return matrix
            if np.shape(matrix) != (len(left), len(right)):
                raise ValueError(
                    f"The kernel function gave shape {np.shape(matrix)} for {len(left)} and "
                    f"{len(right)} points. fn(X, X2) must have shape (len(X), len(X2))."
                )
            if left is right:
                _require_symmetric(np.asarray(matrix, dtype=float))
            return matrix

        return pairs.evaluate_matrix_function(compute_matrix)

    def _select_columns(self, points: Array) -> Array:
        return self.select_inputs(points) if self.active_dims else points


def _require_symmetric(matrix: Array) -> None:
    """The solvers read one triangle only. Comparing a sample of the rows keeps this O(1)."""
    step = len(matrix) // _SYMMETRY_SAMPLE_SIZE + 1
    sample = matrix[::step, ::step]
    if sample.size and np.abs(sample - sample.T).max() > PSD_TOLERANCE * np.abs(sample).max():
        raise InvalidKernelError(
            "The Custom kernel is not symmetric, and so not positive semidefinite: "
            "fn(X, X) must equal its transpose."
        )


class MatrixKernel(Kernel):
    """A given covariance matrix, on points that are its row indices."""

    parameter_names = ("covariance",)
    # As in `pm.MvNormal`, a matrix that is not positive definite has zero density.
    is_builtin = True
    covariance: Array

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return pairs.evaluate_matrix_function(
            lambda a, b: self.covariance[a.astype(int), b.astype(int).T]
        )

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        # No nugget is added: the model's matrix includes any jitter.
        return 0.0


class DesignBasis(Basis):
    """A given design matrix, on points that are its row indices."""

    def __init__(self, size: int, matrix: Array | None) -> None:
        self.size = size
        self.matrix = matrix
        self.factors: Tensor = None
        self.parameter_names = ("factors", *["matrix"] * (matrix is None))

    def build_design(self, points: Array, xp: ArrayNamespace = np) -> Tensor:
        return self.matrix

    def get_design_parameters(self) -> list[Tensor]:
        return self.get_parameters()[1:]

    def compute_scales(self, xp: ArrayNamespace = np) -> Value:
        return self.factors

    def count_functions(self, width: int) -> int:
        return self.size

    def differentiate_features(
        self, index: int, points: Array, design: Array, cotangents: Array
    ) -> Array:
        if self.parameter_names[index] == "matrix":
            return cotangents * self.factors
        return sum_to_shape(contract_design(design, self.factors, cotangents), self.factors)
