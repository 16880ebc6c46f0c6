"""Validation of arguments that many public functions share."""

import numpy as np

from gpppl.utils.types import RandomSeed, Rng


def read_count(value: object, label: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise ValueError unless it is an integer ≥ `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{label} must be a whole number ≥ {minimum}, not {value!r}.")
    return int(value)


def read_seed(random_seed: RandomSeed) -> Rng:
    """Return a generator for a seed. A `Generator` is returned as it is."""
    if isinstance(random_seed, np.random.RandomState):
        return np.random.default_rng(random_seed.randint(2**31, size=4))
    return np.random.default_rng(random_seed)
