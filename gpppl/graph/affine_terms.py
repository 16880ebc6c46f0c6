"""The terms of an affine form, and the operations that keep a term sparse."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from gpppl.graph.gaussian_variables import GaussianVariable
from gpppl.graph.marker import MarkedGP
from gpppl.utils.types import IntArray

MIN_SPARSE_SIZE = 64
"""A source with fewer elements always gets a dense design matrix."""
MAX_SPARSE_WIDTH = 128
"""The number of elements on which one entry of a sparse term may depend."""
MIN_GROUP_COUNT = 4
"""A sparse term's entry depends on at most one in this many of the source's elements."""
_MAX_MATRIX_ENTRIES = 2**27


class NotAffineError(Exception):
    """A node is not affine in the weights, or its design matrix would be too large."""


@dataclass(frozen=True, eq=False)
class Source:
    """A normal vector: independent, a `gpppl.GP` (`gp`), or with a `covariance` matrix."""

    rv: Variable
    size: int
    gp: MarkedGP | None = None
    covariance: Variable | None = None
    output: Variable | None = None
    """The node whose value is the correlated vector."""
    variable: GaussianVariable | None = None
    """Set if the elements are not `rv`'s own, but the standard normal weights that determine it."""
    kronecker_roots: tuple[Variable, ...] = ()
    """If set, the elements are the Kronecker product of these matrices times `rv`."""

    @property
    def is_independent(self) -> bool:
        """Whether the elements are independent, so that they can have a design matrix."""
        return self.output is None and not self.kronecker_roots


@dataclass(frozen=True)
class AffineTerm:
    """Each entry is one element of the source (`index`) or a linear combination (`matrix`).

    The matrix has a first axis for the elements, which are multiplied by `scales` beforehand. If
    `elements` is set, it has the matrix's shape, and gives the element of each coefficient. In
    `index` and `elements`, −1 stands for no element.
    """

    source: Source
    scales: Variable
    index: IntArray | None = None
    matrix: Variable | None = None
    elements: IntArray | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether the source is large and independent, and each entry has few of its elements."""
        is_large = self.source.is_independent and self.source.size >= MIN_SPARSE_SIZE
        return is_large and (self.index is not None or self.elements is not None)

    def list_coefficients(self) -> tuple[IntArray, Variable]:
        """Return `elements` and `matrix`, for a term that `is_sparse`."""
        if self.index is not None:
            return self.index[None], pt.as_tensor(np.ones((1, *self.index.shape)))
        assert self.elements is not None
        return self.elements, self.matrix

    def replace_matrix(self, matrix: Variable, elements: IntArray | None = None) -> AffineTerm:
        """Return a term with the same source and scales, and these coefficients."""
        return replace(self, index=None, matrix=matrix, elements=elements)

    def build_matrix(self) -> Variable:
        """Return the dense matrix, whose first axis has all the source's elements."""
        size = self.source.size
        if (first := self.index if self.elements is None else self.elements[0]) is None:
            return self.matrix
        if not self.source.is_independent or first.size * size > _MAX_MATRIX_ENTRIES:
            raise NotAffineError
        if self.elements is None:
            return pt.as_tensor(np.equal.outer(np.arange(size), first).astype(float))
        rows = self.elements.reshape(len(self.elements), -1)
        # The extra last row receives the coefficients of no element.
        entries = pt.zeros((size + 1, first.size))[pt.constant(rows), pt.arange(first.size)]
        dense = entries.inc(pt.reshape(self.matrix, rows.shape))[:-1]
        return dense.reshape((size, *first.shape))

    def multiply_entries(self, factor: Variable) -> AffineTerm:
        """Multiply `factor` into `scales` where possible, so that `matrix` stays constant in θ."""
        if self.source.output is not None:
            raise NotAffineError
        if all(factor.type.broadcastable):
            return replace(self, scales=self.scales * factor.squeeze())
        if self.source.kronecker_roots:
            raise NotAffineError
        index = self.index
        if index is not None and index.min() >= 0 and len(np.unique(index)) == index.size:
            entry_indices = np.zeros(self.source.size, dtype=int)
            entry_indices[index.ravel()] = np.arange(index.size)
            factors = (factor * np.ones(index.shape)).ravel()[entry_indices]
            return replace(self, scales=self.scales * factors)
        if self.is_sparse:
            elements, matrix = self.list_coefficients()
            return self.replace_matrix(matrix * factor, elements)
        return self.replace_matrix(self.build_matrix() * factor)

    def broadcast_entries(self, old_shape: tuple[int, ...], shape: tuple[int, ...]) -> AffineTerm:
        """Return the term of a node of `old_shape` that is broadcast to `shape`."""
        if self.index is not None:
            return replace(self, index=np.broadcast_to(self.index, shape))
        new_axes = (slice(None), *[None] * (len(shape) - len(old_shape)))
        matrix = pt.as_tensor(self.matrix)[new_axes] * np.ones(shape)
        if self.elements is None:
            return self.replace_matrix(matrix)
        elements = np.broadcast_to(self.elements[new_axes], (len(self.elements), *shape))
        return self.replace_matrix(matrix, elements)

    def contract_axis(
        self, axis: int, weights: Variable | None, shape: tuple[int, ...]
    ) -> AffineTerm | None:
        """Sum a sparse term over `axis`, or multiply that axis by the matrix `weights`.

        The result has this `shape`. Returns None if it would not be sparse.
        """
        elements, matrix = self.list_coefficients()
        elements = np.moveaxis(elements, axis + 1, 1)
        matrix = pt.moveaxis(matrix, axis + 1, 1)
        count, length, *other_lengths = elements.shape
        has_equal_elements = bool((elements == elements[:, :1]).all())
        width = count if has_equal_elements else count * length
        if width > min(MAX_SPARSE_WIDTH, self.source.size // MIN_GROUP_COUNT):
            return None
        if weights is not None:
            other_lengths.append(shape[axis])
            matrix = matrix[..., None] * pt.expand_dims(weights, tuple(range(1, len(shape))))
            elements = np.broadcast_to(elements[..., None], (count, length, *other_lengths))
        if has_equal_elements:
            elements = elements[:, 0]
            matrix = matrix.sum(axis=1)
        else:
            elements = elements.reshape(width, *other_lengths)
            matrix = matrix.reshape(elements.shape)
        if weights is not None:
            elements = np.moveaxis(elements, -1, axis + 1)
            matrix = pt.moveaxis(matrix, -1, axis + 1)
        return self.replace_matrix(matrix, elements)


@dataclass(frozen=True)
class AffineForm:
    """The value of a node of this `shape`, as `offset` plus the sum of `terms`."""

    shape: tuple[int, ...]
    terms: list[AffineTerm]
    offset: Variable | None
    """The value when every source is zero. None means zero."""

    def build_offset(self) -> Variable:
        return pt.as_tensor(np.zeros(self.shape)) if self.offset is None else self.offset

    def broadcast_entries(self, shape: tuple[int, ...]) -> AffineForm:
        """Return the form of this node after broadcasting it to `shape`."""
        if self.shape == shape:
            return self
        terms = [term.broadcast_entries(self.shape, shape) for term in self.terms]
        return AffineForm(
            shape, terms, None if self.offset is None else self.offset + np.zeros(shape)
        )


def concatenate_forms(parts: Sequence[AffineForm], axis: int) -> AffineForm:
    """Return the form of a concatenation. Indices into one source are merged into one term."""
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    shape = (*parts[0].shape[:axis], ends[-1], *parts[0].shape[axis + 1 :])
    terms = []
    merged: dict[tuple[Source, Variable, int], IntArray] = {}
    for part, end in zip(parts, ends, strict=True):
        start = end - part.shape[axis]
        occurrences = Counter[tuple[Source, Variable]]()
        for term in part.terms:
            if term.index is None:
                terms.append(_pad_term(term, part.shape, axis, (start, ends[-1] - end)))
                continue
            occurrences[term.source, term.scales] += 1
            key = term.source, term.scales, occurrences[term.source, term.scales]
            if key not in merged:
                merged[key] = np.full(shape, -1)
                terms.append(replace(term, index=merged[key]))
            merged[key][(*[slice(None)] * axis, slice(start, end))] = term.index
    if all(part.offset is None for part in parts):
        return AffineForm(shape, terms, None)
    offsets = [part.build_offset() + np.zeros(part.shape) for part in parts]
    return AffineForm(shape, terms, pt.concatenate(offsets, axis))


def _pad_term(
    term: AffineTerm, shape: tuple[int, ...], axis: int, lengths: tuple[int, int]
) -> AffineTerm:
    """Add `lengths` zero entries before and after those along `axis`."""
    count = term.source.size if term.elements is None else len(term.elements)
    before, after = (
        pt.zeros((count, *shape[:axis], length, *shape[axis + 1 :])) for length in lengths
    )
    matrix = pt.concatenate([before, term.matrix, after], axis + 1)
    if term.elements is None:
        return term.replace_matrix(matrix)
    widths = [lengths if index == axis + 1 else (0, 0) for index in range(len(shape) + 1)]
    return term.replace_matrix(matrix, np.pad(term.elements, widths, constant_values=-1))
