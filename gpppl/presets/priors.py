"""A ready-made model's priors as plain data, from which its PyMC variables are created."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel, Sum
from gpppl.kernels.parameters import ParameterRole
from gpppl.presets.distributions import PRIOR_FAMILIES, Numeric, Prior, make_log_normal
from gpppl.utils.types import Array, BoolArray, IntArray

IGNORED_INPUT_SCALE = 1e100
"""The lengthscale of an input that is constant in the training data."""


@dataclass(frozen=True, eq=False)
class Reference:
    """A kernel parameter that is the model's variable of this name, indexed or scaled."""

    variable: str
    scales: Array | None = None
    """A factor per input, for a scalar variable that the inputs share."""
    indices: IntArray | None = None
    """The variable's element for each input, or -1 for an input that is ignored."""

    def build_parameter(self, variable: TensorVariable) -> TensorVariable:
        """Return the kernel parameter's graph, given the variable that it refers to."""
        if self.scales is not None:
            return variable * self.scales
        if self.indices is None:
            return variable
        return pt.where(
            self.indices >= 0, variable[np.maximum(self.indices, 0)], IGNORED_INPUT_SCALE
        )


type Binding = Numeric | Reference


@dataclass(frozen=True, eq=False)
class TermBindings:
    """The parameter values and the amplitude of one summand of the kernel."""

    parameters: tuple[Binding, ...]
    """In the order of `Kernel.get_parameters`."""
    amplitude: str | None
    """The variable whose square multiplies the summand."""


@dataclass(frozen=True, eq=False)
class ModelPriors:
    """The priors of a model's variables, and their bindings to the kernel's parameters.

    The bindings also apply to any approximation of the kernel that has the same summands. Those
    of a kernel for the noise come last.
    """

    variables: Mapping[str, Prior]
    coords: Mapping[str, tuple[str, ...]]
    terms: tuple[TermBindings, ...]

    def create_variable(self, name: str) -> TensorVariable:
        """Add the variable, and its coordinates, to the model in the context."""
        prior = self.variables[name]
        model = pm.modelcontext(None)
        for dim in prior.dims:
            if dim not in model.coords:
                model.add_coord(dim, self.coords[dim])
        family = PRIOR_FAMILIES[prior.distribution]
        distribution = getattr(pm, family.class_name)
        parameters = dict(prior.parameters)
        if prior.scale_variable is not None:
            log_scale = pt.log(self.create_variable(prior.scale_variable))
            parameters["mu"] = log_scale + parameters["mu"]
        bound_names = {"lower", "upper"}.intersection(parameters) - set(family.parameter_names)
        if bounds := {key: parameters.pop(key) for key in bound_names}:
            untruncated = distribution.dist(**parameters)
            return pm.Truncated(name, untruncated, **bounds, dims=prior.dims or None)
        return distribution(name, **parameters, dims=prior.dims or None)

    def complete_kernel(self, kernel: Kernel) -> Kernel:
        """Return `kernel` with its parameters bound to new variables of the context's model."""
        completed = []
        count = len(kernel.get_summands())
        for term, bindings in zip(kernel.get_summands(), self.terms[:count], strict=True):
            values = [
                x.build_parameter(self.create_variable(x.variable))
                if isinstance(x, Reference)
                else x
                for x in bindings.parameters
            ]
            bound = term.bind_parameters(iter(values))
            if bindings.amplitude is not None:
                bound = self.create_variable(bindings.amplitude) ** 2 * bound
            completed.append(bound)
        return completed[0] if len(completed) == 1 else Sum.from_operands(*completed)


@dataclass(eq=False)
class PriorBuilder(ABC):
    """Names a kernel's omitted parameters and amplitudes. Subclasses supply the formulas."""

    inputs: Inputs
    variables: dict[str, Prior] = field(default_factory=dict)
    coords: dict[str, tuple[str, ...]] = field(default_factory=dict)
    prefix: str = ""
    """The start of every variable's name."""

    @abstractmethod
    def choose_parameter(self, leaf: Kernel, parameter: str, name: str) -> tuple[Binding, Numeric]:
        """Return the binding of an omitted parameter, and its typical value."""

    @abstractmethod
    def choose_amplitude(self, typical_term: Kernel) -> Prior:
        """Return the prior of a summand's amplitude, given the summand at typical parameters."""

    def build_priors(self, kernel: Kernel) -> ModelPriors:
        """Choose a prior for each omitted parameter and amplitude of `kernel`."""
        leaf_names = kernel.get_leaf_names()
        terms = kernel.get_named_terms()
        has_one_leaf = sum(map(bool, leaf_names)) == 1
        prefixes = ("" if has_one_leaf else f"{name}_" for name in leaf_names)
        term_bindings = []
        for term_name, term in terms.items():
            choices = []
            for leaf in term.iterate_leaves():
                choices += self._bind_leaf(leaf, self.prefix + next(prefixes))
            amplitude = None
            if not term.has_amplitude:
                amplitude = self.prefix + ("eta" if len(terms) == 1 else f"{term_name}_eta")
                typical_term = term.bind_parameters(typical for _, typical in choices)
                self.variables[amplitude] = self.choose_amplitude(typical_term)
            term_bindings.append(TermBindings(tuple(binding for binding, _ in choices), amplitude))
        return ModelPriors(self.variables, self.coords, tuple(term_bindings))

    def _bind_leaf(self, leaf: Kernel, prefix: str) -> list[tuple[Binding, Numeric]]:
        choices: list[tuple[Binding, Numeric]] = []
        for parameter, value in zip(leaf.parameter_names, leaf.get_parameters(), strict=True):
            if not leaf.is_parameter_omitted(parameter):
                choices.append((value, value))
            elif leaf.parameter_roles.get(parameter) is ParameterRole.VARIANCE:
                choices.append((1.0, 1.0))
            else:
                choices.append(self.choose_parameter(leaf, parameter, prefix + parameter))
        return choices

    def add_scalar(
        self, name: str, median: float, log_sd: float, scales: Array | None = None
    ) -> tuple[Reference, Numeric]:
        """Add a log-normal scalar. With `scales`, each input has a fixed multiple of it."""
        self.variables[name] = make_log_normal(median, log_sd)
        return Reference(name, scales=scales), median if scales is None else median * scales

    def add_per_input(
        self, name: str, leaf: Kernel, is_varying: BoolArray, medians: Array, log_sds: Numeric
    ) -> tuple[Reference, Array]:
        """Add a log-normal vector. `medians` and `log_sds` cover the leaf's varying inputs."""
        column_count = self.inputs.values.shape[1]
        columns = np.array(leaf.get_active_columns(column_count))[is_varying] % column_count
        uses_all_columns = len(columns) == column_count
        dim = "input" if uses_all_columns else f"{name}_input"
        order = np.argsort(columns) if uses_all_columns else np.arange(len(columns))
        labels = self.inputs.labels
        self.coords[dim] = tuple(labels[column] for column in columns[order])
        log_sds = np.asarray(log_sds)[order] if np.ndim(log_sds) else log_sds
        self.variables[name] = make_log_normal(medians[order], log_sds, (dim,))

        indices = np.full(len(is_varying), -1)
        indices[is_varying] = np.argsort(order)
        is_identity = np.array_equal(indices, np.arange(len(is_varying)))
        reference = Reference(name, indices=None if is_identity else indices)
        return reference, expand_to_inputs(medians, is_varying)


def expand_to_inputs(scales: Array, is_varying: BoolArray) -> Array:
    """Return one scale per input, from `scales` of the inputs that vary."""
    expanded = np.full(len(is_varying), IGNORED_INPUT_SCALE)
    expanded[is_varying] = scales
    return expanded
