"""Gaussian sites as a smooth function of θ, regressed on EP's results at a few values of θ."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpppl.likelihoods.site_likelihood import SiteLikelihood
from gpppl.samplers import tuning
from gpppl.samplers.smoother import fit_smoother
from gpppl.samplers.state import Sites
from gpppl.utils.types import Array


@dataclass(frozen=True)
class Anchor:
    """EP's result at one θ: the sites, and the marginal `mean` and `variance` of f."""

    theta: Array
    sites: Sites
    mean: Array
    variance: Array
    log_density: float
    offset: Array | None = None
    """The likelihood's `site_offset`."""


@dataclass(frozen=True)
class SiteApproximation:
    """An immutable map from θ to the values and noise variances of the Gaussian sites."""

    predict_parameters: Callable[[Array], Array]
    shared_noise: Array | None
    """Set if every θ has the same noise, which lets a basis reuse its Gram matrix."""
    center: Array | None = None
    """If set, the regression gives the deviations of the predictor from this, and not f."""

    def __call__(self, thetas: Array, likelihoods: Sequence[SiteLikelihood]) -> Sites:
        """Return the sites, of shape (point, site), at `thetas` of shape (point, parameter)."""
        scaled, log_noise = np.split(self.predict_parameters(thetas), 2, axis=1)
        if self.shared_noise is None:
            noise = np.exp(log_noise)
        else:
            noise = np.broadcast_to(self.shared_noise, scaled.shape)
        values = scaled * np.sqrt(noise)
        if self.center is not None:
            values += self.center - np.array([x.site_offset for x in likelihoods])
        return Sites(values, noise)


def fit_site_approximation(
    anchors: Sequence[Anchor], max_shared_mismatch: float
) -> SiteApproximation:
    """Regress the anchors' sites on θ.

    All θ get the same noise if that changes the variances of f by under `max_shared_mismatch`.
    """
    thetas = np.array([anchor.theta for anchor in anchors])
    values = np.array([anchor.sites.values for anchor in anchors])
    noise = np.array([anchor.sites.noise for anchor in anchors])
    variances = np.array([anchor.variance for anchor in anchors])
    typical_noise = np.exp(np.log(noise).mean(axis=0))
    mismatch = (np.log(noise / typical_noise) ** 2 * variances / noise).sum(axis=1)
    is_shared = np.median(mismatch) < max_shared_mismatch
    means = np.array([anchor.mean for anchor in anchors])
    if is_shared:
        values = means + (values - means) * typical_noise / noise
        noise = np.broadcast_to(typical_noise, noise.shape)
    center = None
    if anchors[0].offset is not None:
        offsets = np.array([anchor.offset for anchor in anchors])
        center = (means + offsets).mean(axis=0)
        values = values + offsets - center
    predict = _fit_regression(thetas, np.hstack([values / np.sqrt(noise), np.log(noise)]))
    return SiteApproximation(predict, typical_noise if is_shared else None, center)


def _fit_regression(thetas: Array, values: Array) -> Callable[[Array], Array]:
    if len(thetas) > thetas.shape[1] + 2 and thetas.size:
        with suppress(np.linalg.LinAlgError):
            root = np.linalg.cholesky(np.atleast_2d(np.cov(thetas.T)))
            return fit_smoother(thetas, values, root, tuning.SITE_SMOOTHER_CHOICES)[0]
    return lambda thetas: np.tile(values.mean(axis=0), (len(thetas), 1))
