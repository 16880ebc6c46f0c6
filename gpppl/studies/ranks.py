"""Rank a true value among a sampler's draws, and test many such ranks for uniformity."""

import numpy as np
import pandas as pd
from scipy.special import chdtr, chdtrc, ndtr, ndtri
from scipy.stats import rankdata

from gpppl.samplers.diagnostics import compute_ess
from gpppl.studies.run_store import Record
from gpppl.utils.types import Array, IntArray, Rng


def compute_thinning_steps(draws: Array) -> IntArray:
    """Return the lag at which each quantity's `draws` (chain, draw, quantity) are decorrelated."""
    chains, length, _ = draws.shape
    autocorrelation_times = chains * length / np.nan_to_num(compute_ess(draws), nan=1.0)
    # Thinning by the autocorrelation time τ would leave a correlation of e⁻².
    return np.clip(np.round(2 * autocorrelation_times - 1), 1, length).astype(int)


def _compute_fractional_rank(truth: float, draws: Array, rng: Rng) -> float:
    """The jitter makes the rank exactly uniform, for any number of draws and with ties."""
    below = np.sum(draws < truth)
    ties = np.sum(draws == truth)
    return float((below + rng.random() * (ties + 1)) / (draws.size + 1))


def compute_ranks(
    truth: Array, draws: Array, rng: Rng, steps: IntArray | None = None
) -> tuple[Array, Array]:
    """Return each quantity's rank in (0, 1), and the number of draws that it was ranked among.

    Correlated draws would put too many ranks at the ends, so they are thinned by `steps`, which
    defaults to `compute_thinning_steps(draws)`.
    """
    ranks, counts = np.empty((2, len(truth)))
    for i, step in enumerate(compute_thinning_steps(draws) if steps is None else steps):
        thinned = draws[:, ::-step, i]
        ranks[i] = _compute_fractional_rank(truth[i], thinned, rng)
        counts[i] = thinned.size
    return ranks, counts


def compute_dispersion_rank(truth: Array, draws: Array, rng: Rng, steps: IntArray) -> float:
    """Rank the truth among the draws by a weighted sum of its squared normal scores.

    The truth and a correct sampler's thinned draws are exchangeable, and the scores treat them
    alike. The rank is therefore uniform whatever the dependence between the quantities. It tends
    to 1 if the draws are too narrow, and to 0 if they are too wide.
    """
    step = steps[np.any(draws != draws[0, 0], axis=(0, 1))].max(initial=1)
    points = np.vstack([truth, draws[:, ::-step].reshape(-1, len(truth))])
    varying = points[:, np.any(points != points[0], axis=0)]
    scores = ndtri((rankdata(varying, axis=0) - 0.5) / len(points))
    # Correlated quantities, such as f at nearby inputs, share one quantity's weight.
    unit_scores = scores / np.linalg.norm(scores, axis=0)
    weights = 1 / ((unit_scores.T @ unit_scores) ** 2).sum(axis=1)
    # Rounding keeps exact ties from being ordered by the order of summation.
    distances = (scores**2 @ weights).round(9)
    return _compute_fractional_rank(distances[0], distances[1:], rng)


def compute_dispersion_test(dispersion_ranks: Array) -> tuple[float, float]:
    """Return the z-score and two-sided p-value of the ranks. Positive z means too narrow."""
    z_score = float(ndtri(dispersion_ranks).sum() / np.sqrt(len(dispersion_ranks)))
    return z_score, float(2 * ndtr(-abs(z_score)))


def rank_replication(truth: Array, draws: Array, rng: Rng, steps: IntArray | None = None) -> Record:
    """Return the ranks of one replication, under the keys with which they are saved."""
    steps = compute_thinning_steps(draws) if steps is None else steps
    ranks, counts = compute_ranks(truth, draws, rng, steps)
    dispersion_rank = compute_dispersion_rank(truth, draws, rng, steps)
    return {"ranks": ranks.tolist(), "draws": counts.tolist(), "dispersion_rank": dispersion_rank}


def compute_uniformity_tests(ranks: pd.DataFrame) -> pd.DataFrame:
    """Return a row per column of `ranks`, whose normal scores should have mean 0 and sd 1."""
    from arviz_stats.base import array_stats

    values = ranks.to_numpy().T if len(ranks) else np.full((ranks.shape[1], 1), np.nan)
    count = values.shape[1]
    scores = ndtri(values)
    squares = (scores**2).sum(axis=1)
    p_uniform = (
        array_stats.uniformity_test(values, method="pot_c")[0] if len(ranks) else values[:, 0]
    )
    columns = {
        "shift": -scores.mean(axis=1),
        "width": np.sqrt(count / squares),
        "p_uniform": p_uniform,
        "p_spread": 2 * np.minimum(chdtr(count, squares), chdtrc(count, squares)),
    }
    return pd.DataFrame(columns, index=pd.Index(ranks.columns, name="quantity"))
