"""`gpppl.verify`: test whether a sampler's draws follow the exact posterior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Protocol

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import ndtri

from gpppl.analysis.crosscheck import measure_posterior_gap
from gpppl.checks.balance import BalanceTest, Step
from gpppl.checks.identities import DrawTerms, LatentTest
from gpppl.checks.missed_mass import search_independently
from gpppl.checks.mode_weights import ModeTest, build_mode_test
from gpppl.checks.series import Quantity, Series, list_stored_elements
from gpppl.checks.verdict import Status, Verdict
from gpppl.posterior.fitted_model import FittedModel
from gpppl.posterior.model_check import read_fit
from gpppl.posterior.posterior_draws import PosteriorDraws, Result
from gpppl.posterior.sampler_fit import SamplerFit
from gpppl.samplers.diagnostics import MIN_ESS, ConvergenceCheck, count_divergences
from gpppl.samplers.optimization import add_mode, find_optimum
from gpppl.samplers.pilot_search import has_other_mode, has_pilot
from gpppl.samplers.proposal import fit_proposal
from gpppl.samplers.space import LatentHint, Mode
from gpppl.samplers.state import ConditionalModel, Sites, State
from gpppl.samplers.target import Target, TargetFitter, get_fitter
from gpppl.samplers.tuning import MIN_SIGNIFICANT_MASS
from gpppl.utils.arrays import select_spaced_indices
from gpppl.utils.progress import log_iteration, log_progress
from gpppl.utils.threads import limit_blas_threads, map_in_threads
from gpppl.utils.types import Array, IntArray, RandomSeed, Rng
from gpppl.utils.validation import read_seed

_LEVEL = 0.008
"""With R-hat's 0.002, correct draws fail at most 1% of the time."""
_MIN_CHAIN_LENGTH = 8
_MAX_DIAGNOSED_PER_KIND = 48
_MAX_DIAGNOSED_PER_VARIABLE = 12
_MAX_LOG_DENSITY_ERROR = 0.01
_MIN_ACCEPTANCE = 0.02
_FAILURE_MESSAGES = {
    "f": "The draws of f do not follow its posterior",
    "weight": "The draws of the weights do not follow their posterior",
    "hyperparameter": "The hyperparameters' posterior is wrong",
    "mode": "The modes' weights are wrong",
    "joint": "The dependence between the draws' elements is wrong",
}


def verify(idata: Result, *, model: pm.Model | None = None, random_seed: RandomSeed = 0) -> Verdict:
    """Test any sampler's draws of f, its weights and the hyperparameters, at a level of 1%.

    The verdict is "inconclusive" if no test failed but the ESS is too low, some draws diverged,
    or the search for missed modes could not cover the whole range.

    Parameters
    ----------
    idata
        The result of any sampler.
    model
        The model that was fitted. The default is the one stored in `idata`, or else the model of
        the enclosing `with` block.
    random_seed
        The seed of the search for modes, and of the tests.

    Returns
    -------
    Verdict
        `status` ("pass", "fail" or "inconclusive"), a `table` with a row per tested quantity, the
        lists `methods` and `problems`, and `plot()`.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1 * gpppl.ExpQuad(ls=1), sigma=0.3)
    >>> idata = gpppl.sample(200, model=model, random_seed=0, progressbar=False)
    >>> gpppl.verify(idata).status
    'pass'
    """
    # `read_fit` would raise for draws that are inconsistent with the model. Those must fail a test.
    if not isinstance(idata, PosteriorDraws):
        idata = FittedModel(idata, model)
    return Verifier(read_fit(idata, model, "verify"), read_seed(random_seed)).compute_verdict()


class DrawObserver(Protocol):
    """Another check that uses the factorizations of `verify`'s draws."""

    def observe_draw(self, draw: int, state: State) -> None:
        """Receive a draw's state. Calls may be concurrent, and in any order."""


class Verifier:
    """One run of `verify`, whose proposal and factorizations the other checks can share."""

    def __init__(self, fit: FittedModel, rng: Rng) -> None:
        self.fit = fit
        self.rng = rng
        self.balance: BalanceTest | None = None
        """The completed test of θ, if `compute_verdict` has made one."""

    def compute_verdict(
        self, create_observer: Callable[[Target], DrawObserver | None] = lambda target: None
    ) -> Verdict:
        """Run the tests. `create_observer` receives the target, once its sites are fitted."""
        fit = self.fit
        if name := _find_nonfinite_variable(fit):
            return Verdict.from_problem("fail", f"Some draws of {name} are missing or infinite.")
        if (length := fit.shape[1]) < _MIN_CHAIN_LENGTH:
            problem = f"{length} draws a chain are too few to test."
            return Verdict.from_problem("inconclusive", problem)
        draws = fit.select_tested_draws()
        with limit_blas_threads():
            if not np.isfinite(fit.latent_model.hyper.evaluate_prior(fit.thetas)[0]).all():
                return Verdict.from_problem("fail", "Some draws lie where the prior has no mass.")
            with log_progress("Searching for missed modes"):
                target, balance, ranges = _build_balance_test(fit, draws.ravel(), self.rng)
            results = _run_tests(
                fit, draws.ravel(), self.rng, target, balance, create_observer(target)
            )
            self.balance = balance
            results.inconclusive_reasons[:0] = ranges
            return _build_verdict(fit, draws, results, self.rng)


def _build_verdict(fit: FittedModel, draws: IntArray, results: _TestResults, rng: Rng) -> Verdict:
    density_error = measure_posterior_gap(fit.latent_model, fit.thetas[draws[0, -1]], rng)
    if not results.series:
        verdict = Verdict.from_problem("inconclusive", "The draws hold nothing to test.")
        return replace(verdict, methods=results.methods)
    table = pd.concat([series.build_table(draws.shape) for series in results.series])
    quantities = [quantity for series in results.series for quantity in series.quantities]
    inconclusive_reasons = results.inconclusive_reasons
    rhat_problem = _diagnose_convergence(fit, quantities, table, inconclusive_reasons)
    failures = _apply_significance_thresholds(table)
    if mode_test := results.mode_test:
        if not table.loc[table["kind"] == "mode", "passed"].all():
            failures.insert(0, mode_test.describe_largest_deficit())
        elif mode_test.has_unvisited_mode:
            inconclusive_reasons.append(mode_test.describe_largest_deficit())
    if not density_error <= _MAX_LOG_DENSITY_ERROR:
        inconclusive_reasons.append(
            f"gpppl's exact posterior misses the model's own log density by {density_error:.2g}, "
            "so these draws can't be tested. Rounding error causes this when the noise "
            "is far below the amplitude."
        )
        return Verdict("inconclusive", table, results.methods, inconclusive_reasons)
    methods = [*results.methods, "The exact posterior agrees with the model's own log density."]
    if rhat_problem:
        (inconclusive_reasons or failures).append(rhat_problem)
    status: Status = "fail" if failures else "inconclusive" if inconclusive_reasons else "pass"
    return Verdict(status, table, methods, failures + inconclusive_reasons)


def _find_nonfinite_variable(fit: FittedModel) -> str | None:
    for rv in fit.model.unobserved_RVs:
        is_checked = (rv in fit.model.free_RVs or rv.name == "f") and fit.has_variable(rv.name)
        if is_checked and not np.isfinite(fit.read_variable(rv.name)).all():
            return rv.name
    return None


def _build_balance_test(
    fit: FittedModel, draws: IntArray, rng: Rng
) -> tuple[Target, BalanceTest | None, list[str]]:
    """Return a target with every mode that was found, its test, and the ranges not searched."""
    target = (
        fit.latent_model.build_fastest_target()
        if fit.thetas.size
        else fit.latent_model.build_target()
    )
    hints = search_independently(fit, rng)
    # Correct draws would fail if they had found a mode that neither search did.
    hint_draws = fit.select_spaced_draws(4).ravel()
    hints.thetas += list(fit.thetas[hint_draws])
    for draw in hint_draws.tolist() if hints.latent else ():
        operator = target.solver.build_operator(target.build_conditional(fit.thetas[draw]).kernel)
        if (weights := fit.compute_weights(draw, operator)) is not None:
            hints.latent.append(LatentHint(fit.thetas[draw], weights, is_required=True))
    proposal = None
    if not hints.latent and (sampler_fit := _confirm_sampler_fit(fit, hints.thetas)):
        target = sampler_fit.target
        proposal = sampler_fit.proposal
    elif fit.thetas.size:
        proposal = fit_proposal(
            target,
            rng,
            hints=np.array(hints.thetas),
            latent_hints=hints.latent,
            draw_count=fit.count,
        )
    else:
        target.resolve_latent_modes([Mode.create_fixed_mode()], rng, hints.latent)
        target.fit_site_approximation(fit.thetas[:1])
    if not target.has_all_latent_modes:
        hints.uncovered_ranges.append("f has too many modes for their weights to be tested.")
    has_moves = proposal or len(target.latent_mode_masses) > 1
    balance = BalanceTest(fit, target, proposal, draws, rng) if has_moves else None
    return target, balance, hints.uncovered_ranges


def _confirm_sampler_fit(fit: FittedModel, hints: list[Array]) -> SamplerFit | None:
    """Return the sampler's fit, unless there is none or a hint leads to a mode that it lacks."""
    if (sampler_fit := fit.find_sampler_fit()) is None:
        return None
    modes = sampler_fit.proposal.modes
    min_log_mass = max(mode.log_mass for mode in modes) + np.log(MIN_SIGNIFICANT_MASS)
    target = sampler_fit.target
    if has_pilot(target):
        return None if has_other_mode(target, hints, modes, min_log_mass) else sampler_fit
    reference = target.build_conditional(modes[0].theta)

    def leads_to_new_mode(hint: Array) -> bool:
        if target.solver.has_cubic_cost:
            proxy: Target | TargetFitter | None = target.create_fitter().build_proxy(hint)
        else:
            # On many rows, EP far from the posterior costs hundreds of factorizations.
            proxy = target.fix_sites(Sites(reference.values, reference.noise))
        if proxy:
            hint = find_optimum(get_fitter(proxy), hint, modes)
        updated_modes = add_mode(target, hint, modes)
        return updated_modes is not modes and updated_modes[0].log_mass > min_log_mass

    return None if any(map_in_threads(leads_to_new_mode, hints, fit.uses_threads)) else sampler_fit


def _use_reference_sites(target: Target, state: State) -> State:
    """The score identities need a Gaussian approximation that does not depend on f's mode."""
    if len(target.latent_mode_masses) == 1:
        return state
    reference = target.factorize_state(target.build_conditional(state.conditional.theta))
    return replace(reference, position=state.position) if reference else state


@dataclass
class _TestResults:
    inconclusive_reasons: list[str]
    mode_test: ModeTest | None
    series: list[Series] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)


def _build_latent_test(fit: FittedModel, target: Target, draw: int, rng: Rng) -> LatentTest | None:
    """Return None if the model has f integrated out, or the draws store neither f nor weights."""
    if fit.latent_model.likelihood.is_integrated:
        return None
    state = target.factorize_state(target.build_conditional(fit.thetas[draw]))
    latent_test = LatentTest(fit, state or fit.restore_state(target, draw, rng), rng)
    return latent_test if latent_test.has_draws else None


def _run_tests(
    fit: FittedModel,
    draws: IntArray,
    rng: Rng,
    fast_target: Target,
    balance: BalanceTest | None,
    observer: DrawObserver | None,
) -> _TestResults:
    latent_model = fit.latent_model
    is_same_solver = fast_target.solver is latent_model.solver
    target = fast_target if is_same_solver else latent_model.build_target()
    latent_test = _build_latent_test(fit, target, draws[0], rng)

    def evaluate_draw(
        draw: int, state: State, rng: Rng, candidate: ConditionalModel | None
    ) -> tuple[DrawTerms | None, Step | None]:
        terms = None
        step = None
        if latent_test:
            terms = latent_test.compute_terms(draw, _use_reference_sites(target, state))
        if balance:
            # The two solvers give the same log density, which is all that the step uses.
            is_reusable = is_same_solver or fit.is_costly
            fast_state = state if is_reusable else fit.restore_state(fast_target, draw, rng)
            step = balance.compute_step(fast_state, candidate, rng)
        if observer:
            observer.observe_draw(draw, state)
        return terms, step

    candidates = balance.iterate_candidates() if balance else repeat(None)
    evaluations = fit.map_states(evaluate_draw, target, draws, rng, candidates)
    for terms, step in log_iteration(evaluations, "Testing the draws", len(draws)):
        if latent_test and terms:
            latent_test.add_terms(terms)
        if balance and step:
            balance.add_step(step)

    results = _TestResults([], build_mode_test(fit, balance) if balance else None)
    if results.mode_test:
        results.series.append(results.mode_test.series)
    if balance and balance.proposal:
        results.series.append(balance.build_series())
        results.methods += [
            "Modes: by the sampler's search, and by independent annealing from a wider prior.",
            "Hyperparameters: an exact Metropolis step from each draw must change no average.",
        ]
        if balance.acceptance.mean() < _MIN_ACCEPTANCE:
            results.inconclusive_reasons.append(
                "The hyperparameters could not be tested: almost no step was accepted."
            )
    if latent_test:
        results.series.append(latent_test.build_series())
        results.methods.append(latent_test.describe_method())
    elif not latent_model.likelihood.is_integrated:
        results.methods.append("f was not tested, because the draws don't hold it.")
    return results


def _apply_significance_thresholds(table: pd.DataFrame) -> list[str]:
    """Add the column `passed` to `table`, and describe the failures.

    Each kind of quantity gets an equal fraction of the significance level.
    """
    counts = table.groupby("kind")["kind"].transform("size").to_numpy()
    threshold = -ndtri(_LEVEL / table["kind"].nunique() / (4 * counts))
    max_z = table[["z_mean", "z_spread"]].abs().max(axis=1, skipna=False)
    table["passed"] = max_z < threshold
    failures = []
    for kind, rows in table[~table["passed"]].groupby("kind"):
        row = rows.loc[max_z[rows.index].fillna(np.inf).idxmax()]
        statistic = "mean" if abs(row["z_mean"]) > abs(row["z_spread"]) else "spread"
        z = row[f"z_{statistic}"]
        failures.append(
            f"{_FAILURE_MESSAGES[str(kind)]}: {len(rows)} of {(table['kind'] == kind).sum()} "
            f"tested are off. The worst is the {statistic} of {row.name}, "
            f"too {'high' if z > 0 else 'low'} with z = {abs(z):.1f}."
        )
    if failures:
        failures.append("Don't use these draws. Check the sampler, or draw with gpppl.sample.")
    return failures


def _select_diagnosed_draws(fit: FittedModel, quantities: list[Quantity]) -> dict[str, Array]:
    """Return all the draws of the non-constant elements whose ESS and R-hat are computed."""
    selected = []
    for kind in sorted({quantity.kind for quantity in quantities}):
        group = [quantity for quantity in quantities if quantity.kind == kind]
        max_count = len(group) if kind == "hyperparameter" else _MAX_DIAGNOSED_PER_KIND
        selected += [group[index] for index in select_spaced_indices(len(group), max_count)]
    if all(x.kind == "hyperparameter" or x.read_draws(fit) is None for x in selected):
        # No tested element of f is stored, as in a sum of GPs, so use the stored vectors.
        for name in map(str, fit.posterior.data_vars):
            if (size := fit.read_variable(name)[0].size) > 1:
                indices = select_spaced_indices(size, _MAX_DIAGNOSED_PER_VARIABLE)
                selected += list_stored_elements(fit, name, "f", indices)
    columns = {quantity.label: quantity.read_draws(fit) for quantity in selected}
    return {label: x for label, x in columns.items() if x is not None and np.ptp(x) > 0}


def _diagnose_convergence(
    fit: FittedModel,
    quantities: list[Quantity],
    table: pd.DataFrame,
    inconclusive_reasons: list[str],
) -> str | None:
    """Add ESS and R-hat to `table`, extend `inconclusive_reasons`, and describe a high R-hat."""
    columns = _select_diagnosed_draws(fit, quantities)
    if not columns:
        inconclusive_reasons.append("Every tested element is constant over the draws.")
        return None
    values = np.stack(list(columns.values()), axis=-1).reshape(*fit.shape, -1).astype(float)
    labels = list(columns)
    check = ConvergenceCheck(values, labels, count_divergences(fit.idata))
    table["ess"] = pd.Series(check.ess, labels)
    table["r_hat"] = pd.Series(check.rhat, labels)
    if low_ess := check.find_low_ess():
        label, ess = low_ess
        inconclusive_reasons.append(
            f"The ESS of {label} is {ess:.0f}; a verdict needs {MIN_ESS}. Take more draws."
        )
    if count := check.divergence_count:
        inconclusive_reasons.append(
            f"{count} draws diverged. Raise target_accept, or draw with gpppl.sample."
        )
    if high_rhat := check.find_high_rhat():
        label, rhat = high_rhat
        return f"The chains disagree on {label}: R-hat is {rhat:.3f}. Run them for longer."
    return None
