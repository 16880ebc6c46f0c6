"""Analysis of a `pm.Model` into a latent Gaussian model."""
