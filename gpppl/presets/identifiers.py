"""Screen a ready-made model's columns of labels, for identifiers and for misspelled levels."""

from collections import Counter

from gpppl.inputs.frames import Inputs
from gpppl.inputs.levels import format_labels, is_identifier, normalize_label
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import map_leaves
from gpppl.utils.errors import log


def report_similar_levels(inputs: Inputs) -> None:
    """Log a warning for each column that has levels which `normalize_label` equates."""
    for name, levels in zip(inputs.labels, inputs.levels, strict=False):
        counts = Counter(map(normalize_label, levels or ()))
        if similar := [level for level in levels or () if counts[normalize_label(level)] > 1]:
            log.warning(
                f"X column {name!r} has levels that differ only in case, spacing or a final dot, "
                "and are fitted as different groups: "
                f"{format_labels(sorted(similar, key=normalize_label))}."
            )


def drop_identifiers(inputs: Inputs, kernel: Kernel) -> tuple[Inputs, Kernel]:
    """Drop each column of unique labels that no `active_dims` lists, and renumber the others."""
    row_count, width = inputs.values.shape
    identifiers = {x for x in range(width) if is_identifier(inputs.count_levels(x), row_count)}
    for leaf in kernel.iterate_leaves():
        dims = leaf.active_names or leaf.active_dims or ()
        identifiers -= {x for x in identifiers if {x, x - width, inputs.labels[x]} & set(dims)}
    if not identifiers:
        return inputs, kernel
    names = ", ".join(repr(inputs.labels[column]) for column in sorted(identifiers))
    problem = f"X column {names} has unique labels, so it is an identifier and not an input"
    advice = "To use it, list it in a kernel's active_dims="
    if len(identifiers) == width or inputs.column_names is None:
        raise ValueError(f"{problem}. {advice}.")
    log.warning(f"{problem}, and is left out. {advice}.")
    columns = [column for column in range(width) if column not in identifiers]
    return inputs.select_columns(columns), renumber_columns(kernel, columns, width)


def renumber_columns(kernel: Kernel, columns: list[int], width: int) -> Kernel:
    """Convert each position among `width` columns to a nonnegative position in `columns`."""

    def renumber_leaf(leaf: Kernel) -> Kernel:
        changes = {}
        for attribute in ("active_dims", "active_names"):
            if dims := getattr(leaf, attribute):
                changes[attribute] = tuple(
                    columns.index(x % width) if x in range(-width, width) else x for x in dims
                )
        return leaf.replace(**changes)

    return map_leaves(kernel, renumber_leaf)
