"""A model's initial values, evaluated without compiling."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.initial_point import make_initial_point_expression
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.scalar import Second
from pytensor.tensor.elemwise import Elemwise

from gpppl.graph.interpreter import GraphFunction
from gpppl.models.shallow_copy import copy_model
from gpppl.utils.types import Array

type InitialValue = ArrayLike | Variable
"""A number, an array, an expression, or the name of a PyMC strategy such as "prior"."""


def compute_initial_values(
    model: pm.Model,
    rvs: list[Variable],
    initvals: Mapping[Variable, InitialValue],
    transformed: bool,
) -> list[Array]:
    """Return an initial value for each of `rvs`, on the unconstrained scale if `transformed`.

    `initvals` takes precedence over the model's own initial values.
    """
    if not rvs:
        return []
    numeric = {rv: x for rv, x in model.rvs_to_initial_values.items() if not isinstance(x, str)}
    expressions = make_initial_point_expression(
        free_rvs=rvs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies={**numeric, **initvals},
        return_transformed=transformed,
    )
    # PyMC draws from the prior where a distribution has no support point.
    return GraphFunction([], _remove_shape_draws(expressions), rng=np.random.default_rng(0))()


def remove_initial_values(model: pm.Model) -> pm.Model:
    """Return a shallow copy without initial values, which PyMC's transformations reject."""
    result = copy_model(model)
    result.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
    return result


def _remove_shape_draws(expressions: list[Variable]) -> list[Variable]:
    """A support point may be `zeros_like` a draw that the interpreter can't make."""
    replacements = {}
    for x in ancestors(expressions):
        op = x.owner and x.owner.op
        if (
            isinstance(op, Elemwise)
            and isinstance(op.scalar_op, Second)
            and None not in x.type.shape
        ):
            replacements[x] = pt.broadcast_to(x.owner.inputs[1], x.type.shape)
    return graph_replace(expressions, replacements, strict=False) if replacements else expressions
