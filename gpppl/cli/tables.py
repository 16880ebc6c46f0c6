"""Read a table from a CSV, TSV, Excel or Parquet file, and format tables as CSV."""

import difflib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, Self

import pandas as pd
from pyarrow import parquet

from gpppl.cli.cells import (
    convert_serial_dates,
    detect_day_first,
    detect_decimal_marks,
    infer_column_kind,
    read_dates,
    read_labels,
    read_numbers,
)
from gpppl.cli.exclusions import find_missing_value_code, find_summary_rows
from gpppl.cli.layout import (
    Row,
    check_column_count,
    extract_cells,
    find_header,
    normalize_name,
    split_text,
)
from gpppl.inputs.columns import format_rows

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class ParseOptions:
    """The command-line options that override format detection."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    missing_codes: Sequence[str] = ()


@dataclass(frozen=True)
class TableFormat:
    """The format of a fitted table, which resolves ambiguous cells in later tables."""

    separator: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    missing_codes: Sequence[str] = ()

    def to_json(self) -> str:
        """Serialize the format. The keys are part of the saved format."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Deserialize the result of `to_json`."""
        return cls(**json.loads(text))


@dataclass
class Table:
    """Unparsed cells, indexed by the row number that a spreadsheet displays."""

    cells: pd.DataFrame
    parse_options: ParseOptions = ParseOptions()
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    """Messages for the user about excluded rows and columns."""
    fitted_format: TableFormat = TableFormat()

    def resolve_column_name(self, name: str) -> str:
        """Return the column name that matches `name`, ignoring case and spacing."""
        return name if self._name_counts[name] == 1 else find_column(name, list(self.cells.columns))

    def infer_kind(self, name: str) -> str:
        """Return the majority cell type of column `name`. See `infer_column_kind`."""
        return infer_column_kind(self._get_column(name))

    def read_column(self, name: str, kind: str | None = None) -> pd.Series:
        """Parse column `name` as `kind`: 'numbers', 'dates' or 'text'. None infers the kind."""
        column = self._get_column(name)
        inferred_kind = infer_column_kind(column)
        if inferred_kind == "numbers" and kind in (None, "dates"):
            numbers = self._read_numbers(column)
            if (dates := convert_serial_dates(numbers)) is not None:
                self.notes.append(f"Read {column.name!r} as a spreadsheet's day numbers.")
                return dates
            if kind is None:
                return numbers
        if (kind or inferred_kind) == "dates":
            return read_dates(column, self._resolve_day_first(column))
        if (kind or inferred_kind) == "text":
            return read_labels(column)
        return self._read_numbers(column)

    def infer_format(self, names: Sequence[str]) -> TableFormat:
        """Return the format from `parse_options`, or else from the columns `names`."""
        date_columns = [
            self._get_column(name) for name in names if self.infer_kind(name) == "dates"
        ]
        orders = set(map(self._resolve_day_first, date_columns)) - {None}
        marks = self._decimal_marks
        return TableFormat(
            self.separator,
            self.parse_options.decimal or (next(iter(marks)) if len(marks) == 1 else None),
            orders.pop() if len(orders) == 1 else None,
            self.parse_options.missing_codes,
        )

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(self.cells.columns)

    @property
    def _missing_codes(self) -> list[str]:
        codes = *self.parse_options.missing_codes, *self.fitted_format.missing_codes
        return [code.strip().casefold() for code in codes]

    def _get_column(self, name: str) -> pd.Series:
        column = self.cells[self.resolve_column_name(name)]
        # "none" declares that there are no codes. As a label it stays a label.
        if codes := set(self._missing_codes) - {"none"}:
            return column.mask(column.astype(str).str.strip().str.casefold().isin(codes))
        return column

    def _read_numbers(self, column: pd.Series) -> pd.Series:
        numbers = read_numbers(column, self._resolve_decimal_mark)
        for text in self._missing_codes:
            with suppress(ValueError):
                numbers = numbers.mask(numbers == float(text.replace(",", ".")))
        if "none" in self._missing_codes or (code := find_missing_value_code(numbers)) is None:
            return numbers
        rows = format_rows(numbers.index[numbers == code])
        value = repr(code).removesuffix(".0")
        raise ValueError(
            f"Column {column.name!r} has {value} in {rows}, which looks like a missing-value code. "
            f"Give --missing {value} to leave such rows out, or --missing none if it is data."
        )

    def _resolve_day_first(self, column: pd.Series) -> bool | None:
        orders = (
            self.parse_options.day_first,
            detect_day_first(column),
            self.fitted_format.day_first,
        )
        return next((order for order in orders if order is not None), None)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks that at least one column determines unambiguously."""
        columns = (
            column for _, column in self.cells.items() if infer_column_kind(column) == "numbers"
        )
        return {marks.pop() for marks in map(detect_decimal_marks, columns) if len(marks) == 1}

    def _resolve_decimal_mark(self, cell: str) -> str | None:
        if self.parse_options.decimal:
            return self.parse_options.decimal
        if self._decimal_marks:
            return next(iter(self._decimal_marks)) if len(self._decimal_marks) == 1 else None
        fitted = self.fitted_format
        separator = self.separator or self.fitted_format.separator
        if fitted.decimal and (separator == fitted.separator or separator not in (",", ";")):
            return fitted.decimal
        # A semicolon separator suggests a locale in which 1.234 means 1234.
        return "." if "." in cell and separator != ";" and fitted.decimal != "," else None

    def drop_incomplete_rows(self, columns: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with no missing value, and record the dropped rows in `notes`."""
        missing = columns.isna()
        if incomplete_count := missing.any(axis=1).sum():
            locations = "; ".join(
                f"{name!r} in {format_rows(is_missing.index[is_missing])}"
                for name, is_missing in missing.items()
                if is_missing.any()
            )
            if incomplete_count == len(columns):
                raise ValueError(f"Every row has a missing value: {locations}.")
            self.notes.append(
                f"Left out {incomplete_count} of {len(columns)} rows with no value: {locations}."
            )
        return columns.dropna()


def find_column(name: str, names: Sequence[str]) -> str:
    """Return the element of `names` that equals `name`, or else matches it after normalization."""
    key = normalize_name(name)
    matches = [n for n in names if n == name] or [n for n in names if normalize_name(n) == key]
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are named {name!r}. Rename all but one.")
    if not matches:
        suggestions = difflib.get_close_matches(name, names, n=1)
        name_list = ", ".join(map(repr, names[:20])) + ", …" * (len(names) > 20)
        hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
        raise ValueError(f"There is no column {name!r}. The columns are {name_list}.{hint}")
    return matches[0]


def read_table(
    path: str | Path, expected_columns: Sequence[str], parse_options: ParseOptions = ParseOptions()
) -> Table:
    """Read the table in `path`. Its header is the row that contains `expected_columns`."""
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix in (".parquet", ".pq"):
        check_column_count(len(_read_binary(parquet.read_schema, path, "Parquet")))
        table = convert_frame(_read_binary(pd.read_parquet, path, "Parquet"))
    elif suffix in SPREADSHEET_SUFFIXES:
        rows = _read_sheet(path, expected_columns, parse_options.sheet)
        table = _build_table(
            rows, find_header(rows, expected_columns).row_index, expected_columns, separator=None
        )
    else:
        table = _read_text(path, expected_columns, parse_options.encoding)
    if table.cells.empty:
        raise ValueError(f"{path.name} has no rows of data.")
    table.parse_options = parse_options
    return table


def convert_frame(frame: pd.DataFrame) -> Table:
    """Convert `frame` to a `Table`. A named or datetime index becomes a column."""
    if any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    return Table(frame.rename(columns=str).set_axis(range(1, len(frame) + 1)))


def _read_binary[T](read: Callable[[BinaryIO], T], path: Path, format_name: str) -> T:
    with path.open("rb") as file:
        try:
            return read(file)
        except Exception as error:  # Each reader raises different exception types.
            raise ValueError(f"{path.name} can't be read as {format_name}: {error}") from error


def _read_sheet(
    path: Path, expected_columns: Sequence[str], name: str | None
) -> list[list[object]]:
    read_workbook = partial(
        pd.read_excel,
        engine="calamine",
        sheet_name=None,
        header=None,
        dtype=object,
        na_filter=False,
    )
    frames = _read_binary(read_workbook, path, "a spreadsheet")
    sheets = {title: frame.fillna("").to_numpy().tolist() for title, frame in frames.items()}
    if name is not None:
        if name not in sheets:
            raise ValueError(f"{path.name} has no sheet {name!r}, only {list(sheets)}.")
        return sheets[name]
    scores = {title: find_header(rows, expected_columns)[:2] for title, rows in sheets.items()}
    best = max(scores, key=scores.__getitem__)
    if len(tied := [title for title in scores if 0 < scores[title][0] == scores[best][0]]) > 1:
        raise ValueError(f"The sheets {tied} all have these columns. Choose one with --sheet.")
    return sheets[best]


def _read_text(path: Path, expected_columns: Sequence[str], encoding: str) -> Table:
    try:
        text = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text ({error}). Save it as "
            "UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    text = re.sub(r"^```\w*$", "", text, flags=re.MULTILINE)
    rows, header_index, separator = split_text(text, expected_columns)
    return _build_table(rows, header_index, expected_columns, separator)


def _build_table(
    rows: Sequence[Row], header_index: int, expected_columns: Sequence[str], separator: str | None
) -> Table:
    cells, notes = extract_cells(rows, header_index, expected_columns, separator)
    if len(cells) > 1 and len(summary_rows := find_summary_rows(cells)):
        notes.append(f"Left out the totals or means in {format_rows(summary_rows)}.")
        cells = cells.drop(summary_rows)
    return Table(cells, separator=separator if cells.shape[1] > 1 else None, notes=notes)


def format_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV, escaping strings that a spreadsheet would evaluate as formulas."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]|[\t\r]", cell) else cell

    escaped = table.apply(
        lambda column: column if column.dtype.kind in "fiubM" else column.map(escape_formula)
    )
    return escaped.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n")
