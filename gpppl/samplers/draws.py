"""The buffer in which a run stores its draws."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from gpppl.utils.types import Array, IntArray


@dataclass
class Draws:
    """Arrays of shape (chain, draw, ...), and the statistics of the run that fills them."""

    chain_count: int
    capacity: int
    """The number of draws requested for each chain."""
    arrays: dict[str, Array] = field(default_factory=dict)
    thin: float = 1
    """The mean number of steps per stored draw. Below 1, consecutive draws can share a θ."""
    tune: int = 0
    """The number of warm-up steps."""
    pareto_k: float = np.nan
    max_weight_fraction: float = 0.0
    """The heaviest proposal's fraction of the total importance weight."""
    interrupted: bool = False
    warnings: list[str] = field(default_factory=list)
    """The problems of these draws that R-hat and ESS cannot detect."""
    draw_counts: IntArray = field(init=False)
    """The number of draws stored in each chain."""
    _lock: threading.Lock = field(init=False, repr=False, default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.draw_counts = np.zeros(self.chain_count, dtype=int)

    def append_draw(self, chain_index: int, values: Mapping[str, Array | float]) -> None:
        """Append one draw to one chain."""
        if not self.arrays:
            self._allocate_arrays({name: np.shape(value) for name, value in values.items()})
        for name, value in values.items():
            self.arrays[name][chain_index, self.draw_counts[chain_index]] = value
        self.draw_counts[chain_index] += 1

    def extend_chains(self, values: dict[str, Array]) -> None:
        """Append the same number of draws to each chain, from arrays (chain, draw, ...)."""
        start = self.draw_counts[0]
        count = values["theta"].shape[1]
        if count == self.capacity:
            self.arrays = values
        else:
            self._allocate_arrays({name: value.shape[2:] for name, value in values.items()})
            for name, value in values.items():
                self.arrays[name][:, start : start + count] = value
        self.draw_counts += count

    def _allocate_arrays(self, shapes: dict[str, tuple[int, ...]]) -> None:
        with self._lock:
            self.arrays = self.arrays or {
                name: np.empty((self.chain_count, self.capacity, *shape))
                for name, shape in shapes.items()
            }

    def count_steps(self, chain_index: int, offset: int = 0) -> int:
        """Return the number of steps that precede a chain's next draw, or a later one."""
        count = self.draw_counts[chain_index] + offset
        return ceil((count + 1) * self.thin) - ceil(count * self.thin)

    def count_held_draws(self, chain_index: int) -> int:
        """Return the number of a chain's next draws that have no step between them."""
        remaining_count = int(self.capacity - self.draw_counts[chain_index])
        offsets = range(1, remaining_count)
        return next((x for x in offsets if self.count_steps(chain_index, x)), remaining_count)

    def increase_thinning(self, factor: float) -> None:
        """Keep evenly spaced draws, one in `factor`, which frees the rest of the buffer."""
        retained_count = int(self.capacity / factor)
        indices = self.capacity - 1 - (factor * np.arange(retained_count)[::-1]).astype(int)
        # An interrupt during the copy must not expose partly overwritten draws.
        self.draw_counts[:] = 0
        for array in self.arrays.values():
            for chain in array:
                chain[:retained_count] = chain[indices]
        self.thin *= factor
        self.draw_counts[:] = retained_count

    def get_finished_arrays(self) -> dict[str, Array]:
        """Return views of the arrays, truncated to the length of the shortest chain."""
        return {name: array[:, : self.draw_counts.min()] for name, array in self.arrays.items()}
