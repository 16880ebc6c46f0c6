"""What a run stores of each draw, and the `DataTree` that is made from it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pytensor.graph import Variable

import gpppl
from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.analysis.variables import VariableMap
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on
from gpppl.presets.specification import GROUP, get_specification
from gpppl.solvers.base import CovarianceOperator
from gpppl.solvers.sums import split_weights
from gpppl.utils.arrays import iterate_chunks, select_spaced_indices
from gpppl.utils.errors import UnsupportedModelError, log
from gpppl.utils.types import (
    Array,
    IntArray,
    Rng,
)

MAX_STORED_ELEMENTS = 2**26
"""If all the draws of a GP have more elements than this, f is stored at `SUBSET_SIZE` rows."""
SUBSET_SIZE = 1000


class Trace:
    """Selects what to store of `draw_count` draws, and converts it to the model's variables."""

    def __init__(
        self, latent_model: LatentGaussianModel, var_names: Sequence[str] | None, draw_count: int
    ) -> None:
        self.latent_model = latent_model
        self.variables = VariableMap(latent_model)
        model = latent_model.model
        self.subsets: dict[Block, IntArray] = {}
        """The stored rows of each GP that is too large to store in full."""
        for block in self.variables.blocks:
            if block.gp is None:
                continue
            unique_inputs = block.gp.definition.unique_inputs
            row_count = len(unique_inputs.index)
            if draw_count * row_count > MAX_STORED_ELEMENTS and row_count > SUBSET_SIZE:
                # Evenly spaced in the order of the inputs, whatever the order of the rows.
                ranks = select_spaced_indices(row_count, SUBSET_SIZE)
                self.subsets[block] = np.sort(unique_inputs.order[ranks])
        dropped = [
            x for block in self.subsets for x in [block.output, *[block.rv] * (not block.is_finite)]
        ]
        dropped += latent_model.imputed if self.subsets else []
        requested = [x for x in model.unobserved_RVs if var_names is None or x.name in var_names]
        latent = [
            x for block in self.variables.blocks for x in (block.rv, block.output) if x is not None
        ]
        self.needs_latent_values = depends_on(requested, latent, model.observed_RVs)
        self.names = [x.name for x in requested if not depends_on([x], dropped, model.basic_RVs)]
        for block in self.subsets if self.needs_latent_values else ():
            name = latent_model.get_block_name(block)
            log.info(
                f"{name} is too large to store whole: "
                f"{name}_subset holds {SUBSET_SIZE:,} of its rows."
                + " Missing values are not imputed: use gpppl.predict."
                * bool(latent_model.imputed)
            )
        self._is_single_block = (
            len(latent_model.blocks) == 1 and latent_model.solver.indexes[0].is_identity
        )

    @cached_property
    def recorded_sites(self) -> IntArray | None:
        """The increasing sites of the subset, if f is needed nowhere else and is Gaussian given θ.

        That requires one block of full rank, with a point per site.
        """
        latent_model = self.latent_model
        base, *others = latent_model.blocks
        if (
            not latent_model.likelihood.is_gaussian
            or base not in self.subsets
            or base.is_finite
            or not latent_model.solver.indexes[0].is_identity
            or not all(block.is_finite for block in others)
        ):
            return None
        return np.unique(self._get_subset_points(base))

    def _get_subset_points(self, block: Block) -> IntArray:
        assert block.gp is not None
        return block.gp.definition.unique_inputs.index[self.subsets[block]]

    @property
    def element_count(self) -> int:
        """The approximate number of array elements that are stored per draw."""
        block_sizes = (
            block.size * block.is_finite + 2 * SUBSET_SIZE
            if block in self.subsets
            else block.size + 2 * len(block.index) * (block.output is not None)
            for block in self.variables.blocks
        )
        return sum(block_sizes) * self.needs_latent_values

    def record_draws(
        self, operator: CovarianceOperator, weights: Array, f: Array
    ) -> dict[str, Array]:
        """Return the arrays to store, given the weights and the blocks' sum `f` at one θ.

        It also takes the shorter arrays that `Factorization.draw_subset` gives at `recorded_sites`.
        """
        arrays = {}
        parts = operator.parts
        first_index = 0
        if weights.shape[-1] < operator.size:
            assert self.recorded_sites is not None
            points = self._get_subset_points(self.variables.blocks[0])
            arrays["values 0"] = f[..., np.searchsorted(self.recorded_sites, points)]
            parts = parts[1:]
            first_index = 1
        blocks = zip(
            self.variables.blocks[first_index:], parts, split_weights(parts, weights), strict=True
        )
        for block_index, (block, part, block_weights) in enumerate(blocks, first_index):
            if block.is_finite or block not in self.subsets:
                arrays[f"weights {block_index}"] = block_weights
            if block in self.subsets:
                points = self._get_subset_points(block)
                if part is operator.base:
                    values = operator.extract_base_values(weights, f, points)
                else:
                    values = part.multiply_root_at(block_weights, points)
                arrays[f"values {block_index}"] = values
            elif block.output is not None:
                is_f = self._is_single_block and f.shape[-1] == len(block.solver.points)
                arrays[f"values {block_index}"] = f if is_f else part.multiply_root(block_weights)
        return arrays

    def compute_posterior(
        self, arrays: dict[str, Array], rng: Rng | None = None
    ) -> dict[str, Array]:
        """Return the requested free variables and deterministics. `rng` draws missing values."""
        latent_model = self.latent_model
        model = latent_model.model
        chains, draws = arrays["theta"].shape[:2]
        draw_count = chains * draws
        flat = {name: array.reshape(draw_count, *array.shape[2:]) for name, array in arrays.items()}
        weights = self._select_block_arrays(flat, "weights")
        block_values = self._select_block_arrays(flat, "values")
        values = latent_model.hyper.evaluate_prior(flat["theta"])[1]
        given = self.variables.compute_node_values(
            values, draw_count, weights, block_values, self.subsets
        )
        posterior = {
            f"{latent_model.get_block_name(block)}_subset": given.pop(block.output)
            for block in self.subsets
            if block in block_values
        }
        given |= {
            model[latent_model.get_block_name(block)]: given[block.output]
            for block in latent_model.gps
            if block.output in given
            and latent_model.get_block_name(block) != block.require_rv().name
        }
        if latent_model.missing and depends_on(
            [model[x] for x in self.names], latent_model.imputed
        ):
            rng = np.random.default_rng(rng)
            given[latent_model.missing.unobserved] = self._draw_missing_values(
                given, draw_count, rng
            )
        posterior = {
            name: given[model[name]] for name in self.names if model[name] in given
        } | posterior
        if remaining_names := [name for name in self.names if name not in posterior]:
            function = BatchedGraphFunction(
                list(given), [model[name] for name in remaining_names], latent_model.known
            )
            for part in iterate_chunks(draw_count, 2**20 // latent_model.space.values_per_point):
                results = function(
                    part.stop - part.start, *(array[part] for array in given.values())
                )
                for name, result in zip(remaining_names, results, strict=True):
                    if name not in posterior:
                        posterior[name] = np.empty(
                            (draw_count, *result.shape[1:]), model[name].dtype
                        )
                    posterior[name][part] = result
        return {
            name: value.reshape(chains, draws, *value.shape[1:])
            for name, value in posterior.items()
        }

    def _select_block_arrays(self, arrays: dict[str, Array], prefix: str) -> dict[Block, Array]:
        keys = {block: f"{prefix} {index}" for index, block in enumerate(self.variables.blocks)}
        return {block: arrays[key] for block, key in keys.items() if key in arrays}

    def _draw_missing_values(self, given: dict[Variable, Array], count: int, rng: Rng) -> Array:
        """Draw the missing rows from the likelihood, once for each posterior draw."""
        missing = self.latent_model.missing
        assert missing is not None
        simulate = self.latent_model.likelihood.build_simulator(rng, "missing", list(given))
        try:
            rows = [simulate(*(x[index] for x in given.values())) for index in range(count)]
        except ValueError as error:
            raise UnsupportedModelError(
                f"{missing.name}'s parameters are invalid in a missing row ({error}). "
                "For the fast path, use a link function that keeps them valid"
            ) from error
        return np.array(rows, missing.unobserved.dtype)

    def build_result(
        self,
        arrays: dict[str, Array],
        stats: Mapping[str, np.ndarray],
        attrs: Mapping[str, object],
        rng: Rng | None = None,
    ) -> xr.DataTree:
        """Return the result in ArviZ's layout, from a run's arrays and statistics."""
        rows = {
            f"{self.latent_model.get_block_name(block)}_subset": rows
            for block, rows in self.subsets.items()
        }
        return build_tree(
            self.latent_model.model, self.compute_posterior(arrays, rng), stats, attrs, rows
        )


def build_tree(
    model: pm.Model,
    posterior: dict[str, Array],
    stats: Mapping[str, np.ndarray],
    attrs: Mapping[str, object],
    subsets: dict[str, IntArray] | None = None,
) -> xr.DataTree:
    """Return a result in ArviZ's layout. `subsets` has the rows of partly stored variables."""
    from arviz_base import dict_to_dataset

    coords, dims = coords_and_dims_for_inferencedata(model)
    for name, rows in (subsets or {}).items():
        coords[f"{name}_row"] = rows
        dims[name] = [f"{name}_row"]
    convert = partial(dict_to_dataset, coords=coords, dims=dims, inference_library=gpppl)
    convert_draws = partial(
        convert, attrs=attrs, sample_dims=["chain", "draw"], check_conventions=False
    )
    groups = {
        "posterior": convert_draws(posterior),
        "sample_stats": convert_draws(stats, coords=None, dims=None),
        "observed_data": convert(find_observations(model), sample_dims=[]),
    }
    if not posterior:
        # A model with fixed hyperparameters and f integrated out has no variable to store.
        groups["posterior"] = groups["posterior"].assign_coords(groups["sample_stats"].coords)
    if constants := find_constants(model):
        groups["constant_data"] = convert(constants, sample_dims=[])
    return xr.DataTree.from_dict(groups)


def attach_specification(idata: xr.DataTree, model: pm.Model) -> None:
    """Add a ready-made model's definition and positive class to `idata`."""
    if (specification := get_specification(model)) is None:
        return
    if (dataset := specification.to_dataset()) is not None:
        idata[GROUP] = dataset
    if specification.labels and len(specification.labels) == 2:
        idata["posterior"].attrs["positive_class"] = str(specification.labels[1])
