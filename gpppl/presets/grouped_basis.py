"""Which terms of a grouped kernel get a basis: those with many distinct inputs in one group.

A term without an `Indicator` has one group. The other terms stay exact.
"""

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel, Product
from gpppl.kernels.approximations import Inducing
from gpppl.kernels.categorical import Indicator
from gpppl.solvers.grouped import find_used_columns, split_indicators
from gpppl.solvers.grouping import Grouping
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.utils.types import Array

MAX_EXACT_GROUP_POINTS = 300
MAX_EXACT_CURVE_POINTS = 600
"""From this many distinct rows, terms of one input get a basis, which is then always small."""


def _list_infinite_factors(term: Kernel, width: int) -> list[Kernel]:
    factors = (x for x in term.get_factors() if not isinstance(x, Indicator))
    return [factor for factor in factors if not factor.convert_to_basis(width)]


def is_costly_term(term: Kernel, points: Array) -> bool:
    """Return whether a summand with its parameters set needs a basis, and can have one."""
    width = points.shape[1]
    columns, _ = split_indicators(term, width)
    factor_count = len(_list_infinite_factors(term, width))
    if not factor_count or (columns and factor_count > 1):
        return False
    distinct_points = UniqueInputs(points * find_used_columns(term, width)).points
    return bool(Grouping(distinct_points, columns).layout.sizes.max() > MAX_EXACT_GROUP_POINTS)


def needs_grouped_basis(kernel: Kernel, points: Array, max_exact_points: int) -> bool:
    """Return whether any summand of a grouped `kernel` should get a basis."""
    width = points.shape[1]
    terms = [term for term in kernel.get_summands() if is_costly_term(term, points)]
    masks = (find_used_columns(split_indicators(term, width)[1], width) for term in terms)
    are_curves = all(mask.sum() == 1 for mask in masks)
    return bool(terms) and len(points) > (
        MAX_EXACT_CURVE_POINTS if are_curves else max_exact_points
    )


def approximate_within_groups(term: Kernel, reference: Kernel, points: Inputs) -> Kernel:
    """Return `term` with an inducing-point basis, inside any `Indicator` factors.

    `reference` is `term` with numeric parameters, after any amplitude that was added to it.
    """
    width = points.values.shape[1]
    if not split_indicators(reference, width)[0]:
        return Inducing(term, points, reference=reference)
    factors = list(term.get_factors())
    references = reference.get_factors()[-len(factors) :]
    index = references.index(_list_infinite_factors(reference, width)[0])
    factors[index] = Inducing(factors[index], points, reference=references[index])
    return Product(tuple(factors))
