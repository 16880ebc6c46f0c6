import csv
import io

import pandas as pd
import pytest

from gpppl.cli.tables import ParseOptions, format_csv, read_table

CLEAN = "date,dose,y\n2020-01-15,1.5,1315.25\n2020-02-03,-2,7.5\n2020-03-04,0.25,8\n"
EXPECTED = pd.DataFrame(
    {
        "date": pd.to_datetime(["2020-01-15", "2020-02-03", "2020-03-04"]).as_unit("us"),
        "dose": [1.5, -2, 0.25],
        "y": [1315.25, 7.5, 8],
    }
)


def read_complete_rows(path, names=("date", "dose", "y"), **parse_options):
    table = read_table(path, names, ParseOptions(**parse_options))
    rows = table.drop_incomplete_rows(
        pd.DataFrame({name: table.read_column(name) for name in names})
    )
    return rows.reset_index(drop=True), table.notes


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return tmp_path / "t.csv"

    return write_text


def replace_dates(*dates):
    text = CLEAN
    for old, new in zip(("2020-01-15", "2020-02-03", "2020-03-04"), dates, strict=False):
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("dose", "DOSE"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1315", "1.315"),
        CLEAN.replace("1315.25", '"1,315.25"').replace(",-2,", ",−2,"),
        CLEAN.replace("1315", "1\xa0315").replace(",-2,", ",(2),"),
        "Dose, by date\nExported,2021-01-01\n\n" + CLEAN.replace("\n", ",\n\n") + ",,\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN + "Total,-0.25,1330.75\n",
        replace_dates("15/01/2020", "03/02/2020", "04/03/2020"),
        replace_dates("1/15/2020 0:00", "2/3/2020 12:00 AM", "3/4/2020"),
        replace_dates("15.01.2020", "3 Feb 2020", '"March 4, 2020"'),
        replace_dates("43845", "43864", "43894"),
        replace_dates("20200115", "20200203", "20200304"),
        replace_dates("2020/01/15", "2020-02-03T01:00+01:00", "2020-03-04 00:00:00Z"),
    ],
)
def test_read_table_parses_equivalent_formats(write_csv, text):
    pd.testing.assert_frame_equal(read_complete_rows(write_csv(text))[0], EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("7.5", "about 7"), "Row 3, column 'y': 'about 7'"),
        ("Title\n\n" + CLEAN.replace("7.5", "#DIV/0!"), "Row 5, column 'y': '#DIV/0!'"),
        (CLEAN.replace("7.5", "inf"), "Row 3, column 'y': 'inf'"),
        (CLEAN.replace("7.5", "7,5"), "Row 3 has 4 cells, under 3"),
        (CLEAN.replace("7.5", '"7.5'), "Row 3 has a stray or unclosed quote"),
        (replace_dates("2020-13-01"), "Row 2, column 'date': '2020-13-01' is not a date"),
        (replace_dates("2020-02-30"), "'2020-02-30' is not a date"),
        (replace_dates("15/01/2020", "02/13/2020", "16/01/2020"), "Row 3.*is not a date"),
        (replace_dates("15/01/58"), "doesn't give the century"),
        (CLEAN.replace("dose", "does"), "no column 'dose'.*Did you mean 'does'"),
        (CLEAN.replace("y\n", "y,y\n"), "2 columns are named 'y'"),
        ("date,dose,y\n", "no rows of data"),
        ("", "no rows of data"),
    ],
)
def test_read_table_reports_invalid_content(write_csv, text, message):
    with pytest.raises(ValueError, match=message):
        read_complete_rows(write_csv(text))


def test_ambiguous_cells_require_option(write_csv):
    path = write_csv("date;y\n01/02/2020;1.234\n")
    with pytest.raises(ValueError, match=r"Row 2.*--dates"):
        read_complete_rows(path, ["date"])
    with pytest.raises(ValueError, match=r"1\.234 or 1234.*--decimal"):
        read_complete_rows(path, ["y"])
    row = read_complete_rows(path, ["date", "y"], day_first=True, decimal=",")[0].iloc[0]
    assert row.tolist() == [pd.Timestamp("2020-02-01"), 1234]
    row = read_complete_rows(path, ["date", "y"], day_first=False, decimal=".")[0].iloc[0]
    assert row.tolist() == [pd.Timestamp("2020-01-02"), 1.234]


def test_decimal_mark_is_inferred_from_other_column(write_csv):
    assert read_complete_rows(write_csv("x;y\n0,5;1.234\n"), ["y"])[0].y[0] == 1234


def test_read_table_parses_single_column_with_decimal_commas(write_csv):
    assert read_complete_rows(write_csv("x\n1,5\n2,25\n"), ["x"])[0].x.tolist() == [1.5, 2.25]


def test_non_utf8_file_requires_encoding_option(write_csv):
    path = write_csv("größe\n1\n", "cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        read_complete_rows(path, ["größe"])
    assert read_complete_rows(path, ["größe"], encoding="cp1252")[0].shape == (1, 1)


def test_drop_incomplete_rows_reports_missing_values(write_csv):
    rows, notes = read_complete_rows(write_csv(CLEAN.replace("1315.25", "n/a").replace("0.25", "")))
    assert rows.y.tolist() == [7.5]
    assert notes == ["Left out 2 of 3 rows with no value: 'dose' in row 4; 'y' in row 2."]


def test_read_labels_keeps_none_and_merges_case(write_csv):
    rows, _ = read_complete_rows(write_csv("y\nNone\nSevere\n severe\nNA\nSevere.\n"), ["y"])
    assert rows.y.tolist() == ["None", "Severe", "Severe", "Severe"]


def test_read_table_parses_parquet_date_index(tmp_path):
    EXPECTED.set_index("date").to_parquet(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(read_complete_rows(tmp_path / "t.parquet")[0], EXPECTED)


def test_read_table_parses_excel_with_cover_sheet_title_and_text_number(tmp_path):
    path = tmp_path / "t.XLSX"
    with pd.ExcelWriter(path, engine="openpyxl") as workbook:
        pd.DataFrame({"About": ["a trial"]}).to_excel(workbook, sheet_name="Cover")
        cells = EXPECTED.assign(dose=["1,5", -2, 0.25])
        cells.to_excel(workbook, sheet_name="Data", startrow=2, startcol=1, index=False)
        workbook.sheets["Data"]["A1"] = "Results"
    rows, notes = read_complete_rows(path)
    pd.testing.assert_frame_equal(rows, EXPECTED)
    assert notes == ["Left out row 1, above the column names."]
    assert read_table(path, ["y"]).cells.index.tolist() == [4, 5, 6]


def test_two_matching_sheets_require_sheet_option(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        EXPECTED.to_excel(workbook, sheet_name="A")
        EXPECTED[1:].to_excel(workbook, sheet_name="B")
    with pytest.raises(ValueError, match="--sheet"):
        read_complete_rows(tmp_path / "t.xlsx")
    assert len(read_complete_rows(tmp_path / "t.xlsx", sheet="B")[0]) == 2


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_read_table_reports_corrupt_file(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match=f"{name} can't be read as"):
        read_complete_rows(tmp_path / name)


def test_format_csv_escapes_formulas():
    table = pd.DataFrame({"=A1": ["@SUM(A1)", "-x", "plain"], "y": [-1.5, 2, 3]})
    assert list(csv.reader(io.StringIO(format_csv(table)))) == [
        ["'=A1", "y"],
        ["'@SUM(A1)", "-1.5"],
        ["'-x", "2.0"],
        ["plain", "3.0"],
    ]
