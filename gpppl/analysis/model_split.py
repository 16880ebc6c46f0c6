"""Split a model into Gaussian blocks, which are summed and enter one observed variable."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import KroneckerNormalRV
from pytensor.graph import Variable
from pytensor.tensor.random.basic import MvNormalRV

from gpppl.analysis.blocks import (
    ModelSplit,
    build_blocks,
    build_feature_block,
    build_gp_block,
    build_kronecker_block,
    build_matrix_block,
)
from gpppl.analysis.missing import MissingValues, find_missing_values, has_default_transform
from gpppl.analysis.sparse_approximation import SparseApproximation
from gpppl.graph.affine import AffineAnalyzer, strip_broadcasts
from gpppl.graph.gaussian_variables import is_gaussian_variable
from gpppl.graph.interpreter import KnownValues, depends_on, evaluate_graph
from gpppl.graph.marker import MarkedGP, find_gps
from gpppl.utils.errors import InvalidModelError, UnsupportedModelError


def find_imputable_values(model: pm.Model) -> dict[Variable, MissingValues]:
    """Return, by observed variable, the missing values on which no other term depends."""
    return {
        values.observed: values
        for values in find_missing_values(model)
        if not find_dependent_terms(model, [values.unobserved])
        and has_default_transform(model, values.unobserved)
    }


def list_normal_variables(
    model: pm.Model, start: KnownValues, imputed: Sequence[Variable]
) -> list[Variable]:
    """Return the free variables that can be blocks, from the largest to the smallest."""
    normals = [
        rv
        for rv in model.free_RVs
        if rv not in imputed and is_gaussian_variable(rv, model.rvs_to_transforms[rv], start)
    ]
    return sorted(normals, key=lambda rv: -np.size(start[rv]))


def split_model(
    model: pm.Model, start: KnownValues, missing: dict[Variable, MissingValues], absorb: bool
) -> ModelSplit:
    """Find the linear predictor and its blocks, or raise `UnsupportedModelError`.

    With `absorb`, other normal variables that are added to the GP become blocks too.
    """
    gps = find_gps(model.basic_RVs + model.deterministics + model.potentials)
    imputed = [values.unobserved for values in missing.values()]
    distributions = {
        rv: missing[rv].distribution if rv in missing else rv for rv in model.observed_RVs
    }
    joint = {
        rv: x
        for rv, x in distributions.items()
        if isinstance(x.owner.op, MvNormalRV | KroneckerNormalRV)
    }
    if any(gp.definition.is_integrated for gp in gps) or (joint and not gps):
        if len(gps or joint) > 1:
            raise UnsupportedModelError(
                "it has a GP that is integrated out and another GP. For the fast path, "
                "add latent GPs together, and observe their sum with pm.Normal"
            )
        if gps:
            return _split_integrated(model, gps[0])
        ((observed, distribution),) = joint.items()
        shape = get_full_shape(observed, missing, start)
        if sparse := getattr(observed.tag, "sparse_approximation", None):
            return _split_sparse_normal(observed, sparse, start)
        if isinstance(distribution.owner.op, KroneckerNormalRV):
            return _split_kronecker_normal(observed, shape, start)
        return _split_multivariate_normal(observed, distribution, shape, missing.get(observed))

    normals = list_normal_variables(model, start, imputed)
    weights = [gp.randomness for gp in gps] or [rv for rv in normals[:1] if np.size(start[rv]) > 1]
    if not weights:
        raise UnsupportedModelError(_describe_missing_weights(model, start, imputed))
    if not set(weights) <= set(normals):
        raise UnsupportedModelError(
            "a GP's weights are fixed or observed. For the fast path, leave them a free variable"
        )
    observed = _find_likelihood(model, weights, imputed)
    distribution = distributions[observed]
    if not isinstance(distribution.type, pt.TensorType):
        raise UnsupportedModelError(
            f"{observed.name} is a pymc.dims variable. For the fast path, "
            "use the plain PyMC distribution for the likelihood, with dims="
        )
    inputs = distribution.owner.inputs
    analyzer = AffineAnalyzer(inputs, weights, model.basic_RVs, start)
    predictor = _find_predictor(
        analyzer, distribution, observed.name, get_full_shape(observed, missing, start)
    )
    blocks = build_blocks(analyzer, predictor)
    candidates = [
        rv
        for rv in (normals if absorb else ())
        if rv not in weights
        and find_dependent_terms(model, [rv], imputed) == [observed]
        and _is_only_path(predictor, distribution, [rv], analyzer)
    ]
    # Bisection needs few analyses if most are affine, as with a GP for each of many groups.
    pending = [candidates] if candidates else []
    while pending:
        batch = pending.pop()
        extended = AffineAnalyzer(inputs, [*analyzer.weights, *batch], model.basic_RVs, start)
        if extended.find_form(predictor) and (extended_blocks := build_blocks(extended, predictor)):
            analyzer = extended
            blocks = extended_blocks
        elif len(batch) > 1:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    if not blocks:
        raise UnsupportedModelError(
            f"a GP enters {observed.name} more than once, or its design matrix is too large. "
            "For the fast path, add each GP once, and index it as f[idx]"
        )
    form = analyzer.find_form(predictor)
    assert form is not None
    return ModelSplit(
        observed, blocks, form.build_offset(), predictor, missing=missing.get(observed)
    )


def get_full_shape(
    observed: Variable, missing: dict[Variable, MissingValues], start: KnownValues
) -> tuple[int, ...]:
    """Return the shape of an observed variable, including its missing values."""
    return missing[observed].mask.shape if observed in missing else np.shape(start[observed])


def _describe_missing_weights(model: pm.Model, start: KnownValues, imputed: list[Variable]) -> str:
    """Return the reason for the fallback to NUTS if no free variable is a plain normal vector."""
    vectors = [rv for rv in model.free_RVs if np.size(start[rv]) > 1 and rv not in imputed]
    if not vectors and not model.potentials:
        return "it has no GP, and no vector of normal weights"
    if not model.observed_RVs or not vectors:
        return (
            "gpppl does not look for a GP inside a pm.Potential. "
            "For the fast path, use gpppl.GP (with gpppl.Inducing for inducing points) "
            "and an observed variable"
        )
    largest = max(vectors, key=lambda rv: np.size(start[rv]))
    transform = model.rvs_to_transforms[largest]
    kind = type(largest.owner.op).__name__.removesuffix("RV")
    detail = f" with the {transform.name} transform" if transform else ""
    return (
        f"its largest free variable, {largest.name}, is {kind}{detail}. For the fast path, "
        "use gpppl.GP, pm.gp.Latent, or pm.Normal weights with no transform"
    )


def _find_likelihood(model: pm.Model, weights: list[Variable], imputed: list[Variable]) -> Variable:
    dependent_terms = find_dependent_terms(model, weights, imputed)
    weight_names = " and ".join(rv.name for rv in weights)
    if not dependent_terms:
        raise UnsupportedModelError(
            f"no observed variable depends on {weight_names}. "
            "Add a likelihood, or use pm.sample_prior_predictive to draw from the prior"
        )
    if len(dependent_terms) > 1 or dependent_terms[0] not in model.observed_RVs:
        names = " and ".join(x.name for x in dependent_terms)
        raise UnsupportedModelError(
            f"{weight_names} enters the density of {names}. For the fast path, the GP must "
            "enter one observed variable, and no potential or free variable"
        )
    return dependent_terms[0]


def find_dependent_terms(
    model: pm.Model, rvs: list[Variable], imputed: Sequence[Variable] = ()
) -> list[Variable]:
    """Return the terms of the model's density that depend on `rvs`, besides their own priors."""
    blockers = model.basic_RVs
    dependent_terms = [rv for rv in model.basic_RVs if depends_on(rv.owner.inputs, rvs, blockers)]
    dependent_terms = [rv for rv in dependent_terms if rv not in imputed]
    return dependent_terms + [x for x in model.potentials if depends_on([x], rvs, blockers)]


def _is_only_path(
    predictor: Variable, observed: Variable, rvs: list[Variable], analyzer: AffineAnalyzer
) -> bool:
    """Return whether every path from `rvs` to `observed` passes through `predictor`."""
    return not depends_on(observed.owner.inputs, rvs, [predictor, *analyzer.rvs]) or rvs == [
        predictor
    ]


def _find_predictor(
    analyzer: AffineAnalyzer, distribution: Variable, name: str, shape: tuple[int, ...]
) -> Variable:
    """Return the last affine node, with a value per row, through which all the weights pass."""
    for node in reversed(analyzer.nodes):
        if (form := analyzer.find_form(node)) is None:
            continue
        if shape[1:] == (1,) and form.shape == (1, shape[0]) and shape[0] > 1:
            raise InvalidModelError(
                f"{name} is observed as a column, of shape {shape}, and f has shape "
                f"{shape[:1]}: every f would be paired with every value. Use y.ravel()."
            )
        if (
            form.shape == shape
            and len(shape) == 1
            and _is_only_path(node, distribution, analyzer.weights, analyzer)
        ):
            return node
    if len(shape) != 1:
        raise UnsupportedModelError(
            f"{name} has shape {shape}. For the fast path, observe a vector with one entry "
            "per row, and index the GP as f[idx]"
        )
    weight_names = " and ".join(rv.name for rv in analyzer.weights)
    raise UnsupportedModelError(
        f"{name} does not depend on {weight_names} through one sum with a value per observation. "
        "For the fast path, add the GPs into one linear predictor, and use them nowhere else"
    )


def _split_integrated(model: pm.Model, gp: MarkedGP) -> ModelSplit:
    dependent_terms = find_dependent_terms(model, [gp.output])
    if len(dependent_terms) != 1 or dependent_terms[0] not in model.observed_RVs:
        raise UnsupportedModelError(
            "its integrated GP is not observed exactly once. "
            "For the fast path, use a latent gpppl.GP"
        )
    block = build_gp_block(gp, None, np.arange(len(gp.definition.inputs.values)))
    return ModelSplit(dependent_terms[0], [block], gp.output.owner.inputs[0], sigma=gp.randomness)


def _split_multivariate_normal(
    observed: Variable,
    distribution: Variable,
    shape: tuple[int, ...],
    missing: MissingValues | None,
) -> ModelSplit:
    mu, covariance = distribution.owner.op.dist_params(distribution.owner)
    if len(shape) != 1 or covariance.ndim != 2:
        raise UnsupportedModelError(
            f"{observed.name} is several multivariate normal draws, of shape {shape}. "
            "For the fast path, observe one vector"
        )
    size = shape[0]
    index = np.arange(size)
    if missing:
        rows = np.flatnonzero(~missing.mask)
        size = len(rows)
        index = np.cumsum(~missing.mask) - 1
        covariance = covariance[rows][:, rows]
    block = build_matrix_block(None, covariance, size, index, None)
    return ModelSplit(
        observed, [block], strip_broadcasts(mu), sigma=pt.as_tensor(0.0), missing=missing
    )


def _split_kronecker_normal(
    observed: Variable, shape: tuple[int, ...], start: KnownValues
) -> ModelSplit:
    _, _, mu, sigma, *factors = observed.owner.inputs
    if len(shape) != 1 or not all(sigma.type.broadcastable):
        raise UnsupportedModelError(
            f"{observed.name} is several KroneckerNormal draws, or its sigma is not a scalar. "
            "For the fast path, observe one vector with one sigma"
        )
    block = build_kronecker_block(None, factors, np.arange(shape[0]), start)
    return ModelSplit(observed, [block], strip_broadcasts(mu), sigma=abs(sigma))


def _split_sparse_normal(
    observed: Variable, sparse: SparseApproximation, start: KnownValues
) -> ModelSplit:
    row_count, size = evaluate_graph(sparse.features, start).shape
    block = build_feature_block(None, sparse.features, row_count, size)
    return ModelSplit(observed, [block], sparse.mean, sigma=pt.sqrt(sparse.noise))
