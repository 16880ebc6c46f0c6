"""The runs of a study, each timed, diagnosed and verified, and each model's reference posterior."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr

from gpppl.analysis.analyze import analyze_model
from gpppl.checks.verify import verify
from gpppl.posterior.trace import Trace
from gpppl.samplers.diagnostics import ConvergenceCheck, compute_ess, count_divergences
from gpppl.studies.execution import describe_error
from gpppl.studies.peers import Fitter
from gpppl.studies.quantities import Quantities
from gpppl.studies.run_store import Key, Record
from gpppl.studies.samplers import (
    RunLength,
    Sampler,
    convert_observed_to_shared,
    get_posterior_arrays,
)
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array

_POINT_COUNT = 50
_MAX_EXACT_NORMALS = 4000
_REFERENCE_CHAINS = 4
_REFERENCE_SEED = 2**31 - 1


@dataclass
class StudyJob:
    """The job of a study. A key is (model, sampler, seed), or (model,) for a reference."""

    models: Mapping[str, pm.Model]
    samplers: Mapping[str, Sampler]
    length: RunLength
    reference: Sampler
    reference_draws: int
    keep_draws: bool
    _fitters: dict[Key, tuple[Fitter, float]] = field(default_factory=dict)

    @cached_property
    def _quantities(self) -> dict[str, Quantities]:
        for model in self.models.values():
            convert_observed_to_shared(model)
        return {
            k: Quantities(x, _POINT_COUNT, log_likelihood=False) for k, x in self.models.items()
        }

    def __call__(self, key: Key) -> Record:
        quantities = self._quantities[str(key[0])]
        if len(key) == 1:
            return self._compute_reference(quantities)
        if (pair := key[:2]) not in self._fitters:
            start_time = _get_cpu_seconds()
            fit = self.samplers[str(key[1])].compile_fitter(quantities.model, self.length)
            self._fitters[pair] = fit, _get_cpu_seconds() - start_time
        fit, setup_seconds = self._fitters[pair]
        start_time = _get_cpu_seconds()
        idata = fit(int(key[2]))
        record: Record = {
            "seconds": _get_cpu_seconds() - start_time,
            "setup_seconds": setup_seconds,
        }
        record |= _diagnose_draws(idata, quantities(get_posterior_arrays(idata)), quantities.names)
        record |= _verify_draws(idata, quantities.model)
        if self.keep_draws:
            record["idata"] = idata
        return record

    def _compute_reference(self, quantities: Quantities) -> Record:
        if (columns := _compute_exact_columns(quantities.model)) is not None:
            values = quantities(columns)[0]
            mean = values[0]
            sd = np.linalg.norm(values[1:] - mean, axis=0)
            return {"mean": mean.tolist(), "sd": sd.tolist(), "error": 0.0, "source": "exact"}
        length = RunLength(-(-self.reference_draws // _REFERENCE_CHAINS), _REFERENCE_CHAINS, None)
        idata = self.reference.compile_fitter(quantities.model, length)(_REFERENCE_SEED)
        draws = quantities(get_posterior_arrays(idata))
        return {
            "mean": draws.mean(axis=(0, 1)).tolist(),
            "sd": draws.std(axis=(0, 1)).tolist(),
            "error": float(np.sqrt(np.nanmean(1 / compute_ess(draws, "mean")))),
            "source": f"{draws[..., 0].size:,} draws of {self.reference.label}",
        }


def _get_cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _diagnose_draws(idata: xr.DataTree, draws: Array, labels: list[str]) -> Record:
    chains, length, _ = draws.shape
    counts = np.unique(np.ceil(length / 2 ** np.arange(np.log2(max(length / 5, 2)))).astype(int))
    check = ConvergenceCheck(draws, labels, divergence_count=count_divergences(idata))
    return {
        "ess": float(check.ess.min()),
        "r_hat": float(check.rhat.max()),
        "divergences": check.divergence_count,
        "counts": (chains * counts).tolist(),
        "means": [draws[:, :count].mean(axis=(0, 1)).tolist() for count in counts],
        "sds": [draws[:, :count].std(axis=(0, 1)).tolist() for count in counts],
    }


def _verify_draws(idata: xr.DataTree, model: pm.Model) -> Record:
    try:
        verdict = verify(idata, model=model)
    except ValueError as error:
        return {
            "verdict": "inconclusive",
            "note": f"verify does not apply: {describe_error(error)}",
        }
    return {"verdict": verdict.status, "note": " ".join(verdict.problems)}


def _compute_exact_columns(model: pm.Model) -> dict[str, Array] | None:
    """Return m, then m plus each column of A, if every draw is m + Az with z standard normal.

    That requires Gaussian noise and fixed θ. It fails with missing values, which are drawn with
    additional noise. Return None if it does not hold.
    """
    try:
        latent_model = analyze_model(model)
    except UnsupportedModelError:
        return None
    if not latent_model.likelihood.is_gaussian or latent_model.space.size or latent_model.missing:
        return None
    target = latent_model.build_target()
    state = target.factorize_state(target.build_conditional(latent_model.space.start))
    if state is None or (count := state.factorization.normal_count) > _MAX_EXACT_NORMALS:
        return None
    trace = Trace(latent_model, None, count + 1)
    arrays = trace.record_draws(
        state.factorization.operator,
        *state.factorization.transform_standard_normals(np.eye(count + 1, count, -1)),
    )
    return trace.compute_posterior(
        {k: x[None] for k, x in arrays.items()} | {"theta": np.empty((1, count + 1, 0))}
    )
