"""`gpppl.explain`: the structure, solvers and sampler that `sample` will use."""

import pymc as pm

from gpppl.analysis.analyze import analyze_model
from gpppl.analysis.blocks import Block
from gpppl.analysis.latent_model import LatentGaussianModel
from gpppl.utils.errors import UnsupportedModelError


def explain(model: pm.Model | None = None) -> None:
    """Print a model's likelihood, Gaussian blocks, solvers, hyperparameters and sampler.

    If `gpppl.sample` would fall back to `pm.sample`, print the reason.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model of the current context.

    Returns
    -------
    None

    Examples
    --------
    >>> with pm.Model():
    ...     f = gpppl.GP("f", [0.0, 1.0, 2.0], gpppl.ExpQuad(ls=1.0))
    ...     y = pm.Normal("y", f, 0.1, observed=[0.1, 0.9, 0.4])
    ...     gpppl.explain()  # doctest: +ELLIPSIS
    Likelihood: y, normal, 3 observations
    GP f: ExpQuad(...) at 3 distinct inputs; solver: dense
    Hyperparameters: none
    Sampler: fixed hyperparameters, with f integrated out and then drawn exactly
    """
    try:
        print("\n".join(describe_model(analyze_model(model))))
    except UnsupportedModelError as reason:
        print(f"Sampler: pm.sample, because {reason}.")


def describe_model(latent_model: LatentGaussianModel) -> list[str]:
    """Return the lines that `explain` prints."""
    names = latent_model.hyper.names
    likelihood = latent_model.likelihood
    sampler = "independence Metropolis on the hyperparameters" if names else "fixed hyperparameters"
    return [
        f"Likelihood: {likelihood.describe_distribution()}",
        *(_describe_block(latent_model, block) for block in latent_model.blocks),
        f"Hyperparameters: {', '.join(names) or 'none'}",
        f"Sampler: {sampler}{likelihood.describe_latent_sampler()}",
    ]


def _describe_block(latent_model: LatentGaussianModel, block: Block) -> str:
    name = latent_model.get_block_name(block)
    count = len(block.solver.points)
    if block.gp:
        description = f"GP {name}: {block.kernel!r} at {count:,} distinct inputs"
    elif block.is_design and block.rv is None:
        description = f"GP {name}: {block.size:,} inducing points"
    elif block.is_design:
        description = f"Normal weights {block.require_rv().name}: {block.size:,}"
    else:
        description = f"GP {name}: a {count:,} × {count:,} covariance matrix from the model"
    return f"{description}; solver: {block.solver.display_name}"
