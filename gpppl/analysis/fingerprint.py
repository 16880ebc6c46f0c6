"""A numerical summary of a model's GPs, which a fit stores to detect use with another model.

The summary holds projections of the inputs and samples of the kernel and the mean. They are
compared with a tolerance, so neither rounding nor the names of classes affect the comparison.
"""

import json
from collections.abc import Iterator, Mapping
from typing import NotRequired, TypedDict

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.basic import MvNormalRV

from gpppl.graph.interpreter import GraphFunction, depends_on
from gpppl.graph.marker import MarkedGP, find_gps
from gpppl.inputs.frames import Inputs
from gpppl.kernels.pairs import Grid
from gpppl.models.initial_values import compute_initial_values
from gpppl.utils.errors import log
from gpppl.utils.types import Array, IntArray

FINGERPRINT_ATTRIBUTE = "gpppl_model_fingerprint"
_PROBE_COUNT = 8
_MAX_PARAMETER_SIZE = 10_000
_PROJECTION_FREQUENCIES = (1.0, 2.0**0.5)


class Summary(TypedDict):
    """Values, and the absolute tolerances with which they are compared."""

    values: list[float]
    tolerances: list[float]


class GPSummary(TypedDict):
    """The summaries of those parts of a GP that could be evaluated."""

    inputs: NotRequired[Summary]
    kernel: NotRequired[Summary]
    mean: NotRequired[Summary]


def compute_model_fingerprint(model: pm.Model) -> str:
    """Return JSON that summarises each GP's inputs, kernel and mean."""
    parameters = _choose_parameters(model)
    return json.dumps(
        {
            "version": 1,
            "parameters": {rv.name: value.tolist() for rv, value in parameters.items()},
            "gps": list(_summarize_gps(model, parameters)),
        }
    )


def attach_fingerprint(idata: xr.DataTree, model: pm.Model) -> None:
    """Store the fingerprint in `idata`. The draws are kept even if it can't be computed."""
    try:
        fingerprint = compute_model_fingerprint(model)
    except Exception as error:  # Users' Ops and kernel functions may raise any exception.
        log.debug(f"The model's fingerprint could not be computed: {error!r}")
        return
    idata["posterior"].attrs[FINGERPRINT_ATTRIBUTE] = fingerprint


def find_fingerprint_mismatch(fingerprint: str, model: pm.Model) -> str | None:
    """Describe how `model` differs from the fingerprinted model; None if it does not."""
    stored = json.loads(fingerprint)
    parameters = {}
    for name, value in stored["parameters"].items():
        if name not in model.named_vars:
            return f"the fitted model has a variable {name!r}, and this one does not"
        parameters[model[name]] = np.asarray(value, model[name].dtype)
    try:
        actual_gps = list(_summarize_gps(model, parameters))
    except ValueError, IndexError, TypeError:
        return "the hyperparameters have other shapes than in the fitted model"
    if len(actual_gps) != len(stored["gps"]):
        return f"the fitted model has {len(stored['gps'])} GPs, and this one {len(actual_gps)}"
    for expected, actual in zip(stored["gps"], actual_gps, strict=True):
        for field, subject in (("inputs", "input X"), ("kernel", "kernel"), ("mean", "mean")):
            if field in expected and not _is_matching_summary(expected[field], actual.get(field)):
                return f"the GP's {subject} differs from that of the fitted model"
    return None


def list_gps(model: pm.Model) -> list[MarkedGP]:
    """Return the model's GPs in the order of their definition."""
    variables = model.basic_RVs + model.deterministics + model.potentials
    named = list(model.named_vars.values())
    return sorted(
        find_gps(variables),
        key=lambda gp: next(i for i, x in enumerate(named) if depends_on([x], [gp.output])),
    )


def _is_matching_summary(expected: Summary, actual: object) -> bool:
    if not isinstance(actual, dict) or len(actual["values"]) != len(expected["values"]):
        return False
    is_close = np.isclose(
        actual["values"], expected["values"], 0.0, expected["tolerances"], equal_nan=True
    )
    return bool(is_close.all())


def _list_covariances(model: pm.Model) -> list[Variable]:
    """Return the covariances of multivariate normal variables, such as `pm.gp.Marginal`'s."""
    nodes = [rv.owner for rv in model.basic_RVs if isinstance(rv.owner.op, MvNormalRV)]
    return [node.op.dist_params(node)[1] for node in nodes]


def _choose_parameters(model: pm.Model) -> dict[Variable, Array]:
    """Choose values near the initial point. The offset keeps a coefficient from being zero."""
    gps = list_gps(model)
    outputs = [x for gp in gps for x in (gp.mean, *gp.parameters)] or _list_covariances(model)
    used = set(ancestors(outputs, model.basic_RVs + [gp.output for gp in gps]))
    parameters = {}
    rvs = [rv for rv in model.free_RVs if depends_on(used & set(model.free_RVs), [rv])]
    for rv, start in zip(rvs, compute_initial_values(model, rvs, {}, False), strict=True):
        if rv not in used or np.size(start) > _MAX_PARAMETER_SIZE:
            continue
        value = np.asarray(start)
        if value.dtype.kind == "f":
            offsets = np.linspace(0.01, 0.02, value.size).reshape(value.shape)
            value = np.where(value == 0, offsets, value).astype(value.dtype)
        parameters[rv] = value
    return parameters


def _summarize_gps(model: pm.Model, parameters: Mapping[Variable, Array]) -> Iterator[GPSummary]:
    def evaluate_outputs(outputs: list[Variable]) -> list[Array] | None:
        if depends_on(outputs, set(model.basic_RVs) - set(parameters), list(parameters)):
            return None
        return GraphFunction([], outputs, parameters)()

    gps = list_gps(model)
    for gp in gps:
        summary: GPSummary = {"inputs": _summarize_inputs(gp.definition.inputs)}
        unique_inputs = gp.definition.unique_inputs
        probes = _choose_probes(len(unique_inputs.points))
        if (values := evaluate_outputs(gp.parameters)) is not None:
            points = unique_inputs.points[probes]
            with np.errstate(all="ignore"):
                matrix = gp.definition.kernel.bind_parameters(iter(values)).evaluate_pairs(
                    Grid(points, points)
                )
            summary["kernel"] = _summarize_values(np.broadcast_to(matrix, (len(probes),) * 2))
        if (values := evaluate_outputs([gp.mean])) is not None:
            mean = np.broadcast_to(values[0], unique_inputs.index.shape)
            summary["mean"] = _summarize_values(mean[unique_inputs.first[probes]])
        yield summary
    for covariance in [] if gps else _list_covariances(model):
        if (values := evaluate_outputs([covariance])) is not None:
            yield {"kernel": _summarize_values(_project_rows(values[0].reshape(-1, 1)))}
        else:
            yield {}


def _choose_probes(point_count: int) -> IntArray:
    """Return indices of sorted points, at distances that span every scale of the inputs."""
    return np.unique(np.rint(np.geomspace(1, point_count, _PROBE_COUNT)).astype(int) - 1)


def _project_rows(values: Array) -> Array:
    """Return each column's mean, and averages under weights that depend on the row's index."""
    mean = values.mean(axis=0)
    centered = values - mean
    indices = np.arange(len(values))
    projections = [np.cos(x * indices) @ centered / len(values) for x in _PROJECTION_FREQUENCIES]
    return np.array([mean, *projections])


def _summarize_inputs(inputs: Inputs) -> Summary:
    projections = _project_rows(inputs.values)
    tolerances = 1e-10 * np.ptp(inputs.values, axis=0) + 1e-13 * np.abs(projections[0])
    # A float holds 52 bits of an origin exactly.
    integers = [len(inputs.values), sum(inputs.origins) % 2**52]
    return {
        "values": [*integers, *projections.ravel().tolist()],
        "tolerances": [0.0, 0.0, *np.tile(tolerances, len(projections)).tolist()],
    }


def _summarize_values(values: Array) -> Summary:
    flat = np.ravel(values).astype(float)
    tolerance = 1e-5 * float(np.abs(flat[np.isfinite(flat)]).max(initial=0.0))
    return {"values": flat.tolist(), "tolerances": [tolerance]}
