"""Sampling, prediction and storage."""
