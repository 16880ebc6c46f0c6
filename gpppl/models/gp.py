"""A GP inside a `pm.Model`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from gpppl.graph.covariance_root import Root
from gpppl.graph.grouped_root import build_grouped_values
from gpppl.graph.interpreter import depends_on, evaluate_graph
from gpppl.graph.marker import GPDefinition, Marker, MeanFunction
from gpppl.graph.normal_density import build_normal_log_density
from gpppl.graph.vecchia_density import ResponseDistribution
from gpppl.inputs.frames import read_inputs, read_targets, require_aligned_rows
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.pairs import SymbolicGrid
from gpppl.kernels.parameters import is_symbolic
from gpppl.models.pymc_kernels import (
    KernelLike,
    convert_kernel,
    is_pymc_kernel,
    require_no_white_noise,
)
from gpppl.models.vecchia_observation import observe_response
from gpppl.solvers.grouped import GroupedSolver
from gpppl.solvers.posterior import align_posterior_mean
from gpppl.solvers.selection import choose_solver
from gpppl.solvers.unique_inputs import UniqueInputs
from gpppl.solvers.vecchia_response import ResponseSolver
from gpppl.utils.memory import require_memory
from gpppl.utils.types import Array, ColumnLike, TableLike, Value

type MeanLike = ColumnLike | Variable | MeanFunction
type Dims = str | Sequence[str] | None

_MAX_GRAPH_ENTRIES = 2**22
"""A larger Φ is applied by the solver, where the solver does not need the whole matrix."""
MOVED_INPUTS = (
    "X has changed since gpppl.GP was built, and the fitted f does not belong to the new inputs. "
    "Set X back, and use gpppl.predict or gpppl.draw for new inputs; or build the model again."
)


def GP(
    name: str,
    X: TableLike | Variable,
    kernel: KernelLike,
    mean: MeanLike = 0.0,
    dims: Dims = None,
    observed: ColumnLike | Variable | None = None,
) -> TensorVariable:
    """Add the latent f ~ GP(mean, kernel), at the rows of `X`, to the current `pm.Model`.

    Parameters
    ----------
    name : str
        The name of the deterministic f. It is computed from the standard normal variable
        `{name}_weights`.
    X : array_like, Series, DataFrame or pm.Data
        The inputs, of shape (row_count,) or (row_count, input_count). Rows with equal inputs
        share one value of f. `X` can't depend on a random variable.
    kernel : Kernel, pm.gp.cov.Covariance or callable
        The covariance function. A callable maps two arrays of points to their covariance matrix.
    mean : float, array_like, TensorVariable or callable, default 0
        One value, or one for each row. A callable receives an array of shape
        (point_count, input_count).
    dims : str or sequence of str, optional
        The model's dimension for the rows.
    observed : array_like or pm.Data, optional
        Noise-free values of f. `name` is then an observed variable, and there are no weights.

    Returns
    -------
    TensorVariable
        f, of shape (row_count,).

    Examples
    --------
    >>> with pm.Model() as model:
    ...     f = gpppl.GP("f", [0.0, 1.0, 2.0], gpppl.ExpQuad(ls=pm.LogNormal("ls")))
    ...     y = pm.Poisson("y", pm.math.exp(f), observed=[1, 4, 2])
    >>> [rv.name for rv in model.free_RVs]
    ['ls', 'f_weights']
    """
    return add_gp(name, X, kernel, mean, dims, observed, sigma=0.0)


def add_gp(
    name: str,
    X: TableLike | Variable,
    kernel: KernelLike,
    mean: MeanLike,
    dims: Dims,
    observed: ColumnLike | Variable | None,
    sigma: Value,
) -> TensorVariable:
    """Like `GP`, but `observed` is f plus normal noise with standard deviation `sigma`."""
    model = pm.modelcontext(None)
    if is_symbolic(X) and depends_on([X], model.basic_RVs):
        raise ValueError("X must be data. It can't depend on the model's random variables.")
    inputs = read_inputs(evaluate_graph(X) if is_symbolic(X) else X)
    row_count, input_count = inputs.values.shape
    for argument, value in {"mean": mean, "observed": observed, "sigma": sigma}.items():
        require_aligned_rows(inputs, value, argument)
    require_aligned_rows(observed, mean, "mean", "observed")
    unique_inputs = UniqueInputs(inputs.values)
    converted_kernel = convert_kernel(kernel, input_count).prepare_for(inputs)
    if is_pymc_kernel(kernel):
        inputs.require_zero_origins("A pm.gp.cov kernel")
        inputs.require_numbers("A pm.gp.cov kernel", "Use gpppl's kernels, such as Indicator.")
        require_no_white_noise(kernel, unique_inputs.points)
    mean = align_posterior_mean(mean, inputs)
    function = mean if callable(mean) and not is_symbolic(mean) else None
    if function is not None:
        inputs.require_zero_origins("The mean function")
    solver = choose_solver(converted_kernel, unique_inputs.points, is_noisy=observed is None)
    definition = GPDefinition(
        inputs, unique_inputs, converted_kernel, function, observed is not None, solver
    )
    mean = build_mean_graph(mean, inputs.values)
    source = X if is_symbolic(X) else pt.as_tensor(0.0)
    parameters = _build_parameter_graphs(converted_kernel)
    _validate_dims(model, dims, row_count)
    if observed is not None:
        y = observed if is_symbolic(observed) else read_targets(observed, row_count, "observed")
        return observe_integrated(name, definition, sigma, mean, source, parameters, y, dims, mean)

    weights = pm.Normal(f"{name}_weights", shape=solver.weight_count)
    values = _build_root_product(definition, parameters, weights)
    # PyTensor would inspect each entry of a NumPy index in a Python loop.
    index = pt.constant(unique_inputs.index)
    f = pt.specify_shape(mean + _assert_unchanged_inputs(values, source)[index], row_count)
    return pm.Deterministic(
        name, Marker(definition)(f, weights, mean, source, *parameters), dims=dims
    )


def observe_integrated(
    name: str,
    definition: GPDefinition,
    sigma: Value,
    mean: Variable,
    source: Variable,
    parameters: list[Variable],
    y: Array | Variable,
    dims: Dims,
    center: Variable,
) -> Variable:
    """Add y ~ N(center, K + σ²I), with f integrated out. σ may be zero."""
    unique_inputs = definition.unique_inputs
    row_count = len(definition.inputs.values)
    sigma = pt.as_tensor(sigma).astype("float64")
    is_fixed = not depends_on([sigma], pm.modelcontext(None).basic_RVs)
    is_noise_free = np.broadcast_to(evaluate_graph(sigma) == 0 if is_fixed else False, row_count)
    unique_inputs.require_agreement(
        read_targets(evaluate_graph(y), row_count, "observed"), is_noise_free
    )
    center = _assert_unchanged_inputs(pt.zeros(row_count), source) + center
    definition = replace(definition, solver=definition.solver.integrate_latent_values())
    center = Marker(definition)(
        pt.specify_shape(center, row_count), sigma, mean, source, *parameters
    )
    if isinstance(definition.solver, ResponseSolver):
        distribution = ResponseDistribution(definition.solver, definition.kernel, unique_inputs)
        return observe_response(name, distribution, [center, sigma, *parameters], y, dims)

    # Duplicates of a noise-free row are redundant, and would make the covariance singular.
    representatives = np.arange(row_count)
    first_noise_free = np.zeros(len(unique_inputs.points), dtype=int)
    first_noise_free[unique_inputs.index[is_noise_free][::-1]] = representatives[is_noise_free][
        ::-1
    ]
    representatives[is_noise_free] = first_noise_free[unique_inputs.index[is_noise_free]]
    distinct_rows, row_index = np.unique(representatives, return_inverse=True)

    covariance = _build_covariance_graph(definition, parameters)
    if not np.array_equal(
        index := unique_inputs.index[distinct_rows], np.arange(len(unique_inputs.points))
    ):
        covariance = covariance[index][:, index]
    return pm.CustomDist(
        name,
        center,
        covariance,
        pt.broadcast_to(sigma**2, (row_count,))[distinct_rows],
        dist=lambda mu, cov, noise, size: pm.MvNormal.dist(
            mu[..., distinct_rows], cov + noise[..., None] * pt.eye(len(distinct_rows)), size=size
        )[..., row_index],
        logp=lambda value, mu, cov, noise: build_normal_log_density(
            (value - mu)[distinct_rows], cov, noise
        ),
        signature="(n),(k,k),(k)->(n)",
        observed=y,
        dims=dims,
    )


def build_mean_graph(mean: MeanLike, points: Array) -> Variable:
    """Return the mean as a scalar, or as a vector with an entry per point."""
    value: Variable = mean(points) if callable(mean) and not is_symbolic(mean) else mean
    if not is_symbolic(value):
        is_number = np.ndim(value) == 0
        value = read_targets(value, 1 if is_number else len(points), "mean")
        return pt.as_tensor(value[0] if is_number else value)
    if value.ndim == 2 and value.type.shape[1] == 1:
        value = value[:, 0]
    if value.ndim > 1 or value.type.shape not in ((), (1,), (None,), (len(points),)):
        raise ValueError(
            f"The mean must be one number or one per row of X ({len(points)}), "
            f"but has shape {value.type.shape}."
        )
    return value[0] if value.type.shape == (1,) and len(points) > 1 else value


def _build_parameter_graphs(kernel: Kernel) -> list[Variable]:
    """Return the kernel's parameters. A negative random factor becomes NaN, for zero density."""
    parameters = []
    for leaf in kernel.iterate_leaves():
        for value in leaf.get_parameters():
            tensor = pt.as_tensor(value).astype("float64")
            is_factor = leaf.is_constant and is_symbolic(value)
            parameters.append(pt.switch(tensor >= 0, tensor, np.nan) if is_factor else tensor)
    return parameters


def _build_covariance_graph(definition: GPDefinition, parameters: list[Variable]) -> Variable:
    points = definition.unique_inputs.points
    require_memory(
        4 * 8 * len(points) ** 2,
        f"A GP on {len(points):,} distinct inputs",
        "Use a latent gpppl.GP with noise in the likelihood, or fewer rows.",
    )
    return definition.kernel.bind_parameters(iter(parameters)).evaluate_with_nugget(
        SymbolicGrid(points, points)
    )


def _build_root_product(
    definition: GPDefinition, parameters: list[Variable], weights: Variable
) -> Variable:
    """Return Φω at the unique inputs."""
    solver = definition.solver
    points = definition.unique_inputs.points
    if isinstance(solver, GroupedSolver):
        return build_grouped_values(solver, parameters, weights)
    entry_count = len(points) * weights.type.shape[0]
    if solver.requires_root_op or (entry_count > _MAX_GRAPH_ENTRIES and solver.supports_root_op):
        return Root(solver, definition.kernel)(weights, *parameters)
    basis = definition.kernel.bind_parameters(iter(parameters)).convert_to_basis(points.shape[1])
    if basis is None:
        return pt.linalg.cholesky(_build_covariance_graph(definition, parameters)) @ weights
    scales = basis.compute_scales(pt)
    return pt.as_tensor(basis.build_design(points, pt)) @ (
        scales @ weights if np.ndim(scales) == 2 else scales * weights
    )


def _assert_unchanged_inputs(value: Variable, source: Variable) -> Variable:
    """Make `value` raise after `pm.set_data` on X, which invalidates the fitted weights."""
    if not any(isinstance(x, SharedVariable) for x in ancestors([source])):
        return value
    current = source.ravel()
    original = evaluate_graph(source).flatten()
    size = pt.minimum(current.size, len(original))
    has_equal_size = pt.eq(current.size, len(original))
    is_equal = has_equal_size & pt.eq(current[:size], pt.as_tensor(original)[:size]).all()
    return CheckAndRaise(ValueError, MOVED_INPUTS)(value, is_equal)


def _validate_dims(model: pm.Model, dims: Dims, row_count: int) -> None:
    names = [dims] if isinstance(dims, str) else list(dims or ())
    if len(names) > 1:
        raise ValueError(f"f has one dimension, with an entry per row of X; got dims={dims}.")
    for name in set(names) & set(model.dim_lengths):
        if (length := int(evaluate_graph(model.dim_lengths[name]))) != row_count:
            raise ValueError(
                f"X has {row_count} rows but the dimension {name!r} has length {length}."
            )
