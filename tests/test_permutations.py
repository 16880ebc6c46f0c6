"""Permuting the rows or columns of pandas arguments changes no answer, or raises an error."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from conftest import sample_model
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib import pyplot as plt

import gpppl as gp

ROW_COUNT = 8
ROWS = tuple(range(ROW_COUNT))
COLUMNS = (0, 1, 2)
_rng = np.random.default_rng(0)
# The integer labels differ from the positions, so that confusing them changes the answer.
INDEX = pd.Index(_rng.permutation(ROW_COUNT))
VALUES = _rng.normal(size=(ROW_COUNT, 3)) * [1, 2, 3]
Y = pd.Series(np.sin(VALUES[:, 0]) + VALUES[:, 1] / 4 + _rng.normal(0, 0.1, ROW_COUNT), INDEX)
COVARIATE = pd.Series(_rng.uniform(0.1, 0.5, ROW_COUNT), INDEX)
LABELS = {"text": ("a", "b", "c"), "default": None, "integer": (2, 0, 1)}
ISOTROPIC = gp.ExpQuad(ls=2)
ANISOTROPIC = gp.ExpQuad(ls=[1, 3, 9])


@dataclass(frozen=True)
class Arguments:
    """One data set, with a row order for each argument and a column order for X."""

    labels: str = "text"
    columns: tuple[int, ...] = COLUMNS
    x_rows: tuple[int, ...] = ROWS
    y_rows: tuple[int, ...] = ROWS
    covariate_rows: tuple[int, ...] = ROWS

    @property
    def original_table(self):
        return pd.DataFrame(VALUES, INDEX, LABELS[self.labels])

    @property
    def table(self):
        return self.original_table.iloc[list(self.x_rows), list(self.columns)]

    @property
    def y(self):
        return Y.iloc[list(self.y_rows)]

    @property
    def covariate(self):
        return COVARIATE.iloc[list(self.covariate_rows)]

    def restore_order(self, values, axes=(0,)):
        """Undo the permutation of X's rows along `axes` of `values`."""
        for axis in axes:
            values = np.take(np.asarray(values), np.argsort(self.x_rows), axis)
        return values


@st.composite
def generate_arguments(draw):
    permutations = st.permutations(ROWS).map(tuple)
    x_rows = draw(permutations)
    paired_rows = st.just(x_rows) | permutations
    labels = draw(st.sampled_from(list(LABELS)))
    columns = tuple(draw(st.permutations(COLUMNS)))
    return Arguments(labels, columns, x_rows, draw(paired_rows), draw(paired_rows))


def parametrize_permutations(max_examples):
    """Add generated permutations, and examples that permute all arguments or a single one."""
    rows = (*ROWS[1:], 0)

    def decorate_test(test):
        for arguments in [
            Arguments("text", (1, 2, 0), rows, rows, rows),
            Arguments("default", (2, 1, 0), rows, rows, rows),
            Arguments(y_rows=rows),
            Arguments(covariate_rows=rows),
        ]:
            test = example(arguments=arguments)(test)
        test = given(arguments=generate_arguments())(test)
        return settings(derandomize=True, deadline=None, max_examples=max_examples)(test)

    return decorate_test


@cache
def compute_reference(compute, labels):
    return compute(Arguments(labels))


def assert_invariant(compute, arguments):
    """Assert an unchanged result. An error is allowed only if the row orders differ."""
    expected = compute_reference(compute, arguments.labels)
    try:
        actual = compute(arguments)
    except ValueError as error:
        is_aligned = arguments.x_rows == arguments.y_rows == arguments.covariate_rows
        if is_aligned or "different orders" not in str(error):
            raise
        return
    for actual_part, expected_part in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, rtol=1e-6, atol=1e-7)


@cache
def create_bases(labels):
    table = Arguments(labels).original_table
    return [
        gp.Bumps(table[:4], [1, 3, 9]),
        gp.Hilbert(ANISOTROPIC, table, [4, 3, 2]),
        gp.Hilbert(gp.Matern32(ls=[1, 5], active_dims=[2, 0]), table, [4, 3]),
        gp.RandomFourier(ANISOTROPIC, table, 10),
        gp.Inducing(ISOTROPIC, table[:5]),
        gp.approximate(ANISOTROPIC, table, 0.1, method="inducing"),
        gp.approximate(2 * ANISOTROPIC + 1, table, 0.1, method="hilbert"),
    ]


def evaluate_kernels(arguments):
    table = arguments.table
    original = arguments.original_table
    results = [arguments.restore_order(ANISOTROPIC(original, table), axes=(1,))]
    for basis in create_bases(arguments.labels):
        features = arguments.restore_order(basis.features(table))
        results += [
            features @ features.T,
            arguments.restore_order(basis(table), axes=(0, 1)),
            arguments.restore_order(basis.diag(table)),
        ]
    return results


def evaluate_constructors(arguments):
    table = arguments.table
    original = arguments.original_table
    domain = original.min() - 1, original.max() + 1
    bases = [
        gp.Bumps(table, 2),
        gp.Inducing(ANISOTROPIC, table),
        gp.Hilbert(ISOTROPIC, table, 3, c=4, domain=domain),
        gp.approximate(gp.ExpQuad(ls=9), table, 0.1, domain=domain, method="hilbert"),
    ]
    return [basis(original) for basis in bases]


def evaluate_condition(arguments):
    results = []
    for kernel in ISOTROPIC, *create_bases(arguments.labels)[:2]:
        posterior = gp.condition(kernel, arguments.table, arguments.y, sigma=arguments.covariate)
        results += [posterior.log_evidence, posterior.mean(arguments.original_table + 0.1)]
        results += map(arguments.restore_order, (posterior.alpha, posterior.loo()))
    return results


def evaluate_posterior_methods(arguments):
    posterior = gp.condition(ANISOTROPIC, arguments.original_table, Y, sigma=0.1)
    new_inputs = arguments.table + 0.1
    return [
        arguments.restore_order(posterior.mean(new_inputs)),
        arguments.restore_order(posterior.var(new_inputs)),
        arguments.restore_order(posterior.cov(new_inputs), axes=(0, 1)),
        arguments.restore_order(posterior.draw(new_inputs, 2, random_seed=0), axes=(1,)),
    ]


@pytest.mark.parametrize(
    "compute",
    [evaluate_kernels, evaluate_constructors, evaluate_condition, evaluate_posterior_methods],
)
@parametrize_permutations(max_examples=20)
def test_kernels_and_exact_posteriors_are_permutation_invariant(compute, arguments):
    assert_invariant(compute, arguments)


def evaluate_model_moments(model, arguments):
    """Return f's prior mean, the row log likelihoods and f's covariance at the initial point."""
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        point = model.initial_point(random_seed=0)
        outputs = model.replace_rvs_by_values([model["f"]]) + model.logp(model["y"], sum=False)
        evaluate = model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")
    mean, log_likelihood = evaluate(point)
    unit_weights = np.eye(len(point["f_weights"]))
    root = np.array([evaluate(point | {"f_weights": unit})[0] - mean for unit in unit_weights])
    covariance = arguments.restore_order(root.T @ root, axes=(0, 1))
    return [arguments.restore_order(mean), arguments.restore_order(log_likelihood), covariance]


def evaluate_gp(arguments):
    with pm.Model() as model:
        kernel = create_bases(arguments.labels)[0] + ISOTROPIC
        f = gp.GP("f", arguments.table, kernel, mean=arguments.covariate)
        pm.Normal("y", f, 1, observed=Y.loc[arguments.table.index])
    return evaluate_model_moments(model, arguments)


def evaluate_noise_free_gp(arguments):
    with pm.Model() as model:
        gp.GP("f", arguments.table, ISOTROPIC, mean=arguments.covariate, observed=arguments.y)
    return [model.logp().eval(mode="FAST_COMPILE")]


def evaluate_regression(arguments):
    kernel = gp.Matern52() + gp.Inducing(gp.ExpQuad(), arguments.original_table[:4])
    model = gp.regression(arguments.table, arguments.y, kernel, sigma=arguments.covariate)
    return evaluate_model_moments(model, arguments)


def evaluate_classification(arguments):
    return evaluate_model_moments(gp.classification(arguments.table, arguments.y > 0), arguments)


@pytest.mark.parametrize(
    "compute", [evaluate_gp, evaluate_noise_free_gp, evaluate_regression, evaluate_classification]
)
@parametrize_permutations(max_examples=4)
def test_models_are_permutation_invariant(compute, arguments):
    assert_invariant(compute, arguments)


@cache
def fit_model(labels):
    with pm.Model() as model:
        f = gp.GP("f", Arguments(labels).table, pm.LogNormal("variance") * ANISOTROPIC)
        pm.Normal("y", f, pm.Data("noise", COVARIATE.to_numpy()), observed=Y)
    return sample_model(model, draws=30, chains=1), model


@cache
def fit_preset_model(labels):
    return sample_model(gp.regression(Arguments(labels).table, Y, ANISOTROPIC), draws=30, chains=1)


def evaluate_predict(arguments):
    (idata, model) = fit_model(arguments.labels)
    new_inputs = arguments.table + 0.1
    tables = [
        gp.predict(idata, new_inputs, data={"noise": arguments.covariate}, model=model),
        gp.predict(fit_preset_model(arguments.labels), new_inputs),
    ]
    return [table.loc[INDEX].to_numpy() for table in tables]


def evaluate_draw(arguments):
    idata, model = fit_model(arguments.labels)
    new_inputs = arguments.table + 0.1
    data = {"noise": arguments.covariate}
    predictions = gp.draw(idata, new_inputs, draws=3, data=data, random_seed=0, model=model)[
        "predictions"
    ]
    functions = gp.draw_functions(idata, 3, random_seed=0, model=model)
    return [
        arguments.restore_order(predictions["f"], axes=(2,)),
        arguments.restore_order(functions(new_inputs, data=data), axes=(1,)),
    ]


def evaluate_leave_future_out(arguments):
    idata, model = fit_model(arguments.labels)
    return [gp.leave_future_out(idata, ROW_COUNT - 2, time=arguments.covariate, model=model).elpd]


def evaluate_kfold(arguments):
    idata, model = fit_model(arguments.labels)
    return [gp.kfold(idata, folds=1 + (arguments.y > Y.median()), model=model).elpd]


def evaluate_basis_plot(arguments):
    X = arguments.table[arguments.original_table.columns[0]]
    basis = gp.Bumps([-1, 1], 1)
    figure = gp.plot_bases(basis, ISOTROPIC, X, arguments.y, sigma=arguments.covariate)
    plt.close(figure)
    return [line.get_ydata() for axes in figure.axes for line in axes.lines]


@pytest.mark.parametrize("compute", [evaluate_predict, evaluate_draw, evaluate_basis_plot])
@parametrize_permutations(max_examples=6)
def test_predictions_are_permutation_invariant(compute, arguments):
    assert_invariant(compute, arguments)


@pytest.mark.parametrize("compute", [evaluate_leave_future_out, evaluate_kfold])
@given(rows=st.permutations(ROWS).map(tuple))
@settings(derandomize=True, deadline=None, max_examples=4)
def test_cross_validation_is_permutation_invariant(compute, rows):
    assert_invariant(compute, Arguments(y_rows=rows, covariate_rows=rows))
