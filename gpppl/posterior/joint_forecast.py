"""At new inputs: the distribution of y given all the GPs of a model with several functions."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph import Variable, ancestors
from pytensor.tensor.subtensor import AdvancedSubtensor

from gpppl.graph.affine import strip_identities
from gpppl.kernels.derivatives import ColumnKey
from gpppl.posterior.component import Given
from gpppl.posterior.derivative_forecast import DerivativeForecast
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.forecast import Forecast
from gpppl.posterior.observation import Observation
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.utils.types import Array, TableLike


def build_forecast(
    fit: PosteriorDraws,
    X_new: TableLike,
    data: Mapping[str, ArrayLike] | None,
    gp: str | None,
    term: str | None,
    derivative: ColumnKey | None = None,
) -> Forecast:
    """Return a `JointForecast` if y needs several functions, and no part of one is selected."""
    if derivative is not None:
        return DerivativeForecast(fit, X_new, data, gp, term, derivative)
    is_joint = isinstance(fit, FittedModel) and fit.latent_model.is_stacked and len(fit.gps) > 1
    if is_joint and gp is None and term is None:
        return JointForecast(fit, X_new, data)
    return Forecast(fit, X_new, data, gp, term)


class JointForecast(Forecast):
    """A `Forecast` of the first GP, in which `given` also has the output of every other GP."""

    fit: FittedModel

    def __init__(
        self, fit: PosteriorDraws, X_new: TableLike, data: Mapping[str, ArrayLike] | None
    ) -> None:
        first_name, *other_names = fit.gps
        others = {name: Forecast(fit, X_new, data, name, None) for name in other_names}
        self._other_outputs = [forecast.gp.output for forecast in others.values()]
        super().__init__(fit, X_new, data, first_name, None)
        self.forecasts = {first_name: self, **others}
        """The forecast of each GP, by name."""

    @property
    def has_mu(self) -> bool:
        """Whether the expected y is known, and differs from each of the GPs."""
        if not super().has_mu:
            return False
        center = self.observation.center
        return center is None or strip_identities(center) not in self._other_outputs

    def compute_joint_parameters(
        self, rows: slice, given: Given, functions: Mapping[str, Array]
    ) -> list[Array]:
        """Return the parameters of y's distribution, given each GP's draws by name."""
        f, *others = functions.values()
        given = given | dict(zip(self._other_outputs, others, strict=True))
        return self.compute_parameters(rows, given, f, f)

    def compute_parameters(
        self, rows: slice, given: Mapping[Variable, Array], f: Array, mean: Array
    ) -> list[Array]:
        """As in `Forecast`. In a trial evaluation, the other GPs take the value f."""
        values = {output: given.get(output, f) for output in self._other_outputs}
        # At new inputs, g[idx] is g itself.
        for x in ancestors(self.observation.parameters, self._other_outputs):
            is_indexed = x.owner and isinstance(x.owner.op, AdvancedSubtensor)
            if is_indexed and (source := strip_identities(x.owner.inputs[0])) in values:
                values[x] = values[source]
        return super().compute_parameters(rows, {**given, **values}, f, mean)

    def _validate_graph(self) -> str | None:
        super()._validate_graph()
        if not len(self.points):
            return ""
        given = self._get_trial_draw()
        mean = self.compute_mean(slice(0, 1), given, 1)
        return self._validate_observation(given, mean, self._make_probe())

    def _read_observation(self, given: Given) -> Observation:
        blocks = [block for block in self.fit.gps.values() if block is not self.block]
        zeros = {x.output: np.zeros((1, len(self.fit.get_inputs(x).values))) for x in blocks}
        return super()._read_observation(given | zeros)
