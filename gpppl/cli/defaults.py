"""Defaults that the argument parser and the commands share. This module has no imports."""

DEFAULT_OUTPUT_DIRECTORY = "gpppl-results"
