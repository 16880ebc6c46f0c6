"""The interface of every kernel, and sums, products and scalar factors."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from math import prod
from typing import ClassVar, Literal, Self

import numpy as np

from gpppl.inputs.frames import ColumnNames, Inputs, read_inputs
from gpppl.kernels.alignment import find_active_columns
from gpppl.kernels.feature_maps import (
    BasisProduct,
    BasisSum,
    FeatureMap,
    ScaledBasis,
    contract_design,
)
from gpppl.kernels.pairs import (
    ColumnIndices,
    Diagonal,
    Grid,
    Pairs,
    SymbolicGrid,
    get_array_namespace,
)
from gpppl.kernels.parameters import (
    ActiveDims,
    ParameterRole,
    differentiate_numerically,
    format_parameter,
    get_static_shape,
    is_symbolic,
    read_active_dims,
    read_parameter,
)
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, ParameterLike, Rng, TableLike, Tensor, Value

NUGGET = 1e-10
"""The fraction of the variance that is added to K's diagonal, so that K can be factorized."""


class Kernel(ABC):
    """A covariance function. Kernels are immutable, and combine with `+` and `*`.

    The class attributes declare all that other packages need to know about a kernel. A leaf is a
    kernel that is not a sum, a product or an approximation.

    Examples
    --------
    >>> kernel = 4 * gpppl.Matern52(ls=2) + gpppl.Linear(c=0)
    >>> kernel
    4 * Matern52(ls=2) + Linear(c=0, ls=1)
    >>> isinstance(kernel, gpppl.Kernel)
    True
    """

    parameter_names: tuple[str, ...] = ()
    parameter_roles: ClassVar[Mapping[str, ParameterRole]] = {}
    """The role of each parameter that has a default prior."""
    saved_key: ClassVar[str | None] = None
    """The type's key in a saved fit, or None if it holds Python code. It is not inherited."""
    saved_fields: ClassVar[Mapping[str, str]] = {}
    """The attribute that holds each saved field. The keys are part of the file format."""
    state_space_order: int = 0
    """The state dimension of a Matérn kernel on one input, or else 0. It is not inherited."""
    is_constant: ClassVar[bool] = False
    is_basis: ClassVar[bool] = False
    """Whether the kernel is defined by a finite list of functions."""
    feature_support: ClassVar[Literal["global", "local", "unknown"]] = "global"
    """Whether a basis's functions vanish far from their centers."""
    has_opaque_formula: ClassVar[bool] = True
    """Whether the formula may be periodic without declaring it in `get_period`."""
    is_builtin: bool = False
    """Whether this leaf is exempt from the check for positive semidefiniteness."""
    active_dims: ColumnIndices | None = None
    active_names: tuple[int | str, ...] = ()
    """The user's `active_dims` if it has column names, from which `align_to` sets `active_dims`."""
    lonlat: bool = False
    """Whether a leaf's two columns are longitude and latitude, with distances in kilometres."""
    level_counts: tuple[int, ...] = ()
    """Per active column: `Inputs.count_levels`. Empty if all are zero."""
    column_names: ColumnNames | None = None
    """For a kernel that was built from a labeled table: the labels of that table's columns."""
    origins: tuple[int, ...] = ()
    """For a kernel that stores input locations: the `Inputs.origins` that they are offsets from."""
    time_zones: tuple[str | None, ...] = ()
    """For a kernel that stores input locations: their `Inputs.time_zones`."""
    # Makes `number * kernel` reach __rmul__ when the number is NumPy's.
    __array_ufunc__ = None

    def __init_subclass__(cls) -> None:
        # Both identify an exact formula, which a subclass may override.
        cls.saved_key = vars(cls).get("saved_key")
        cls.state_space_order = vars(cls).get("state_space_order", 0)

    def __call__(self, X: TableLike | Inputs, X2: TableLike | Inputs | None = None) -> Tensor:
        """Compute the covariance matrix.

        Parameters
        ----------
        X : array_like or DataFrame
            The points of the rows.
        X2 : array_like or DataFrame, optional
            The points of the columns. The default is `X`.

        Returns
        -------
        ndarray or TensorVariable
            Shape (len(X), len(X2)). It is symbolic if any parameter is.

        Examples
        --------
        >>> gpppl.Linear(c=0)([1.0, 2.0], [3.0]).tolist()
        [[3.0], [6.0]]
        """
        inputs = read_inputs(X)
        left = inputs.values
        right = left if X2 is None else read_inputs(X2, inputs, "X2").values
        pairs = (SymbolicGrid if self.is_symbolic else Grid)(left, right)
        covariance = self.prepare_for(inputs).evaluate_pairs(pairs)
        return covariance + pairs.xp.zeros((len(left), len(right)))

    def diag(self, X: TableLike | Inputs) -> Tensor:
        """Compute the prior variance at each point.

        Parameters
        ----------
        X : array_like or DataFrame
            A row per point.

        Returns
        -------
        ndarray or TensorVariable
            Shape (len(X),).

        Examples
        --------
        >>> (4 * gpppl.ExpQuad(ls=1)).diag([0.0, 5.0]).tolist()
        [4.0, 4.0]
        """
        if self.is_symbolic:
            return self(X).diagonal()
        inputs = read_inputs(X)
        points = inputs.values
        return self.prepare_for(inputs).evaluate_pairs(Diagonal(points)) + np.zeros(len(points))

    def features(self, X: TableLike | Inputs) -> Tensor:
        """Compute φ(X), for a kernel that consists of finite bases.

        Parameters
        ----------
        X : array_like or DataFrame
            A row per point.

        Returns
        -------
        ndarray or TensorVariable
            Shape (len(X), function_count).

        Examples
        --------
        >>> gpppl.Polynomials(2, c=0, ls=1).features([3.0]).tolist()
        [[1.0, 3.0, 9.0]]
        """
        inputs = read_inputs(X)
        basis = self.prepare_for(inputs).convert_to_basis(inputs.values.shape[1])
        if basis is None:
            raise TypeError(f"{self!r} has no finite basis. gpppl.approximate builds one.")
        return basis.evaluate_features(inputs.values, get_array_namespace(self.is_symbolic))

    @abstractmethod
    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        """Return each pair's covariance, in the layout of `pairs`, or one scalar for all."""

    def differentiate_pairs(
        self, pairs: Pairs, cotangents: Array, is_required: Iterator[bool]
    ) -> list[Array]:
        """Return the gradient of Σ `cotangents` · `evaluate_pairs`, for each required parameter.

        `is_required` yields a flag for each of `get_parameters`.
        """
        indices = [index for index in range(len(self.get_parameters())) if next(is_required)]
        return [self.differentiate_parameter(index, pairs, cotangents) for index in indices]

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        """Return the gradient for one of `get_parameters`. The default is a finite difference."""
        return self._differentiate_function(
            index, lambda kernel: np.sum(cotangents * kernel.evaluate_pairs(pairs))
        )

    def differentiate_features(
        self, index: int, points: Array, design: Array, cotangents: Array
    ) -> Array:
        """Return the gradient of Σ `cotangents` · φ(`points`), for one of `get_parameters`.

        `design` is the design matrix at `points`. The default is a finite difference of the scales
        and, if the parameter changes it, of the design.
        """
        basis = self.convert_to_basis(points.shape[1])
        assert basis is not None
        key = basis.get_design_parameters()
        scale_cotangents = contract_design(design, basis.compute_scales(), cotangents)

        def compute_product(kernel: Kernel) -> float:
            changed = kernel.convert_to_basis(points.shape[1])
            assert changed is not None
            if all(map(np.array_equal, key, changed.get_design_parameters(), strict=True)):
                return np.sum(scale_cotangents * changed.compute_scales())
            return np.sum(cotangents * changed.evaluate_features(points))

        return self._differentiate_function(index, compute_product)

    def _differentiate_function(self, index: int, function: Callable[[Kernel], float]) -> Array:
        values = self.get_parameters()

        def evaluate_at(value: Array) -> float:
            return function(
                self.bind_parameters(iter([*values[:index], value, *values[index + 1 :]]))
            )

        return differentiate_numerically(evaluate_at, values[index])

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        """Return the magnitude to which the rounding error of `evaluate_pairs` is relative."""
        return self.evaluate_pairs(pairs)

    def compute_nugget(self, pairs: Pairs, fraction: float = NUGGET) -> Value:
        """Return the term added to the diagonal. It is relative, and so independent of units."""
        return fraction * self.compute_rounding_scale(pairs) + 1e-290

    def evaluate_with_nugget(self, square: Grid) -> Tensor:
        """Return the covariance matrix of a square grid, plus the nugget on its diagonal."""
        identity = square.xp.eye(len(square.left), dtype="float64")
        return self.evaluate_pairs(square) + identity * self.compute_nugget(square)

    def convert_to_basis(self, width: int) -> FeatureMap | None:
        """Return the kernel's finite feature map on `width` inputs, or None if it has none."""
        return None

    def draw_frequencies(self, count: int, width: int, rng: Rng) -> Array:
        """Draw angular frequencies from a leaf's spectrum, with shape (count, width)."""
        raise UnsupportedModelError(
            f"{self!r} has no known spectrum. Use gpppl.draw for joint draws."
        )

    def draw_level_paths(self, count: int, origin: Array, rng: Rng) -> Callable[[Array], Array]:
        """Draw uncorrelated zero-mean functions with the covariance of a leaf with level columns.

        The result maps points to shape (point_count, count). Phases are measured from `origin`.
        """
        raise UnsupportedModelError(
            f"{self!r} has no known sample paths. Use gpppl.draw for joint draws."
        )

    def get_period(self) -> Tensor | None:
        """Return the period of an exactly periodic leaf, or else None."""
        return None

    @property
    def center_count(self) -> int | None:
        """The number of centers of a local basis, or else None."""
        return None

    @property
    def polynomial_degree(self) -> int:
        """The highest power to which an input is raised after `INPUT_SCALE` divides it."""
        return 1

    def set_active_dims(self, active_dims: ActiveDims) -> None:
        """Validate and store a constructor's `active_dims`."""
        dims = read_active_dims(active_dims) or ()
        indices = tuple(x for x in dims if isinstance(x, int))
        self.active_dims = indices if dims and indices == dims else None
        if indices != dims:
            self.active_names = dims

    def resolve_columns(self, inputs: Inputs) -> Self:
        """Return a leaf whose `active_dims` are the indices of its named columns in `inputs`."""
        if not self.active_names or (self.active_dims and inputs.column_names is None):
            return self
        columns = find_active_columns(self.active_names, inputs, type(self).__name__)
        return self.replace(active_dims=columns)

    def get_active_columns(self, width: int) -> ColumnIndices:
        """Return the indices of the columns that a leaf uses, out of `width`."""
        assert self.active_dims or not self.active_names, "`align_to` resolves column names."
        return self.active_dims or tuple(range(width))

    def get_level_columns(self, width: int) -> ColumnIndices:
        """Return the columns, out of `width`, whose values a leaf only compares for equality."""
        if not self.level_counts:
            return ()
        pairs = zip(self.get_active_columns(width), self.level_counts, strict=True)
        return tuple(column % width for column, count in pairs if count)

    def select_inputs(self, points: Array) -> Array:
        """Return the columns of `points` that a leaf uses."""
        width = points.shape[1]
        columns = self.get_active_columns(width)
        if not all(-width <= column < width for column in columns):
            raise ValueError(
                f"{type(self).__name__} has active_dims={list(columns)} but X has {width} "
                "column(s)."
            )
        return points[:, columns]

    def align_to(self, inputs: Inputs) -> Kernel:
        """Return the same kernel, to be evaluated on `inputs.values`. This is idempotent.

        Stored locations, such as inducing points, are matched with the columns by name and are
        shifted to the columns' origins. Parameters may still be None.
        """
        return self

    def check_input_count(self, width: int) -> None:
        """Raise unless every parameter is set and the kernel accepts `width` columns."""
        for name in self.parameter_names:
            if self.get_parameter(name) is None:
                raise ValueError(
                    f"{type(self).__name__} needs {name}=. Only the ready-made models, such as "
                    "gpppl.regression, choose priors for omitted parameters."
                )

    def prepare_for(self, inputs: Inputs) -> Kernel:
        """Apply `align_to`, then `check_input_count`."""
        aligned = self.align_to(inputs)
        aligned.check_input_count(inputs.values.shape[1])
        return aligned

    def iterate_leaves(self) -> Iterator[Kernel]:
        """Yield the leaves from left to right."""
        yield self

    def get_parameter(self, name: str) -> Tensor:
        """Return the value of one of `parameter_names`. It is None if it was omitted."""
        return getattr(self, name)

    def get_parameters(self) -> list[Tensor]:
        """Return the parameters of all leaves, in order."""
        leaves = self.iterate_leaves()
        return [getattr(leaf, name) for leaf in leaves for name in leaf.parameter_names]

    def is_parameter_omitted(self, name: str) -> bool:
        """Return whether a ready-made model must choose this parameter of a leaf."""
        return self.get_parameter(name) is None

    def bind_parameters(self, values: Iterator[Value]) -> Self:
        """Return a copy that takes its parameters from `values`, as ordered by `get_parameters`."""
        # The remaining values belong to later leaves.
        return self.replace(**dict(zip(self.parameter_names, values, strict=False)))

    def replace(self, **changes: object) -> Self:
        """Return a shallow copy with these attributes changed, without validation."""
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__ | changes
        return copy

    @property
    def is_symbolic(self) -> bool:
        """Whether any parameter is a PyTensor variable."""
        return any(map(is_symbolic, self.get_parameters()))

    @property
    def is_user_defined(self) -> bool:
        """Whether any leaf has a formula that may not be positive semidefinite."""
        return not all(leaf.is_builtin for leaf in self.iterate_leaves())

    @property
    def has_amplitude(self) -> bool:
        """Whether any leaf is a constant whose value is set."""
        return any(map(_is_scalar_factor, self.iterate_leaves()))

    def get_summands(self) -> list[Kernel]:
        """Return the terms whose sum is this kernel."""
        return [self]

    def get_factors(self) -> tuple[Kernel, ...]:
        """Return the factors whose product is this kernel."""
        return (self,)

    def get_named_terms(self) -> dict[str, Kernel]:
        """Return the summands by name, such as 'matern52', 'expquad_periodic' or 'expquad_1'."""
        names = iter(self.get_leaf_names())
        terms = {}
        for term in self.get_summands():
            leaf_names = [next(names) for _ in term.iterate_leaves()]
            terms["_".join(filter(None, leaf_names))] = term
        return terms

    def get_leaf_names(self) -> list[str]:
        """Return a name for each leaf of each summand. A scalar factor's is empty."""
        kinds = []
        for term in self.get_summands():
            term_kinds = ["" if x.is_constant else type(x).__name__ for x in term.iterate_leaves()]
            kinds += term_kinds if any(term_kinds) else ["Constant", *term_kinds[1:]]
        totals = Counter(kinds)
        counts = Counter[str]()
        names = []
        for kind in kinds:
            counts[kind] += 1
            names.append(kind.lower() + (f"_{counts[kind]}" if kind and totals[kind] > 1 else ""))
        return names

    def format_formula(self) -> str:
        """Return the kernel as text, with one summand per line."""
        return "\n  + ".join(map(repr, self.get_summands()))

    def __add__(self, other: Kernel | Value) -> Kernel:
        return Sum.from_operands(self, other)

    def __radd__(self, other: Kernel | Value) -> Kernel:
        # The builtin sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else Sum.from_operands(other, self)

    def __mul__(self, other: Kernel | Value) -> Kernel:
        return Product.from_operands(self, other)

    def __rmul__(self, other: Kernel | Value) -> Kernel:
        return Product.from_operands(other, self)

    def __repr__(self) -> str:
        arguments = [
            f"{name}={format_parameter(value)}"
            for name in self.parameter_names
            if (value := getattr(self, name)) is not None
        ]
        return f"{type(self).__name__}({', '.join(arguments + self.format_active_dims())})"

    def format_active_dims(self) -> list[str]:
        """Return the `active_dims` argument as text, in a list that is empty if it has none."""
        dims = self.active_names or self.active_dims
        return [f"active_dims={list(dims)}"] if dims else []


class Constant(Kernel):
    """k(x, x′) = c, a common offset. A scalar factor is also a kernel of this class.

    Parameters
    ----------
    c : float or TensorVariable, optional
        The offset's variance. Only a ready-made model allows it to be omitted.

    Examples
    --------
    >>> gpppl.Constant(c=2)([0.0, 1.0]).tolist()
    [[2.0, 2.0], [2.0, 2.0]]
    """

    parameter_names = ("c",)
    parameter_roles: ClassVar = {"c": ParameterRole.VARIANCE}
    saved_key = "constant"
    saved_fields: ClassVar = {"variance": "c"}
    is_constant = True
    has_opaque_formula = False
    is_builtin = True

    def __init__(self, *, c: ParameterLike | None = None) -> None:
        label = "A kernel's scalar factor or constant"
        self.c: Tensor = read_parameter(c, label, positive=False)
        if self.c is None:
            return
        if self.c.ndim and is_symbolic(self.c) and get_static_shape(self.c) == (1,):
            self.c = self.c[0]
        if self.c.ndim or (not is_symbolic(self.c) and self.c < 0):
            raise ValueError(f"{label} must be one number ≥ 0, not {c}.")

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return self.c

    def differentiate_parameter(self, index: int, pairs: Pairs, cotangents: Array) -> Array:
        return np.asarray(cotangents.sum())

    def convert_to_basis(self, width: int) -> FeatureMap:
        return ScaledBasis(self.c, None)


def _is_scalar_factor(kernel: Kernel) -> bool:
    return kernel.is_constant and not kernel.is_parameter_omitted("c")


class Combination(Kernel):
    """An elementwise reduction of several kernels."""

    combine: ClassVar[Callable[..., Tensor]]
    saved_fields: ClassVar = {"operands": "parts"}

    def __init__(self, parts: tuple[Kernel, ...]) -> None:
        self.parts = parts

    @classmethod
    def from_operands(cls, *operands: Kernel | Value) -> Self:
        """Combine kernels and scalars, flattening operands of the same class."""
        kernels = (k if isinstance(k, Kernel) else Constant(c=k) for k in operands)
        return cls(tuple(part for k in kernels for part in (k.parts if type(k) is cls else [k])))

    def evaluate_pairs(self, pairs: Pairs) -> Tensor:
        return reduce(self.combine, (part.evaluate_pairs(pairs) for part in self.parts))

    def compute_rounding_scale(self, pairs: Pairs) -> Value:
        return reduce(self.combine, (part.compute_rounding_scale(pairs) for part in self.parts))

    def iterate_leaves(self) -> Iterator[Kernel]:
        for part in self.parts:
            yield from part.iterate_leaves()

    def get_parameters(self) -> list[Tensor]:
        return [value for part in self.parts for value in part.get_parameters()]

    def bind_parameters(self, values: Iterator[Value]) -> Self:
        return type(self)(tuple([part.bind_parameters(values) for part in self.parts]))

    def align_to(self, inputs: Inputs) -> Kernel:
        return type(self)(tuple(part.align_to(inputs) for part in self.parts))

    def check_input_count(self, width: int) -> None:
        for part in self.parts:
            part.check_input_count(width)


class Sum(Combination):
    """The kernel of a sum of independent GPs."""

    combine = operator.add
    saved_key = "sum"

    def differentiate_pairs(
        self, pairs: Pairs, cotangents: Array, is_required: Iterator[bool]
    ) -> list[Array]:
        return [
            x
            for part in self.parts
            for x in part.differentiate_pairs(pairs, cotangents, is_required)
        ]

    def get_summands(self) -> list[Kernel]:
        return [term for part in self.parts for term in part.get_summands()]

    def convert_to_basis(self, width: int) -> FeatureMap | None:
        bases = [basis for part in self.parts if (basis := part.convert_to_basis(width))]
        return BasisSum(bases, width) if len(bases) == len(self.parts) else None

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    """The elementwise product of kernels."""

    combine = operator.mul
    saved_key = "product"

    def differentiate_pairs(
        self, pairs: Pairs, cotangents: Array, is_required: Iterator[bool]
    ) -> list[Array]:
        values = [part.evaluate_pairs(pairs) for part in self.parts]
        gradients = []
        for index, part in enumerate(self.parts):
            weighted = prod(values[:index] + values[index + 1 :], start=cotangents)
            gradients += part.differentiate_pairs(pairs, weighted, is_required)
        return gradients

    def get_summands(self) -> list[Kernel]:
        """Distribute scalar factors over a sum."""
        scalars = [part for part in self.parts if _is_scalar_factor(part)]
        others = [part for part in self.parts if part not in scalars]
        if len(others) == 1 and isinstance(others[0], Sum):
            return [Product.from_operands(*scalars, term) for term in others[0].get_summands()]
        return [self]

    def get_factors(self) -> tuple[Kernel, ...]:
        return self.parts

    def convert_to_basis(self, width: int) -> FeatureMap | None:
        variances = [part.get_parameter("c") for part in self.parts if part.is_constant]
        others = [part for part in self.parts if not part.is_constant]
        bases = [basis for part in others if (basis := part.convert_to_basis(width))]
        if len(bases) < len(others):
            return None
        unscaled = BasisProduct(bases, width) if len(bases) > 1 else next(iter(bases), None)
        return ScaledBasis(prod(variances), unscaled) if variances else unscaled

    def __repr__(self) -> str:
        def format_factor(part: Kernel) -> str:
            if _is_scalar_factor(part):
                return format_parameter(part.get_parameter("c"))
            return f"({part!r})" if isinstance(part, Sum) else repr(part)

        return " * ".join(map(format_factor, self.parts))


def require_kernel(kernel: object) -> Kernel:
    """Return `kernel`, or raise TypeError if it is not a `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"kernel must be a gpppl kernel such as gpppl.Matern52(ls=1), not {kernel!r}."
        )
    return kernel
