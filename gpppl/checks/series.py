"""Series whose means are zero for draws from the exact posterior, and the z-tests of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from gpppl.posterior.fitted_model import FittedModel
from gpppl.samplers.diagnostics import compute_ess
from gpppl.utils.labels import format_element_labels
from gpppl.utils.types import Array, IntArray


@dataclass(frozen=True)
class Quantity:
    """A scalar that `verify` tests, which is a row of the verdict's table."""

    label: str
    kind: str
    """One of "f", "weight", "hyperparameter", "mode" and "joint"."""
    variable: str | None = None
    """The name of the variable that it is an element of, or None for a derived quantity."""
    index: int = 0
    """Its flat index in that variable."""

    def read_draws(self, fit: FittedModel) -> Array | None:
        """Return all its draws, of shape (draw_count,), or None if `fit` does not store them."""
        if self.variable is None:
            return None
        if fit.has_variable(self.variable):
            return fit.read_variable(self.variable).reshape(fit.count, -1)[:, self.index]
        if fit.has_variable(subset_name := f"{self.variable}_subset"):
            column = np.searchsorted(fit.posterior[f"{subset_name}_row"].values, self.index)
            return fit.read_variable(subset_name)[:, column]
        return None


def list_elements(name: str, kind: str, indices: IntArray) -> list[Quantity]:
    """Return the elements of the vector `name` at `indices`, labelled by index."""
    labels = format_element_labels(name, indices)
    return [
        Quantity(label, kind, name, int(index))
        for label, index in zip(labels, indices, strict=True)
    ]


def list_stored_elements(
    fit: FittedModel, name: str, kind: str, indices: IntArray
) -> list[Quantity]:
    """Return a stored variable's elements at flat `indices`, labelled by any unique coordinates."""
    draws = fit.posterior[name].transpose("chain", "draw", ...)
    coordinates = [draws.get_index(dim) for dim in draws.dims[2:]]
    axes = [axis if axis.is_unique else range(len(axis)) for axis in coordinates]
    quantities = []
    for index in indices:
        key = zip(axes, np.unravel_index(index, draws.shape[2:]), strict=True)
        (label,) = format_element_labels(name, *([axis[i]] for axis, i in key))
        quantities.append(Quantity(label, kind, name, int(index)))
    return quantities


@dataclass
class Series:
    """The test statistics of several quantities, for each draw."""

    quantities: list[Quantity]
    values: Array
    """The sampled values, of shape (draw_count, quantity_count)."""
    location: Array
    """The statistic for the first moment, shaped as `values`. Its expectation is zero."""
    spread: Array
    """The statistic for the second moment, shaped as `values`. Its expectation is zero."""
    exact_mean: Array
    """The estimate of the exact posterior mean, of shape (quantity_count,)."""
    exact_sd: Array
    """The estimate of the exact posterior sd, of shape (quantity_count,)."""

    def build_table(self, shape: tuple[int, ...]) -> pd.DataFrame:
        """Return a row per quantity. `shape` is (chain_count, draws_per_chain)."""
        columns = {
            "kind": [quantity.kind for quantity in self.quantities],
            "exact_mean": self.exact_mean,
            "sampled_mean": self.values.mean(axis=0),
            "exact_sd": self.exact_sd,
            "sampled_sd": self.values.std(axis=0),
            "z_mean": compute_z_scores(self.location.reshape(*shape, -1)),
            "z_spread": compute_z_scores(self.spread.reshape(*shape, -1)),
        }
        return pd.DataFrame(columns, index=[quantity.label for quantity in self.quantities])


def compute_z_scores(series: Array) -> Array:
    """Return each mean over its Monte Carlo error, which is standard normal if the true mean is 0.

    `series` has shape (chain, draw, quantity).
    """
    mean = series.mean(axis=(0, 1))
    sd = series.std(axis=(0, 1))
    is_varying = sd > 1e-9 * np.abs(mean)
    ess = np.ones(len(mean))
    max_ess = 1.2 * series[..., 0].size
    ess[is_varying] = np.minimum(compute_ess(series[..., is_varying], "mean"), max_ess)
    t = mean / sd * np.sqrt(ess)
    # Hall's transformation removes the effect of skew; Student's t allows for a noisy ESS.
    skew = np.clip((((series - mean) / sd) ** 3).mean(axis=(0, 1)) / np.sqrt(ess), -0.25, 0.25)
    t += skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6
    z = -np.sign(t) * ndtri(np.maximum(stdtr(ess / 6 + 1, -np.abs(t)), 1e-300))
    return np.where(is_varying, z, 37.0 * np.sign(mean))
