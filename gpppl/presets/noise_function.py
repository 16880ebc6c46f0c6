"""A ready-made regression whose log noise sd is a second GP."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.models.gp import GP
from gpppl.presets.default_priors import choose_kernel_priors
from gpppl.presets.distributions import Prior
from gpppl.presets.priors import ModelPriors

NOISE_NAME = "log_sigma"
"""The name of the GP, and the prefix of its hyperparameters."""
_AMPLITUDE = 0.6
_AMPLITUDE_LOG_SD = 0.7
"""At ±2 sd, the noise varies by between 15% and a factor of 11 around its typical size."""


def add_noise_priors(priors: ModelPriors, inputs: Inputs, kernel: Kernel) -> ModelPriors:
    """Replace the prior of a constant sigma by those of the GP. Its terms follow those of f."""
    noise = choose_kernel_priors(inputs, kernel, f"{NOISE_NAME}_", _AMPLITUDE, _AMPLITUDE_LOG_SD)
    variables = {**priors.variables, **noise.variables}
    constant = variables.pop("sigma").parameters
    parameters = {key: float(np.asarray(constant[key])) for key in ("mu", "sigma")}
    variables[f"{NOISE_NAME}_intercept"] = Prior("normal", parameters)
    return ModelPriors(variables, {**priors.coords, **noise.coords}, priors.terms + noise.terms)


def complete_noise_kernel(priors: ModelPriors, kernel: Kernel) -> Kernel:
    """Return `kernel` with its parameters bound to new variables of the context's model."""
    terms = priors.terms[-len(kernel.get_summands()) :]
    return replace(priors, terms=terms).complete_kernel(kernel)


def create_noise_function(priors: ModelPriors, inputs: Inputs, kernel: Kernel) -> TensorVariable:
    """Add the GP and its hyperparameters to the model in the context, and return the noise sd."""
    completed = complete_noise_kernel(priors, kernel)
    mean = priors.create_variable(f"{NOISE_NAME}_intercept")
    return pt.exp(GP(NOISE_NAME, inputs, completed, mean))
