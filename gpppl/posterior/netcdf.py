"""Convert a dataset to what netCDF can hold, and back without loss."""

import json
import re
import zlib
from collections.abc import Hashable, Mapping
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from gpppl.utils.json_values import Json, decode_value, encode_value

_JSON_ATTRS = "gpppl_json_attrs"
_VALUES = "gpppl_values"
_LEVELS = "gpppl_index_levels"
_FORMAT_1_TIME_ZONE = "gpppl_time_zone"
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_CF_ATTRS = frozenset(
    {
        "add_offset",
        "bounds",
        "calendar",
        "coordinates",
        "dtype",
        "missing_value",
        "scale_factor",
        "units",
    }
)
"""Attributes that a netCDF reader would apply to the data."""
_PLAIN_NAME = re.compile(r"(?!gpppl_(json|values|index|time))[a-z][a-z0-9_]*")
"""Other names, such as `_FillValue` and `CLASS`, may be reserved by netCDF or HDF5."""
_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")
# In nanoseconds, dates would have to lie between 1678 and 2261.
_DATE_CODER = xr.coders.CFDatetimeCoder(time_unit="us")

type Attrs = dict[Hashable, Any]
type Values = np.ndarray | ExtensionArray | pd.Index


def encode_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Return a copy with only netCDF's types, and a checksum on each array of numbers."""
    levels = {
        name: list(index.names)
        for name, index in dataset.indexes.items()
        if isinstance(index, pd.MultiIndex) and name in dataset.dims
    }
    flat = dataset.reset_index(list(levels))
    variables = {}
    for name, variable in flat.variables.items():
        for label in (name, *variable.dims):
            if not isinstance(label, str) or "/" in label or not _is_plain_text(label):
                raise ValueError(f"{label!r} can't name a netCDF variable or dimension. Rename it.")
        is_pandas_index = name in flat.indexes and not isinstance(variable.dtype, np.dtype)
        data = flat.indexes[name].array if is_pandas_index else variable.data
        values, type_attrs = _encode_values(data)
        checksum = {"fletcher32": True} if values.dtype.kind in "fiub" and values.ndim else {}
        attrs = _encode_attrs(variable.attrs) | type_attrs
        variables[name] = xr.Variable(variable.dims, values, attrs, checksum)
    coords = {name: variables.pop(name) for name in flat.coords}
    attrs = _encode_attrs(dataset.attrs) | ({_LEVELS: json.dumps(levels)} if levels else {})
    return xr.Dataset(variables, coords, attrs)


def decode_dataset(dataset: xr.Dataset, format_version: int) -> xr.Dataset:
    """Invert `encode_dataset`, for a dataset that was opened without decoding times."""
    decode_variable = _decode_format_1_variable if format_version == 1 else _decode_variable
    variables = {name: decode_variable(x) for name, x in dataset.variables.items()}
    coords = {name: variables.pop(name) for name in dataset.coords}
    attrs = dict(dataset.attrs)
    if format_version == 1:
        attrs |= json.loads(attrs.pop(_JSON_ATTRS, "{}"))
        levels = attrs.pop(_LEVELS, {})
    else:
        levels = json.loads(attrs.pop(_LEVELS, "{}"))
        attrs = _decode_attrs(attrs)
    decoded = xr.Dataset(variables, coords, attrs)
    return decoded.set_index(levels) if levels else decoded


def _is_plain_text(value: object) -> bool:
    return isinstance(value, str) and not _UNSTORABLE_CHARACTER.search(value)


def _encode_values(data: Values) -> tuple[np.ndarray, Attrs]:
    """Return an array that any netCDF reader opens, and attributes that restore the original."""
    dtype = data.dtype
    if dtype.kind in "mM" and isinstance(dtype, np.dtype | pd.DatetimeTZDtype):
        return _encode_times(data)
    if isinstance(dtype, np.dtype) and dtype.kind in "fiubc":
        return np.asarray(data), {}
    objects = np.asarray(data, dtype=object)
    items = objects.ravel().tolist()
    is_text_dtype = isinstance(dtype, np.dtype | pd.StringDtype)
    if is_text_dtype and all(map(_is_plain_text, items)):
        return objects.astype(str), {}
    readable = _make_readable(items).reshape(objects.shape)
    description = {
        "items": encode_value(items),
        "dtype": _encode_dtype(dtype),
        "checksum": _compute_checksum(readable),
    }
    return readable, {_VALUES: json.dumps(description)}


def _compute_checksum(readable: np.ndarray) -> int:
    return zlib.crc32(json.dumps(readable.tolist()).encode())


def _make_readable(items: list[object]) -> np.ndarray:
    """The numbers or text that other netCDF readers see."""
    if all(isinstance(item, float | np.floating | np.integer) or _is_int64(item) for item in items):
        return np.array(items)
    return np.array([_UNSTORABLE_CHARACTER.sub("\ufffd", str(item)) for item in items])


def _encode_times(data: Values) -> tuple[np.ndarray, Attrs]:
    """Integer ticks with CF units. Dates with a time zone are stored in UTC."""
    zone = getattr(data.dtype, "tz", None)
    times = np.asarray(data) if zone is None else pd.DatetimeIndex(data).tz_convert(None).values
    description = {"dtype": str(times.dtype), "time_zone": encode_value(zone)}
    return times.view("int64"), _get_cf_attrs(times.dtype) | {_VALUES: json.dumps(description)}


def _get_cf_attrs(dtype: np.dtype) -> Attrs:
    units = _TIME_UNITS[np.datetime_data(dtype)[0]]
    if dtype.kind == "m":
        return {"units": units, "dtype": str(dtype)}
    return {"units": f"{units} since 1970-01-01", "calendar": "proleptic_gregorian"}


def _encode_dtype(dtype: np.dtype | ExtensionDtype) -> Json:
    if isinstance(dtype, pd.CategoricalDtype):
        return {"categories": encode_value(dtype.categories.tolist()), "ordered": dtype.ordered}
    # The name of an interval's type may hold a time zone's; pandas infers it from the items.
    return "interval" if isinstance(dtype, pd.IntervalDtype) else str(dtype)


def _decode_variable(variable: xr.Variable) -> xr.Variable:
    """ArviZ may have edited and rewritten the file, so a description is checked before use."""
    description = json.loads(variable.attrs.get(_VALUES, "{}"))
    is_time = "time_zone" in description
    cf_attrs = _get_cf_attrs(np.dtype(description["dtype"])) if is_time else {}
    if is_time and variable.dtype == "int64" and variable.attrs.get("units") == cf_attrs["units"]:
        values = variable.values.view(description["dtype"])
    else:
        variable = _decode_cf_times(variable)
        values = variable.values
    if zone := decode_value(description.get("time_zone")):
        values = _localize_dates(values, zone)
    if "items" in description and description["checksum"] == _compute_checksum(values):
        objects = np.fromiter(decode_value(description["items"]), dtype=object)
        values = _restore_dtype(objects.reshape(values.shape), description["dtype"])
    attrs = {name: x for name, x in variable.attrs.items() if name not in (_VALUES, *cf_attrs)}
    return xr.Variable(variable.dims, values, _decode_attrs(attrs))


def _decode_cf_times(variable: xr.Variable) -> xr.Variable:
    """Only what xarray wrote as times, and not numbers with `units="days since treatment"`."""
    if "calendar" in variable.attrs:
        return _DATE_CODER.decode(variable)
    if str(variable.attrs.get("dtype")).startswith("timedelta64"):
        return xr.coders.CFTimedeltaCoder().decode(variable)
    return variable


def _localize_dates(dates: np.ndarray, zone: tzinfo | str) -> Values:
    """Only a vector can have a time zone in xarray. Other arrays stay in UTC."""
    return pd.DatetimeIndex(dates, tz="UTC").tz_convert(zone) if dates.ndim == 1 else dates


def _restore_dtype(objects: np.ndarray, saved: Json) -> Values:
    if isinstance(saved, dict):
        categories = pd.Index(decode_value(saved["categories"]), tupleize_cols=False)
        return pd.Categorical(objects, categories, saved["ordered"])
    dtype = pd.api.types.pandas_dtype(saved)
    if not isinstance(dtype, np.dtype):
        return pd.array(objects, dtype=dtype)
    # xarray would infer another type for an array of objects, but not for an index of them.
    is_object_vector = dtype.kind == "O" and objects.ndim == 1
    return pd.Index(objects, dtype=object) if is_object_vector else objects.astype(dtype)


def _decode_format_1_variable(variable: xr.Variable) -> xr.Variable:
    """Decode a variable of format 1, or of a file that ArviZ wrote."""
    variable = _decode_cf_times(variable)
    values = variable.values
    attrs = dict(variable.attrs)
    attrs |= json.loads(attrs.pop(_JSON_ATTRS, "{}"))
    if zone := attrs.pop(_FORMAT_1_TIME_ZONE, None):
        values = _localize_dates(values, _parse_format_1_zone(zone))
    return xr.Variable(variable.dims, values, attrs)


def _parse_format_1_zone(text: str) -> tzinfo | str:
    """Format 1 stored `str(zone)`, which does not always identify one. UTC keeps the instants."""
    if match := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.+)'\)", text):
        text = match[1]
    try:
        return pd.DatetimeTZDtype(tz=text).tz
    except KeyError, ValueError:
        return "UTC"


def _is_int64(value: object) -> bool:
    return type(value) is int and abs(value) < 2**63


def _is_native_attr(name: Hashable, value: object) -> bool:
    if not isinstance(name, str) or name in _CF_ATTRS or not _PLAIN_NAME.fullmatch(name):
        return False
    return _is_plain_text(value) or _is_int64(value) or isinstance(value, float | np.int64)


def _encode_attrs(attrs: Mapping[Hashable, object]) -> Attrs:
    native = {name: value for name, value in attrs.items() if _is_native_attr(name, value)}
    others = {name: value for name, value in attrs.items() if name not in native}
    return native | ({_JSON_ATTRS: json.dumps(encode_value(others))} if others else {})


def _decode_attrs(attrs: Attrs) -> Attrs:
    native = {name: value for name, value in attrs.items() if name != _JSON_ATTRS}
    return native | decode_value(json.loads(attrs.get(_JSON_ATTRS, '{"dict": []}')))
