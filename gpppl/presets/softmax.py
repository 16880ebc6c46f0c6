"""A ready-made classifier with one GP for each class. The GPs share their kernel's parameters."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.models.gp import GP
from gpppl.presets.distributions import Prior
from gpppl.presets.priors import ModelPriors
from gpppl.utils.types import Array


def add_class_priors(priors: ModelPriors, y: Array) -> ModelPriors:
    """Replace the intercept by one for each class, centered on its log frequency."""
    log_counts = np.log(np.bincount(y.astype(int)) + 1.0)
    variables = dict(priors.variables)
    sd = variables.pop("intercept").parameters["sigma"]
    for index, mean in enumerate(log_counts - log_counts.mean()):
        variables[f"intercept_{index}"] = Prior("normal", {"mu": mean, "sigma": sd})
    return replace(priors, variables=variables)


def create_logits(
    priors: ModelPriors, inputs: Inputs, kernel: Kernel, class_count: int
) -> TensorVariable:
    """Add `f_0`, `f_1`, … to the model in the context. Return them with shape (row, class)."""
    functions = [
        GP(f"f_{index}", inputs, kernel, priors.create_variable(f"intercept_{index}"))
        for index in range(class_count)
    ]
    return pt.stack(functions, axis=1)
