"""Kernels on the levels of a column: independent groups, and a covariance between levels."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.inputs.levels import Levels, encode_labels, format_labels, normalize_label
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.formulas import InputKernel
from gpppl.kernels.level_normals import LevelNormals
from gpppl.kernels.pairs import ColumnIndices, Pairs, get_array_namespace
from gpppl.kernels.parameters import (
    ActiveDims,
    ParameterRole,
    get_static_shape,
    is_symbolic,
    read_matrix,
)
from gpppl.kernels.validity import PSD_TOLERANCE
from gpppl.utils.errors import log
from gpppl.utils.types import Array, IntArray, ParameterLike, Rng, Tensor, Value
from gpppl.utils.validation import read_count

MAX_COREGION_LEVELS = 200


class Indicator(InputKernel):
    """1 for two rows of the same level, and otherwise 0: an independent effect for each group.

    Multiplied by another kernel it gives a curve per group, and by `Linear` a slope per group.

    Parameters
    ----------
    active_dims : int, str or sequence of them, optional
        The columns that define the groups, by position or name. They may hold labels or numbers.
        Two rows are in one group if all of these columns are equal. The default is all columns.

    Examples
    --------
    >>> gpppl.Indicator()(["a", "b", "a"]).tolist()
    [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """

    saved_key = "indicator"
    saved_fields: ClassVar = {"columns": "active_dims"}
    accepts_categories = True

    def __init__(self, *, active_dims: ActiveDims = None) -> None:
        super().__init__(active_dims)

    def get_level_columns(self, width: int) -> ColumnIndices:
        return tuple(column % width for column in self.get_active_columns(width))

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return pairs.compute_equality(self.get_active_columns(pairs.width))

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        return 1.0

    def draw_level_paths(self, count: int, origin: Array, rng: Rng) -> Callable[[Array], Array]:
        normals = LevelNormals(count, rng)
        return lambda points: normals.evaluate(self.select_inputs(points))


class Coregion(InputKernel):
    """k(a, b) = B[a, b], a covariance between the levels of one column.

    B is WWᵀ + diag(kappa), as in `pm.gp.cov.Coregion`. A ready-made model learns it if no matrix is
    given. A level that was not fitted is independent of the others, with their mean variance.

    Parameters
    ----------
    rank : int, default 1
        The number of W's columns, where a ready-made model learns B.
    W : array_like or TensorVariable, optional
        Shape (level_count, rank). Levels are sorted, or in the order of a `category` column.
    kappa : float, array_like or TensorVariable, optional
        Each level's own variance. It is required with `W`.
    B : array_like or TensorVariable, optional
        The whole covariance matrix, instead of `W` and `kappa`.
    active_dims : int or str, optional
        The column, by position or name. It may be omitted if there is only one.

    Examples
    --------
    >>> gpppl.Coregion(W=[[1.0], [-2.0]], kappa=1)(["a", "b"]).tolist()
    [[2.0, -2.0], [-2.0, 5.0]]
    """

    # WWᵀ does not change when W is rotated or reflected, so W has no unique mode. The learned form
    # is B = diag(sd) R diag(sd), where R is the correlation matrix of VVᵀ + I, and V is lower
    # triangular with the squares `pivots` on its diagonal and `loadings` below it.
    parameter_names: tuple[str, ...] = ("pivots", "loadings", "sd")
    parameter_roles: ClassVar = {
        "pivots": ParameterRole.SQUARED_PIVOTS,
        "loadings": ParameterRole.LOADINGS,
        "sd": ParameterRole.LEVEL_SCALES,
    }
    saved_key = "coregion"
    saved_fields: ClassVar = {
        "rank": "rank",
        "parameter_names": "parameter_names",
        "factors": "W",
        "own_variances": "kappa",
        "covariance": "B",
        "labels": "labels",
        "codes": "codes",
        "columns": "active_dims",
    }
    accepts_categories = True
    W: Tensor = None
    kappa: Tensor = None
    B: Tensor = None
    pivots: Tensor = None
    loadings: Tensor = None
    sd: Tensor = None
    labels: Levels = ()
    """The level of each row of B. The first `align_to` sets them."""
    codes: Array = np.empty(0)
    """The value that stands for each of `labels` in the encoded inputs."""

    def __init__(
        self,
        rank: int = 1,
        *,
        W: ParameterLike | None = None,
        kappa: ParameterLike | None = None,
        B: ParameterLike | None = None,
        active_dims: ActiveDims = None,
    ) -> None:
        super().__init__(active_dims, kappa=kappa)
        self.rank = read_count(rank, "rank")
        if (W is None) != (kappa is None) or (W is not None and B is not None):
            raise ValueError("Coregion takes both W= and kappa=, or B=, or none of them.")
        if W is not None:
            self.parameter_names = ("W", "kappa")
            self.W = read_matrix(W, "Coregion's W")
        if B is not None:
            self.parameter_names = ("B",)
            self.B = read_matrix(B, "Coregion's B")
            if not is_symbolic(self.B):
                _require_covariance_matrix(self.B)

    @property
    def pivot_count(self) -> int:
        """The number of V's columns. A rank of `level_count` − 1 already gives every B."""
        return min(self.rank, len(self.labels) - 1)

    @property
    def _given_row_count(self) -> int | None:
        matrix = self.B if self.W is None else self.W
        return None if matrix is None else get_static_shape(matrix)[0]

    def get_level_columns(self, width: int) -> ColumnIndices:
        return (self.get_active_columns(width)[0] % width,)

    def align_to(self, inputs: Inputs) -> Coregion:
        aligned = super().align_to(inputs)
        assert isinstance(aligned, Coregion)
        columns = aligned.get_active_columns(inputs.values.shape[1])
        if len(columns) != 1:
            raise ValueError("Coregion takes one column. Choose it with active_dims=.")
        column = inputs.select_columns(columns)
        column.require_zero_origins("Coregion")
        levels = column.get_levels(0)
        labels = self.labels or levels or self._list_numeric_labels(column.values[:, 0])
        if len(labels) > MAX_COREGION_LEVELS:
            raise ValueError(
                f"Coregion's column {column.labels[0]!r} has {len(labels):,} levels, and the limit "
                f"is {MAX_COREGION_LEVELS}. For many groups, use Indicator."
            )
        if levels is None and aligned.level_counts:
            return aligned  # The inputs are an array of codes.
        codes = np.array(labels, dtype=float) if levels is None else encode_labels(labels, levels)
        return aligned.replace(labels=labels, codes=codes)

    def _list_numeric_labels(self, values: Array) -> Levels:
        """Return the row indices of a given matrix if `values` are those, or else the values."""
        indices = np.arange(self._given_row_count or 0)
        return tuple((indices if np.isin(values, indices).all() else np.unique(values)).tolist())

    def check_input_count(self, width: int) -> None:
        if any(value is None for value in self.get_parameters()):
            raise ValueError(
                "Coregion needs W= and kappa=, or B=. Only the ready-made models, such as "
                "gpppl.regression, choose priors for omitted parameters."
            )
        level_count = len(self.labels)
        kappa_shape = () if self.kappa is None else get_static_shape(self.kappa)
        if not {self._given_row_count, *set(kappa_shape) - {1}} <= {None, level_count}:
            raise ValueError(
                f"Coregion's parameters need a row for each of its {level_count} levels: "
                f"{format_labels(self.labels)}."
            )

    def compute_level_covariance(self) -> Tensor:
        """Return B, of shape (level_count, level_count)."""
        if self.B is not None:
            return self.B
        xp = get_array_namespace(self.is_symbolic)
        identity = np.eye(len(self.labels))
        if self.W is not None:
            return xp.dot(self.W, self.W.T) + self.kappa * identity
        entries = xp.concatenate([xp.sqrt(self.pivots), self.loadings, np.zeros(1)])
        triangle = entries[self.index_triangle()]
        scales = self.sd / xp.sqrt((triangle**2).sum(axis=1) + 1)
        return (triangle @ triangle.T + identity) * xp.outer(scales, scales)

    def index_triangle(self) -> IntArray:
        """Return each entry of V as an index in `pivots`, then `loadings`; or −1 for a zero."""
        indices = np.full((len(self.labels), self.pivot_count), -1)
        np.fill_diagonal(indices, np.arange(self.pivot_count))
        is_loading = np.tri(*indices.shape, k=-1, dtype=bool)
        indices[is_loading] = self.pivot_count + np.arange(is_loading.sum())
        return indices

    def _encode_one_hot(self, points: Array) -> Array:
        """Return shape (point_count, level_count). The row of an unseen level is zero."""
        return (self.select_inputs(points) == self.codes).astype(float)

    def _mark_unseen(self, points: Array) -> Array:
        return 1.0 - self._encode_one_hot(points).sum(axis=1, keepdims=True)

    def _index_pairs(self, pairs: Pairs) -> IntArray:
        """Return each pair's index in B's flat entries followed by a zero and the mean variance."""
        count = len(self.labels)

        def find_rows(points: Array) -> IntArray:
            one_hot = self._encode_one_hot(points)
            return np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), -1)

        def compute_indices(left: Array, right: Array) -> IntArray:
            rows = find_rows(left)[:, None]
            columns = find_rows(right)[None, :]
            is_equal = self.select_inputs(left) == self.select_inputs(right).T
            is_seen = (rows >= 0) & (columns >= 0)
            return np.where(is_seen, rows * count + columns, count**2 + is_equal)

        indices = pairs.get_or_compute(
            ("coregion", self.active_dims, self.codes.tobytes()),
            lambda: pairs.evaluate_matrix_function(compute_indices).astype(np.intp),
        )
        return np.asarray(indices, np.intp)

    def _list_entries(self) -> Tensor:
        xp = get_array_namespace(self.is_symbolic)
        covariance = self.compute_level_covariance()
        return xp.concatenate([covariance.ravel(), covariance.diagonal().mean() * np.arange(2.0)])

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        entries = self._list_entries()
        indices = self._index_pairs(pairs)
        if pairs.xp is np:
            return entries[indices]
        return pairs.xp.as_tensor(entries)[pairs.xp.constant(indices)]

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        # One pass over the pairs gives the cotangent of B, and B itself is small.
        entry_count = len(self.labels) ** 2 + 2
        sums = np.bincount(self._index_pairs(pairs).ravel(), cotangents.ravel(), entry_count)

        def compute_product(kernel: Kernel) -> float:
            assert isinstance(kernel, Coregion)
            return float(sums @ kernel._list_entries())

        return self._differentiate_function(index, compute_product)

    def draw_level_paths(self, count: int, origin: Array, rng: Rng) -> Callable[[Array], Array]:
        covariance = self.compute_level_covariance()
        values = rng.multivariate_normal(
            np.zeros(len(covariance)), covariance, count, check_valid="ignore"
        ).T
        unseen_sd = np.sqrt(covariance.diagonal().mean())
        normals = LevelNormals(count, rng)
        return lambda points: (
            self._encode_one_hot(points) @ values
            + unseen_sd * self._mark_unseen(points) * normals.evaluate(self.select_inputs(points))
        )

    def __repr__(self) -> str:
        if "pivots" not in self.parameter_names:
            return super().__repr__()
        return f"Coregion({', '.join([f'rank={self.rank}', *self.format_active_dims()])})"


def _require_covariance_matrix(matrix: Array) -> None:
    tolerance = PSD_TOLERANCE * np.abs(matrix).max()
    if (
        matrix.shape[0] != matrix.shape[1]
        or np.abs(matrix - matrix.T).max() > tolerance
        or np.linalg.eigvalsh(matrix)[0] < -tolerance
    ):
        raise ValueError("Coregion's B must be symmetric and positive semidefinite.")


def find_level_columns(kernel: Kernel, width: int) -> list[int]:
    """Return the columns, out of `width`, in which any leaf of `kernel` compares levels."""
    return sorted({x for leaf in kernel.iterate_leaves() for x in leaf.get_level_columns(width)})


def report_unseen_levels(kernel: Kernel, fitted: Inputs, new: Inputs) -> None:
    """Log a warning for each column in which `new` has a level that `fitted` lacks.

    Points that `Inputs.replace_values` encoded, such as a plot's grid, have no labels to report.
    """
    for column in find_level_columns(kernel, fitted.values.shape[1]):
        levels = fitted.get_levels(column)
        if fitted.count_levels(column):
            unseen = new.unseen_labels.get(column, ())
        else:
            values = np.setdiff1d(new.values[:, column], fitted.values[:, column])
            unseen = fitted.decode_labels(column, values)
        if not unseen:
            continue
        keys = set(map(normalize_label, unseen))
        similar = [level for level in levels or () if normalize_label(level) in keys]
        hint = f" Did you mean {format_labels(similar)}?" if similar else ""
        log.warning(
            f"Column {fitted.labels[column]!r} has unseen levels: {format_labels(unseen)}. Each is "
            f"predicted as a new group, with the prior's uncertainty.{hint}"
        )
