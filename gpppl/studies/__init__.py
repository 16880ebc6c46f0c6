"""Calibration and sampler comparisons: many fits, on any executor."""
