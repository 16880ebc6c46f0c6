"""Type aliases that every package uses. Importing them loads neither pandas nor PyTensor."""

from collections.abc import Hashable, Mapping, Sequence
from datetime import date, timedelta
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd
    from pytensor.tensor import TensorVariable

type Array = NDArray[np.float64]
type IntArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]

type Rng = np.random.Generator
type RandomSeed = (
    int | np.integer | Sequence[int] | np.random.SeedSequence | Rng | np.random.RandomState | None
)

type ColumnLike = ArrayLike | pd.Series | pd.Index | pd.DataFrame | Sequence[date | timedelta]
"""A user's y or sigma: a scalar, a vector, or a table with one column."""
type TableLike = ColumnLike | Mapping[str, ColumnLike] | Mapping[Hashable, ColumnLike]
"""A user's X: a vector, a matrix with a row per point, or a table with labeled columns."""

type Tensor = Array | TensorVariable
"""An array that is either numeric or a node of a PyTensor graph."""
type Value = float | Tensor
"""A scalar or an array that is either numeric or a node of a PyTensor graph."""
type ParameterLike = Value | timedelta | np.timedelta64 | Sequence[Value]
"""A user's hyperparameter: a number, a duration, a PyMC variable, or one of those per input."""
type ArrayNamespace = ModuleType
"""`numpy` or `pytensor.tensor`."""
