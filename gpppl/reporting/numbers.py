"""Numbers as a reader would write them."""

import numpy as np

_MAX_DIGITS = 10


def format_number(value: float, digits: int = 3) -> str:
    """Round to `digits` significant digits, with separators and without a needless exponent."""
    if not np.isfinite(value) or not value or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    decimals = digits - 1 - int(np.floor(np.log10(abs(value))))
    text = f"{round(float(value), decimals):,.{max(decimals, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _format_within(value: float, low: float, high: float) -> str:
    """Round to about a tenth of the interval's width, or to two digits if it spans a decade."""
    if not (np.isfinite([value, low, high]).all() and high > low and value):
        return format_number(value)
    if low > 0 and high > 10 * low:
        return format_number(value, 2)
    last_place = int(np.floor(np.log10(high - low))) - 1
    rounded = round(float(value), -last_place) + 0.0
    digits = int(np.floor(np.log10(abs(rounded or 1.0)))) - last_place + 1
    return format_number(rounded, int(np.clip(digits, 1, _MAX_DIGITS)))


def format_range(low: float, high: float) -> str:
    """Return "low to high", with as many digits as the range's width needs."""
    return f"{_format_within(low, low, high)} to {_format_within(high, low, high)}"


def format_estimate(value: float, low: float, high: float, has_sign: bool = False) -> str:
    """Return "value (low to high)"."""
    text = _format_within(value, low, high)
    sign = "+" * (has_sign and bool(value > 0) and text != "0")
    return f"{sign}{text} ({format_range(low, high)})"
