"""Ready-made models, their default priors and their approximations."""
