"""The model with f integrated out."""

from dataclasses import replace

import numpy as np
import pymc as pm

from gpppl.analysis.builder import build_latent_model
from gpppl.analysis.gaussian_likelihood import GaussianLikelihood, find_gaussian_sigma
from gpppl.graph.affine import strip_identities
from gpppl.graph.interpreter import depends_on
from gpppl.models.gp import observe_integrated
from gpppl.models.initial_values import remove_initial_values
from gpppl.utils.errors import UnsupportedModelError


def marginalize(model: pm.Model | None = None) -> pm.Model:
    """Return a model with f integrated out, for one `gpppl.GP` with Gaussian noise.

    Parameters
    ----------
    model : pm.Model, optional
        The model, which is not changed. By default, the model of the current context.

    Returns
    -------
    pm.Model
        A new model whose free variables are the hyperparameters. It omits f, its weights and the
        deterministics that depend on them. `gpppl.predict` and `gpppl.draw` give f from its draws.

    Raises
    ------
    ValueError
        If the likelihood is not f plus normal noise, or another term depends on f.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     f = gpppl.GP("f", [0.0, 1.0, 2.0], gpppl.ExpQuad(ls=pm.LogNormal("ls")))
    ...     y = pm.Normal("y", f, 0.1, observed=[0.1, 0.9, 0.4])
    >>> [rv.name for rv in gpppl.marginalize(model).free_RVs]
    ['ls']
    """
    original = pm.modelcontext(model)
    model = remove_initial_values(original).copy()
    try:
        latent_model = build_latent_model(model, absorb=False)
        likelihood = latent_model.likelihood
        sigma = likelihood.sigma if isinstance(likelihood, GaussianLikelihood) else None
        if not latent_model.solver.has_exact_posterior:
            # The sampler treats a latent Vecchia GP's normal noise like any other likelihood.
            distribution = likelihood.observations.distribution
            sigma = find_gaussian_sigma(distribution, latent_model.predictor.full_node)
        if sigma is None:
            raise UnsupportedModelError(f"{latent_model.observed.name} is not f plus normal noise")
        gp = latent_model.blocks[0].gp
        weights = latent_model.blocks[0].rv
        if (
            len(latent_model.blocks) > 1
            or gp is None
            or not np.array_equal(latent_model.blocks[0].index, gp.definition.unique_inputs.index)
        ):
            raise UnsupportedModelError(
                "it does not have one gpppl.GP with a value per observation"
            )
    except UnsupportedModelError as reason:
        raise UnsupportedModelError(f"f can't be integrated out of this model: {reason}.") from None
    observed = latent_model.observed

    with pm.Model(model=None, check_bounds=model.check_bounds) as result:
        for name, length in model.dim_lengths.items():
            result.add_coord(name, model.coords[name], length=length)
        for name, variable in model.named_vars.items():
            dims = model.named_vars_to_dims.get(name)
            if variable is observed:
                y = model.rvs_to_values[observed]
                definition = replace(gp.definition, is_integrated=True)
                parts = sigma, gp.mean, gp.source, gp.parameters
                # The offset has the length of the data, and the mean extends to new inputs.
                center = (
                    gp.mean
                    if strip_identities(latent_model.predictor.node) is gp.output
                    else latent_model.predictor.offset
                )
                observe_integrated(name, definition, *parts, y, dims, center)
            elif variable is weights or depends_on([variable], [gp.output, observed]):
                if variable in model.basic_RVs + model.potentials and variable is not weights:
                    raise UnsupportedModelError(
                        f"f can't be integrated out: {name} depends on {observed.name}."
                    )
            elif variable in model.free_RVs:
                initval = original.rvs_to_initial_values[original[name]]
                transform = model.rvs_to_transforms[variable]
                result.register_rv(
                    variable, name, dims=dims, default_transform=transform, initval=initval
                )
            elif variable in model.observed_RVs:
                result.observed_RVs.append(variable)
                values = model.rvs_to_values[variable]
                result.create_value_var(
                    variable, default_transform=None, transform=None, value_var=values
                )
                result.add_named_variable(variable, dims)
            else:
                for group in ("data_vars", "deterministics", "potentials"):
                    if variable in getattr(model, group):
                        getattr(result, group).append(variable)
                result.add_named_variable(variable, dims)
    return result
