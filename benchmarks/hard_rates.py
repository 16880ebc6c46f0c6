"""How often `sample` is right on the hard problems, and how often `verify` says so truly."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
from hard_problems import HardProblem, make_problem
from quadrature import Reference

import gpppl

LEVELS = np.array([0.01, 0.025, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.975, 0.99])
"""The outer levels detect a missing mode with 1% of the mass."""
MAX_STANDARD_ERRORS = 4.5
MIN_ESS = 400
"""A lower ESS does not widen the tolerance."""
MIN_MODE_MASS = 0.1


def compute_largest_error(problem: HardProblem, columns: np.ndarray) -> float:
    """The largest error of a marginal CDF, at the reference's quantiles, in standard errors."""
    reference = problem.reference
    errors = []
    for index in range(columns.shape[-1]):
        quantiles = reference.compute_quantiles(index, LEVELS)
        reference_ess = reference.compute_cdf_sizes(index, quantiles)
        is_below = columns[..., index, None] <= quantiles
        ess = az.ess(is_below.astype(float), chain_axis=0, draw_axis=1, method="mean")
        ess = np.clip(np.nan_to_num(ess, nan=np.inf), MIN_ESS, is_below[..., 0].size)
        # On the arcsine scale a proportion is nearly normal, even in the tails.
        differences = np.arcsin(np.sqrt(is_below.mean(axis=(0, 1)))) - np.arcsin(np.sqrt(LEVELS))
        errors.append(2 * np.abs(differences) / np.sqrt(1 / ess + 1 / reference_ess))
    return float(np.max(errors))


def find_minor_mode(reference: Reference) -> np.ndarray | None:
    """The points on the lighter side of a deep valley in one marginal, if they have 10%."""
    levels = np.linspace(0.02, 0.98, 49)
    for index in range(len(reference.names)):
        quantiles = reference.compute_quantiles(index, levels)
        gaps = np.diff(quantiles)
        for valley in np.argsort(-gaps)[:3]:
            mass = levels[valley] + 0.01
            if not MIN_MODE_MASS <= mass <= 1 - MIN_MODE_MASS:
                continue
            if gaps[valley] > 6 * max(gaps[:valley].min(), gaps[valley + 1 :].min()):
                is_below = reference.points[:, index] < quantiles[valley : valley + 2].mean()
                is_minor = is_below if mass < 0.5 else ~is_below
                if reference.weights[is_minor].sum() >= MIN_MODE_MASS:
                    return is_minor
    return None


def verify_without_mode(problem: HardProblem, seed: int) -> str | None:
    """The verdict on exact draws from all but one mode. None if there is no second mode."""
    if (is_minor := find_minor_mode(problem.reference)) is None:
        return None
    weights = problem.reference.weights * ~is_minor
    points = np.random.default_rng(seed).choice(
        problem.reference.points, 1000, p=weights / weights.sum()
    )
    return gpppl.verify(problem.build_result(points), model=problem.model).status


def run_problem(seed: int) -> dict[str, Any]:
    family, problem = make_problem(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gpppl.ConvergenceWarning)
        result = gpppl.sample(model=problem.model, random_seed=seed, progressbar=False, cores=1)
    error = compute_largest_error(problem, problem.read_columns(result.posterior.dataset))
    verdict = gpppl.verify(result, model=problem.model, random_seed=seed + 1)
    return {
        "seed": seed,
        "family": family,
        "style": problem.style,
        "error": error,
        "is_right": error < MAX_STANDARD_ERRORS,
        "has_warning": any(x.category is gpppl.ConvergenceWarning for x in caught),
        "verdict": verdict.status,
        "problems": verdict.problems,
        "verdict_without_mode": verify_without_mode(problem, seed),
        "seconds": result.posterior.attrs["sampling_time"],
        "steps_per_draw": result.posterior.attrs.get("steps_per_draw"),
        "reference_ess": problem.reference.effective_size,
    }


def summarize_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(records)
    counts = pd.DataFrame(
        {
            "Runs": 1,
            "Right": table["is_right"],
            "Wrong and passed": ~table["is_right"] & (table["verdict"] == "pass"),
            "Right and failed": table["is_right"] & (table["verdict"] == "fail"),
            "Inconclusive": table["verdict"] == "inconclusive",
            "Mode removed": table["verdict_without_mode"].notna(),
            "Mode removed and passed": table["verdict_without_mode"] == "pass",
        }
    )
    summary = counts.groupby(table["family"], sort=False).sum()
    summary.loc["all"] = summary.sum()
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=30_000, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("benchmark-results-hard.jsonl"))
    options = parser.parse_args()
    lines = options.out.read_text().splitlines() if options.out.exists() else []
    records = {record["seed"]: record for record in map(json.loads, lines)}
    seeds = range(options.first, options.first + options.count)
    for seed in seeds:
        if seed not in records:
            records[seed] = run_problem(seed)
            with options.out.open("a") as file:
                print(json.dumps(records[seed]), file=file)
    print(summarize_records([records[seed] for seed in seeds]).to_string())
