import numpy as np
import pandas as pd
import pytest

import gpppl
from gpppl.cli.expressions import parse_kernel

DATES = pd.date_range("2020-01-01", periods=6, freq="11D")
X = pd.DataFrame({"date": DATES, "Dose (mg)": [0.0, 1.0, 2.5, 3.0, 4.0, 7.0]})
DOSE = X[["Dose (mg)"]]


@pytest.mark.parametrize(
    ("expression", "inputs", "expected"),
    [
        (" expquad(ls=[20, 1/2])\n", X, gpppl.ExpQuad(ls=[20, 0.5])),
        (
            "2**2 * (Matern12(ls=3) + Linear(c=-1)) * RatQuad(ls=1, alpha=2) + 0.5",
            DOSE,
            4 * (gpppl.Matern12(ls=3) + gpppl.Linear(c=-1)) * gpppl.RatQuad(ls=1, alpha=2) + 0.5,
        ),
        ("Matern32(ls=1, active_dims='dose (mg)')", X, gpppl.Matern32(ls=1, active_dims=1)),
        (
            "Matern32(ls=[2, '3 weeks'], active_dims=[1, date])",
            X,
            gpppl.Matern32(ls=[2, 21], active_dims=[1, 0]),
        ),
        ("Periodic(period=2 weeks, ls=1)", X[["date"]], gpppl.Periodic(period=14, ls=1)),
        ("Periodic(period=year, ls=1)", X[["date"]], gpppl.Periodic(period=365.2425, ls=1)),
        ("Bumps([1, 2, 3], width=2)", DOSE, gpppl.Bumps([1, 2, 3], 2)),
        ("Bumps(['2020-01-02'], week)", X[["date"]], gpppl.Bumps([18263], 7)),
        ("Hilbert(ExpQuad(ls=2), 8, c=3)", DOSE, gpppl.Hilbert(gpppl.ExpQuad(ls=2), DOSE, 8, c=3)),
    ],
)
def test_parse_kernel_matches_python_constructors(expression, inputs, expected):
    np.testing.assert_allclose(parse_kernel(expression, inputs)(inputs), expected(inputs))


def test_parse_kernel_leaves_omitted_parameters_unset():
    kernel = parse_kernel("Matern52 + Periodic(period=1)", DOSE)
    assert kernel.get_parameters() == [None, 1, None]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Matren52", "Did you mean Matern52"),
        ("Matern52 +", "invalid syntax"),
        ("", "An example"),
        ("3", "names no kernel"),
        ("Matern52 - Linear", r"\+ and \* only"),
        ("Matern52(1)", "takes ls=, active_dims="),
        ("Matern52(length=1)", "takes ls=, active_dims="),
        ("Matern52(ls=-1)", "must be positive"),
        ("Matern52(ls=1/0)", "no finite number"),
        ("9**9**9**9 * Matern52", "no finite number"),
        ("Matern52(active_dims=weight)", "no column 'weight'"),
        ("Matern52(active_dims=2)", "from 0 to 1"),
        ("Periodic(period=year)", "Choose the dates with active_dims"),
        ("Periodic(period=fortnight, active_dims=0)", "a time such as"),
        ("Periodic(period=1, active_dims=date)", "same phase on every date"),
        ("Matern52().parameters()", "is not a kernel"),
        ("[Matern52 for _ in 'ab']", "is not a kernel"),
    ],
)
def test_parse_kernel_rejects_invalid_expression(expression, message):
    with pytest.raises(ValueError, match=message):
        parse_kernel(expression, X)


def test_parse_kernel_does_not_execute_code(tmp_path):
    with pytest.raises(ValueError, match="no kernel open"):
        parse_kernel(f"Matern52(ls=open({str(tmp_path / 'made')!r}, 'w'))", X)
    assert not list(tmp_path.iterdir())
