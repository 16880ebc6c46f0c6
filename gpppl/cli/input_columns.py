"""Choose a table's input columns, and read them for a fit or for a prediction."""

from argparse import Namespace
from collections.abc import Collection

import pandas as pd

from gpppl.cli.exclusions import is_row_identifier
from gpppl.cli.expressions import list_named_columns
from gpppl.cli.layout import normalize_name
from gpppl.cli.tables import Table
from gpppl.inputs.frames import Inputs
from gpppl.inputs.levels import is_identifier, normalize_label


def read_fit_inputs(
    table: Table, options: Namespace, targets: Collection[str], row_names: Collection[str]
) -> dict[str, pd.Series]:
    """Return the parsed input columns by name. `table.notes` say why any other is left out.

    `row_names` are the columns of --exposure and its like, which are inputs only on request.
    """
    categorical = set(map(table.resolve_column_name, options.categorical))
    if options.inputs:
        names = list(dict.fromkeys(map(table.resolve_column_name, options.inputs)))
        if shared := [name for name in names if name in targets]:
            raise ValueError(f"{shared[0]!r} can't be both the target and an input.")
    else:
        expressions = [*(options.kernel or ()), options.noise_kernel or ""]
        keys = {normalize_name(x) for text in expressions for x in list_named_columns(text)}
        named = {name for name in table.cells.columns if normalize_name(name) in keys}
        names = _choose_inputs(table, [*targets, *row_names], named | categorical)
        # An identifier that a kernel names is a group, and not a measurement for other kernels.
        categorical |= {x for x in named & set(names) if is_row_identifier(table.cells[x])}
    if unused := categorical - set(names):
        raise ValueError(f"--categorical names {min(unused)!r}, which is not an input.")
    return {name: _read_input(table, name, name in categorical) for name in names}


def _choose_inputs(table: Table, reserved: Collection[str], required: Collection[str]) -> list[str]:
    inputs = []
    for column_number, name in enumerate(table.cells.columns, 1):
        if not name:
            if table.cells.iloc[:, column_number - 1].fillna("").astype(str).str.strip().any():
                table.notes.append(f"Left out column {column_number}, which has no name.")
        elif name in reserved:
            continue
        elif name not in required and (reason := _find_exclusion_reason(table, name)):
            table.notes.append(f"Left out the column {name!r}, which {reason}.")
        else:
            inputs.append(name)
    if not inputs:
        raise ValueError(
            f"The table has no input column besides {', '.join(map(repr, reserved))}. "
            f"{' '.join(table.notes)} --inputs selects columns by name."
        )
    return inputs


def _find_exclusion_reason(table: Table, name: str) -> str | None:
    if (kind := table.infer_kind(name)) == "empty":
        return "is empty"
    if kind != "text":
        return "identifies rows" if is_row_identifier(table.cells[name]) else None
    labels = table.read_column(name, "text")
    if 2 * labels.count() < len(labels):
        return "is text and mostly empty"
    if labels.nunique() == 1:
        return "has the same label in every row"
    return "identifies rows" if is_identifier(labels.nunique(), labels.count()) else None


def _read_input(table: Table, name: str, is_categorical: bool) -> pd.Series:
    kind = table.infer_kind(name)
    if is_categorical or kind == "text":
        labels = table.read_column(name, "text")
        table.notes.append(f"Read {name!r} as categorical, with {labels.nunique():,} levels.")
        return labels.astype("category")
    column = table.read_column(name)
    return column.astype("boolean") if kind == "booleans" else column


def read_new_inputs(table: Table, fitted: Inputs) -> pd.DataFrame:
    """Return the columns of `fitted`. A label is matched with a level whatever its case."""
    columns = {}
    for index, name in enumerate(fitted.labels):
        if not fitted.count_levels(index):
            columns[name] = table.read_column(name, "dates" if fitted.is_date[index] else "numbers")
            continue
        levels = fitted.get_levels(index) or ()
        matches = {normalize_label(level): level for level in levels}
        if len(matches) < len(levels):
            raise ValueError(
                f"The fit's column {name!r} has levels that differ only in case, spacing or a "
                "final dot, which the command line can't tell apart. Use gpppl.predict in Python."
            )
        labels = table.read_column(name, "text")
        matched = [matches.get(normalize_label(label), label) for label in labels]
        columns[name] = pd.Series(matched, labels.index, dtype=object).where(labels.notna())
    return pd.DataFrame(columns)
