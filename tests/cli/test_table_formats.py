"""Common file formats parse to the reference values, or raise an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from gpppl.cli import commands, main, tables
from gpppl.cli.layout import MAX_COLUMN_COUNT
from gpppl.cli.tables import ParseOptions, TableFormat, read_table

YEARS = list(range(1990, 1996))
LEVELS = [350.5, 351.25, 353.0, 354.5, 355.75, 357.0]
ROWS = [f"{year},{level}" for year, level in zip(YEARS, LEVELS, strict=True)]


@pytest.fixture
def write_table(tmp_path):
    def write_lines(*lines):
        (tmp_path / "table.csv").write_text("\n".join(lines) + "\n", "utf-8")
        return tmp_path / "table.csv"

    return write_lines


def read_fit_data(path, *arguments, target="level"):
    """Return the inputs, target and notes that `gpppl fit` would use."""
    options = main._parse_arguments(["fit", str(path), "--target", target, *arguments])
    table = commands._open_table(options, [target, *(options.inputs or ())])
    return *commands._read_data(table, options)[:2], " ".join(table.notes)


def assert_clean_values(path, *arguments):
    X, y, notes = read_fit_data(path, *arguments)
    assert X.to_numpy().tolist() == [[year] for year in YEARS]
    assert y.tolist() == LEVELS
    return notes


@pytest.mark.parametrize("zone", [" GMT+2", " UTC+02:00", "+02:00", " GMT+0200 (CEST)"])
@pytest.mark.parametrize("date", ["2024-06-15", "15.06.2024", "15 Jun 2024"])
def test_read_column_parses_named_offsets_as_east_of_utc(write_table, date, zone):
    (time,) = read_table(write_table("time", f"{date} 12:00{zone}"), ["time"]).read_column("time")
    assert time == pd.Timestamp("2024-06-15 10:00", tz="UTC")
    assert time.utcoffset() == pd.Timedelta(hours=2)


def test_read_column_keeps_offset_per_row(write_table):
    path = write_table("time", "2024-01-15 12:00 UTC-3:30", "2024-06-15 12:00 GMT")
    times = pd.to_datetime(read_table(path, ["time"]).read_column("time"), utc=True)
    assert times.dt.strftime("%H:%M").tolist() == ["15:30", "12:00"]
    path = write_table("time", "2024-01-15 12:00 UTC-3", "2024-06-15 12:00")
    with pytest.raises(ValueError, match=r"Row 3.*has no time zone"):
        read_table(path, ["time"]).read_column("time")


@pytest.mark.parametrize("code", ["-999.99", "-99", "9999", "-32768", "1e+20"])
def test_missing_value_code_requires_option(write_table, code):
    path = write_table("year,level", *ROWS, f"1996,{code}", f"1997,{code}")
    with pytest.raises(ValueError, match=r"'level' has .* in rows 8, 9") as raised:
        read_fit_data(path)
    assert f"--missing {code} " in str(raised.value)
    assert "2 of 8 rows" in assert_clean_values(path, "--missing", code)
    assert read_fit_data(path, "--missing", "none")[1].iloc[-1] == float(code)


def test_missing_value_codes_match_by_value_or_text(write_table):
    path = write_table("year,level", *ROWS, "1996,-999.00", "1997,-99", "LOST,358")
    with pytest.raises(ValueError, match="--missing -99 "):
        read_fit_data(path, "--missing", "-999", "--missing", "lost")
    assert_clean_values(path, "--missing", "-999", "--missing", "-99", "--missing", "lost")


@pytest.mark.parametrize(
    "values", [(20, 45, 70, 85, 99), (-99, -60, -5, 30, 80), (1, 2, 3, 4, 1000)]
)
def test_read_column_accepts_ordinary_extremes(write_table, values):
    assert tuple(read_table(write_table("y", *map(str, values)), ["y"]).read_column("y")) == values


@pytest.mark.parametrize("marker", ["***", "*****", ".."])
def test_read_column_treats_placeholders_as_missing(write_table, marker):
    assert "row 8" in assert_clean_values(write_table("year,level", *ROWS, f"1996,{marker}"))


@pytest.mark.parametrize(
    "header",
    [
        ["# year    level"],
        ['# Mean level, by year, at "Alpha", 3" deep', "#", "#year level"],
        [*["# the level"] * 150, "# year level"],
        ["Sea level record", "", "  year  level"],
        ["% year level", "% (AD) (ppm of air)"],
        ['"year" "level"'],
    ],
)
@pytest.mark.parametrize("spacing", ["     ", " \t "])
def test_read_table_parses_space_separated_text(write_table, header, spacing):
    assert_clean_values(write_table(*header, *(f"  {row.replace(',', spacing)} " for row in ROWS)))


def test_read_table_rejects_short_space_separated_row(write_table):
    path = write_table("# year level", *(row.replace(",", " ") for row in ROWS), "     358.0")
    with pytest.raises(ValueError, match=r"Row 8 has 1 cells.*NA"):
        read_fit_data(path)


def test_read_table_parses_commented_csv_header(write_table):
    assert_clean_values(write_table("# year,level", *ROWS[:3], "# new sensor", *ROWS[3:]))


@pytest.mark.parametrize("labels", [("Subtotal",) * 2, ("Total",) * 2, ("A Total", "Total B")])
@pytest.mark.parametrize("template", ["{},,{}", "{},1990,{}", ",{},{}"])
def test_read_table_excludes_and_reports_subtotals(write_table, labels, template):
    path = write_table(
        "site,year,level",
        template.format("Total", sum(LEVELS)),
        *(f"A,{row}" for row in ROWS[:3]),
        template.format(labels[0], sum(LEVELS[:3])),
        *(f"B,{row}" for row in ROWS[3:]),
        template.format(labels[1], sum(LEVELS[3:])),
    )
    assert "totals or means in rows 2, 6, 10" in assert_clean_values(path, "--inputs", "year")


def test_read_table_keeps_total_as_ordinary_label(write_table):
    labels = ["Total", "Partial", "Total", "Total knee", "Average", "Average"]
    lines = (f"{label},{row}" for label, row in zip(labels, ROWS, strict=True))
    assert_clean_values(write_table("type,year,level", *lines), "--inputs", "year")


@pytest.mark.parametrize(
    "name", ["id", "rownames", "Unnamed: 0", "PatientID", "site_id", "No.", "#"]
)
def test_default_inputs_exclude_row_identifiers(write_table, name):
    path = write_table(f"{name},year,level", *(f"{i},{row}" for i, row in enumerate(ROWS)))
    assert f"{name!r}, which identifies rows" in assert_clean_values(path)
    assert list(read_fit_data(path, "--inputs", name)[0]) == [name]


def test_default_inputs_include_names_similar_to_identifiers(write_table):
    lines = (f"{i},{i},{i / 4},{row}" for i, row in enumerate(ROWS))
    X, _, _ = read_fit_data(write_table("x,acid,index,year,level", *lines))
    assert list(X) == ["x", "acid", "index", "year"]


def test_booleans_parse_as_numeric_inputs_and_target_labels(write_table):
    path = write_table("treated,level", "TRUE,1", "FALSE,2", "true,3")
    assert read_fit_data(path)[0]["treated"].tolist() == [1, 0, 1]
    assert read_fit_data(path, target="treated")[1].tolist() == ["TRUE", "FALSE", "TRUE"]


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["12 High Street"] * 6, "has the same label in every row"),
        (["5th Avenue", *"ABCDE"], "identifies rows"),
        (["wet", "wet", "", "", "", ""], "is text and mostly empty"),
    ],
)
def test_default_inputs_exclude_uninformative_text(write_table, cells, reason):
    lines = (f"{cell},{row}" for cell, row in zip(cells, ROWS, strict=True))
    notes = assert_clean_values(write_table("street,year,level", *lines))
    assert f"'street', which {reason}" in notes


def test_default_inputs_merge_labels_by_case_and_spacing(write_table):
    cells = ["5th Avenue", "Park Row", " park  row", "PARK ROW ", "5TH AVENUE", "Park Row"]
    lines = (f"{cell},{row}" for cell, row in zip(cells, ROWS, strict=True))
    X, _, notes = read_fit_data(write_table("street,year,level", *lines))
    assert X["street"].value_counts().to_dict() == {"Park Row": 4, "5th Avenue": 2}
    assert "'street' as categorical, with 2 levels" in notes


@pytest.mark.parametrize(
    "arguments", [("--categorical", "Site_ID"), ("--kernel", "Indicator(active_dims=site_id)")]
)
def test_requested_identifier_is_categorical(write_table, arguments):
    lines = (f"{index % 2 + 7},{row}" for index, row in enumerate(ROWS))
    X, _, _ = read_fit_data(write_table("site_id,year,level", *lines), *arguments)
    assert list(X["site_id"].cat.categories) == ["7", "8"]


def test_table_infers_decimal_mark_once_per_column(write_table, monkeypatch):
    calls = []
    detect_marks = tables.detect_decimal_marks
    monkeypatch.setattr(
        tables, "detect_decimal_marks", lambda x: calls.append(x) or detect_marks(x)
    )
    names = [*(f"x{index}" for index in range(19)), "level"]
    X, _, _ = read_fit_data(write_table(",".join(names), *[",".join(["1.234"] * 20)] * 3))
    np.testing.assert_array_equal(X, np.full((3, 19), 1.234))
    assert len(calls) == 20


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_read_table_rejects_too_many_columns(write_table, separator):
    lines = (separator.join(f"{prefix}{i}" for i in range(100_000)) for prefix in ("x", "1"))
    with pytest.raises(ValueError, match=f"100,000 columns.*limit is {MAX_COLUMN_COUNT:,}"):
        read_table(write_table(*lines), ["x0"])


@pytest.mark.parametrize(
    ("fitted_lines", "lines", "expected"),
    [
        (["x;y", "1.000;27,13"], ["x", "8.500"], 8500),
        (["x;y", "1.000;27,13"], ["x", "8,500"], 8.5),
        (["x,y", "1000,27.13"], ["x", "8,500"], 8500),
        (["x;y", "1.000;27,13"], ["x;z", "8.500;0.5"], 8.5),
        (["x,y", "31/01/2024,1"], ["x", "01/02/2024"], pd.Timestamp("2024-02-01")),
        (["x,y", "01/31/2024,1"], ["x", "01/02/2024"], pd.Timestamp("2024-01-02")),
        (["x;y", "1.000;27,13"], ["x,z", "8.500,a"], None),
        (["x;y", "1000;27"], ["x", "8.500"], None),
    ],
)
def test_fitted_format_resolves_ambiguous_cells(write_table, fitted_lines, lines, expected):
    fitted_format = read_table(write_table(*fitted_lines), ["x"]).infer_format(["x"])
    table = read_table(write_table(*lines), ["x"], ParseOptions())
    table.fitted_format = TableFormat.from_json(fitted_format.to_json())
    if expected is None:
        with pytest.raises(ValueError, match="--decimal"):
            table.read_column("x")
    else:
        assert table.read_column("x").tolist() == [expected]
