"""Whatever `save` accepts, `load` returns."""

import datetime as dt
import json
from zoneinfo import ZoneInfo

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dateutil import tz
from fixtures import write_fixtures
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gpppl as gp
from gpppl.kernels import saved_form
from gpppl.kernels.algebra import Kernel
from gpppl.presets.specification import ModelSpecification, get_specification, load_specification

ZONES = [
    ZoneInfo("America/New_York"),
    tz.gettz("Europe/Berlin"),
    tz.tzutc(),
    tz.tzoffset("IST", 19800),
    dt.UTC,
    dt.timezone(dt.timedelta(hours=-3)),
    dt.timezone(dt.timedelta(hours=1), "laboratory time"),
]
TEXT = st.text(st.characters() | st.sampled_from("\0\ud800/"), max_size=5)
TIMESTAMPS = st.builds(
    lambda seconds, zone: pd.Timestamp(seconds, unit="s", tz=zone),
    st.integers(0, 2 * 10**9),
    st.sampled_from([None, *ZONES]),
)
LABELS = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-(2**70), 2**70),
        st.floats(allow_nan=False),
        TEXT,
        TIMESTAMPS,
        st.binary(max_size=3),
        st.dates(),
        st.datetimes(),
        st.timedeltas(),
        st.sampled_from([np.float32(0.1), pd.Period("2020Q1"), pd.Timedelta(5), pd.Interval(0, 1)]),
    ),
    lambda labels: st.tuples(labels, labels),
    max_leaves=3,
)
RESERVED_NAMES = [
    *("units", "calendar", "scale_factor", "add_offset", "missing_value", "coordinates", "dtype"),
    *("bounds", "_FillValue", "_Encoding", "CLASS", "gpppl_json_attrs", "gpppl_values", "note"),
]
ATTRS = st.dictionaries(
    st.sampled_from(RESERVED_NAMES) | TEXT | st.integers(),
    st.sampled_from(["days since treatment", "days since 2020-01-01", "days", "bool", 2.0])
    | LABELS
    | st.lists(LABELS, max_size=2)
    | st.dictionaries(LABELS, LABELS, max_size=2),
    max_size=3,
)
DAYS = pd.date_range("2020-10-24 00:30", periods=3)
PANDAS_INDEXES = [
    *(DAYS.tz_localize("UTC").tz_convert(zone) for zone in ZONES),
    DAYS.to_period("M"),
    pd.interval_range(0, 3),
    pd.CategoricalIndex(["b", "a", None], ["b", "c", "a"], ordered=True),
    pd.Index([1, None, 3], dtype="Int64"),
    pd.Index(["a", None, ""]),
]
DTYPES = ["f4", "f8", "i1", "u8", "?", "c16", "M8[s]", "M8[ns]", "m8[us]", "U3", "S3"]
VECTORS = st.one_of(
    hnp.arrays(st.sampled_from(DTYPES), st.integers(0, 3)),
    st.sampled_from(PANDAS_INDEXES),
    st.lists(LABELS, min_size=1, max_size=3).map(
        lambda x: pd.Index(np.fromiter(x, dtype=object), dtype=object)
    ),
)


def save_and_load(groups, directory):
    gp.save(xr.DataTree.from_dict(groups), directory / "fit.nc")
    return gp.load(directory / "fit.nc")


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(values=VECTORS, is_index=st.booleans(), variable_attrs=ATTRS, group_attrs=ATTRS)
def test_values_and_attributes_round_trip(
    tmp_path_factory, values, is_index, variable_attrs, group_attrs
):
    name = "row" if is_index else "x"
    posterior = xr.Dataset({name: ("row", values, variable_attrs)}, attrs=group_attrs)
    loaded = save_and_load({"posterior": posterior}, tmp_path_factory.mktemp("fit"))["posterior"]
    xr.testing.assert_identical(loaded.to_dataset(), posterior)
    assert (loaded.attrs, loaded[name].attrs) == (group_attrs, variable_attrs)
    if posterior[name].dtype.kind in "fiubcmM" and not hasattr(posterior[name].dtype, "tz"):
        assert loaded[name].dtype == posterior[name].dtype


@pytest.mark.parametrize("index", PANDAS_INDEXES, ids=lambda index: str(index.dtype)[-24:])
def test_pandas_index_round_trips_and_arviz_opens_it(index, tmp_path):
    posterior = xr.Dataset(
        {"f": ("day", [1.0, 2.0, 3.0], {"units": "days since treatment"})}, {"day": index}
    )
    loaded = save_and_load({"posterior": posterior}, tmp_path)["posterior"]
    xr.testing.assert_identical(loaded.to_dataset(), posterior)
    assert list(map(str, loaded.indexes["day"])) == list(map(str, posterior.indexes["day"]))
    assert loaded["f"].attrs == {"units": "days since treatment"}
    assert az.from_netcdf(tmp_path / "fit.nc")["posterior"]["f"].values.tolist() == [1, 2, 3]


def test_load_reads_file_rewritten_by_arviz(tmp_path):
    dates, quarters = DAYS.tz_localize("Asia/Tokyo"), pd.period_range("2020Q1", periods=3, freq="Q")
    posterior = xr.Dataset({"f": ("day", [1.0, 2.0, 3.0])}, {"day": dates, "quarter": quarters})
    save_and_load({"posterior": posterior}, tmp_path)
    edited = az.from_netcdf(tmp_path / "fit.nc").isel(quarter=[2, 1, 0])
    edited["posterior"] = edited["posterior"].to_dataset().drop_encoding()
    edited.to_netcdf(tmp_path / "edited.nc", engine="h5netcdf")
    loaded = gp.load(tmp_path / "edited.nc")["posterior"]
    assert list(loaded.indexes["day"]) == list(dates)
    assert list(map(str, loaded.indexes["quarter"])) == ["2020Q3", "2020Q2", "2020Q1"]


def test_save_rejects_invalid_netcdf_name(tmp_path):
    with pytest.raises(ValueError, match="'mg/l' can't name a netCDF variable or dimension"):
        save_and_load({"posterior": xr.Dataset({"f": ("mg/l", [1.0])})}, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("zone_text", "expected_hour"),
    [("tzfile('/usr/share/zoneinfo/Europe/Berlin')", 2), ("Europe/Berlin", 2), ("lab time", 0)],
)
def test_format_1_file_with_unusual_zone_or_units_opens(zone_text, expected_hour, tmp_path):
    posterior = xr.Dataset(
        {
            "f": ("day", [1.0, 2.0, 3.0], {"units": "days since treatment"}),
            "delay": ("day", DAYS - DAYS[0]),
        },
        {"day": ("day", DAYS, {"gpppl_time_zone": zone_text})},
    )
    root = xr.Dataset(attrs={"gpppl_format_version": 1})
    tree = xr.DataTree.from_dict({"/": root, "posterior": posterior})
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    loaded = gp.load(tmp_path / "fit.nc")["posterior"]
    assert loaded.indexes["day"][0].hour == expected_hour
    assert loaded.indexes["day"].tz_convert(None).equals(DAYS)
    assert loaded["f"].attrs == {"units": "days since treatment"}
    np.testing.assert_array_equal(loaded["delay"], DAYS - DAYS[0])


@pytest.mark.parametrize(
    "names",
    [
        list(DAYS[:2]),
        [("dose", 1), ("dose", pd.Period("2020Q1"))],
        [dt.date(2020, 1, 1), 2.5],
        range(2),
    ],
    ids=["timestamps", "tuples", "mixed", "default"],
)
def test_input_metadata_round_trips(names, tmp_path):
    dates = pd.date_range("2020-03-01", periods=8, tz="America/New_York")
    X = pd.DataFrame({"a": dates, "b": 1_700_000_000_000_000_001 + 10 * np.arange(8)})
    X = X.set_axis(names, axis=1)
    kernel = gp.Inducing(gp.ExpQuad(), X.iloc[::2, ::-1]) + gp.Linear()
    expected = get_specification(gp.regression(X, np.sin(np.arange(8)), kernel))
    groups = {"posterior": xr.Dataset(), "definition": expected.to_dataset()}
    actual = load_specification(save_and_load(groups, tmp_path))
    assert actual.inputs.column_names == tuple(X.columns)
    assert actual.inputs.origins[1] > 10**18
    for name in vars(expected.inputs).keys() - {"row_index"}:
        np.testing.assert_equal(getattr(actual.inputs, name), getattr(expected.inputs, name))
    assert_same_state(actual.kernel, expected.kernel)


def assert_same_state(actual, expected):
    if isinstance(expected, Kernel):
        assert type(actual) is type(expected)
        for name in vars(expected) | vars(actual):
            assert_same_state(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same_state(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_saved_form_holds_every_attribute_of_every_kernel():
    X = pd.DataFrame(write_fixtures.PLANE, columns=["a", "b"])
    kernel = (
        2 * gp.Matern12(ls=[1, 2]) * gp.RatQuad(alpha=3) * gp.Constant()
        + gp.Linear(c=1) * gp.Polynomials(2) * gp.Fourier(2, period=3, active_dims=1)
        + gp.Bumps(X[:3], 1.5) * gp.Harmonics(gp.Periodic(period=2, active_dims=0), 2)
        + gp.approximate(gp.Matern32(ls=[5, 50]), X, 0.1, method="hilbert")
        + gp.RandomFourier(gp.Matern52(), X, 4)
        + gp.Inducing(gp.ExpQuad(), X[:4], reference=gp.ExpQuad(ls=2))
        + gp.Vecchia(gp.Matern32(), X, neighbors=3, reference=gp.Matern32(ls=2))
        + gp.Indicator(active_dims=0) * gp.Coregion(rank=2, active_dims=1)
    )
    text = json.dumps(saved_form.encode_kernel(kernel))
    assert_same_state(saved_form.decode_kernel(json.loads(text)), kernel)
    assert all(f'"type": "{key}"' in text for key in saved_form.KERNEL_TYPES)
    public = {
        x
        for name in gp.__all__
        if name[0].isupper() and isinstance(x := getattr(gp, name), type) and issubclass(x, Kernel)
    }
    saved = set(saved_form.KERNEL_TYPES.values())
    assert public - saved == {Kernel, gp.Features, gp.Custom}


def test_model_uses_the_stored_priors():
    dataset = get_specification(gp.regression(write_fixtures.LINE, write_fixtures.Y)).to_dataset()
    stored = json.loads(dataset.attrs["settings"])
    stored["priors"]["variables"]["ls"]["parameters"] = {"mu": 5.0, "sigma": 0.25}
    model = ModelSpecification.from_dataset(
        dataset.assign_attrs(settings=json.dumps(stored))
    ).build_model()
    node = model["ls"].owner
    assert [x.data for x in node.op.dist_params(node)] == [5.0, 0.25]
    with pytest.raises(ValueError, match=r"format version 99.*newer gpppl"):
        ModelSpecification.from_dataset(dataset.assign_attrs(format_version=99))
