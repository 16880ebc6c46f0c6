"""Longitude and latitude as points in space, between which every radial kernel is valid.

The distance is the chord. It is below the great-circle distance by 0.1% at 1,000 km.
"""

import numpy as np

from gpppl.inputs.frames import Inputs
from gpppl.kernels.pairs import ColumnIndices, Pairs
from gpppl.utils.types import Array

EARTH_RADIUS = 6371.0088
"""The mean radius, in kilometres."""
SPACE_COLUMNS = (0, 1, 2)
_MAX_LONGITUDE = 360.0


def convert_to_space(degrees: Array) -> Array:
    """Convert rows of (longitude, latitude) to rows of (x, y, z) in kilometres."""
    if (is_invalid := (abs(degrees) > (_MAX_LONGITUDE, 90.0)).any(axis=1)).any():
        longitude, latitude = degrees[is_invalid][0]
        raise ValueError(
            f"lonlat=True takes a longitude from -360 to 360 degrees and then a latitude from -90 "
            f"to 90, not ({longitude:g}, {latitude:g}). Set their order with active_dims=."
        )
    longitudes, latitudes = np.radians(degrees).T
    radii = EARTH_RADIUS * np.cos(latitudes)
    heights = EARTH_RADIUS * np.sin(latitudes)
    return np.column_stack([radii * np.cos(longitudes), radii * np.sin(longitudes), heights])


def project_pairs(pairs: Pairs, columns: ColumnIndices) -> Pairs:
    """Return the same pairs, with the `SPACE_COLUMNS` of these two columns as their inputs."""
    return pairs.get_or_compute(
        ("sphere", columns),
        lambda: pairs.map_points(lambda points: convert_to_space(points[:, columns])),
    )


def measure_spread(degrees: Array) -> float:
    """Return the sd in kilometres along one direction of the surface, for isotropic points."""
    return float(np.sqrt(convert_to_space(degrees).var(axis=0).sum() / 2))


def order_sphere_columns(columns: ColumnIndices, inputs: Inputs, owner: str) -> ColumnIndices:
    """Validate `columns`, and put the longitude first if their names tell which it is."""
    if len(columns) != 2:
        raise ValueError(
            f"{owner} with lonlat=True takes two columns, longitude and latitude, not "
            f"{len(columns)}. Choose them with active_dims=, and multiply by a kernel of the rest."
        )
    selected = inputs.select_columns(columns)
    selected.require_numbers(f"{owner} with lonlat=True")
    if any(selected.is_date):
        raise ValueError(f"{owner} with lonlat=True takes degrees, not dates.")
    first, second = (label.casefold() for label in selected.labels)
    has_latitude_first = "lat" in first and "lat" not in second
    ordered = columns[::-1] if has_latitude_first else columns
    convert_to_space(inputs.values[:, ordered])
    return ordered
