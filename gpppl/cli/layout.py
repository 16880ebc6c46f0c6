"""Locate the header and the data rows in a text file or a worksheet."""

import csv
import io
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pandas as pd

from gpppl.inputs.columns import format_rows

type Row = Sequence[object]

SEPARATORS = "\t;|,"
MAX_HEADER_SEARCH_ROWS = 100
"""The header is searched for in this many rows at the top, not counting comment lines."""
MAX_COLUMN_COUNT = 20_000
"""Above the 16,384 columns of an Excel worksheet."""
_COMMENT_PREFIX = re.compile(r"\s*(?:#+|%+(?!\S))\s*")


class Header(NamedTuple):
    """A candidate header row. The first two fields rank candidates."""

    match_count: int
    """The number of expected column names in the row."""
    name_count: int
    row_index: int


def normalize_name(name: object) -> str:
    """Return the lookup key of a column name, ignoring case, spacing and a comment prefix."""
    key = " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())
    return key.lstrip("# ") or key


def check_column_count(column_count: int) -> None:
    """Raise `ValueError` if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise ValueError(
            f"The table has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. "
            "It needs a row per observation and a column per variable."
        )


def _is_comment(row: Row) -> bool:
    return bool(row) and _COMMENT_PREFIX.match(str(row[0])) is not None


def _take_top_rows(rows: Iterable[Row]) -> Iterator[Row]:
    row_count = 0
    for row in rows:
        check_column_count(len(row))
        yield row
        row_count += not _is_comment(row)
        if row_count == MAX_HEADER_SEARCH_ROWS:
            return


def find_header(rows: Iterable[Row], expected_columns: Sequence[str]) -> Header:
    """Return the first row with the most `expected_columns`. Ties go to the most names."""
    keys = set(map(normalize_name, expected_columns))
    best = Header(0, 0, 0)
    # Splitting at the wrong separator can exceed the csv module's field size limit.
    with suppress(csv.Error):
        for row_index, row in enumerate(_take_top_rows(rows)):
            names = [key for key in map(normalize_name, row) if key]
            # Numbers don't count, or decimal commas would make a row of data the widest.
            name_count = sum(bool(re.search(r"[^\W\d]", name)) for name in names)
            header = Header(len(keys.intersection(names)), name_count, row_index)
            if header[:2] > best[:2]:
                best = header
    return best


def _parse_rows(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    def prepare_line(line: str) -> str:
        if separator == " ":
            line = line.replace("\t", " ").strip()
        if '"' in line and line.startswith("# "):
            try:
                next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                # The quotes in a comment are prose, and need not be balanced.
                return line.replace('"', "")
        return line

    lines = map(prepare_line, io.StringIO(text))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _remove_comment_prefix(row: Row) -> list[str]:
    cells = list(map(str, row))
    if _is_comment(row):
        cells[0] = cells[0].lstrip("#%")
        return cells if cells[0] else cells[1:]
    return cells


def _find_space_separated_header(
    text: str, expected_columns: Sequence[str], separator: str, delimited: Header
) -> Header | None:
    """Return the header of space-separated text, or None if `separator` fits better."""
    try:
        rows = list(_take_top_rows(_parse_rows(text, " ")))
    except csv.Error:
        return None
    data_rows = [row for row in rows if row and not _is_comment(row)]
    if not data_rows or (width := statistics.mode(map(len, data_rows[::-1]))) < 2:
        return None
    keys = set(map(normalize_name, expected_columns))
    scores = {}
    for row_index, row in enumerate(rows):
        names = list(map(normalize_name, _remove_comment_prefix(row)))
        # Prose in a comment may mention a column. The header is the last such line.
        priority = row_index if _is_comment(row) else -row_index
        scores[row_index] = len(keys.intersection(names)), len(names) == width, priority
    row_index = max(scores, key=scores.__getitem__)
    match_count, is_aligned, _ = scores[row_index]
    is_delimited = text.count(separator) >= text.count("\n") / 2 and delimited.name_count > 1
    if match_count > delimited.match_count:
        is_better = is_aligned or not is_delimited
    else:
        is_better = match_count == delimited.match_count and is_aligned and not is_delimited
    return Header(match_count, width, row_index) if is_better else None


def split_text(text: str, expected_columns: Sequence[str]) -> tuple[list[list[str]], int, str]:
    """Return the rows of cells, the index of the header row, and the separator."""
    headers = {mark: find_header(_parse_rows(text, mark), expected_columns) for mark in SEPARATORS}
    separator = max(headers, key=lambda mark: headers[mark][:2])
    header = headers[separator]
    if space_separated_header := _find_space_separated_header(
        text, expected_columns, separator, header
    ):
        separator = " "
        header = space_separated_header
    rows: list[list[str]] = []
    try:
        rows.extend(_parse_rows(text, separator, strict=True))
    except csv.Error as error:
        raise ValueError(f"Row {len(rows) + 1} has a stray or unclosed quote: {error}.") from None
    if separator == " ":
        rows[header.row_index] = _remove_comment_prefix(rows[header.row_index])
    return rows, header.row_index, separator


def extract_cells(
    rows: Sequence[Row], header_index: int, expected_columns: Sequence[str], separator: str | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells below the header, indexed by row number, and notes on skipped rows."""
    rows_by_number = {
        n: row for n, row in enumerate(rows, 1) if any(str(cell).strip() for cell in row)
    }
    if not rows_by_number:
        return pd.DataFrame(), []
    header_number = max(header_index + 1, next(iter(rows_by_number)))
    names = [str(cell).strip() for cell in rows_by_number[header_number]]
    body = {number: row for number, row in rows_by_number.items() if number > header_number}
    notes = []
    if title_rows := [number for number in rows_by_number if number < header_number]:
        notes.append(f"Left out {format_rows(title_rows)}, above the column names.")
    comment_rows = [
        number
        for number, row in body.items()
        if _is_comment(row) and (separator == " " or re.match(r"# +\D", str(row[0])))
    ]
    if comment_rows:
        notes.append(f"Left out the comments in {format_rows(comment_rows)}.")
    for number in comment_rows:
        del body[number]
    if not set(map(normalize_name, names)).isdisjoint(map(normalize_name, expected_columns)):
        _check_row_lengths(body, len(names), separator)
    cells = pd.DataFrame(list(body.values()), list(body), dtype=object)
    return cells.reindex(columns=range(len(names))).set_axis(names, axis=1), notes


def _check_row_lengths(rows: dict[int, Row], column_count: int, separator: str | None) -> None:
    for number, row in rows.items():
        if len(row) > column_count and any(str(cell).strip() for cell in row[column_count:]):
            advice = "A cell that holds the separator must be in quotes."
        elif len(row) < column_count and separator == " ":
            advice = "In space-separated text, a missing value must be written as NA."
        else:
            continue
        raise ValueError(
            f"Row {number} has {len(row)} cells, under {column_count} column names. {advice}"
        )
