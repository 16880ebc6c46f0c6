"""Validate the arguments of `pm.sample`, and apply those that concern the fast path."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral

import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pytensor.graph import Variable

from gpppl.utils.errors import UnsupportedModelError

type InitialValues = Mapping[str, ArrayLike] | Mapping[Variable | str, ArrayLike]

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(pm.sample).parameters.items()
    if parameter.default is not parameter.empty
}
_NUTS_OPTIONS = {"nuts", "max_treedepth", "early_max_treedepth"} | {
    name
    for name, parameter in inspect.signature(BaseHMC).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
_NUTS_SAMPLERS = (None, "pymc", "nutpie", "numpyro", "blackjax")
_PYMC_ONLY_OPTIONS = {"step", "callback", "trace", "discard_tuned_samples"}
"""These change what runs or what is returned, in a way that only `pm.sample` implements."""
_APPLIED_OPTIONS = {"quiet", "idata_kwargs"}
_LOG_DENSITY_GROUPS = {
    "log_likelihood": pm.stats.compute_log_likelihood,
    "log_prior": pm.stats.compute_log_prior,
}


def validate_counts(**counts: int | None) -> None:
    """Require each count to be None or an integer ≥ 1; `tune` may be 0."""
    for name, count in counts.items():
        minimum = int(name != "tune")
        if count is not None and (not isinstance(count, Integral) or count < minimum):
            hint = " Pass the model as model=." if isinstance(count, pm.Model) else ""
            raise ValueError(f"{name} must be a whole number ≥ {minimum}, not {count!r}.{hint}")


def validate_var_names(model: pm.Model, var_names: Sequence[str] | None) -> None:
    """Require `var_names` to be None or a nonempty list of unobserved variables."""
    if var_names is None:
        return
    if isinstance(var_names, str):
        raise TypeError(f"var_names must be a list of names, such as [{var_names!r}].")
    if not len(var_names):
        raise ValueError("var_names is empty, so no draws would be stored. Omit it to store all.")
    if unknown := set(var_names) - {x.name for x in model.unobserved_RVs}:
        raise ValueError(f"var_names has {sorted(unknown)}, which the model does not.")


def read_initvals(
    model: pm.Model, initvals: InitialValues | Sequence[InitialValues | None] | None
) -> list[InitialValues]:
    """Return the nonempty mappings in `initvals`. Keys must name free or value variables."""
    starts = initvals if isinstance(initvals, Sequence) else [initvals]
    names = {x.name for x in model.free_RVs + model.value_vars}
    for start in starts:
        if not isinstance(start, Mapping | None):
            raise TypeError(f"initvals must be a dict or a list of dicts, not {initvals!r}.")
        if unknown := {str(getattr(key, "name", key)) for key in start or ()} - names:
            raise ValueError(f"initvals names {sorted(unknown)}, which are not free variables.")
    return [start for start in starts if start]


def convert_keys_to_names(
    initvals: InitialValues | Sequence[InitialValues | None] | None,
) -> InitialValues | Sequence[InitialValues | None] | None:
    """Return `initvals` keyed by name, so that it applies to another model with those names."""

    def convert_keys(start: InitialValues | None) -> InitialValues | None:
        return start and {str(getattr(key, "name", key)): x for key, x in start.items()}

    if isinstance(initvals, Sequence):
        return [convert_keys(start) for start in initvals]
    return convert_keys(initvals)


class SampleOptions:
    """The keyword arguments of `pm.sample` that are not parameters of `gpppl.sample`."""

    def __init__(
        self, options: Mapping[str, object], model: pm.Model, var_names: Sequence[str] | None
    ) -> None:
        self._step_names = {step.name for step in STEP_METHODS} - {"nuts"}
        if unknown := set(options) - {*_DEFAULTS, *_NUTS_OPTIONS, *self._step_names}:
            raise TypeError(f"sample got unknown arguments: {sorted(unknown)}.")
        if (sampler := options.get("nuts_sampler")) not in _NUTS_SAMPLERS:
            raise ValueError(f"nuts_sampler must be one of {_NUTS_SAMPLERS}, not {sampler!r}.")
        if not options.get("return_inferencedata", True):
            raise ValueError(
                "gpppl.sample always returns a DataTree. "
                "Remove return_inferencedata=False, or call pm.sample."
            )
        idata_kwargs = options.get("idata_kwargs") or {}
        if not isinstance(idata_kwargs, Mapping):
            raise TypeError(f"idata_kwargs must be a dict, not {idata_kwargs!r}.")
        self._idata_kwargs = idata_kwargs
        self._validate_idata_kwargs(model, var_names)
        self._given_names = {name for name, x in options.items() if not _is_default(name, x)}

    def require_fast_path_support(self) -> None:
        """Raise `UnsupportedModelError` if an option needs `pm.sample`."""
        names = sorted(self._given_names & (_PYMC_ONLY_OPTIONS | self._step_names))
        keys = self._idata_kwargs.keys() - _LOG_DENSITY_GROUPS.keys()
        labels = [f"{name}=" for name in names]
        labels += [f"idata_kwargs[{key!r}]" for key in sorted(keys) if self._idata_kwargs[key]]
        if labels:
            raise UnsupportedModelError(
                f"only pm.sample implements {' and '.join(labels)}. For the fast path, omit "
                + ("it" if len(labels) == 1 else "them")
            )

    def warn_about_unused_options(self) -> None:
        """Warn about the options that the fast path ignored."""
        if names := sorted(self._given_names - _APPLIED_OPTIONS):
            warnings.warn(
                f"This model took gpppl's fast path, which runs no NUTS and did not use {names}. "
                "These arguments apply only to a model that is handed to pm.sample.",
                UserWarning,
                stacklevel=3,
            )

    def add_log_density_groups(self, idata: xr.DataTree, model: pm.Model) -> None:
        """Add the groups that `idata_kwargs` requests, unless `idata` has them."""
        for group, compute_group in _LOG_DENSITY_GROUPS.items():
            if (selection := self._idata_kwargs.get(group)) and group not in idata.children:
                var_names = None if selection is True else selection
                compute_group(idata, var_names=var_names, model=model, progressbar=False)

    def _validate_idata_kwargs(self, model: pm.Model, var_names: Sequence[str] | None) -> None:
        valid_keys = inspect.signature(pm.to_inference_data).parameters
        if unknown := self._idata_kwargs.keys() - valid_keys:
            raise TypeError(f"idata_kwargs has unknown keys: {sorted(unknown)}.")
        omitted = [x.name for x in model.free_RVs if var_names and x.name not in var_names]
        for group, rvs in (("log_likelihood", model.observed_RVs), ("log_prior", model.free_RVs)):
            if not (selection := self._idata_kwargs.get(group)):
                continue
            if omitted:
                raise ValueError(f"idata_kwargs[{group!r}] needs {omitted}, which var_names omits.")
            names = {rv.name for rv in rvs}
            if selection is not True and not set(selection) <= names:
                raise ValueError(
                    f"idata_kwargs[{group!r}] must be True or a list of names from "
                    f"{sorted(names)}, not {selection!r}."
                )


def _is_default(name: str, value: object) -> bool:
    default = _DEFAULTS.get(name)
    return type(value) is type(default) and value == default
