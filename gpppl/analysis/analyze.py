"""`analyze_model`: the checked analysis of a `pm.Model`, reused until the model changes."""

from collections.abc import Mapping
from threading import Lock
from weakref import WeakKeyDictionary

import pymc as pm

from gpppl.analysis.builder import build_latent_model
from gpppl.analysis.crosscheck import require_same_density
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.graph.interpreter import depends_on
from gpppl.utils.types import Array

MAX_CACHED_MODELS = 16


class _AnalysisCache:
    """The analysis of each live model, in order of last use.

    An analysis refers to a shallow copy of its model and not to the key, so the entry is removed
    when the model is garbage collected. A user's callable in the graph can still refer to the
    model, which would keep the entry forever: `MAX_CACHED_MODELS` bounds that case.
    """

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[pm.Model, LatentGaussianModel] = WeakKeyDictionary()
        self._lock = Lock()

    def get_analysis(self, model: pm.Model) -> LatentGaussianModel | None:
        """Return None if `model` is not cached, or its variables or data have changed."""
        with self._lock:
            latent_model = self._entries.pop(model, None)
            if latent_model is None or not latent_model.is_current(model):
                return None
            self._entries[model] = latent_model
            return latent_model

    def store_analysis(self, model: pm.Model, latent_model: LatentGaussianModel) -> None:
        with self._lock:
            self._entries[model] = latent_model
            for evicted in list(self._entries)[:-MAX_CACHED_MODELS]:
                del self._entries[evicted]


_cache = _AnalysisCache()


def analyze_model(model: pm.Model | None) -> LatentGaussianModel:
    """Return the analysis of `model`, or of the context's model, checked against its density.

    Repeated calls return the same object until the model's variables or data change. Raises
    `UnsupportedModelError` if the model is not a latent Gaussian model.
    """
    model = pm.modelcontext(model)
    if (latent_model := _cache.get_analysis(model)) is None:
        latent_model = build_latent_model(model)
        require_same_density(latent_model)
        _cache.store_analysis(model, latent_model)
    return latent_model


def set_observed(model: pm.Model, values: Mapping[str, Array]) -> None:
    """Set observed variables by name, each of which has a shared variable of its own.

    If only the likelihood depends on them, the cached analysis is updated and not repeated.
    """
    latent_model = _cache.get_analysis(model)
    for name, value in values.items():
        model.rvs_to_values[model[name]].set_value(value)
    has_one_term = len(model.observed_RVs) == 1 and not model.potentials
    is_direct = latent_model is not None and latent_model.observed in model.observed_RVs
    is_independent = has_one_term and not depends_on(model.free_RVs, model.observed_RVs)
    if latent_model and is_direct and is_independent:
        (y,) = values.values()
        _cache.store_analysis(model, latent_model.replace_observed(y))
