"""Verdicts and scores from a model and its draws."""
