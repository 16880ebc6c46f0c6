"""Prior draws of a GP as functions, from random Fourier features."""

from collections.abc import Callable

import numpy as np

from gpppl.kernels.algebra import Kernel, Product, Sum
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.types import Array, Rng

type SamplePath = Callable[[Array], Array]
"""Maps points of shape (point_count, width) to values of shape (point_count,)."""

FREQUENCY_COUNT = 512
_CHUNK_SIZE = 2048


def draw_prior_function(kernel: Kernel, origin: Array, rng: Rng) -> SamplePath:
    """Draw a function whose covariance is `kernel`. Phases are measured from the point `origin`."""
    width = len(origin)
    has_levels = any(leaf.get_level_columns(width) for leaf in kernel.iterate_leaves())
    if not has_levels and (basis := kernel.convert_to_basis(width)):
        weights = rng.standard_normal(basis.count_functions(width))
        return lambda points: basis.evaluate_features(points) @ weights
    if isinstance(kernel, Sum):
        return add_functions([draw_prior_function(part, origin, rng) for part in kernel.parts])
    factors = kernel.get_factors()
    if sums := [factor for factor in factors if isinstance(factor, Sum)]:
        others = [factor for factor in factors if factor is not sums[0]]
        terms = (Product.from_operands(*others, term) for term in sums[0].parts)
        return draw_prior_function(Sum.from_operands(*terms), origin, rng)
    return _draw_product_function(factors, origin, rng)


def add_functions(functions: list[SamplePath]) -> SamplePath:
    """Return the pointwise sum of `functions`."""
    return lambda points: np.sum([function(points) for function in functions], axis=0)


def _draw_product_function(factors: tuple[Kernel, ...], origin: Array, rng: Rng) -> SamplePath:
    """Each of `factors` is stationary, is a finite basis, or has level columns."""
    width = len(origin)
    level_paths = [
        factor.draw_level_paths(FREQUENCY_COUNT, origin, rng)
        for factor in factors
        if factor.get_level_columns(width)
    ]
    factors = tuple(factor for factor in factors if not factor.get_level_columns(width))
    stationary = [factor for factor in factors if not factor.convert_to_basis(width)]
    finite = [factor for factor in factors if factor not in stationary]
    envelope = Product.from_operands(1.0, *finite).convert_to_basis(width)
    assert envelope is not None
    # The spectrum of a product is the distribution of a sum of independent frequencies.
    frequencies = np.zeros((FREQUENCY_COUNT, width))
    for factor in stationary:
        frequencies += factor.draw_frequencies(FREQUENCY_COUNT, width, rng)
    phases = rng.uniform(0, 2 * np.pi, FREQUENCY_COUNT)
    normals = rng.standard_normal((FREQUENCY_COUNT, envelope.count_functions(width)))
    weights = normals * np.sqrt(2 / FREQUENCY_COUNT)

    def evaluate_chunk(points: Array) -> Array:
        cosines = np.cos((points - origin) @ frequencies.T + phases)
        for evaluate_paths in level_paths:
            cosines *= evaluate_paths(points)
        return (cosines @ weights * envelope.evaluate_features(points)).sum(axis=1)

    return lambda points: np.concatenate(
        [evaluate_chunk(points[rows]) for rows in iterate_chunks(len(points), _CHUNK_SIZE)]
    )
