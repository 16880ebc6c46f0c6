"""The tests that apply to one fit's residuals, with p-values that share one significance level."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from gpppl.checks import residual_tests as tests
from gpppl.checks.residual_tests import Outcome, Series
from gpppl.checks.residuals import create_rng
from gpppl.posterior.covariates import Covariate
from gpppl.posterior.residuals import Residuals
from gpppl.utils.types import Array, IntArray

type Kind = Literal[
    "structure",
    "period",
    "neighbors",
    "calibration",
    "zeros",
    "spread",
    "dispersion",
    "tails",
    "skewness",
]

MIN_EFFECTS: dict[Kind, float] = {
    "structure": 0.12,
    "period": 0.12,
    "neighbors": 0.05,
    "calibration": 0.12,
    "zeros": 0.01,
    "spread": 1.5,
    "dispersion": 1.15,
    "tails": 1.0,
    "skewness": 0.4,
}
"""The smallest effect that fails, so that a large table does not fail on an invisible misfit.

The keys are in the order in which misfits should be fixed: an earlier one can cause a later one.
"""
_MEAN_BIN_COUNTS = (3, 9, 27)
_SPREAD_BIN_COUNTS = (3, 9)
_MIN_ROWS = 10


@dataclass(frozen=True)
class ResidualTest:
    """One test. Without a `covariate`, a test of structure or spread is against fitted values."""

    kind: Kind
    outcome: Outcome
    covariate: Covariate | None = None

    def is_failed(self, level: float) -> bool:
        """Return whether the misfit is both significant at `level` and large enough to matter."""
        effect = self.outcome.effect
        if self.kind == "dispersion":
            effect = max(effect, 1 / max(effect, 1e-300))
        return bool(self.outcome.p_value < level and abs(effect) >= MIN_EFFECTS[self.kind])


def run_residual_tests(residuals: Residuals, covariates: list[Covariate]) -> list[ResidualTest]:
    """Return every test that applies, with its p-value adjusted for all the others.

    Each kind of test has an equal share of the level, which it divides among the covariates.
    """
    results = list(_ResidualTester(residuals, covariates).iterate_tests())
    counts = Counter(result.kind for result in results)
    adjusted = []
    for result in results:
        p_value = min(result.outcome.p_value * len(counts) * counts[result.kind], 1.0)
        adjusted.append(replace(result, outcome=result.outcome._replace(p_value=p_value)))
    return sorted(adjusted, key=lambda result: list(MIN_EFFECTS).index(result.kind))


class _ResidualTester:
    def __init__(self, residuals: Residuals, covariates: list[Covariate]) -> None:
        self.residuals = residuals
        self.covariates = covariates
        self.scores = residuals.scores
        self.rng = create_rng(1)
        self.series: list[Series] = []
        self.fitted: list[Array] = []
        """The fitted values that belong to each of `series`."""
        if residuals.class_probabilities is None:
            variances = np.full(len(self.scores), max(self.scores.var(), 1e-300))
            self.series.append(Series(self.scores - self.scores.mean(), variances))
            self.fitted.append(self._perturb_fitted(residuals.mean, residuals.sd))
        else:
            self._add_classes(residuals.class_probabilities)
        self.has_patterns = len(self.scores) >= _MIN_ROWS and np.ptp(self.scores) > 1e-9
        self.neighbors: IntArray | None = None
        correlations = np.zeros(1)
        if covariates and self.has_patterns:
            coordinates = np.column_stack([covariate.values for covariate in covariates])
            is_categorical = [covariate.is_categorical for covariate in covariates]
            self.neighbors = tests.find_neighbors(coordinates, is_categorical, self.rng)
            correlations = tests.measure_neighbor_correlations(self.series[0], self.neighbors)
        self.square_inflation = 1 + float(correlations @ correlations)
        self.spectrum_inflation = 1 + float(np.abs(correlations).sum())

    def _add_classes(self, probabilities: Array) -> None:
        """Add each class's indicator less its probability, in units of the indicator's sd."""
        class_count = probabilities.shape[1]
        for index in range(class_count == 2, class_count):
            is_member = self.residuals.y == index
            scale = max(is_member.var(), 1 / len(is_member))
            probability = probabilities[:, index]
            variances = probability * (1 - probability)
            errors = (is_member - probability) / np.sqrt(scale)
            self.series.append(Series(errors, variances / scale, 1 / scale))
            self.fitted.append(self._perturb_fitted(probability, np.sqrt(variances)))

    def _perturb_fitted(self, mean: Array, sd: Array) -> Array:
        """Add noise that hides how leaving a row out moves its prediction away from it.

        Without any signal, the predictions would be the residuals in reverse order.
        """
        scale = 1.5 * np.sqrt(max(self.residuals.mean_influence, 1 / len(mean)))
        return mean + scale * sd * self.rng.standard_normal(len(mean))

    def iterate_tests(self) -> Iterator[ResidualTest]:
        """Yield the tests with their unadjusted p-values."""
        if self.has_patterns:
            yield from self._test_means()
            yield from self._test_correlations()
        if self.residuals.class_probabilities is not None:
            return
        inflation = self.square_inflation
        yield ResidualTest("dispersion", tests.compare_dispersion(self.scores, inflation))
        if (zero_probabilities := self.residuals.zero_probabilities) is not None:
            outcome = tests.compare_zero_count(self.residuals.y, zero_probabilities)
            yield ResidualTest("zeros", outcome)
        if self.has_patterns:
            yield from self._test_spreads()
        if self.has_patterns and len(self.scores) >= tests.MIN_SHAPE_ROWS:
            yield ResidualTest("tails", tests.compare_kurtosis(self.scores, inflation))
            yield ResidualTest("skewness", tests.compare_skewness(self.scores, inflation))

    def _test_means(self) -> Iterator[ResidualTest]:
        for covariate in self.covariates:
            partitions = _partition_covariate(covariate, _MEAN_BIN_COUNTS)
            outcomes = [tests.compare_bin_means(x, b) for x in self.series for b in partitions]
            if outcomes:
                yield ResidualTest("structure", tests.select_smallest(outcomes), covariate)
        has_classes = self.residuals.class_probabilities is not None
        outcomes = [
            tests.compare_bin_means(series, bins)
            for series, fitted in zip(self.series, self.fitted, strict=True)
            for bins in tests.list_partitions(fitted, _SPREAD_BIN_COUNTS)
        ]
        if outcomes:
            kind: Kind = "calibration" if has_classes else "structure"
            yield ResidualTest(kind, tests.select_smallest(outcomes))

    def _test_correlations(self) -> Iterator[ResidualTest]:
        if self.neighbors is None:
            return
        numeric = [covariate for covariate in self.covariates if not covariate.is_categorical]
        # On one input, the two nearest rows are the previous and the next.
        neighbors = self.neighbors[:, : 2 if len(numeric) == 1 else None]
        outcomes = [tests.correlate_neighbors(series, neighbors) for series in self.series]
        yield ResidualTest("neighbors", tests.select_smallest(outcomes))
        for covariate in numeric:
            if covariate.is_date or len(numeric) == 1:
                outcomes = [
                    tests.find_period(
                        series, covariate.values, self.spectrum_inflation, covariate.is_date
                    )
                    for series in self.series
                ]
                yield ResidualTest("period", tests.select_smallest(outcomes), covariate)

    def _test_spreads(self) -> Iterator[ResidualTest]:
        for covariate in [*self.covariates, None]:
            partitions = (
                tests.list_partitions(self.fitted[0], _SPREAD_BIN_COUNTS)
                if covariate is None
                else _partition_covariate(covariate, _SPREAD_BIN_COUNTS)
            )
            compare = partial(
                tests.compare_bin_spreads, self.scores, inflation=self.square_inflation
            )
            outcomes = list(map(compare, partitions))
            if partitions and not (covariate and covariate.is_categorical):
                outcomes.append(compare(partitions[-1], is_trend=True))
            if outcomes:
                yield ResidualTest("spread", tests.select_smallest(outcomes), covariate)


def _partition_covariate(covariate: Covariate, bin_counts: tuple[int, ...]) -> list[IntArray]:
    if covariate.is_categorical:
        return [np.unique(covariate.values, return_inverse=True)[1]]
    return tests.list_partitions(covariate.values, bin_counts)
