"""The scalars on which draws are compared: hyperparameters, f at some inputs, the log likelihood.

They come from the model's own graph, so they are independent of `sample`'s analysis of it.
"""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors, graph_replace

from gpppl.graph.affine import strip_identities
from gpppl.graph.interpreter import BatchedGraphFunction, evaluate_graph, stabilize_log_density
from gpppl.graph.marker import find_gps
from gpppl.models.initial_values import compute_initial_values
from gpppl.utils.arrays import iterate_chunks
from gpppl.utils.labels import format_element_labels
from gpppl.utils.types import Array, IntArray

LOG_LIKELIHOOD = "log likelihood"
_MAX_UNTHINNED_SIZE = 16
"""A variable with at most this many elements, such as a lengthscale per input, is used in full."""


class Quantities:
    """A function from a sampler's draws to the scalars that `names` lists.

    It selects `point_count` evenly spaced elements of each GP, and of any other long vector.
    """

    def __init__(self, model: pm.Model, point_count: int, log_likelihood: bool) -> None:
        self.model = model
        self._has_log_likelihood = log_likelihood
        initial_values = compute_initial_values(model, model.free_RVs, {}, transformed=False)
        gps = [gp for gp in find_gps(model.deterministics) if not gp.definition.is_integrated]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.indices: dict[Variable, IntArray] = {}
        """The flat indices that are selected from each variable."""
        for rv, value in zip(model.free_RVs, initial_values, strict=True):
            self.shapes[rv.name] = np.shape(value)
            if all(rv is not gp.randomness for gp in gps):
                size = np.size(value)
                count = size if size <= _MAX_UNTHINNED_SIZE else point_count
                self.indices[rv] = _select_spaced_elements(np.arange(size), count)
        for x in model.deterministics:
            for gp in (gp for gp in gps if strip_identities(x) is gp.output):
                self.indices[x] = _select_spaced_elements(
                    gp.definition.unique_inputs.first, point_count
                )
                self.shapes[x.name] = gp.definition.unique_inputs.index.shape
                gps = [other for other in gps if other is not gp]
        if not self.indices:
            raise ValueError("The model has no free variables, so there is nothing to sample.")
        self.names: list[str] = []
        for x, indices in self.indices.items():
            for index in indices:
                key = np.unravel_index(index, self.shapes[x.name])
                self.names += format_element_labels(x.name, *([i] for i in key))
        if log_likelihood:
            self.names.append(LOG_LIKELIHOOD)
        self._functions: dict[frozenset[str], tuple[list[Variable], BatchedGraphFunction]] = {}

    def __call__(self, draws: Mapping[str, Array]) -> Array:
        """Map arrays of shape (chain, draw, ...) to one of shape (chain, draw, quantity)."""
        if (stored := frozenset(draws)) not in self._functions:
            self._functions[stored] = self._compile_function(stored)
        used, function = self._functions[stored]
        shape = draws[used[0].name].shape[:2]
        for x in used:
            expected_shape = (*shape, *self.shapes.get(x.name, draws[x.name].shape[2:]))
            if (actual_shape := draws[x.name].shape) != expected_shape:
                raise ValueError(
                    f"The draws of {x.name} have shape {actual_shape}, not {expected_shape}."
                )
        inputs = [draws[x.name].reshape(-1, *draws[x.name].shape[2:]) for x in used]
        total = len(inputs[0])
        for rv in self.model.observed_RVs if self._has_log_likelihood else ():
            y = evaluate_graph(self.model.rvs_to_values[rv])
            inputs.append(np.broadcast_to(y, (total, *y.shape)))
        result = np.empty((total, len(self.names)))
        # The graph may hold a covariance matrix for each draw.
        for chunk in iterate_chunks(total, 2**22 // max(x[0].size for x in inputs) ** 2):
            count = chunk.stop - chunk.start
            values = [x.reshape(count, -1) for x in function(count, *(x[chunk] for x in inputs))]
            # The log likelihood, if any, follows the selected variables.
            columns = [
                x[:, indices] for x, indices in zip(values, self.indices.values(), strict=False)
            ]
            result[chunk] = np.hstack(columns + values[len(columns) :])
        return result.reshape(*shape, -1)

    def _compile_function(
        self, names: frozenset[str]
    ) -> tuple[list[Variable], BatchedGraphFunction]:
        model = self.model
        observed = model.observed_RVs if self._has_log_likelihood else []
        stored = [x for x in model.unobserved_RVs if x.name in names]
        parents = [x for rv in observed for x in rv.owner.inputs]
        dependencies = set(ancestors([*self.indices, *parents], stored + model.basic_RVs))
        if missing := [rv.name for rv in model.free_RVs if rv in dependencies and rv not in stored]:
            raise ValueError(f"The sampler's draws lack {', '.join(missing)}.")
        used = [x for x in stored if x in dependencies]
        substitutions = {x: x.type() for x in used + observed}
        outputs = [
            substitutions[x] if x in substitutions else _substitute_inputs(x, substitutions)
            for x in self.indices
        ]
        if observed:
            terms = [
                pm.logp(_substitute_inputs(rv, substitutions), substitutions[rv], warn_rvs=False)
                for rv in observed
            ]
            outputs.append(stabilize_log_density(pt.add(0.0, *(term.sum() for term in terms))))
        return used, BatchedGraphFunction(list(substitutions.values()), outputs)


def _substitute_inputs(variable: Variable, substitutions: dict[Variable, Variable]) -> Variable:
    others = {old: new for old, new in substitutions.items() if old is not variable}
    return graph_replace(variable, others, strict=False)


def _select_spaced_elements(indices: IntArray, count: int) -> IntArray:
    # Saved runs depend on this rounding, which differs from that of `select_spaced_indices`.
    return indices[np.unique(np.linspace(0, len(indices) - 1, count).round().astype(int))]
