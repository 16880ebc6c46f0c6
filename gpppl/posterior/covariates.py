"""The inputs of a fit's GPs, with a value for each observed row."""

from dataclasses import dataclass

import numpy as np

from gpppl.analysis.blocks import Block
from gpppl.inputs.frames import Inputs, convert_to_dates
from gpppl.kernels.categorical import find_level_columns
from gpppl.posterior.posterior_draws import PosteriorDraws
from gpppl.presets.outputs import get_outputs
from gpppl.utils.types import Array, IntArray


@dataclass(frozen=True, eq=False)
class Covariate:
    """One column of a GP's inputs."""

    inputs: Inputs
    column: int
    values: Array
    """The encoded value in each observed row."""
    is_categorical: bool
    """Whether the values are labels, or numbers that the kernel only compares for equality."""

    @property
    def label(self) -> str:
        return self.inputs.labels[self.column]

    @property
    def is_date(self) -> bool:
        return self.inputs.is_date[self.column]

    def format_value(self, value: float) -> str:
        """Return an encoded value in the user's units, to about 1% of the column's range."""
        if self.is_categorical:
            return str(self.inputs.decode_labels(self.column, np.array([value]))[0])
        extent = float(np.ptp(self.values))
        origin = self.inputs.get_encoding(self.column).origin
        if self.is_date:
            date = convert_to_dates(np.array([value + origin]))[0]
            return date.strftime("%Y-%m-%d" if extent > 10 else "%Y-%m-%d %H:%M")
        if origin:
            return str(origin + round(value))
        decimals = max(2 - int(np.floor(np.log10(extent or 1.0))), 0)
        return np.format_float_positional(round(value, decimals) + 0.0, trim="-")


def select_main_block(fit: PosteriorDraws, gp: str | None) -> Block:
    """Return the GP named `gp`. By default, it is the only one or a ready-made model's first."""
    return fit.get_gp_block(next(iter(fit.gps)) if gp is None and fit.specification else gp)


def split_outputs(fit: PosteriorDraws) -> dict[str, IntArray]:
    """Return the rows of each output of a ready-made model; nothing unless it has several."""
    if not (fit.specification and fit.specification.has_outputs):
        return {}
    inputs = fit.specification.inputs
    return {
        str(name): np.flatnonzero(inputs.values[:, -1] == code)
        for code, name in enumerate(get_outputs(inputs))
    }


def get_row_points(fit: PosteriorDraws, block: Block) -> Array | None:
    """Return a GP's inputs in each observed row, or None if they can't be paired with y."""
    index = block.index
    if len(index) != len(fit.y) and len(index) == fit.row_count:
        index = index[fit.observed_rows]
    if len(index) != len(fit.y):
        return None
    assert block.gp is not None
    return block.gp.definition.unique_inputs.points[index]


def list_covariates(fit: PosteriorDraws) -> list[Covariate]:
    """Return the distinct input columns that vary. GPs that don't match y's rows are left out."""
    covariates: list[Covariate] = []
    for block in fit.gps.values():
        if (points := get_row_points(fit, block)) is None:
            continue
        for covariate in list_block_covariates(fit, block, points):
            is_repeated = any(
                other.label == covariate.label and np.array_equal(other.values, covariate.values)
                for other in covariates
            )
            covariates += [] if is_repeated else [covariate]
    return covariates


def list_block_covariates(fit: PosteriorDraws, block: Block, points: Array) -> list[Covariate]:
    """Return the columns of one GP that vary among `points`."""
    inputs = fit.get_inputs(block)
    level_columns = find_level_columns(block.kernel, points.shape[1])
    return [
        Covariate(
            inputs, column, values, column in level_columns or bool(inputs.get_levels(column))
        )
        for column, values in enumerate(points.T)
        if np.ptp(values)
    ]
