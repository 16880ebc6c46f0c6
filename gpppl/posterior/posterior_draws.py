"""A sampler's draws paired with their model, without any analysis of the likelihood."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants
from pymc.pytensorf import extract_obs_data
from pytensor.graph import Variable, ancestors
from pytensor.tensor.random.basic import NormalRV

from gpppl.analysis.blocks import Block
from gpppl.analysis.fingerprint import list_gps
from gpppl.analysis.missing import MissingValues, find_missing_values
from gpppl.graph.affine import strip_broadcasts, strip_identities
from gpppl.graph.interpreter import BatchedGraphFunction, depends_on
from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.posterior.model_lookup import find_model
from gpppl.posterior.result_cache import get_result_cache
from gpppl.presets.specification import get_specification
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array, IntArray

type Result = xr.DataTree | PosteriorDraws
"""A sampler's result, or one that `read_posterior` has already paired with its model."""


class PosteriorDraws:
    """A result's draws and their model. Chains are concatenated, so one index identifies a draw.

    Arrays are read once. To see later edits to the draws, pair the result with its model again.
    """

    unsupported_reason = ""
    """Why the model's likelihood can't be analysed; empty if it can."""

    def __init__(self, idata: xr.DataTree, model: pm.Model | None = None) -> None:
        self.model = find_model(idata, model)
        self.specification = get_specification(self.model)
        self.idata = idata
        self.posterior = idata["posterior"].dataset
        self.cache = get_result_cache(idata)
        self.shape = self.posterior.sizes["chain"], self.posterior.sizes["draw"]
        self.count = self.shape[0] * self.shape[1]
        self._arrays: dict[str, Array] = {}
        self._node_functions: dict[
            Variable, tuple[list[Variable], BatchedGraphFunction] | None
        ] = {}
        self._require_same_data()

    @cached_property
    def known(self) -> dict[Variable, Array]:
        """The value of each observed variable."""
        values = self.model.rvs_to_values
        return {rv: extract_obs_data(values[rv]) for rv in self.model.observed_RVs}

    @cached_property
    def blocks(self) -> list[Block]:
        return [
            Block(
                None if gp.definition.is_integrated else gp.randomness,
                gp.definition.kernel,
                gp.definition.solver,
                gp.definition.unique_inputs.index,
                gp.parameters,
                gp=gp,
                output=gp.output,
            )
            for gp in list_gps(self.model)
        ]

    @cached_property
    def gps(self) -> dict[str, Block]:
        """The blocks made by `gpppl.GP`, by name."""
        return {self.get_name(block): block for block in self.blocks if block.gp}

    @cached_property
    def observed_variables(self) -> list[Variable]:
        """The observed variables that depend on a GP; all of them if there is no GP."""
        outputs = [block.output for block in self.blocks]
        return [rv for rv in self.known if not outputs or depends_on([rv], outputs)]

    @cached_property
    def y(self) -> Array:
        """The values of `observed_variables`, concatenated."""
        parts = [np.ravel(self.known[rv]) for rv in self.observed_variables]
        return np.concatenate([np.empty(0), *parts])

    @cached_property
    def _missing(self) -> dict[Variable, MissingValues]:
        return {missing.observed: missing for missing in find_missing_values(self.model)}

    @property
    def imputed(self) -> list[Variable]:
        """The free variables that PyMC makes of missing observations."""
        return [missing.unobserved for missing in self._missing.values()]

    @property
    def observed_name(self) -> str:
        names = [self._missing.get(rv, rv).name for rv in self.observed_variables]
        return " and ".join(names) or "y"

    @property
    def observed_rows(self) -> IntArray | None:
        """The indexes of the likelihood's rows that are not missing; None if none is missing."""
        missing = self._likelihood_missing
        return None if missing is None else np.flatnonzero(~missing.mask)

    @property
    def row_count(self) -> int:
        """The number of the likelihood's rows, missing ones included."""
        missing = self._likelihood_missing
        return len(self.y if missing is None else missing.mask)

    @property
    def likelihood(self) -> Variable | None:
        """The distribution of all the rows; None unless one observed variable depends on a GP."""
        if missing := self._likelihood_missing:
            return missing.distribution
        return self.observed_variables[0] if len(self.observed_variables) == 1 else None

    @property
    def _likelihood_missing(self) -> MissingValues | None:
        variables = self.observed_variables
        return self._missing.get(variables[0]) if len(variables) == 1 else None

    @property
    def labels(self) -> tuple[Hashable, ...] | None:
        """A ready-made classifier's labels. Of two, the second is the positive class."""
        return self.specification.labels if self.specification else None

    @property
    def inputs(self) -> Inputs:
        return self.get_inputs(self._main_block)

    @property
    def kernel(self) -> Kernel:
        return self._main_block.kernel

    @property
    def _main_block(self) -> Block:
        """The only GP, or the first of a ready-made model, whose GPs have the same inputs."""
        return self.get_gp_block(next(iter(self.gps)) if self.specification else None)

    def get_gp_block(self, name: str | None = None) -> Block:
        """Return the block of the GP called `name`: by default the only GP or a ready-made f."""
        if not self.gps:
            raise UnsupportedModelError(
                "This needs a gpppl.GP. With pm.gp, use gp.conditional to predict."
            )
        if name is None and self.specification and "f" in self.gps:
            return self.gps["f"]
        if name not in self.gps and (name is not None or len(self.gps) > 1):
            raise ValueError(f"Choose one of the model's GPs, {list(self.gps)}, with gp=.")
        return self.gps[name or next(iter(self.gps))]

    def get_inputs(self, block: Block) -> Inputs:
        """Return the inputs at which a GP's block was fitted."""
        assert block.gp is not None
        return block.gp.definition.inputs

    def get_name(self, block: Block) -> str:
        """Return the name under which a GP's values are in the model."""
        named = [x for x in self.model.deterministics if strip_identities(x) is block.output]
        dependents = [rv for rv in self.known if depends_on([rv], [block.output])]
        return (named or dependents or [block.rv])[0].name

    def is_location(self, block: Block) -> bool:
        """Return whether this GP is the location of y's distribution, and so has y's units."""
        if block.rv is None:
            return True
        if self.likelihood is None:
            return False
        node = self.likelihood.owner
        if not isinstance(node.op, NormalRV) and getattr(node.op, "name", None) != "t":
            return False
        return strip_broadcasts(node.op.dist_params(node)[-2]) is block.output

    def list_other_variables(self) -> list[Variable]:
        """Return the stored free variables, except the GPs' weights and imputed values."""
        excluded = {*(block.rv for block in self.gps.values()), *self.imputed}
        return [
            rv for rv in self.model.free_RVs if rv not in excluded and self.has_variable(rv.name)
        ]

    def bind_kernel(self, block: Block, draw: int) -> Kernel:
        """Return a GP's kernel with the parameters of one draw."""
        return block.kernel.bind_parameters(self.require_node(x, draw) for x in block.parameters)

    def select_spaced_draws(self, max_count: int) -> IntArray:
        """Return about `max_count` evenly spaced draw indices, with a row per chain."""
        chain_count, draw_count = self.shape
        per_chain = min(max(max_count // chain_count, 1), draw_count)
        offsets = np.arange(per_chain) * draw_count // per_chain
        return np.arange(chain_count)[:, None] * draw_count + offsets

    def select_draws(self, max_count: int) -> IntArray:
        """Return one draw from each of `max_count` equal strata, or all if there are fewer.

        Unlike a fixed stride, this can't alias with a chain that alternates between modes.
        """
        edges = np.linspace(0, self.count, min(max_count, self.count) + 1).astype(int)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def has_variable(self, name: str | None) -> bool:
        """Return whether the posterior group stores the variable."""
        return name in self.posterior.data_vars

    def read_variable(self, name: str) -> Array:
        """Return a variable's draws, of shape (draw, ...)."""
        if name not in self._arrays:
            if not self.has_variable(name):
                raise ValueError(
                    f"The draws lack {name!r}. They are of another model, or var_names left it out."
                )
            values = self.posterior.variables[name].transpose("chain", "draw", ...).values
            self._arrays[name] = values.reshape(self.count, *values.shape[2:])
        return self._arrays[name]

    def compute_node(self, variable: Variable, draw: int) -> Array | None:
        """Return a node's value at one draw; None if that needs a GP that was not stored."""
        values = self.evaluate_node(variable, np.array([draw]))
        return None if values is None else values[0]

    def require_node(self, variable: Variable, draw: int) -> Array:
        """Return a node's value at one draw, or raise an error that names what the draws lack."""
        if (value := self.compute_node(variable, draw)) is None:
            absent = [rv.name for rv in self.model.free_RVs if not self.has_variable(rv.name)]
            needed = [name for name in absent if depends_on([variable], [self.model[name]])]
            raise ValueError(
                f"The draws lack {needed or 'the values of a GP'}. They are of another model, "
                "or var_names left out a variable that is needed."
            )
        return value

    def evaluate_node(self, variable: Variable, draws: IntArray) -> Array | None:
        """Like `compute_node`, with a first axis of `draws`."""
        if variable not in self._node_functions:
            stored = [x for x in self.model.unobserved_RVs if self.has_variable(x.name)]
            reached = set(ancestors([variable], stored + self.model.observed_RVs))
            gp_outputs = [block.output for block in self.blocks if block.rv is not None]
            used = [x for x in stored if x in reached]
            is_determined = (reached - set(used)).isdisjoint(self.model.free_RVs + gp_outputs)
            self._node_functions[variable] = (
                (used, BatchedGraphFunction(used, [variable], self.known))
                if is_determined
                else None
            )
        if (entry := self._node_functions[variable]) is None:
            return None
        used, function = entry
        return function(len(draws), *(self.read_variable(x.name)[draws] for x in used))[0]

    def _require_same_data(self) -> None:
        observed = {rv.name: value for rv, value in self.known.items()}
        for group, current in (
            ("observed_data", observed),
            ("constant_data", find_constants(self.model)),
        ):
            stored = self.idata[group].dataset if group in self.idata.children else {}
            for name in set(current) & set(stored):
                old = np.ravel(stored[name].values)
                new = np.ravel(current[name])
                if not np.array_equal(old, new, equal_nan=new.dtype.kind == "f"):
                    raise ValueError(
                        f"These draws were made with other values of {name!r} than the model has "
                        "now. Use the model as it was fitted; predict takes new values as data=."
                    )
