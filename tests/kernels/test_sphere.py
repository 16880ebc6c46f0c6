"""Radial kernels on longitude and latitude."""

import numpy as np
import pandas as pd
import pytest
from conftest import sample_model
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import haversine_distances

import gpppl as gp
from gpppl.cli.expressions import parse_kernel
from gpppl.kernels.pairs import Grid
from gpppl.kernels.parameters import differentiate_numerically

RNG = np.random.default_rng(0)
GLOBE = np.column_stack([RNG.uniform(-180, 180, 50), RNG.uniform(-90, 90, 50)])
RADIUS = 6371.0088


@settings(max_examples=20, deadline=None)
@given(st.floats(-180, 180), st.floats(-90, 90))
def test_distance_is_chord_in_kilometres(longitude, latitude):
    point = np.array([[longitude, latitude]])
    angles = haversine_distances(np.radians(point[:, ::-1]), np.radians(GLOBE[:, ::-1]))
    expected = np.exp(-2 * RADIUS * np.sin(angles / 2) / 3000)
    np.testing.assert_allclose(gp.Matern12(ls=3000, lonlat=True)(point, GLOBE), expected, atol=1e-7)


@pytest.mark.parametrize("kernel_class", [gp.Matern52, gp.RatQuad])
def test_gradient_matches_finite_differences(kernel_class):
    extra = {"alpha": 2} if kernel_class is gp.RatQuad else {}
    kernel = kernel_class(ls=4000, lonlat=True, **extra)
    cotangents = RNG.normal(size=(50, 50))
    expected = differentiate_numerically(
        lambda ls: np.sum(cotangents * kernel.replace(ls=ls)(GLOBE)), kernel.ls
    )
    actual = kernel.differentiate_parameter(0, Grid(GLOBE, GLOBE), cotangents)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_fit_is_continuous_across_date_line_and_survives_saving(tmp_path):
    table = pd.DataFrame({"lat": RNG.uniform(-5, 5, 40), "lon": RNG.uniform(175, 185, 40)})
    y = np.sin(table["lon"] / 2) + 0.1 * RNG.normal(size=40)
    wrapped = table.assign(lon=(table["lon"] + 180) % 360 - 180)
    kernel = parse_kernel("Matern32(lonlat=True)", wrapped)
    gp.save(sample_model(gp.regression(wrapped, y, kernel), draws=50), tmp_path / "fit.nc")
    idata = gp.load(tmp_path / "fit.nc")
    assert 100 < idata.posterior["ls"].median() < 3000
    predictions = gp.predict(idata, pd.DataFrame({"lon": [180, -180], "lat": [1, 1]}))
    np.testing.assert_allclose(predictions.iloc[0], predictions.iloc[1], atol=1e-6)
    assert predictions["f_mean"][0] == pytest.approx(np.sin(90), abs=0.2)


def test_vecchia_neighbors_ignore_origin_of_longitude():
    y = RNG.normal(size=50)
    rotated = np.column_stack([GLOBE[:, 0] % 360, GLOBE[:, 1]])
    exact = gp.Matern32(ls=3000, lonlat=True)
    expected = gp.condition(exact, GLOBE, y, sigma=0.3).mean([[179.0, 10.0]])
    for points in GLOBE, rotated:
        posterior = gp.condition(gp.Vecchia(exact, points, 4), points, y, sigma=0.3)
        assert posterior.mean([[179.0, 10.0]]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gp.Matern32(ls=[1, 2], lonlat=True), "one number"),
        (lambda: gp.Matern32(ls=1, lonlat=True)([1.0, 2.0]), "two columns"),
        (lambda: gp.Matern32(ls=1, lonlat=True)([[10.0, 120.0]]), "latitude from -90"),
        (lambda: gp.Hilbert(gp.Matern32(ls=1, lonlat=True), GLOBE, 5), "Inducing or Vecchia"),
        (lambda: parse_kernel("Matern32(lonlat=2)", GLOBE), "True or False"),
    ],
)
def test_invalid_use_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
