"""Each row's leave-one-out predictive distribution, reduced to a few numbers per row."""

from dataclasses import dataclass

from scipy.special import ndtri

from gpppl.utils.types import Array


@dataclass(frozen=True)
class Residuals:
    """Each row's prediction from the other rows. Arrays have shape (row_count,) unless stated."""

    y: Array
    mean: Array
    sd: Array
    quantiles: Array
    """The probability integral transform of y. Ties in discrete data are broken at random."""
    mean_influence: float
    """A row's typical share in its own fitted value, plus the Monte Carlo variance of `mean`."""
    zero_probabilities: Array | None = None
    """Set for counts."""
    class_probabilities: Array | None = None
    """Set for classes, with shape (row_count, class_count). y holds the class's index."""

    @property
    def scores(self) -> Array:
        """The quantile residuals, which are standard normal if the model is correct."""
        return ndtri(self.quantiles)
