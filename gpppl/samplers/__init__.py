"""Samplers over arrays and callables, with no dependence on PyMC."""
