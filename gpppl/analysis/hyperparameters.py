"""A model's hyperparameters as one unconstrained vector θ, with PyMC's priors and transforms."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from gpppl.graph.gaussian_variables import list_log_normalizers
from gpppl.graph.interpreter import (
    BatchedGraphFunction,
    KnownValues,
    stabilize_log_density,
)
from gpppl.models.initial_values import InitialValue, compute_initial_values
from gpppl.utils.types import Array


class Hyperparameters:
    """The hyperprior. `thetas` have shape (count, size), and `start` is the initial θ."""

    def __init__(
        self, model: pm.Model, rvs: list[Variable], other_terms: list[Variable], known: KnownValues
    ) -> None:
        """`other_terms` are the potentials and observed variables that depend on θ only."""
        self.model = model
        self.rvs = rvs
        self._other_terms = other_terms
        self._known = known
        self.names: list[str] = [rv.name for rv in rvs]
        start = self._compute_initial_values({})
        self._shapes = [np.shape(value) for value in start]
        self._boundaries = np.cumsum([0, *(np.size(value) for value in start)])
        self.start = self._concatenate_values([np.asarray(value)[None] for value in start], 1)[0]

    def compute_initial_point(
        self, initvals: Mapping[str, InitialValue] | Mapping[Variable, InitialValue]
    ) -> Array:
        """Return θ for `initvals`, whose keys may name constrained or transformed variables."""
        model = self.model
        by_name = {getattr(key, "name", key): value for key, value in initvals.items()}
        values = self._compute_initial_values(
            {rv: by_name[rv.name] for rv in self.rvs if rv.name in by_name}
        )
        for index, rv in enumerate(self.rvs):
            name = model.rvs_to_values[rv].name
            value = by_name.get(name, values[index]) if name != rv.name else values[index]
            try:
                values[index] = np.broadcast_to(value, self._shapes[index])
            except ValueError:
                raise ValueError(
                    f"initvals gives {name} shape {np.shape(value)}; "
                    f"expected {self._shapes[index]}."
                ) from None
            if not np.isfinite(values[index]).all():
                raise ValueError(f"initvals puts {rv.name} outside the support of its prior.")
        return self._concatenate_values([value[None] for value in values], 1)[0]

    def evaluate_prior(self, thetas: Array) -> tuple[Array, list[Array]]:
        """Return the log prior, with its Jacobian, and each variable's constrained values."""
        log_prior, *values = self._prior_function(len(thetas), *self.split_vector(thetas))
        return log_prior, values

    def split_vector(self, thetas: Array) -> list[Array]:
        """Return each variable's unconstrained values."""
        return [
            thetas[:, start:end].reshape(len(thetas), *shape)
            for start, end, shape in zip(
                self._boundaries[:-1], self._boundaries[1:], self._shapes, strict=True
            )
        ]

    def unconstrain_values(self, count: int, values: Sequence[Array]) -> Array:
        """Return `thetas` for each variable's `count` constrained values."""
        return self._concatenate_values(self._unconstraining_function(count, *values), count)

    def get_coordinates(self, rv: Variable) -> range:
        """Return the indices of `rv`'s elements in θ."""
        index = self.rvs.index(rv)
        return range(self._boundaries[index], self._boundaries[index + 1])

    @cached_property
    def log_prior_graph(self) -> Variable:
        """The log prior, with its Jacobian, as a graph of the model's value variables."""
        terms = self.rvs + self._other_terms
        log_prior = stabilize_log_density(self.model.logp(terms)) if terms else pt.as_tensor(0.0)
        normalizers = list_log_normalizers(x for x in self.model.free_RVs if x not in self.rvs)
        return sum(self.model.replace_rvs_by_values(normalizers), log_prior)

    @cached_property
    def _prior_function(self) -> BatchedGraphFunction:
        model = self.model
        inputs = [model.rvs_to_values[rv] for rv in self.rvs]
        return BatchedGraphFunction(
            inputs, [self.log_prior_graph, *model.replace_rvs_by_values(self.rvs)]
        )

    @cached_property
    def _unconstraining_function(self) -> BatchedGraphFunction:
        transforms = (self.model.rvs_to_transforms[rv] for rv in self.rvs)
        outputs = [
            t.forward(rv, *rv.owner.inputs) if t else rv
            for rv, t in zip(self.rvs, transforms, strict=True)
        ]
        return BatchedGraphFunction(self.rvs, outputs, self._known)

    def _compute_initial_values(self, initvals: Mapping[Variable, InitialValue]) -> list[Array]:
        return compute_initial_values(self.model, self.rvs, initvals, transformed=True)

    @staticmethod
    def _concatenate_values(parts: Sequence[Array], count: int) -> Array:
        return np.hstack([np.empty((count, 0)), *(part.reshape(count, -1) for part in parts)])
