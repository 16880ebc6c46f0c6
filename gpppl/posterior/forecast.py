"""At new inputs: f's mean, and the distribution of y given f."""

from collections.abc import Callable, Hashable, Mapping
from copy import copy

import numpy as np
from numpy.typing import ArrayLike
from pymc.distributions.censored import CensoredRV
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.tensor.random.basic import BernoulliRV
from pytensor.tensor.subtensor import AdvancedSubtensor

from gpppl.analysis.blocks import Block
from gpppl.graph.affine import strip_identities
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on, evaluate_graph
from gpppl.inputs.frames import Inputs, read_inputs, require_aligned_rows
from gpppl.kernels.categorical import report_unseen_levels
from gpppl.kernels.feature_derivatives import Direction
from gpppl.models.gp import build_mean_graph
from gpppl.posterior.component import Given
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.observation import Observation, make_normal, read_observation
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.presets.outputs import OUTPUT_INDEX, read_output_inputs
from gpppl.presets.row_values import RowValues
from gpppl.solvers.base import TermIndex
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, TableLike

_DATA_ADVICE = "Make what varies by row pm.Data, and give its new values as data={name: values}."
_ROW_WISE_ADVICE = "Center and scale with constants, not with statistics such as x.mean()."


class Forecast:
    """The graph between one GP and y, evaluated at new inputs.

    In the methods, `rows` selects new inputs, and `given` maps the model's other free variables
    to their draws.
    """

    observation: Observation
    """y's distribution, which is set if `no_y_reason` is None."""
    direction: Direction | None = None
    """The input in which f is differentiated, if it is."""

    def __init__(
        self,
        fit: PosteriorDraws,
        X_new: TableLike,
        data: Mapping[str, ArrayLike] | None,
        gp: str | None,
        term: str | None,
    ) -> None:
        self.fit = fit
        self.block = fit.get_gp_block(gp)
        assert self.block.gp is not None
        self.gp = self.block.gp
        if fit.specification and fit.specification.has_outputs:
            inputs = read_output_inputs(X_new, self.gp.definition.inputs, None)
            data = {**(data or {}), OUTPUT_INDEX: inputs.values[:, -1]}
        else:
            inputs = read_inputs(X_new, like=self.gp.definition.inputs, label="X_new")
        self.points = inputs.values
        self.term = _read_term(self.block, term)
        kernel = self.block.kernel
        used_kernel = kernel if self.term is None else kernel.get_summands()[self.term]
        report_unseen_levels(used_kernel, self.gp.definition.inputs, inputs)
        rows = fit.specification.rows if fit.specification else RowValues()
        self._data = self._read_data(rows.complete_new_values(data or {}), inputs)
        likelihood = fit.likelihood
        self.is_bernoulli = likelihood is not None and isinstance(likelihood.owner.op, BernoulliRV)
        self.no_y_reason = self._validate_graph()
        """Why y can't be predicted; None if it can, and empty if it was not asked for."""

    @property
    def has_mu(self) -> bool:
        """Whether the expected y is known, and a link or further terms make it differ from f."""
        if self.no_y_reason is not None or not self.observation.has_exact_moments:
            return False
        if (center := self.observation.center) is None:
            return True
        if self.block.rv is None:
            # With further terms, an integrated model's y has no value at new inputs.
            return False
        if center.owner and isinstance(center.owner.op, AdvancedSubtensor):
            center = center.owner.inputs[0]
        return strip_identities(center) is not self.gp.output

    def compute_mean(self, rows: slice, given: Mapping[Variable, Array], count: int) -> Array:
        """Return f's prior mean at `count` draws. It broadcasts to shape (draw, row)."""
        if self.term is not None:
            return np.zeros((1, 1))
        mean = self.gp.mean
        function = self.gp.definition.mean_function
        if function is not None:
            mean = build_mean_graph(function, self.points[rows])
            # The function closes over the variables of the model in which it was first used.
            named = self.fit.model.named_vars
            replacements = {
                x: named[x.name] for x in ancestors([mean]) if named.get(x.name, x) is not x
            }
            mean = (
                replacements[mean]
                if mean in replacements
                else graph_replace(mean, replacements, strict=False)
            )
        return self._evaluate_outputs([mean], rows, given, count, {})[0]

    def compute_parameters(
        self, rows: slice, given: Mapping[Variable, Array], f: Array, mean: Array
    ) -> list[Array]:
        """Return the parameters of y's distribution; with Gaussian noise, its mean and sd."""
        outputs = self.observation.parameters
        if self.block.rv is None:
            zeros = outputs[0].owner.inputs[0]
            values = {zeros: f - mean, self.gp.mean: mean[:, 0] if self.gp.mean.ndim == 0 else mean}
            return self._evaluate_outputs(outputs, rows, given, len(f), values)
        # At new inputs, f[idx] is f itself.
        entries = [
            x
            for x in ancestors(outputs, [self.gp.output])
            if x.owner
            and isinstance(x.owner.op, AdvancedSubtensor)
            and strip_identities(x.owner.inputs[0]) is self.gp.output
        ]
        return self._evaluate_outputs(
            outputs, rows, given, len(f), dict.fromkeys([self.gp.output, *entries], f)
        )

    def _evaluate_outputs(
        self,
        outputs: list[Variable],
        rows: slice,
        given: Mapping[Variable, Array],
        count: int,
        overrides: dict[Variable, Array],
    ) -> list[Array]:
        values = {
            rv: x for rv, x in given.items() if depends_on(outputs, [rv], overrides)
        } | overrides
        values = {x: v for x, v in values.items() if x.owner is not None}
        new = {x: v[rows] if is_per_row else v for x, (v, is_per_row) in self._data.items()}
        function = BatchedGraphFunction(list(values), outputs, self.fit.known, new)
        return [x.reshape(count, -1) for x in function(count, *values.values())]

    def _read_data(
        self, data: Mapping[str, ArrayLike], inputs: Inputs
    ) -> dict[Variable, tuple[Array, bool]]:
        """Return the new values of `pm.Data`, each with whether it has an entry per row."""
        shared = {x.name: x for x in self.fit.model.data_vars if isinstance(x, SharedVariable)}
        if unknown := set(data) - set(shared):
            raise ValueError(
                f"data has {sorted(unknown)}, but the model's pm.Data are {sorted(shared)}."
            )
        fitted = self.gp.definition.inputs.values
        new_values = {}
        row_counts = (len(fitted), self.fit.row_count)
        for name, variable in shared.items():
            old = variable.get_value(borrow=True)
            is_per_row = old.ndim > 0 and len(old) in row_counts
            if name in data:
                if is_per_row and np.ndim(data[name]) == old.ndim:
                    require_aligned_rows(inputs, data[name], f"data[{name!r}]", "X_new")
                new = np.asarray(data[name])
                if is_per_row and new.shape == old.shape[1:]:
                    new = np.broadcast_to(new, (len(self.points), *new.shape))
                expected_shape = (len(self.points), *old.shape[1:]) if is_per_row else old.shape
                if new.shape != expected_shape:
                    raise ValueError(
                        f"data[{name!r}] has shape {new.shape}, and should have {expected_shape}."
                    )
                if not np.isfinite(new).all() or (
                    old.dtype.kind != "f" and (new.astype(old.dtype) != new).any()
                ):
                    raise ValueError(f"data[{name!r}] must hold finite values of type {old.dtype}.")
                new_values[variable] = new.astype(old.dtype), is_per_row
            elif depends_on([self.gp.source], [variable]) and old.size == fitted.size:
                origins = np.array(inputs.origins or 0)
                if np.array_equal(old.reshape(fitted.shape) - origins, fitted):
                    new_values[variable] = (self.points + origins).reshape(-1, *old.shape[1:]), True
        return new_values

    def _validate_graph(self) -> str | None:
        """Return `no_y_reason`, or raise `ValueError` if f's mean has no value at new inputs.

        The graph is evaluated at one row. An output with more rows depends on the fitted data.
        """
        if not len(self.points) or self.term is not None:
            return ""
        given = self._get_trial_draw()
        probe = self._make_probe()
        first_row = slice(0, 1)
        other_gps = [block.output for block in self.fit.gps.values() if block is not self.block]
        try:
            is_known = not depends_on([self.gp.mean], other_gps)
            mean = self.compute_mean(first_row, given, 1) if is_known else None
        except ValueError, IndexError:
            mean = None
        if mean is None or mean.size > 1:
            raise ValueError(
                "f's mean has no value at new inputs. Give GP a function as its mean. "
                f"Or: {_DATA_ADVICE}"
            )
        is_constant = self.gp.definition.mean_function is None and not self._data
        if not is_constant and not _is_row_wise(lambda rows: [probe.compute_mean(rows, given, 1)]):
            raise ValueError(
                "f's mean must be row-wise, but its value at one input depends on the other "
                f"inputs. {_ROW_WISE_ADVICE}"
            )
        return "" if other_gps else self._validate_observation(given, mean, probe)

    def _validate_observation(self, given: Given, mean: Array, probe: Forecast) -> str | None:
        try:
            self.observation = probe.observation = self._read_observation(given)
        except UnsupportedModelError as reason:
            return f"{reason}."
        try:
            values = self.compute_parameters(slice(0, 1), given, mean, mean)
        except ValueError, IndexError:
            values = None
        if values is None or any(x.size != 1 for x in values):
            return f"y depends on values that are not known at new inputs. {_DATA_ADVICE}"
        if self.fit.specification:
            return None
        f = np.array([[0.25, 0.75]])

        def compute_probe_parameters(rows: slice) -> list[Array]:
            probe_mean = probe.compute_mean(rows, given, 1)
            return probe.compute_parameters(rows, given, f[:, rows], probe_mean)

        if not _is_row_wise(compute_probe_parameters):
            return f"y's distribution at one input depends on the other inputs. {_ROW_WISE_ADVICE}"
        try:
            self.observation.simulate_values(values, (1, 1), np.random.default_rng(0))
        except NotImplementedError:
            return "y's distribution has a log density, but no function that draws from it."
        except ValueError:
            pass  # f's prior mean may be outside the domain of a parameter.
        return None

    def _read_observation(self, given: Given) -> Observation:
        if self.block.rv is None:
            return make_normal(strip_identities(self.gp.output.owner.inputs[0]), self.gp.randomness)
        if self.fit.likelihood is None:
            raise UnsupportedModelError("the GP does not enter exactly one observed variable")
        known = self.fit.known | {rv: x[0] for rv, x in given.items()}
        known[self.gp.output] = np.zeros(len(self.gp.definition.inputs.values))
        rv = self.fit.likelihood
        if isinstance(rv.owner.op, CensoredRV):
            # Censoring belongs to the measurement, so a new y is the uncensored value.
            rv = rv.owner.inputs[0]
        return read_observation(rv, lambda x: evaluate_graph(x, known).shape[-1])

    def _get_trial_draw(self) -> Given:
        fit = self.fit
        given = {rv: fit.read_variable(rv.name)[-1:] for rv in fit.list_other_variables()}
        if isinstance(fit, FittedModel):
            # Linear coefficients that were not stored. A zero would hide what it multiplies.
            for rv in {block.rv for block in fit.blocks if not block.gp} - set(given):
                given[rv] = np.asarray(fit.latent_model.start[rv])[None] + 0.5
        return given

    def _make_probe(self) -> Forecast:
        """Return a copy on two rows: the minima and the maxima of the fitted values."""

        def select_extremes(values: Array) -> Array:
            return np.array([values.min(axis=0), values.max(axis=0)])

        probe = copy(self)
        probe.points = select_extremes(self.gp.definition.inputs.values)
        probe._data = {
            variable: (
                select_extremes(variable.get_value(borrow=True)) if is_per_row else new,
                is_per_row,
            )
            for variable, (new, is_per_row) in self._data.items()
        }
        return probe


def select_output(fit: PosteriorDraws, X_new: TableLike, output: Hashable | None) -> TableLike:
    """Return the new inputs for one of several outputs; `X_new` itself if `output` is None."""
    if output is None:
        return X_new
    if not (fit.specification and fit.specification.has_outputs):
        raise ValueError("output is for a regression on a DataFrame of several outputs.")
    return read_output_inputs(X_new, fit.specification.inputs, output)


def _is_row_wise(function: Callable[[slice], list[Array]]) -> bool:
    """Return whether a function of two rows gives each the values that it has alone."""
    try:
        with np.errstate(all="ignore"):
            joint = function(slice(0, 2))
            first, second = function(slice(0, 1)), function(slice(1, 2))
    except ValueError, IndexError:
        return False
    return all(
        np.allclose(joint_value, np.hstack(separate_values), rtol=1e-9, atol=0.0, equal_nan=True)
        for joint_value, *separate_values in zip(joint, first, second, strict=True)
    )


def _read_term(block: Block, term: str | None) -> TermIndex:
    names = list(block.kernel.get_named_terms())
    if term is not None and term not in names:
        raise ValueError(f"term must be one of {names}, not {term!r}.")
    return None if term is None else names.index(term)
