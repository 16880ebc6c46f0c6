"""Read the potential of `pm.gp.MarginalApprox` as a finite basis with normal noise.

FITC, VFE and DTC all have y ~ N(mean, AᵀA + Λ), with Λ diagonal. VFE subtracts a trace term.
"""

from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph import Variable, ancestors
from pytensor.tensor.elemwise import DimShuffle

from gpppl.graph.interpreter import get_core_op

_NAME_PREFIX = "marginalapprox_loglik_"


class SparseApproximation(NamedTuple):
    """Nodes of the potential's graph. The analysis checks them against its value."""

    name: str
    """The name that the user gave the observations."""
    y: Variable
    mean: Variable
    features: Variable
    """Aᵀ, of shape (row_count, inducing_count)."""
    noise: Variable
    """The diagonal of Λ, which may have length one."""
    trace: Variable


def _get_operands(variable: Variable, operation: type) -> list[Variable]:
    """Return the inputs of an elementwise `operation`, or an empty list for any other node."""
    node = variable.owner
    return node.inputs if node and isinstance(getattr(node.op, "scalar_op", 0), operation) else []


def _remove_ones(noise: Variable) -> Variable:
    """Return σ² for ones_like(x) · σ², since computing x costs as much as the features."""
    factors = _get_operands(noise, ps.Mul)
    return factors[1] if factors and _get_operands(factors[0], ps.Second) else noise


def read_sparse_approximation(potential: Variable) -> SparseApproximation | None:
    """Return None unless `potential` has the name and the form that `MarginalApprox` gives it."""
    _, prefix, name = potential.name.partition(_NAME_PREFIX)
    factors = _get_operands(potential, ps.Mul)
    if not prefix or not factors or not (summands := _get_operands(factors[-1], ps.Add)):
        return None
    quotients = [x for node in ancestors([potential]) if (x := _get_operands(node, ps.TrueDiv))]
    for features, divisor in quotients:
        is_solved = features.owner and "Solve" in type(get_core_op(features.owner)).__name__
        if not (is_solved and divisor.owner and isinstance(divisor.owner.op, DimShuffle)):
            continue
        noise = divisor.owner.inputs[0]
        for residual, other_divisor in quotients:
            if other_divisor is noise and (operands := _get_operands(residual, ps.Sub)):
                y, mean = operands
                noise = _remove_ones(noise)
                return SparseApproximation(name, y, mean, features.T, noise, summands[-1])
    return None
