"""`gpppl.study`: compare samplers on several models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from gpppl.studies.execution import ExecutorLike, execute_runs, read_executor
from gpppl.studies.quantities import Quantities
from gpppl.studies.run_store import Key, Record, RunStore
from gpppl.studies.runs import StudyJob
from gpppl.studies.samplers import RunLength, Sampler, SamplerLike, read_sampler
from gpppl.utils.validation import read_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Samplers = SamplerLike | Iterable[SamplerLike] | Mapping[str, SamplerLike]

TIMINGS = ["seconds", "setup_seconds", "ess_per_second"]
_KEY_COLUMNS = ["model", "sampler", "seed"]
_MEASURES = [*TIMINGS, "ess", "r_hat", "divergences", "mean_error", "sd_error"]
_AGGREGATIONS = {
    "ess_per_second": "median",
    "ess": "median",
    "r_hat": "max",
    "divergences": "sum",
    "mean_error": "median",
    "sd_error": "median",
}
_VERDICTS_BY_SEVERITY = ("error", "fail", "inconclusive", "pass")


def study(
    models: pm.Model | Mapping[str, pm.Model] | None = None,
    samplers: Samplers = ("gpppl", "nutpie"),
    *,
    seeds: int | Iterable[int] = 3,
    draws: int = 1000,
    chains: int = 4,
    tune: int | None = None,
    reference: SamplerLike = "gpppl",
    reference_draws: int = 20_000,
    keep_draws: bool = False,
    workers: int | None = None,
    executor: ExecutorLike | None = None,
    folder: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
) -> Study:
    """Run each sampler on each model with each seed, and tabulate its speed and accuracy.

    Errors are measured against the exact posterior if the noise is Gaussian, the hyperparameters
    are fixed and no value is missing. Otherwise they are measured against a run of `reference`.

    Parameters
    ----------
    models
        A model, or a dict of models by name. The default is the model of the enclosing `with`
        block.
    samplers
        A list, or a dict by label, of samplers' names and of functions `(model, random_seed)`.
    seeds
        The number of seeds, or a list of them.
    draws
        The number of draws in each chain, at least 10.
    chains
        The number of chains in each run.
    tune
        The number of warm-up steps. The default is each sampler's own.
    reference
        The sampler of the reference posterior.
    reference_draws
        The total number of draws of `reference`, at least 400.
    keep_draws
        Whether to keep each run's draws, for `Study.draws`.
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
    Study
        A `table` with a row per run, `errors` as the draws accumulate, `references`,
        `summary()`, `plot()` and `draws()`.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     f = gpppl.GP("f", [0, 1, 2], gpppl.ExpQuad(ls=1))
    ...     y = pm.Normal("y", f, 0.3, observed=[0.1, 0.9, 0.4])
    >>> result = gpppl.study(model, ["gpppl"], seeds=1, draws=200, workers=1, progressbar=False)
    >>> result.table["verdict"].tolist(), result.references["source"].tolist()
    (['pass'], ['exact'])
    """
    named_models = _read_models(models)
    named_samplers = _read_samplers(samplers)
    seeds = _read_seeds(seeds)
    length = RunLength(draws, chains, tune)
    backend = read_executor(executor, workers)
    reference_draws = read_count(reference_draws, "reference_draws", 400)
    store = None if folder is None else RunStore(folder)
    if store:
        named_models = {
            name: store.restore_model(f"the model {name!r}", x) for name, x in named_models.items()
        }
    job = StudyJob(
        named_models,
        named_samplers,
        length,
        read_sampler(reference),
        reference_draws,
        bool(keep_draws),
    )
    if store:
        store.record_settings(
            {"kind": "study", **asdict(length), "keep_draws": job.keep_draws}
            | {"reference": job.reference.method, "reference_draws": reference_draws}
            | {f"the model {name!r}": model for name, model in named_models.items()}
            | {f"the sampler {name!r}": sampler.method for name, sampler in named_samplers.items()}
        )
    keys: list[Key] = [*product(named_models), *product(named_models, named_samplers, seeds)]
    return Study(
        execute_runs(job, keys, backend, store, progressbar), named_samplers, store, job.keep_draws
    )


def _read_models(models: pm.Model | Mapping[str, pm.Model] | None) -> dict[str, pm.Model]:
    if models is None or isinstance(models, pm.Model):
        model = pm.modelcontext(models)
        models = {model.name or "model": model}
    if not isinstance(models, Mapping) or not models:
        raise TypeError("models must be a pm.Model, or a dict of them by name.")
    for name, model in models.items():
        if not isinstance(name, str) or not isinstance(model, pm.Model):
            raise TypeError(f"models must map names to pm.Models, but has {name!r}: {model!r}.")
        # This raises now for a model with nothing to sample.
        Quantities(model, 1, log_likelihood=False)
    return dict(models)


def _read_samplers(samplers: Samplers) -> dict[str, Sampler]:
    if isinstance(samplers, Mapping):
        parsed = [read_sampler(method, str(name)) for name, method in samplers.items()]
    elif isinstance(samplers, str) or not isinstance(samplers, Iterable):
        parsed = [read_sampler(samplers)]
    else:
        parsed = [read_sampler(method) for method in samplers]
    if not parsed:
        raise ValueError("samplers is empty.")
    if len(by_name := {sampler.name: sampler for sampler in parsed}) < len(parsed):
        names = [sampler.name for sampler in parsed]
        raise ValueError(
            f"The samplers' names repeat: {names}. Give a dict, with a label for each."
        )
    return by_name


def _read_seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(read_count(seeds, "seeds")))
    seed_list = [read_count(seed, "Each seed", 0) for seed in seeds]
    if not seed_list or len(set(seed_list)) < len(seed_list):
        raise ValueError(f"seeds must be a count, or a list without repeats; got {seed_list}.")
    return seed_list


class Study:
    """The result of `study`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row per run. A run that raised has the verdict "error", and its message as the note.
    errors : pandas.DataFrame
        Each run's errors as its draws accumulate, in posterior standard deviations.
    references : pandas.DataFrame
        The `source` of each model's reference posterior, and its own Monte Carlo `error`.
    labels : dict
        Each sampler's label in the summary and the plot, by its name.
    """

    title = "Comparison of samplers"

    def __init__(
        self,
        records: dict[Key, Record],
        samplers: Mapping[str, Sampler],
        store: RunStore | None,
        has_draws: bool,
    ) -> None:
        self._store = store
        self._has_draws = has_draws
        self._completed_runs = {key: x for key, x in records.items() if "counts" in x}
        self.labels = {name: sampler.label for name, sampler in samplers.items()}
        references = {key[0]: record for key, record in records.items() if len(key) == 1}
        self.references = pd.DataFrame(
            [
                (name, x.get("source") or f"failed: {x['failure']}", x.get("error", np.nan))
                for name, x in references.items()
            ],
            columns=["model", "source", "error"],
        )
        rows = []
        curves = []
        for key, record in records.items():
            if len(key) > 1:
                names: dict[str, object] = dict(zip(_KEY_COLUMNS, key, strict=True))
                curve = _compute_error_curve(record, references[key[0]])
                curves += [{**names, **point} for point in curve]
                row = {**names, **record, **(curve[-1] if curve else {})}
                if "failure" in record:
                    row |= {"verdict": "error", "note": record["failure"]}
                rows.append(row | {"approximate": samplers[str(key[1])].is_approximate})
        table = pd.DataFrame(
            rows, columns=[*_KEY_COLUMNS, "approximate", *_MEASURES, "verdict", "note"]
        )
        table = table.astype(dict.fromkeys(_MEASURES, float) | {"divergences": "Int64"})
        self.table = table.assign(ess_per_second=table["ess"] / table["seconds"])
        self.errors = pd.DataFrame(
            curves, columns=[*_KEY_COLUMNS, "draws", "mean_error", "sd_error"]
        )

    def summary(self) -> pd.DataFrame:
        """Aggregate the runs over their seeds.

        Returns
        -------
        pandas.DataFrame
            A row per model and sampler: the median speed, ESS and errors, the largest R-hat, the
            total of divergences, and the count of each verdict.
        """
        table = self.table.assign(sampler=self.table["sampler"].map(self.labels))
        groups = table.groupby(["model", "sampler"], sort=False)
        return groups.agg({**_AGGREGATIONS, "verdict": _count_verdicts}).reset_index()

    def plot(self) -> Figure:
        """Plot each model's ESS per second, and its errors against the number of draws.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with two panels per model.
        """
        from gpppl.studies.plots import plot_study

        return plot_study(self.table, self.errors, self.references, self.labels)

    def draws(self, model: str, sampler: str, seed: int) -> xr.DataTree:
        """Return one run's draws, if the study was run with `keep_draws=True`.

        Parameters
        ----------
        model, sampler, seed
            The run, as in the first three columns of `table`.

        Returns
        -------
        xarray.DataTree
            The sampler's result.
        """
        if not self._has_draws:
            raise ValueError("The draws were not kept. Run the study with keep_draws=True.")
        if (key := (model, sampler, int(seed))) not in self._completed_runs:
            raise KeyError(f"This study has no finished run {key}.")
        return self._store.load_draws(key) if self._store else self._completed_runs[key]["idata"]

    def __repr__(self) -> str:
        lines = [self.summary().to_string(index=False, float_format="{:.4g}".format)]
        lines += [f"Reference for {x.model}: {x.source}" for x in self.references.itertuples()]
        failed = self.table[self.table["verdict"] == "error"].drop_duplicates(
            [*_KEY_COLUMNS[:2], "note"]
        )
        return "\n".join(
            lines + [f"{x.sampler} on {x.model}: {x.note}" for x in failed.itertuples()]
        )


def _compute_error_curve(record: Record, reference: Record) -> list[dict[str, float]]:
    """Return the RMS errors over the quantities, in posterior sds, at each number of draws."""
    if "failure" in record or "failure" in reference:
        return []
    mean = np.array(reference["mean"])
    sd = np.array(reference["sd"])
    differences = np.array([record["means"] - mean, record["sds"] - sd])[..., sd > 0] / sd[sd > 0]
    mean_errors, sd_errors = np.sqrt(np.mean(differences**2, axis=-1))
    return [
        {"draws": count, "mean_error": mean_error, "sd_error": sd_error}
        for count, mean_error, sd_error in zip(
            record["counts"], mean_errors, sd_errors, strict=True
        )
    ]


def _count_verdicts(verdicts: pd.Series) -> str:
    counts = verdicts.value_counts()
    return ", ".join(f"{counts[name]} {name}" for name in _VERDICTS_BY_SEVERITY if name in counts)
