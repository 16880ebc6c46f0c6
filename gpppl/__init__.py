"""Gaussian processes as ordinary PyMC models."""

from importlib import import_module

import lazy_loader

from gpppl.utils.environment import ensure_compile_directory

ensure_compile_directory()

# The public names are listed in __init__.pyi. They load on first use, so that kernels, `condition`
# and `gpppl --help` don't wait for PyMC.
_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("gpppl")
    return _load_attribute(name)
