"""`gpppl.calibrate`: simulation-based calibration of any sampler."""

from __future__ import annotations

import os
import secrets
import time
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pymc as pm

from gpppl.analysis.analyze import set_observed
from gpppl.studies.execution import ExecutorLike, describe_error, execute_runs, read_executor
from gpppl.studies.peers import Fitter
from gpppl.studies.quantities import Quantities
from gpppl.studies.ranks import compute_dispersion_test, compute_uniformity_tests, rank_replication
from gpppl.studies.run_store import Key, Record, RunStore
from gpppl.studies.samplers import (
    RunLength,
    Sampler,
    SamplerLike,
    convert_observed_to_shared,
    get_posterior_arrays,
    read_sampler,
)
from gpppl.studies.simulation import Simulator, require_generative
from gpppl.utils.validation import read_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_REPLICATIONS = 20
MIN_DRAWS = 10
"""With fewer nearly independent draws than this, the ranks are too coarse for a powerful test."""
_DISPERSION_FRACTION = 0.5
"""The fraction of the significance level that is allocated to the pooled test of spread."""


def calibrate(
    model: pm.Model | None = None,
    sampler: SamplerLike = "gpppl",
    *,
    replications: int = 200,
    draws: int = 200,
    chains: int = 1,
    tune: int | None = None,
    points: int = 5,
    level: float = 0.01,
    random_seed: int | None = None,
    workers: int | None = None,
    executor: ExecutorLike | None = None,
    folder: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
) -> Calibration:
    """Test a sampler by simulation-based calibration.

    Each replication draws from the prior, simulates data, fits them, and ranks the true values
    among the draws. A correct sampler's ranks are uniform. The hyperparameters, f at `points`
    inputs and the log likelihood are ranked.

    Parameters
    ----------
    model
        A model with normalised priors. Its observed values are placeholders. The default is the
        model of the enclosing `with` block.
    sampler
        A sampler's name, such as "gpppl", "nutpie" or "laplace", or a function
        `(model, random_seed)` that returns draws.
    replications
        The number of simulated data sets.
    draws
        The number of draws in each chain, at least 10.
    chains
        The number of chains in each run.
    tune
        The number of warm-up steps. The default is each sampler's own.
    points
        The number of evenly spaced elements of each GP that are ranked.
    level
        The largest probability with which a correct sampler fails.
    random_seed
        The seed of all replications. The default is the one saved in `folder`, or a random one.
    workers
        The number of local processes. The default is the number of usable cores.
    executor
        A `concurrent.futures` executor or a Dask client, to use in place of `workers`.
    folder
        A directory in which each run is saved when it ends. Repeating the call resumes from it.
    progressbar
        Whether to show the progress of the runs.

    Returns
    -------
    Calibration
        `status` ("pass", "fail" or "inconclusive") and its `reason`, `p_value`, a `table` with a
        row per quantity, `ranks`, `failures`, `summary()` and `plot()`.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     f = gpppl.GP("f", [0, 1, 2], gpppl.ExpQuad(ls=1))
    ...     y = pm.Normal("y", f, 0.3, observed=[0.1, 0.9, 0.4])
    >>> result = gpppl.calibrate(
    ...     model, replications=3, draws=20, random_seed=0, workers=1, progressbar=False
    ... )
    >>> result.status, list(result.ranks.columns)
    ('inconclusive', ['f[0]', 'f[1]', 'f[2]', 'log likelihood'])
    """
    if model is not None and not isinstance(model, pm.Model):
        raise TypeError(f"model must be a pm.Model, not a {type(model).__name__}.")
    model = pm.modelcontext(model)
    parsed_sampler = read_sampler(sampler)
    length = RunLength(draws, chains, tune)
    backend = read_executor(executor, workers)
    keys: list[Key] = [(index,) for index in range(read_count(replications, "replications"))]
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.01, not {level}.")
    require_generative(model)
    names = Quantities(model, read_count(points, "points"), log_likelihood=True).names

    store = None if folder is None else RunStore(folder)
    given_seed: object = random_seed
    if given_seed is None and store:
        given_seed = store.settings.get("random_seed")
    seed = secrets.randbits(63) if given_seed is None else read_count(given_seed, "random_seed", 0)
    if store:
        model = store.restore_model("model", model)
        settings = {"kind": "calibration", "model": model, "sampler": parsed_sampler.method}
        store.record_settings(settings | asdict(length) | {"points": points, "random_seed": seed})
    job = _ReplicationJob(model, parsed_sampler, length, points, seed)
    records = list(execute_runs(job, keys, backend, store, progressbar).values())
    return Calibration(parsed_sampler.label, names, records, level, seed)


@dataclass
class _ReplicationJob:
    model: pm.Model
    sampler: Sampler
    length: RunLength
    points: int
    seed: int

    @cached_property
    def _compiled_parts(self) -> tuple[Simulator, Quantities, Fitter]:
        model = self.model
        convert_observed_to_shared(model)
        quantities = Quantities(model, self.points, log_likelihood=True)
        return Simulator(model), quantities, self.sampler.compile_fitter(model, self.length)

    def __call__(self, key: Key) -> Record:
        simulate, quantities, fit = self._compiled_parts
        rng = np.random.default_rng([self.seed, int(key[0])])
        start_time = time.process_time()
        data_seed, fit_seed = rng.integers(2**31, size=2).tolist()
        try:
            values, data = simulate(data_seed)
        except (ValueError, ArithmeticError) as error:
            return {"failure": describe_error(error), "stage": "simulation"}
        set_observed(self.model, data)
        truth = quantities({name: x[None, None] for name, x in values.items()})[0, 0]
        draws = quantities(get_posterior_arrays(fit(fit_seed)))
        if np.isnan(draws).any():
            raise ValueError(f"{quantities.names[np.isnan(draws).any((0, 1)).argmax()]} is NaN")
        return rank_replication(truth, draws, rng) | {"seconds": time.process_time() - start_time}


class Calibration:
    """The result of `calibrate`.

    Attributes
    ----------
    status : str
        "pass", "fail" or "inconclusive".
    reason : str
        The explanation of `status`.
    p_value : float
        The p-value of all the tests together, by Bonferroni's bound.
    table : pandas.DataFrame
        A row per quantity: the `shift` and `width` of its draws, the p-values of its tests of
        uniformity and spread, the median number of thinned `draws`, and its `status`.
    ranks : pandas.DataFrame
        The ranks, in (0, 1), with a row per successful replication and a column per quantity.
    failures : pandas.DataFrame
        The `replication`, `stage` and `error` of each replication that raised an exception.
    z_dispersion, p_dispersion : float
        The test of spread, pooled over the quantities. Positive z means too narrow.
    level, threshold : float
        The overall significance level, and that of each of a quantity's two tests.
    replications, random_seed : int
        The arguments that reproduce the result.
    seconds : float
        The total CPU time, excluding compilation.
    """

    def __init__(
        self, sampler: str, names: list[str], records: list[Record], level: float, seed: int
    ) -> None:
        self.title = f"Calibration of {sampler}"
        self.level = level
        self.random_seed = seed
        self.replications = len(records)
        self.seconds = sum(record.get("seconds", 0.0) for record in records)
        successes = {
            index: record for index, record in enumerate(records) if "failure" not in record
        }
        self.ranks = pd.DataFrame(
            [x["ranks"] for x in successes.values()], list(successes), names, float
        )
        self.ranks.index.name = "replication"
        counts = pd.DataFrame(
            [x["draws"] for x in successes.values()], list(successes), names, float
        )
        failures = [
            (index, record.get("stage", "fit"), record["failure"])
            for index, record in enumerate(records)
            if "failure" in record
        ]
        self.failures = pd.DataFrame(failures, columns=["replication", "stage", "error"])

        # Runs saved by gpppl 0.1 have no dispersion rank.
        dispersion_ranks = [
            x["dispersion_rank"] for x in successes.values() if "dispersion_rank" in x
        ]
        self.z_dispersion, self.p_dispersion = (
            compute_dispersion_test(np.array(dispersion_ranks)) if dispersion_ranks else (0.0, 1.0)
        )
        marginal_fraction = (1 - _DISPERSION_FRACTION * bool(dispersion_ranks)) / (2 * len(names))
        self.threshold = level * marginal_fraction
        self.table = compute_uniformity_tests(self.ranks).assign(draws=counts.median())
        min_p_values = self.table[["p_uniform", "p_spread"]].min(axis=1)
        adjusted_p_values = (
            min_p_values.min() / marginal_fraction,
            self.p_dispersion / _DISPERSION_FRACTION,
        )
        self.p_value = float(min(*adjusted_p_values, 1.0))
        is_coarse = ~(self.table["draws"] >= MIN_DRAWS) | (len(successes) < MIN_REPLICATIONS)
        self.table["status"] = np.select(
            [min_p_values < self.threshold, is_coarse], ["fail", "inconclusive"], "pass"
        )
        self.status, self.reason = self._compute_status()

    def _describe_failures(self, stage: str) -> str:
        """Return the count and the most common error of `stage`, or "" if it never failed."""
        errors = Counter(self.failures.loc[self.failures["stage"] == stage, "error"])
        if not errors:
            return ""
        error, _ = errors.most_common(1)[0]
        return f"{errors.total()} of {self.replications} {stage}s failed ({error})"

    def _describe_rejection(self) -> str:
        """Return the test that rejected uniformity, or "" if none did."""
        if names := ", ".join(self.table.index[self.table["status"] == "fail"]):
            return f"the ranks of {names} are not uniform (p = {self.p_value:.1g})"
        if self.p_dispersion < self.level * _DISPERSION_FRACTION:
            direction = "narrow" if self.z_dispersion > 0 else "wide"
            return f"the draws are too {direction} over all quantities (p = {self.p_value:.1g})"
        return ""

    def _compute_status(self) -> tuple[str, str]:
        count = self.replications
        rejection = self._describe_rejection()
        fit_failures = self._describe_failures("fit")
        simulation_failures = self._describe_failures("simulation")
        if rejection or fit_failures:
            return "fail", "; ".join(filter(None, [rejection, fit_failures, simulation_failures]))
        if simulation_failures:
            return "inconclusive", f"{simulation_failures}. Use narrower priors"
        if count < MIN_REPLICATIONS:
            return "inconclusive", f"the tests need {MIN_REPLICATIONS} replications, not {count}"
        if names := ", ".join(self.table.index[self.table["status"] == "inconclusive"]):
            return "inconclusive", f"{names} had under {MIN_DRAWS} independent draws. Take more"
        return "pass", f"the ranks of {count:,} replications are uniform (p = {self.p_value:.2g})"

    def summary(self) -> pd.DataFrame:
        """Tabulate the tests.

        Returns
        -------
        pandas.DataFrame
            `table`, with a last row for the overall status.
        """
        verdict = pd.DataFrame({"status": f"{self.status}: {self.reason}"}, index=["all"])
        return pd.concat([self.table, verdict]).rename_axis("quantity").reset_index()

    def plot(self) -> Figure:
        """Plot each quantity's rank ECDF minus the uniform CDF.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with a panel per quantity.
        """
        from gpppl.studies.plots import plot_ranks

        if self.ranks.empty:
            raise ValueError(f"There are no ranks to plot: {self.reason}.")
        pooled_test = f"p of the spread over all quantities: {self.p_dispersion:.1g}"
        title = f"{self.title}: {self.status}\n{pooled_test}"
        return plot_ranks(self.ranks, self.table, self.threshold, title)

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.3g}".format)
        return f"{self.title}: {self.status}, as {self.reason}.\n{table}"
