"""Reference posteriors of small GP models by quadrature, in plain NumPy and without gpppl.

The shape parameters (lengthscales, and a frequency) lie on an adaptively refined grid. In each
cell one eigendecomposition gives the density on a grid of amplitudes and noises. Random points in
the cells are then weighted by the exact density, which removes the grid's bias.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.signal import argrelmax
from scipy.special import logsumexp, softmax
from scipy.stats import t as student_t

BATCH_SIZE = 256
POINT_COUNT = 24_000
MIN_EFFECTIVE_SIZE = 3000
MAX_REFINED_CELLS = 750
PEAKS_PER_TEMPLATE = 20


@dataclass(frozen=True)
class Reference:
    """Weighted points, with a column for each name."""

    names: list[str]
    points: np.ndarray
    weights: np.ndarray

    @property
    def effective_size(self) -> float:
        return float(1 / np.sum(self.weights**2))

    def compute_cdf_sizes(self, column: int, values: np.ndarray) -> np.ndarray:
        """The number of independent draws that would give the CDF as precisely, at each value."""
        is_below = self.points[:, column] <= values[:, None]
        cdf = is_below @ self.weights
        return cdf * (1 - cdf) / ((is_below - cdf[:, None]) ** 2 @ self.weights**2)

    def compute_quantiles(self, column: int, levels: np.ndarray) -> np.ndarray:
        return np.quantile(
            self.points[:, column], levels, weights=self.weights, method="inverted_cdf"
        )


@dataclass(frozen=True)
class GaussianProblem:
    """y = intercept + f + noise. `priors` has the mean and sd of each parameter's logarithm."""

    X: np.ndarray
    y: np.ndarray
    kernel: str
    """ "ExpQuad", "Matern52" or "Periodic"."""
    priors: dict[str, tuple[float, float]]
    """In the order: the period if any, the lengthscales, eta, sigma."""
    intercept: tuple[float, float] = (0.0, 0.0)
    max_cycles: float = 1500.0

    def compute_correlations(self, shapes: np.ndarray) -> np.ndarray:
        gaps = self.X[:, None] - self.X
        if self.kernel == "Periodic":
            periods, lengthscales = np.exp(shapes.T)[..., None, None]
            return np.exp(-0.5 * (np.sin(np.pi * gaps[..., 0] / periods) / lengthscales) ** 2)
        squares = np.moveaxis(gaps**2 @ np.exp(-2 * shapes.T), -1, 0)
        if self.kernel == "ExpQuad":
            return np.exp(-0.5 * squares)
        distances = np.sqrt(5 * squares)
        return (1 + distances + distances**2 / 3) * np.exp(-distances)

    def compute_log_prior(self, logs: np.ndarray, start: int = 0) -> np.ndarray:
        """Of the parameters from position `start`, up to a constant."""
        means, sds = np.array(list(self.priors.values()))[start : start + logs.shape[-1]].T
        return -0.5 * (((logs - means) / sds) ** 2).sum(axis=-1)

    def compute_log_density(self, logs: np.ndarray) -> np.ndarray:
        """The exact log posterior, by a Cholesky factor bordered with y."""
        count = len(self.y)
        values = []
        for part in split_batches(logs):
            eta, sigma = np.exp(part[:, -2:].T)[..., None, None]
            matrix = np.full((len(part), count + 1, count + 1), 1e30)
            matrix[:, :-1, :-1] = eta**2 * self.compute_correlations(part[:, :-2])
            matrix[:, :-1, :-1] += (sigma**2 + 1e-10 * eta**2) * np.eye(count)
            matrix[:, :-1, :-1] += self.intercept[1] ** 2
            matrix[:, -1, :-1] = matrix[:, :-1, -1] = self.y - self.intercept[0]
            lower = np.linalg.cholesky(matrix)
            log_det = np.log(np.einsum("bii->bi", lower)[:, :-1]).sum(axis=1)
            values.append(-0.5 * (lower[:, -1, :-1] ** 2).sum(axis=1) - log_det)
        return np.concatenate(values) + self.compute_log_prior(logs)

    def build_scale_grid(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of log(eta / sigma), and of log sigma."""
        return np.arange(-5, 9.1, 0.5), np.log(self.y.std()) + np.arange(-8, 1, 0.2)

    def compute_scale_densities(self, shapes: np.ndarray) -> np.ndarray:
        """The log posterior for each shape, on the scale grid: (shape, ratio, sigma)."""
        log_ratios, log_sigmas = self.build_scale_grid()
        eigenvalues, vectors = np.linalg.eigh(self.compute_correlations(shapes))
        residuals = (self.y - self.intercept[0]) @ vectors
        ones = vectors.sum(axis=1)
        inverse = 1 / (np.exp(2 * log_ratios)[:, None] * np.abs(eigenvalues[:, None]) + 1)
        products = np.stack([residuals**2, residuals * ones, ones**2], axis=-1)
        yy, y1, oo = np.moveaxis(inverse @ products, -1, 0)[..., None] * np.exp(-2 * log_sigmas)
        capacitance = 1 + self.intercept[1] ** 2 * oo
        values = -0.5 * (yy - self.intercept[1] ** 2 * y1**2 / capacitance + np.log(capacitance))
        values += 0.5 * np.log(inverse).sum(axis=-1)[..., None] - len(self.y) * log_sigmas
        scales = np.stack(np.broadcast_arrays(log_ratios[:, None] + log_sigmas, log_sigmas), -1)
        values += self.compute_log_prior(scales, shapes.shape[1])
        return values + self.compute_log_prior(shapes)[:, None, None]


def split_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // BATCH_SIZE))


def integrate_gaussian(problem: GaussianProblem, rng: np.random.Generator) -> Reference:
    def convert_cells(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log shape parameters and the log Jacobian. A period's cells are even in frequency."""
        if problem.kernel != "Periodic":
            return cells, np.zeros(len(cells))
        log_cycles = np.log(cells[:, 0])
        return np.column_stack([np.log(np.ptp(problem.X)) - log_cycles, cells[:, 1]]), -log_cycles

    def compute_log_masses(cells: np.ndarray) -> np.ndarray:
        shapes, log_jacobian = convert_cells(cells)
        parts = (problem.compute_scale_densities(part) for part in split_batches(shapes))
        return np.concatenate([logsumexp(part, axis=(1, 2)) for part in parts]) + log_jacobian

    if problem.kernel == "Periodic":
        cells, widths = build_frequency_cells(problem)
    else:
        cells, widths = build_lengthscale_cells(problem)
        log_masses = compute_log_masses(cells)
        kept = np.argsort(-log_masses)[:MAX_REFINED_CELLS]
        kept = kept[log_masses[kept] > log_masses.max() - 13]
        offsets = np.array(list(product((-0.25, 0.25), repeat=len(widths)))) * widths
        cells = (cells[kept, None] + offsets).reshape(-1, len(widths))
        widths = widths / 2

    def draw_points(probabilities: np.ndarray, count: int) -> tuple[Reference, np.ndarray]:
        counts = rng.multinomial(count, probabilities)
        log_ratios, log_sigmas = problem.build_scale_grid()
        selected = []
        for batch in split_batches(np.flatnonzero(counts)):
            densities = problem.compute_scale_densities(convert_cells(cells[batch])[0])
            for cell, density in zip(batch, densities, strict=True):
                conditional = softmax(0.6 * density.ravel())
                indices = rng.choice(len(conditional), counts[cell], p=conditional)
                log_proposal = np.log(conditional[indices] * probabilities[cell])
                selected.append(
                    np.column_stack([np.full(len(indices), cell), indices, log_proposal])
                )
        cell_indices, scale_indices, log_proposal = np.vstack(selected).T
        ratio_indices, sigma_indices = np.divmod(scale_indices.astype(int), len(log_sigmas))
        jitter = rng.uniform(-0.5, 0.5, (count, len(widths) + 2))
        shapes, log_jacobian = convert_cells(
            cells[cell_indices.astype(int)] + jitter[:, 2:] * widths
        )
        log_sigma = log_sigmas[sigma_indices] + jitter[:, 0] * (log_sigmas[1] - log_sigmas[0])
        log_ratio = log_ratios[ratio_indices] + jitter[:, 1] * (log_ratios[1] - log_ratios[0])
        logs = np.column_stack([shapes, log_ratio + log_sigma, log_sigma])
        weights = softmax(problem.compute_log_density(logs) + log_jacobian - log_proposal)
        return Reference(list(problem.priors), logs, weights), cell_indices.astype(int)

    # Flattened probabilities keep the weights bounded where the density is steep within a cell.
    probabilities = softmax(0.5 * compute_log_masses(cells))
    for count in POINT_COUNT * np.array([1, 2, 4]):
        reference, indices = draw_points(probabilities, count)
        if reference.effective_size > MIN_EFFECTIVE_SIZE:
            break
        # Neyman allocation: more points go to the cells whose weights vary most.
        spreads = np.sqrt(np.bincount(indices, reference.weights**2, len(cells)) * probabilities)
        probabilities = 0.3 * probabilities + 0.7 * spreads / spreads.sum()
    return reference


def build_lengthscale_cells(problem: GaussianProblem) -> tuple[np.ndarray, np.ndarray]:
    """From well below the smallest gap to well above the extent, and all of the prior's bulk."""
    width = (0.4, 0.7, 1.1)[problem.X.shape[1] - 1]
    axes = []
    for column, (mean, sd) in zip(problem.X.T, problem.priors.values(), strict=False):
        low = min(np.log(np.quantile(np.diff(np.unique(column)), 0.1)) - 1, mean - 4 * sd)
        axes.append(np.arange(low, max(np.log(np.ptp(column)) + 2, mean + 4.5 * sd), width))
    return np.array(list(product(*axes))), np.full(len(axes), width)


def build_frequency_cells(problem: GaussianProblem) -> tuple[np.ndarray, np.ndarray]:
    """Every frequency is screened by the exact density, and the peaks get a grid of their own."""
    step = 1 / 6
    cycles = np.arange(step / 2, problem.max_cycles, step)
    log_periods = np.log(np.ptp(problem.X) / cycles)
    peaks = []
    for lengthscale, noise in ((0.9, 0.4), (0.4, 0.3), (0.3, 0.15), (0.15, 0.2)):
        others = np.log([lengthscale, problem.y.std(), noise * problem.y.std()])
        logs = np.column_stack([log_periods, np.tile(others, (len(cycles), 1))])
        scores = problem.compute_log_density(logs) - np.log(cycles)
        (indices,) = argrelmax(scores)
        indices = indices[np.argsort(-scores[indices])[:PEAKS_PER_TEMPLATE]]
        peaks += list(indices[scores[indices] > scores.max() - 30])
    best = np.unique(np.clip(np.add.outer(peaks, [-1, 0, 1]), 0, len(cycles) - 1))
    fine = (cycles[best, None] + step * np.array([-1, 0, 1]) / 3).ravel()
    mean, sd = problem.priors["ls"]
    return np.array(list(product(fine, mean + sd * np.arange(-4.0, 4.5)))), np.array([step / 3, sd])


@dataclass(frozen=True)
class StudentProblem:
    """Replicates at two inputs under Student-t noise. The priors are of log eta and log sigma."""

    groups: tuple[np.ndarray, np.ndarray]
    correlation: float
    nu: float
    priors: dict[str, tuple[float, float]]


def integrate_student(problem: StudentProblem, rng: np.random.Generator) -> Reference:
    """A product grid over both values of f, the amplitude and the noise."""
    grid = np.arange(-6, 6, 0.015)
    standard = np.arange(-4.8, 9, 0.2)
    log_etas, log_sigmas = (mean + sd * standard for mean, sd in problem.priors.values())
    sigmas = np.exp(log_sigmas)[:, None, None]
    first, second = (
        np.exp(student_t.logpdf(group, problem.nu, grid[:, None], sigmas).sum(axis=-1))
        for group in problem.groups
    )
    rho = problem.correlation
    squares = (grid[:, None] ** 2 - 2 * rho * np.outer(grid, grid) + grid**2) / (1 - rho**2)

    def compute_prior(log_eta: float) -> np.ndarray:
        return np.exp(-0.5 * squares * np.exp(-2 * log_eta) - 2 * log_eta)

    masses = np.array([((first @ compute_prior(x)) * second).sum(axis=1) for x in log_etas])
    masses *= np.exp(-0.5 * (standard[:, None] ** 2 + standard**2))
    counts = rng.multinomial(POINT_COUNT, masses.ravel() / masses.sum()).reshape(masses.shape)
    points = []
    for log_eta, row in zip(log_etas, counts, strict=True):
        prior = compute_prior(log_eta) if row.any() else squares
        for index in np.flatnonzero(row):
            marginal = first[index] * (prior @ second[index])
            left = rng.choice(len(grid), row[index], p=marginal / marginal.sum())
            cumulative = np.cumsum(prior[left] * second[index], axis=1)
            right = (cumulative < rng.random((len(left), 1)) * cumulative[:, -1:]).sum(axis=1)
            scales = np.tile([log_eta, log_sigmas[index]], (len(left), 1))
            points.append(np.column_stack([scales, grid[left], grid[right]]))
    widths = [log_etas[1] - log_etas[0], log_sigmas[1] - log_sigmas[0], 0.015, 0.015]
    jittered = np.vstack(points) + rng.uniform(-0.5, 0.5, (POINT_COUNT, 4)) * widths
    weights = np.full(POINT_COUNT, 1 / POINT_COUNT)
    return Reference([*problem.priors, "f[0]", "f[1]"], jittered, weights)
