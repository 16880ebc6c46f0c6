"""Typed, labelled columns from users' arrays and tables."""
