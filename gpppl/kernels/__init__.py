"""Covariance functions, each written once for NumPy and PyTensor."""
