"""The numbers of a basis that gpppl chose, as JSON.

A result whose basis `sample` enlarged stores them. With the user's original model they determine
the sampled one, even if its kernel or mean holds a Python function and so has no saved form.
"""

import json
from dataclasses import replace
from typing import cast

import numpy as np

from gpppl.kernels.algebra import Kernel, Sum
from gpppl.kernels.approximations import Inducing, find_approximations
from gpppl.kernels.saved_form import decode_numbers, encode_numbers
from gpppl.kernels.vecchia import Vecchia, find_vecchia
from gpppl.presets.specification import ModelSpecification

BASIS_ATTRIBUTE = "gpppl_enlarged_basis"
"""The attribute of the posterior group that holds the record."""


def encode_basis(specification: ModelSpecification) -> str:
    """Return the tolerance, and each basis's inducing points and reference parameters.

    For a Vecchia approximation, return its neighbor count and the weights of its columns.
    """
    if vecchia := find_vecchia(specification.kernel):
        fields = {"neighbors": vecchia.neighbors, "column_weights": vecchia.column_weights.tolist()}
        return json.dumps({"tolerance": specification.basis_tolerance, "vecchia": fields})
    bases = []
    for basis in cast(list[Inducing], find_approximations(specification.kernel)):
        assert basis.reference is not None
        parameters = [encode_numbers(x) for x in basis.reference.get_parameters()]
        bases.append({"points": basis.points.tolist(), "reference_parameters": parameters})
    return json.dumps({"tolerance": specification.basis_tolerance, "bases": bases})


def restore_basis(specification: ModelSpecification, text: str) -> ModelSpecification | None:
    """Replace the chosen basis by the recorded one. Return None if their structures differ."""
    record = json.loads(text)
    if specification.basis_tolerance is None:
        return None
    if fields := record.get("vecchia"):
        weights = np.array(fields["column_weights"])
        if len(weights) != specification.inputs.values.shape[1]:
            return None
        exact = specification.remove_basis().kernel
        vecchia = Vecchia(exact, specification.inputs, fields["neighbors"])
        vecchia = vecchia.replace(column_weights=weights)
        return replace(specification, kernel=vecchia, basis_tolerance=record["tolerance"])
    if record["tolerance"] is None and not record["bases"]:
        return specification.remove_basis()
    terms: list[Kernel] = list(specification.kernel.get_summands())
    indices = [index for index, term in enumerate(terms) if find_approximations(term)]
    if len(indices) != len(record["bases"]):
        return None
    for index, saved in zip(indices, record["bases"], strict=True):
        basis = cast(Inducing, terms[index])
        assert basis.reference is not None
        points = np.array(saved["points"])
        parameters = [decode_numbers(x) for x in saved["reference_parameters"]]
        expected_shapes = [np.shape(x) for x in basis.reference.get_parameters()]
        has_same_shapes = [np.shape(x) for x in parameters] == expected_shapes
        if not has_same_shapes or points.shape[1] != basis.points.shape[1]:
            return None
        reference = basis.reference.bind_parameters(iter(parameters))
        terms[index] = basis.replace(points=points, reference=reference)
    kernel = Sum.from_operands(*terms) if len(terms) > 1 else terms[0]
    return replace(specification, kernel=kernel, basis_tolerance=record["tolerance"])
