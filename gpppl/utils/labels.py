"""Labels for the elements of a variable."""

from collections.abc import Hashable, Iterable
from itertools import product


def format_element_labels(name: str, *axes: Iterable[Hashable]) -> list[str]:
    """Return a label such as "ls[age]" or "w[0, 1]" for each element, in C order.

    `axes` has the coordinates or indices along each dimension. With none, the label is `name`.
    """
    if not axes:
        return [name]
    return [f"{name}[{', '.join(map(str, key))}]" for key in product(*axes)]
