"""The `gpppl fit` and `gpppl predict` commands. Results go to stdout, and status to stderr."""

import secrets
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import xarray as xr

import gpppl
from gpppl.cli import output_directory
from gpppl.cli.expressions import parse_kernel
from gpppl.cli.input_columns import read_fit_inputs, read_new_inputs
from gpppl.cli.layout import normalize_name
from gpppl.cli.models import (
    build_models,
    choose_model_builder,
    get_row_columns,
    read_row_column,
    read_target,
)
from gpppl.cli.prior_expressions import parse_priors
from gpppl.cli.tables import ParseOptions, Table, TableFormat, convert_frame, format_csv, read_table
from gpppl.inputs import datasets
from gpppl.inputs.columns import NAIVE, format_rows
from gpppl.presets.outputs import remove_output_column
from gpppl.presets.row_values import DATA_NAMES, RowValues, require_valid_values
from gpppl.presets.specification import ModelSpecification, load_specification
from gpppl.utils.environment import pause_garbage_collection
from gpppl.utils.progress import log_progress

TABLE_FORMAT_ATTRIBUTE = "gpppl_table_format"
"""The root attribute of a saved fit that holds its `TableFormat`. Older fits have none."""


def _print_status(text: str) -> None:
    print(text, file=sys.stderr)


def _open_table(options: Namespace, expected_columns: list[str]) -> Table:
    decimal = {"point": ".", "comma": ","}.get(options.decimal)
    day_first = options.dates and options.dates == "day-first"
    parse_options = ParseOptions(
        options.encoding, decimal, day_first, options.sheet, options.missing
    )
    if options.table in datasets.NAMES and not Path(options.table).is_file():
        table = convert_frame(datasets.load_dataset(options.table))
        return replace(table, parse_options=parse_options)
    return read_table(options.table, expected_columns, parse_options)


def _read_data(
    table: Table, options: Namespace
) -> tuple[pd.DataFrame, pd.Series | pd.DataFrame, dict[str, pd.Series]]:
    """Return the inputs, the target and the per-row arguments, in the rows that have them all.

    Several targets are a DataFrame, which keeps their missing values.
    """
    targets = list(dict.fromkeys(map(table.resolve_column_name, options.target)))
    row_columns = {
        argument: table.resolve_column_name(name)
        for argument, name in get_row_columns(options).items()
    }
    if shared := set(targets) & set(row_columns.values()):
        raise ValueError(f"{min(shared)!r} can't be both the target and a per-row value.")
    inputs = read_fit_inputs(table, options, targets, row_columns.values())
    columns = {
        name: read_row_column(table, argument, name) for argument, name in row_columns.items()
    }
    columns |= inputs
    if len(targets) == 1:
        columns[targets[0]] = read_target(table, targets[0], options)
    rows = table.drop_incomplete_rows(pd.DataFrame(columns))
    row_arguments = {argument: rows[name] for argument, name in row_columns.items()}
    if len(targets) == 1:
        return rows[list(inputs)], rows[targets[0]], row_arguments
    outputs = pd.DataFrame({name: table.read_column(name, "numbers") for name in targets})
    return rows[list(inputs)], outputs.loc[rows.index], row_arguments


def run_fit(options: Namespace) -> None:
    """Fit and save a model per kernel expression, then compare them and write the report."""
    directory = output_directory.choose_output_directory(options.out, options.overwrite)
    priors = parse_priors(options.prior)
    row_names = get_row_columns(options).values()
    table = _open_table(options, [*options.target, *(options.inputs or ()), *row_names])
    X, y, row_arguments = _read_data(table, options)
    names = [" ".join(expression.split()) for expression in options.kernel or ["Matern52"]]
    kernels = {name: parse_kernel(name, X) for name in names}
    build_model, likelihood = choose_model_builder(y, row_arguments, options)
    if options.noise_kernel is not None:
        build_model = partial(build_model, sigma=parse_kernel(options.noise_kernel, X))
    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    for note in table.notes:
        print(note)
    target_list = ", ".join(map(repr, pd.DataFrame(y)))
    print(
        f"Fitting {target_list} to {', '.join(map(repr, X))} in {len(X):,} rows, "
        f"with the {likelihood} likelihood and seed {seed}.",
        flush=True,
    )
    models = build_models(build_model, X, kernels, priors)
    table_format = table.infer_format(list(X)).to_json()
    fits = {}
    writer = output_directory.FitWriter(directory, options.overwrite)
    for name, model in models.items():
        _print_status(f"Sampling {name}")
        idata = gpppl.sample(options.draws, model=model, random_seed=seed)
        if idata["posterior"].sizes["draw"] < options.draws:
            raise KeyboardInterrupt
        idata.attrs[TABLE_FORMAT_ATTRIBUTE] = table_format
        fits[name] = idata
        _print_status(f"Saved {writer.save_fit(name, idata)}")
    directory = writer.commit_fits()
    _write_results(fits, directory, [f"Read from {Path(options.table).name}.", *table.notes])


def _write_results(fits: dict[str, xr.DataTree], directory: Path, notes: list[str]) -> None:
    import matplotlib

    matplotlib.use("Agg")
    with pause_garbage_collection():
        from gpppl.reporting.findings import Findings
        from gpppl.reporting.page import fix_layout
        from gpppl.reporting.report import write_report
        from gpppl.reporting.terminal import format_findings

    _print_status("Checking the draws and the fit")
    findings = Findings(fits)
    output_directory.write_index(directory, list(fits), findings.best)
    print(f"\n{format_findings(findings)}", flush=True)

    _print_status("Writing the report")
    (directory / output_directory.COMPARISON_FILENAME).write_text(
        format_csv(findings.comparison.reset_index(names="model")), "utf-8"
    )
    plot_path = directory / output_directory.PLOT_FILENAME
    report_path = directory / output_directory.REPORT_FILENAME
    with log_progress("Plotting the fit"):
        fix_layout(findings.leader.fit_figure).savefig(plot_path, dpi=130)
    write_report(findings, report_path, notes=notes)
    print(f"\nPlot: {plot_path}\nReport: {report_path}")


def _check_time_zone(table: Table, dates: pd.Series, fitted_zone: str) -> None:
    """Note the zone in which `gpppl.predict` will read naive dates, or raise if there is none."""
    has_zone = dates.iloc[0].tzinfo is not None
    if has_zone and fitted_zone == NAIVE:
        raise ValueError(
            f"Column {dates.name!r} has a time zone, but the fitted dates have none. "
            "Write the dates in the same local time, without a zone."
        )
    if has_zone or fitted_zone == NAIVE:
        return
    try:
        dates.dt.tz_localize(fitted_zone)
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"Column {dates.name!r} has no time zone, and is ambiguous in that of the fit "
            f"({fitted_zone}). Add an offset to each date, as in 2024-01-31 12:00+01:00."
        ) from error
    table.notes.append(f"Read {dates.name!r} in the fit's time zone, {fitted_zone}.")


def _read_new_row_values(table: Table, rows: RowValues) -> dict[str, pd.Series]:
    """Read the exposure, trials and weights from the fitted columns, where the table has those."""
    data = {}
    column_keys = set(map(normalize_name, table.cells.columns))
    for argument in (name for name in DATA_NAMES if name in rows.arrays):
        name = rows.column_names.get(argument, argument)
        if normalize_name(name) in column_keys:
            data[argument] = table.read_column(name, "numbers").rename(name)
            values = data[argument].dropna()
            require_valid_values(argument, values.to_numpy(), values.index)
        else:
            table.notes.append(f"The table has no column {name!r}, so {argument} is 1.")
    return data


def _describe_columns(specification: ModelSpecification, options: Namespace) -> str:
    if specification.labels and len(specification.labels) == 2:
        return f" p is the probability of {specification.labels[1]!r}."
    if specification.rows.censored is None:
        return ""
    advice = " --survival-at gives survival probabilities." * (not options.survival_at)
    return f" y is the uncensored value.{advice}"


def run_predict(options: Namespace) -> None:
    """Print a saved fit's predictions for the rows of `options.table` as CSV."""
    name, idata = output_directory.read_fit(Path(options.directory), options.model)
    if (specification := load_specification(idata)) is None:
        raise ValueError(f"{name} doesn't carry its model. In Python, give gpppl.predict model=.")
    inputs = specification.inputs
    if specification.has_outputs:
        inputs = remove_output_column(inputs)
    labels = inputs.labels
    table = _open_table(options, labels)
    table.fitted_format = TableFormat.from_json(idata.attrs.get(TABLE_FORMAT_ATTRIBUTE, "{}"))
    X = read_new_inputs(table, inputs)
    data = _read_new_row_values(table, specification.rows)
    for column in data.values():
        X[column.name] = column
    if len(incomplete_rows := X.index[X.isna().any(axis=1)]):
        table.notes.append(
            f"No prediction for {len(incomplete_rows)} of {len(X)} rows, "
            f"which lack an input: {format_rows(incomplete_rows)}."
        )
    complete_inputs = X.dropna()[labels].set_axis(inputs.names or range(len(labels)), axis=1)
    if complete_inputs.empty:
        raise ValueError(f"Every row lacks one of the inputs {list(X)}.")
    for label, fitted_zone in zip(labels, inputs.time_zones, strict=False):
        if fitted_zone is not None:
            _check_time_zone(table, X[label].dropna(), fitted_zone)
    predictions = gpppl.predict(
        idata,
        complete_inputs,
        data={argument: column.loc[complete_inputs.index] for argument, column in data.items()},
        ci_prob=options.ci_prob,
        survival_at=options.survival_at,
    )
    label_note = _describe_columns(specification, options)
    _print_status("\n".join([*table.notes, f"Predicted with {name}.{label_note}"]))
    X = X.convert_dtypes().rename(
        columns={label: f"{label}_input" for label in X if label in predictions}
    )
    sys.stdout.write(format_csv(pd.concat([X, predictions], axis=1)))
