"""Kernels on categorical columns, against one-hot encodings and closed forms."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpppl as gp
from gpppl.inputs.frames import read_inputs
from gpppl.kernels.pairs import Grid, Triangle
from gpppl.kernels.parameters import differentiate_numerically
from gpppl.kernels.random_functions import draw_prior_function
from gpppl.kernels.saved_form import decode_kernel, encode_kernel

W = np.array([[1.0], [-0.5], [0.8], [0.2]])
KERNELS = {
    "matern": gp.Matern52(ls=[1.3, 0.7]),
    "shared lengthscale": gp.ExpQuad(ls=0.9),
    "rational quadratic": gp.RatQuad(ls=[1.3, 0.7], alpha=1.5),
    "linear": gp.Linear(c=0.5, ls=[2.0, 0.7]),
    "curves": gp.Indicator(active_dims="group") * gp.Matern32(ls=1, active_dims="x"),
    "coregion": gp.Coregion(W=W, kappa=[0.1, 0.2, 0.3, 0.4], active_dims="group") + 0.5,
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def make_table(row_count=12):
    x = np.random.default_rng(0).uniform(0, 3, row_count)
    return pd.DataFrame({"x": x, "group": np.resize(list("cadb"), row_count)})


TABLE = make_table()
NEW = pd.DataFrame({"x": [1.0, 1.0, 1.0, 2.0, 1.0], "group": ["a", "y", "z", "y", "d"]})


@pytest.mark.parametrize("row_count", [12, 200], ids=["numpy", "compiled"])
@pytest.mark.parametrize("kernel_class", [gp.ExpQuad, gp.Matern12, gp.Matern52])
def test_stationary_kernel_matches_one_hot_encoding(kernel_class, row_count):
    table = make_table(row_count)
    one_hot = np.column_stack([table.x, pd.get_dummies(table.group) / np.sqrt(2)])
    expected = kernel_class(ls=[1.3, *[0.7] * 4])(one_hot)
    assert_allclose(kernel_class(ls=[1.3, 0.7])(table), expected, atol=1e-12)


def test_indicator_compares_all_its_columns():
    points = np.array([[308, 1], [308, 2], [309, 1], [308, 1]])
    assert_array_equal(gp.Indicator()(points)[0], [1, 0, 0, 1])
    assert_array_equal(gp.Indicator(active_dims=0)(points)[0], [1, 1, 0, 1])


def test_coregion_matches_pymc():
    codes = np.array([[2], [0], [3], [2]])
    expected = pm.gp.cov.Coregion(1, W=W, kappa=np.full(4, 0.3))(codes).eval(mode="FAST_COMPILE")
    assert_allclose(gp.Coregion(W=W, kappa=0.3)(codes), expected)
    assert_allclose(gp.Coregion(B=W @ W.T + 0.3 * np.eye(4))(codes), expected)


def test_linear_on_two_levels_matches_centered_dummy():
    expected = gp.Linear(c=0.5, ls=2)([True, False, True])
    assert_allclose(gp.Linear(c=7, ls=2)(["u", "v", "u"]), expected)


@each_kernel
def test_symbolic_graph_and_saved_form_match_numpy(kernel):
    aligned = kernel.align_to(read_inputs(TABLE))
    symbolic = aligned.bind_parameters(pt.as_tensor(x) for x in aligned.get_parameters())
    expected = kernel(TABLE, NEW)
    assert_allclose(symbolic(TABLE, NEW).eval(mode="FAST_COMPILE"), expected, atol=1e-12)
    restored = decode_kernel(json.loads(json.dumps(encode_kernel(aligned))))
    assert_array_equal(restored(TABLE, NEW), expected)
    assert_allclose(kernel.diag(TABLE), kernel(TABLE).diagonal())


@each_kernel
def test_gradient_matches_finite_differences(kernel):
    inputs = read_inputs(TABLE)
    kernel = kernel.align_to(inputs)
    pairs = Triangle(inputs.values)
    cotangents = np.random.default_rng(0).normal(size=pairs.shape)
    values = kernel.get_parameters()
    gradients = kernel.differentiate_pairs(pairs, cotangents, iter([True] * len(values)))
    for index, gradient in enumerate(gradients):

        def compute_product(value, index=index):
            changed = kernel.bind_parameters(iter([*values[:index], value, *values[index + 1 :]]))
            return np.sum(cotangents * changed.evaluate_pairs(pairs))

        expected = differentiate_numerically(compute_product, values[index])
        assert_allclose(gradient, expected, rtol=1e-5, atol=1e-7)


@each_kernel
def test_sample_paths_have_kernel_covariance_at_unseen_levels(kernel):
    inputs = read_inputs(TABLE)
    kernel = kernel.align_to(inputs)
    points = read_inputs(NEW, like=inputs).values
    rng = np.random.default_rng(0)
    paths = [draw_prior_function(kernel, inputs.values[0], rng) for _ in range(600)]
    values = np.array([path(points) for path in paths])
    expected = kernel.evaluate_pairs(Grid(points, points))
    errors = np.sqrt((np.outer(*[expected.diagonal()] * 2) + expected**2) / len(paths))
    assert np.all(np.abs(values.T @ values / len(paths) - expected) < 4.5 * errors)
    assert_allclose(paths[0](points[2:3]), values[0, 2:3])


@each_kernel
def test_condition_matches_dense_formula_at_unseen_levels(kernel, caplog):
    y = np.sin(np.arange(len(TABLE)))
    inputs = read_inputs(TABLE)
    points = read_inputs(NEW, like=inputs).values
    cross = kernel(TABLE, NEW)
    solved = np.linalg.solve(kernel(TABLE) + 0.09 * np.eye(len(y)), cross)
    covariance = kernel.align_to(inputs).evaluate_pairs(Grid(points, points)) - cross.T @ solved
    posterior = gp.condition(kernel, TABLE, y, sigma=0.3)
    assert_allclose(posterior.mean(NEW), y @ solved, atol=1e-9)
    assert "'group' has unseen levels: 'y', 'z'" in caplog.text
    assert_allclose(posterior.cov(NEW), covariance, atol=1e-9)
    assert_allclose(posterior.kernel(NEW), covariance, atol=1e-9)
    assert covariance[1, 2] < covariance[1, 1] - 0.1


def test_sequential_conditioning_matches_levels_by_label():
    kernel = KERNELS["matern"]
    y = np.sin(np.arange(len(TABLE)))
    is_early = TABLE.group.isin(["c", "d"]).to_numpy() & (np.arange(len(y)) < 8)
    early = gp.condition(kernel, TABLE[is_early], y[is_early], sigma=0.3)
    late = gp.condition(early.kernel, TABLE[~is_early], y[~is_early], sigma=0.3, mean=early.mean)
    expected = gp.condition(kernel, TABLE, y, sigma=0.3)
    assert_allclose(late.mean(NEW), expected.mean(NEW))
    assert_allclose(late.var(NEW), expected.var(NEW))


@settings(max_examples=15, deadline=None)
@given(st.lists(st.text("abcXYZ ", min_size=1), min_size=4, max_size=4, unique=True))
def test_relabeling_and_reordering_change_no_covariance(labels):
    relabeled = TABLE.assign(group=TABLE.group.map(dict(zip("abcd", labels, strict=True))))
    reordered = relabeled.astype({"group": pd.CategoricalDtype([*labels[::-1], "unused"])})
    for name in ("matern", "linear", "curves"):
        assert_allclose(KERNELS[name](relabeled), KERNELS[name](TABLE))
        assert_allclose(KERNELS[name](reordered), KERNELS[name](TABLE))


def test_column_names_follow_reordered_columns():
    kernel = gp.Matern32(ls=[0.7, 1.3], active_dims=["group", "x"])
    expected = gp.Matern32(ls=[1.3, 0.7])(TABLE)
    assert_allclose(kernel(TABLE), expected)
    assert_allclose(kernel.align_to(read_inputs(TABLE))(TABLE[["group", "x"]]), expected)
    assert "active_dims=['group', 'x']" in repr(kernel)


def test_inducing_points_match_levels_by_label():
    kernel = KERNELS["matern"]
    points = TABLE[TABLE.group != "a"]
    expected = kernel(TABLE, points) @ np.linalg.solve(kernel(points), kernel(points, TABLE))
    assert_allclose(gp.Inducing(kernel, points[["group", "x"]])(TABLE), expected, atol=1e-6)


@each_kernel
def test_approximate_meets_tolerance(kernel):
    basis = gp.approximate(kernel, TABLE, tol=0.01)
    features = basis.features(TABLE)
    assert_allclose(features @ features.T, kernel(TABLE), atol=0.02)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda: gp.Polynomials(2, c=0, ls=1)(TABLE), "'group' is categorical"),
        (lambda: gp.Hilbert(gp.ExpQuad(ls=1), TABLE, 5), "use Inducing"),
        (lambda: gp.RandomFourier(gp.ExpQuad(ls=1), TABLE, 6), "'group' is categorical"),
        (lambda: gp.Custom(lambda a, b: a @ b.T)(TABLE), "active_dims="),
        (lambda: gp.Bumps(["a", "b"], 1), "is categorical"),
        (lambda: gp.Inducing(gp.ExpQuad(ls=1), [[0, 1]])(TABLE), "numeric in the inducing"),
        (lambda: gp.Indicator(active_dims="grp")(TABLE), r"'grp'.*\['x', 'group'\]"),
        (lambda: gp.Indicator(active_dims="x")([1.0]), "no names"),
        (lambda: gp.Indicator(active_dims=["x", 0])(TABLE), "twice"),
        (lambda: gp.Coregion(W=W, kappa=1)(TABLE), "one column"),
        (lambda: gp.Coregion(W=W, kappa=1)(["a", "b"]), "each of its 2 levels"),
        (lambda: gp.Coregion()(["a", "b"]), "needs W="),
        (lambda: gp.Coregion(B=[[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: gp.Indicator()(["a", None]), "missing"),
        (lambda: gp.Indicator()(["a", "b"], [0, 1]), "must hold labels"),
        (lambda: gp.Indicator()(["1.5", "2.5", "n/a"]), "'n/a'"),
        (lambda: gp.Indicator()(["2024-01-01", "2024-01-02"]), "dates as text"),
    ],
)
def test_invalid_use_raises(compute, message):
    with pytest.raises(ValueError, match=message):
        compute()


def test_unseen_label_warning_suggests_similar_level(caplog):
    gp.condition(gp.Indicator(), ["Oak", "Elm"], [1, 2], sigma=1).mean(["oak "])
    assert "Did you mean 'Oak'?" in caplog.text


def test_product_of_bases_has_symbolic_graph():
    curve = gp.Hilbert(gp.ExpQuad(ls=1, active_dims="x"), TABLE, 4)
    kernel = curve * gp.Linear(c=0, active_dims="group")
    with pm.Model() as model:
        f = gp.GP("f", TABLE, kernel)
    weights = np.linspace(-1, 1, 16)
    values = f.eval({model["f_weights"]: weights}, mode="FAST_COMPILE")
    assert_allclose(values, kernel.features(TABLE) @ weights)
