"""Shallow copies of a `pm.Model`. `Model.copy` clones the graph, and rejects initial values."""

from types import MethodType

import pymc as pm


def copy_model(model: pm.Model) -> pm.Model:
    """Return a model that shares `model`'s variables and containers, and does not refer to it."""
    result = object.__new__(type(model))
    for name, value in vars(model).items():
        # PyMC stores its repr functions as bound methods in the instance.
        is_bound = isinstance(value, MethodType) and value.__self__ is model
        vars(result)[name] = MethodType(value.__func__, result) if is_bound else value
    return result
