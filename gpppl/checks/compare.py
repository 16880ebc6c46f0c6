"""`gpppl.compare`: one table for several fits of the same data."""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from gpppl.analysis.prior_normalization import find_unnormalized_priors
from gpppl.checks.evidence import Evidence, compute_evidence, compute_shared_evidence
from gpppl.checks.loo import compute_loo, compute_loo_pit, compute_sum_error
from gpppl.checks.loo_ratios import HeldOutRatios
from gpppl.checks.residuals import compute_residuals, read_censoring
from gpppl.checks.verdict import Verdict
from gpppl.checks.verify import Verifier
from gpppl.posterior.components import hash_used_draws
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit, read_posterior
from gpppl.posterior.posterior_draws import Result
from gpppl.posterior.residuals import Residuals
from gpppl.posterior.result_cache import get_result_cache
from gpppl.samplers.target import Target
from gpppl.utils.threads import limit_blas_threads

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO

_COLUMNS = [
    *("rank", "conclusion", "elpd", "se", "elpd_diff", "dse", "weight", "p_loo", "max_pareto_k"),
    *("log_evidence", "evidence_mcse", "verdict", "seconds", "note"),
]
_MIN_DIFFERENCE = 4.0
"""Below this, the standard error of a difference in ELPD is itself unreliable."""
DECISIVE_EVIDENCE = 10.0
"""A difference in log evidence that the width of sensible priors is unlikely to explain."""


class Assessment:
    """A fit's checks and scores. Each is computed once, and all share one `FittedModel`.

    Read `verdict` first: `loo` and `loo_pit` then reuse its factorizations, if the model is costly.
    """

    def __init__(self, idata: Result, model: pm.Model | None = None) -> None:
        self.fit = read_posterior(idata, model)
        self.idata = self.fit.idata
        self.model = self.fit.model
        self._verifier = None
        if isinstance(self.fit, FittedModel):
            self._verifier = Verifier(self.fit, np.random.default_rng(0))
        self._ratios: HeldOutRatios | None = None

    @cached_property
    def note(self) -> str:
        """The reason that some scores don't apply, or an empty string if all do."""
        if reason := self.fit.unsupported_reason:
            return f"The scores and the verdict don't apply to this model, because {reason}."
        if priors := find_unnormalized_priors(self.model):
            return f"The evidence is not defined, because {priors[0].description}."
        return ""

    @cached_property
    def verdict(self) -> Verdict:
        """The result of `verify`, which is inconclusive for an unsupported model."""
        if self._verifier is None:
            return Verdict.from_problem("inconclusive", self.note)
        return self._verifier.compute_verdict(self._share_target)

    @cached_property
    def loo(self) -> ELPDDataLOO | None:
        """The result of `loo`, or None for an unsupported model."""
        return None if self._verifier is None else compute_loo(self._get_ratios())

    @cached_property
    def loo_pit(self) -> xr.DataArray:
        """The result of `loo_pit`. Raises `UnsupportedModelError` for an unsupported model."""
        read_fit(self.fit, None, "loo_pit")
        return compute_loo_pit(self._get_ratios(), np.random.default_rng(0))

    @cached_property
    def residuals(self) -> Residuals:
        """Each row's prediction from the others. Raises `UnsupportedModelError` as `loo_pit`."""
        fit = read_fit(self.fit, None, "check_fit")
        cache = get_result_cache(self.idata)
        key = hash_used_draws(fit), fit.latent_model
        if cache.residuals is None or cache.residuals[0] != key:
            cache.residuals = key, compute_residuals(self._get_ratios())
        return cache.residuals[1]

    @cached_property
    def evidence(self) -> Evidence:
        """The log evidence, from `verify`'s proposal if it has one; NaN if it is not defined."""
        if self._verifier is None or self.note:
            return Evidence(np.nan, np.nan)
        rng = np.random.default_rng(0)
        # Without a pass, there may be too few draws, and so too few proposed points.
        balance = self._verifier.balance if self.verdict.status == "pass" else None
        if balance and balance.proposal:
            return compute_shared_evidence(balance, rng)
        return compute_evidence(self._verifier.fit, rng)

    def _share_target(self, target: Target) -> HeldOutRatios | None:
        """Give a costly model's other checks the sites and the factorizations of `verify`."""
        assert self._verifier is not None
        if not self._verifier.fit.is_costly or self._ratios:
            return None
        self._verifier.fit.adopt_sites(target)
        return self._get_ratios()

    def _get_ratios(self) -> HeldOutRatios:
        assert self._verifier is not None
        if self._ratios is None:
            with limit_blas_threads():
                rng = np.random.default_rng(0)
                self._ratios = HeldOutRatios(self._verifier.fit, rng, store_pit=True)
        return self._ratios


def assess_fits(
    fits: Mapping[str, Result | Assessment], models: Mapping[str, pm.Model] | None = None
) -> dict[str, Assessment]:
    """Return an `Assessment` of each fit, after checking that all have the same observed values."""
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("Give the fits by name, as {'smooth': idata, 'rough': other_idata}.")
    models = models or {}
    if not isinstance(models, Mapping) or set(models) - set(fits):
        raise TypeError(f"model must map the fits' names, {list(fits)}, to their models.")
    assessments = {
        name: fit if isinstance(fit, Assessment) else Assessment(fit, models.get(name))
        for name, fit in fits.items()
    }
    first_name, *other_names = assessments
    for name in other_names:
        if not np.array_equal(assessments[first_name].fit.y, assessments[name].fit.y):
            raise ValueError(
                f"{first_name!r} and {name!r} are fits of different data. Their observed values "
                "must be the same, in the same order and units."
            )
        first_codes = read_censoring(assessments[first_name].fit)
        if not np.array_equal(first_codes, read_censoring(assessments[name].fit)):
            raise ValueError(
                f"{first_name!r} and {name!r} have different censored rows, so one scores a "
                "probability where the other scores a density."
            )
    return assessments


def compare(
    fits: Mapping[str, Result | Assessment], *, model: Mapping[str, pm.Model] | None = None
) -> pd.DataFrame:
    """Rank several fits of the same data by leave-one-out ELPD.

    Among fits whose ELPDs are not clearly different, a difference in log evidence above 10
    decides the order. A fit that can't be scored comes last, and its `note` gives the reason.

    Parameters
    ----------
    fits
        The samplers' results, by name.
    model
        The models, by the same names, of the fits that don't store theirs.

    Returns
    -------
    pandas.DataFrame
        A row per fit, the best first. The columns are `rank`, `conclusion`, ArviZ's `elpd`, `se`,
        `elpd_diff`, `dse`, `weight` and `p_loo`, then `max_pareto_k`, `log_evidence`,
        `evidence_mcse`, the `verdict` of `verify`, the sampling time in `seconds`, and `note`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 12)
    >>> fits = {}
    >>> for name, ls in [("short", 1), ("long", 50)]:
    ...     model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=ls), sigma=0.1)
    ...     fits[name] = gpppl.sample(20, model=model, random_seed=0, progressbar=False)
    >>> gpppl.compare(fits)["conclusion"].to_dict()
    {'short': 'best', 'long': 'worse'}
    """
    assessments = assess_fits(fits, model)
    verdicts = {name: x.verdict for name, x in assessments.items()}
    scores = {name: x.loo for name, x in assessments.items() if x.loo is not None}
    log_evidences = {name: x.evidence.log_evidence for name, x in assessments.items()}
    rows = _rank_fits(scores, log_evidences) if scores else {}
    for name, assessment in assessments.items():
        rows[name] = rows.get(name, {"conclusion": "not scored"}) | {
            "log_evidence": log_evidences[name],
            "evidence_mcse": assessment.evidence.mcse,
            "verdict": verdicts[name].status,
            "seconds": assessment.idata["posterior"].attrs.get("sampling_time", np.nan),
            "note": assessment.note,
        }
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=_COLUMNS)
    return table.assign(rank=range(len(table)))


def _rank_fits(
    scores: Mapping[str, ELPDDataLOO], log_evidences: Mapping[str, float]
) -> dict[str, dict[str, str | float]]:
    def has_lower_evidence(name: str, other_name: str) -> bool:
        return log_evidences[other_name] - log_evidences[name] > DECISIVE_EVIDENCE

    order = sorted(scores, key=lambda name: -scores[name].elpd)
    best_name = order[0]
    tied_names = [name for name in order if not _has_lower_elpd(scores[name], scores[best_name])]
    if better_names := [name for name in tied_names if has_lower_evidence(best_name, name)]:
        best_name = max(better_names, key=lambda name: log_evidences[name])
        order.sort(key=lambda name: name != best_name)
    weights = _compute_stacking_weights(scores)
    rows: dict[str, dict[str, str | float]] = {}
    for name in order:
        score = scores[name]
        difference, error = _compute_elpd_difference(score, scores[best_name])
        if name == best_name:
            conclusion = "best"
        elif _has_lower_elpd(score, scores[best_name]):
            conclusion = "worse"
        elif has_lower_evidence(name, best_name):
            conclusion = "worse by evidence"
        else:
            conclusion = "too close to call"
        rows[name] = {
            "conclusion": conclusion,
            "elpd": score.elpd,
            "se": score.se,
            "elpd_diff": difference,
            "dse": error,
            "weight": weights[name],
            "p_loo": score.p,
            "max_pareto_k": float(score.pareto_k.values.max()),
        }
    return rows


def _compute_elpd_difference(score: ELPDDataLOO, other: ELPDDataLOO) -> tuple[float, float]:
    """Return the ELPD of `score` minus that of `other`, and its standard error."""
    differences = score.elpd_i.values - other.elpd_i.values
    return differences.sum(), compute_sum_error(differences)


def _has_lower_elpd(score: ELPDDataLOO, other: ELPDDataLOO) -> bool:
    difference, error = _compute_elpd_difference(score, other)
    return -difference > max(_MIN_DIFFERENCE, 2 * error)


def _compute_stacking_weights(scores: Mapping[str, ELPDDataLOO]) -> pd.Series:
    from arviz_stats import compare as arviz_compare

    if len(scores) == 1:
        return pd.Series(1.0, list(scores))
    # The models' row dimensions may have different names and coordinates.
    relabeled_scores = {name: copy(score) for name, score in scores.items()}
    for score in relabeled_scores.values():
        score.elpd_i = xr.DataArray(score.elpd_i.values, dims="row")
        score.pareto_k = xr.DataArray(score.pareto_k.values, dims="row")
    return arviz_compare(relabeled_scores, round_to="none")["weight"]
