"""Every sampler behind one interface: prepare it for a model once, then fit many times."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pymc as pm
import pytensor
import xarray as xr

from gpppl.analysis.analyze import analyze_model
from gpppl.graph.interpreter import evaluate_graph
from gpppl.posterior.sampling import sample
from gpppl.studies import approximations, peers
from gpppl.studies.centering import center_model
from gpppl.utils.errors import UnsupportedModelError
from gpppl.utils.types import Array
from gpppl.utils.validation import read_count

type SamplerFunction = Callable[..., object]
"""Takes a seed, and returns a `DataTree`, a `Dataset` or a dict of arrays."""
type SamplerLike = str | SamplerFunction

_FUNCTIONS: dict[str, SamplerFunction] = {
    "gpppl": sample,
    "laplace": approximations.sample_laplace,
    "ep": approximations.sample_ep,
}
_COMPILERS = {
    "pymc": peers.compile_pymc,
    "nutpie": peers.compile_nutpie,
    "numpyro": peers.compile_numpyro,
    "slice": peers.compile_elliptical_slice,
}
_CENTERED_SUFFIX = "-centred"
NAMES = (
    *_FUNCTIONS,
    *_COMPILERS,
    *(name + _CENTERED_SUFFIX for name in ("pymc", "nutpie", "numpyro")),
)


@dataclass(frozen=True)
class RunLength:
    """The length of a run. If `tune` is None, each sampler uses its default warm-up."""

    draws: int
    chains: int
    tune: int | None

    def __post_init__(self) -> None:
        read_count(self.chains, "chains")
        read_count(self.draws, "draws", 10)
        read_count(self.tune or 0, "tune", 0)


@dataclass(frozen=True)
class Sampler:
    """A built-in sampler's name or a user's function, with its name in tables."""

    name: str
    method: SamplerLike

    @property
    def is_approximate(self) -> bool:
        method = _FUNCTIONS.get(self.method) if isinstance(self.method, str) else self.method
        return getattr(method, "func", method) in (
            approximations.sample_laplace,
            approximations.sample_ep,
        )

    @property
    def label(self) -> str:
        return self.name + " (approximation)" * self.is_approximate

    def compile_fitter(self, model: pm.Model, length: RunLength) -> peers.Fitter:
        """Compile for `model`. The returned function sees later changes of the observed values."""
        # The first run's time should not include these slow imports.
        for module in ("arviz_base", "arviz_stats.base"):
            import_module(module)
        if not isinstance(method := self.method, str):
            return partial(_call_sampler, method, model, length)
        if method in _FUNCTIONS:
            with suppress(UnsupportedModelError):
                analyze_model(model)
            return partial(_call_sampler, _FUNCTIONS[method], model, length)
        sampled_model = center_model(model) if method.endswith(_CENTERED_SUFFIX) else model
        fit = _COMPILERS[method.removesuffix(_CENTERED_SUFFIX)](sampled_model, **asdict(length))

        def fit_current_data(seed: int) -> xr.DataTree:
            for rv in sampled_model.observed_RVs if sampled_model is not model else ():
                sampled_model.rvs_to_values[rv].set_value(
                    model.rvs_to_values[model[rv.name]].get_value()
                )
            return fit(seed)

        return fit_current_data


def read_sampler(method: SamplerLike, name: str | None = None) -> Sampler:
    """Validate `method`. The default `name` is the sampler's or the function's name."""
    if isinstance(method, str):
        method = method.replace("-centered", _CENTERED_SUFFIX)
        if method not in NAMES:
            raise ValueError(f"Unknown sampler {method!r}. Give a function, or one of {NAMES}.")
        if method.startswith("numpyro") and not find_spec("numpyro"):
            raise ImportError(f"The sampler {method!r} needs NumPyro: pip install numpyro.")
        return Sampler(name or method, method)
    if not callable(method):
        raise TypeError(f"A sampler is a function or one of {NAMES}, not {method!r}.")
    if not {"random_seed", "seed", "rng"} & _get_unbound_parameters(method):
        raise TypeError(
            "A sampler must take a random_seed argument, as in `def sampler(model, random_seed)`, "
            "so that each run has its own seed and can be repeated."
        )
    function = getattr(method, "func", method)
    return Sampler(name or getattr(function, "__name__", type(function).__name__), method)


def convert_observed_to_shared(model: pm.Model) -> None:
    """Make each observed value a shared variable that nothing else in the model uses.

    New data then need no recompilation, and priors that were scaled to the data are unchanged.
    """
    for rv in model.observed_RVs:
        y = evaluate_graph(model.rvs_to_values[rv]).astype(rv.dtype)
        shared = pytensor.shared(y, name=f"{rv.name}_observed__", shape=y.shape)
        model.values_to_rvs.pop(model.rvs_to_values[rv], None)
        model.rvs_to_values[rv] = shared
        model.values_to_rvs[shared] = rv


def get_posterior_arrays(idata: xr.DataTree) -> dict[str, Array]:
    """Return each posterior variable as an array of shape (chain, draw, ...)."""
    variables = idata["posterior"].dataset.data_vars.variables
    return {str(name): x.transpose("chain", "draw", ...).values for name, x in variables.items()}


def _get_unbound_parameters(function: SamplerFunction) -> set[str]:
    """Return the names of the parameters that `functools.partial` has not bound."""
    # Its annotations may name types that are imported only for type checking.
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return set(signature.parameters) - set(getattr(function, "keywords", ()))


def _call_sampler(
    function: SamplerFunction, model: pm.Model, length: RunLength, seed: int
) -> xr.DataTree:
    candidates: dict[str, object] = {
        name: value for name, value in asdict(length).items() if value is not None
    }
    candidates |= {"model": model, "random_seed": seed, "seed": seed, "cores": 1}
    candidates |= {"rng": np.random.default_rng(seed)}
    candidates |= {"progressbar": False, "compute_convergence_checks": False}
    options = {
        name: candidates[name] for name in _get_unbound_parameters(function) & set(candidates)
    }
    with model:
        return _convert_to_tree(function(*[model] * ("model" not in options), **options), model)


def _convert_to_tree(result: object, model: pm.Model) -> xr.DataTree:
    if isinstance(result, xr.DataTree) and "posterior" in result.children:
        return result
    if isinstance(result, xr.Dataset):
        return xr.DataTree.from_dict({"posterior": result})
    if isinstance(result, xr.DataTree) or not isinstance(result, Mapping):
        raise TypeError(
            "A sampler must return a DataTree with a posterior group, a Dataset, or a dict of "
            f"arrays, not this {type(result).__name__}."
        )
    from arviz_base import from_dict

    arrays = {name: np.asarray(x) for name, x in result.items() if name in model.named_vars}
    arrays_with_chains = {
        name: x[None] if x.ndim == model[name].ndim + 1 else x for name, x in arrays.items()
    }
    return from_dict({"posterior": arrays_with_chains}, check_conventions=False)
