"""Labels and attributes as JSON, with a type tag on each value that JSON has no type for."""

import datetime as dt
import decimal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa

from gpppl.utils.errors import log

type Json = Any
"""Parsed JSON. Its structure is known only at run time, from the format that it follows."""


def encode_value(value: object) -> Json:
    """Convert `value` to JSON. A value of an unsupported type becomes text, with a warning."""
    match value:
        case np.ndarray() | np.generic():
            return _encode_array(value)
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode_value(item) for item in value]
        case tuple():
            return {"tuple": encode_value(list(value))}
        case frozenset():
            return {"frozenset": encode_value(list(value))}
        case set():
            return {"set": encode_value(list(value))}
        case Mapping():
            return {"dict": [encode_value(list(pair)) for pair in value.items()]}
        case pd.Timestamp():
            return {"timestamp": encode_value([value.to_datetime64(), value.tzinfo])}
        case _ if value is pd.NaT or value is pd.NA:
            return {"missing": str(value)}
        case dt.datetime():
            wall_time = value.replace(tzinfo=None).isoformat()
            return {"datetime": encode_value([wall_time, value.tzinfo, value.fold])}
        case dt.date():
            return {"date": value.isoformat()}
        case dt.time():
            return {"time": value.isoformat()}
        case pd.Timedelta():
            return {"pandas_timedelta": encode_value(value.to_timedelta64())}
        case dt.timedelta():
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        case dt.tzinfo():
            return _encode_time_zone(value)
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
        case pd.Interval():
            return {"interval": encode_value([value.left, value.right, value.closed])}
        case complex():
            return {"complex": [value.real, value.imag]}
        case bytes():
            return {"bytes": value.hex()}
        case decimal.Decimal():
            return {"decimal": str(value)}
        case Path():
            return {"path": str(value)}
    log.warning(f"A value of type {type(value).__name__} is saved as text: {str(value)[:80]!r}.")
    return str(value)


def decode_value(value: Json) -> Any:
    """Invert `encode_value`."""
    if isinstance(value, list):
        return [decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    return _DECODERS[tag](decode_value(content))


def _encode_array(value: np.ndarray | np.generic) -> Json:
    array = np.asarray(value)
    items = array.astype("int64") if array.dtype.kind in "mM" else array
    content = [str(array.dtype), list(array.shape), encode_value(items.ravel().tolist())]
    return {"array" if isinstance(value, np.ndarray) else "scalar": content}


def _decode_array(content: tuple[str, list[int], list[object]]) -> np.ndarray:
    dtype, shape, items = content
    if dtype == "object":
        return np.fromiter(items, dtype=object).reshape(shape)
    return np.array(items, dtype=dtype).reshape(shape)


def _encode_time_zone(zone: dt.tzinfo) -> Json:
    if isinstance(zone, ZoneInfo) and zone.key:
        return {"zone": zone.key}
    if (offset := zone.utcoffset(None)) is not None:
        tag = "dateutil_offset" if isinstance(zone, dateutil.tz.tzoffset) else "offset"
        return {tag: [offset.total_seconds(), zone.tzname(None)]}
    try:
        name = pa.timestamp("s", tz=zone).tz
        ZoneInfo(name)
    except KeyError, ValueError:
        log.warning(f"The time zone {zone!r} has no IANA name, so its dates are saved in UTC.")
        return encode_value(dt.UTC)
    return {"zone": f"dateutil/{name}" if isinstance(zone, dateutil.tz.tzfile) else name}


def _decode_offset(content: tuple[float, str | None]) -> dt.timezone:
    seconds, name = content
    unnamed = dt.timezone(dt.timedelta(seconds=seconds))
    if name is None or name == str(unnamed):
        return unnamed
    return dt.timezone(unnamed.utcoffset(None), name)


def _decode_timestamp(content: tuple[np.datetime64, dt.tzinfo | None]) -> pd.Timestamp:
    instant, zone = content
    return (
        pd.Timestamp(instant) if zone is None else pd.Timestamp(instant, tz="UTC").tz_convert(zone)
    )


# The keys are part of the file format.
_DECODERS: dict[str, Callable[..., object]] = {
    "array": _decode_array,
    "scalar": lambda content: _decode_array(content)[()],
    "tuple": tuple,
    "frozenset": frozenset,
    "set": set,
    "dict": dict,
    "timestamp": _decode_timestamp,
    "missing": {str(pd.NaT): pd.NaT, str(pd.NA): pd.NA}.get,
    "datetime": lambda x: dt.datetime.fromisoformat(x[0]).replace(tzinfo=x[1], fold=x[2]),
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "pandas_timedelta": pd.Timedelta,
    "timedelta": lambda parts: dt.timedelta(*parts),
    "zone": lambda name: pd.DatetimeTZDtype(tz=name).tz,
    "offset": _decode_offset,
    "dateutil_offset": lambda parts: dateutil.tz.tzoffset(parts[1], parts[0]),
    "period": lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    "interval": lambda parts: pd.Interval(*parts),
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "decimal": decimal.Decimal,
    "path": Path,
}
