"""What repeated calls on one result share. It lives exactly as long as the result does."""

from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType

import pymc as pm
import xarray as xr

from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.posterior.component import Component
from gpppl.posterior.residuals import Residuals
from gpppl.posterior.sampler_fit import SamplerFit
from gpppl.presets.specification import ModelSpecification
from gpppl.solvers.approximation_error import ApproximationError
from gpppl.utils.types import Array, IntArray

type MixtureKey = tuple[bytes, Block, bool]
"""The hash of the draws, the predicted block, and whether its mixture is reduced."""

# An accessor is xarray's way to keep an object with a tree. Copies and selections don't share it.
_ACCESSOR_NAME = "_gpppl_cache"
if not hasattr(xr.DataTree, _ACCESSOR_NAME):
    xr.register_datatree_accessor(_ACCESSOR_NAME)(lambda tree: {})


@dataclass(eq=False)
class ResultCache:
    """Each field holds one entry with what it was computed from, and is replaced when stale."""

    stored_model: tuple[xr.Dataset, pm.Model] | None = None
    """A copy of the result's definition group, and the model that was built from it."""
    enlarged_model: tuple[ModelSpecification, str, pm.Model] | None = None
    """The user's specification, the record of an enlarged basis, and the model that they give."""
    latent_model: LatentGaussianModel | None = None
    components: tuple[MixtureKey, list[Component]] | None = None
    """The mixture that was last predicted."""
    basis_errors: tuple[bytes, list[ApproximationError]] | None = None
    """The values of θ at which `sample` checked the basis that gpppl chose, and its errors."""
    sampler_fit: SamplerFit | None = None
    """What `sample` fitted, if the model is costly."""
    weighted_draws: tuple[MixtureKey, tuple[IntArray, Array | None]] | None = None
    """The indices and weights of the draws in the last reduced mixture."""
    joint_weights: tuple[tuple[bytes, Block], list[tuple[int, Array]]] | None = None
    """The draws, with rows of weights, from which several functions were last predicted."""
    residuals: tuple[tuple[bytes, LatentGaussianModel], Residuals] | None = None
    """The hash of the draws, their model, and what `check_fit` and `plot_residuals` share."""

    def analyze_model(self, model: pm.Model) -> LatentGaussianModel:
        """Return the analysis of `model`, reusing the cached one if it is current."""
        if self.latent_model is None or not self.latent_model.is_current(model):
            self.latent_model = analyze_model(model)
        return self.latent_model

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        # A pickled result has no cache, and can be opened without gpppl.
        return NoneType, ()


def get_result_cache(idata: xr.DataTree) -> ResultCache:
    """Return the cache of `idata`, which starts empty."""
    storage = getattr(idata, _ACCESSOR_NAME)
    if storage.get("cache") is None:
        storage["cache"] = ResultCache()
    return storage["cache"]
