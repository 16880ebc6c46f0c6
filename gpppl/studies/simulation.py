"""Draw a model's variables and data from its prior, with PyMC's forward sampling."""

from contextlib import suppress

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import Mode

from gpppl.analysis.prior_normalization import find_unnormalized_priors
from gpppl.utils.types import Array


def require_generative(model: pm.Model) -> None:
    """Raise `ValueError` unless forward sampling draws from the density that the model defines."""
    if not model.observed_RVs:
        raise ValueError("calibrate needs an observed variable. Its values may be placeholders.")
    for prior in find_unnormalized_priors(model):
        # For these causes only the normalising constant is affected, and ranks don't depend on it.
        if prior.cause not in ("circular", "custom"):
            raise ValueError(
                f"calibrate can't draw from this prior: {prior.description}. Use a normalised "
                "distribution, such as pm.Truncated, with its default transform."
            )
    if any(isinstance(rv.owner.op, CustomDistRV) for rv in model.basic_RVs):
        try:
            # Overflow depends on the seed, and is reported for each replication.
            with suppress(ValueError, ArithmeticError):
                Simulator(model)(0)
        except NotImplementedError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"calibrate can't simulate this model: {reason}") from error


class Simulator:
    """Joint draws from a model's prior and likelihood, compiled once."""

    def __init__(self, model: pm.Model) -> None:
        self._model = model
        self._outputs = model.unobserved_RVs + model.observed_RVs
        # With one call per replication, compiling to machine code costs more than it saves.
        self._draw = pm.compile([], self._outputs, mode=Mode("py", "fast_compile"))
        self._rngs = find_rng_nodes(self._outputs)

    def __call__(self, seed: int) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the values of the unobserved variables, and those of the observed ones."""
        reseed_rngs(self._rngs, seed)
        values = {
            x.name: np.array(value) for x, value in zip(self._outputs, self._draw(), strict=True)
        }
        data = {rv.name: values.pop(rv.name) for rv in self._model.observed_RVs}
        for name, y in data.items():
            if not np.isfinite(y).all():
                raise FloatingPointError(f"the simulated {name} is not finite")
        return values, data
