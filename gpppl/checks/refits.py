"""`gpppl.kfold`: K-fold cross-validation, with a refit for each fold."""

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats import SamplingWrapper, loo_kfold
from arviz_stats.utils import ELPDData
from numpy.typing import ArrayLike

from gpppl.checks.loo import label_rows
from gpppl.checks.spatial_blocks import assign_spatial_blocks
from gpppl.checks.subsets import (
    REFIT_DRAWS,
    Refit,
    compute_fitted_log_likelihood,
    require_separable_rows,
)
from gpppl.inputs.frames import require_aligned_rows
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import Result
from gpppl.utils.threads import limit_blas_threads
from gpppl.utils.types import Array, BoolArray, IntArray, RandomSeed, Rng
from gpppl.utils.validation import read_count, read_seed


def kfold(
    idata: Result,
    k: int = 10,
    *,
    blocks: int | None = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = 0,
    **options: ArrayLike,
) -> ELPDData:
    """Score a fit by K-fold cross-validation, with ArviZ's `loo_kfold`.

    Each refit uses the priors of the full fit, even those that were scaled to the data.

    Parameters
    ----------
    idata
        The result of any sampler.
    k
        The number of folds.
    blocks
        Divide the inputs into this many compact regions, at least `k`, and leave out whole
        regions. On a dense map this scores prediction across gaps, which `loo` does not.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the assignment to folds, and of the refits.
    **options
        `folds`, `stratify_by` or `group_by`, as in `loo_kfold`. Each has a value per row.

    Returns
    -------
    ELPDData
        ArviZ's result, with the pointwise scores in `elpd_i`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> gpppl.kfold(idata, k=2).elpd_i.shape
    (8,)
    """
    fit = read_fit(idata, model, "kfold")
    rng = read_seed(random_seed)
    require_separable_rows(fit)
    for name in {"folds", "stratify_by", "group_by"} & set(options):
        for inputs in map(fit.get_inputs, fit.gps.values()):
            if len(inputs.values) == fit.row_count:
                require_aligned_rows(inputs, options[name], name)
        if fit.observed_rows is not None and np.shape(options[name]) == (fit.row_count,):
            options[name] = np.asarray(options[name])[fit.observed_rows]
    if blocks is not None:
        if options:
            raise ValueError(f"blocks= defines the folds, so it excludes {', '.join(options)}.")
        options["group_by"] = assign_spatial_blocks(fit, read_count(blocks, "blocks", k))
    with limit_blas_threads():
        wrapper = FoldWrapper(fit, rng)
        seed = int(rng.integers(2**31))
        result = loo_kfold(
            wrapper.build_full_fit(), wrapper, pointwise=True, k=k, seed=seed, **options
        )
    result.observed = label_rows(fit, fit.y)
    return result


class FoldWrapper(SamplingWrapper):
    """ArviZ's interface to `Refit`."""

    def __init__(self, fit: FittedModel, rng: Rng) -> None:
        super().__init__(model=None)
        self.fit = fit
        self.rng = rng

    def build_full_fit(self) -> xr.DataTree:
        terms = compute_fitted_log_likelihood(self.fit, self.rng)
        log_likelihood = _label_terms(terms, np.arange(len(self.fit.y))).to_dataset()
        thetas = self.fit.thetas[self.fit.select_draws(REFIT_DRAWS)]
        return self._build_tree(thetas, log_likelihood=log_likelihood)

    def sel_observations(self, idx: IntArray) -> tuple[BoolArray, IntArray]:
        return ~np.isin(np.arange(len(self.fit.y)), idx), np.asarray(idx)

    def sample(self, modified_observed_data: BoolArray) -> Refit:
        self._refit = Refit(self.fit, modified_observed_data, self.rng)
        return self._refit

    def get_inference_data(self, fitted_model: Refit) -> xr.DataTree:
        return self._build_tree(fitted_model.thetas)

    def log_likelihood__i(self, excluded_obs: IntArray, idata__i: xr.DataTree) -> xr.DataArray:
        return _label_terms(self._refit.compute_log_likelihood(excluded_obs), excluded_obs)

    def _build_tree(self, thetas: Array, **groups: xr.Dataset) -> xr.DataTree:
        # ArviZ computes the relative ESS from the posterior, which needs a non-constant variable.
        values = thetas if thetas.size else self.rng.standard_normal((len(thetas), 1))
        posterior = xr.Dataset({"theta": (("chain", "draw", "coordinate"), values[None])})
        return xr.DataTree.from_dict({"posterior": posterior, **groups})


def _label_terms(terms: Array, rows: IntArray) -> xr.DataArray:
    return xr.DataArray(terms[None], dims=("chain", "draw", "row"), coords={"row": rows}, name="y")
