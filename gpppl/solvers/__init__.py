"""Factorise a GP once; then give its log density, marginals, draws, LOO and predictions."""
