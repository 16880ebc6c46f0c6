"""Priors and input metadata as JSON, under keys that are fixed by the file format."""

import numpy as np
import pandas as pd

from gpppl.inputs.frames import Inputs
from gpppl.kernels.saved_form import decode_numbers, encode_numbers
from gpppl.presets.distributions import Prior
from gpppl.presets.priors import Binding, ModelPriors, Reference, TermBindings
from gpppl.utils.json_values import Json, decode_value, encode_value
from gpppl.utils.types import Array


def encode_priors(priors: ModelPriors) -> Json:
    """Return the variables' priors and their bindings to the kernel, as JSON."""
    variables = {
        name: {
            "distribution": prior.distribution,
            "parameters": {key: encode_numbers(x) for key, x in prior.parameters.items()},
            "dims": prior.dims,
        }
        | ({"scale_variable": prior.scale_variable} if prior.scale_variable else {})
        for name, prior in priors.variables.items()
    }
    terms = [
        {"parameters": list(map(_encode_binding, term.parameters)), "amplitude": term.amplitude}
        for term in priors.terms
    ]
    return {"variables": variables, "coords": dict(priors.coords), "terms": terms}


def decode_priors(saved: Json) -> ModelPriors:
    """Invert `encode_priors`."""
    variables = {
        name: Prior(
            prior["distribution"],
            {key: decode_numbers(x) for key, x in prior["parameters"].items()},
            tuple(prior["dims"]),
            prior.get("scale_variable"),
        )
        for name, prior in saved["variables"].items()
    }
    terms = tuple(
        TermBindings(tuple(map(_decode_binding, term["parameters"])), term["amplitude"])
        for term in saved["terms"]
    )
    coords = {dim: tuple(labels) for dim, labels in saved["coords"].items()}
    return ModelPriors(variables, coords, terms)


def _encode_binding(binding: Binding) -> Json:
    if not isinstance(binding, Reference):
        return encode_numbers(binding)
    scales = encode_numbers(binding.scales)
    indices = encode_numbers(binding.indices)
    return {"variable": binding.variable, "scales": scales, "indices": indices}


def _decode_binding(saved: Json) -> Binding:
    if not isinstance(saved, dict):
        return decode_numbers(saved)
    scales = None if saved["scales"] is None else np.array(saved["scales"])
    indices = None if saved["indices"] is None else np.array(saved["indices"])
    return Reference(saved["variable"], scales, indices)


def encode_input_metadata(inputs: Inputs) -> Json:
    """Return everything in `inputs` except its values, as JSON."""
    return {
        "names": None if inputs.names is None else encode_value(list(inputs.names)),
        "has_default_names": inputs.has_default_names,
        "is_date": inputs.is_date,
        "time_zones": inputs.time_zones,
        "origins": inputs.origins,
        "row_index": _encode_row_index(inputs.row_index),
    } | ({"levels": encode_value(list(inputs.levels))} if inputs.levels else {})


def _encode_row_index(index: pd.Index | None) -> Json:
    if index is None:
        return None
    if isinstance(index, pd.RangeIndex):
        return {"range": [index.start, index.stop, index.step]}
    return {"labels": encode_value(index.tolist())}


def _decode_row_index(saved: Json) -> pd.Index | None:
    if saved is None:
        return None
    if "range" in saved:
        return pd.RangeIndex(*saved["range"])
    return pd.Index(decode_value(saved["labels"]))


def decode_inputs(values: Array, saved: Json) -> Inputs:
    """Return the inputs with these `values` and the metadata from `encode_input_metadata`."""
    return Inputs(
        values,
        names=None if saved["names"] is None else tuple(decode_value(saved["names"])),
        has_default_names=saved["has_default_names"],
        is_date=tuple(saved["is_date"]),
        time_zones=tuple(saved["time_zones"]),
        origins=tuple(saved["origins"]),
        row_index=_decode_row_index(saved.get("row_index")),
        levels=tuple(decode_value(saved.get("levels", []))),
    )
