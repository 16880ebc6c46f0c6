"""Rows, columns, categories, time zones and large integers are read by label, or refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpppl as gp
from gpppl.inputs.columns import normalize_utc_offsets
from gpppl.inputs.frames import read_inputs, require_aligned_rows

KERNEL = gp.ExpQuad(ls=1)
ANISOTROPIC = gp.ExpQuad(ls=[0.5, 3])
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 2)) * [1, 3], columns=["a", "b"])
SWAPPED = TABLE[["b", "a"]]
TARGET = np.sin(TABLE.a) + TABLE.b / 5
NEW_YORK = pd.date_range("2024-03-01", periods=12, freq="h", tz="America/New_York")
HOURLY = gp.Matern32(ls=pd.Timedelta(hours=2))
OFFSETS = 10 * np.arange(30)
ORIGIN = 1_700_000_000_000_000_003


@pytest.mark.parametrize("columns", [pd.RangeIndex(2), pd.Index([0, 1]), pd.Index([1, 0])])
def test_posterior_matches_integer_column_names(columns):
    table = TABLE.set_axis(columns, axis=1)
    posterior = gp.condition(ANISOTROPIC, table, TARGET, sigma=0.1)
    expected = posterior.mean(table.to_numpy())
    for reordered in table[[1, 0]], table[[0, 1]], table.iloc[:, ::-1]:
        assert_allclose(posterior.mean(reordered), expected)


def test_unlabeled_posterior_rejects_reordered_integer_columns():
    posterior = gp.condition(ANISOTROPIC, TABLE.to_numpy(), TARGET, sigma=0.1)
    with pytest.raises(ValueError, match=r"reordered columns \[1, 0\]"):
        posterior.mean(pd.DataFrame(TABLE.to_numpy())[[1, 0]])


@pytest.mark.parametrize(
    "basis",
    [
        gp.Bumps(TABLE[:4], [1, 2]),
        gp.Hilbert(ANISOTROPIC, TABLE, [8, 4]),
        gp.RandomFourier(ANISOTROPIC, TABLE, 10),
        gp.Inducing(KERNEL, TABLE[:5]),
    ],
    ids=lambda basis: type(basis).__name__,
)
def test_basis_matches_columns_by_name(basis):
    expected = basis(TABLE.to_numpy())
    assert_allclose(basis(SWAPPED), expected, atol=1e-12)
    assert_allclose((2 * basis + 1).diag(SWAPPED), 2 * expected.diagonal() + 1)
    inputs = read_inputs(SWAPPED)
    aligned_twice = basis.align_to(inputs).align_to(inputs)
    assert_allclose(aligned_twice(SWAPPED.to_numpy()), expected, atol=1e-12)
    with pytest.raises(ValueError, match=r"lacks the input columns \['b'\]"):
        basis(TABLE.rename(columns={"b": "c"}))


def test_inducing_kernel_uses_column_order_of_x():
    basis = gp.Inducing(ANISOTROPIC, SWAPPED)
    assert_allclose(basis(TABLE), ANISOTROPIC(TABLE), atol=1e-8)


def test_hilbert_matches_domain_columns_by_name():
    domain = pd.DataFrame({"b": [-9.0, 9.0], "a": [-3.0, 3.0]})
    for corners in domain, (domain.min(), domain.max()):
        basis = gp.Hilbert(KERNEL, TABLE, 4, c=4, domain=corners)
        assert_allclose([basis.low, basis.high], [[-3, -9], [3, 9]])


def test_posterior_rejects_batch_with_reordered_columns():
    first = gp.condition(ANISOTROPIC, TABLE, TARGET, sigma=0.1)
    for kernel, mean in (first.kernel, 0.0), (KERNEL, first.mean):
        with pytest.raises(ValueError, match=r"in the order \['a', 'b'\]"):
            gp.condition(kernel, SWAPPED, TARGET, sigma=0.1, mean=mean)


@pytest.mark.parametrize("basis_type", [gp.Hilbert, gp.RandomFourier])
def test_one_input_basis_rejects_two_columns(basis_type):
    basis = basis_type(KERNEL, TABLE.a.to_numpy(), 6)
    with pytest.raises(ValueError, match=r"built for 1 input.* 2 column"):
        gp.condition(basis, TABLE.to_numpy(), TARGET, sigma=0.1)


@pytest.mark.parametrize("column", [0, 1])
def test_custom_accepts_active_dims(column):
    kernel = gp.Custom(lambda a, b: np.exp(-np.abs(a - b.T)), active_dims=[column])
    assert_allclose(kernel(TABLE), gp.Matern12(ls=1)(TABLE.iloc[:, column]))
    with pytest.raises(ValueError, match=r"active_dims=\[2\] but X has 2"):
        gp.Custom(kernel.fn, active_dims=2)(TABLE)


def test_condition_reports_mismatched_row_labels():
    with pytest.raises(ValueError, match="only X has row 7; only y has row 3"):
        gp.condition(KERNEL, TABLE.drop(3), TARGET.drop(7), sigma=0.1)


def test_condition_rejects_reordered_rows():
    sigma = 0.1 + TARGET.abs()
    for X, y, noise, names in [
        (TABLE, TARGET[::-1], 0.1, "X and y"),
        (TABLE, TARGET, sigma[::-1], "X and sigma"),
        (TABLE.to_numpy(), TARGET, sigma[::-1], "y and sigma"),
        (dict(TABLE), TARGET[::-1], 0.1, "X and y"),
    ]:
        with pytest.raises(ValueError, match=f"{names} have their rows in different orders"):
            gp.condition(KERNEL, X, y, sigma=noise)


def test_row_alignment_compares_multi_index_labels():
    series = pd.Series(range(4), pd.MultiIndex.from_product([["u", "v"], [1, 2]]))
    with pytest.raises(ValueError, match=r"only X has row \('v', 2\)"):
        require_aligned_rows(read_inputs(series), series[:3], "y")


def test_unlabeled_rows_pair_by_position():
    expected = gp.condition(KERNEL, TABLE, TARGET, sigma=0.1).log_evidence
    actual = gp.condition(KERNEL, TABLE[::-1], TARGET.to_numpy()[::-1], sigma=0.1).log_evidence
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical(["001", "002", "003"]),
        pd.Series([1, 2, 3], dtype="category"),
        pd.CategoricalIndex(["001", "002", "003"], ordered=True),
        pd.DataFrame({"x": [0.0, 1, 2], "site": pd.Categorical([7, 8, 9])}),
    ],
)
def test_periodic_kernel_rejects_categorical_inputs(values):
    with pytest.raises(ValueError, match="is categorical"):
        gp.condition(gp.Periodic(period=2, ls=1), values, [1, 2, 3], sigma=0.1)


def test_kernel_accepts_ordered_numeric_categories():
    assert_allclose(KERNEL(pd.Categorical([1, 2, 4], ordered=True)), KERNEL([1, 2, 4]))


@pytest.mark.parametrize(
    "new_times",
    [
        pd.to_datetime(["2024-03-01 06:00"]),
        ["2024-03-01 06:00"],
        NEW_YORK[6:7].tz_convert("Asia/Tokyo"),
        ["2024-03-01 13:00 GMT+2"],
        ["2024-03-01 13:00 UTC+02:00"],
        ["2024-03-01T11:00 UTC"],
    ],
)
def test_posterior_localizes_new_times_to_fitted_zone(new_times):
    posterior = gp.condition(HOURLY, NEW_YORK, np.arange(12), sigma=0)
    assert posterior.mean(new_times) == pytest.approx(6)


def test_posterior_rejects_ambiguous_time_zones():
    naive_times = NEW_YORK.tz_localize(None)
    aware, naive = (
        gp.condition(HOURLY, X, np.arange(12), sigma=1) for X in (NEW_YORK, naive_times)
    )
    with pytest.raises(ValueError, match="fitted dates have none"):
        naive.mean(NEW_YORK)
    with pytest.raises(ValueError, match="can't be localized"):
        aware.mean(["2024-11-03 01:30"])  # Daylight saving time ends, so this time occurs twice.
    with pytest.raises(ValueError, match="mixes dates"):
        aware.mean(["2024-03-01 06:00", "2024-03-01 06:00+02:00"])
    with pytest.raises(ValueError, match="time zone of Bumps' centers is naive"):
        gp.Bumps(naive_times, 1)(NEW_YORK)


def test_posterior_does_not_treat_dateutil_zone_as_utc():
    times = NEW_YORK.tz_convert("dateutil/America/New_York")
    posterior = gp.condition(HOURLY, times, np.arange(12), sigma=0)
    assert posterior.mean(times[6:7]) == pytest.approx(6)
    with pytest.raises(ValueError, match="can't be localized"):
        posterior.mean(["2024-03-01 06:00"])


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("GMT+2", "10:00"),
        ("UTC+02:00", "10:00"),
        ("utc-5", "17:00"),
        ("GMT+0530 (India Standard Time)", "06:30"),
        ("GMT", "12:00"),
        ("+01:00", "11:00"),
    ],
)
def test_utc_offsets_have_the_iso_sign(suffix, expected):
    text = normalize_utc_offsets(pd.Series([f"1 March 2024 12:00 {suffix}"]))
    assert pd.to_datetime(text, format="mixed", utc=True)[0].strftime("%H:%M") == expected


@pytest.mark.parametrize(
    "create_kernel",
    [
        lambda X: gp.Matern32(ls=40),
        lambda X: gp.Periodic(period=70, ls=1),
        lambda X: gp.Bumps(X[:9:2], 40),
        lambda X: gp.Inducing(gp.ExpQuad(ls=40), X[1::4]),
        lambda X: gp.Hilbert(gp.ExpQuad(ls=40), X, 20, domain=(X[0] - 20, X[-1] + 20)),
        # The float nearest to ORIGIN is 3 below it.
        lambda X: gp.Linear(c=X[0] - 3, ls=100) + gp.Polynomials(2, c=X[0] - 3, ls=100),
    ],
)
def test_posterior_is_invariant_to_large_integer_origin(create_kernel):
    y = np.sin(OFFSETS / 40)
    large, small = (
        gp.condition(create_kernel(X), X, y, sigma=0.1) for X in (ORIGIN + OFFSETS, OFFSETS)
    )
    new = np.array([5, 123, 301])
    assert large.log_evidence == pytest.approx(small.log_evidence)
    assert_allclose(large.mean(ORIGIN + new), small.mean(new), atol=1e-9)
    assert_allclose(large.cov(ORIGIN + new), small.cov(new), atol=1e-9)
    assert_allclose(large.kernel(ORIGIN + new), small.kernel(new), atol=1e-9)
    assert_allclose(large.mean([float(ORIGIN + 253)]), small.mean([253]), atol=1e-9)


@pytest.mark.parametrize(
    "values",
    [
        ORIGIN + OFFSETS,
        -ORIGIN + OFFSETS,
        np.uint64(2**64 - 300) + OFFSETS.astype("uint64"),
        pd.array(ORIGIN + OFFSETS, dtype="Int64"),
        pd.to_datetime(ORIGIN + OFFSETS, unit="ns"),
    ],
)
def test_read_inputs_preserves_large_integer_gaps(values):
    gaps = np.diff(read_inputs(values).values[:, 0])
    assert gaps[0] > 0
    assert_allclose(gaps, gaps[0], rtol=1e-2)


def test_user_function_rejects_inputs_with_nonzero_origin():
    X = ORIGIN + OFFSETS
    for kernel, mean in (KERNEL, np.sin), (gp.Features(np.sin), 0), (gp.Custom(np.inner), 0):
        with pytest.raises(ValueError, match="Subtract the column's minimum"):
            gp.condition(kernel, X, OFFSETS, sigma=1, mean=mean)
    with pytest.raises(ValueError, match="float64 can't distinguish"):
        read_inputs(np.concatenate([OFFSETS, X[:5]]))


def test_read_inputs_preserves_resolvable_integers():
    nanoseconds = ORIGIN + OFFSETS * 10**9
    assert_allclose(read_inputs(nanoseconds).values[:, 0], nanoseconds, rtol=1e-15)
