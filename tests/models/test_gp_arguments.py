"""The validation of `gpppl.GP`'s arguments."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import gpppl as gp

cov = pm.gp.cov
X = np.linspace(0, 5, 8)
Y = np.sin(X)


class NoisyKernel(cov.Matern32):
    def full(self, X, Xs=None):
        return super().full(X, Xs) + (pt.eye(X.shape[0]) if Xs is None else 0.0)


NOISY_SUM = cov.ExpQuad(1, 1.0) + cov.WhiteNoise(1.0)


@pytest.mark.parametrize(
    "kernel",
    [
        cov.ScaledCov(1, NOISY_SUM, lambda x: pt.ones(x.shape[0])),
        cov.WarpedInput(1, NOISY_SUM, lambda x: x),
        NOISY_SUM**2,
        2 * cov.WarpedInput(1, NOISY_SUM**2, lambda x: x),
        NoisyKernel(1, 1.0),
    ],
)
def test_gp_rejects_wrapped_white_noise(kernel):
    with pm.Model(), pytest.raises(ValueError, match="Put the noise in the likelihood"):
        gp.GP("f", X, kernel)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (cov.ExpQuad(1, 1.0), "input_dim=1, but X has 2 columns"),
        (2 * cov.Exponential(1, 1.0) + cov.Linear(1, 0.0), "input_dim=1, but X has 2 columns"),
        (cov.Exponential(3, 1.0), "uses column 2, but X has 2"),
    ],
)
def test_gp_rejects_pymc_kernel_with_wrong_input_dim(kernel, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        gp.GP("f", np.column_stack([X, Y]), kernel)


@pytest.mark.parametrize("argument", ["mean", "observed"])
def test_gp_rejects_reordered_series(argument):
    with pm.Model(), pytest.raises(ValueError, match=f"X and {argument} .* different orders"):
        gp.GP("f", pd.Series(X), gp.Matern12(ls=1), **{argument: pd.Series(Y)[::-1]})
