"""Find the model whose posterior a result holds."""

import pymc as pm
import xarray as xr

from gpppl.posterior.result_cache import get_result_cache
from gpppl.presets.basis_record import BASIS_ATTRIBUTE, restore_basis
from gpppl.presets.specification import GROUP, ModelSpecification, get_specification


def find_model(idata: xr.DataTree, model: pm.Model | None) -> pm.Model:
    """Return `model`; else the model that `idata` defines; else the model in the context.

    If `sample` enlarged the basis of that model, return the model that it sampled.
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("idata must be a sampler's result: a DataTree with a posterior group.")
    if model is None and (stored_model := load_stored_model(idata)):
        return stored_model
    if model is None and pm.Model.get_context(error_if_none=False) is None:
        raise TypeError("Call this inside `with model:`, or pass the model as model=.")
    return _apply_enlarged_basis(idata, pm.modelcontext(model))


def load_stored_model(idata: xr.DataTree) -> pm.Model | None:
    """Return the ready-made model that `idata` defines, if any. It is built once per result."""
    if GROUP not in idata.children:
        return None
    dataset = idata[GROUP].to_dataset()
    cache = get_result_cache(idata)
    if cache.stored_model is None or not cache.stored_model[0].identical(dataset):
        model = ModelSpecification.from_dataset(dataset).build_model()
        cache.stored_model = dataset.copy(deep=True), model
    return cache.stored_model[1]


def is_stored_model(idata: xr.DataTree, model: pm.Model) -> bool:
    """Return whether `load_stored_model` returns `model`, without building one to compare."""
    entry = get_result_cache(idata).stored_model
    return entry is not None and entry[1] is model and load_stored_model(idata) is model


def _apply_enlarged_basis(idata: xr.DataTree, model: pm.Model) -> pm.Model:
    record = idata["posterior"].attrs.get(BASIS_ATTRIBUTE)
    specification = get_specification(model)
    if record is None or specification is None or is_stored_model(idata, model):
        return model
    cache = get_result_cache(idata)
    if cache.enlarged_model is not None:
        source, cached_record, enlarged_model = cache.enlarged_model
        if cached_record == record and (source is specification or enlarged_model is model):
            return enlarged_model
    if (enlarged := restore_basis(specification, record)) is None:
        return model
    cache.enlarged_model = specification, record, enlarged.build_model()
    return cache.enlarged_model[2]
