"""Small real data sets that come with the package. Their credits are in data/README.md."""

from importlib.resources import files

import pandas as pd

NAMES = ("co2", "nile", "penguins", "sunspots")


def load_dataset(name: str) -> pd.DataFrame:
    """Load a bundled data set.

    Parameters
    ----------
    name : str
        - "co2": monthly carbon dioxide at Mauna Loa, 1958 to 2001 (`date`, `co2`).
        - "nile": the Nile's yearly flow at Aswan, 1871 to 1970 (`year`, `volume`).
        - "penguins": the `sex` of 333 penguins, with `bill_depth_mm`, `body_mass_g`, `species`
          and `island`.
        - "sunspots": the yearly sunspot number, 1700 to 2008 (`year`, `sunspots`).

    Returns
    -------
    DataFrame
        Its last column is the usual target.

    Examples
    --------
    >>> gpppl.load_dataset("nile").shape
    (100, 2)
    """
    if name not in NAMES:
        raise ValueError(f"There is no bundled data set {name!r}. They are {', '.join(NAMES)}.")
    with (files("gpppl") / "data" / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, parse_dates=["date"] if name == "co2" else False)
