import pytest

import gpppl


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("co2", 521, ["date", "co2"]),
        ("nile", 100, ["year", "volume"]),
        ("penguins", 333, ["bill_depth_mm", "body_mass_g", "species", "island", "sex"]),
        ("sunspots", 309, ["year", "sunspots"]),
    ],
)
def test_bundled_tables_have_no_missing_values(name, rows, columns):
    table = gpppl.load_dataset(name)
    assert list(table) == columns
    assert len(table.dropna()) == len(table) == rows


def test_bundled_values_match_published_statistics():
    assert gpppl.load_dataset("nile").volume.mean() == pytest.approx(919.35)
    assert gpppl.load_dataset("co2").date.dt.year.agg(["min", "max"]).tolist() == [1958, 2001]
    assert dict(gpppl.load_dataset("penguins").sex.value_counts()) == {"male": 168, "female": 165}


def test_load_dataset_lists_choices_on_unknown_name():
    with pytest.raises(ValueError, match="co2, nile"):
        gpppl.load_dataset("mcycle")
