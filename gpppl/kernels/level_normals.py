"""Standard normals that are a function of a level, for sample paths on unseen levels too."""

import numpy as np

from gpppl.utils.types import Array, Rng


class LevelNormals:
    """`count` independent standard normals for each possible row of codes."""

    def __init__(self, count: int, rng: Rng) -> None:
        self.count = count
        self.seed = int(rng.integers(2**63))

    def evaluate(self, codes: Array) -> Array:
        """Map `codes` of shape (point_count, column_count) to shape (point_count, count)."""
        # Adding zero turns −0.0 into 0.0, which has other bits.
        distinct, index = np.unique(codes + 0.0, axis=0, return_inverse=True)
        normals = np.empty((len(distinct), self.count))
        for row, bits in zip(normals, np.ascontiguousarray(distinct).view(np.uint64), strict=True):
            np.random.default_rng([self.seed, *bits.tolist()]).standard_normal(out=row)
        return normals[index]
