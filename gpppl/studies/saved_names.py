"""The names under which gpppl's own objects enter a fingerprint.

They are those of gpppl 0.1.0 and are part of the format of a study directory, so the saved names
here never change. Only the listed attributes enter a digest. When one is renamed, add it to
`current_names`. A new attribute that affects the density goes in `optional_attributes`.
`tests/studies/test_study_compatibility.py` pins the resulting digests.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pymc as pm
from pytensor.graph import Apply, Variable, ancestors, graph_replace

from gpppl.graph import covariance_root, marker, normal_density
from gpppl.inputs.frames import Inputs
from gpppl.kernels import algebra, approximations, bases, custom, formulas
from gpppl.models import gp, pymc_kernels
from gpppl.posterior import sampling
from gpppl.presets.distributions import Prior
from gpppl.presets.migration import rebuild_priors
from gpppl.presets.specification import ModelSpecification, PresetModel
from gpppl.solvers import dense, state_space, unique_inputs, weights
from gpppl.studies.slice import EllipticalSlice

type Sources = dict[Variable, Variable]
"""A model's random and data variables, each with the expression for it in the log density."""


@dataclass(frozen=True)
class SavedName:
    """How a class or function, and its instances, enter a fingerprint."""

    module: str
    name: str
    attributes: tuple[str, ...] = ()
    """The saved names of the attributes that enter the digest."""
    optional_attributes: tuple[str, ...] = ()
    """Attributes added since 0.1.0, which enter the digest only when they are not empty."""
    current_names: Mapping[str, str] = field(default_factory=dict)
    """The current name of each renamed attribute, by its saved name."""


def _describe_kernel(module: str, name: str, *attributes: str) -> SavedName:
    return SavedName(f"gpppl.kernels.{module}", name, attributes, ("origins", "level_counts"))


_SAVED_NAMES: dict[object, SavedName] = {
    Inputs: SavedName("gpppl.inputs", "Inputs", ("values", "names", "is_date"), ("origins",)),
    algebra.Constant: _describe_kernel("algebra", "Constant", "c"),
    algebra.Product: _describe_kernel("algebra", "Product", "parts"),
    algebra.Sum: _describe_kernel("algebra", "Sum", "parts"),
    approximations.Harmonics: _describe_kernel("approximations", "Harmonics", "exact", "harmonics"),
    approximations.Hilbert: _describe_kernel(
        "approximations", "Hilbert", "exact", "m", "centre", "c", "half_width", "low", "high"
    ),
    approximations.Inducing: _describe_kernel(
        "approximations", "Inducing", "exact", "reference", "points"
    ),
    approximations.RandomFourier: _describe_kernel(
        "approximations", "RandomFourier", "exact", "centre", "frequencies"
    ),
    bases.Bumps: _describe_kernel("bases", "Bumps", "width", "active_dims", "centers", "height"),
    bases.Features: _describe_kernel("bases", "Features", "active_dims", "fn", "_count"),
    bases.Fourier: _describe_kernel("bases", "Fourier", "period", "active_dims", "harmonics"),
    bases.Polynomials: _describe_kernel("bases", "Polynomials", "c", "ls", "active_dims", "degree"),
    custom.Custom: SavedName(
        "gpppl.kernels.custom", "Custom", ("fn", "parameter_names"), ("active_dims",)
    ),
    formulas.ExpQuad: _describe_kernel("formulas", "ExpQuad", "ls", "active_dims"),
    formulas.Linear: _describe_kernel("formulas", "Linear", "c", "ls", "active_dims"),
    formulas.Matern12: _describe_kernel("formulas", "Matern12", "ls", "active_dims"),
    formulas.Matern32: _describe_kernel("formulas", "Matern32", "ls", "active_dims"),
    formulas.Matern52: _describe_kernel("formulas", "Matern52", "ls", "active_dims"),
    formulas.Periodic: _describe_kernel("formulas", "Periodic", "period", "ls", "active_dims"),
    formulas.RatQuad: _describe_kernel("formulas", "RatQuad", "ls", "alpha", "active_dims"),
    pymc_kernels.GraphKernel: SavedName(
        "gpppl.models.foreign",
        "FromGraph",
        ("name", "sides", "values", "slots", "graph", "_programs"),
    ),
    gp.GP: SavedName("gpppl.models.gp", "GP"),
    marker.GPDefinition: SavedName(
        "gpppl.models.marker",
        "Definition",
        ("inputs", "repeats", "kernel", "mean_function", "is_integrated", "solver"),
        current_names={"repeats": "unique_inputs"},
    ),
    marker.Marker: SavedName("gpppl.models.marker", "Marker", ("definition",)),
    normal_density.Normal: SavedName("gpppl.models.normal", "Normal"),
    covariance_root.Root: SavedName("gpppl.models.root", "Root", ("solver", "kernel")),
    PresetModel: SavedName("pymc.model.core", "Model"),
    sampling.sample: SavedName("gpppl.models.sampling", "sample"),
    dense.DenseSolver: SavedName("gpppl.solvers.dense", "DenseSolver"),
    unique_inputs.UniqueInputs: SavedName(
        "gpppl.solvers.repeats", "Repeats", ("order", "starts", "points", "first", "index", "any")
    ),
    state_space.StateSpaceSolver: SavedName("gpppl.solvers.statespace", "StateSpaceSolver"),
    weights.BasisSolver: SavedName("gpppl.solvers.weights", "BasisSolver"),
    EllipticalSlice: SavedName("gpppl.studies.slice", "EllipticalSlice", ("vars", "rng")),
}


def get_saved_name(definition: object) -> SavedName | None:
    """The saved name of a class or function, or None if it is not one of those listed."""
    return _SAVED_NAMES.get(definition)


def select_saved_attributes(instance: object, state: Mapping[str, object]) -> dict[str, object]:
    """Return the entries of `state` that enter the digest of `instance`, by their saved names.

    An instance of a class that is not listed contributes all of its `state`.
    """
    if (saved_name := get_saved_name(type(instance))) is None:
        return dict(state)
    current_names = saved_name.current_names
    attributes = {name: state[current_names.get(name, name)] for name in saved_name.attributes}
    attributes |= {name: state[name] for name in saved_name.optional_attributes if state.get(name)}
    if isinstance(instance, algebra.Kernel) and "parameter_names" in attributes:
        # The user names the parameters of a `Custom` kernel.
        attributes |= {name: state[name] for name in instance.parameter_names}
    return attributes


def list_sources(model: pm.Model) -> Sources:
    """Map each random and data variable of `model` to its expression in the log density."""
    sources = {}
    for rv in model.basic_RVs:
        value = model.rvs_to_values[rv]
        transform = model.rvs_to_transforms[rv]
        sources[rv] = transform.backward(value, *rv.owner.inputs) if transform else value
    return sources | {data: data for data in model.data_vars}


def translate_graph_kernel(
    kernel: pymc_kernels.GraphKernel, sources: Sources
) -> pymc_kernels.GraphKernel:
    """The same kernel with 0.1.0's parameters: the `sources` that it depends on."""
    substitutions = dict(zip(kernel.slots, kernel.values, strict=True))
    graph = graph_replace(kernel.graph, substitutions, strict=False)
    reached = set(ancestors([graph], list(sources)))
    slots = {source: source.type() for source in sources if source in reached}
    graph = graph_replace(graph, slots, strict=False)
    return kernel.replace(values=list(slots), slots=list(slots.values()), graph=graph)


def translate_node_inputs(node: Apply, sources: Sources) -> list[Variable]:
    """A node's inputs. Those of a GP's marker follow `translate_graph_kernel`."""
    if not isinstance(node.op, marker.Marker):
        return list(node.inputs)
    parameters = marker.MarkedGP(node).parameters
    inputs = list(node.inputs[: len(node.inputs) - len(parameters)])
    remaining = iter(parameters)
    for leaf in node.op.definition.kernel.iterate_leaves():
        leaf_inputs = [next(remaining) for _ in leaf.get_parameters()]
        if isinstance(leaf, pymc_kernels.GraphKernel):
            reached = set(ancestors(leaf_inputs))
            # In a log density, each random variable has been replaced by its value.
            leaf_inputs = [
                (x if x in reached else sources[x]).astype("float64")
                for x in translate_graph_kernel(leaf, sources).values
            ]
        inputs += leaf_inputs
    return inputs


def build_with_original_priors(specification: ModelSpecification) -> pm.Model:
    """The model that the same call to `regression` or `classification` built in 0.1.0."""
    has_fixed_mean = specification.mean is not None
    priors = rebuild_priors(
        specification.inputs,
        specification.y,
        specification.kernel,
        specification.likelihood,
        specification.sigma,
        has_fixed_mean,
    )
    variables = dict(priors.variables)
    if "nu" in variables:
        # `alpha` was an integer, and a fingerprint includes each constant's dtype.
        variables["nu"] = Prior("gamma", {"alpha": 2, "beta": 0.1})
    return replace(specification, priors=replace(priors, variables=variables)).build_model()
