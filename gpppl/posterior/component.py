"""One component of a GP's predictive mixture."""

from collections.abc import Callable
from dataclasses import dataclass

from pytensor.graph import Variable

from gpppl.solvers.base import TermIndex
from gpppl.solvers.derivatives import AnyQuery
from gpppl.utils.types import Array

type Given = dict[Variable, Array]
"""Values of the model's other free variables, with a first axis of draws."""


@dataclass
class Component:
    """The posterior at one θ: one or many normal distributions of f minus its mean."""

    predict_moments: Callable[[AnyQuery, TermIndex], tuple[Array, Array]]
    given: Given
    """The model's other variables, with a value for each of those distributions."""
    weight: float | None = None
    """Its probability in the mixture. None if all the distributions have equal weights."""
