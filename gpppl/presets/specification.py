"""The definition of a ready-made model: how it is built, and how a result carries it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from gpppl.inputs.frames import Inputs
from gpppl.kernels.algebra import Kernel
from gpppl.kernels.approximations import get_exact_kernel
from gpppl.kernels.saved_form import NoSavedFormError, decode_kernel, encode_kernel
from gpppl.kernels.vecchia import find_vecchia
from gpppl.models.gp import GP, add_gp
from gpppl.presets import saved_form
from gpppl.presets.custom_priors import replace_priors
from gpppl.presets.default_priors import choose_priors
from gpppl.presets.distributions import Numeric, Prior
from gpppl.presets.labels import Label
from gpppl.presets.likelihoods import LIKELIHOODS
from gpppl.presets.migration import migrate_settings
from gpppl.presets.noise_function import add_noise_priors, create_noise_function
from gpppl.presets.outputs import add_output_index, choose_output_priors
from gpppl.presets.priors import ModelPriors
from gpppl.presets.row_values import ROW_ARGUMENT_NAMES, RowValues
from gpppl.presets.softmax import add_class_priors, create_logits
from gpppl.utils.errors import log
from gpppl.utils.json_values import Json
from gpppl.utils.types import Array, IntArray

GROUP = "definition"
DEFINITION_VERSION = 2
"""The group has its own version, since ArviZ can save and open it without `gpppl.load`."""

type MeanFunction = Callable[[Array], ArrayLike | TensorVariable]


@dataclass(frozen=True, eq=False)
class ModelSpecification:
    """The data, kernel, likelihood and priors of a ready-made model.

    `y` and any known noise sd, `sigma`, have shape (row,). `likelihood` is a key of `LIKELIHOODS`.
    """

    inputs: Inputs
    y: Array
    kernel: Kernel
    """As the user gave it, or with the basis that was chosen for it."""
    likelihood: str
    priors: ModelPriors = field(default_factory=lambda: ModelPriors({}, {}, ()))
    """Empty until `assign_priors` has chosen them."""
    target: str = "y"
    sigma: Array | None = None
    mean: float | MeanFunction | None = None
    labels: tuple[Label, ...] | None = None
    """The classes that `y` indexes. Of two, the second is the positive one."""
    basis_tolerance: float | None = None
    """Set if gpppl chose the basis, and may enlarge it."""
    duplicate_count: int = 0
    """The number of copied rows that were dropped from `inputs` and `y`."""
    rows: RowValues = field(default_factory=RowValues)
    """The exposure, trials, weights and censoring of each row."""
    custom_priors: Mapping[str, Prior] = field(default_factory=dict)
    """The user's priors. A saved fit has them as part of `priors` only."""
    noise_kernel: Kernel | None = None
    """The kernel of log sigma, if that is a GP."""
    has_outputs: bool = False
    """Whether the last input says which of several outputs each row of `y` belongs to."""

    def assign_priors(self) -> ModelSpecification:
        """Return a copy with `custom_priors`, and default priors for the other variables."""
        if self.has_outputs:
            defaults = choose_output_priors(self.inputs, self.y, self.kernel, self.likelihood)
            return replace(self, priors=replace_priors(defaults, self.custom_priors))
        defaults = choose_priors(
            self.inputs,
            self.y,
            self.kernel,
            self.likelihood,
            self.sigma,
            self.mean is not None,
            self.rows,
            self.labels or (),
        )
        if self.noise_kernel is not None:
            defaults = add_noise_priors(defaults, self.inputs, self.noise_kernel)
        if self.likelihood == "softmax":
            defaults = add_class_priors(defaults, self.y)
        return replace(self, priors=replace_priors(defaults, self.custom_priors))

    def select_rows(self, rows: IntArray) -> ModelSpecification:
        """Return the specification of these rows, with the same priors."""
        return replace(
            self,
            inputs=self.inputs.replace_values(self.inputs.values[rows]),
            y=self.y[rows],
            sigma=None if self.sigma is None else self.sigma[rows],
            rows=self.rows.select_rows(rows),
        )

    def build_model(self) -> pm.Model:
        """Return a new model, with a latent `f` and an observed `y`."""
        with PresetModel(model=None) as model:
            self._add_variables()
        model.set_specification(self)
        return model

    def _add_variables(self) -> None:
        priors = self.priors
        kernel = priors.complete_kernel(self.kernel)
        likelihood = LIKELIHOODS[self.likelihood]
        if self.likelihood == "softmax":
            logits = create_logits(priors, self.inputs, kernel, len(self.labels or ()))
            likelihood.add_observed_variable(logits, {}, self.y, self.rows)
            return
        if self.has_outputs:
            index = add_output_index(self.inputs)
            names = ["intercept", *["sigma"] * likelihood.has_noise_scale]
            names += likelihood.parameter_priors
            values = {name: priors.create_variable(name)[index] for name in names}
            f = GP("f", self.inputs, kernel, values.pop("intercept"))
            likelihood.add_observed_variable(f, values, self.y, self.rows)
            return
        mean = priors.create_variable("intercept") if self.mean is None else self.mean
        sigma = self.sigma
        if sigma is not None and np.ptp(sigma) == 0:
            sigma = sigma[0]
        if sigma is not None and not sigma.all():
            add_gp("y" if sigma.any() else "f", self.inputs, kernel, mean, None, self.y, sigma)
            return
        parameters: dict[str, TensorVariable | Numeric] = {}
        if "sigma" in priors.variables:
            parameters["sigma"] = priors.create_variable("sigma")
        elif sigma is not None:
            parameters["sigma"] = sigma
        has_normal_noise = self.likelihood == "normal" and self.rows.censored is None
        if has_normal_noise and self.noise_kernel is None and find_vecchia(kernel):
            row_sigma = parameters["sigma"]
            if "weights" in self.rows.arrays:
                row_sigma = row_sigma / pm.math.sqrt(pm.Data("weights", self.rows.weights))
            add_gp("y", self.inputs, kernel, mean, None, self.y, row_sigma)
            return
        f = GP("f", self.inputs, kernel, mean)
        if self.noise_kernel is not None:
            parameters["sigma"] = create_noise_function(priors, self.inputs, self.noise_kernel)
        parameters |= {name: priors.create_variable(name) for name in likelihood.parameter_priors}
        if "edge" in priors.coords:
            pm.modelcontext(None).add_coord("edge", priors.coords["edge"])
        likelihood.add_observed_variable(f, parameters, self.y, self.rows)

    def remove_basis(self) -> ModelSpecification:
        """Return the specification of the exact GP."""
        return replace(self, kernel=get_exact_kernel(self.kernel), basis_tolerance=None)

    def to_dataset(self) -> xr.Dataset | None:
        """Return the definition group; None if the kernel or mean holds a Python function."""
        try:
            settings = self._encode_settings()
        except NoSavedFormError as reason:
            log.debug(f"{reason} The model's results will need model=.")
            return None
        arrays = {"X": (("row", "column"), self.inputs.values), "y": ("row", self.y)}
        if self.sigma is not None:
            arrays["sigma"] = "row", self.sigma
        arrays |= {name: ("row", values) for name, values in self.rows.arrays.items()}
        attrs = {"format_version": DEFINITION_VERSION, "settings": json.dumps(settings)}
        return xr.Dataset(arrays, attrs=attrs)

    def _encode_settings(self) -> dict[str, Json]:
        if callable(self.mean):
            raise NoSavedFormError("A mean function has no saved form.")
        return {
            "inputs": saved_form.encode_input_metadata(self.inputs),
            "kernel": encode_kernel(self.kernel),
            "priors": saved_form.encode_priors(self.priors),
            "likelihood": self.likelihood,
            "target": self.target,
            "mean": self.mean,
            "labels": self.labels,
            "basis_tolerance": self.basis_tolerance,
            "duplicate_count": self.duplicate_count,
            "row_columns": dict(self.rows.column_names),
            "noise_kernel": None if self.noise_kernel is None else encode_kernel(self.noise_kernel),
            "has_outputs": self.has_outputs,
        }

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> ModelSpecification:
        """Decode a definition group of any supported format version."""
        version = int(dataset.attrs.get("format_version", 1))
        if version > DEFINITION_VERSION:
            raise ValueError(
                f"This result's model definition has format version {version}, and this gpppl "
                f"reads up to {DEFINITION_VERSION}. Install a newer gpppl."
            )
        X = dataset["X"].values.copy()
        y = dataset["y"].values.copy()
        sigma = dataset["sigma"].values.copy() if "sigma" in dataset else None
        settings = json.loads(dataset.attrs["settings"])
        if version == 1:
            settings = migrate_settings(settings, X, y, sigma)
        arrays = {
            name: dataset[name].values.copy() for name in ROW_ARGUMENT_NAMES if name in dataset
        }
        return cls(
            inputs=saved_form.decode_inputs(X, settings["inputs"]),
            y=y,
            kernel=decode_kernel(settings["kernel"]),
            likelihood=settings["likelihood"],
            priors=saved_form.decode_priors(settings["priors"]),
            target=settings["target"],
            sigma=sigma,
            mean=settings["mean"],
            labels=settings["labels"] and tuple(settings["labels"]),
            basis_tolerance=settings["basis_tolerance"],
            duplicate_count=settings["duplicate_count"],
            rows=RowValues(arrays, settings.get("row_columns", {})),
            noise_kernel=decode_kernel(x) if (x := settings.get("noise_kernel")) else None,
            has_outputs=settings.get("has_outputs", False),
        )


class PresetModel(pm.Model):
    """A ready-made model. PyMC's transformations, such as `copy`, return a plain `pm.Model`."""

    _specification: ModelSpecification | None = None
    _specified_variables: tuple[Variable, ...] = ()

    def set_specification(self, specification: ModelSpecification) -> None:
        """Record that the model's current variables were built from `specification`."""
        self._specification = specification
        self._specified_variables = self._list_variables()

    @property
    def specification(self) -> ModelSpecification | None:
        """The model's specification; None if its variables or data have changed."""
        specification = self._specification
        if specification is None or self._list_variables() != self._specified_variables:
            return None
        has_same_data = all(
            np.array_equal(self[name].get_value(borrow=True), values)
            for name, values in specification.rows.arrays.items()
            if name in self.named_vars
        )
        return specification if has_same_data else None

    def _list_variables(self) -> tuple[Variable, ...]:
        return *self.named_vars.values(), *(self.rvs_to_values[rv] for rv in self.observed_RVs)


def get_specification(model: pm.Model) -> ModelSpecification | None:
    """Return the specification of an unmodified ready-made model, and None for any other model."""
    return model.specification if isinstance(model, PresetModel) else None


def load_specification(idata: xr.DataTree) -> ModelSpecification | None:
    """Decode the definition group of `idata`. Return None if it has no such group."""
    if GROUP not in idata.children:
        return None
    return ModelSpecification.from_dataset(idata[GROUP].to_dataset())
